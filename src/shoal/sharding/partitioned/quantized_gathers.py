"""ZeRO++'s quantised all-gathers of weights (qwZ), and its secondary partition (hpZ).

A rank stores exact weights only for its own shard. Of its part in its partition group it keeps int8
codes, which cross between the groups once a step. Forward and backward then gather only those, and
only within the group. Every rank computes with the same rounded weights, even for its own shard.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shoal.comm import compression
from shoal.sharding.layout.buckets import ParamSlot
from shoal.sharding.layout.ownership import Split
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.levels import within
from shoal.sharding.partitioned.servers import PendingWork
from shoal.sharding.placement import Fill

_BITS = 8


class QuantizedGathers(BucketWeights):
    _codes: Tensor | None = None  # None if the weights have changed since.

    def publish(self) -> Any:
        upload = super().publish()
        upload.wait()
        return self._share_codes()

    def all_gather(self, full: Tensor, exact: bool) -> Any:
        if exact:
            within(full, range(len(full)), self._updated).copy_(self.weights)
            return self._levels.all_gather(full, self._splits)
        if self._codes is None:
            self._share_codes().wait()
        assert self._codes is not None
        group, bounds = self._levels.by_axis["partition"], self._bounds(self._splits[0])
        if not full.is_floating_point():
            return group.all_gather(full, bounds, self._codes)
        codes = buffer_pool.take(bounds[-1], self._codes.dtype, full.device)
        work = group.all_gather(codes, bounds, self._codes)
        return PendingWork(
            [work], lambda: compression.accumulate(full, codes, _BITS, overwrite=True)
        )

    def overwrite(self, slot: ParamSlot, fill: Fill) -> None:
        self._codes = None
        super().overwrite(slot, fill)

    def keep_edits(self, parameters: Sequence[Tensor]) -> None:
        self._codes = None
        super().keep_edits(parameters)

    def _share_codes(self) -> Any:
        """Integers, such as weights that are stored quantised, are their own codes."""
        ours = self.weights
        self._codes = ours = compression.quantize(ours, _BITS) if ours.is_floating_point() else ours
        if len(self._splits) == 1:
            return PendingWork(())
        bounds = self._bounds(self._splits[1])
        self._codes = ours.new_empty(bounds[-1])
        return self._levels.by_axis["replicate"].all_gather(self._codes, bounds, ours)

    def _bounds(self, split: Split) -> Sequence[int]:
        is_float = self.bucket.dtype.is_floating_point
        return compression.byte_bounds(split.bounds, _BITS) if is_float else split.bounds
