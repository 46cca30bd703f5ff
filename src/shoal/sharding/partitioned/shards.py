"""The weights and masters that one rank of the partitioned placement keeps."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.tensors import checksum
from shoal.comm.flat_collectives import FlatCollectives
from shoal.sharding.layout.buckets import Bucket, Role
from shoal.sharding.params.initial_weights import Source
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.placement import Fill
from shoal.system import devices


@dataclass
class Arrays:
    """One bucket's. All but `whole` cover the elements that this rank updates."""

    whole: Tensor | None  # Unless weights are sharded.
    kept: Tensor  # What other ranks get. It is a view of `whole`, if that exists.
    weight: Tensor | None = None  # What a step writes: `kept`, or its copy on the host.
    master: Tensor | None = None  # It and `weight` are made when the bucket is first trained.


class Shards:
    def __init__(self, plan: Plan, collectives: FlatCollectives) -> None:
        self._plan, self._collectives = plan, collectives
        self.arrays: list[Arrays] = []

    def fill(self, source: Source, done: Callable[[int], None]) -> None:
        """Takes the first weights a bucket at a time, and calls `done` with each one's number."""
        plan = self._plan
        for number, bucket in enumerate(plan.buckets):
            mastered = bucket.has_masters and bucket.role is Role.TRAINED
            dtype = bucket.master_dtype if mastered else bucket.dtype
            values = self._first_values(bucket, source, dtype)
            self.arrays.append(arrays := self._allocate(bucket))
            arrays.kept.copy_(values)
            if mastered:
                home = plan.optimizer_device
                arrays.master = buffer_pool.allocate(len(values), values.dtype, home).copy_(values)
            del values
            for work in self._spread(number):
                work.wait()
            done(number)
            _native.release_freed_memory()

    def for_update(self, number: int) -> tuple[Tensor, Tensor]:
        """The weights and masters that a step writes to. They may be one tensor."""
        plan, arrays = self._plan, self.arrays[number]
        if arrays.weight is None:
            arrays.weight = arrays.kept
            if plan.updates_apart != plan.keeps_on_host(plan.buckets[number]):
                arrays.weight = self._new(arrays.kept.dtype, len(arrays.kept), plan.updates_apart)
                arrays.weight.copy_(arrays.kept)
        if arrays.master is None:
            arrays.master = arrays.weight.to(plan.buckets[number].master_dtype)
        return arrays.weight, arrays.master

    def publish(self, numbers: Iterable[int]) -> None:
        """Makes what a step wrote to these buckets everyone's."""
        works = []
        for number in numbers:
            arrays = self.arrays[number]
            if arrays.weight is not None and arrays.weight is not arrays.kept:
                arrays.kept.copy_(arrays.weight)
            works += self._spread(number)
        for work in works:
            work.wait()

    def gather(self, number: int) -> tuple[Tensor, Any]:
        """A new buffer on the device, and the collective that fills it with the whole bucket."""
        bucket, kept = self._plan.buckets[number], self.arrays[number].kept
        whole = buffer_pool.take(bucket.size, bucket.dtype, self._plan.device)
        shard = self._plan.shard(bucket)
        if not self._plan.keeps_on_host(bucket):
            return whole, self._collectives.all_gather(whole, bucket.bounds, kept)
        whole[shard.start : shard.stop].copy_(kept, non_blocking=True)
        return whole, self._collectives.all_gather(whole, bucket.bounds)

    def checksums(self, indices: Sequence[int]) -> Tensor:
        """Of these parameters' weights, added up from those of the shards. All ranks call it."""
        parts = []
        for number, _, slot in (self._plan.places[index] for index in indices):
            start = slot.offset - self._plan.shard(self._plan.buckets[number]).start
            stop = start + slot.spec.blocks * _native.BLOCK
            part = self.arrays[number].kept[max(start, 0) : max(stop, 0)]
            parts.append(checksum(part).to(self._plan.device))
        self._collectives.all_reduce(totals := torch.stack(parts)).wait()
        return totals

    def read(self, number: int) -> Tensor:
        """The whole bucket on the CPU, from its masters if it has any. All ranks call it."""
        bucket, ours = self._plan.buckets[number], self._most_precise(number)
        if self._plan.is_replicated(bucket):
            return ours.cpu()
        whole = ours.new_empty(bucket.size)
        self._collectives.all_gather(whole, bucket.bounds, ours).wait()
        return whole.cpu()

    def own_shard(self, number: int) -> Tensor:
        """From the bucket's masters if it has any."""
        bucket = self._plan.buckets[number]
        start = self._plan.shard(bucket).start - self._plan.updated(bucket).start
        return self._most_precise(number)[start : start + len(self._plan.shard(bucket))]

    def overwrite(self, index: int, fill: Fill) -> None:
        """A rank that keeps whole weights fills them itself, or each bucket would be a gather."""
        number, _, slot = self._plan.places[index]
        arrays, updated = self.arrays[number], self._plan.updated(self._plan.buckets[number])
        precise = self._most_precise(number)
        ours = slot.within(precise, updated)
        if arrays.whole is not None:
            fill(index, range(slot.spec.size), slot.of(arrays.whole))
        if arrays.whole is None or precise is not arrays.kept:
            fill(index, slot.span_in(updated), ours)
        for array in (arrays.kept, arrays.weight):
            if array is not None and array is not precise:
                slot.within(array, updated).copy_(ours)

    def keep_edits(self, number: int, values: Sequence[Tensor]) -> None:
        """Takes rank 0's `values` of a bucket's parameters. All ranks call it."""
        bucket, arrays = self._plan.buckets[number], self.arrays[number]
        precise = self._most_precise(number)
        edited = self._new(precise.dtype, bucket.size, False).zero_()
        for slot in bucket.slots if self._plan.rank == 0 else ():
            slot.shaped(edited).copy_(values[slot.index].detach())
        self._collectives.broadcast(edited).wait()
        updated = self._plan.updated(bucket)
        ours = edited[updated.start : updated.stop]
        if arrays.whole is not None:
            arrays.whole.copy_(edited)
        for array in (precise, arrays.kept, arrays.weight):
            if array is not None:
                array.copy_(ours)

    def has_masters(self, number: int) -> bool:
        """A dormant bucket has none until it thaws."""
        return self._most_precise(number) is not self.arrays[number].kept

    def _most_precise(self, number: int) -> Tensor:
        arrays, has_masters = self.arrays[number], self._plan.buckets[number].has_masters
        return arrays.master if has_masters and arrays.master is not None else arrays.kept

    def _first_values(self, bucket: Bucket, source: Source, dtype: torch.dtype) -> Tensor:
        """Of the elements that this rank updates, on the CPU."""
        shard = self._plan.shard(bucket)
        like = torch.empty(0, dtype=dtype, device="cpu")
        sent = [slot for slot in bucket.slots if source.is_from_rank_zero(slot.index)]
        values = like.new_zeros(len(shard))
        if sent:
            whole = None
            if self._plan.rank == 0:
                whole = like.new_zeros(bucket.size)
                for slot in sent:
                    slot.of(whole).copy_(source.read(slot.index, range(slot.spec.size)))
            work, parts = self._collectives.scatter_parts(whole, bucket.bounds, [0], values[None])
            work.wait()
            values.copy_(parts[0])
        for slot in bucket.slots:
            if not source.is_from_rank_zero(slot.index) and (span := slot.span_in(shard)):
                slot.within(values, shard).copy_(source.read(slot.index, span))
        if self._plan.is_replicated(bucket):
            ours, values = values, like.new_empty(bucket.size)
            self._collectives.all_gather(values, bucket.bounds, ours).wait()
        return values

    def _allocate(self, bucket: Bucket) -> Arrays:
        updated = self._plan.updated(bucket)
        if self._plan.shards_weights:
            return Arrays(
                None, self._new(bucket.dtype, len(updated), self._plan.keeps_on_host(bucket))
            )
        whole = self._new(bucket.dtype, bucket.size, False)
        return Arrays(whole, whole[updated.start : updated.stop])

    def _spread(self, number: int) -> list[Any]:
        bucket, whole = self._plan.buckets[number], self.arrays[number].whole
        if whole is None or self._plan.is_replicated(bucket):
            return []
        return [self._collectives.all_gather(whole, bucket.bounds)]

    def _new(self, dtype: torch.dtype, length: int, on_host: bool) -> Tensor:
        if on_host:
            return devices.host_buffer((length,), dtype, self._plan.device)
        return buffer_pool.allocate(length, dtype, self._plan.device)
