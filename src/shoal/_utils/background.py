"""A thread that runs functions in order, and that still serves a rank which is exiting."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)

    def submit(self, work: Callable[..., object], *arguments: object) -> Future[object]:
        try:
            return self._executor.submit(work, *arguments)
        except RuntimeError:  # Python has joined the thread, before the exit hooks that call this.
            future = Future[object]()
            future.set_result(work(*arguments))
            return future
