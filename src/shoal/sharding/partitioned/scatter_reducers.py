"""Sums in no fixed order, by reduce-scatter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shoal.optim import kernels
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.coordinator import ReadyBucket, Transfer
from shoal.sharding.partitioned.reducer import NEVER, Outgoing, Reducer, slots_in


class ScatterReducer(Reducer):
    """Every backward call's gradients are reduced, and a rank keeps only its shard of them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._begun: set[int] = set()

    def reset(self) -> None:
        super().reset()
        self._begun.clear()

    def serve(self, ready_buckets: Mapping[int, ReadyBucket], ours: Tensor | None) -> Transfer:
        number = next(iter(ready_buckets.values())).bucket
        bucket = self._plan.buckets[number]
        buffer = self._new_buffer(bucket, bucket.size) if ours is None else ours
        for slot in slots_in(bucket, -1 if ours is None else ~ready_buckets[self._plan.rank].slots):
            slot.of(buffer).zero_()

        def add() -> None:
            shard = self._plan.shard(bucket)
            values = self._plan.to_optimizer(buffer[shard.start : shard.stop])
            kernels.accumulate(self._owned(number), values, 1.0, number not in self._begun)
            self._begun.add(number)

        return Transfer([self._collectives.reduce_scatter(buffer, bucket.bounds)], add)


class LocalReducer(Reducer):
    """For stages 0 and 1: a rank sums its own gradients whole, and they are reduced in place.

    That overlaps with the backward call that was the last in the step before. A wrong guess costs
    only traffic, as what follows a reduction is added to it in another.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wholes: dict[int, Tensor] = {}
        self._begun: set[int] = set()
        self._reductions: dict[int, Transfer] = {}  # Of buckets that have got nothing since.
        self._unreduced: dict[int, None] = {}
        self._calls, self._last_call = 0, NEVER

    def begin_backward(self) -> bool:
        self._calls += 1
        return self._calls == self._last_call

    def expect_calls(self, count: int) -> None:
        self._last_call = count

    def reset(self) -> None:
        super().reset()
        self._calls = 0
        self._begun.clear()
        self._reductions.clear()

    def advance(self, micro_step: int) -> None:
        super().advance(micro_step)
        for number in list(self._unreduced) if micro_step == NEVER else ():
            self._coordinator.submit(
                ReadyBucket(self._engine, number, False, micro_step, 0), self._wholes[number]
            )

    def serve(self, ready_buckets: Mapping[int, ReadyBucket], ours: Tensor | None) -> Transfer:
        number = next(iter(ready_buckets.values())).bucket
        work = self._collectives.reduce_scatter(
            self._prepare(number), self._plan.buckets[number].bounds
        )
        self._open.pop((number, False), None)
        self._unreduced.pop(number, None)
        self._reductions[number] = Transfer([work])
        return self._reductions[number]

    def of_bucket(self, number: int) -> Tensor:
        updated = self._plan.updated(self._plan.buckets[number])
        return self._wholes[number][updated.start : updated.stop]

    def _open_bucket(self, number: int) -> Outgoing:
        self._unreduced[number] = None
        expected = self._expected(self._plan.buckets[number])
        return Outgoing(self._prepare(number), expected, has_values=True)

    def _mark_ready(self, key: tuple[int, bool]) -> None:
        if self._calls == self._last_call:
            super()._mark_ready(key)
        else:
            self._open.pop(key, None)

    def _prepare(self, number: int) -> Tensor:
        """The bucket's buffer, with all that this rank has to add to it and zeros elsewhere."""
        bucket = self._plan.buckets[number]
        if number not in self._wholes:
            self._wholes[number] = buffer_pool.allocate(
                bucket.size, bucket.master_dtype, self._plan.device
            )
        whole, shard = self._wholes[number], self._plan.shard(bucket)
        if number not in self._begun:
            self._begun.add(number)
            whole.zero_()
        elif reduction := self._reductions.pop(number, None):
            with self._coordinator.guard("backward()", self._channel.timeout):
                reduction.wait()
            whole[: shard.start] = whole[shard.stop :] = 0
        return whole
