"""The order in which the ranks' gradients are summed.

Note [Micro-steps]
------------------
Every backward call belongs to a *micro-step*, and gradients are summed in micro-step order. Rank r
of W has the micro-steps r, r + W, r + 2W and so on. Inside a loop over `micro_batches`, the
micro-step is the micro-batch's index, which does not depend on W. Outside, each backward call takes
the rank's next one. A step may hold several such loops, and collective calls. These divide it into
*sections*, and a section's micro-steps all come after those of the previous one.

A parameter can get several gradients in one micro-step, as with reentrant checkpointing. Only the
first goes to its sum, or the next rank would have to wait for the micro-step to end. The others go
to a separate *late sum*, which is added last.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from shoal.job import job

SECTION_LENGTH = 1 << 24  # In micro-steps of each rank.


@dataclass(frozen=True)
class MicroBatch:
    number: int  # In its batch.
    samples: int
    contents: Any
    is_dealt: bool = False  # Whether it has gone to whichever rank was free.


class _Loop:
    """The script's position in its loops. It is per job, as engines may share batches."""

    def __init__(self) -> None:
        self.section = 0
        self.micro_batch: MicroBatch | None = None
        self.orders: weakref.WeakSet[ReductionOrder] = weakref.WeakSet()

    def move_to(self, micro_batch: MicroBatch | None) -> None:
        # All engines advance now, so that no peer waits for a micro-step that has passed.
        self.micro_batch = micro_batch
        for order in list(self.orders):
            order.catch_up()


class ReductionOrder:
    """One engine's current micro-step on this rank. It calls `on_advance` with each new one."""

    def __init__(
        self, rank: int, ranks: int, replicas: int, on_advance: Callable[[int], None]
    ) -> None:
        """Micro-batches are dealt round-robin to `replicas` data-parallel copies of the model."""
        self._replicas, self._loop = replicas, job.state(_Loop)
        self._rank, self._ranks, self._on_advance = rank, ranks, on_advance
        self.restart()
        self._loop.orders.add(self)

    @property
    def number(self) -> int:
        """How many of this rank's micro-steps come before the current one."""
        return self._micro_step // self._ranks

    @property
    def place(self) -> float:
        """It orders the ranks' micro-steps, if equal ones go by rank."""
        is_dealt = self._loop.micro_batch and self._loop.micro_batch.is_dealt
        return self._micro_step / self._ranks if is_dealt else self.number

    def restart(self) -> None:
        """Begins a step."""
        self._micro_step = self._rank
        self._first_section = self._loop.section + (self._loop.micro_batch is None)

    def catch_up(self) -> None:
        """Advances to the micro-step of the script's position."""
        start = max(0, self._loop.section - self._first_section) * SECTION_LENGTH * self._ranks
        number = batch.number if (batch := self._loop.micro_batch) else 0
        own = number // self._replicas * self._ranks + self._rank
        self._advance(start + (number if batch and batch.is_dealt else own))

    def end_backward(self) -> None:
        if self._loop.micro_batch is None:
            self._advance(self._micro_step + self._ranks)

    def stop(self) -> None:
        self._loop.orders.discard(self)

    def _advance(self, micro_step: int) -> None:
        if micro_step > self._micro_step:
            self._micro_step = micro_step
            self._on_advance(micro_step)


def current_micro_batch() -> MicroBatch | None:
    """The micro-batch of the running loop. Each iteration has a new object."""
    return job.state(_Loop).micro_batch


@contextmanager
def micro_batch_loop() -> Iterator[Callable[[MicroBatch], None]]:
    """Yields the function that the loop must call with each micro-batch."""
    loop = job.state(_Loop)
    loop.section += 1
    try:
        yield loop.move_to
    finally:
        loop.section += 1
        loop.move_to(None)


def enter_collective() -> None:
    """Skips the rest of this section's micro-steps, so that no peer waits for them."""
    loop = job.state(_Loop)
    if loop.micro_batch is None:
        loop.section += 2  # Just after a step, the next section still counts as the first.
        loop.move_to(None)
