"""Which part of each bucket a rank owns, and the splits that lead from the bucket to that part.

Gradients are reduce-scattered down through the splits, and weights all-gathered up through them.

1. The partition group divides the bucket. Without hybrid sharding, that is the shard group.
2. Under hybrid sharding, the replication group divides each of those parts into the layout's
   shards. So weights are replicated across the groups, and optimizer state is not.
3. Under expert parallelism, the expert group divides each shard of a bucket that has no experts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from shoal._native import NORM_BLOCK
from shoal.comm.flat_collectives import divide_blocks
from shoal.optim.wrapper import Needs
from shoal.sharding.layout.buckets import Bucket, Layout

AxisName = Literal["partition", "replicate", "expert"]


class Split(NamedTuple):
    axis: AxisName
    whole: range  # The elements of the bucket that the axis divides.
    bounds: Sequence[int]  # Of its ranks' parts, from the start of `whole`.
    part: range  # This rank's, in the bucket.


@dataclass(frozen=True)
class Ownership:
    layout: Layout
    rank: int  # In the shard group.
    ranks: int
    replicas: int = 1
    expert_rank: int = 0
    expert_ranks: int = 1

    @cached_property
    def shard_order(self) -> list[int]:
        """By rank, the number of its shard. A replication group has consecutive ones."""
        width = self.ranks // self.replicas
        return [rank % width * self.replicas + rank // width for rank in range(self.ranks)]

    def splits(self, bucket: Bucket) -> list[Split]:
        return self._splits[bucket.id]

    def shard(self, bucket: Bucket) -> range:
        """The elements that no other rank of the shard group owns."""
        return bucket.shard(self.shard_order[self.rank])

    def owned(self, bucket: Bucket) -> range:
        """Those that no other rank of the expert group owns either."""
        return self._splits[bucket.id][-1].part

    @cached_property
    def _splits(self) -> list[list[Split]]:
        return list(map(self._split, self.layout.buckets))

    def _split(self, bucket: Bucket) -> list[Split]:
        group, member = divmod(self.shard_order[self.rank], self.replicas)
        splits: list[Split] = []

        def add(axis: AxisName, bounds: Sequence[int], rank: int) -> None:
            whole = splits[-1].part if splits else range(bucket.size)
            splits.append(Split(axis, whole, bounds, whole[bounds[rank] : bounds[rank + 1]]))

        add("partition", bucket.bounds[:: self.replicas], group)
        if self.replicas > 1:
            bounds = bucket.bounds[: self.replicas + 1]
            if not isinstance(bounds, range):
                ours = bucket.bounds[group * self.replicas :][: self.replicas + 1]
                bounds = [bound - ours[0] for bound in ours]
            add("replicate", bounds, member)
        if self.expert_ranks > 1 and "expert" not in bucket.slots[0].spec.axes:
            add("expert", self._divide(bucket, splits[-1].part), self.expert_rank)
        return splits

    def _divide(self, bucket: Bucket, shard: range) -> Sequence[int]:
        """Among the expert group. It cuts no parameter that an optimizer needs whole."""
        even = divide_blocks(len(shard) // NORM_BLOCK, self.expert_ranks)
        needs = {slot.spec.needs for slot in bucket.slots}
        if needs == {Needs.ELEMENTS}:
            return even
        slots = () if Needs.EVERYTHING in needs else bucket.slots
        edges = [len(shard), *(s.offset - shard.start for s in slots if s.offset in shard)]
        return [0, *(min(edges, key=lambda e: abs(e - at)) for at in even[1:])]
