"""Watches a coordinator's waits from a thread. A time limit would cost each round two wake-ups."""

import threading
import time
import warnings
from collections.abc import Callable

from shoal.comm.network.wire import spawn

WARN_AFTER = 60.0  # Seconds of waiting in a pass.
ADVICE = (
    "A rank joins the engine's collectives only inside the model's passes and the engine's calls. "
    "If ranks have done different work, call engine.barrier() before a collective of your own."
)


class Watchdog:
    def __init__(
        self, rank: int, timeout: float, is_stuck: Callable[[], bool], on_stall: Callable[[], None]
    ) -> None:
        """`on_stall` runs if the device has been stuck in a replay for the whole timeout.

        The host may then be blocked in any call to the device, where it would name no late rank.
        """
        self._rank, self.timeout, self._is_stuck, self._on_stall = rank, timeout, is_stuck, on_stall
        self.waiting_since: float | None = None  # For other ranks, in a pass.
        self.replayed_at: float | None = None  # Of the latest round, unless it was exchanged.
        self.stopped = threading.Event()
        spawn("rounds", self._watch)

    def _watch(self) -> None:
        warned_of = None
        while not self.stopped.wait(min(WARN_AFTER, self.timeout) / 8):
            since, replayed_at, now = self.waiting_since, self.replayed_at, time.monotonic()
            if since and since != warned_of and now - since > WARN_AFTER:
                warned_of = since
                warnings.warn(
                    f"Rank {self._rank} has waited {WARN_AFTER:g} s for the other ranks. {ADVICE}",
                    stacklevel=1,
                )
            if replayed_at and now - replayed_at > self.timeout and self._is_stuck():
                self._on_stall()
                return
