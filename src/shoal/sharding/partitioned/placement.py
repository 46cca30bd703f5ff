"""The partitioned placement: ZeRO's stages 0 to 3, as settings of one implementation."""

import functools
import operator
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._utils.tensors import replace_data
from shoal.comm.control.channel import Channel
from shoal.optim.rule import Shard
from shoal.sharding.params.edits import check_shapes
from shoal.sharding.params.initial_weights import Source
from shoal.sharding.params.resharded import placeholder
from shoal.sharding.params.saved_tensors import Offloader
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.coordinator import Activity, find_coordinator
from shoal.sharding.partitioned.forward_hooks import ForwardHooks, UnitListener
from shoal.sharding.partitioned.ordered_reducer import OrderedReducer
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.reducer import NEVER, Reducer
from shoal.sharding.partitioned.replicated_weights import ReplicatedWeights
from shoal.sharding.partitioned.scatter_reducers import LocalReducer, ScatterReducer
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from shoal.sharding.partitioned.shards import Shards
from shoal.sharding.partitioned.unit_cache import UnitCache
from shoal.sharding.placement import Fill, Gradient, Placement, Reduced
from shoal.system import heap


class PartitionedPlacement(Placement):
    def __init__(
        self,
        channel: Channel,
        plan: Plan,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        source: Source,
    ) -> None:
        self._channel, self._plan, self._parameters = channel, plan, parameters
        self._coordinator = coordinator = find_coordinator(channel)
        coordinator.collectives.connect(plan.device, channel)
        self._engine = coordinator.admit()
        self.spans, self.takes_repeats = plan.spans(), not plan.ordered
        self.parts = plan.layout.parts(plan.rank)
        wholes = {index: range(spec.size) for index, spec in enumerate(plan.layout.specs)}
        self.kept = self.parts if plan.shards_weights else wholes

        self._shards = Shards(plan, coordinator.collectives)
        self._weights: ReplicatedWeights | ShardedWeights
        listeners: list[UnitListener] = [Offloader(plan.device)] if plan.offload.activations else []
        if plan.shards_weights:
            shared = coordinator, self._engine, channel.timeout
            cache = UnitCache(plan, self._shards, *shared)
            self._weights = ShardedWeights(plan, cache, parameters, *shared)
            listeners.append(self._weights)
        else:
            self._weights = ReplicatedWeights(plan, self._shards, parameters)
        self._fill(source)
        self._hooks = ForwardHooks(model, listeners) if listeners else None
        if self._hooks and isinstance(self._weights, ShardedWeights):
            self._weights.on_whole = self._hooks.remove

        kind = (
            OrderedReducer
            if plan.ordered
            else LocalReducer
            if plan.sums_locally
            else ScatterReducer
        )
        self._reducer: Reducer = kind(plan, parameters, coordinator, channel, self._engine)
        coordinator.reducers[self._engine] = self._reducer
        self._stepped: list[int] = []
        self._updates: dict[int, Shard | None] = {}
        self._calls = self._steps = 0
        self._keeps_heap = plan.device.type == "cpu" and any(b.role.updated for b in plan.buckets)
        if self._keeps_heap:
            heap.prepare_for_step(1)

    @contextmanager
    def backward(self) -> Iterator[None]:
        self._calls += 1
        self._coordinator.begin_pass(Activity.BACKWARD, self._reducer.begin_backward())
        completed = False
        try:
            yield
            self._reducer.mark_all_ready()
            completed = True
        finally:
            self._coordinator.end_pass(self._channel.timeout, completed)

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        self._channel.control.check()
        self._reducer.add(index, gradient, weight, late)

    def advance(self, micro_step: int) -> None:
        self._reducer.advance(micro_step)

    def gather_reports(self, report: Any) -> list[Any]:
        self._reducer.advance(NEVER)
        self._coordinator.drain(self._channel.current_call, self._channel.timeout)
        ours = [report, hex(self._reducer.arrived), self._calls]
        reports, arrivals, calls = zip(*self._channel.all_gather(ours), strict=True)
        arrived = functools.reduce(operator.or_, (int(bits, 16) for bits in arrivals))
        self._stepped = [i for i, bit in enumerate(bin(arrived)[:1:-1]) if bit == "1"]
        self._reducer.expect_calls(max(calls))
        return list(reports)

    def discard(self) -> None:
        self._reducer.reset()
        self._calls = 0

    def reduce(self) -> Reduced:
        with self._guard():
            norm = self._reducer.complete(self._stepped)
            for index in set(self._stepped) - self._updates.keys():
                self._updates[index] = self._cut_out(index)
        return Reduced({i: shard for i in self._stepped if (shard := self._updates[i])}, norm)

    def updating(self) -> AbstractContextManager[None]:
        return self._weights.updating()

    def end_step(self) -> None:
        with self._guard():
            self._shards.publish(sorted({self._plan.places[index][0] for index in self._stepped}))
            self._weights.note_update(self._stepped)
            if self._stepped and isinstance(self._weights, ShardedWeights):
                self._weights.expect(self._stepped, self._shards.checksums(self._stepped))
        self.discard()
        self._steps += 1
        if self._keeps_heap:
            heap.prepare_for_step(self._steps + 1)

    def check_intact(self) -> None:
        if self._hooks:
            self._hooks.unwind()
        self._weights.check_intact()

    def read_all(self) -> list[Tensor]:
        copies: dict[int, Tensor] = {}
        with self._guard():
            for number, bucket in enumerate(self._plan.buckets):
                whole = self._shards.read(number)
                copies |= {s.index: s.shaped(whole).clone() for s in bucket.slots}
        return [copies[index] for index in range(len(copies))]

    def read_part(self, index: int) -> Tensor:
        number, _, slot = self._plan.places[index]
        return slot.within(
            self._shards.own_shard(number), self._plan.shard(self._plan.buckets[number])
        )

    def overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        for number in {self._plan.places[index][0] for index in mastered}:
            if self._plan.buckets[number].has_masters:
                self._shards.for_update(number)
        try:
            for index in indices:
                self._shards.overwrite(index, fill)
        finally:
            self._weights.note_update(indices)

    @contextmanager
    def gathered(self, writable: bool, call: str) -> Iterator[None]:
        with self._weights.gathered(writable):
            if writable:
                self._show_masters()
            yield
            if writable:
                with self._channel.collective(call):
                    with self._channel.sync_errors():
                        check_shapes(self._parameters, self._plan.layout.specs)
                    with self._guard():
                        for number in range(len(self._plan.buckets)):
                            self._shards.keep_edits(number, self._parameters)
                self._weights.note_update(range(len(self._parameters)))

    def memory_held(self) -> dict[str, int]:
        on_device, on_host = self._plan.memory_needs()
        return on_device | on_host

    def make_whole(self) -> None:
        self._weights.make_whole()

    def close(self) -> None:
        del self._coordinator.reducers[self._engine], self._reducer
        self._updates.clear()
        for arrays in self._shards.arrays:
            arrays.weight = arrays.master = None
        buffer_pool.empty_pool()
        if self._hooks and not self._plan.shards_weights:
            self._hooks.remove()

    def _fill(self, source: Source) -> None:
        """Frees the old values as it goes, so that the model never exists twice."""
        specs, host = self._plan.layout.specs, torch.device("cpu")
        for index, parameter in enumerate(self._parameters):
            parameter.grad = None
            if self._plan.rank != 0 and source.is_from_rank_zero(index):
                replace_data(parameter, placeholder(specs[index].shape, parameter.dtype, host))
        _native.release_freed_memory()
        with self._guard():
            self._shards.fill(source, self._weights.adopt)

    def _show_masters(self) -> None:
        with self._guard():
            for number, bucket in enumerate(self._plan.buckets):
                if self._shards.has_masters(number):
                    whole = self._shards.read(number).to(self._plan.device, copy=True)
                    for slot in bucket.slots:
                        self._parameters[slot.index].data = slot.alone(whole)

    def _cut_out(self, index: int) -> Shard | None:
        number, _, slot = self._plan.places[index]
        weights, masters = self._shards.for_update(number)  # Every rank makes a thawed master.
        if index not in self.spans:
            return None
        updated = self._plan.updated(self._plan.buckets[number])
        weight = slot.within(weights, updated)
        master = weight if masters is weights else slot.within(masters, updated)
        total = slot.within(self._reducer.of_bucket(number), updated)
        return Shard(self.spans[index].start, weight, master, total)

    def _guard(self) -> AbstractContextManager[None]:
        return self._coordinator.guard(self._channel.current_call, self._channel.timeout)
