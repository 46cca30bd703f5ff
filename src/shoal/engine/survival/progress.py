"""Keeps a step's finished micro-batches in shared memory, so that a loss costs only the others.

The sums note how many micro-batches each of their chunks has had (csrc/shm/gradient_sum.h), and the
ranks write each micro-batch's losses to a *ledger*. A micro-batch that was under way is computed
again, and added only to the chunks that lack it. Only a rank that is killed while it writes to the
sums spoils them.
"""

import json
from typing import Any

import torch

from shoal import _native
from shoal.checkpoint.engine_state import EngineState
from shoal.engine.backward_pass import Losses
from shoal.engine.loss_weights import Weight
from shoal.sharding.shared.reducer import SharedReducer

_MOST_MICRO_BATCHES = 1 << 14  # Those of a step beyond so many are always computed again.
_ENTRY_BYTES = 1024


class Progress:
    def __init__(
        self, state: EngineState, reducer: SharedReducer, old: _native.Segment | None
    ) -> None:
        """All ranks call it."""
        self._state, self._reducer = state, reducer
        self._width = _ENTRY_BYTES + len(state.model.specs)
        self.segment = state.channel.new_segment(_MOST_MICRO_BATCHES * self._width, old)
        self._ledger = memoryview(self.segment)  # type: ignore[arg-type]
        self.first = 0  # The micro-batches before it were finished by earlier ranks.
        self._noted = 0  # Of this rank's backward calls.
        reducer.keep_progress()

    def note(self, number: int, losses: Losses) -> None:
        """At the end of a micro-batch."""
        calls, self._noted = losses.calls[self._noted :], len(losses.calls)
        rows = [[weight, loss.item(), hex(reached)] for weight, loss, reached in calls]
        entry = json.dumps([self._state.position.state.batches, rows]).encode()
        if number < _MOST_MICRO_BATCHES:
            entry = entry.ljust(self._width) if len(entry) <= self._width else bytes(self._width)
            self.segment.commit(number * self._width, self._width)
            self._ledger[number * self._width :][: self._width] = entry

    def restart(self) -> None:
        self.first = self._noted = 0

    def read(self) -> list[Any] | None:
        """Once all ranks have stopped: the first micro-batch to compute, and the chunks' counts."""
        if not (found := self._reducer.read_progress()) or self._state.model.has_changing_buffers:
            return None
        first, end = self.first, min(found[0], _MOST_MICRO_BATCHES)
        while first < end and self._entry(first) is not None:
            first += 1
        return [first, found[1]] if first else None

    def resume(self, first: int, counts: list[int], losses: Losses) -> None:
        """All ranks call it, with the sums and the ledger of those that `read`."""
        self.first = first
        self._reducer.resume(counts)
        for number in range(first) if self._state.channel.rank == 0 else ():
            for weight, loss, reached in self._entry(number) or ():
                value = torch.tensor(loss, dtype=torch.float64, device="cpu")
                losses.calls.append((Weight(*weight), value, int(reached, 16)))
        self._noted = len(losses.calls)

    def _entry(self, number: int) -> list[Any] | None:
        """None unless it is of this step."""
        try:
            batches, rows = json.loads(bytes(self._ledger[number * self._width :][: self._width]))
        except ValueError:
            return None
        return list(rows) if batches == self._state.position.state.batches else None
