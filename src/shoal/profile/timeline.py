"""One rank's time as consecutive *intervals*, each spent in one phase and at most one module."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shoal import _native
from shoal._utils.phases import Phase
from shoal._utils.torch_internals import in_backward
from shoal.system import devices

Interval = tuple[int, Phase, str | None]  # Its end in nanoseconds, its phase and its module.


class Timeline:
    def __init__(self, device: torch.device, count_steps: Callable[[], int], limit: int) -> None:
        """It stores the first `limit` intervals. `totals` covers all of them."""
        self._device, self._count_steps, self._limit = device, count_steps, limit
        self._thread = threading.get_ident()
        self.phases: list[Phase] = ["other"]
        self.module: str | None = None
        self.totals: Counter[tuple[Phase, str | None]] = Counter()
        self.intervals: list[Interval] = []
        self.step_ends: list[tuple[int, int]] = []  # Each step's number, and when it ended.
        self._origin, self._last, self._waited = time.perf_counter_ns(), 0, _native.time_waited()

    @property
    def is_training_thread(self) -> bool:
        """Other threads, such as that of a background save, do not delay the step."""
        return threading.get_ident() == self._thread or in_backward()

    @property
    def is_computing(self) -> bool:
        return self.phases[-1] in ("forward", "backward")

    @contextmanager
    def during(self, phase: Phase) -> Iterator[None]:
        if not self.is_training_thread or self.phases[-1] == "waiting":
            yield
            return
        module = self.module
        self.push(phase)
        try:
            yield
        finally:
            self.pop()
            self.module = module
        if phase == "update":
            self.step_ends.append((self._count_steps(), self._last))

    def push(self, phase: Phase) -> None:
        self.end_interval()
        self.phases.append(phase)

    def pop(self) -> None:
        self.end_interval()
        self.phases.pop()

    def set_module(self, module: str | None) -> None:
        if module != self.module:
            self.end_interval()
            self.module = module

    def end_interval(self) -> None:
        """Any time spent in the native module's waits becomes a "waiting" interval after it."""
        devices.synchronize(self._device)
        now, waited = time.perf_counter_ns() - self._origin, _native.time_waited()
        busy_until = max(self._last, now - (waited - self._waited))
        self._add(busy_until, self.phases[-1], self.module if self.is_computing else None)
        self._add(now, "waiting", None)
        self._waited = waited

    def _add(self, end: int, phase: Phase, module: str | None) -> None:
        if end == self._last:
            return
        self.totals[phase, module] += end - self._last
        if self.intervals and self.intervals[-1] == (self._last, phase, module):
            self.intervals.pop()
        if len(self.intervals) < self._limit:
            self.intervals.append((end, phase, module))
        self._last = end
