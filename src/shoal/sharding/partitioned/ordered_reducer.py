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
from shoal.sharding.partitioned.coordinator import Offer, Transfer
from shoal.sharding.partitioned.reducer import Sums, slots_in

PARKED_BYTES = 64 << 20  # On each rank. With more, ranks that are ahead wait for the others.

Target = tuple[int, bool]  # A parameter's index, and whether it is its late sum.


@dataclass(eq=False)
class _Part:
    turn: int
    values: Tensor | None  # None once it has been added, or if none of it is this rank's.


class OrderedSums(Sums):
    in_order = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._late_sums: dict[int, Tensor] = {}
        self.reset()

    def reset(self) -> None:
        super().reset()
        ranks = self._plan.ranks
        self._floors = list(range(ranks))
        self._next_turns: dict[Target, list[int]] = defaultdict(lambda: [0] * ranks)
        self._parked: dict[Target, list[_Part]] = {}
        self._parked_bytes = 0  # On all ranks.
        self._begun: set[Target] = set()

    def is_early(self, offer: Offer) -> bool:
        crowded = self._parked_bytes > PARKED_BYTES * self._plan.ranks
        # A rank that was held back would hold up its partners, whose turns it is waiting for.
        return crowded and not self._plan.in_lockstep and offer.turn > min(self._floors)

    def move_floors(self, floors: list[int]) -> Transfer | None:
        moved, self._floors = floors != self._floors, floors
        due = self._take_due(list(self._parked)) if moved else []
        return Transfer((), lambda: self._add(due)) if due else None

    def serve(self, offers: Mapping[int, Offer], ours: Tensor | None) -> Transfer:
        _, number, late, _, _ = next(iter(offers.values()))
        bucket = self._plan.buckets[number]
        shard, senders = self._plan.shard(bucket), len(offers) - (ours is not None)
        room = self._new_buffer(bucket, senders * len(shard)).view(senders, len(shard))
        work, received = self._peers.deal(ours, bucket.bounds, list(offers), room)
        parts = []
        for rank, offer in offers.items():
            for slot in slots_in(bucket, offer.slots):
                cut = self._plan.cuts.get(slot.index)
                parts.append(_Part(offer.turn, received[rank][cut] if cut else None))
                queue = self._parked.setdefault((slot.index, late), [])
                bisect.insort(queue, parts[-1], key=lambda part: part.turn)
                self._next_turns[slot.index, late][rank] = offer.turn + self._plan.ranks
                self._parked_bytes += self._bytes_of(slot.index)
        due = self._take_due([(slot.index, late) for slot in bucket.slots])

        def add() -> None:
            self._add(due)
            for part in parts:
                if part.values is not None:  # A view would keep its whole buffer alive.
                    part.values = part.values.clone()

        return Transfer([work], add)

    def complete(self, filled: list[int]) -> float:
        assert not self._parked
        for index, late in self._begun:
            if late:
                kernels.accumulate(self._total(index), self._late_sums[index], 1.0, False)
        return super().complete(filled)

    def _take_due(self, targets: list[Target]) -> list[tuple[Target, _Part]]:
        due = []
        for target in self._parked.keys() & targets:
            queue = self._parked[target]
            first_missing = min(map(max, self._floors, self._next_turns[target]))
            while queue and queue[0].turn < first_missing:
                due.append((target, queue.pop(0)))
                self._parked_bytes -= self._bytes_of(target[0])
            if not queue:
                del self._parked[target]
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
