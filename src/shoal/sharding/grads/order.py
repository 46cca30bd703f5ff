"""Turns: the order in which the ranks' gradients are summed.

Rank r of W has the turns r, r + W, r + 2W and so on. Inside a loop over `micro_batches`, the turn
is the micro-batch's number, which does not depend on W. Outside, each backward call takes the
rank's next turn. A step may hold several such loops, and calls that all ranks make. These cut it
into *phases*, and a phase's turns all come after those of the one before.

The position in the loop belongs to the process, as one engine's batches may feed another.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

_MICRO_STEPS_PER_PHASE = 1 << 24  # For each rank.


@dataclass(frozen=True)
class MicroBatch:
    number: int  # In its batch.
    samples: int
    contents: Any


_phase = 0
_micro_batch: MicroBatch | None = None
_followers: weakref.WeakSet["ReductionOrder"] = weakref.WeakSet()


class ReductionOrder:
    """One engine's turn on this rank. It calls `on_advance` with each later turn."""

    def __init__(
        self, rank: int, ranks: int, replicas: int, on_advance: Callable[[int], None]
    ) -> None:
        """Micro-batches go round the `replicas`, which are the ranks unless the model is split."""
        self._replicas = replicas
        self._rank, self._ranks, self._on_advance = rank, ranks, on_advance
        self.restart()
        _followers.add(self)

    @property
    def number(self) -> int:
        """How many of this rank's turns come before the current one."""
        return self._turn // self._ranks

    def restart(self) -> None:
        """For a new step."""
        self._turn = self._rank
        self._first_phase = _phase + (_micro_batch is None)

    def follow(self) -> None:
        phases = max(0, _phase - self._first_phase)
        start = phases * _MICRO_STEPS_PER_PHASE * self._ranks
        number = _micro_batch.number if _micro_batch else 0
        self._advance(start + number // self._replicas * self._ranks + self._rank)

    def end_backward(self) -> None:
        if _micro_batch is None:
            self._advance(self._turn + self._ranks)

    def stop(self) -> None:
        _followers.discard(self)

    def _advance(self, micro_step: int) -> None:
        if micro_step > self._turn:
            self._turn = micro_step
            self._on_advance(micro_step)


def current_micro_batch() -> MicroBatch | None:
    """A new object each time that a loop comes to one."""
    return _micro_batch


@contextmanager
def micro_batch_loop() -> Iterator[Callable[[MicroBatch], None]]:
    """Gives the function with which the loop announces each micro-batch."""
    global _phase
    _phase += 1
    try:
        yield _move_to
    finally:
        _phase += 1
        _move_to(None)


def enter_collective() -> None:
    """Gives up the turns before a call that all ranks make, so that none waits for them."""
    global _phase
    if _micro_batch is None:
        _phase += 2  # Just after a step, the next phase still counts as the first.
        _move_to(None)


def _move_to(micro_batch: MicroBatch | None) -> None:
    # Every engine hears at once, so that no peer waits for a turn that this rank has passed.
    global _micro_batch
    _micro_batch = micro_batch
    for turns in list(_followers):
        turns.follow()
