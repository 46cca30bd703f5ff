"""The deterministic reducer, whose sums are bit-identical on any number of ranks.

An all-to-all sends each rank its shard of every sender's bucket, and the rank adds these in
micro-step order. A gradient that arrives before an earlier one is *deferred*. Every rank tracks all
deferred gradients, even outside its shard, so that all ranks agree on when there are too many.

The order is kept for each parameter, since ranks may use different ones. But parameters are handled
as *masks*, with a bit for each slot of a bucket, so the usual bucket takes one addition a sender.

A rank that has departed from a replay cannot send zeros in its place and its gradient later, as
that would change the order. It begins each part with a *marker* instead, and all ranks then refuse
that reduction. The marker is the NaN with every bit set, which real parts trade for another NaN.
"""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from shoal.optim import flat_ops
from shoal.sharding.layout.buckets import Bucket, ParamSlot
from shoal.sharding.layout.ownership import Split
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import BucketReducer
from shoal.sharding.partitioned.requests import AllRanks, ReadyBucket
from shoal.sharding.partitioned.servers import PendingWork

DEFERRED_BYTES = 64 << 20  # For each rank. With more, ranks that are ahead wait for the others.

_MARKER = -1

_SumKey = tuple[int, bool]  # A bucket's id, and whether the sums are its late sums.


@dataclass(eq=False)
class _Term:
    """One sender's gradients for some slots of a bucket."""

    key: _SumKey
    micro_step: int
    mask: int  # The slots that are not yet due.
    values: Tensor  # Elements of this rank's shard of the bucket,
    start: int = 0  # from this one on.
    deferred_bytes: int = 0  # On all ranks together.


class OrderedReducer(BucketReducer):
    may_refuse = True

    def reset(self) -> None:
        super().reset()
        ranks = self._plan.ranks
        self._watermarks = list(range(ranks))  # In micro-steps.
        # For each rank, the latest `number` in which it sent the bucket, and the slots it sent.
        self._sent: dict[_SumKey, list[tuple[int, int]]] = defaultdict(lambda: [(-1, 0)] * ranks)
        self._begun: dict[_SumKey, int] = defaultdict(int)  # The slots whose sums have a term.
        self._deferred: dict[_SumKey, list[_Term]] = {}
        self._deferred_bytes = 0  # On all ranks together.

    def should_wait(self, ready: ReadyBucket, rank: int) -> bool:
        is_full = self._deferred_bytes > DEFERRED_BYTES * self._plan.ranks
        is_early = ready.number * self._plan.ranks + rank > min(self._watermarks)
        # In lockstep, holding a rank back would also stall the ranks that it is waiting for.
        return is_full and is_early and not self._plan.in_lockstep

    def set_watermarks(self, watermarks: list[int]) -> PendingWork | None:
        ranks = self._plan.ranks
        steps = [watermarks[rank % len(watermarks)] * ranks + rank for rank in range(ranks)]
        moved, self._watermarks = steps != self._watermarks, steps
        due = (
            [each for key in list(self._deferred) for each in self._take_due(key)] if moved else []
        )
        return PendingWork((), lambda: self._accumulate(due)) if due else None

    def can_replay(self, ready: ReadyBucket) -> bool:
        """Every rank must get a part, and read its marker without waiting for a device."""
        bounds = self._buckets[ready.bucket_id].bounds
        has_parts = isinstance(bounds, range) or len(set(bounds)) == len(bounds)
        return has_parts and not self._deferred and self._plan.device.type == "cpu"

    def replay_reduction(
        self, ready: Mapping[int, ReadyBucket], ours: Tensor | None, refuse: Callable[[], None]
    ) -> PendingWork:
        bucket = self._buckets[ready[0].bucket_id]
        buffer = self._send_buffer(bucket) if ours is None else ours
        words, starts = _as_words(buffer), np.array(bucket.bounds[:-1])
        if ours is None:
            words[starts] = _MARKER
        else:
            words[starts[words[starts] == _MARKER]] = _MARKER - 1
        work, received, scratch = self._scatter(bucket, buffer, ready)

        def accumulate() -> None:
            if ours is None or _MARKER in _as_words(scratch)[:, 0]:
                refuse()
            else:
                self._note_sent(ready)
                self._accumulate_all(ready[0], received)

        return self._then_tell_listener(ready, PendingWork([work], accumulate))

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        first = next(iter(ready.values()))
        bucket, key = self._buckets[first.bucket_id], (first.bucket_id, first.late)
        work, received, _ = self._scatter(bucket, ours, ready)
        self._note_sent(ready)
        if isinstance(ready, AllRanks) and key not in self._deferred:
            work = PendingWork([work], lambda: self._accumulate_all(first, received))
            return self._then_tell_listener(ready, work)
        queue, terms = self._deferred.setdefault(key, []), []
        for rank, theirs in ready.items():
            micro_step = theirs.number * self._plan.ranks + rank
            terms.append(_Term(key, micro_step, theirs.filled, received[rank]))
            bisect.insort(queue, terms[-1], key=lambda term: term.micro_step)
        due = self._take_due(key)
        deferred = [(term, _extent(bucket.select(term.mask))) for term in terms if term.mask]
        for term, extent in deferred:
            term.deferred_bytes = len(extent) * bucket.master_dtype.itemsize
            self._deferred_bytes += term.deferred_bytes

        def accumulate() -> None:
            self._accumulate(due)
            for term, extent in deferred:  # A view would keep its whole buffer alive.
                part = self._in_shard(bucket, extent)
                term.values, term.start = term.values[part].clone(), part.start

        return self._then_tell_listener(ready, PendingWork([work], accumulate))

    def finish(self, indices: list[int]) -> None:
        assert not self._deferred
        self.downloads.finish()
        for (bucket_id, late), begun in self._begun.items():
            bucket = self._buckets[bucket_id]
            for late_sum, part in self._sums_of((bucket_id, late), begun) if late else ():
                flat_ops.accumulate(self._shard_sums(bucket)[part], late_sum, 1.0, False)
                increment_version(self._shard_sums(bucket))
        super().finish(indices)

    def _splits_left(self, bucket: Bucket) -> Sequence[Split]:
        return [split for split in self._plan.ownership.splits(bucket) if split.axis == "expert"]

    def _scatter(
        self, bucket: Bucket, ours: Tensor | None, ready: Mapping[int, ReadyBucket]
    ) -> tuple[Any, Mapping[int, Tensor], Tensor]:
        ownership = self._plan.ownership
        length, senders = len(ownership.shard(bucket)), len(ready) - (ours is not None)
        scratch = buffer_pool.take(senders * length, bucket.master_dtype, self._plan.device)
        scratch = scratch.view(senders, length)
        work, received = self._levels.shard_group.scatter_parts(
            ours, bucket.bounds, ownership.shard_order, list(ready), scratch
        )
        return work, received, scratch

    def _note_sent(self, ready: Mapping[int, ReadyBucket]) -> None:
        for rank, theirs in ready.items():
            sent = self._sent[theirs.bucket_id, theirs.late]
            earlier = sent[rank][1] if sent[rank][0] == theirs.number else 0
            sent[rank] = theirs.number, earlier | theirs.filled

    def _accumulate_all(self, ready: ReadyBucket, received: Mapping[int, Tensor]) -> None:
        """All ranks have sent the same slots in consecutive micro-steps, so none comes early."""
        key = ready.bucket_id, ready.late
        terms = (_Term(key, 0, 0, values) for values in received.values())
        self._accumulate([(term, ready.filled) for term in terms])

    def _take_due(self, key: _SumKey) -> list[tuple[_Term, int]]:
        """Each deferred term, with the mask of its slots for which no earlier one can arrive."""
        due, ranks = [], self._plan.ranks
        for term in self._deferred[key]:
            mask = term.mask
            for rank, (latest, slots) in enumerate(self._sent[key]):
                if self._watermarks[rank] <= term.micro_step:
                    mask &= slots if (latest + 1) * ranks + rank > term.micro_step else 0
            if mask:
                due.append((term, mask))
                term.mask &= ~mask
                self._deferred_bytes -= 0 if term.mask else term.deferred_bytes
        self._deferred[key] = [term for term in self._deferred[key] if term.mask]
        if not self._deferred[key]:
            del self._deferred[key]
        return due

    def _accumulate(self, due: list[tuple[_Term, int]]) -> None:
        for term, mask in due:
            begun = self._begun[term.key]
            self._begun[term.key] |= mask
            for is_first, slots in ((True, mask & ~begun), (False, mask & begun)):
                for total, part in self._sums_of(term.key, slots):
                    values = term.values[part.start - term.start : part.stop - term.start]
                    self._add_to_sum(total, values, is_first)

    def _sums_of(self, key: _SumKey, mask: int) -> Iterator[tuple[Tensor, slice]]:
        """This rank's sums of these slots, each with its place in the shard. Neighbours are one."""
        bucket, late = self._buckets[key[0]], key[1]
        for slot in bucket.select(mask) if late else ():
            if part := self._plan.positions_in_shard.get(slot.index):
                if slot.index not in self._late_sums:
                    self._late_sums[slot.index] = torch.empty_like(self._shard_sums(bucket)[part])
                yield self._late_sums[slot.index], part
        while mask and not late:
            lowest = mask & -mask
            run = mask & ~(mask + lowest)  # The carry clears the lowest run of ones.
            ends = [bucket.slots[each.bit_length() - 1] for each in (lowest, run)]
            part = self._in_shard(bucket, _extent(ends))
            if part.start < part.stop:
                yield self._shard_sums(bucket)[part], part
            mask ^= run

    @cached_property
    def _late_sums(self) -> dict[int, Tensor]:
        """By parameter index."""
        return {}

    def _shard_sums(self, bucket: Bucket) -> Tensor:
        return self.sums(bucket, self._plan.ownership.shard(bucket))

    def _in_shard(self, bucket: Bucket, extent: range) -> slice:
        shard = self._plan.ownership.shard(bucket)
        start, stop = shard.start, shard.stop
        return slice(*(min(max(at, start), stop) - start for at in (extent.start, extent.stop)))


def _as_words(values: Tensor) -> Any:
    return values.numpy().view(f"i{values.itemsize}")


def _extent(slots: list[ParamSlot]) -> range:
    """The elements of a bucket from the first of these slots to the last."""
    return range(slots[0].offset, slots[-1].offset + slots[-1].spec.size)
