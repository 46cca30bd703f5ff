"""Collects gradients in buckets, and holds the gradient sums of this rank's shards.

A gradient is scaled and upcast into its bucket's send buffer, or a fused layer computes it there.
The bucket is *open* while gradients arrive, and *ready* once it is queued for reduction. The
subclasses differ in the collective that reduces it.
"""

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from shoal._native import NORM_BLOCK
from shoal._utils.torch_internals import without_subclasses
from shoal.comm.control.channel import Channel
from shoal.kernels.linear import AddGradient
from shoal.optim import flat_ops
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Bucket, count_norm_blocks
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.coordinator import GradientServer, find_coordinator
from shoal.sharding.partitioned.requests import ReadyBucket
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Gradient
from shoal.system import devices
from shoal.system.transfers import Downloads

NEVER = 1 << 62  # The micro-step of a rank that will send no more gradients in this step.
_MAX_OPEN_BLOCKS = 2  # When more blocks have open buckets, those of the oldest are marked ready.


@dataclass
class OpenBucket:
    buffer: Tensor
    expected: int  # A bit for each slot that may get a gradient.
    filled: int = 0  # A bit for each slot that has got one.


class BucketReducer(GradientServer):
    def __init__(
        self, plan: StagePlan, parameters: Sequence[nn.Parameter], channel: Channel, engine_id: int
    ) -> None:
        self._plan, self._parameters, self._engine_id = plan, parameters, engine_id
        self._channel, self._coordinator = channel, find_coordinator(channel)
        self._buckets, self._collectives = plan.layout.buckets, self._coordinator.collectives
        self._sums: dict[int, Tensor] = {}  # By bucket id.
        self._parameter_sums: dict[tuple[int, bool], Tensor] = {}  # By index and `late`.
        self._open: dict[tuple[int, bool], OpenBucket] = {}  # By bucket id and `late`.
        self.expected_calls = NEVER  # The most backward calls that any rank made in the last step.
        self.reset()

    def reset(self) -> None:
        """Begins a step. The sums are not zeroed, because the first gradient overwrites them."""
        self.micro_step, self.backward_calls = self._plan.rank, 0
        self.arrived = 0  # A bit for each parameter that got a gradient on this rank.
        self._started: set[Hashable] = set()  # The sums that have got their first gradient.
        self._downloads = Downloads()  # Of reduced gradients, if the optimizer is on the host.

    @property
    def reduces_now(self) -> bool:
        """Whether the current backward call sends its buckets. Local sums wait for the last."""
        return not self._plan.sums_locally or self.backward_calls == self.expected_calls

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
        opened = opened or OpenBucket(self._send_buffer(bucket), self._expected_slots(bucket))
        self._open[key] = opened  # The most recently used is last.
        overwrite = not opened.filled & bit and not self._plan.sums_locally
        add(slot.shaped(opened.buffer), weight, overwrite)
        opened.filled |= bit
        self.arrived |= 1 << index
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
        self.micro_step = micro_step

    def finish(self, indices: list[int]) -> float:
        """Completes these parameters' sums once all buckets are reduced. Returns the norm."""
        self._downloads.finish()
        for bucket in self._plan.layout.buckets_of(indices):
            if self._plan.is_replicated(bucket):
                self._collectives.all_gather(self.sums(bucket), bucket.bounds).wait()
        return self._norm(indices)

    def sums(self, bucket: Bucket) -> Tensor:
        """The gradient sums of the bucket's elements that this rank updates."""
        if bucket.id not in self._sums:
            length, device = len(self._plan.updated_range(bucket)), self._plan.optimizer_device
            self._sums[bucket.id] = buffer_pool.allocate(length, bucket.master_dtype, device)
        return self._sums[bucket.id]

    def _add_to_sum(self, total: Tensor, values: Tensor, fresh: bool) -> None:
        """A sum on the host gets the values when their copy arrives, and at latest in `finish`."""
        if self._plan.updates_on_host:
            self._downloads.add(values, lambda copy: flat_ops.accumulate(total, copy, 1.0, fresh))
        else:
            flat_ops.accumulate(total, values, 1.0, fresh)

    def _shard_sums(self, bucket: Bucket) -> Tensor:
        """The part of `sums` that is in this rank's shard. Only stage 0 has other parts."""
        shard, start = bucket.shard(self._plan.rank), self._plan.updated_range(bucket).start
        return self.sums(bucket)[shard.start - start : shard.stop - start]

    def _parameter_sum(self, index: int, late: bool = False) -> Tensor:
        """One parameter's part of `_shard_sums`, or a separate tensor for its late sum."""
        if (index, late) not in self._parameter_sums:
            bucket = self._buckets[self._plan.layout.slots[index].bucket_id]
            total = self._shard_sums(bucket)[self._plan.positions_in_shard[index]]
            self._parameter_sums[index, late] = torch.empty_like(total) if late else total
        return self._parameter_sums[index, late]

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
            ready = ReadyBucket(self._engine_id, *key, self.micro_step, opened.filled)
            self._coordinator.ready_buckets.append((ready, opened.buffer))
            if self._coordinator.in_pass and not ready.late:
                with self._coordinator.guard("backward()", self._channel.timeout):
                    self._coordinator.send_ready_buckets()

    @cached_property
    def _squares(self) -> tuple[Tensor, dict[int, Tensor]]:
        """A buffer for the squares of the norm blocks, and by index the parts that we fill."""
        owned, ordered = self._plan.updatable_spans, self._plan.ordered
        sizes = [
            spec.size * spec.role.is_updatable if ordered else len(owned.get(index, ()))
            for index, spec in enumerate(self._plan.layout.specs)
        ]
        firsts = [0, *itertools.accumulate(map(count_norm_blocks, sizes))]
        device, parts = self._plan.optimizer_device, {}
        squares = torch.empty(firsts[-1] + 1, dtype=devices.widest_float(device), device=device)
        for index, span in owned.items():
            first = firsts[index] + ordered * span.start // NORM_BLOCK
            parts[index] = squares[first : first + count_norm_blocks(len(span))]
        return squares, parts

    def _norm(self, indices: list[int]) -> float:
        """Adds the squares of the norm blocks: in the model's order, if sums are ordered."""
        squares, parts = self._squares
        squares.zero_()
        for index in parts.keys() & indices:
            flat_ops.square_blocks(self._parameter_sum(index), parts[index])
        if self._plan.ordered:
            self._collectives.all_reduce(squares).wait()  # Exact, as other ranks add only zeros.
            return math.sqrt(flat_ops.sum_in_order(squares))
        return math.sqrt(sum(self._channel.all_gather(flat_ops.sum_in_order(squares))))
