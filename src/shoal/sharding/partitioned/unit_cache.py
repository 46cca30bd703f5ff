"""The units whose weights a rank has all-gathered in stage 3, and the prefetch of the next."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from shoal._utils.torch_internals import has_other_references, outside_modes
from shoal.comm.control.channel import Channel
from shoal.sharding.layout.blocks import ROOT_UNIT, Ends
from shoal.sharding.layout.buckets import Unit
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.coordinator import find_coordinator
from shoal.sharding.partitioned.schedule import LEAST_AHEAD, Schedule, default_schedule
from shoal.sharding.partitioned.servers import PendingWork
from shoal.sharding.partitioned.stage_plan import StagePlan


@dataclass
class GatheredUnit:
    unit: Unit
    buffers: dict[int, Tensor]  # By bucket id.
    work: PendingWork = field(default_factory=lambda: PendingWork(()))
    edits: dict[int, object] = field(default_factory=dict)  # Those laid over it, by index.

    @cached_property
    def weights(self) -> dict[int, Tensor]:
        """By index. They are the only views of the buffers that others may hold on to."""
        with outside_modes():
            return {s.index: s.with_own_storage(self.buffers[s.bucket_id]) for s in self.unit.slots}


class UnitCache:
    """It refers to no parameter, so it can outlive the model while other ranks need its shards."""

    def __init__(
        self, plan: StagePlan, stored: Sequence[BucketWeights], channel: Channel, engine_id: int
    ) -> None:
        layout, self._device, self._is_on_disk = plan.layout, plan.device, plan.has_disk_buffers
        self._units, self._stored, self.timeout = layout.units, stored, channel.timeout
        self.coordinator, self.engine_id = find_coordinator(channel), engine_id
        self._gathered: dict[int, GatheredUnit] = {}
        self._latest: tuple[int, bool] | None = None  # The arguments of the last `get`.
        self.users: Counter[int] = Counter()  # By unit. One that has users is never evicted.
        self.unit_ids = {unit.name: unit_id for unit_id, unit in enumerate(layout.units)}
        self.before, self.after = (
            [unit_id for unit_id, unit in enumerate(layout.units) if end in unit.ends]
            for end in (Ends.BEFORE, Ends.AFTER)
        )
        self.blocks = [unit_id for unit_id, unit in enumerate(layout.units) if unit.is_block]
        self._order = [*self.before, *self.blocks, *self.after]  # A tied head is in it twice.
        self._last_positions = {unit: position for position, unit in enumerate(self._order)}
        self.coordinator.weight_servers[engine_id] = self
        self.follow(default_schedule(plan))

    def follow(self, schedule: Schedule) -> None:
        """All ranks call it, with the same schedule."""
        self._ahead, self._kept = schedule.ahead, {self.unit_ids[name] for name in schedule.kept}
        # Kept units are refilled in each step. They are too many for the pool.
        self._reused: dict[int, GatheredUnit] = {}

    def start_all_gather(self, unit: int, wanted: bool) -> PendingWork:
        """All ranks call it. All keep a unit that the schedule keeps, and others if `wanted`."""
        is_kept, exact = unit in self._kept and unit not in self._gathered, unit >= len(self._units)
        gathered = (
            self._reuse(unit) if is_kept else self._new(unit % len(self._units), buffer_pool.take)
        )
        works = [self._stored[b].all_gather(full, exact) for b, full in gathered.buffers.items()]
        gathered.work, gathered.edits = PendingWork(works), {}
        if wanted or is_kept:
            self._gathered.setdefault(unit, gathered)
        return gathered.work

    def clear(self) -> None:
        self._keep_only(set())

    def get(self, unit: int, backward: bool, end: Ends | None = None) -> GatheredUnit:
        """Waits for the unit's weights. Inside a pass, it also prefetches the next ones.

        An outer unit is at its place in the order only if `end` says which, or as backward's head.
        """
        if self._latest == (unit, backward):
            return self._gathered[unit]
        coordinator, name = self.coordinator, self._units[unit].name
        here = self.before.index(unit) if end is Ends.BEFORE else self._last_positions.get(unit)
        ahead = self._units_to_prefetch(here, backward) if coordinator.in_pass else []
        if self._units[unit].ends and not (end or (backward and unit in self.after)):
            ahead, self._latest = [], None
        else:
            self._keep_only(self._kept | {unit, *ahead, self.unit_ids.get(ROOT_UNIT, unit)})
        self._read_ahead([unit, *ahead] if self._is_on_disk else [])
        must_negotiate = coordinator.is_requesting_units or self._missing(
            [unit, *ahead[:LEAST_AHEAD]]
        )
        if not must_negotiate and not self._gathered[unit].work.works:
            self._latest = unit, backward
            return self._gathered[unit]
        activity = f"a wait for the weights of {repr(name) if name else 'the model'}"
        with coordinator.guard(activity, self.timeout):
            coordinator.collect()  # Starts the all-gather that the previous block requested.
            if unit not in self._gathered:
                coordinator.request_units(self.engine_id, self._missing([unit, *ahead[:1]]))
                coordinator.collect()
            if self._missing(ahead[:LEAST_AHEAD]):  # So one round requests many small blocks.
                coordinator.request_units(self.engine_id, self._missing(ahead))
            coordinator.wait(self._gathered[unit].work)
        self._latest = unit, backward
        return self._gathered[unit]

    def get_exact(self, unit: int) -> GatheredUnit:
        """Where `get` would round the weights. It is requested under an id after all the others."""
        unit, coordinator = unit + len(self._units), self.coordinator
        with coordinator.guard("a wait for exact weights", self.timeout):
            coordinator.request_units(self.engine_id, [unit])
            coordinator.collect()
            coordinator.wait(self._gathered[unit].work)
        return self._gathered.pop(unit)

    def _read_ahead(self, units: list[int]) -> None:
        """From the disk, for those whose all-gathers are still to start."""
        for unit in self._missing(units):
            for bucket in self._units[unit].buckets:
                self._stored[bucket.id].read_ahead()

    def _units_to_prefetch(self, here: int | None, backward: bool) -> list[int]:
        """The next ones in the model's order. A rank's own history would differ between ranks."""
        if not backward:
            first = 0 if here is None else here + 1
            return self._order[first : first + self._ahead]
        # Backward needs no embedding's weights, and has left the head when it needs the root's.
        end = len(self.before) + len(self.blocks) if here is None else here
        return self._order[max(end - self._ahead, len(self.before)) : end][::-1]

    def _new(self, unit: int, allocate: Callable[..., Tensor]) -> GatheredUnit:
        buckets = self._units[unit].buckets
        buffers = {b.id: allocate(b.size, b.dtype, self._device) for b in buckets}
        return GatheredUnit(self._units[unit], buffers)

    def _reuse(self, unit: int) -> GatheredUnit:
        old = self._reused.get(unit)
        if not old or any(map(has_other_references, old.weights.values())):
            self._reused[unit] = self._new(unit, buffer_pool.allocate)
        return self._reused[unit]

    def _missing(self, units: list[int]) -> list[int]:
        return [unit for unit in units if unit not in self._gathered]

    def _keep_only(self, units: set[int]) -> None:
        for unit in self._gathered.keys() - units:
            if not self.users[unit]:
                del self._gathered[unit]
        self._latest = None
