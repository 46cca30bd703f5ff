"""Checks that a model fits in memory, before anything is allocated for it."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shoal._utils.formatting import describe_bytes, describe_needs
from shoal.comm.control.channel import Channel
from shoal.config import Config, Offload
from shoal.errors import ConfigError
from shoal.optim.wrapper import Needs
from shoal.sharding.context import EngineContext
from shoal.sharding.partitioned.stage_plan import StagePlan, merge_specs, plan_merged
from shoal.system import devices
from shoal.system.memory import available_memory

# Those that are worth suggesting, by their names in `shoal plan` and `shoal train`.
OFFLOADS = {
    "none": Offload(),
    "optimizer": Offload(optimizer="host"),
    "activations": Offload(activations=True),
    "weights": Offload(optimizer="host", weights=True),
    "all": Offload(optimizer="host", weights=True, activations=True),
    "disk": Offload(optimizer="disk", folder="scratch"),
    "all-disk": Offload(optimizer="disk", weights="disk", folder="scratch"),
}
_MOST_DOUBLINGS = 12


def check_memory(
    plan: StagePlan, context: EngineContext, parameters: Sequence[nn.Parameter], channel: Channel
) -> None:
    """All ranks call it."""
    # The ranks' own copies are about to be freed. A memory-mapped copy frees nothing, but we
    # cannot detect that, and must not reject a model that would fit.
    own: Counter[torch.device] = Counter()
    for parameter in parameters:
        own[parameter.device] += parameter.nbytes * (
            0 not in parameter.stride()
        )  # Or a placeholder.
    on_device, ours = _count_needs(plan)
    by_rank = channel.all_gather([own[torch.device("cpu")], *ours.values()])
    neighbours = [by_rank[rank] for rank in channel.control.host.ranks]
    freed, *totals = map(sum, zip(*neighbours, strict=True))
    with channel.sync_errors():
        free = devices.free_memory(plan.device) if on_device else None
        for_rank = float("inf") if free is None else free + own[plan.device]
        for_host = available_memory() + freed
        for place, needs, available in (
            ("this host", dict(zip(ours, totals, strict=True)), for_host),
            (plan.device, on_device, for_rank),
        ):
            if sum(needs.values()) > available:
                raise ConfigError(
                    f"The model is too large for {place}. {describe_needs(needs)}, and "
                    f"{describe_bytes(available)} is available. "
                    f"{_name_nearest(plan, context, for_rank, for_host / len(neighbours))}"
                    "`shoal plan` ranks the layouts that fit with the activations too."
                )


def spell_settings(settings: Mapping[str, Any]) -> str:
    """As the arguments of a `Config`."""

    def spell(value: object) -> str:
        if not isinstance(value, Offload):
            return repr(value).replace("'", '"')
        return f"shoal.Offload({spell_settings({k: v for k, v in vars(value).items() if v})})"

    return ", ".join(f"{name}={spell(value)}" for name, value in settings.items())


def _count_needs(plan: StagePlan) -> tuple[dict[str, int], dict[str, int]]:
    """On its accelerator, and on its host."""
    on_device, on_host = plan.memory_needs()
    return ({}, on_device | on_host) if plan.device.type == "cpu" else (on_device, on_host)


def _name_nearest(plan: StagePlan, context: EngineContext, *room: float) -> str:
    """`room` is the bytes that a rank has on its accelerator, and on its host."""
    specs = merge_specs((spec, spec.size) for spec in plan.layout.specs)
    config, shard, experts = context.config, context.mesh.shard.size, context.mesh.expert.size

    def fits(other: Config, ranks: int) -> bool:
        stage, replicas = other.stage, 1 if context.has_workers else other.replicas
        if context.is_shared and replicas == config.replicas and ranks == shard:
            stage, replicas, ranks = 3, 1, ranks // replicas
        offload = other.offload or Offload()
        theirs = plan_merged(
            specs, ranks, replicas, experts, stage, plan.ordered, plan.device, offload
        )
        return all(sum(n.values()) <= r for n, r in zip(_count_needs(theirs), room, strict=True))

    for changes in _list_changes(plan, context):
        with suppress(ConfigError):  # It may conflict with another setting.
            if fits(replace(config, **changes), shard):
                return f"The nearest layout in which that fits has {spell_settings(changes)}. "
    sharded = replace(config, stage=3, replicas=1)
    for factor in (2 << each for each in range(_MOST_DOUBLINGS)):
        if fits(sharded, shard * factor):
            return (
                f"In stage 3 and without replicas, that fits on {factor} times as many hosts. Or "
                "train fewer parameters, as LoRA does, or keep them on disk with Offload. "
            )
    return "Train fewer parameters, as LoRA does. "


def _list_changes(plan: StagePlan, context: EngineContext) -> Iterator[dict[str, Any]]:
    """To the settings, from those that cost the least time."""
    config, changes = context.config, dict[str, Any]()
    for stage in range(plan.stage + 1, 4):
        yield (changes := {"stage": stage})
    if config.replicas > 1 and not context.has_workers:
        yield (changes := changes | {"replicas": 1})
    can_offload = all(wrapper.needs is Needs.ELEMENTS for wrapper in context.wrappers)
    names = ["disk"] if plan.device.type == "cpu" else ["optimizer", "weights", "disk"]
    for name in names if can_offload and context.wrappers else ():
        offload = replace(OFFLOADS[name], activations=plan.offload.activations)
        yield changes | {"offload": offload}
