"""Sums with the same bits on any ranks: gradients travel apart, and are added in turn order.

A part that arrives before its turn is *parked*. Every rank keeps the books for every parameter,
its own or not, so that all agree on when too much is parked.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.optim import kernels
from shoal.sharding.partitioned.coordinator import ReadyBucket, Transfer
from shoal.sharding.partitioned.reducer import Reducer, slots_in

DEFERRED_BYTES = 64 << 20  # On each rank. With more, ranks that are ahead wait for the others.

Target = tuple[int, bool]  # A parameter's index, and whether it is its late sum.


@dataclass(eq=False)
class _Part:
    micro_step: int
    values: Tensor | None  # None once it has been added, or if none of it is this rank's.


class OrderedReducer(Reducer):
    in_order = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._late_sums: dict[int, Tensor] = {}
        self.reset()

    def reset(self) -> None:
        super().reset()
        ranks = self._plan.ranks
        self._floors = list(range(ranks))
        self._next_micro_steps: dict[Target, list[int]] = defaultdict(lambda: [0] * ranks)
        self._deferred: dict[Target, list[_Part]] = {}
        self._deferred_bytes = 0  # On all ranks.
        self._begun: set[Target] = set()

    def is_early(self, ready: ReadyBucket) -> bool:
        crowded = self._deferred_bytes > DEFERRED_BYTES * self._plan.ranks
        # A rank that was held back would hold up its partners, whose turns it is waiting for.
        return crowded and not self._plan.in_lockstep and ready.micro_step > min(self._floors)

    def move_floors(self, floors: list[int]) -> Transfer | None:
        moved, self._floors = floors != self._floors, floors
        due = self._take_due(list(self._deferred)) if moved else []
        return Transfer((), lambda: self._add(due)) if due else None

    def serve(self, ready_buckets: Mapping[int, ReadyBucket], ours: Tensor | None) -> Transfer:
        _, number, late, _, _ = next(iter(ready_buckets.values()))
        bucket = self._plan.buckets[number]
        shard, senders = self._plan.shard(bucket), len(ready_buckets) - (ours is not None)
        room = self._new_buffer(bucket, senders * len(shard)).view(senders, len(shard))
        work, received = self._collectives.scatter_parts(
            ours, bucket.bounds, list(ready_buckets), room
        )
        parts = []
        for rank, ready in ready_buckets.items():
            for slot in slots_in(bucket, ready.slots):
                cut = self._plan.cuts.get(slot.index)
                parts.append(_Part(ready.micro_step, received[rank][cut] if cut else None))
                queue = self._deferred.setdefault((slot.index, late), [])
                bisect.insort(queue, parts[-1], key=lambda part: part.micro_step)
                self._next_micro_steps[slot.index, late][rank] = ready.micro_step + self._plan.ranks
                self._deferred_bytes += self._bytes_of(slot.index)
        due = self._take_due([(slot.index, late) for slot in bucket.slots])

        def add() -> None:
            self._add(due)
            for part in parts:
                if part.values is not None:  # A view would keep its whole buffer alive.
                    part.values = part.values.clone()

        return Transfer([work], add)

    def complete(self, filled: list[int]) -> float:
        assert not self._deferred
        for index, late in self._begun:
            if late:
                kernels.accumulate(self._total(index), self._late_sums[index], 1.0, False)
        return super().complete(filled)

    def _take_due(self, targets: list[Target]) -> list[tuple[Target, _Part]]:
        due = []
        for target in self._deferred.keys() & targets:
            queue = self._deferred[target]
            first_missing = min(map(max, self._floors, self._next_micro_steps[target]))
            while queue and queue[0].micro_step < first_missing:
                due.append((target, queue.pop(0)))
                self._deferred_bytes -= self._bytes_of(target[0])
            if not queue:
                del self._deferred[target]
        return due

    def _add(self, due: list[tuple[Target, _Part]]) -> None:
        for target, part in due:
            values, part.values = part.values, None
            if values is not None:
                total = (self._late_total if target[1] else self._total)(target[0])
                values = self._plan.to_optimizer(values)
                kernels.accumulate(total, values, 1.0, target not in self._begun)
                self._begun.add(target)

    def _late_total(self, index: int) -> Tensor:
        if index not in self._late_sums:
            self._late_sums[index] = torch.empty_like(self._total(index))
        return self._late_sums[index]

    def _bytes_of(self, index: int) -> int:
        number, _, slot = self._plan.places[index]
        return slot.spec.size * self._plan.buckets[number].master_dtype.itemsize
