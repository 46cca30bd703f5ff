"""`Config` and its parts, the engine's settings."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from shoal._validation import (
    is_positive,
    require_choice,
    require_instance,
    require_integer,
    require_positive,
    require_rate,
)
from shoal.errors import ConfigError

_ACCELERATORS = ("cuda", "xpu", "mps")
_WIRE_DTYPES = ("fp32", "bf16", "int8", "int4")
_SLICING = ("tensor_parallel", "expert_parallel", "pipeline_parallel")
# A method, the settings that it cannot be combined with, and why.
_CONFLICTS = (
    ("quantize", _SLICING, "a quantised weight cannot be split or left out"),
    (
        "gather_dtype",
        ("expert_parallel", "offloaded weights"),
        "it keeps whole shards on the device",
    ),
    ("sequence_chunk", ("compile",), "each decides what backward recomputes"),
    ("sequence_chunk", _SLICING[1:], "those run each block once for a micro-batch"),
    ("overlap", (*_SLICING, "replicas", "stage=0"), "sums are then complete only after backward"),
    ("zenflow", (*_SLICING, "stage=0"), "it chooses among the columns of whole, sharded matrices"),
    ("loco", _SLICING, "its errors are kept for whole parameters"),
    ("diloco", (*_SLICING, "sequence_parallel"), "each worker has the whole model and its samples"),
    (
        "diloco",
        ("overlap", "zenflow", "loco"),
        "the outer step would outdate their state",
    ),
)

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class ZenFlow:
    """ZenFlow (Lan et al., 2025), for `Offload.zenflow`. It changes the result.

    Each step updates only the columns of a matrix that have the largest gradients. The others get
    one update for every `update_interval` steps, from their mean gradient, in the background.

    Attributes:
        topk_ratio: The share of a matrix's columns that each step updates.
        update_interval: The steps between updates of the other columns.
        select_interval: The steps between choices of the columns, rounded up to a multiple of
            `update_interval`.
        warmup_steps: The first steps, which update all columns. A model that starts from random
            weights needs some, such as a fifth of the run.
        lr_factor: Multiplies the learning rate of the other columns. After a warm-up, a factor
            near `update_interval` makes up for their fewer updates.
    """

    topk_ratio: float = 0.1
    update_interval: int = 4
    select_interval: int = 100
    warmup_steps: int = 0
    lr_factor: float = 1.0

    def __post_init__(self) -> None:
        if not is_positive(self.topk_ratio) or self.topk_ratio >= 1:
            raise ConfigError(f"topk_ratio must be above 0 and below 1, not {self.topk_ratio!r}.")
        require_positive("lr_factor", self.lr_factor)
        require_integer("update_interval", self.update_interval, least=1)
        require_integer("select_interval", self.select_interval, least=1)
        require_integer("warmup_steps", self.warmup_steps, least=0)


@dataclass(frozen=True, kw_only=True)
class Offload:
    """What to offload from the compute device to host memory or disk. Pass it as `Config.offload`.

    On the CPU, offload to the host saves nothing, and warns.

    Attributes:
        optimizer: `"host"` keeps gradient sums, master weights and the state of Adam, AdamW or SGD
            in host memory, where CPU kernels update them. `"disk"` does the same, but keeps the
            state in a file in `folder`, which also saves memory on the CPU.
        folder: The folder for all that is on `"disk"`, preferably on a fast local one. The files
            of weights and state are reserved when the engine is made, and none outlives the
            process.
        weights: `True` keeps the weight shards of stage 3 in host memory, and copies each block in
            as it is gathered. `"disk"` keeps them in a file, with the master weights and gradient
            sums if the optimizer is on disk too. Trained weights are offloaded only if the
            optimizer is.
        activations: `True` moves the tensors that forward saves to host memory, block by block,
            except for the last block's and those under 64 KiB. Backward prefetches them. With
            `Config.compile`, it moves only as many blocks' as the memory budget requires. With
            `Config.sequence_chunk` it moves idle chunks, and `"disk"` moves those to a file.
        overlap: For `optimizer="host"`, updates each bucket while backward goes on, as SuperOffload
            does. The result is the same. The host keeps master weights and state twice.
        zenflow: For `optimizer="host"` and Adam, updates most weights only every few steps.
    """

    optimizer: Literal["host", "disk"] | None = None
    folder: str | os.PathLike[str] | None = None
    weights: bool | Literal["disk"] = False
    activations: bool | Literal["disk"] = False
    overlap: bool = False
    zenflow: ZenFlow | None = None

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, (None, "host", "disk"))
        require_choice("weights", self.weights, (False, True, "disk"))
        require_choice("activations", self.activations, (False, True, "disk"))
        require_choice("overlap", self.overlap, (False, True))
        require_instance("zenflow", self.zenflow, ZenFlow)
        uses_disk = "disk" in (self.optimizer, self.weights, self.activations)
        if uses_disk and not (isinstance(self.folder, str | os.PathLike) and self.folder):
            raise ConfigError(
                f"folder must be the path of a folder on a fast disk, not {self.folder!r}."
            )
        if not uses_disk and self.folder is not None:
            raise ConfigError(
                "folder is only for offload to 'disk', as with optimizer='disk'. Set that, or "
                "leave folder out."
            )
        if self.overlap and self.zenflow:
            raise ConfigError("overlap and zenflow each schedule the update. Choose one.")
        if (self.overlap or self.zenflow) and (self.optimizer != "host" or self.weights == "disk"):
            raise ConfigError(
                f"{'overlap' if self.overlap else 'zenflow'} updates weights in host memory. Set "
                "optimizer='host', and keep the weights off the disk."
            )


@dataclass(frozen=True, kw_only=True)
class LoCo:
    """LoCo (Xie et al., 2024), for `Config.loco`: error feedback for quantised gradients.

    A rank adds a moving average of its rounding errors to each gradient before it quantises that.
    The average takes 4 bytes for each element that the rank sends.

    Attributes:
        beta: The decay rate of the average.
        reset_interval: The steps after which it starts again from zero.
    """

    beta: float = 0.8
    reset_interval: int = 1024

    def __post_init__(self) -> None:
        require_rate("beta", self.beta)
        require_integer("reset_interval", self.reset_interval, least=1)


@dataclass(frozen=True, kw_only=True)
class DiLoCo:
    """DiLoCo (Douillard et al., 2023), for `Config.diloco`. It changes the result.

    Each of `Config.replicas`, or else each rank, is a worker that trains its own copy of the model.
    Every `interval` steps, SGD with Nesterov momentum applies the mean of the workers' changes.

    Attributes:
        interval: The local steps between exchanges.
        delay: The steps for which an exchange runs in the background, fewer than `interval`. Their
            updates are kept. The default is a fifth of `interval`.
        warmup_steps: The first steps, in which gradients are summed exactly. A model that starts
            from random weights needs some, such as a fifth of the run.
        lr: The outer learning rate.
        momentum: The outer momentum.
        dtype: The dtype in which the changes travel, as for `Config.reduce_dtype`.
    """

    interval: int = 100
    delay: int | None = None
    warmup_steps: int = 0
    lr: float = 0.7
    momentum: float = 0.9
    dtype: Literal["fp32", "bf16", "int8", "int4"] = "fp32"

    def __post_init__(self) -> None:
        require_integer("interval", self.interval, least=1)
        require_integer("warmup_steps", self.warmup_steps, least=0)
        if self.delay is not None:
            require_integer("delay", self.delay, least=0)
            if self.delay >= self.interval:
                raise ConfigError(
                    f"An exchange must end before the next begins, so delay must be below the "
                    f"interval of {self.interval}, not {self.delay}."
                )
        require_positive("lr", self.lr)
        require_rate("momentum", self.momentum)
        require_choice("dtype", self.dtype, _WIRE_DTYPES)


@dataclass(frozen=True, kw_only=True)
class Config:
    """The settings of an `Engine`.

    All ranks must pass the same values, except for `timeout`, the GPU's index and the offload
    folder. An invalid value raises `ConfigError`.

    Attributes:
        stage: The ZeRO stage. 0 is plain data parallelism, 1 shards optimizer state and master
            weights, 2 also gradients, and 3 also weights. With the shared placement all stages
            behave alike, and take no more memory than stage 3.
        placement: Where weights and gradients are kept: `"shared"` in memory that all ranks map,
            or `"partitioned"` in each rank's own. `"auto"` is `"shared"` on the CPUs of one host,
            or of one host for each of the `replicas`, unless weights are on disk or transfers are
            quantised.
        device: The compute device: `"cpu"`, or a type of accelerator: `"cuda"` (also for ROCm),
            `"xpu"`, `"mps"` or that of a plugin of torch. Each rank takes its own, unless an index
            follows, as in `"cuda:1"`. `"auto"` takes an accelerator if there is one, unless the
            placement is `"shared"`.
        precision: Mixed precision. `"fp32"`, `"bf16"` and `"fp16"` cast the floating-point
            parameters, never the buffers. `"auto"` keeps each parameter's dtype. Trained 16-bit
            weights have fp32 master weights, and fp16 uses dynamic loss scaling.
        kernels: `"auto"` gives the model's layers fused kernels where they compute the same, and
            leaves out padding and logits that the loss does not need. `"torch"` leaves the model's
            code as it is. The default is `SHOAL_KERNELS` from the environment, or else `"auto"`.
        reproducible: Deterministic training: gradients are summed in a fixed order, so results
            are bit-identical on any number of ranks. `"auto"` is on for the CPU, unless gradients
            travel in fewer than 32 bits, and off for GPUs.
        clip_norm: Gradient clipping: the largest L2 norm of the gradient of all parameters in the
            optimizers. `None` turns clipping off.
        reduce: `"mean"` divides the weighted sum of the gradients by the sum of the loss weights.
            `"sum"` does not divide, and the default loss weight is then 1.
        seed: Seeds the order of samples, the random numbers (such as dropout's) under
            `Engine.batches` and `Engine.generate`, and an `init` function.
        timeout: The seconds that a rank waits for another before it raises `RankFailure`.
        offload: What to keep in host memory or on disk.
        quantize: Stores the frozen weights of the blocks' linear layers in `"int8"` or `"nf4"`, as
            for QLoRA. It needs bitsandbytes.
        optimizer_state: How Adam, AdamW and SGD store their state. `"bf16"` takes half the memory
            and `"8bit"` a quarter. Both round stochastically.
        sequence_chunk: For long sequences, the tokens that a rank takes through a block of a
            Hugging Face decoder at a time. Backward recomputes each chunk.
        compile: Compiles each block with `torch.compile`, and schedules the step within
            `memory_budget`: which activations are recomputed, or offloaded if `offload` has them,
            and in stage 3 how early weights are gathered and which stay gathered.
        memory_budget: For `compile`, the bytes that a rank may hold in gathered weights and in
            the activations that blocks save. The default is half of its free memory.
        replicas: Hybrid sharding: the number of copies of the weights. Each is sharded over its
            own group of consecutive ranks, such as a host's, so only gradients and updates cross
            between the groups. CPU ranks of one group share their copy if they are on one host.
        reduce_dtype: The dtype in which gradients travel between ranks. `"bf16"` halves the
            traffic, and `"int8"` and `"int4"` quantise them as ZeRO++ does. That rounding depends
            on the ranks. Sums are always kept in fp32.
        gather_dtype: `"int8"` quantises the weights that stage 3 gathers for forward and backward,
            as ZeRO++ does. The stored weights stay exact.
        loco: Error feedback, for a `reduce_dtype` of `"int8"` or `"int4"`.
        diloco: Lets the replicas take many local steps between exchanges.
        tensor_parallel: The number of ranks that divide each layer's heads and features.
        sequence_parallel: The number of ranks that divide each sequence's tokens.
        expert_parallel: The number of ranks that divide each block's experts.
        tp_plan: For `tensor_parallel`, a dict from module names to styles such as `"colwise"` and
            `"rowwise"`. A `*` matches any one part of a name. The default is the model's own plan.
        pipeline_parallel: The number of ranks that divide the model's blocks, as the stages of a
            pipeline. Train it with `Engine.forward_backward`.
        pipeline_schedule: The order of a pipeline's passes: `"1f1b"`, `"interleaved"` with two or
            more stages on each rank, or `"zero_bubble"`, which puts off the weights' gradients.
        pipeline_split: The names of the blocks with which the second and each later stage begin,
            such as `["model.layers.16"]`. The default gives the stages equal costs.
    """

    stage: int = 3
    placement: Literal["auto", "shared", "partitioned"] = "auto"
    device: "str | torch.device" = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    kernels: str = field(default_factory=lambda: os.environ.get("SHOAL_KERNELS") or "auto")
    reproducible: Literal["auto"] | bool = "auto"
    clip_norm: float | None = None
    reduce: Literal["mean", "sum"] = "mean"
    seed: int = 0
    timeout: float = 600
    offload: Offload | None = None
    quantize: Literal["int8", "nf4"] | None = None
    optimizer_state: Literal["fp32", "bf16", "8bit"] = "fp32"
    sequence_chunk: int | None = None
    compile: bool = False
    memory_budget: int | None = None
    replicas: int = 1
    reduce_dtype: Literal["fp32", "bf16", "int8", "int4"] = "fp32"
    gather_dtype: Literal["auto", "int8"] = "auto"
    loco: LoCo | None = None
    diloco: DiLoCo | None = None
    tensor_parallel: int = 1
    sequence_parallel: int = 1
    expert_parallel: int = 1
    tp_plan: Mapping[str, str] | None = field(default=None, hash=False)
    pipeline_parallel: int = 1
    pipeline_schedule: Literal["1f1b", "interleaved", "zero_bubble"] = "1f1b"
    pipeline_split: Sequence[str] | None = field(default=None, hash=False)

    @property
    def degrees(self) -> tuple[int, int, int]:
        """The tensor-, sequence- and expert-parallel degrees."""
        return self.tensor_parallel, self.sequence_parallel, self.expert_parallel

    @property
    def needs_collectives(self) -> str | None:
        """A setting that only the partitioned placement can apply, if there is one."""
        own = ("weights='disk'", "overlap", "zenflow", "gather_dtype")
        if setting := next(filter(self._features().get, own), None):
            return setting
        return f"reduce_dtype={self.reduce_dtype!r}" if "int" in self.reduce_dtype else None

    @property
    def pipeline_stages(self) -> int:
        """The number of stages, on all of a pipeline's ranks."""
        if self.pipeline_split is not None:
            return len(self.pipeline_split) + 1
        return self.pipeline_parallel * (2 if self.pipeline_schedule == "interleaved" else 1)

    def __post_init__(self) -> None:
        require_choice("stage", self.stage, (0, 1, 2, 3))
        require_choice("placement", self.placement, ("auto", "shared", "partitioned"))
        if not _is_accelerator(str(self.device)):
            require_choice("device", str(self.device), ("auto", "cpu", *_ACCELERATORS))
        require_choice("precision", self.precision, ("auto", "fp32", "bf16", "fp16"))
        require_choice("kernels, or SHOAL_KERNELS,", self.kernels, ("auto", "torch"))
        require_choice("reproducible", self.reproducible, ("auto", True, False))
        require_choice("reduce", self.reduce, ("mean", "sum"))
        require_choice("reduce_dtype", self.reduce_dtype, _WIRE_DTYPES)
        if self.reduce_dtype != "fp32" and self.reproducible is True:
            raise ConfigError(
                f"Gradients that travel in {self.reduce_dtype} are rounded differently on "
                "different numbers of ranks. Leave out reproducible=True, or use "
                "reduce_dtype='fp32'."
            )
        require_choice("compile", self.compile, (False, True))
        if self.memory_budget is not None:
            require_integer("memory_budget", self.memory_budget, least=1)
            if not self.compile:
                raise ConfigError(
                    "memory_budget is only for compile=True. Set that too, or neither."
                )
        require_integer("seed", self.seed, least=0)
        for name in ("replicas", "tensor_parallel", "sequence_parallel", "expert_parallel"):
            require_integer(name, getattr(self, name), least=1)
        self._check_pipeline()
        if self.compile and max(self.sequence_parallel, self.expert_parallel) > 1:
            raise ConfigError(
                "compile=True cannot trace the all-to-alls of sequence_parallel and "
                "expert_parallel. Turn it off, or use pipeline_parallel."
            )
        plan = {} if self.tp_plan is None else self.tp_plan
        if not isinstance(plan, Mapping) or not all(isinstance(name, str) for name in plan):
            raise ConfigError(
                f"tp_plan must be a dict from names of modules to styles, not {plan!r}."
            )
        if self.clip_norm is not None and not is_positive(self.clip_norm):
            raise ConfigError(
                f"clip_norm must be a number above 0, or None for no clipping, "
                f"not {self.clip_norm!r}."
            )
        if not is_positive(self.timeout) or math.isinf(self.timeout):
            raise ConfigError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        require_instance("offload", self.offload, Offload)
        if self.placement == "shared" and _is_accelerator(str(self.device)):
            raise ConfigError("GPUs cannot share memory. Use placement='auto', or device='cpu'.")
        if self.offload and self.offload.weights and self.stage != 3:
            raise ConfigError(
                f"In stage {self.stage} the device holds all weights. To offload them, use stage=3."
            )
        self._check_methods()
        self._check_combinations()

    def _check_methods(self) -> None:
        require_choice("quantize", self.quantize, (None, "int8", "nf4"))
        require_choice("optimizer_state", self.optimizer_state, ("fp32", "bf16", "8bit"))
        require_choice("gather_dtype", self.gather_dtype, ("auto", "int8"))
        require_instance("loco", self.loco, LoCo)
        require_instance("diloco", self.diloco, DiLoCo)
        if self.sequence_chunk is not None:
            require_integer("sequence_chunk", self.sequence_chunk, least=1)
        elif self.offload and self.offload.activations == "disk":
            raise ConfigError("activations='disk' moves idle chunks there. Set sequence_chunk too.")
        if self.gather_dtype == "int8" and self.stage != 3:
            raise ConfigError(
                f"Stage {self.stage} gathers no weights for forward. For gather_dtype, use stage=3."
            )
        if self.loco and self.reduce_dtype not in ("int8", "int4"):
            raise ConfigError(
                "loco corrects quantised gradients. Set reduce_dtype='int4' or 'int8' too."
            )
        if self.placement == "shared" and (setting := self.needs_collectives):
            raise ConfigError(f"{setting} does not work in shared memory. Use placement='auto'.")

    def _features(self) -> dict[str, object]:
        """Whether each is on, by its name in messages."""
        offload = self.offload or Offload()
        is_on: dict[str, object] = {
            "weights='disk'": offload.weights == "disk",
            "overlap": offload.overlap,
            "zenflow": offload.zenflow,
            "offloaded weights": offload.weights,
            "gather_dtype": self.gather_dtype != "auto",
            "replicas": self.replicas > 1,
            "stage=0": self.stage == 0,
        }
        for name in ("quantize", "sequence_chunk", "loco", "diloco", "compile"):
            is_on[name] = getattr(self, name)
        for axis in ("tensor", "sequence", "expert", "pipeline"):
            is_on[f"{axis}_parallel"] = getattr(self, f"{axis}_parallel") > 1
        return is_on

    def _check_combinations(self) -> None:
        is_on = self._features()
        for method, others, reason in _CONFLICTS:
            if is_on[method] and (other := next(filter(is_on.get, others), None)):
                raise ConfigError(
                    f"{method} cannot be combined with {other}, as {reason}. Leave one out."
                )

    def _check_pipeline(self) -> None:
        ranks, schedule, split = self.pipeline_parallel, self.pipeline_schedule, self.pipeline_split
        require_integer("pipeline_parallel", ranks, least=1)
        require_choice("pipeline_schedule", schedule, ("1f1b", "interleaved", "zero_bubble"))
        if ranks == 1 and (schedule != "1f1b" or split is not None):
            raise ConfigError(
                "pipeline_schedule and pipeline_split are only for a pipeline_parallel above 1. "
                "Set that too, or neither."
            )
        if split is None:
            return
        if not isinstance(split, list | tuple) or not all(isinstance(n, str) for n in split):
            raise ConfigError(f"pipeline_split must be a list of names of blocks, not {split!r}.")
        each, rest = divmod(self.pipeline_stages, ranks)
        if rest or schedule == ("interleaved" if each == 1 else "1f1b"):
            raise ConfigError(
                f"pipeline_split makes {self.pipeline_stages} stages for {ranks} ranks. A rank has "
                "one stage under '1f1b', two or more under 'interleaved', and either under "
                f"'zero_bubble'. Name {ranks - 1} blocks, or {2 * ranks - 1} for two stages each."
            )


def _is_accelerator(name: str) -> bool:
    """A plugin's device is known by the module that it has added to torch."""
    kind = re.sub(r":[0-9]{1,4}\Z", "", name)
    module = sys.modules.get(f"torch.{kind}")
    is_plugin = hasattr(module, "device_count") and hasattr(module, "get_rng_state")
    return kind in _ACCELERATORS or is_plugin
