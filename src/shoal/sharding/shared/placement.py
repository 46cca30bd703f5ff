"""The shared placement, which connects the shared weights and the shared gradient sums."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm.control.channel import Channel
from shoal.optim.wrapper import Shard
from shoal.sharding.layout.buckets import Layout, ParameterSpec, Role
from shoal.sharding.params.initial_weights import InitialWeights
from shoal.sharding.placement import Fill, Placement
from shoal.sharding.shared.reducer import SharedReducer
from shoal.sharding.shared.weights import SharedWeights


class SharedPlacement(Placement):
    reducer: SharedReducer
    shares_weights = True

    def __init__(
        self,
        channel: Channel,
        layout: Layout,
        parameters: Sequence[nn.Parameter],
        source: InitialWeights,
        ordered: bool,
    ) -> None:
        super().__init__(channel, layout, torch.device("cpu"))
        self.updated_spans = layout.updatable_spans(channel.rank)
        self._weights = SharedWeights(channel, layout, parameters, source)
        self.reducer = SharedReducer(channel, layout, ordered)
        self._prepare_heap()

    def drain_and_all_gather(self, report: Any) -> list[Any]:
        return self.reducer.drain_and_all_gather(report)

    def discard(self) -> None:
        self._channel.barrier()
        self.reducer.reset()

    def finish_reduction(self) -> tuple[dict[int, Shard], float]:
        self._stepped, norm = self.reducer.finish(self.updated_spans)
        for index in self._stepped:
            self._weights.create_master(index, self.updated_spans.get(index))
        return self._stepped_shards(), norm

    def end_step(self) -> None:
        self._weights.note_update(self._stepped)
        self.reducer.reset()
        self._prepare_heap()

    def check_intact(self) -> None:
        self._weights.check_intact()

    def read_all(self) -> list[Tensor]:
        masters = zip(self._weights.masters, self.layout.specs, strict=True)
        return [master.view(spec.shape).clone() for master, spec in masters]

    def read_shard(self, index: int) -> Tensor:
        span = self.owned_spans[index]
        return self._weights.masters[index][span.start : span.stop]

    def overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        for index in indices:
            if index in mastered:
                self._weights.create_master(index, None)
            span = self.owned_spans[index]
            fill(index, span, master := self.read_shard(index))
            if (weight := self._weights.weights[index]) is not self._weights.masters[index]:
                weight[span.start : span.stop] = master
        self._weights.note_update(list(indices))

    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        return self._weights.editing(call) if writable else nullcontext()

    def memory_held(self) -> dict[str, int]:
        needs = memory_needs(self.layout.specs)
        return {purpose: size // self._channel.size for purpose, size in needs.items()}

    def close(self) -> None:
        self._shards.clear()
        del self.reducer, self._weights

    def _make_shard(self, index: int) -> Shard:
        part = slice(self.updated_spans[index].start, self.updated_spans[index].stop)
        weights, masters = self._weights.weights[index], self._weights.masters[index]
        weight = weights[part]
        master = weight if masters is weights else masters[part]
        return Shard(part.start, weight, master, self.reducer.sums[index][part])


def memory_needs(specs: Sequence[ParameterSpec]) -> dict[str, int]:
    """The bytes that all ranks together need, by purpose."""
    trained = [(s, s.size * s.precise_dtype.itemsize) for s in specs if s.role is Role.TRAINED]
    return {
        "weights": sum(spec.size * spec.dtype.itemsize for spec in specs),
        "masters": sum(size for spec, size in trained if spec.precise_dtype != spec.dtype),
        "gradients": sum(size for _, size in trained),
        "optimizer state": sum(size * spec.state_arrays for spec, size in trained),
    }
