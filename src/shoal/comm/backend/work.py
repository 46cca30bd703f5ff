"""The `Work` handles that calls return, and the threads that complete their futures."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler
from torch.futures import Future

from shoal import _native
from shoal._utils.phases import phase
from shoal._utils.torch_internals import is_profiling
from shoal.comm.network.wire import spawn
from shoal.comm.transport import MESSAGES, Transport
from shoal.errors import ShoalError


class BaseWork(dist.Work):
    """Torch's interface, in terms of `wait`, `is_completed` and `result`."""

    def exception(self) -> Exception | None:
        try:
            if self.is_completed():
                self.wait()
        except ShoalError as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize


class Work(BaseWork):
    """A call that has been started."""

    def __init__(
        self,
        transport: Transport,
        futures: "FutureCompleter",
        call: _native.Call,
        results: list[Tensor],
        on_finish: Callable[[], None] | None,
    ) -> None:
        super().__init__()
        self._transport, self._futures, self.call = transport, futures, call
        self._results, self._on_finish = results, on_finish
        self._lock = threading.Lock()
        self._future: Future[list[Tensor]] | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        limit = timeout.total_seconds() if timeout else math.inf
        try:
            if is_profiling():
                with profiler.record_function("shoal:wait"):
                    finished = self._finish(limit)
            else:
                finished = self._finish(limit)
        except _native.Broken:
            raise self._transport.failure() from None
        if not finished:
            raise ShoalError(
                f"wait() timed out after {limit:g} s for {self.call.describe()}. The call is still "
                "in progress. Wait again with no timeout, and the error will name any late rank."
            )
        return True

    def is_completed(self) -> bool:
        try:
            return self._finish(0)
        except _native.Broken:
            return True

    def result(self) -> list[Tensor]:
        self.wait()
        return self._results

    def source_rank(self) -> int:
        self.wait()
        return self.call.source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        if self._future is None:
            self._future = self._futures.future_for(self, self.call.kind not in MESSAGES)
        return self._future

    def _finish(self, limit: float) -> bool:
        with phase("communication"):
            if not self._transport.wait(self.call, limit):
                return False
        with self._lock:
            if self._on_finish:
                self._on_finish()
                self._on_finish = None
        return True


class CoalescedWork(BaseWork):
    """The calls of one coalescing block."""

    def __init__(self, works: list[dist.Work], futures: "FutureCompleter") -> None:
        super().__init__()
        self._works, self._futures = works, futures

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout or timedelta(0)) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def result(self) -> list[Tensor]:
        return [tensor for work in self._works for tensor in work.result()]

    def get_future(self) -> Future[list[Tensor]]:
        return self._futures.future_for(self, in_order=False)


class FinishedWork(BaseWork):
    """Every blocking call returns this one handle, as making one costs as much as a small call."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> NoReturn:
        raise ShoalError("A call made with asyncOp=False keeps no result. Read its tensors.")

    get_future = result


class LocalWork(CoalescedWork):
    """A call of a group of one rank, which needed no transport."""

    def __init__(self, results: list[Tensor], futures: "FutureCompleter") -> None:
        super().__init__([], futures)
        self._results = results

    def result(self) -> list[Tensor]:
        return self._results


class FutureCompleter:
    """Completes futures, which needs the GIL and so a Python thread.

    Collectives finish in order, so one thread at a time waits for them. It starts the next such
    thread before it runs a future's callbacks, as they may call collectives of their own.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._waiting: deque[tuple[BaseWork, Future[Any]]] = deque()
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def future_for(self, work: BaseWork, in_order: bool) -> Future[list[Tensor]]:
        finished: Future[Any] = Future()
        # Torch's C++ treats an exception that is set on a future as its value. One that a callback
        # raises is treated as an error.
        future = finished.then(lambda _: work.result())
        if work.is_completed():
            finished.set_result(None)
            return future
        with self._lock:
            if in_order:
                self._waiting.append((work, finished))
            if not in_order or len(self._waiting) == 1:
                self._spawn(work, finished, in_order)
        return future

    def join(self) -> None:
        while True:
            with self._lock:
                others = {t for t in self._threads if t.is_alive()} - {threading.current_thread()}
            if not others:
                return
            others.pop().join()

    def _spawn(self, work: BaseWork, finished: Future[Any], in_order: bool) -> None:
        """The caller holds the lock."""
        self._threads.add(spawn("future", lambda: self._complete(work, finished, in_order)))

    def _complete(self, work: BaseWork, finished: Future[Any], in_order: bool) -> None:
        with suppress(Exception):  # The future's first callback raises it again.
            work.wait()
        if in_order:
            with self._lock:
                self._waiting.popleft()
                if self._waiting:
                    self._spawn(*self._waiting[0], in_order)
        finished.set_result(None)


FINISHED = FinishedWork()
