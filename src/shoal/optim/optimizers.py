"""An engine's optimizers and schedulers: wraps and steps them, and refuses their direct use."""

import hashlib
import warnings
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from shoal._utils.torch_internals import STATE_DICT_HOOKS, STEP_HOOKS, STEPPED_FLAG
from shoal.errors import ConfigError, ShoalError
from shoal.optim import registry
from shoal.optim.generic import GenericWrapper
from shoal.optim.stores import Store
from shoal.optim.wrapper import Group, Needs, OptimizerWrapper, Shard


class Optimizers:
    def __init__(self, optimizers: Any, schedulers: Any) -> None:
        self.wrappers = [_wrap(optimizer) for optimizer in _as_list(optimizers)]
        self.schedulers = _as_list(schedulers)
        self._known_ids = self._parameter_ids()
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._updating = False
        self.schedule_steps = 0  # How often the schedulers have been advanced.
        for scheduler in self.schedulers:
            self._check_scheduler(scheduler)

    @property
    def groups(self) -> list[Group]:
        return [group for wrapper in self.wrappers for group in wrapper.optimizer.param_groups]

    def shard(self, spans: Mapping[nn.Parameter, range], store: Store) -> None:
        """Keeps only the state of `spans` on this rank. From now on only `update` may step."""
        for wrapper in self.wrappers:
            wrapper.shard_state(spans, store)
            if wrapper.traits.fused:
                wrapper.optimizer.state = _ShardedState()
            self._hooks += [
                wrapper.optimizer.register_step_pre_hook(self._refuse_step),
                wrapper.optimizer.register_state_dict_pre_hook(_refuse_state),
                wrapper.optimizer.register_load_state_dict_pre_hook(_refuse_state),
            ]

    def release(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for wrapper in self.wrappers:
            wrapper.optimizer.state = defaultdict(dict)
        self.wrappers, self.schedulers = [], []

    def check_unchanged(self) -> None:
        if self._parameter_ids() != self._known_ids:
            raise ShoalError(
                "The optimizer's parameters changed after the Engine was made. Give it every "
                "parameter at the start, and freeze those that you train later."
            )
        for wrapper in self.wrappers:
            if wrapper.traits.fused and type(wrapper.optimizer.state) is not _ShardedState:
                wrapper.optimizer.state = _ShardedState()
                _refuse_state()
            _refuse_step_hooks(wrapper.optimizer, ours={hook.id for hook in self._hooks})

    def describe(self) -> dict[str, str]:
        """What the ranks must agree on at the start. Each keeps a shard of its own state."""
        samples = [
            value.to_dense().flatten()[:64].tolist()
            for wrapper in self.wrappers
            for _, parameter in wrapper.parameters()
            if (state := wrapper.optimizer.state.get(parameter)) and state.get("step", 1)
            for value in state.values()
            if isinstance(value, Tensor) and not value.is_meta
        ]
        names = [type(wrapper.optimizer).__name__ for wrapper in self.wrappers]
        return {
            "the optimizer": ", ".join(names),
            "the number of schedulers": str(len(self.schedulers)),
            "the optimizer's state": f"one with digest {repr_digest(samples)}"
            if samples
            else "empty",
        }

    def settings(self) -> dict[str, str]:
        """The hyperparameters, which must be the same on every rank that updates a shard."""
        return {
            f"{key!r} of group {index} of optimizer {number}": text
            for number, wrapper in enumerate(self.wrappers)
            if wrapper.needs is not Needs.EVERYTHING
            for index, group in enumerate(wrapper.optimizer.param_groups)
            for key, value in group.items()
            if key != "params" and (text := _describe_setting(value))
        }

    def warn_if_unsharded(self) -> None:
        for wrapper in self.wrappers:
            if wrapper.needs is Needs.EVERYTHING:
                warnings.warn(
                    f"{type(wrapper.optimizer).__name__} may keep statistics across parameters, so "
                    "rank 0 runs its whole step while the others wait. Torch's own are sharded.",
                    stacklevel=3,
                )

    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        self._updating = True
        try:
            for wrapper in self.wrappers:
                wrapper.update(shards, scale)
        finally:
            self._updating = False

    def advance_schedules(self, arguments: dict[str, Any]) -> None:
        for wrapper in self.wrappers:
            setattr(wrapper.optimizer, STEPPED_FLAG, True)
        for scheduler in self.schedulers:
            scheduler.step(**arguments)

    def _parameter_ids(self) -> list[int]:
        return [id(parameter) for wrapper in self.wrappers for _, parameter in wrapper.parameters()]

    def _check_scheduler(self, scheduler: Any) -> None:
        name = type(scheduler).__name__
        if isinstance(scheduler, optim.lr_scheduler.ReduceLROnPlateau):
            raise ConfigError(
                f"{name} needs a metric, so the engine cannot advance it. Leave it out of Engine() "
                "and call scheduler.step(engine.all_reduce(metric, 'mean')) on every rank."
            )
        if not callable(getattr(scheduler, "step", None)) or isinstance(scheduler, optim.Optimizer):
            raise ConfigError(f"scheduler must be a learning-rate scheduler, not a {name}.")
        ours = [wrapper.optimizer for wrapper in self.wrappers]
        if not ours or getattr(scheduler, "optimizer", ours[0]) not in ours:
            raise ConfigError(
                f"The {name} schedules an optimizer that the Engine was not given. Pass both."
            )

    def _refuse_step(self, *_: object) -> None:
        if not self._updating:
            raise ShoalError("This optimizer belongs to an Engine. Call engine.step() instead.")


def is_managed(optimizer: optim.Optimizer) -> bool:
    return _refuse_state in getattr(optimizer, STATE_DICT_HOOKS[0]).values()


def repr_digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _wrap(optimizer: object) -> OptimizerWrapper:
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise ConfigError(
            f"optimizer must be a torch.optim.Optimizer, a list of them or None, not a {name}. "
            "The call is Engine(model, optimizer, config)."
        )
    for refused, reason in registry.REFUSED.items():
        if isinstance(optimizer, refused):
            raise ConfigError(f"{name} cannot be sharded: {reason}.")
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise ConfigError(f"A sharded step has no gradient. Make the {name} not differentiable.")
    _refuse_step_hooks(optimizer, ours=set())
    traits = registry.traits_of(optimizer)
    return (traits.fused or GenericWrapper)(optimizer, traits)


def _refuse_step_hooks(optimizer: optim.Optimizer, ours: set[int]) -> None:
    if {key for name in STEP_HOOKS for key in getattr(optimizer, name)} - ours:
        raise ConfigError(
            f"The {type(optimizer).__name__} has step hooks, which would see only a part of the "
            "step. Remove them, and do their work before or after engine.step()."
        )


def _refuse_state(*_: object) -> NoReturn:
    raise ShoalError(
        "This optimizer's state is sharded over the ranks of an Engine, so it has no state dict, "
        "and cannot be read or edited. Use engine.save() and engine.load(), or load a state dict "
        "before the Engine is made. To reset it, close() the engine and make a new one."
    )


class _ShardedState(defaultdict[Tensor, Any]):
    """Raises on use. With an empty `optimizer.state`, a reset of the moments would do nothing."""

    __getitem__ = __setitem__ = clear = pop = values = items = _refuse_state

    def __reduce__(self) -> tuple[Any, ...]:
        _refuse_state()


def _describe_setting(value: object) -> str:
    """Returns "" for a value that is not a plain hyperparameter."""
    if isinstance(value, Tensor):
        return repr(value.tolist())
    if isinstance(value, list | tuple):
        return ", ".join(map(_describe_setting, value))
    return str(value) if isinstance(value, Real | str) else ""
