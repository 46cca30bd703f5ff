"""The parts of an engine that a checkpoint takes its state from, and gives it back to."""

import copy
import platform
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch

from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.data.position import Position
from shoal.hf.models import plain_name
from shoal.optim.loss_scale import LossScale
from shoal.optim.optimizers import Optimizers
from shoal.optim.rule import Rule
from shoal.sharding.context import EngineContext
from shoal.sharding.sharded_model import ShardedModel

SEED = "Config.seed"
# These choose an implementation. The script decides them, and not the checkpoint.
_NOT_SETTINGS = {
    "params",
    "param_names",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
}


class Initial:
    """The settings of the groups and the states of the schedulers, as the script made them."""

    def __init__(self, optimizers: Optimizers) -> None:
        states = {id(group): settings_in(group) for group in optimizers.groups}
        for scheduler in optimizers.schedulers:
            if hasattr(scheduler, "state_dict"):
                states[id(scheduler)] = without_code(scheduler.state_dict())
        self._states: dict[int, dict[str, Any]] = copy.deepcopy(states)

    def of(self, owner: object) -> dict[str, Any]:
        return self._states.get(id(owner), {})


@dataclass(frozen=True)
class EngineState:
    channel: Channel
    model: ShardedModel
    optimizers: Optimizers
    initial: Initial
    position: Position
    loss_scale: LossScale
    conditions: dict[str, str]  # What equal bits depend on.
    mesh: Mesh

    @cached_property
    def indices(self) -> dict[int, int]:
        """Of the parameters, by their ids."""
        return {id(parameter): index for index, parameter in enumerate(self.model.parameters)}

    @cached_property
    def names(self) -> list[list[str]]:
        """By index, all that each parameter goes by."""
        return [list(dict.fromkeys(map(plain_name, spec.names))) for spec in self.model.specs]

    def members(self, group: dict[str, Any]) -> list[int]:
        return [self.indices[id(parameter)] for parameter in group["params"]]

    def other_state(self) -> dict[str, Any]:
        """What the model's state dict has besides parameters, such as buffers."""
        ours = {name for names in self.names for name in names}
        state = self.model.module.state_dict(keep_vars=True)
        return {
            name: value
            for name, value in state.items()
            if id(value) not in self.indices and plain_name(name) not in ours
        }


def describe_conditions(config: Config, context: EngineContext) -> dict[str, str]:
    conditions = {SEED: str(config.seed), "Config.precision": config.precision}
    conditions["device"] = context.device.type
    if context.device.type == "cpu" and context.ordered:  # Only there are equal bits promised.
        conditions |= {"CPU": _cpu_model(), "torch": str(torch.__version__)}
        conditions["the split by tensor, sequence and expert"] = str(config.degrees)
        conditions["threads per rank"] = str(torch.get_num_threads())
    return conditions


def settings_in(group: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = without_code(
        {k: v for k, v in group.items() if k not in _NOT_SETTINGS}
    )
    return settings


def without_code(state: Any) -> Any:
    """Leaves out the functions in a scheduler's state. The script that resumes makes them anew."""
    if type(state) is dict:
        return {key: without_code(value) for key, value in state.items() if not _is_code(value)}
    return list(map(without_code, state)) if type(state) is list else state


def shared_state(rule: Rule) -> dict[Any, Any]:
    """What an optimizer keeps for all parameters together."""
    return {k: v for k, v in dict.items(rule.optimizer.state) if not isinstance(k, torch.Tensor)}


def _is_code(value: object) -> bool:
    return callable(value) or (isinstance(value, list | tuple) and any(map(callable, value)))


@cache
def _cpu_model() -> str:
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return platform.machine()
