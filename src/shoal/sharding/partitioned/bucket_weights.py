"""The weights and master weights that one rank stores for one bucket."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shoal.comm.flat_collectives import FlatCollectives
from shoal.sharding.layout.buckets import Bucket, ParamSlot, Role
from shoal.sharding.params.initial_weights import InitialWeights
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.gathered_copies import slot_checksums, slot_ends
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Fill
from shoal.system import devices, transfers


class _Upload(list[Any]):
    """The work of a copy from the host, and of the all-gather that follows it."""

    def wait(self) -> None:
        for work in self:
            work.wait()

    def is_completed(self) -> bool:
        return bool(self[-1].is_completed())


class BucketWeights:
    """Flat tensors. All but `full` cover only the elements that this rank updates."""

    full: Tensor | None = None  # The full weights. Stage 3 does not store them.
    _local: Tensor  # The input of all-gathers. It is a view of `full`, if that exists.
    _output: Tensor | None = None  # What the optimizer writes: `_local`, or a copy on its device.
    _master: Tensor | None = None  # Like `_output`, it exists once the bucket is trained.
    _published: Any = None  # The latest all-gather into `full`.

    def __init__(
        self, bucket: Bucket, plan: StagePlan, collectives: FlatCollectives, source: InitialWeights
    ) -> None:
        """Loads the initial weights. All ranks call it."""
        self.bucket, self._plan, self._collectives = bucket, plan, collectives
        self._shard, self._updated = bucket.shard(plan.rank), plan.updated_range(bucket)
        needs_master = bucket.has_masters and bucket.role is Role.TRAINED
        values = self._read_initial(source, bucket.master_dtype if needs_master else bucket.dtype)
        if plan.shards_weights:
            self._local = self._allocate(len(values), plan.offloads_weights(bucket))
        else:
            self.full = self._allocate(bucket.size, on_host=False)
            self._local = self.full[self._updated.start : self._updated.stop]
        self._local.copy_(values)
        if needs_master:
            self._master = buffer_pool.allocate(len(values), values.dtype, plan.optimizer_device)
            self._master.copy_(values)
        del values
        for work in self.publish():
            work.wait()

    @property
    def most_precise(self) -> Tensor:
        """The master weights if there are any, or else this rank's weights."""
        return self._master if self.bucket.has_masters and self._master is not None else self._local

    @property
    def has_master(self) -> bool:
        """A frozen bucket has no master weights until it is unfrozen."""
        return self.most_precise is not self._local

    def for_update(self) -> tuple[Tensor, Tensor]:
        """The weights and master weights that the optimizer writes. They may be one tensor."""
        self._finish_uploads()
        if self._output is None:
            self._output, on_host = self._local, self._plan.updates_on_host
            if on_host != self._plan.offloads_weights(self.bucket):
                self._output = self._allocate(len(self._local), on_host).copy_(self._local)
        if self._master is None:
            self._master = self._output.to(self.bucket.master_dtype)
        return self._output, self._master

    def free_update_buffers(self) -> None:
        self._output = self._master = None

    def publish(self) -> list[Any]:
        """Starts to take the optimizer's output, and in stages 1 and 2 to all-gather it."""
        full = None if self._plan.is_replicated(self.bucket) else self.full
        if self._output is not None and self._output is not self._local:
            if not self._plan.updates_on_host:
                self._local.copy_(self._output)
            elif full is None:
                return [transfers.Copy(self._local, self._output)]
            else:
                self._published = self._gather_from_host(full, self._output)
                return [self._published]
        if full is None:
            return []
        self._published = self._collectives.all_gather(full, self.bucket.bounds)
        return [self._published]

    def is_published(self) -> bool:
        return self._published is None or bool(self._published.is_completed())

    def all_gather(self, full: Tensor) -> Any:
        """Starts a stage-3 all-gather into a buffer on the device, and returns the work."""
        if not self._plan.offloads_weights(self.bucket):
            return self._collectives.all_gather(full, self.bucket.bounds, self._local)
        return self._gather_from_host(full, self._local)

    def partial_checksums(self) -> Tensor:
        """`slot_checksums` of the shard. Their sum over all ranks is that of the full bucket."""
        return transfers.upload(slot_checksums(self._local, self._shard_ends), self._plan.device)

    @cached_property
    def _shard_ends(self) -> Tensor:
        return slot_ends(self.bucket, self._shard, self._local.device)

    def read_full(self) -> Tensor:
        """All ranks' `most_precise`, joined on the CPU. All ranks call it."""
        if self._plan.is_replicated(self.bucket):
            return self.most_precise.cpu()
        full = self.most_precise.new_empty(self.bucket.size)
        self._collectives.all_gather(full, self.bucket.bounds, self.most_precise).wait()
        return self._collectives.to_host(full)

    def read_owned(self, slot: ParamSlot) -> Tensor:
        """A view of a parameter's elements in this rank's shard of `most_precise`."""
        return slot.within(
            self.most_precise[self._shard.start - self._updated.start :], self._shard
        )

    def overwrite(self, slot: ParamSlot, fill: Fill) -> None:
        """Sets a parameter. Each rank fills its own `full`, to avoid an all-gather per bucket."""
        self._finish_uploads()
        precise = slot.within(self.most_precise, self._updated)
        if self.full is not None:
            fill(slot.index, range(slot.spec.size), slot.flat(self.full))
        if self.full is None or self.has_master:
            fill(slot.index, slot.span_in(self._updated), precise)
        for array in (self._local, self._output):
            if array is not None and array is not self.most_precise:
                slot.within(array, self._updated).copy_(precise)

    def keep_edits(self, parameters: Sequence[Tensor]) -> None:
        """Stores rank 0's current values of the bucket's parameters. All ranks call it."""
        edited = buffer_pool.allocate(self.bucket.size, self.most_precise.dtype, self._plan.device)
        edited.zero_()
        for slot in self.bucket.slots if self._plan.rank == 0 else ():
            slot.shaped(edited).copy_(parameters[slot.index].detach())
        self._collectives.broadcast(edited).wait()
        if self.full is not None:
            self.full.copy_(edited)
        for array in (self.most_precise, self._local, self._output):
            if array is not None:
                array.copy_(edited[self._updated.start : self._updated.stop])

    def _read_initial(self, source: InitialWeights, dtype: torch.dtype) -> Tensor:
        """The initial values of the elements that this rank updates, on the CPU."""
        bucket, shard = self.bucket, self._shard
        values = torch.zeros(len(shard), dtype=dtype, device="cpu")
        if sent := [slot for slot in bucket.slots if source.is_from_rank_zero(slot.index)]:
            full = None
            if self._plan.rank == 0:
                full = values.new_zeros(bucket.size)
                for slot in sent:
                    slot.flat(full).copy_(source.read(slot.index, range(slot.spec.size)))
            work, parts = self._collectives.scatter_parts(full, bucket.bounds, [0], values[None])
            work.wait()
            values.copy_(parts[0])
        for slot in bucket.slots:
            if not source.is_from_rank_zero(slot.index) and (span := slot.span_in(shard)):
                slot.within(values, shard).copy_(source.read(slot.index, span))
        if self._plan.is_replicated(bucket):
            ours, values = values, values.new_empty(bucket.size)
            self._collectives.all_gather(values, bucket.bounds, ours).wait()
        return values

    def _gather_from_host(self, full: Tensor, part: Tensor) -> "_Upload":
        """Copies this rank's part into `full` and all-gathers it, both beside the computation."""
        copy = transfers.Copy(full[self._shard.start : self._shard.stop], part)
        if self._plan.ranks == 1:
            return _Upload([copy])
        with copy.followed():
            return _Upload([copy, self._collectives.all_gather(full, self.bucket.bounds)])

    def _finish_uploads(self) -> None:
        """Before the host writes weights that may still be on their way to the device."""
        if self._plan.updates_on_host or self._plan.offload.weights:
            transfers.finish_uploads(self._plan.device)

    def _allocate(self, length: int, on_host: bool) -> Tensor:
        if on_host:
            return devices.host_buffer((length,), self.bucket.dtype, self._plan.device)
        return buffer_pool.allocate(length, self.bucket.dtype, self._plan.device)
