"""`Config` and `Offload`, the engine's settings, and helpers that validate arguments."""

import math
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Literal

from shoal.errors import ConfigError

_ACCELERATORS = ("cuda", "xpu", "mps")

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True, kw_only=True)
class Offload:
    """What to offload from the compute device to host memory or disk. Pass it as `Config.offload`.

    On the CPU, offload to the host saves nothing, and warns.

    Attributes:
        optimizer: `"host"` keeps gradient sums, master weights and the state of Adam, AdamW or SGD
            in host memory, where CPU kernels update them while the GPU waits. `"disk"` does the
            same, but keeps the state in a file in `folder`, which also saves memory on the CPU.
        folder: The folder for `optimizer="disk"`, preferably on a fast local disk. The file is
            reserved when the engine is made, and is removed when the process ends.
        weights: Keeps the weight shards of stage 3 in host memory, and copies each block in as it
            is gathered. Trained weights are offloaded only if the optimizer is.
        activations: Moves the tensors that forward saves to host memory, block by block, except
            for the last block's and those under 64 KiB. Backward prefetches them. With
            `Config.compile`, it moves only as many blocks' as the memory budget requires.
    """

    optimizer: Literal["host", "disk"] | None = None
    folder: str | os.PathLike[str] | None = None
    weights: bool = False
    activations: bool = False

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer, (None, "host", "disk"))
        require_choice("weights", self.weights, (False, True))
        require_choice("activations", self.activations, (False, True))
        if self.optimizer == "disk" and not (
            isinstance(self.folder, str | os.PathLike) and self.folder
        ):
            raise ConfigError(
                f"folder must be the path of a folder on a fast disk, not {self.folder!r}."
            )
        if self.optimizer != "disk" and self.folder is not None:
            raise ConfigError("folder is only for optimizer='disk'. Set that, or leave folder out.")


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
            or of one host for each of the `replicas`.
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
            travel in bf16, and off for GPUs.
        clip_norm: Gradient clipping: the largest L2 norm of the gradient of all parameters in the
            optimizers. `None` turns clipping off.
        reduce: `"mean"` divides the weighted sum of the gradients by the sum of the loss weights.
            `"sum"` does not divide, and the default loss weight is then 1.
        seed: Seeds the order of samples, the random numbers (such as dropout's) under
            `Engine.batches` and `Engine.generate`, and an `init` function.
        timeout: The seconds that a rank waits for another before it raises `RankFailure`.
        offload: What to keep in host memory or on disk.
        compile: Compiles each block with `torch.compile`, and schedules the step within
            `memory_budget`: which activations are recomputed, or offloaded if `offload` has them,
            and in stage 3 how early weights are gathered and which stay gathered.
        memory_budget: For `compile`, the bytes that a rank may hold in gathered weights and in
            the activations that blocks save. The default is half of its free memory.
        replicas: Hybrid sharding: the number of copies of the weights. Each is sharded over its
            own group of consecutive ranks, such as a host's, so only gradients and updates cross
            between the groups. CPU ranks of one group share their copy if they are on one host.
        reduce_dtype: The dtype in which gradients travel between ranks. `"bf16"` halves the
            traffic, but its rounding depends on the ranks. Sums are kept in fp32 either way.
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
    compile: bool = False
    memory_budget: int | None = None
    replicas: int = 1
    reduce_dtype: Literal["fp32", "bf16"] = "fp32"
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
        require_choice("reduce_dtype", self.reduce_dtype, ("fp32", "bf16"))
        if self.reduce_dtype == "bf16" and self.reproducible is True:
            raise ConfigError(
                "Gradients that travel in bf16 are rounded differently on different numbers of "
                "ranks. Leave out reproducible=True, or use reduce_dtype='fp32'."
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
        if self.clip_norm is not None and not _is_positive(self.clip_norm):
            raise ConfigError(
                f"clip_norm must be a number above 0, or None for no clipping, "
                f"not {self.clip_norm!r}."
            )
        if not _is_positive(self.timeout) or math.isinf(self.timeout):
            raise ConfigError(f"timeout must be a number of seconds above 0, not {self.timeout!r}.")
        if not isinstance(self.offload, Offload | None):
            raise ConfigError(f"offload must be a shoal.Offload or None, not {self.offload!r}.")
        if self.placement == "shared" and _is_accelerator(str(self.device)):
            raise ConfigError("GPUs cannot share memory. Use placement='auto', or device='cpu'.")
        if self.offload and self.offload.weights and self.stage != 3:
            raise ConfigError(
                f"In stage {self.stage} the device holds all weights. To offload them, use stage=3."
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


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    # True equals 1, but `stage=True` and `reproducible=1` are both mistakes.
    if not any(value == c and isinstance(value, bool) == isinstance(c, bool) for c in choices):
        *others, last = map(repr, choices)
        raise ConfigError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def require_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def _is_accelerator(name: str) -> bool:
    """A plugin's device is known by the module that it has added to torch."""
    kind = re.sub(r":[0-9]{1,4}\Z", "", name)
    module = sys.modules.get(f"torch.{kind}")
    is_plugin = hasattr(module, "device_count") and hasattr(module, "get_rng_state")
    return kind in _ACCELERATORS or is_plugin


def _is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
