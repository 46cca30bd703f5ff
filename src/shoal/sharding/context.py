"""The engine context: what a model is set up with. It resolves "auto", and checks settings."""

import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from shoal import _native
from shoal._utils.formatting import describe_names, describe_ranks
from shoal._utils.logs import script_level
from shoal.comm.control.channel import Channel
from shoal.comm.hosts import Host
from shoal.comm.mesh import Mesh
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.optim.one_bit import OneBit
from shoal.optim.wrapper import Needs, OptimizerWrapper
from shoal.sharding.layout.blocks import find_blocks
from shoal.sharding.layout.buckets import ParameterSpec, Role
from shoal.system import devices


@dataclass(frozen=True)
class EngineContext:
    config: Config
    channel: Channel
    wrappers: Sequence[OptimizerWrapper]
    device: torch.device
    is_shared: bool  # Whether the placement is the shared one.
    ordered: bool  # Whether gradients are summed in micro-step order, which is deterministic.
    offload: Offload
    mesh: Mesh
    has_workers: bool  # Whether replicas keep their gradients to themselves. There may be one.
    inherited: Mapping[str, _native.Segment] | None = None  # See `shared/arena.py`.


def make_context(
    config: Config, channel: Channel, wrappers: Sequence[OptimizerWrapper]
) -> EngineContext:
    host = channel.control.host
    has_workers = _check_workers(config, wrappers)
    mesh = Mesh(config, host.rank, len(host.global_ranks), has_workers)
    device, offload = _choose_device(config, host), config.offload or Offload()
    is_local = len(host.hosts) == 1 or (
        (has_workers or config.replicas * config.pipeline_parallel > 1)
        and mesh.partitions_are_on_one_host(host.hosts)
    )
    if config.placement == "shared" and not is_local:
        parts = "; ".join(map(describe_ranks, host.hosts))
        raise ConfigError(
            f"The ranks cannot all share memory, as they are on different hosts ({parts}). Use "
            "placement='auto', one of `replicas` for each host, or start all ranks as one user in "
            "one network namespace."
        )
    check_offloadable(offload, wrappers)
    if config.diloco and config.reduce_dtype != "fp32" and mesh.shard.size == 1 < mesh.workers.size:
        raise ConfigError(
            "reduce_dtype is for the ranks of one worker, and each has only one. For what travels "
            f"between them, use DiLoCo(dtype={config.reduce_dtype!r})."
        )
    to_host = offload.optimizer == "host" and offload.weights != "disk"
    to_host |= True in (offload.weights, offload.activations)
    if to_host and device.type == "cpu" and host.rank == 0:
        warnings.warn(
            "Offload to the host saves nothing, as the model computes there. On the CPU, only "
            "'disk' frees memory.",
            stacklevel=script_level(),
        )
    may_share = config.placement != "partitioned" and not config.needs_collectives
    is_shared = device.type == "cpu" and is_local and may_share
    sends_nothing = is_shared and mesh.replicate.size == 1
    is_exact = device.type == "cpu" and (config.reduce_dtype == "fp32" or sends_nothing)
    ordered = is_exact if config.reproducible == "auto" else config.reproducible
    return EngineContext(
        config, channel, wrappers, device, is_shared, ordered, offload, mesh, has_workers
    )


def _check_workers(config: Config, wrappers: Sequence[OptimizerWrapper]) -> bool:
    one_bit = next((w.optimizer for w in wrappers if isinstance(w.optimizer, OneBit)), None)
    if not one_bit:
        return bool(config.diloco and wrappers)
    name, is_split = type(one_bit).__name__, max(*config.degrees, config.pipeline_parallel) > 1
    others = {"model parallelism": is_split, "diloco": config.diloco, "loco": config.loco}
    if other := next(filter(others.get, others), None):
        raise ConfigError(
            f"{name} cannot be combined with {other}, as it exchanges the momenta of whole models "
            "in every step. Leave one out."
        )
    return True


def require_same_device(context: EngineContext) -> None:
    """All ranks call it."""
    context.channel.require_same(
        {"the device": context.device.type},
        "types of device",
        "One job cannot mix them. If ranks lack the GPU that they should have, check their driver "
        "and which devices are visible to them. Or give every rank Config(device='cpu').",
    )


def describe_settings(config: Config, context: EngineContext) -> dict[str, str]:
    """The settings that all ranks must share."""
    settings = vars(config) | {"device": context.device.type}
    del settings["timeout"], settings["offload"]
    for name in ("optimizer", "weights", "activations", "overlap", "zenflow"):
        settings[f"the offload of {name}"] = getattr(context.offload, name)
    return {name: str(value) for name, value in settings.items()}


def check_offloadable(offload: Offload, wrappers: Sequence[OptimizerWrapper]) -> None:
    for wrapper in wrappers if offload.optimizer else ():
        if wrapper.needs is not Needs.ELEMENTS:
            raise ConfigError(
                f"The state of {type(wrapper.optimizer).__name__} cannot be offloaded. Use Adam, "
                "AdamW or SGD, or do not offload the optimizer."
            )


def check_model_offload(offload: Offload, model: nn.Module, specs: Sequence[ParameterSpec]) -> None:
    if offload.activations and not find_blocks(model):
        raise ConfigError(
            "Activations are offloaded block by block, and this model has no repeated blocks. Put "
            "its layers in a ModuleList, or leave Offload's activations off."
        )
    if offload.weights and not offload.optimizer and all(s.role is Role.TRAINED for s in specs):
        raise ConfigError(
            "Trained weights must be where they are updated, and this model has no others. To "
            "offload them, give Offload an optimizer too: 'host' or 'disk'."
        )


def check_dtypes(device: torch.device, model: nn.Module, specs: Sequence[ParameterSpec]) -> None:
    dtypes = {spec.name: spec.dtype for spec in specs}
    dtypes |= {name: buffer.dtype for name, buffer in model.named_buffers()}
    wide = [name for name, dtype in dtypes.items() if dtype in (torch.float64, torch.complex128)]
    if wide and devices.widest_float(device) != torch.float64:
        raise ConfigError(
            f"{device} has no float64, which the model needs for {describe_names(wide)}. Call "
            "model.float() first, or use device='cpu'."
        )


def _choose_device(config: Config, host: Host) -> torch.device:
    if config.placement == "shared":
        return torch.device("cpu")
    # A rank in its own container counts as alone on its host, but may still see every GPU.
    given = os.environ.get("LOCAL_RANK", "")
    return devices.select(str(config.device), int(given) if given.isdigit() else host.local_rank)
