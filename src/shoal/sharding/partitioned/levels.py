"""Moves a bucket down and up through its splits (`layout/ownership.py`), a collective for each."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.comm.flat_collectives import FlatCollectives
from shoal.sharding.layout.ownership import AxisName, Split
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.servers import PendingWork


class Levels:
    """A `buffer` holds the first split's `whole`. Only the last collective is left in flight."""

    def __init__(
        self, shard_group: FlatCollectives, by_axis: Mapping[AxisName, FlatCollectives]
    ) -> None:
        self.shard_group, self.by_axis = shard_group, by_axis

    def all_gather(self, buffer: Tensor, splits: Sequence[Split]) -> Any:
        """Fills the buffer from the last split's parts, which are in place."""
        work: Any = PendingWork(())
        for split in reversed(_among_several(splits)):
            work.wait()
            whole = within(buffer, splits[0].whole, split.whole)
            work = self.by_axis[split.axis].all_gather(whole, split.bounds)
        return work

    def reduce_scatter(
        self, buffer: Tensor, splits: Sequence[Split], dtype: torch.dtype | None
    ) -> Any:
        """Leaves the sum in the last split's part. The values travel in `dtype`, if it is given."""
        work: Any = PendingWork(())
        for split in _among_several(splits):
            work.wait()
            work = self._reduce_scatter(within(buffer, splits[0].whole, split.whole), split, dtype)
        return work

    def _reduce_scatter(self, whole: Tensor, split: Split, dtype: torch.dtype | None) -> Any:
        group = self.by_axis[split.axis]
        if dtype is None:
            return group.reduce_scatter(whole, split.bounds)
        sent = buffer_pool.take(len(whole), dtype, whole.device).copy_(whole)
        total, received = (within(each, split.whole, split.part) for each in (whole, sent))
        work = group.reduce_scatter(sent, split.bounds)
        return PendingWork([work], lambda: total.copy_(received))


def _among_several(splits: Sequence[Split]) -> list[Split]:
    return [split for split in splits if len(split.bounds) > 2]


def within(buffer: Tensor, held: range, part: range) -> Tensor:
    """A view of a `part` of a bucket, in a buffer that holds the elements `held`."""
    start = part.start - held.start
    return buffer if len(part) == len(buffer) else buffer[start : start + len(part)]
