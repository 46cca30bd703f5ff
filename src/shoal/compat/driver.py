"""What the adapters need of an engine beyond its public calls. No other part reaches into one."""

import itertools
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal.checkpoint.load.loader import Loaded
from shoal.checkpoint.load.model_match import Request
from shoal.comm.control import values
from shoal.config import Config
from shoal.engine import Engine, backward
from shoal.engine.step import StepStats
from shoal.errors import CheckpointError, ConfigError, ShoalError, describe_error
from shoal.optim.loss_scale import ScaleRules
from shoal.optim.rule import StateArray
from shoal.sharding.params.resharded import Resharded

Folder = str | os.PathLike[str]

_drivers: weakref.WeakValueDictionary[int, "Driver"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Driver:
    """An engine that sums its gradients, so that the caller decides what each is worth."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None, config: Config) -> None:
        for earlier in drivers_of(model.parameters()):
            earlier.close()
        self.model, self.optimizer = model, optimizer
        self.engine = Engine(model, optimizer, replace(config, reduce="sum"))
        self._state = self.engine._state
        self.loss_scale = self._state.loss_scale
        self.has_gradients = False  # Whether there was a backward call since the last step.
        self.keeps_gradients = False  # Whether they outlast zero_grad().
        self.latest: StepStats | None = None
        self._number = next(_numbers)
        _drivers[self._number] = self

    @property
    def shards_weights(self) -> bool:
        return any(isinstance(parameter, Resharded) for parameter in self._state.model.parameters)

    @property
    def has_slices(self) -> bool:
        return bool(self._state.channel.shard_channel)

    @property
    def is_gathered(self) -> bool:
        return self._state.model.is_gathered

    def holds(self, parameter: Tensor) -> bool:
        return id(parameter) in self._state.indices

    def scale_losses(self, rules: ScaleRules, even_in_fp32: bool = False) -> None:
        scale_losses(self.engine, rules, even_in_fp32)

    def set_scheduler(self, scheduler: Any) -> None:
        """The engine advances it from now on."""
        if scheduler is not None and not callable(getattr(scheduler, "step", None)):
            raise ConfigError(f"A {type(scheduler).__name__} is no scheduler, as it has no step().")
        self._state.optimizers.schedulers = [] if scheduler is None else [scheduler]

    def zero_grad(self) -> None:
        if not self.has_gradients:
            return
        if self.keeps_gradients and not self._state.model.gradients.final:
            self._state.model.gradients.hide_placeholders()
            warnings.warn(
                "zero_grad() keeps the gradients in the middle of an accumulation, as it does in "
                "DeepSpeed's stages 2 and 3.",
                stacklevel=3,
            )
            return
        self.engine.zero_grad()
        self.has_gradients = False

    def norm(self) -> float:
        """Of the gradient so far. No backward call may follow before the step."""
        self.notice_clearing()
        return self.engine._finish_reduction().norm

    def step(self, clip_norm: float | None, schedule: dict[str, Any] | None) -> StepStats:
        """`schedule` has the arguments with which to advance the engine's scheduler."""
        self.notice_clearing()
        self.has_gradients = False
        self.latest = self.engine._step(clip_norm, schedule or {})
        return self.latest

    def notice_clearing(self) -> None:
        """Catches up with a zero_grad() of the bare model or optimizer."""
        if self._state.model.gradients.were_cleared:
            self.zero_grad()

    def close(self) -> None:
        _drivers.pop(self._number, None)
        self.engine.close()

    def claim(self, folder: Folder, call: str) -> None:
        """Keeps other jobs out of a folder in which the adapter makes a folder for each save."""
        with self.engine._collective(call):
            self.engine._saver.lease_tree(folder)

    def lease_to_resume(self, folder: Folder, request: Request, call: str) -> None:
        with self.engine._collective(call):
            self.engine._saver.lease_to_resume(folder, request)

    def save(self, folder: Folder, extra: Any, with_frozen: bool = True) -> None:
        self.engine._save(folder, extra, True, 1, with_frozen)

    def load(self, folder: Folder, request: Request, scheduler: Any = None) -> Loaded | None:
        """`scheduler` is one that the engine does not advance, and that the save may hold."""
        schedulers = self._state.optimizers.schedulers
        self._state.optimizers.schedulers = [scheduler] if scheduler else schedulers
        # A save knows a scheduler by the optimizer itself, and not by an adapter's view of it.
        views = [
            (s, s.optimizer) for s in self._state.optimizers.schedulers if hasattr(s, "optimizer")
        ]
        try:
            for each, _ in views:
                each.optimizer = self.optimizer
            wanted = request.schedulers and bool(self._state.optimizers.schedulers)
            request = replace(request, schedulers=wanted, follows_script=False)
            loaded = self.engine._load(folder, request)
        finally:
            self._state.optimizers.schedulers = schedulers
            for each, view in views:
                each.optimizer = view
        self.has_gradients &= not loaded
        return loaded

    def weights(self, with_frozen: bool = True) -> dict[str, Any]:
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

    def joined_weights(self, with_frozen: bool) -> dict[str, Any] | None:
        """The same for a model that is cut into slices, for which all ranks call it. Else None."""
        if not self.has_slices:
            return None
        state, casts = self.engine.state_dict(), dict[int, Tensor]()
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            values = state.pop(name)
            if with_frozen or parameter.requires_grad:
                state[name] = casts.setdefault(id(parameter), values.to(parameter.dtype))
        return state

    def on_first_rank(self, name: str, work: Callable[[], object]) -> None:
        """The others serve their shards meanwhile, and all raise if it fails."""
        failure = None
        try:
            if self.engine.rank == 0:
                work()
        except Exception as error:
            failure = error
        with self.engine._collective(name), self._state.channel.sync_errors():
            if failure:
                raise CheckpointError(f"{name} failed: {describe_error(failure)}") from failure

    def weight_part(self, parameter: Tensor) -> Tensor:
        return self._state.model.placement.read_part(self._state.indices[id(parameter)]).clone()

    def gradient_part(self, parameter: Tensor) -> Tensor | None:
        index = self._state.indices[id(parameter)]
        shard, part = self.engine._finish_reduction().shards.get(index), self._part(parameter)
        return shard.gradient[part.start - shard.start :][: len(part)].clone() if shard else None

    def state_part(self, parameter: Tensor) -> dict[str, Any]:
        """The optimizer's state for this rank's part, with its arrays flat."""
        part, rules = self._part(parameter), self._state.optimizers.rules
        return {
            name: torch.cat([chunk.clone() for chunk in value.read(part)])
            if isinstance(value, StateArray)
            else value
            for rule in (rules if part else ())
            for name, value in rule.state_of(parameter).items()  # type: ignore[arg-type]
        }

    def join(self, name: str, parameter: Tensor, part: Tensor | None) -> Tensor | None:
        """The whole of which each rank has a part, or None if none has. All ranks call it."""
        with self.engine._collective(name):
            whole = values.concatenate(
                self._state.channel.shard_channel or self._state.channel, part
            )
        if whole is None or whole.numel() != parameter.numel():
            return whole
        whole, split = whole.view(parameter.shape), self.engine._split
        whole = split.join(self._state.indices[id(parameter)], whole) if split else whole
        return whole.to(self.engine.device)

    def set_weight(self, parameter: Tensor, value: Tensor) -> None:
        """All ranks call it, with the same value."""
        index = self._state.indices[id(parameter)]
        spec = self._state.model.specs[index]

        def fill(_: int, span: range, out: Tensor) -> None:
            out.copy_(spec.slicing.take(value.detach()).flatten()[span.start : span.stop])

        with self.engine._collective("the setting of a weight"):
            with self._state.channel.sync_errors():
                if value.shape != spec.full_shape:
                    raise ShoalError(f"The value must have the shape {spec.full_shape}.")
            self._state.model.placement.overwrite([index], [], fill)
            self._state.channel.barrier()

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Like `gathered(writable=True)`, and it may be nested."""
        if self.is_gathered:
            yield
            return
        with self.engine.gathered(writable=True):
            yield

    def synchronize(self) -> None:
        """Must come between uneven work and a collective that is not the engine's."""
        if self.shards_weights or (self.engine._split and self.engine._split.expert_server):
            self.engine.barrier()

    def _part(self, parameter: Tensor) -> range:
        return self._state.model.placement.parts[self._state.indices[id(parameter)]]


def scale_losses(engine: Engine, rules: ScaleRules, even_in_fp32: bool = False) -> None:
    scale = engine._state.loss_scale
    scale.follow(rules, scale.is_dynamic or even_in_fp32)


def drivers_of(parameters: Iterable[Tensor]) -> list[Driver]:
    """Oldest first, which is the same order on every rank."""
    wanted = list(parameters)
    return [driver for driver in list(_drivers.values()) if any(map(driver.holds, wanted))]


def run_backward(loss: Tensor, drivers: Sequence[Driver], weight: float, retain: bool) -> None:
    for driver in drivers:
        driver.notice_clearing()
    backward(loss, [driver.engine for driver in drivers], weight, retain_graph=retain)
    for driver in drivers:
        driver.has_gradients = True


def local_optimizer_state(driver: Driver) -> dict[str, Any]:
    """Laid out as torch's state dict, with only this rank's part of each array."""
    assert driver.optimizer
    numbers, state, groups = itertools.count(), dict[int, Any](), []
    for group in driver.optimizer.param_groups:
        places = [next(numbers) for _ in group["params"]]
        groups.append(group | {"params": places})
        state |= dict(zip(places, map(driver.state_part, group["params"]), strict=True))
    return {"state": {place: each for place, each in state.items() if each}, "param_groups": groups}
