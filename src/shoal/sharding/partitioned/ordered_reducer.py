"""The deterministic reducer, whose sums are bit-identical on any number of ranks.

An all-to-all sends each rank its shard of every sender's bucket, and the rank adds these in
micro-step order. A gradient that arrives before an earlier one is *deferred*. Every rank tracks all
deferred gradients, even outside its shard, so that all ranks agree on when there are too many.
"""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from shoal.optim import flat_ops
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import BucketReducer
from shoal.sharding.partitioned.coordinator import PendingWork, ReadyBucket

DEFERRED_BYTES = 64 << 20  # For each rank. With more, ranks that are ahead wait for the others.

_SumKey = tuple[int, bool]  # A parameter's index, and whether the sum is its late sum.


@dataclass(eq=False)
class _Term:
    """One sender's gradient for one sum."""

    key: _SumKey
    micro_step: int
    values: Tensor | None  # None once it has been added, or if none of it is in this rank's shard.


class OrderedReducer(BucketReducer):
    def reset(self) -> None:
        super().reset()
        ranks = self._plan.ranks
        self._watermarks = list(range(ranks))
        self._next_micro_steps: dict[_SumKey, list[int]] = defaultdict(lambda: [0] * ranks)
        self._deferred: dict[_SumKey, list[_Term]] = {}
        self._deferred_bytes = 0  # On all ranks together.

    def should_wait(self, ready: ReadyBucket) -> bool:
        is_full = self._deferred_bytes > DEFERRED_BYTES * self._plan.ranks
        # In lockstep, holding a rank back would also stall the ranks that it is waiting for.
        return is_full and not self._plan.in_lockstep and ready.micro_step > min(self._watermarks)

    def set_watermarks(self, watermarks: list[int]) -> PendingWork | None:
        moved, self._watermarks = watermarks != self._watermarks, watermarks
        due = self._take_due(list(self._deferred)) if moved else []
        return PendingWork((), lambda: self._accumulate(due)) if due else None

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        _, bucket_id, late, _, _ = next(iter(ready.values()))
        plan, bucket = self._plan, self._buckets[bucket_id]
        length, senders = len(bucket.shard(plan.rank)), len(ready) - (ours is not None)
        scratch = buffer_pool.take(senders * length, bucket.master_dtype, plan.device)
        work, received = self._collectives.scatter_parts(
            ours, bucket.bounds, list(ready), scratch.view(senders, length)
        )
        terms = []
        for rank, theirs in ready.items():
            for slot in bucket.select(theirs.filled):
                key, part = (slot.index, late), plan.positions_in_shard.get(slot.index)
                terms.append(_Term(key, theirs.micro_step, received[rank][part] if part else None))
                queue = self._deferred.setdefault(key, [])
                bisect.insort(queue, terms[-1], key=lambda term: term.micro_step)
                self._next_micro_steps[key][rank] = theirs.micro_step + plan.ranks
                self._deferred_bytes += self._bytes_of(slot.index)
        due = self._take_due([(slot.index, late) for slot in bucket.slots])

        def accumulate() -> None:
            self._accumulate(due)
            for term in terms:
                if term.values is not None:  # A view would keep its whole buffer alive.
                    term.values = term.values.clone()

        return PendingWork([work], accumulate)

    def finish(self, indices: list[int]) -> float:
        assert not self._deferred
        for index in indices:
            if (index, True) in self._started:
                late_sum = self._parameter_sum(index, late=True)
                flat_ops.accumulate(self._parameter_sum(index), late_sum, 1.0, False)
        return super().finish(indices)

    def _take_due(self, keys: list[_SumKey]) -> list[_Term]:
        """Removes and returns the deferred terms before which no other can still arrive."""
        due = []
        for key in self._deferred.keys() & keys:
            queue = self._deferred[key]
            first_missing = min(map(max, self._watermarks, self._next_micro_steps[key]))
            while queue and queue[0].micro_step < first_missing:
                due.append(queue.pop(0))
                self._deferred_bytes -= self._bytes_of(key[0])
            if not queue:
                del self._deferred[key]
        return due

    def _accumulate(self, due: list[_Term]) -> None:
        for term in due:
            values, term.values = term.values, None
            if values is not None:
                total, values = self._parameter_sum(*term.key), self._plan.to_optimizer(values)
                flat_ops.accumulate(total, values, 1.0, term.key not in self._started)
                self._started.add(term.key)

    def _bytes_of(self, index: int) -> int:
        spec = self._plan.layout.specs[index]
        return spec.size * spec.precise_dtype.itemsize
