"""The transport of a group that spans hosts.

Gloo's waits cannot be interrupted, so calls run on other threads while their callers wait on
events. A watchdog thread enforces the deadline. After any failure, it closes the connections and
fails the unfinished calls.
"""

import math
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist

from shoal import _native
from shoal._native import Call, Kind
from shoal.comm.network import wire
from shoal.comm.network.collectives import Collectives
from shoal.comm.network.liveness import LivenessCheck
from shoal.comm.network.point_to_point import PointToPoint
from shoal.comm.network.wire import LinkError, Wire
from shoal.comm.transport import MESSAGES, HostTransport
from shoal.errors import ShoalError

_WATCH_SECONDS = 0.1


class MultiHostTransport:
    def __init__(
        self, native: HostTransport, gloo: dist.ProcessGroupGloo, store: dist.Store, timeout: float
    ) -> None:
        self._native, self._wire = native, Wire(gloo)
        self.collectives = Collectives(native, self._wire)
        self._p2p = PointToPoint(native, self._wire, self._run_async)
        self._liveness = LivenessCheck(native, store, timeout)
        self._unfinished: dict[Call, threading.Event] = {}
        self._failed: set[Call] = set()
        self._lock = threading.Lock()
        self._message_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._queue: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        self._deadline = math.inf  # Of the collective that is running.
        self._closed = False
        self._worker = wire.spawn("network", self._work)
        self._watchdog = wire.spawn("watchdog", self._watch)

    def run(self, call: Call) -> None:
        self.start(call)
        self.wait(call, math.inf)

    def start(self, call: Call) -> None:
        self._native.check()
        if self._closed:
            raise _native.Broken
        self._unfinished[call] = threading.Event()
        if call.kind in MESSAGES:
            self._native.log(call)
            post = self._p2p.send if call.kind is Kind.SEND else self._p2p.receive
            try:
                post(call)
            except LinkError as error:
                self._native.give_up_on([error.peer], str(error))
        else:
            self._queue.put(call)
        if self._native.broken or self._closed:  # `_fail_unfinished` may have missed this call.
            raise _native.Broken

    def wait(self, call: Call, limit: float) -> bool:
        finished = self._unfinished.get(call)
        if finished and limit < math.inf:
            if not finished.wait(limit):
                return False
        elif finished:
            try:
                is_message = call.kind in MESSAGES
                if is_message and not finished.wait(min(call.timeout, threading.TIMEOUT_MAX)):
                    self._native.give_up_on(self._p2p.sources(call), "")
                finished.wait()
            except BaseException as error:
                self._native.abort_with(error)
                raise
        if call in self._failed:
            raise _native.Broken
        return True

    @property
    def is_busy(self) -> bool:
        return bool(self._unfinished)

    def failure(self) -> ShoalError:
        return self._liveness.failure()

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        self._queue.put(None)
        try:
            while self._worker.is_alive() and self._watchdog.is_alive():
                self._worker.join(_WATCH_SECONDS)
        except BaseException as error:
            self._native.abort_with(error)
            raise
        finally:
            if self._native.broken:
                self._watchdog.join()  # First, as local ranks do not wait for a leader that left.
            self._native.close()
            self._watchdog.join()
            self._liveness.close()
            self._fail_unfinished()
            with self._lock:
                threads = list(self._message_threads)
            wire.join([self._worker, *threads, *self._p2p.listeners.values()])

    def _work(self) -> None:
        while call := self._queue.get():
            self._deadline = time.monotonic() + call.timeout
            self._execute(call, lambda: self.collectives.run(call))
            self._deadline = math.inf
            del call  # Or its tensors would live until the next one.

    def _run_async(self, call: Call, task: Callable[[], None]) -> None:
        with self._lock:
            self._message_threads.add(wire.spawn("message", lambda: self._execute(call, task)))

    def _execute(self, call: Call, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception as error:
            if isinstance(error, LinkError):
                self._native.give_up_on([error.peer], str(error))
            elif not isinstance(error, _native.Broken):
                self._native.abort_with(error)
            self._finish(call, failed=True)
        else:
            self._finish(call, failed=False)

    def _finish(self, call: Call, failed: bool) -> None:
        with self._lock:
            if finished := self._unfinished.get(call):
                if failed:
                    self._failed.add(call)
                del self._unfinished[call]
                finished.set()

    def _watch(self) -> None:
        while not self._native.broken and not self._native.left:
            with suppress(_native.Broken):
                self._native.wait_for_failure(_WATCH_SECONDS)
            if time.monotonic() > self._deadline:
                self._native.give_up(None, "")
        if self._native.broken:
            self._wire.disconnect()
            self._liveness.run()
            self._fail_unfinished()

    def _fail_unfinished(self) -> None:
        self._p2p.drop_posted()
        self._wire.disconnect()
        for call in list(self._unfinished):
            self._finish(call, failed=True)
