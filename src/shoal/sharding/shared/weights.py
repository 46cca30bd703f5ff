"""The weights and master weights of the shared placement: one copy, which every rank maps.

Only the engine writes to that copy. The model's parameters lie in a copy-on-write view of it, so
an edit by the user, even through `.data`, stays on its rank and can be found, kept or dropped.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._utils.tensors import bitwise_equal, replace_data, view_key
from shoal.comm.control.channel import Channel
from shoal.sharding.layout.buckets import Bucket, Layout, Role
from shoal.sharding.params.edits import check_shapes
from shoal.sharding.params.initial_weights import WeightSource
from shoal.sharding.shared.arena import Arena, Inherited, trained_first
from shoal.sharding.shared.copy_on_write import CopyOnWriteView
from shoal.sharding.shared.replicas import Replicas


class SharedWeights:
    def __init__(
        self,
        channel: Channel,
        layout: Layout,
        parameters: Sequence[nn.Parameter],
        source: WeightSource,
        replicas: Replicas | None,
        inherited: Inherited | None,
    ) -> None:
        """`channel` is the shard group's."""
        self._group, self._replicas = channel, replicas
        channel = replicas.local if replicas else channel
        self._channel, self._layout, self._parameters = channel, layout, parameters
        self._indices = range(len(parameters))
        old = inherited or {}
        self._arena = Arena(channel, layout.buckets, lambda b: b.dtype, old.get("weights"))
        with_masters = trained_first(bucket for bucket in layout.buckets if bucket.has_masters)
        self._master_arena = Arena(
            channel, with_masters, lambda b: b.master_dtype, old.get("masters")
        )
        self.segments = {"weights": self._arena.segment, "masters": self._master_arena.segment}
        self.weights = [self._arena.array(index) for index in self._indices]
        self.masters = list(self.weights)
        self._open_view()
        if inherited is None:
            self._load_initial_weights(source)
            return
        for slot in (slot for b in with_masters if b.role is Role.TRAINED for slot in b.slots):
            self.create_master(slot.index, None)
        self._bind(self._indices)

    def create_master(self, index: int, span: range | None) -> None:
        """Gives a parameter master weights if it needs them. This rank initializes `span`."""
        if index in self._master_arena and self.masters[index] is self.weights[index]:
            self._master_arena.commit(index)
            self.masters[index] = self._master_arena.array(index)
            if span:
                part = slice(span.start, span.stop)
                self.masters[index][part] = self.weights[index][part]

    def follow_first(self, indices: Sequence[int]) -> None:
        """Copies parameters from the first replica, if there are others. A barrier must follow."""
        for index in indices if self._channel.rank == 0 else ():
            if self._replicas and len(self.masters[index]):
                self._replicas.follow_first(self.masters[index])
                self.weights[index].copy_(self.masters[index])

    def parts(self, bucket: Bucket, part: range) -> list[Tensor]:
        """Some elements of a bucket's weights, and of its master weights if it may have any."""
        arenas = [self._arena, self._master_arena] if bucket.has_masters else [self._arena]
        return [arena.part(bucket, part) for arena in arenas]

    def note_update(self, indices: Sequence[int]) -> None:
        """Bumps version counters, which our writes bypass, so autograd rejects stale graphs."""
        torch.autograd.graph.increment_version([self._parameters[index] for index in indices])

    def find_edits(self) -> list[int]:
        touched = self._touched()
        edited = [index for index in touched if not self._has_shared_values(index)]
        if touched and not edited:
            self._restore()
        return edited

    def edited_values(self, index: int) -> Tensor:
        self._detach_backups([index])
        return self._parameters[index].detach()

    def end_edits(self) -> None:
        self.note_update(self._touched())
        self._restore()

    @contextmanager
    def editing(self, call: str) -> Iterator[None]:
        """Keeps rank 0's edits, unless the block raises."""
        try:
            self._bind_master_weights()
            yield
            with self._group.collective(call):
                with self._group.sync_errors():
                    check_shapes(self._parameters, self._layout.specs)
                    self._detach_backups(self._indices)
                edited = self._keep_edits() if self._group.rank == 0 else []
                if self._replicas:
                    self.follow_first(self._group.broadcast(edited))
                self._channel.barrier()
        finally:
            self._restore()
            self.note_update(self._indices)

    def _load_initial_weights(self, source: WeightSource) -> None:
        """Frees the old values unit by unit, so that the model never exists twice."""
        channel = self._channel
        for parameter in self._parameters:
            parameter.grad = None
        if self._group.rank != 0:
            self._bind(self._indices)
            _native.release_freed_memory()
        for unit in self._layout.units:
            with_masters = [b for b in unit.buckets if b.has_masters and b.role is Role.TRAINED]
            with self._channel.sync_errors():
                self._arena.commit_through(unit.buckets)
                self._master_arena.commit_through(with_masters)
            for slot in (slot for bucket in with_masters for slot in bucket.slots):
                self.create_master(slot.index, None)
            for index in (slot.index for slot in unit.slots):
                is_sent = source.is_from_rank_zero(index)
                if not (self._group.rank if is_sent else (index - channel.rank) % channel.size):
                    self.masters[index].copy_(source.read(index, range(len(self.masters[index]))))
                    self.weights[index].copy_(self.masters[index])
                self.follow_first([index] * is_sent)
                self._bind([index])
            _native.release_freed_memory()
        self._channel.barrier()

    def _open_view(self) -> None:
        self._view = CopyOnWriteView(self._arena.segment)
        self._master_view: CopyOnWriteView | None = None
        self._views = [
            spec.shaped(self._arena.array(index, self._view.segment))
            for index, spec in enumerate(self._layout.specs)
        ]

    def _bind_master_weights(self) -> None:
        if with_masters := [i for i in self._indices if self.masters[i] is not self.weights[i]]:
            self._master_view = CopyOnWriteView(self._master_arena.segment)
            for index in with_masters:
                master = self._master_arena.array(index, self._master_view.segment)
                self._views[index] = self._layout.specs[index].shaped(master)
            self._bind(with_masters)

    def _bind(self, indices: Sequence[int]) -> None:
        for index in indices:
            replace_data(self._parameters[index], self._views[index])

    def _restore(self) -> None:
        if self._master_view or self._moved():
            self._open_view()  # The old view stays unchanged, as the user may have tensors in it.
            self._bind(self._indices)
        else:
            self._view.drop_writes()

    def _moved(self, indices: Sequence[int] | None = None) -> list[int]:
        parameters, views = self._parameters, self._views
        return [
            i for i in indices or self._indices if view_key(parameters[i]) != view_key(views[i])
        ]

    def _detach_backups(self, indices: Sequence[int]) -> None:
        """Makes the pages of a replaced `.data` private, as the script may hold it as a backup."""
        for index in self._moved(indices):
            self._views[index].copy_(self._views[index].clone())

    def _touched(self) -> list[int]:
        views = filter(None, (self._view, self._master_view))
        return sorted({*self._moved(), *(i for view in views for i in view.written(self._views))})

    def _has_shared_values(self, index: int) -> bool:
        shared = self._layout.specs[index].shaped(self.weights[index])
        return bitwise_equal(self._parameters[index], shared)

    def _keep_edits(self) -> list[int]:
        for index in (touched := self._touched()):
            self._layout.specs[index].shaped(self.masters[index]).copy_(
                self._parameters[index].data
            )
            self.weights[index].copy_(self.masters[index])
        return touched
