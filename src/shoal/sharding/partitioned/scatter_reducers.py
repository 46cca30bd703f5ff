"""The reducers that use reduce-scatter. Their summation order depends on the ranks.

Some reductions are needed only once a step. They overlap with its last backward call, which is
guessed from the previous step. A wrong guess costs only traffic: a sum that is reduced again holds
what it has received in this rank's part, and zeros in the others.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property

from torch import Tensor

from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.layout.ownership import Split
from shoal.sharding.partitioned.bucket_reducer import BucketReducer
from shoal.sharding.partitioned.levels import within
from shoal.sharding.partitioned.requests import ReadyBucket, distinct
from shoal.sharding.partitioned.servers import PendingWork


class _Unordered(BucketReducer):
    """Under hybrid sharding, it also reduces the partition groups' sums, once a step."""

    @cached_property
    def _across_replicas(self) -> dict[int, PendingWork]:
        """Those reductions by bucket id, each until the bucket's next gradient."""
        return {}

    def reset(self) -> None:
        super().reset()
        while self._across_replicas:
            self._across_replicas.popitem()[1].wait()
        self._last_reduced: dict[int, Bucket] = {}  # Those of the latest round, by id.

    def begin_round(self) -> None:
        while self._last_reduced:
            bucket = self._last_reduced.popitem()[1]
            split = self._plan.ownership.splits(bucket)[1]
            sums = self.sums(bucket, split.whole)
            work = self._levels.reduce_scatter(bucket, sums, [split])
            self._across_replicas[bucket.id] = PendingWork([work])

    def _splits_left(self, bucket: Bucket) -> Sequence[Split]:
        if work := self._across_replicas.get(bucket.id):
            work.wait()
        return self._plan.ownership.splits(bucket)[2 if work else 1 :]

    def _find_bucket(self, ready: Mapping[int, ReadyBucket]) -> Bucket:
        senders = distinct(ready)
        bucket = self._buckets[senders[0].bucket_id]
        if any(each.is_last for each in senders) and not self._plan.updates_on_host:
            self._last_reduced[bucket.id] = bucket
        return bucket

    def _reopen(self, bucket: Bucket, work: PendingWork | None, level: int) -> None:
        """Prepares for more gradients, if `work` has reduced the sums through a split."""
        if work:
            with self._coordinator.guard("backward()", self._channel.timeout):
                work.wait()
            _, whole, _, part = self._plan.ownership.splits(bucket)[level]
            sums = self.sums(bucket, whole)
            sums[: part.start - whole.start] = sums[part.stop - whole.start :] = 0


class ScatterReducer(_Unordered):
    """Reduce-scatters the gradients of every backward call. A rank accumulates only its part."""

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        bucket = self._find_bucket(ready)
        split = self._plan.ownership.splits(bucket)[0]
        buffer = self._send_buffer(bucket) if ours is None else ours
        for slot in bucket.select(-1 if ours is None else ~ready[self._plan.rank].filled):
            slot.flat(buffer).zero_()

        def accumulate() -> None:
            self._reopen(bucket, self._across_replicas.pop(bucket.id, None), level=1)
            values, fresh = within(buffer, split.whole, split.part), bucket.id not in self._started
            self._add_to_sum(self.sums(bucket, split.part), values, fresh)
            self._started.add(bucket.id)

        work = self._levels.reduce_scatter(bucket, buffer, [split])
        return self._then_tell_listener(ready, PendingWork([work], accumulate))


class LocalReducer(_Unordered):
    """For stages 0 and 1: a rank accumulates full gradients, and reduce-scatters them in place."""

    def reset(self) -> None:
        super().reset()
        self._reductions: dict[int, PendingWork] = {}  # By bucket id, until its next gradient.
        self._unreduced: dict[int, None] = {}  # An ordered set of bucket ids.

    def begin_round(self) -> None:
        for bucket_id in self._last_reduced:  # No gradient may be added while they travel.
            self._open.pop((bucket_id, False), None)
        super().begin_round()

    def end(self) -> None:
        number = self.number
        super().end()
        for bucket_id in self._unreduced if number != self.number else ():
            ready = ReadyBucket(self._engine_id, bucket_id, False, self.number, False, 0)
            self._coordinator.add_ready_bucket(ready, self._sums[bucket_id])

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        bucket = self._find_bucket(ready)
        buffer, splits = self._send_buffer(bucket), self._plan.ownership.splits(bucket)
        work = self._levels.reduce_scatter(bucket, buffer, splits[:1])
        self._open.pop((bucket.id, False), None)
        del self._unreduced[bucket.id]
        self._reductions[bucket.id] = PendingWork([work])
        return self._reductions[bucket.id]

    def _send_buffer(self, bucket: Bucket) -> Tensor:
        """The bucket's full sums: what this rank has to contribute, and zeros elsewhere."""
        self._unreduced[bucket.id] = None
        if bucket.id not in self._started:
            self._started.add(bucket.id)
            self._all_sums(bucket).zero_()
        self._reopen(bucket, self._reductions.pop(bucket.id, None), level=0)
        self._reopen(bucket, self._across_replicas.pop(bucket.id, None), level=1)
        return self._all_sums(bucket)
