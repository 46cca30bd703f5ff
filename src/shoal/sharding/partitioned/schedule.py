"""The schedule: how far ahead blocks are gathered, which stay gathered, and which save activations.

A schedule only moves work in time, and never changes a result. It is the same on all ranks, even
in shard groups with slices of other sizes. Those wait for each other inside the layers, and could
deadlock if their negotiation rounds came at different places.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shoal.sharding.layout.buckets import Layout
from shoal.sharding.partitioned.stage_plan import StagePlan

# Bytes. Without a budget, these spare small blocks most of their negotiation rounds and gathers.
PREFETCHED, KEPT = 8 << 20, 32 << 20
LEAST_AHEAD = 2  # Blocks: one that is being gathered, and one that is being requested.


@dataclass(frozen=True)
class Schedule:
    ahead: int = LEAST_AHEAD  # How many blocks are prefetched.
    kept: frozenset[str] = frozenset()  # The units that stay gathered until the step.
    evicted: frozenset[str] = frozenset()  # Those whose activations are recomputed or offloaded.


def block_bytes(layout: Layout) -> dict[str, int]:
    """The size of each block's gathered weights, in the model's order."""
    return {unit.name: unit.gathered_bytes for unit in layout.units if unit.is_block}


def outer_bytes(layout: Layout) -> dict[str, int]:
    """The same for embeddings and heads."""
    return {unit.name: unit.gathered_bytes for unit in layout.units if unit.ends}


def default_schedule(plan: StagePlan) -> Schedule:
    if plan.in_lockstep or not (sizes := block_bytes(plan.layout)):
        return Schedule()
    kept = last_that_fit(outer_bytes(plan.layout) | sizes, KEPT)
    return Schedule(blocks_ahead(sizes, PREFETCHED), kept)


def blocks_ahead(sizes: Mapping[str, int], room: int) -> int:
    return max(LEAST_AHEAD, room // max(1, *sizes.values()))


def last_that_fit(sizes: Mapping[str, int], room: int) -> frozenset[str]:
    """The last blocks come first, as backward would gather them again at once."""
    chosen = []
    for name in reversed(list(sizes)):
        if (room := room - sizes[name]) < 0:
            break
        chosen.append(name)
    return frozenset(chosen)
