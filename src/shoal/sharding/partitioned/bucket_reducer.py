"""Collects gradients in buckets, and holds the gradient sums of this rank's shards.

A gradient is scaled and upcast into its bucket's send buffer, or a fused layer computes it there.
The bucket is *open* while gradients arrive, and *ready* once it is queued for reduction. The
subclasses differ in the collective that reduces it.
"""

import functools
import operator
from abc import abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from shoal._utils.torch_internals import without_subclasses
from shoal.comm.control.channel import Channel
from shoal.kernels.linear import AddGradient
from shoal.optim import flat_ops
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.layout.ownership import Split
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.coordinator import find_coordinator
from shoal.sharding.partitioned.disk_buffers import DiskBuffers
from shoal.sharding.partitioned.levels import Levels, within
from shoal.sharding.partitioned.requests import ReadyBucket, distinct
from shoal.sharding.partitioned.servers import GradientServer, PendingWork
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Gradient
from shoal.system.transfers import Downloads

NEVER = 1 << 62  # The `number` of a rank that will send no more gradients in this step.
_MAX_OPEN_BLOCKS = 2  # When more blocks have open buckets, those of the oldest are marked ready.


@dataclass
class OpenBucket:
    buffer: Tensor
    expected: int  # A bit for each slot that may get a gradient.
    filled: int = 0  # A bit for each slot that has got one.


class SumListener:
    """Follows the sums that are in host memory."""

    def on_last_reduction(self) -> None:
        """All ranks are starting a reduction for what should be the step's last backward call."""

    def on_sum(self, bucket: Bucket) -> None:
        """The downloads of such a reduction have been queued."""

    def reset(self) -> None:
        """A step begins."""


class BucketReducer(GradientServer):
    def __init__(
        self,
        plan: StagePlan,
        parameters: Sequence[nn.Parameter],
        levels: Levels,
        channel: Channel,
        engine_id: int,
        disk: DiskBuffers | None,
    ) -> None:
        self._disk = disk if plan.updates_on_disk else None
        self.listener: SumListener | None = None
        # Of reduced gradients, if the optimizer is on the host.
        self.downloads = Downloads(in_background=bool(plan.offload.overlap or plan.offload.zenflow))
        self._plan, self._parameters, self._engine_id = plan, parameters, engine_id
        self._channel, self._coordinator = channel, find_coordinator(channel)
        self._buckets, self._levels = plan.layout.buckets, levels
        self._sums: dict[int, Tensor] = {}  # By bucket id.
        self._open: dict[tuple[int, bool], OpenBucket] = {}  # By bucket id and `late`.
        self._last_call = NEVER  # The most backward calls that any rank made in the last step.
        self.reset()

    def reset(self) -> None:
        """Begins a step. The sums are not zeroed, because the first gradient overwrites them."""
        self.number = self.backward_calls = 0
        self._arrived = 0  # A bit for each parameter that got a gradient on this rank.
        self.summed = 0  # The same for all ranks, once they have all ended the step.
        self._started: set[Hashable] = set()  # The sums that have got their first gradient.
        self.downloads.discard()
        if self.listener:
            self.listener.reset()

    @property
    def reduces_now(self) -> bool:
        """Whether the current backward call sends its buckets. Local sums wait for the last."""
        return not self._plan.sums_locally or self.backward_calls == self._last_call

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        self._add(index, gradient.add_to, weight, late)

    def add_in_place(self, index: int, add: AddGradient, weight: float) -> bool:
        self._add(index, add, weight, late=False)
        return True

    def _add(self, index: int, add: AddGradient, weight: float, late: bool) -> None:
        self._channel.control.check()
        slot = self._plan.layout.slots[index]
        bucket, key, bit = self._buckets[slot.bucket_id], (slot.bucket_id, late), 1 << slot.position
        opened = self._open.pop(key, None)
        if self._disk and not opened:
            self._disk.read_ahead(self._sums.get(bucket.id))
        opened = opened or OpenBucket(self._send_buffer(bucket), self._expected_slots(bucket))
        self._open[key] = opened  # The most recently used is last.
        overwrite = not opened.filled & bit and not self._plan.sums_locally
        add(slot.shaped(opened.buffer), weight, overwrite)
        opened.filled |= bit
        self._arrived |= 1 << index
        if opened.expected & ~opened.filled == 0:
            self._mark_ready(key)
        elif opened.filled == bit and bucket.unit != ROOT_UNIT:
            # A bucket with an unused parameter never fills, and must not stay open to the end.
            units = [self._buckets[bucket_id].unit for bucket_id, _ in self._open]
            newest_first = [unit for unit in dict.fromkeys(units[::-1]) if unit != ROOT_UNIT]
            for other, unit in zip(list(self._open), units, strict=True):
                if unit in newest_first[_MAX_OPEN_BLOCKS:]:
                    self._mark_ready(other)

    def mark_all_ready(self) -> None:
        for key in list(self._open):
            self._mark_ready(key)

    def advance(self, micro_step: int) -> None:
        self.mark_all_ready()
        self.number = micro_step // self._plan.ranks

    def end(self) -> None:
        self.mark_all_ready()
        self.number = NEVER

    def summary(self) -> Any:
        return self.number == NEVER and [hex(self._arrived), self.backward_calls]

    def set_summaries(self, summaries: list[Any]) -> None:
        self.summed = functools.reduce(operator.or_, (int(bits, 16) for bits, _ in summaries))
        self._last_call = max(calls for _, calls in summaries)

    def finish(self, indices: list[int]) -> None:
        """Completes these parameters' sums, once the coordinator has reduced all ready buckets."""
        self.downloads.finish()
        layout, works = self._plan.layout, []
        for slot in (layout.slots[index] for index in indices if not self.summed >> index & 1):
            bucket = self._buckets[slot.bucket_id]  # Only other shard groups have a gradient.
            slot.within(self._all_sums(bucket), self._plan.summed_range(bucket)).zero_()
        for bucket in (buckets := layout.buckets_of(indices)):
            if splits := self._splits_left(bucket):
                sums = self.sums(bucket, splits[0].whole)
                works.append(self._levels.reduce_scatter(bucket, sums, splits))
                if len(works) > 2:  # Each may hold a copy in `reduce_dtype`.
                    works.pop(0).wait()
        for work in works:
            work.wait()
        for bucket in filter(self._plan.is_replicated, buckets):
            splits = self._plan.ownership.splits(bucket)
            self._levels.all_gather(self._all_sums(bucket), splits).wait()

    def sums(self, bucket: Bucket, part: range) -> Tensor:
        """The gradient sums of a part of the bucket."""
        return within(self._all_sums(bucket), self._plan.summed_range(bucket), part)

    @abstractmethod
    def _splits_left(self, bucket: Bucket) -> Sequence[Split]:
        """Those through which the bucket's sums have yet to be reduced, at the end of a step."""

    def _all_sums(self, bucket: Bucket) -> Tensor:
        if bucket.id not in self._sums:
            length, device = len(self._plan.summed_range(bucket)), self._plan.optimizer_device
            dtype, disk = bucket.master_dtype, self._disk
            sums = (
                disk.allocate(length, dtype)
                if disk
                else buffer_pool.allocate(length, dtype, device)
            )
            self._sums[bucket.id] = sums
        return self._sums[bucket.id]

    def _add_to_sum(self, total: Tensor, values: Tensor, fresh: bool) -> None:
        """A sum on the host gets the values when their copy arrives, and at latest in `finish`."""

        def add(values: Tensor) -> None:
            if self._disk:
                for part in self._disk.windows(values, total):
                    flat_ops.accumulate(total[part], values[part], 1.0, fresh)
            else:
                flat_ops.accumulate(total, values, 1.0, fresh)
            if self.listener:  # Which finds changes of the sums by that.
                increment_version(total)

        if self._plan.updates_on_host and not (self._disk and values.is_cpu):
            self.downloads.add(values, add)
        else:
            add(values)

    def _then_tell_listener(
        self, ready: Mapping[int, ReadyBucket], work: PendingWork
    ) -> PendingWork:
        senders = distinct(ready)
        if not (listener := self.listener) or not any(each.is_last for each in senders):
            return work
        listener.on_last_reduction()
        return PendingWork([work], lambda: listener.on_sum(self._buckets[senders[0].bucket_id]))

    def _send_buffer(self, bucket: Bucket) -> Tensor:
        return buffer_pool.take(bucket.size, bucket.master_dtype, self._plan.device)

    def _expected_slots(self, bucket: Bucket) -> int:
        with without_subclasses():
            return sum(
                1 << slot.position
                for slot in bucket.slots
                if slot.spec.size and self._parameters[slot.index].requires_grad
            )

    def _mark_ready(self, key: tuple[int, bool]) -> None:
        opened = self._open.pop(key, None)  # None if it was reduced at another rank's request.
        if opened and self.reduces_now:
            is_wanted = self._plan.ownership.replicas > 1 or self.listener is not None
            is_last = is_wanted and self.backward_calls == self._last_call
            ready = ReadyBucket(self._engine_id, *key, self.number, is_last, opened.filled)
            self._coordinator.add_ready_bucket(ready, opened.buffer)
            if self._coordinator.in_pass and not ready.late:
                with self._coordinator.guard("backward()", self._channel.timeout):
                    self._coordinator.send_ready_buckets()
