"""The shared placement: weights and gradient sums exist once, in memory that all ranks map.

Nothing is gathered, so forward and backward contain no collective and ranks may run any code.
Each rank updates its own shard in place.
"""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from shoal.comm.control.channel import Channel
from shoal.optim.rule import Shard, master_dtype
from shoal.sharding.layout.buckets import Layout, Role, Spec
from shoal.sharding.params.initial_weights import Source
from shoal.sharding.placement import Fill, Gradient, Placement, Reduced
from shoal.sharding.shared.reducer import SharedReducer
from shoal.sharding.shared.weights import SharedWeights
from shoal.system import heap


class SharedPlacement(Placement):
    shares_weights = True

    def __init__(
        self,
        channel: Channel,
        layout: Layout,
        parameters: Sequence[nn.Parameter],
        source: Source,
        ordered: bool,
    ) -> None:
        self._channel, self._specs = channel, layout.specs
        self.spans = layout.spans(channel.rank)
        self.parts = self.kept = layout.parts(channel.rank)
        self._weights = SharedWeights(channel, layout, parameters, source)
        self._reducer = SharedReducer(channel, layout, ordered)
        self._shards: dict[int, Shard] = {}
        self._stepped: list[int] = []
        self._steps = 0
        if any(spec.role.updated for spec in layout.specs):
            heap.prepare_for_step(1)

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        self._reducer.add(index, gradient, weight, late)

    def advance(self, micro_step: int) -> None:
        self._reducer.advance(micro_step)

    def gather_reports(self, report: Any) -> list[Any]:
        return self._reducer.gather_reports(report)

    def discard(self) -> None:
        self._channel.barrier()
        self._reducer.reset()

    def reduce(self) -> Reduced:
        filled = self._reducer.complete()
        norm = self._reducer.total(filled, self.spans)
        self._stepped = sorted(index for index, late in filled if not late)
        for index in self._stepped:
            self._weights.wake(index, self.spans.get(index))
        return Reduced({i: self._shard(i) for i in self._stepped if i in self.spans}, norm)

    def end_step(self) -> None:
        self._weights.note_update(self._stepped)
        self._reducer.reset()
        self._steps += 1
        heap.prepare_for_step(self._steps + 1)

    def check_intact(self) -> None:
        self._weights.check_intact()

    def read_all(self) -> list[Tensor]:
        masters = zip(self._weights.masters, self._specs, strict=True)
        return [master.view(spec.shape).clone() for master, spec in masters]

    def read_part(self, index: int) -> Tensor:
        return self._weights.masters[index][self.parts[index].start : self.parts[index].stop]

    def overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        for index in indices:
            if index in mastered:
                self._weights.wake(index, None)
            span = self.parts[index]
            fill(index, span, master := self.read_part(index))
            if (weight := self._weights.weights[index]) is not self._weights.masters[index]:
                weight[span.start : span.stop] = master
        self._weights.note_update(list(indices))

    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        return self._weights.editing(call) if writable else nullcontext()

    def memory_held(self) -> dict[str, int]:
        needs = memory_needs(self._specs)
        return {purpose: size // self._channel.size for purpose, size in needs.items()}

    def close(self) -> None:
        self._shards.clear()
        del self._reducer, self._weights

    def _shard(self, index: int) -> Shard:
        if index not in self._shards:
            span = self.spans[index]
            weights, masters = self._weights.weights[index], self._weights.masters[index]
            part = slice(span.start, span.stop)
            weight = weights[part]
            master = weight if masters is weights else masters[part]
            self._shards[index] = Shard(span.start, weight, master, self._reducer.sums[index][part])
        return self._shards[index]


def memory_needs(specs: Sequence[Spec]) -> dict[str, int]:
    """The bytes that all ranks together need, by purpose."""
    trained = [
        (s, s.size * master_dtype(s.dtype).itemsize) for s in specs if s.role is Role.TRAINED
    ]
    return {
        "weights": sum(spec.size * spec.dtype.itemsize for spec in specs),
        "masters": sum(size for spec, size in trained if master_dtype(spec.dtype) != spec.dtype),
        "gradients": sum(size for _, size in trained),
        "optimizer state": sum(size * spec.state_arrays for spec, size in trained),
    }
