"""The deterministic reducer, whose sums are bit-identical on any number of ranks.

An all-to-all sends each rank its shard of every sender's bucket, and the rank adds these in
micro-step order. A gradient that arrives before an earlier one is *deferred*. Every rank tracks all
deferred gradients, even outside its shard, so that all ranks agree on when there are too many.

The order is kept for each parameter, since ranks may use different ones. But parameters are handled
as *masks*, with a bit for each slot of a bucket, so the usual bucket takes one addition a sender.
"""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from torch import Tensor

from shoal.optim import flat_ops
from shoal.sharding.layout.buckets import Bucket, ParamSlot
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import BucketReducer
from shoal.sharding.partitioned.coordinator import PendingWork
from shoal.sharding.partitioned.requests import ReadyBucket

DEFERRED_BYTES = 64 << 20  # For each rank. With more, ranks that are ahead wait for the others.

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
    def reset(self) -> None:
        super().reset()
        ranks = self._plan.ranks
        self._watermarks = list(range(ranks))
        # For each rank, the latest micro-step in which it sent the bucket, and the slots it sent.
        self._sent: dict[_SumKey, list[tuple[int, int]]] = defaultdict(lambda: [(-1, 0)] * ranks)
        self._begun: dict[_SumKey, int] = defaultdict(int)  # The slots whose sums have a term.
        self._deferred: dict[_SumKey, list[_Term]] = {}
        self._deferred_bytes = 0  # On all ranks together.

    def should_wait(self, ready: ReadyBucket) -> bool:
        is_full = self._deferred_bytes > DEFERRED_BYTES * self._plan.ranks
        # In lockstep, holding a rank back would also stall the ranks that it is waiting for.
        return is_full and not self._plan.in_lockstep and ready.micro_step > min(self._watermarks)

    def set_watermarks(self, watermarks: list[int]) -> PendingWork | None:
        moved, self._watermarks = watermarks != self._watermarks, watermarks
        due = (
            [each for key in list(self._deferred) for each in self._take_due(key)] if moved else []
        )
        return PendingWork((), lambda: self._accumulate(due)) if due else None

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        _, bucket_id, late, _, _ = next(iter(ready.values()))
        plan, bucket, key = self._plan, self._buckets[bucket_id], (bucket_id, late)
        length, senders = len(bucket.shard(plan.rank)), len(ready) - (ours is not None)
        scratch = buffer_pool.take(senders * length, bucket.master_dtype, plan.device)
        work, received = self._collectives.scatter_parts(
            ours, bucket.bounds, list(ready), scratch.view(senders, length)
        )
        queue, sent, terms = self._deferred.setdefault(key, []), self._sent[key], []
        for rank, theirs in ready.items():
            terms.append(_Term(key, theirs.micro_step, theirs.filled, received[rank]))
            bisect.insort(queue, terms[-1], key=lambda term: term.micro_step)
            earlier = sent[rank][1] if sent[rank][0] == theirs.micro_step else 0
            sent[rank] = theirs.micro_step, earlier | theirs.filled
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

        return PendingWork([work], accumulate)

    def finish(self, indices: list[int]) -> float:
        assert not self._deferred
        self._downloads.finish()
        for (bucket_id, late), begun in self._begun.items():
            for slot in self._buckets[bucket_id].select(begun) if late else ():
                if slot.index in self._plan.positions_in_shard:
                    late_sum = self._parameter_sum(slot.index, late=True)
                    flat_ops.accumulate(self._parameter_sum(slot.index), late_sum, 1.0, False)
        return super().finish(indices)

    def _take_due(self, key: _SumKey) -> list[tuple[_Term, int]]:
        """Each deferred term, with the mask of its slots for which no earlier one can arrive."""
        due, ranks = [], self._plan.ranks
        for term in self._deferred[key]:
            mask = term.mask
            for watermark, (latest, slots) in zip(self._watermarks, self._sent[key], strict=True):
                if watermark <= term.micro_step:
                    mask &= slots if latest + ranks > term.micro_step else 0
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
                yield self._parameter_sum(slot.index, late=True), part
        while mask and not late:
            lowest = mask & -mask
            run = mask & ~(mask + lowest)  # The carry clears the lowest run of ones.
            ends = [bucket.slots[each.bit_length() - 1] for each in (lowest, run)]
            part = self._in_shard(bucket, _extent(ends))
            if part.start < part.stop:
                yield self._shard_sums(bucket)[part], part
            mask ^= run

    def _in_shard(self, bucket: Bucket, extent: range) -> slice:
        start, stop = bucket.bounds[self._plan.rank : self._plan.rank + 2]
        return slice(*(min(max(at, start), stop) - start for at in (extent.start, extent.stop)))


def _extent(slots: list[ParamSlot]) -> range:
    """The elements of a bucket from the first of these slots to the last."""
    return range(slots[0].offset, slots[-1].offset + slots[-1].spec.size)
