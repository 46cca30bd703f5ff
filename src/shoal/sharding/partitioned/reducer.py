"""The gradient sums of the partitioned placement. Each rank has those of its shard.

A gradient is weighted and widened straight into its bucket's buffer, and that buffer is what the
collective sends. The subclasses differ in how buffers become sums.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._utils.torch_internals import without_subclasses
from shoal.comm.control.channel import Channel
from shoal.optim import kernels
from shoal.sharding.layout.blocks import REST
from shoal.sharding.layout.buckets import Bucket, Slot
from shoal.sharding.partitioned import buffer_pool
from shoal.sharding.partitioned.coordinator import Coordinator, ReadyBucket, Transfer
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.placement import Gradient

NEVER = 1 << 62  # The turn of a rank that has given up all of them.
_OPEN_UNITS = 2  # With gradients of more blocks than this, the oldest is taken to be complete.


@dataclass
class Outgoing:
    buffer: Tensor
    expected: int  # A bit for each slot that may get a gradient,
    slots: int = 0  # and for each that has one.
    has_values: bool = False  # Even where `slots` has no bit.


class Reducer(ABC):
    in_order = False

    def __init__(
        self,
        plan: Plan,
        parameters: Sequence[nn.Parameter],
        coordinator: Coordinator,
        channel: Channel,
        engine: int,
    ) -> None:
        self._plan, self._parameters, self._engine = plan, parameters, engine
        self._coordinator, self._collectives, self._channel = (
            coordinator,
            coordinator.collectives,
            channel,
        )
        self._sums: dict[int, Tensor] = {}  # By bucket, over its `plan.updated`.
        self._open: dict[tuple[int, bool], Outgoing] = {}
        self._totals: dict[int, Tensor] = {}
        self._squares: Tensor | None = None
        self.arrived = 0  # A bit for each parameter that got a gradient on this rank.
        self.micro_step = plan.rank

    @abstractmethod
    def serve(self, ready_buckets: Mapping[int, ReadyBucket], ours: Tensor | None) -> Transfer:
        """Begins to add the ranks' offers of one bucket to the sums. All ranks call it."""

    def is_early(self, ready: ReadyBucket) -> bool:
        """Whether the offer had better wait for the turns before it."""
        return False

    def move_floors(self, floors: list[int]) -> Transfer | None:
        """Hears the lowest turn that each rank may still offer."""
        return None

    def begin_backward(self) -> bool:
        """Whether this backward call will offer its gradients."""
        return True

    def expect_calls(self, count: int) -> None:  # noqa: B027
        """Hears the most backward calls that any rank made in this step."""

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        number, position, slot = self._plan.places[index]
        bucket, key, bit = self._plan.buckets[number], (number, late), 1 << position
        outgoing = self._open.pop(key, None) or self._open_bucket(number)
        self._open[key] = outgoing  # Last, as the most recent.
        fresh = not outgoing.slots & bit and not outgoing.has_values
        gradient.add_to(slot.shaped(outgoing.buffer), weight, fresh)
        outgoing.slots |= bit
        self.arrived |= 1 << index
        if outgoing.expected & ~outgoing.slots == 0:
            self._mark_ready(key)
        elif outgoing.slots == bit and _unit_of(bucket) != REST:
            units = [_unit_of(self._plan.buckets[n]) for n, _ in self._open]
            stale = [unit for unit in dict.fromkeys(units[::-1]) if unit != REST][_OPEN_UNITS:]
            for other, unit in zip(list(self._open), units, strict=True):
                if unit in stale:
                    self._mark_ready(other)

    def mark_all_ready(self) -> None:
        for key in list(self._open):
            self._mark_ready(key)

    def advance(self, micro_step: int) -> None:
        self.mark_all_ready()
        self.micro_step = micro_step

    def complete(self, filled: list[int]) -> float:
        """Once every offer has been added, finishes the sums and returns the norm of the whole."""
        plan = self._plan
        for number in sorted({plan.places[index][0] for index in filled}):
            if plan.is_replicated(plan.buckets[number]):
                self._collectives.all_gather(
                    self.of_bucket(number), plan.buckets[number].bounds
                ).wait()
        return self._norm(filled)

    def reset(self) -> None:
        self.micro_step, self.arrived = self._plan.rank, 0

    def of_bucket(self, number: int) -> Tensor:
        """The sums of the elements that this rank updates."""
        if number not in self._sums:
            bucket = self._plan.buckets[number]
            length, home = len(self._plan.updated(bucket)), self._plan.optimizer_device
            self._sums[number] = buffer_pool.allocate(length, bucket.master_dtype, home)
        return self._sums[number]

    def _owned(self, number: int) -> Tensor:
        """The sums of this rank's shard."""
        bucket = self._plan.buckets[number]
        shard, start = self._plan.shard(bucket), self._plan.updated(bucket).start
        return self.of_bucket(number)[shard.start - start : shard.stop - start]

    def _total(self, index: int) -> Tensor:
        """The same for one parameter."""
        if index not in self._totals:
            self._totals[index] = self._owned(self._plan.places[index][0])[self._plan.cuts[index]]
        return self._totals[index]

    def _new_buffer(self, bucket: Bucket, length: int) -> Tensor:
        return buffer_pool.take(length, bucket.master_dtype, self._plan.device)

    def _open_bucket(self, number: int) -> Outgoing:
        bucket = self._plan.buckets[number]
        return Outgoing(self._new_buffer(bucket, bucket.size), self._expected(bucket))

    def _expected(self, bucket: Bucket) -> int:
        with without_subclasses():
            return sum(
                1 << position
                for position, slot in enumerate(bucket.slots)
                if slot.spec.size and self._parameters[slot.index].requires_grad
            )

    def _mark_ready(self, key: tuple[int, bool]) -> None:
        if not (outgoing := self._open.pop(key, None)):
            return  # It was reduced at another rank's request.
        ready = ReadyBucket(self._engine, *key, self.micro_step, outgoing.slots)
        self._coordinator.submit(ready, outgoing.buffer)
        if self._coordinator.in_pass and not key[1]:
            with self._coordinator.guard("backward()", self._channel.timeout):
                self._coordinator.send_ready_buckets()

    def _norm(self, filled: list[int]) -> float:
        """From the squares of each block, which ordered sums add up in the model's order."""
        plan, specs = self._plan, self._plan.layout.specs
        owned = plan.owned
        blocks = [
            spec.blocks * spec.role.updated if self.in_order else _blocks_in(owned.get(index))
            for index, spec in enumerate(specs)
        ]
        firsts = [0, *itertools.accumulate(blocks)]
        if self._squares is None:
            home = plan.optimizer_device
            self._squares = torch.empty(firsts[-1] + 1, dtype=torch.float64, device=home)
        squares = self._squares.zero_()
        for index in owned.keys() & filled:
            first = firsts[index] + self.in_order * owned[index].start // _native.BLOCK
            room = squares[first : first + _blocks_in(owned[index])]
            kernels.square_blocks(self._total(index), room)
        if self.in_order:
            self._collectives.all_reduce(squares).wait()  # It adds only zeros to each square.
            return math.sqrt(kernels.sum_in_order(squares))
        return math.sqrt(sum(self._channel.all_gather(kernels.sum_in_order(squares))))


def slots_in(bucket: Bucket, mask: int) -> list[Slot]:
    return [slot for position, slot in enumerate(bucket.slots) if mask >> position & 1]


def _unit_of(bucket: Bucket) -> str:
    return bucket.slots[0].spec.unit


def _blocks_in(span: range | None) -> int:
    return -(-len(span or ()) // _native.BLOCK)
