"""The reducers that use reduce-scatter. Their summation order depends on the ranks."""

from collections.abc import Mapping

from torch import Tensor

from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import NEVER, BucketReducer
from shoal.sharding.partitioned.coordinator import PendingWork
from shoal.sharding.partitioned.requests import ReadyBucket


class ScatterReducer(BucketReducer):
    """Reduce-scatters the gradients of every backward call. A rank accumulates only its shard."""

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        bucket = self._buckets[next(iter(ready.values())).bucket_id]
        buffer = self._send_buffer(bucket) if ours is None else ours
        for slot in bucket.select(-1 if ours is None else ~ready[self._plan.rank].filled):
            slot.flat(buffer).zero_()

        def accumulate() -> None:
            shard = bucket.shard(self._plan.rank)
            values = buffer[shard.start : shard.stop]
            self._add_to_sum(self._shard_sums(bucket), values, bucket.id not in self._started)
            self._started.add(bucket.id)

        return PendingWork([self._collectives.reduce_scatter(buffer, bucket.bounds)], accumulate)


class LocalReducer(BucketReducer):
    """For stages 0 and 1: a rank accumulates full gradients, and reduce-scatters them in place.

    The reduction overlaps with the step's last backward call, which is guessed from the previous
    step. A wrong guess costs only traffic, because later gradients get a second reduction.
    """

    def reset(self) -> None:
        super().reset()
        self._reductions: dict[int, PendingWork] = {}  # By bucket id, until its next gradient.
        self._unreduced: dict[int, None] = {}  # An ordered set of bucket ids.

    def advance(self, micro_step: int) -> None:
        super().advance(micro_step)
        for bucket_id in self._unreduced if micro_step == NEVER else ():
            ready = ReadyBucket(self._engine_id, bucket_id, False, micro_step, 0)
            self._coordinator.ready_buckets.append((ready, self._sums[bucket_id]))

    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        bucket = self._buckets[next(iter(ready.values())).bucket_id]
        work = self._collectives.reduce_scatter(self._send_buffer(bucket), bucket.bounds)
        self._open.pop((bucket.id, False), None)
        del self._unreduced[bucket.id]
        self._reductions[bucket.id] = PendingWork([work])
        return self._reductions[bucket.id]

    def sums(self, bucket: Bucket) -> Tensor:
        updated = self._plan.updated_range(bucket)
        return self._sums[bucket.id][updated.start : updated.stop]

    def _send_buffer(self, bucket: Bucket) -> Tensor:
        """The bucket's full sums: what this rank has to contribute, and zeros elsewhere."""
        self._unreduced[bucket.id] = None
        if bucket.id not in self._sums:
            device = self._plan.device
            self._sums[bucket.id] = buffer_pool.allocate(bucket.size, bucket.master_dtype, device)
        full, shard = self._sums[bucket.id], bucket.shard(self._plan.rank)
        if bucket.id not in self._started:
            self._started.add(bucket.id)
            full.zero_()
        elif reduction := self._reductions.pop(bucket.id, None):
            with self._coordinator.guard("backward()", self._channel.timeout):
                reduction.wait()
            full[: shard.start] = full[shard.stop :] = 0
        return full
