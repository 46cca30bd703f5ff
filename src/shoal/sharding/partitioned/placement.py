"""The partitioned placement, which connects the parts of this folder. See `__init__.py`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._native import NORM_BLOCK
from shoal._utils.polling import wait_for
from shoal._utils.tensors import replace_data
from shoal.comm.control.channel import Channel
from shoal.comm.flat_collectives import FlatCollectives, can_use_library, find_collectives
from shoal.comm.mesh import Mesh
from shoal.optim.wrapper import Shard
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.layout.ownership import AxisName
from shoal.sharding.params.edits import check_shapes
from shoal.sharding.params.initial_weights import WeightSource
from shoal.sharding.params.resharded import placeholder
from shoal.sharding.params.saved_tensors import ActivationOffloader
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.bucket_reducer import BucketReducer
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.coordinator import find_coordinator
from shoal.sharding.partitioned.disk_buffers import DiskBuffers
from shoal.sharding.partitioned.error_feedback import ErrorFeedback
from shoal.sharding.partitioned.forward_hooks import ForwardHooks, UnitListener
from shoal.sharding.partitioned.levels import Levels
from shoal.sharding.partitioned.ordered_reducer import OrderedReducer
from shoal.sharding.partitioned.quantized_gathers import QuantizedGathers
from shoal.sharding.partitioned.replicated_weights import ReplicatedWeights
from shoal.sharding.partitioned.requests import RankState, request_bytes
from shoal.sharding.partitioned.scatter_reducers import LocalReducer, ScatterReducer
from shoal.sharding.partitioned.schedule import Schedule
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.partitioned.unit_cache import UnitCache
from shoal.sharding.placement import Fill, Placement


class PartitionedPlacement(Placement):
    reducer: BucketReducer

    def __init__(
        self,
        channel: Channel,
        mesh: Mesh,
        plan: StagePlan,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        source: WeightSource,
        disk: DiskBuffers | None,
    ) -> None:
        layout, self._disk = plan.layout, disk
        super().__init__(channel, mesh, layout, plan.device, layout.spans(plan.ownership.owned))
        self._plan, self._parameters = plan, parameters
        self._coordinator = find_coordinator(channel)
        self._levels = self._connect(mesh)
        self._feedback = None
        if plan.loco:
            axis: AxisName = "replicate" if mesh.replicate.size > 1 else "partition"
            group = self._levels.by_axis[axis]
            self._feedback = ErrorFeedback(plan, plan.loco, group.rank, group.size)
            self._levels.feedback[axis] = self._feedback.correct
            self.methods.append(self._feedback)
        self.before_read: Callable[[], None] = lambda: None  # Of master weights, on any thread.
        self.on_backward: Callable[[float, Tensor | None], None] | None = None
        max_slots = max((len(bucket.slots) for bucket in layout.buckets), default=0)
        # Shard groups with other experts have other samples, and might not all replay alike.
        self._engine_id = self._coordinator.add_engine(
            request_bytes(len(layout.units), len(layout.specs), max_slots),
            plan.in_lockstep,
            may_replay=mesh.expert.size == 1,
        )
        self.updated_spans, self.needs_late_sums = plan.updated_spans(), plan.ordered
        self.stored_spans = layout.spans(plan.stored_range)
        self.waits_to_overwrite = plan.shards_weights and mesh.partition.size == channel.root.size

        self._stored: list[BucketWeights] = []  # By bucket id.
        self._sharded: ShardedWeights | None = None
        self._cache: UnitCache | None = None
        self.offloader = ActivationOffloader(plan.device) if plan.offloads_saved else None
        listeners: list[UnitListener] = [self.offloader] if self.offloader else []
        if plan.shards_weights:
            self._cache = UnitCache(plan, self._stored, channel, self._engine_id)
            self._sharded = ShardedWeights(plan, self._cache, parameters)
            listeners.append(self._sharded)
        self._weights = self._sharded or ReplicatedWeights(plan.layout, self._stored, parameters)
        self._load_initial_weights(source)
        self._hooks = ForwardHooks(model, listeners, self._sharded) if listeners else None
        if self._hooks and self._sharded:
            self._sharded.remove_hooks = self._hooks.remove

        unordered = LocalReducer if plan.sums_locally else ScatterReducer
        kind = OrderedReducer if plan.ordered else unordered
        self.reducer = kind(plan, parameters, self._levels, channel, self._engine_id, disk)
        self._coordinator.reducers[self._engine_id] = self.reducer
        self._prepare_heap()

    def follow(self, schedule: Schedule) -> None:
        """All ranks call it between steps, with the same schedule."""
        if self._cache:
            self._cache.follow(schedule)

    @contextmanager
    def forward(self) -> Iterator[None]:
        coordinator, sends = self._coordinator, bool(self._sharded)
        with coordinator.run_pass(RankState.FORWARD, self._channel.timeout, sends):
            try:
                yield
            finally:
                self.leave_modules()

    def leave_modules(self) -> None:
        if self._hooks:
            self._hooks.unwind()

    def pause_forward(self) -> None:
        self._coordinator.pause_pass(self._channel.timeout)

    @contextmanager
    def backward(self, weight: float, factor: Tensor | None) -> Iterator[None]:
        if self.on_backward:
            self.on_backward(weight, factor)
        self.reducer.backward_calls += 1
        sends = self.reducer.reduces_now
        with self._coordinator.run_pass(RankState.BACKWARD, self._channel.timeout, sends):
            yield
            self.reducer.mark_all_ready()

    def discard(self) -> None:
        self._coordinator.drain(self._channel.current_call, "", self._channel.timeout)
        with self._guard():
            self.reducer.reset()

    def finish_reduction(self, kept: int) -> dict[int, Shard]:
        self.reduced = self._add_other_groups(self.reducer.summed | kept)
        with self._guard():
            self.reducer.finish(self.reduced)
            for bucket in self.layout.buckets_of(self.reduced):
                self._stored[bucket.id].for_update()  # If unfrozen, it needs masters on every rank.
            return self._find_shards(self.reduced)

    def updating(self) -> AbstractContextManager[None]:
        return self._sharded.updating() if self._sharded else nullcontext()

    def end_step(self, updated: list[int]) -> None:
        self.publish(updated)
        with self._guard():
            self.reducer.reset()
        if self._feedback:
            self._feedback.end_step()
        self._prepare_heap()

    def shards_to_write(self, indices: Collection[int]) -> dict[int, Shard]:
        for bucket in self.layout.buckets_of(indices):
            self._stored[bucket.id].for_update()
        return self._find_shards(indices)

    def publish(self, updated: Collection[int]) -> None:
        with self._guard():
            buckets = self.layout.buckets_of(updated)
            for work in [self._stored[bucket.id].publish() for bucket in buckets]:
                work.wait()
            self._weights.note_update(updated)
            if updated and self._sharded and self._plan.predicts_checksums:
                sums = torch.cat([self._stored[b.id].partial_checksums() for b in buckets])
                self._levels.by_axis["partition"].all_reduce(sums).wait()
                self._sharded.set_checksums(buckets, sums)

    def spare_shards(self, bucket: Bucket) -> dict[int, Shard]:
        """Like `shards_to_write`, but nothing sees their weights until `swap_spares`."""
        spares = self._stored[bucket.id].spares()
        ours = (slot.index for slot in bucket.slots if slot.index in self.updated_spans)
        return {index: self._shard_in(index, *spares) for index in ours}

    def swap_spares(self, bucket: Bucket) -> None:
        self._stored[bucket.id].swap_spares()
        for slot in bucket.slots:
            self._shards.pop(slot.index, None)

    def patch(self, index: int, places: Tensor, values: Tensor) -> None:
        """Has `publish` send the device only these elements of a shard in host memory.

        The caller may then write that shard until `before_read` returns.
        """
        self._stored[self.layout.slots[index].bucket_id].patches[index] = places, values

    def all_reduce(self, values: Tensor) -> Any:
        """Starts a sum over the shard group, in its order of collectives."""
        return self._levels.shard_group.all_reduce(values)

    def find_edits(self) -> Callable[[], dict[int, bool]]:
        self.leave_modules()
        return self._weights.find_edits()

    def edited_values(self, index: int) -> Tensor:
        return self._weights.edited_values(index)

    def end_edits(self) -> None:
        self._weights.end_edits()

    def read_alone_with(self, read: Callable[[int], Tensor] | None) -> None:
        if self._sharded:
            self._sharded.read_remote = read

    def read_all(self) -> list[Tensor]:
        self.before_read()
        copies: dict[int, Tensor] = {}
        with self._guard():
            for stored in self._stored:
                full = stored.read_full()
                copies |= {slot.index: slot.shaped(full).clone() for slot in stored.bucket.slots}
        return [copies[index] for index in range(len(copies))]

    def read_shard(self, index: int) -> Tensor:
        self.before_read()
        slot = self.layout.slots[index]
        return self._stored[slot.bucket_id].read_owned(slot)

    def _overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        for bucket in self.layout.buckets_of(mastered):
            if bucket.has_masters:
                self._stored[bucket.id].for_update()
        try:
            for slot in (self.layout.slots[index] for index in indices):
                self._stored[slot.bucket_id].overwrite(slot, fill)
        finally:
            self._weights.note_update(indices)

    @contextmanager
    def gathered(self, writable: bool, call: str) -> Iterator[None]:
        with self._weights.gathered(writable):
            if writable:
                self._bind_master_weights()
            yield
            if writable:
                with self._channel.collective(call):
                    with self._channel.sync_errors():
                        check_shapes(self._parameters, self.layout.specs)
                    with self._guard():
                        for stored in self._stored:
                            stored.keep_edits(self._parameters)
                self._weights.note_update(range(len(self._parameters)))

    def memory_held(self) -> dict[str, int]:
        on_device, on_host = self._plan.memory_needs()
        return on_device | on_host

    def has_torn_weights(self) -> bool:
        return not wait_for(lambda: all(each.is_published() for each in self._stored), 0.5)

    def unshard_permanently(self) -> None:
        if self._sharded:
            self._sharded.unshard_permanently()

    def abandon(self) -> None:
        if self._hooks:
            self._hooks.remove()

    def close(self) -> None:
        del self._coordinator.reducers[self._engine_id], self.reducer
        self.on_backward = None
        super().close()
        for stored in self._stored:
            stored.free_update_buffers()
        buffer_pool.empty_pool()
        if self._hooks and not self._sharded:
            self._hooks.remove()

    def _make_shard(self, index: int) -> Shard:
        stored = self._stored[self.layout.slots[index].bucket_id]
        return self._shard_in(index, *stored.for_update())

    def _sum_squares(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        if not (self._disk and self._plan.updates_on_disk):
            super()._sum_squares(pairs)
            return
        for sums, squares in pairs:
            for part in self._disk.windows(sums, squares[:0]):
                blocks = squares[part.start // NORM_BLOCK : part.stop // NORM_BLOCK]
                super()._sum_squares([(sums[part], blocks)])

    def _shard_in(self, index: int, weights: Tensor, masters: Tensor) -> Shard:
        slot = self.layout.slots[index]
        updated = self._plan.updated_range(bucket := self.layout.buckets[slot.bucket_id])
        weight = slot.within(weights, updated)
        master = weight if masters is weights else slot.within(masters, updated)
        gradient = slot.within(self.reducer.sums(bucket, updated), updated)
        paging = self._disk.using if self._disk else None
        return Shard(self.updated_spans[index].start, weight, master, gradient, paging)

    def _connect(self, mesh: Mesh) -> Levels:
        channel, device = self._channel, self._plan.device
        has_library = can_use_library(device, channel.root)

        def connect(ranks: Sequence[int]) -> FlatCollectives:
            group = find_collectives(channel, ranks)
            group.connect(device, has_library)
            return group

        shard_group = connect(mesh.shard.ranks)
        axes: dict[AxisName, FlatCollectives] = {"partition": connect(mesh.partition.ranks)}
        if mesh.replicate.size > 1:
            axes["replicate"] = connect(mesh.replicate.ranks)
        if mesh.expert.size > 1:
            axes["expert"] = connect(mesh.expert.ranks)
        return Levels(shard_group, axes, self._plan.reduce_dtype)

    def _load_initial_weights(self, source: WeightSource) -> None:
        """Frees the old values bucket by bucket, so that the model never exists twice."""
        specs, host = self.layout.specs, torch.device("cpu")
        for index, parameter in enumerate(self._parameters):
            parameter.grad = None
            if self._plan.rank != 0 and source.is_from_rank_zero(index):
                device = host if parameter.is_meta else parameter.device
                replace_data(parameter, placeholder(specs[index].shape, parameter.dtype, device))
        _native.release_freed_memory()
        kind = BucketWeights if self._plan.gather_dtype == "auto" else QuantizedGathers
        with self._guard():
            for bucket in self.layout.buckets:
                self._stored.append(kind(bucket, self._plan, self._levels, source, self._disk))
                self._weights.adopt(bucket)
                _native.release_freed_memory()

    def _bind_master_weights(self) -> None:
        with self._guard():
            for stored in self._stored:
                if stored.has_master:
                    full = stored.read_full().to(self._plan.device, copy=True)
                    for slot in stored.bucket.slots:
                        self._parameters[slot.index].data = slot.with_own_storage(full)

    def _guard(self) -> AbstractContextManager[None]:
        return self._coordinator.guard(self._channel.current_call, self._channel.timeout)
