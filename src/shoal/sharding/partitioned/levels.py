"""Moves a bucket down and up through its splits (`layout/ownership.py`), a collective for each."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.comm import compression
from shoal.comm.flat_collectives import FlatCollectives
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.layout.ownership import AxisName, Split
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.servers import PendingWork

Feedback = Callable[[Bucket, Tensor], Callable[[slice, Tensor], None]]  # `ErrorFeedback.correct`.


class Levels:
    """A `buffer` holds the first split's `whole`. Only the last collective is left in flight."""

    def __init__(
        self,
        shard_group: FlatCollectives,
        by_axis: Mapping[AxisName, FlatCollectives],
        reduce_dtype: str,
    ) -> None:
        self.shard_group, self.by_axis, self._reduce_dtype = shard_group, by_axis, reduce_dtype
        self.feedback: dict[AxisName, Feedback] = {}  # For quantised gradients.

    def all_gather(self, buffer: Tensor, splits: Sequence[Split]) -> Any:
        """Fills the buffer from the last split's parts, which are in place."""
        work: Any = PendingWork(())
        for split in reversed(_among_several(splits)):
            work.wait()
            whole = within(buffer, splits[0].whole, split.whole)
            work = self.by_axis[split.axis].all_gather(whole, split.bounds)
        return work

    def reduce_scatter(self, bucket: Bucket, buffer: Tensor, splits: Sequence[Split]) -> Any:
        """Leaves the sum in the last split's part."""
        work: Any = PendingWork(())
        for split in _among_several(splits):
            work.wait()
            work = self._reduce_scatter(bucket, within(buffer, splits[0].whole, split.whole), split)
        return work

    def _reduce_scatter(self, bucket: Bucket, whole: Tensor, split: Split) -> Any:
        group = self.by_axis[split.axis]
        if self._reduce_dtype == "fp32":
            return group.reduce_scatter(whole, split.bounds)
        if self._reduce_dtype == "bf16":
            sent = buffer_pool.take(len(whole), torch.bfloat16, whole.device).copy_(whole)
            total, received = (within(each, split.whole, split.part) for each in (whole, sent))
            work = group.reduce_scatter(sent, split.bounds)
            return PendingWork([work], lambda: total.copy_(received))
        for slot in bucket.slots:  # What a pooled buffer has in its padding would spoil a block.
            end = slot.offset + slot.spec.size - split.whole.start
            whole[max(end, 0) : max(end + slot.spec.padded_size - slot.spec.size, 0)] = 0
        last = bucket.slots[-1]
        whole[max(last.offset + last.spec.padded_size - split.whole.start, 0) :] = 0
        feedback, bits = self.feedback.get(split.axis), compression.BITS[self._reduce_dtype]
        on_error = feedback(bucket, whole) if feedback else None
        work, add = compression.reduce_scatter(group, whole, split.bounds, bits, on_error)
        return PendingWork([work], add)


def _among_several(splits: Sequence[Split]) -> list[Split]:
    return [split for split in splits if len(split.bounds) > 2]


def within(buffer: Tensor, held: range, part: range) -> Tensor:
    """A view of a `part` of a bucket, in a buffer that holds the elements `held`."""
    start = part.start - held.start
    return buffer if len(part) == len(buffer) else buffer[start : start + len(part)]
