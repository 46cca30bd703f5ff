"""`DeepSpeedEngine`, which counts micro-batches and delegates to Shoal's engine."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler, IterableDataset

from shoal._utils.torch_internals import COMPILED_CALL, tree_map_only
from shoal._validation import require_integer
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.checkpoint.readers import as_folder
from shoal.compat.deepspeed import comm
from shoal.compat.deepspeed._logs import StepLogs
from shoal.compat.deepspeed._unsupported import unsupported_message
from shoal.compat.deepspeed.config import translation
from shoal.compat.deepspeed.config.batch import Batch
from shoal.compat.deepspeed.config.keys import COMPILE, STAGE
from shoal.compat.deepspeed.config.settings import SEE_DOCS, Settings
from shoal.compat.deepspeed.runtime import _checkpoints
from shoal.compat.deepspeed.runtime._optimizer import EngineOptimizer
from shoal.compat.deepspeed.runtime.dataloader import DeepSpeedDataLoader
from shoal.compat.driver import Driver, Folder, run_backward, scale_losses
from shoal.engine.step import StepStats
from shoal.errors import CheckpointError, ConfigError, ShoalError
from shoal.job import job
from shoal.system import devices

_COUNTS = "deepspeed_counts"  # The counters' key in a checkpoint's `extra`.


class _Engines:
    def __init__(self) -> None:
        self.by_driver = weakref.WeakValueDictionary[int, DeepSpeedEngine]()
        # Those that have run a forward pass with gradients since the last backward call.
        self.in_graph = weakref.WeakValueDictionary[int, DeepSpeedEngine]()


class DeepSpeedEngine(nn.Module):
    """Attributes that it does not define come from the model."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer | None,
        scheduler: Any,
        settings: Settings,
        batch: Batch,
        collate_fn: Any,
    ) -> None:
        super().__init__()
        on_gpu = translation.has_gpu()
        timeout, ranks = comm.timeout_seconds(), dist.get_world_size()
        config = translation.engine_config(settings, on_gpu, timeout, ranks)
        self._driver = driver = Driver(module, optimizer, config)
        self._autocast = translation.autocast_dtype(settings, on_gpu)
        scaling = translation.scale_config(settings)
        scale_losses(driver.engine, scaling, self._autocast == torch.float16)
        self._settings, self._batch, self._clip_norm = settings, batch, config.clip_norm
        self._is_boundary: bool | None = None
        self._was_applied, self._backward_calls = False, 0

        self.module, self.config, self.device = module, settings.contents, driver.engine.device
        self.optimizer = EngineOptimizer(driver) if optimizer else None
        self.basic_optimizer, self.lr_scheduler = optimizer, scheduler
        self.collate_fn = collate_fn
        self.training_dataloader: Any = None
        self.global_rank, self.local_rank = driver.engine.rank, comm.get_local_rank()
        self.world_size = driver.engine.world_size
        self.dp_world_size = self.world_size // settings.replica_size
        self.mp_world_size, self.data_parallel_group = settings.replica_size, dist.group.WORLD
        if settings.replica_size > 1:
            self.data_parallel_group = driver.engine.mesh.get_group("data")
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        job.state(_Engines).by_driver[id(driver)] = self
        self._logs = StepLogs(settings, driver, self._own_part())
        self.monitor = self._logs.monitor
        self._weigh_plain_losses()

    def __getattr__(self, name: str) -> Any:
        module = vars(self).get("_modules", {}).get("module")
        if name == "module" and module is not None:
            return module
        try:
            return getattr(module, name)
        except AttributeError:
            raise AttributeError(
                f"The model has no attribute {name!r}. {unsupported_message(f'engine.{name}')}"
            ) from None

    @property
    def lr_scheduler(self) -> Any:
        return self._scheduler

    @lr_scheduler.setter
    def lr_scheduler(self, scheduler: Any) -> None:
        self._driver.set_scheduler(scheduler)
        self._scheduler = scheduler

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.optimizer and torch.is_grad_enabled():
            job.state(_Engines).in_graph[id(self)] = self
        return self._call_module(*inputs, **kwargs)

    def backward(
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        """Returns the loss, divided by the accumulation steps if `scale_wrt_gas`."""
        divisor = self._batch.accumulation if scale_wrt_gas else 1
        in_graph = job.state(_Engines).in_graph
        drivers = dict.fromkeys(engine._driver for engine in (self, *in_graph.values()))
        if not retain_graph:
            in_graph.clear()
        with self._logs.timing("backward"):
            run_backward(loss, list(drivers), 1 / (divisor * self._averaged_ranks), retain_graph)
        self._backward_calls += 1
        is_last = self.is_gradient_accumulation_boundary()
        self._driver.keeps_gradients = self.zero_optimization_stage() >= 2 and not is_last
        return loss.detach() / divisor

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every backward call. It updates only at the end of an accumulation."""
        self._was_applied = False
        if self.is_gradient_accumulation_boundary():
            self._update(lr_kwargs or {})
        self.micro_steps += 1

    def generate(self, inputs: Tensor | None = None, **options: Any) -> Any:
        """Calls the model's or, under a `hybrid_engine`, the engine's, which all ranks call."""
        if not self._settings["hybrid_engine.enabled"]:
            return self.module.generate(*[inputs] * (inputs is not None), **options)  # type: ignore[operator]
        prompts = options.pop("input_ids", inputs)
        is_sampling = options.get("do_sample") and options.get("num_beams", 1) == 1
        samples = options.pop("num_return_sequences", 1) if is_sampling else 1
        return self._driver.engine.generate(prompts, samples=samples, **options)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._driver.zero_grad()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Does nothing, as the engine decides when to reduce gradients."""
        yield

    def compile(
        self,
        backend: Any = "inductor",
        compile_kwargs: dict[str, Any] | None = None,
        schedule: Any = None,
        compiled_autograd_enabled: bool = False,
    ) -> None:
        if schedule is not None or compiled_autograd_enabled:
            warnings.warn(
                "compile()'s schedule and compiled_autograd_enabled have no effect, as Shoal "
                "schedules its own transfers.",
                stacklevel=2,
            )
        if not self._settings[COMPILE]:
            self.module.compile(**{"backend": backend, **(compile_kwargs or {})})
        elif backend != "inductor" or compile_kwargs:
            raise ConfigError(
                f"Under {COMPILE}, the engine has compiled the blocks with Inductor's defaults. "
                "Call compile() with no arguments, or turn that key off."
            )

    @property
    def is_compiled(self) -> bool:
        return self.is_deepcompile_enabled() or bool(vars(self.module).get(COMPILED_CALL))

    def is_deepcompile_enabled(self) -> bool:
        return bool(self._settings[COMPILE])

    is_deepcompile_active = is_deepcompile_enabled

    def empty_partition_cache(self) -> None:
        """Does nothing, as weights are resharded after each pass."""

    def destroy(self) -> None:
        job.state(_Engines).in_graph.pop(id(self), None)
        self._driver.close()

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next `step` will update."""
        if self._is_boundary is not None:
            return self._is_boundary
        return not self._is_managed or (self.micro_steps + 1) % self._batch.accumulation == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._is_boundary = is_boundary

    def set_train_batch_size(self, train_batch_size: int) -> None:
        require_integer("train_batch_size", train_batch_size, least=1)
        steps, rest = divmod(train_batch_size, per_pass := self._batch.micro * self.dp_world_size)
        if rest:
            raise ConfigError(f"train_batch_size must be a multiple of {per_pass}.")
        self._batch = Batch(train_batch_size, self._batch.micro, steps)
        self._weigh_plain_losses()

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        require_integer("micro_batch_size", micro_batch_size, least=1)
        steps = self._batch.accumulation
        self._batch = Batch(micro_batch_size * steps * self.dp_world_size, micro_batch_size, steps)

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Any = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise ConfigError("The data must be a dataset with a length. Load a stream yourself.")
        if data_sampler is None:
            replica, shuffle = self._driver.replica, route == "train"
            data_sampler = DistributedSampler(dataset, self.dp_world_size, replica, shuffle)
        return DeepSpeedDataLoader(
            dataset,
            batch_size or self._batch.micro,
            sampler=data_sampler,
            num_workers=num_local_io_workers or 0,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and devices.has_streams(self.device),
            drop_last=self._settings["dataloader_drop_last"],
        )

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """All ranks call it."""
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        counts = [self.global_steps, self.global_samples, self.skipped_steps]
        extra = {**(client_state or {}), _COUNTS: counts}
        with_frozen = not exclude_frozen_parameters
        _checkpoints.save_tag(self._driver, save_dir, name, extra, save_latest, with_frozen)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the path and client state, or two Nones if there is none. All ranks call it."""
        if custom_load_fn:
            raise CheckpointError(f"Shoal cannot load through a custom_load_fn. {SEE_DOCS}")
        request = LoadOptions(
            strict=load_module_strict,
            weights_only=load_module_only,
            optimizers=load_optimizer_states,
            schedulers=load_lr_scheduler_states,
            rename=self._saved_names(),
            advice="Pass load_module_strict=False to leave these alone, or load_module_only=True "
            "to start the optimizer afresh.",
        )
        name = None if tag is None else str(tag)
        universal = self._settings["checkpoint.load_universal"]
        if not (loaded := _checkpoints.load_tag(self._driver, load_dir, name, request, universal)):
            return None, None
        client_state = dict(loaded.extra) if isinstance(loaded.extra, dict) else {}
        if not (counts := client_state.pop(_COUNTS, None)):  # Saved by DeepSpeed or `Engine`.
            samples = client_state.get("global_samples", loaded.step * self._batch.total)
            counts = [loaded.step, samples, client_state.pop("skipped_steps", 0)]
        if not load_module_only:
            self.global_steps, self.global_samples, self.skipped_steps = counts
        self.micro_steps -= self.micro_steps % self._batch.accumulation  # Those gradients are gone.
        return str(loaded.path), client_state

    def _saved_names(self) -> dict[str, str | None]:
        """Prefixes that DeepSpeed's checkpoints may have in place of the model's."""
        return {}

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Saves the weights in the dtype that they compute in. All ranks call it."""
        path = as_folder(save_dir) / save_filename
        _checkpoints.save_weights(self._driver, path, not exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def train_batch_size(self) -> int:
        return self._batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._batch.accumulation

    def get_batch_info(self) -> tuple[int, int, int]:
        return self._batch

    def gradient_clipping(self) -> float:
        return self._clip_norm or 0.0

    def steps_per_print(self) -> Any:
        return self._settings["steps_per_print"]

    def wall_clock_breakdown(self) -> bool:
        return bool(self._settings["wall_clock_breakdown"])

    def get_lr(self) -> list[float]:
        return list(map(float, self._group_values("lr")))

    def get_mom(self) -> list[Any]:
        return self._group_values("betas", "momentum")

    def get_global_grad_norm(self) -> float | None:
        """The norm at the latest update, before clipping."""
        return self._driver.last_step.grad_norm if self._driver.last_step else None

    def was_step_applied(self) -> bool:
        return self._was_applied

    def zero_optimization_stage(self) -> int:
        return int(self._settings[STAGE])

    def zero_optimization(self) -> bool:
        return self.zero_optimization_stage() > 0

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def fp16_enabled(self) -> bool:
        return bool(self._settings["fp16.enabled"])

    def bfloat16_enabled(self) -> bool:
        return bool(self._settings["bf16.enabled"])

    @property
    def _is_managed(self) -> bool:
        return bool(self._settings["managed_gradient_accumulation"])

    @property
    def _averaged_ranks(self) -> int:
        return self.dp_world_size if self._settings["gradient_allreduce_op"] == "mean" else 1

    def _call_module(self, /, *inputs: Any, **kwargs: Any) -> Any:
        if self.fp16_enabled() and self._settings["fp16.auto_cast"]:
            inputs, kwargs = tree_map_only(Tensor, _as_half, (inputs, kwargs))
        with torch.autocast(self.device.type, self._autocast) if self._autocast else nullcontext():
            return self.module(*inputs, **kwargs)

    def _update(self, schedule: dict[str, Any]) -> StepStats:
        with self._logs.timing("step"):
            stats = self._driver.step(self._clip_norm, schedule, clears=True)
        self._was_applied = not stats.skipped
        self.skipped_steps += stats.skipped
        self.global_steps += 1
        samples = self._batch.micro * self.dp_world_size * self._backward_calls
        samples = self._batch.total if self._is_managed else samples
        self.global_samples += samples
        self._logs.after_step(stats, samples, self.global_samples)
        self._backward_calls = 0
        if self._driver.loss_scale.is_exhausted:
            raise ShoalError(
                f"The gradient is not finite at the lowest loss scale, {stats.loss_scale}, "
                "so training has diverged. Lower the learning rate, or use bf16."
            )
        return stats

    def _own_part(self) -> nn.Module:
        """What this rank runs of the model."""
        return self.module

    def _set_training_data(self, dataset: Any) -> None:
        self.training_dataloader = self.deepspeed_io(dataset)

    def _weigh_plain_losses(self) -> None:
        """DeepSpeed divides the gradients of `loss.backward()` by the accumulation steps too."""
        self._driver.weigh_plain_losses(1 / (self._batch.accumulation * self._averaged_ranks))

    def _group_values(self, *names: str) -> list[Any]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [next((group[name] for name in names if name in group), 0.0) for group in groups]


def is_mid_accumulation(driver: Driver) -> bool:
    engine = job.state(_Engines).by_driver.get(id(driver))
    return engine is not None and not engine.is_gradient_accumulation_boundary()


def _as_half(value: Tensor) -> Tensor:
    return value.half() if value.is_floating_point() else value
