"""`Driver`: an adapter's handle on an engine. Only drivers use an engine's private members."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from shoal.checkpoint.load.loader import Loaded
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.config import Config
from shoal.engine import Engine, backward
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.step import StepStats
from shoal.errors import CheckpointError, ConfigError, ShoalError, describe_error
from shoal.job import job
from shoal.optim.loss_scale import LossScaleConfig
from shoal.optim.wrapper import StateArray
from shoal.sharding.params.resharded import Resharded

Folder = str | os.PathLike[str]


class _Drivers(weakref.WeakValueDictionary[int, "Driver"]):
    """The open drivers by `id`, oldest first."""


class Driver:
    """Owns an engine that sums its gradients, so that the adapter chooses each loss's weight."""

    def __init__(self, model: nn.Module, optimizer: Any, config: Config) -> None:
        for earlier in drivers_of(model.parameters()):
            earlier.close()
        self.model, self.optimizer = model, optimizer
        self.engine = Engine(model, optimizer, replace(config, reduce="sum"))
        self._state, self._loop = self.engine._state, self.engine._loop
        self._gradients = self._loop.reduction.gradients
        self.loss_scale = self._state.loss_scale
        self.weigh_plain_losses(1 / self._state.mesh.data.size)
        self.keeps_gradients = False  # Whether zero_grad() keeps them, as DeepSpeed's may.
        self.last_step: StepStats | None = None
        self.on_close: Callable[[], None] = lambda: None
        job.state(_Drivers)[id(self)] = self

    @property
    def has_gradients(self) -> bool:
        """Whether there was a backward call since the last step."""
        return self._loop.has_gradients

    @property
    def has_assigned_gradients(self) -> bool:
        return any(isinstance(each, Tensor) for each in self._gradients.changes().values())

    @property
    def shards_weights(self) -> bool:
        return any(isinstance(parameter, Resharded) for parameter in self._state.model.parameters)

    @property
    def has_slices(self) -> bool:
        """Whether ranks hold different slices of the weights, as under tensor parallelism."""
        return bool(self._state.channel.shard_channel) and self._state.mesh.workers.size == 1

    @property
    def is_gathered(self) -> bool:
        return self._state.model.is_gathered

    @property
    def replica(self) -> int:
        """This rank's index along the data axis."""
        return self._state.mesh.data.rank

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._state.indices

    def weigh_plain_losses(self, weight: float) -> None:
        """Sets the weight of the script's own calls of `loss.backward()`."""
        self._loop.loss_weight = weight

    def set_scheduler(self, scheduler: Any) -> None:
        """The engine advances it from now on."""
        if scheduler is not None and not callable(getattr(scheduler, "step", None)):
            raise ConfigError(
                f"A scheduler needs step(), and a {type(scheduler).__name__} has none."
            )
        self._state.optimizers.schedulers = [] if scheduler is None else [scheduler]

    def zero_grad(self) -> None:
        if not self.has_gradients:
            self._gradients.hide()
        elif self.keeps_gradients and not self._gradients.final:
            self._gradients.hide()
            warnings.warn(
                "zero_grad() keeps the gradients in the middle of an accumulation, as it does in "
                "DeepSpeed's stages 2 and 3.",
                stacklevel=3,
            )
        else:
            self.engine.zero_grad()
            self._loop.has_gradients = False

    def divide_gradient(self, divisor: float) -> None:
        """Finishes the reduction. All ranks call it."""
        self._finish_reduction()
        self._gradients.divide(divisor)

    def step(self, clip_norm: float | None, schedule: dict[str, Any], clears: bool) -> StepStats:
        """`schedule` has the keyword arguments for the scheduler's `step`."""
        self.sync_zero_grad()
        self._loop.has_gradients = False
        self.last_step = self.engine._step(clip_norm, schedule, clears)
        return self.last_step

    def sync_zero_grad(self) -> None:
        """Applies a zero_grad() that the script called on the unwrapped model or optimizer."""
        if self.has_gradients and self._gradients.is_cleared():
            self.zero_grad()

    def close(self) -> None:
        job.state(_Drivers).pop(id(self), None)
        self.on_close()
        self.engine.close()

    def lease(self, folder: Folder, call: str) -> None:
        """Keeps other jobs out of a folder that has a subfolder for each checkpoint."""
        with self.engine._collective(call):
            self.engine._saver.lease_with_subfolders(folder)

    def lease_to_resume(self, folder: Folder, options: LoadOptions, call: str) -> None:
        with self.engine._collective(call):
            self.engine._saver.lease_to_resume(folder, options)

    def save(self, folder: Folder, extra: Any, with_frozen: bool = True) -> None:
        self.engine._save(folder, extra, True, 1, with_frozen)

    def load(self, folder: Folder, options: LoadOptions, scheduler: Any = None) -> Loaded | None:
        """`scheduler` is one that the engine does not advance, and the checkpoint may hold."""
        optimizers = self._state.optimizers
        schedulers = optimizers.schedulers
        optimizers.schedulers = [scheduler] if scheduler else schedulers
        # A load matches a scheduler by the real optimizer, and not by an adapter's wrapper.
        views = [(s, s.optimizer) for s in optimizers.schedulers if hasattr(s, "optimizer")]
        try:
            for each, _ in views:
                each.optimizer = self.optimizer
            wanted = options.schedulers and bool(optimizers.schedulers)
            options = replace(options, schedulers=wanted, follows_script=False)
            loaded = self.engine._load(folder, options)
        finally:
            optimizers.schedulers = schedulers
            for each, view in views:
                each.optimizer = view
        self._loop.has_gradients &= not loaded
        return loaded

    def weights(self, with_frozen: bool) -> dict[str, Any]:
        """The model's state dict on the CPU. Sharded weights are fetched from the other ranks."""
        state = self.model.state_dict(keep_vars=True)
        copies: dict[int, Any] = {}
        for name, value in list(state.items()):
            if isinstance(value, nn.Parameter) and not (with_frozen or value.requires_grad):
                del state[name]
            elif isinstance(value, Tensor):
                if id(value) not in copies:
                    copies[id(value)] = value.detach().cpu()
                state[name] = copies[id(value)]
        return state

    def unsliced_weights(self, with_frozen: bool) -> dict[str, Any] | None:
        """The same for a model that `has_slices`, and all ranks call it. Otherwise None."""
        if not self.has_slices:
            return None
        state, casts = self.engine.state_dict(), dict[int, Tensor]()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            values = state.pop(name)
            if with_frozen or parameter.requires_grad:
                state[name] = casts.setdefault(id(parameter), values.to(parameter.dtype))
        return state

    @contextmanager
    def on_all_ranks(self, name: str) -> Iterator[None]:
        """If the block raises on any rank, all raise."""
        with self.engine._collective(name), self._state.channel.sync_errors():
            yield

    def on_any_rank(self, name: str, is_so: bool) -> bool:
        return any(self.engine._calls.all_gather(name, is_so))

    def run_on_rank_0(self, name: str, work: Callable[[], object]) -> None:
        """Runs `work` on rank 0 while the others serve their shards. All raise if it fails."""
        failure = None
        try:
            if self.engine.rank == 0:
                work()
        except Exception as error:
            failure = error
        with self.on_all_ranks(name):
            if failure:
                raise CheckpointError(f"{name} failed: {describe_error(failure)}") from failure

    def weight_shard(self, parameter: Tensor) -> Tensor:
        return self._state.model.placement.read_shard(self._state.indices[id(parameter)]).clone()

    def gradient_shard(self, parameter: Tensor) -> Tensor | None:
        shard = self._finish_reduction().shards.get(self._state.indices[id(parameter)])
        span = self._shard_range(parameter)
        return shard.gradient[span.start - shard.start :][: len(span)].clone() if shard else None

    def state_shard(self, parameter: Tensor) -> dict[str, Any]:
        """The optimizer's state for this rank's shard, with flat tensors."""
        span, wrappers = self._shard_range(parameter), self._state.optimizers.wrappers
        return {
            name: torch.cat([chunk.clone() for chunk in value.read(span)])
            if isinstance(value, StateArray)
            else value
            for wrapper in (wrappers if span else ())
            for name, value in wrapper.state_of(parameter).items()  # type: ignore[arg-type]
        }

    def all_gather(self, name: str, parameter: Tensor, shard: Tensor | None) -> Tensor | None:
        """The full tensor from the ranks' shards, or None if none has one. All ranks call it."""
        spec = self._state.model.specs[self._state.indices[id(parameter)]]
        place = [repr(spec.slicing), self._shard_range(parameter).start]
        with self.engine._collective(name):
            gathered = self._state.channel.all_gather(
                [*place, shard if spec.is_first_copy else None]
            )
        found = [each for each in gathered if each[2] is not None]
        ours = [each for each in found if spec.is_absent or each[0] == place[0]]
        full = torch.cat([each[2] for each in sorted(ours, key=itemgetter(1))]) if ours else None
        size = math.prod(spec.full_shape) if spec.is_absent else parameter.numel()
        if full is None or full.numel() != size:
            return full
        full, parallel = spec.shaped(full[: spec.size]), self.engine._parallel
        full = parallel.gather_full(self._state.indices[id(parameter)], full) if parallel else full
        return full.to(self.engine.device)

    def set_weight(self, parameter: Tensor, value: Tensor) -> None:
        """All ranks call it, with the same value."""
        index = self._state.indices[id(parameter)]
        spec = self._state.model.specs[index]

        def fill(_: int, span: range, out: Tensor) -> None:
            out.copy_(spec.flatten(spec.slicing.take(value.detach()))[span.start : span.stop])

        with self.engine._committed("safe_set_full_fp32_param()"):
            with self._state.channel.sync_errors():
                if value.shape != spec.full_shape:
                    raise ShoalError(f"The value must have the shape {spec.full_shape}.")
            self._state.model.placement.overwrite([index], [], fill)
            self._state.channel.barrier()

    def commit_edits(self, call: str) -> None:
        """For a model that never steps, such as a moving average. All ranks call it."""
        with self.engine._committed(call):
            self._state.model.edits.note_step()

    def editing(self) -> AbstractContextManager[None]:
        """Like `gathered(writable=True)`, but it may be nested."""
        return nullcontext() if self.is_gathered else self.engine.gathered(writable=True)

    def synchronize(self) -> None:
        """Must come between uneven work and a collective that is not the engine's."""
        if self.shards_weights or (self.engine._parallel and self.engine._parallel.expert_server):
            self.engine.barrier()

    def _finish_reduction(self) -> FinalGradient:
        self.sync_zero_grad()
        return self._loop.reduction.finish("to read the gradient")

    def _shard_range(self, parameter: Tensor) -> range:
        return self._state.model.placement.owned_spans[self._state.indices[id(parameter)]]


def scale_losses(engine: Engine, scaling: LossScaleConfig, even_in_fp32: bool = False) -> None:
    scale = engine._loss_scale
    scale.configure(scaling, scale.is_dynamic or even_in_fp32)


def drivers_of(parameters: Iterable[Tensor]) -> list[Driver]:
    """Oldest first, which is the same order on every rank."""
    wanted, drivers = list(parameters), list(job.state(_Drivers).values())
    return [driver for driver in drivers if any(map(driver.holds, wanted))]


def run_backward(loss: Tensor, drivers: Sequence[Driver], weight: float, retain: bool) -> None:
    for driver in drivers:
        driver.sync_zero_grad()
    backward(loss, [driver.engine for driver in drivers], weight, retain_graph=retain)
