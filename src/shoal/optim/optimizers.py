"""An engine's optimizers and schedulers: wraps, shards and steps them."""

import hashlib
import warnings
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor, optim

from shoal._utils.logs import script_level
from shoal._utils.torch_internals import STEPPED_FLAG, step_hooks
from shoal.errors import ConfigError
from shoal.optim import registry
from shoal.optim.generic import GenericWrapper
from shoal.optim.wrapper import Group, Needs, OptimizerWrapper


class Optimizers:
    def __init__(self, optimizers: Any, schedulers: Any, state_format: str = "fp32") -> None:
        self.state_format = state_format
        self.wrappers = [wrap(optimizer, state_format) for optimizer in _as_list(optimizers)]
        self.schedulers = _as_list(schedulers)
        self.schedule_steps = 0  # How often the schedulers have been advanced.
        for scheduler in self.schedulers:
            self._check_scheduler(scheduler)

    @property
    def groups(self) -> list[Group]:
        return [group for wrapper in self.wrappers for group in wrapper.optimizer.param_groups]

    def parameter_ids(self) -> list[int]:
        return [id(parameter) for group in self.groups for parameter in group["params"]]

    def describe(self) -> dict[str, str]:
        """What the ranks must agree on at the start. Each keeps a shard of its own state."""
        samples = [
            value.to_dense().flatten()[:64].tolist()
            for wrapper in self.wrappers
            for _, parameter in wrapper.parameters()
            if (state := wrapper.optimizer.state.get(parameter)) and state.get("step", 1)
            for value in state.values()
            if type(value) is Tensor and not value.is_meta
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
                    "rank 0 runs its whole step while the others wait. If it updates each by "
                    f"itself, set its {registry.ATTRIBUTE} to 'per_parameter'.",
                    stacklevel=script_level(),
                )

    def advance_schedules(self, arguments: dict[str, Any]) -> None:
        for wrapper in self.wrappers:  # A load replays schedules before any step.
            setattr(wrapper.optimizer, STEPPED_FLAG, True)
        for scheduler in self.schedulers:
            scheduler.step(**arguments)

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


def run_step_hooks(wrappers: Sequence[OptimizerWrapper], after: bool) -> None:
    """As torch does around a `step()` that has no arguments."""
    for optimizer in (wrapper.optimizer for wrapper in wrappers):
        for hook in [hook for table in step_hooks(optimizer)[after] for hook in table.values()]:
            hook(optimizer, (optimizer,), {})


def has_post_hooks(wrappers: Sequence[OptimizerWrapper]) -> bool:
    return any(table for wrapper in wrappers for table in step_hooks(wrapper.optimizer)[True])


def repr_digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def wrap(optimizer: object, state_format: str) -> OptimizerWrapper:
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
    traits = registry.traits_of(optimizer)
    if state_format != "fp32" and not traits.fused:
        raise ConfigError(
            f"The state of {name} cannot be stored in {state_format}, as it has no fused kernel. "
            "Use Adam, AdamW or SGD, or leave optimizer_state out."
        )
    wrapper = (traits.fused or GenericWrapper)(optimizer, traits)
    wrapper.state_format = state_format
    return wrapper


def _describe_setting(value: object) -> str:
    """Returns "" for a value that is not a plain hyperparameter."""
    if isinstance(value, Tensor):
        return repr(value.tolist())
    if isinstance(value, list | tuple):
        return ", ".join(map(_describe_setting, value))
    return str(value) if isinstance(value, Real | str) else ""


def parameters_of(optimizers: Iterable[optim.Optimizer]) -> list[Tensor]:
    return [p for each in optimizers for group in each.param_groups for p in group["params"]]
