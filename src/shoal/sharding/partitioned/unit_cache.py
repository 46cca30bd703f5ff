"""The few units whose weights a rank has all-gathered in stage 3, and the prefetch of the next."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shoal.comm.control.channel import Channel
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Layout, ParamSlot
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.coordinator import PendingWork, find_coordinator


@dataclass
class GatheredUnit:
    buffers: dict[int, Tensor]  # By bucket id.
    work: PendingWork
    weights: dict[int, Tensor] = field(default_factory=dict)  # The results of `weight`, by index.

    def weight(self, slot: ParamSlot) -> Tensor:
        if slot.index not in self.weights:
            self.weights[slot.index] = slot.with_own_storage(self.buffers[slot.bucket_id])
        return self.weights[slot.index]


class UnitCache:
    """It refers to no parameter, so it can outlive the model while other ranks need its shards."""

    def __init__(
        self, layout: Layout, stored: Sequence[BucketWeights], channel: Channel, engine_id: int
    ) -> None:
        self._units, self._stored, self.timeout = layout.units, stored, channel.timeout
        self.coordinator, self.engine_id = find_coordinator(channel), engine_id
        self._gathered: dict[int, GatheredUnit] = {}
        self._latest: tuple[int, bool] | None = None  # The arguments of the last `get`.
        self.users: Counter[int] = Counter()  # By unit. One that has users is never evicted.
        self.unit_ids = {unit.name: unit_id for unit_id, unit in enumerate(layout.units)}
        self._blocks = [unit for name, unit in self.unit_ids.items() if name != ROOT_UNIT]
        self._positions = {unit: position for position, unit in enumerate(self._blocks)}
        self.coordinator.weight_servers[engine_id] = self

    def start_all_gather(self, unit: int, wanted: bool) -> PendingWork:
        """All ranks call it. Only those that have `wanted` the unit keep the result."""
        gathers = {b.id: self._stored[b.id].all_gather() for b in self._units[unit].buckets}
        work = PendingWork([each for _, each in gathers.values()])
        if wanted:
            buffers = {bucket_id: buffer for bucket_id, (buffer, _) in gathers.items()}
            self._gathered.setdefault(unit, GatheredUnit(buffers, work))
        return work

    def clear(self) -> None:
        self._keep_only(set())

    def get(self, unit: int, backward: bool) -> GatheredUnit:
        """Waits for the unit's weights. Inside a pass, it also prefetches the next blocks."""
        if self._latest == (unit, backward):
            return self._gathered[unit]
        coordinator, name = self.coordinator, self._units[unit].name
        ahead = self._blocks_to_prefetch(unit, backward) if coordinator.in_pass else []
        self._keep_only({unit, *ahead, self.unit_ids.get(ROOT_UNIT, unit)})
        activity = f"a wait for the weights of {repr(name) if name else 'the model'}"
        with coordinator.guard(activity, self.timeout):
            coordinator.collect()  # Starts the all-gather that the previous block requested.
            if unit not in self._gathered:
                coordinator.request_units(self.engine_id, self._missing([unit, *ahead[:1]]))
                coordinator.collect()
            if missing := self._missing(ahead):
                coordinator.request_units(self.engine_id, missing)
            self._gathered[unit].work.wait()
        self._latest = unit, backward
        return self._gathered[unit]

    def _blocks_to_prefetch(self, unit: int, backward: bool) -> list[int]:
        """The next two in the model's order. A rank's own history would differ between ranks."""
        count, step = len(self._blocks), -1 if backward else 1
        here = self._positions.get(unit, count if backward else -1)
        return [self._blocks[at] for at in (here + step, here + 2 * step) if 0 <= at < count]

    def _missing(self, units: list[int]) -> list[int]:
        return [unit for unit in units if unit not in self._gathered]

    def _keep_only(self, units: set[int]) -> None:
        self._gathered = {u: g for u, g in self._gathered.items() if u in units or self.users[u]}
        self._latest = None
