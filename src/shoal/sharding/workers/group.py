"""The ranks that have the same shard in each worker, and how the workers come to be alike."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from shoal.comm.flat_collectives import FlatCollectives, can_use_library
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.buckets import ParameterSpec, Role
from shoal.sharding.params.initial_weights import WeightSource
from shoal.sharding.placement import Placement


class WorkerGroup:
    def __init__(self, context: EngineContext) -> None:
        """All ranks call it. It gives their channel the shard group's."""
        channel, device, self._axis = context.channel, context.device, context.mesh.workers
        context.mesh.connect(device, channel)
        # It is never shared with another engine, as DiLoCo uses it from a thread.
        self.collectives = FlatCollectives(channel, self._axis.ranks)
        self.collectives.connect(device, can_use_library(device, channel))
        self.rank, self.size = self._axis.rank, self._axis.size

    def guard(self) -> AbstractContextManager[None]:
        return self._axis.guard()

    def from_first(self, source: WeightSource, specs: Sequence[ParameterSpec]) -> WeightSource:
        """What only rank 0 can read reaches each worker's first rank as that reads it."""
        return _FromFirst(self, source, specs)

    def follow_first(self, placement: Placement) -> None:
        """Gives all workers the first one's weights. All ranks call it."""
        with self.guard():
            placement.overwrite(
                range(len(placement.layout.specs)), [], lambda *a: self.broadcast(a[2])
            )

    def average(self, gradients: Sequence[Tensor]) -> None:
        """Exactly. All ranks call it."""
        with self.guard():
            for work in [self.collectives.all_reduce(each) for each in gradients]:
                work.wait()
        for each in gradients:
            each.div_(self.size)

    def broadcast(self, values: Tensor) -> None:
        self.collectives.broadcast(values).wait()


class _FromFirst:
    def __init__(
        self, group: WorkerGroup, source: WeightSource, specs: Sequence[ParameterSpec]
    ) -> None:
        self._group, self._source, self._specs = group, source, specs

    def is_from_rank_zero(self, index: int) -> bool:
        return self._source.is_from_rank_zero(index)

    def read(self, index: int, span: range) -> Tensor:
        if not self.is_from_rank_zero(index):
            return self._source.read(index, span)
        spec = self._specs[index]
        dtype = spec.precise_dtype if spec.role is Role.TRAINED else spec.dtype
        values = torch.empty(len(span), dtype=dtype, device="cpu")
        if self._group.rank == 0:
            values.copy_(self._source.read(index, span))
        with self._group.guard():
            self._group.broadcast(values)
        return values
