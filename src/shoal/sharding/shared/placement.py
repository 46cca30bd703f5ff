"""The shared placement, which connects the shared weights and the shared gradient sums."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from shoal.comm.control.channel import Channel
from shoal.comm.flat_collectives import find_collectives
from shoal.comm.mesh import Mesh
from shoal.optim.wrapper import Needs, Shard
from shoal.sharding.layout.buckets import Bucket, ParameterSpec, Role
from shoal.sharding.layout.ownership import Ownership, Split
from shoal.sharding.params.initial_weights import WeightSource
from shoal.sharding.placement import Fill, Placement
from shoal.sharding.shared.arena import Inherited
from shoal.sharding.shared.reducer import SharedReducer
from shoal.sharding.shared.replicas import Replicas
from shoal.sharding.shared.weights import SharedWeights


class SharedPlacement(Placement):
    reducer: SharedReducer
    shares_weights = True

    def __init__(
        self,
        channel: Channel,
        mesh: Mesh,
        ownership: Ownership,
        parameters: Sequence[nn.Parameter],
        source: WeightSource,
        ordered: bool,
        reduce_dtype: torch.dtype | None,
        inherited: Inherited | None,
    ) -> None:
        """`ownership` is within the partition group. The first such group owns everything."""
        layout, is_first = ownership.layout, mesh.replicate.rank == 0
        owned = layout.spans(ownership.owned if is_first else lambda _: range(0))
        super().__init__(channel, mesh, layout, torch.device("cpu"), owned)
        self._ownership, self._ordered, self._reduce_dtype = ownership, ordered, reduce_dtype
        self.stored_spans = layout.spans(ownership.shard)
        self.updated_spans = layout.updatable_spans(ownership.owned)
        self._replicas = replicas = Replicas(channel, mesh) if mesh.replicate.size > 1 else None
        self._local = replicas.local if replicas else channel
        self._experts = mesh.expert.size > 1 and find_collectives(channel, mesh.expert.ranks)
        self._weights = SharedWeights(channel, layout, parameters, source, replicas, inherited)
        self.reducer = SharedReducer(
            self._local,
            layout,
            ordered,
            replicas if ordered else None,
            (inherited or {}).get("sums"),
        )
        self.segments = self._weights.segments | {"sums": self.reducer.segment}
        self._prepare_heap()

    def discard(self) -> None:
        self.reducer.wait_for_all()
        self._local.barrier()
        self.reducer.reset()

    def finish_reduction(self, kept: int) -> dict[int, Shard]:
        ours = self.reducer.finish(self.stored_spans)
        summed = ours | kept
        if self._replicas and not self._ordered:
            for theirs in set(self._channel.all_gather(hex(ours))):
                summed |= int(theirs, 16)
        self.reduced = self._add_other_groups(summed)
        for index in self.reduced:
            self._weights.create_master(index, self.stored_spans[index])
            if not ours >> index & 1:
                self.reducer.clear(index, self.stored_spans[index])
        if self._replicas and not self._ordered:
            buckets = self.layout.buckets_of(self.reduced)
            sums = [self.reducer.part(bucket, self._ownership.shard(bucket)) for bucket in buckets]
            self._replicas.all_reduce(sums, self._reduce_dtype)
        for bucket, split in self._splits_among_experts(self.reduced):
            assert self._experts
            self._experts.reduce_scatter(
                self.reducer.part(bucket, split.whole), split.bounds
            ).wait()
        return self._find_shards(self.reduced)

    def whole_gradient(self, index: int) -> Tensor | None:
        return None if self._experts else self.reducer.sums[index]

    def end_step(self, updated: list[int]) -> None:
        for bucket, split in self._splits_among_experts(updated):
            assert self._experts
            for values in self._weights.parts(bucket, split.whole):
                self._experts.all_gather(values, split.bounds).wait()
        specs = self.layout.specs
        # Their matrix products may round differently on hosts with other CPUs.
        if self._replicas and (whole := [i for i in updated if specs[i].needs != Needs.ELEMENTS]):
            self._local.barrier()
            self._weights.follow_first(whole)
        self._weights.note_update(updated)
        self.reducer.reset()
        self._prepare_heap()

    def shards_to_write(self, indices: Collection[int]) -> dict[int, Shard]:
        for index in indices:
            self._weights.create_master(index, self.stored_spans[index])
        return self._find_shards(indices)

    def publish(self, updated: Collection[int]) -> None:
        self._local.barrier()
        self._weights.note_update(list(updated))

    def find_edits(self) -> Callable[[], dict[int, bool]]:
        edited = dict.fromkeys(self._weights.find_edits(), True)
        return lambda: edited

    def edited_values(self, index: int) -> Tensor:
        return self._weights.edited_values(index)

    def end_edits(self) -> None:
        self._weights.end_edits()

    def read_all(self) -> list[Tensor]:
        masters = zip(self._weights.masters, self.layout.specs, strict=True)
        return [spec.shaped(master).clone() for master, spec in masters]

    def whole_weight(self, index: int) -> Tensor | None:
        return self._weights.masters[index]

    @property
    def rounded_weights(self) -> list[Tensor]:
        """Those that the model computes with, which an update writes beside the master weights."""
        return self._weights.weights

    def read_shard(self, index: int) -> Tensor:
        span = self.owned_spans[index]
        return self._weights.masters[index][span.start : span.stop]

    def _overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        for index in indices:
            if index in mastered:
                self._weights.create_master(index, None)
            span = self.stored_spans[index]
            fill(index, span, master := self._weights.masters[index][span.start : span.stop])
            if (weight := self._weights.weights[index]) is not self._weights.masters[index]:
                weight[span.start : span.stop] = master
        self._weights.note_update(list(indices))

    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        return self._weights.editing(call) if writable else nullcontext()

    def memory_held(self) -> dict[str, int]:
        needs = memory_needs(self.layout.specs, self._mesh.expert.size)
        return {purpose: size // self._local.size for purpose, size in needs.items()}

    def close(self) -> None:
        super().close()
        if self._replicas:
            self._replicas.close()
        del self.reducer, self._weights, self._replicas, self.segments

    def _splits_among_experts(self, indices: list[int]) -> list[tuple[Bucket, Split]]:
        """Of these parameters' buckets that other shard groups have too."""
        buckets = self.layout.buckets_of(indices) if self._experts else []
        pairs = ((bucket, self._ownership.splits(bucket)[-1]) for bucket in buckets)
        return [(bucket, split) for bucket, split in pairs if split.axis == "expert"]

    def _make_shard(self, index: int) -> Shard:
        part = slice(self.updated_spans[index].start, self.updated_spans[index].stop)
        weights, masters = self._weights.weights[index], self._weights.masters[index]
        weight = weights[part]
        master = weight if masters is weights else masters[part]
        return Shard(part.start, weight, master, self.reducer.sums[index][part])


def memory_needs(specs: Sequence[ParameterSpec], expert_ranks: int = 1) -> dict[str, int]:
    """The bytes that the ranks which share a copy need together, by purpose."""
    trained = [(s, s.size * s.precise_dtype.itemsize) for s in specs if s.role is Role.TRAINED]
    return {
        "weights": sum(spec.size * spec.dtype.itemsize for spec in specs),
        "masters": sum(size for spec, size in trained if spec.precise_dtype != spec.dtype),
        "gradients": sum(size for _, size in trained),
        "optimizer state": sum(
            int(spec.size * spec.state_bytes) // (1 if "expert" in spec.axes else expert_ranks)
            for spec, _ in trained
        ),
    }
