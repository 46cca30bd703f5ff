"""The weights and master weights that one rank stores for one bucket."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shoal.sharding.layout.buckets import Bucket, ParamSlot, Role
from shoal.sharding.layout.ownership import Split
from shoal.sharding.params.initial_weights import WeightSource
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.disk_buffers import DiskBuffers
from shoal.sharding.partitioned.gathered_copies import slot_checksums, slot_ends
from shoal.sharding.partitioned.levels import Levels, within
from shoal.sharding.partitioned.servers import PendingWork
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Fill
from shoal.system import devices, transfers


class BucketWeights:
    """Flat tensors. All but `weights` cover only the elements that this rank updates."""

    weights: Tensor  # All that this rank stores. In stage 3, they are the input of all-gathers.
    _local: Tensor  # A view of `weights`.
    _output: Tensor | None = None  # What the optimizer writes: `_local`, or a copy on its device.
    _master: Tensor | None = None  # Like `_output`, it exists once the bucket is trained.
    _published: Any = None  # The latest all-gather into `weights`.
    _spares: tuple[Tensor, Tensor] | None = None  # A second `_output` and `_master`.

    def __init__(
        self,
        bucket: Bucket,
        plan: StagePlan,
        levels: Levels,
        source: WeightSource,
        disk: DiskBuffers | None,
    ) -> None:
        """Loads the initial weights. All ranks call it."""
        self.bucket, self._plan, self._levels, self._disk = bucket, plan, levels, disk
        self._stored, self._updated = plan.stored_range(bucket), plan.updated_range(bucket)
        self._splits = plan.ownership.splits(bucket)
        # By index, the only elements of a shard that the next `publish` needs, and their values.
        self.patches: dict[int, tuple[Tensor, Tensor]] = {}
        # The splits that lie between the stored elements and the updated ones.
        stores_only_own = plan.is_replicated(bucket) or plan.gather_dtype != "auto"
        self._inner = [] if stores_only_own else self._splits[plan.shards_weights :]
        needs_master = bucket.has_masters and bucket.role is Role.TRAINED
        values = self._read_initial(source, bucket.master_dtype if needs_master else bucket.dtype)
        if disk and plan.offloads_weights(bucket):
            self.weights = disk.allocate(len(self._stored), bucket.dtype)
        else:
            self.weights = self._allocate(len(self._stored), plan.offloads_weights(bucket))
        self._local = within(self.weights, self._stored, self._updated)
        self._master = self._allocate_master() if needs_master else None
        for array in (self._local, self._master):
            if array is not None:
                disk.copy(array, values) if disk else array.copy_(values)
        del values
        self.publish().wait()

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
            has_own = self.bucket.has_masters
            self._master = self._allocate_master().copy_(self._output) if has_own else self._output
        return self._output, self._master

    def spares(self) -> tuple[Tensor, Tensor]:
        """Where an update in host memory may write instead of `for_update`, until `swap_spares`."""
        if self._spares is None:
            output, master = self.for_update()
            spare = self._allocate(len(output), on_host=True).copy_(output)
            self._spares = (
                spare,
                spare if master is output else self._allocate_master().copy_(master),
            )
        return self._spares

    def swap_spares(self) -> None:
        old, (self._output, self._master) = self.for_update(), self.spares()
        if old[0] is self._local:
            self.weights = self._local = self._output
        self._spares = old

    def read_ahead(self) -> None:
        if self._disk:
            self._disk.read_ahead(self.weights)

    def free_update_buffers(self) -> None:
        self._output = self._master = self._spares = None

    def publish(self) -> Any:
        """Starts to take the optimizer's output, and to send it to the ranks that store it too."""
        if self._output is None or self._output is self._local:
            work = self._levels.all_gather(self.weights, self._inner)
        elif self.patches:
            uploads = self._apply_patches(self._output)
            uploads.wait()
            work = self._levels.all_gather(self.weights, self._inner)
        elif self._plan.updates_on_host:
            work = self._upload(self._local, self._output, self.weights, self._inner)
        else:
            self._local.copy_(self._output)
            work = self._levels.all_gather(self.weights, self._inner)
        self._published = work if self._inner else None
        return work

    def is_published(self) -> bool:
        return self._published is None or bool(self._published.is_completed())

    def all_gather(self, full: Tensor, exact: bool) -> Any:
        """Starts a stage-3 all-gather into a buffer on the device, and returns the work.

        Unless it must be `exact`, a subclass may round the weights.
        """
        first = self._splits[0]
        if not self._plan.offloads_weights(self.bucket):
            return self._levels.by_axis[first.axis].all_gather(full, first.bounds, self.weights)
        part, source, device = (
            within(full, first.whole, first.part),
            self.weights,
            self._plan.device,
        )
        if self._disk and device.type == "cpu":
            self._disk.copy(part, source)
            return self._levels.all_gather(full, [first])
        if self._disk:  # Only pinned memory is copied in the background.
            source = devices.host_buffer(source.shape, source.dtype, device)
            self._disk.copy(source, self.weights)
        return self._upload(part, source, full, [first])

    def partial_checksums(self) -> Tensor:
        """`slot_checksums` of `weights`. Over a partition group, they add up to the bucket's."""
        return transfers.upload(slot_checksums(self.weights, self.stored_ends), self._plan.device)

    @cached_property
    def stored_ends(self) -> Tensor:
        return slot_ends(self.bucket, self._stored, self.weights.device)

    def read_full(self) -> Tensor:
        """All ranks' `most_precise`, joined on the CPU. All ranks call it."""
        if self._plan.is_replicated(self.bucket):
            return self.most_precise.cpu()
        full = self.most_precise.new_empty(self.bucket.size)
        within(full, range(len(full)), self._updated).copy_(self.most_precise)
        self._levels.all_gather(full, self._splits).wait()
        return self._levels.by_axis["partition"].to_host(full)

    def read_owned(self, slot: ParamSlot) -> Tensor:
        """A view of the parameter's elements in `most_precise` that this rank owns."""
        owned = self._splits[-1].part
        return slot.within(within(self.most_precise, self._updated, owned), owned)

    def overwrite(self, slot: ParamSlot, fill: Fill) -> None:
        """Sets a parameter. Each rank fills all that it stores, which needs no collective."""
        self._finish_uploads()
        written = [slot.within(each, self._updated) for each in (self._local, self.most_precise)]
        with self._disk.using([], written) if self._disk else nullcontext():
            self._fill(slot, fill)

    def _fill(self, slot: ParamSlot, fill: Fill) -> None:
        precise = slot.within(self.most_precise, self._updated)
        if self._inner:
            fill(slot.index, slot.span_in(self._stored), slot.within(self.weights, self._stored))
        if not self._inner or self.has_master:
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
        self._levels.shard_group.broadcast(edited).wait()
        self.weights.copy_(edited[self._stored.start : self._stored.stop])
        for array in (self.most_precise, self._output):
            if array is not None:
                array.copy_(edited[self._updated.start : self._updated.stop])

    def _read_initial(self, source: WeightSource, dtype: torch.dtype) -> Tensor:
        """The initial values of the elements that this rank updates, on the CPU."""
        bucket, ownership = self.bucket, self._plan.ownership
        shard = ownership.shard(bucket)
        values = torch.zeros(len(shard), dtype=dtype, device="cpu")
        if sent := [slot for slot in bucket.slots if source.is_from_rank_zero(slot.index)]:
            full = None
            if self._plan.rank == 0:
                full = values.new_zeros(bucket.size)
                for slot in sent:
                    slot.flat(full).copy_(source.read(slot.index, range(slot.spec.size)))
            work, parts = self._levels.shard_group.scatter_parts(
                full, bucket.bounds, ownership.shard_order, [0], values[None]
            )
            work.wait()
            values.copy_(parts[0])
        for slot in bucket.slots:
            if not source.is_from_rank_zero(slot.index) and (span := slot.span_in(shard)):
                slot.within(values, shard).copy_(source.read(slot.index, span))
        if not self._plan.is_replicated(bucket):
            return within(values, shard, self._updated)
        whole = values.new_empty(bucket.size)
        within(whole, self._updated, shard).copy_(values)
        self._levels.all_gather(whole, self._splits).wait()
        return whole

    def _apply_patches(self, output: Tensor) -> PendingWork:
        """Returns the uploads of the shards that have none."""
        uploads = []
        for slot in self.bucket.slots:
            target = slot.within(self._local, self._updated)
            if patch := self.patches.pop(slot.index, None):
                target.index_put_((patch[0],), transfers.upload(patch[1], target.device))
            elif len(target):
                uploads.append(transfers.Copy(target, slot.within(output, self._updated)))
        return PendingWork(uploads)

    def _upload(
        self, part: Tensor, source: Tensor, whole: Tensor, splits: Sequence[Split]
    ) -> PendingWork:
        """Copies this rank's part from the host and all-gathers it, both beside the computation."""
        copy = transfers.Copy(part, source)
        if all(len(split.bounds) == 2 for split in splits):
            return PendingWork([copy])
        with copy.followed():
            return PendingWork([copy, self._levels.all_gather(whole, splits)])

    def _finish_uploads(self) -> None:
        """Before the host writes weights that may still be on their way to the device."""
        if self._plan.updates_on_host or self._plan.offload.weights:
            transfers.finish_uploads(self._plan.device)

    def _allocate_master(self) -> Tensor:
        length, dtype = len(self._updated), self.bucket.master_dtype
        if self._disk and self._plan.updates_on_disk:
            return self._disk.allocate(length, dtype)
        return buffer_pool.allocate(length, dtype, self._plan.optimizer_device)

    def _allocate(self, length: int, on_host: bool) -> Tensor:
        if on_host:
            return devices.host_buffer((length,), self.bucket.dtype, self._plan.device)
        return buffer_pool.allocate(length, self.bucket.dtype, self._plan.device)
