"""The parts of an engine that are saved in a checkpoint and restored from one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from shoal.config import Config
from shoal.data.position import DataPosition
from shoal.hf.models import plain_name
from shoal.hf.quantized import find_quantized
from shoal.kernels.quantized import Quantization
from shoal.optim.loss_scale import LossScale
from shoal.optim.optimizers import Optimizers
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.optimizer_shards import OptimizerShards
from shoal.sharding.sharded_model import ShardedModel
from shoal.system.platform import cpu_model

SEED = "Config.seed"
# Keys of a parameter group that are no hyperparameters. The script sets them, not the checkpoint.
_NOT_SETTINGS = {"params", "param_names", "foreach", "fused", "capturable", "differentiable"}


class InitialSettings:
    """The parameter groups' settings and the schedulers' states when the engine was created."""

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
    shards: OptimizerShards
    initial: InitialSettings
    position: DataPosition
    loss_scale: LossScale
    conditions: dict[str, str]  # What bit-identical results depend on, such as the seed and CPU.
    mesh: Mesh

    @property
    def indices(self) -> dict[int, int]:
        """Maps each parameter's `id` to its index."""
        return self.shards.indices

    @cached_property
    def names(self) -> list[list[str]]:
        """The names of each parameter, by its index. A tied weight has several."""
        return [list(dict.fromkeys(map(plain_name, spec.names))) for spec in self.model.specs]

    @cached_property
    def quantized(self) -> dict[int, Quantization]:
        """By the index of each packed weight."""
        return {self.indices[key]: form for key, form in find_quantized(self.model.module).items()}

    def members(self, group: dict[str, Any]) -> list[int]:
        return [self.indices[id(parameter)] for parameter in group["params"]]

    def buffer_ids(self) -> set[int]:
        return set(map(id, self.model.module.buffers()))

    def other_state(self) -> dict[str, Any]:
        """The state dict's entries that are not parameters: buffers and modules' extra state."""
        ours = {name for names in self.names for name in names}
        state = self.model.module.state_dict(keep_vars=True)
        return {
            name: value
            for name, value in state.items()
            if id(value) not in self.indices and plain_name(name) not in ours
        }


def describe_conditions(
    config: Config, context: EngineContext, specs: Sequence[ParameterSpec]
) -> dict[str, str]:
    conditions = {SEED: str(config.seed), "Config.precision": config.precision}
    conditions["Config.optimizer_state"] = config.optimizer_state
    conditions["Config.quantize"] = str(config.quantize)
    conditions["Config.diloco"] = str(config.diloco)
    conditions["Config.loco"] = str(config.loco)
    conditions["Offload.zenflow"] = str(context.offload.zenflow)
    conditions["the number of workers"] = str(context.mesh.workers.size)
    conditions["device"] = context.device.type
    if context.device.type == "cpu" and context.ordered:  # Only then is training deterministic.
        conditions |= {"CPU": cpu_model(), "torch": str(torch.__version__)}
        conditions["the split by tensor, sequence and expert"] = str(config.degrees)
        if any(len(spec.names) > 1 for spec in specs):
            conditions["the use of a pipeline with tied weights"] = str(
                config.pipeline_parallel > 1
            )
        conditions["Config.kernels"] = config.kernels
        conditions["Config.gather_dtype"] = config.gather_dtype
        conditions["Config.sequence_chunk"] = str(config.sequence_chunk)
        conditions["Config.compile"] = str(config.compile)
        conditions["threads per rank"] = str(torch.get_num_threads())
    return conditions


def settings_in(group: dict[str, Any]) -> Any:
    return without_code({key: value for key, value in group.items() if key not in _NOT_SETTINGS})


def without_code(state: Any) -> Any:
    """Drops the functions from a scheduler's state. The resuming script creates them again."""
    if type(state) is dict:
        return {key: without_code(value) for key, value in state.items() if not _is_code(value)}
    return list(map(without_code, state)) if type(state) is list else state


def _is_code(value: object) -> bool:
    return callable(value) or (isinstance(value, list | tuple) and any(map(callable, value)))
