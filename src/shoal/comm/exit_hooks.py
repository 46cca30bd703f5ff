"""Exit hooks that tell peers how this process ends, so that an error differs from a crash."""

import multiprocessing.util
import os
import sys
import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Protocol

from shoal.job import job


class Participant(Protocol):
    def abort(self, error: BaseException) -> None: ...
    def leave(self) -> None: ...


class Server(Protocol):
    def finish(self) -> None: ...
    def close(self) -> None: ...


class _Watched(list[Participant]):
    def __init__(self) -> None:
        self.pid = 0  # Of the process that has installed the hooks.
        self.servers: list[Server] = []


def watch(participant: Participant) -> None:
    """Keeps it alive, and calls its `abort` on an uncaught exception and its `leave` on exit."""
    watched = job.state(_Watched)
    if watched.pid != os.getpid():
        watched.pid = os.getpid()
        watched.clear()
        watched.servers.clear()
        _install_hooks()
    watched.append(participant)


def serve_until_exit(server: Server) -> None:
    """After all participants have left, it gets to `finish`. After an error, it is closed."""
    job.state(_Watched).servers.append(server)


def forget(participant: Participant) -> None:
    if participant in (watched := job.state(_Watched)):
        watched.remove(participant)


def forget_all() -> None:
    watched = job.state(_Watched)
    watched.clear()
    watched.servers.clear()


def leave_all_but(kept: Sequence[Participant]) -> None:
    # Idle groups first: a busy one waits for peers, who may be waiting for us in an idle one.
    for participant in sorted(_participants(), key=lambda each: getattr(each, "is_busy", False)):
        if participant in job.state(_Watched) and participant not in kept:
            participant.leave()


def _participants() -> list[Participant]:
    """Newest first. It is empty in a forked child, such as a data worker."""
    watched = job.state(_Watched)
    return watched[::-1] if watched.pid == os.getpid() else []


def _servers() -> list[Server]:
    watched = job.state(_Watched)
    return watched.servers if watched.pid == os.getpid() else []


def abort_all(error: BaseException) -> None:
    """For an error that ends the process."""
    for participant in _participants():
        participant.abort(error)
    for server in _servers():
        server.close()


def _install_hooks() -> None:
    previous_hook = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        # At a prompt, an uncaught exception does not end the process.
        if not hasattr(sys, "ps1"):
            abort_all(error)
        previous_hook(kind, error, trace)

    def leave() -> None:
        error = sys.exception()  # Multiprocessing calls no excepthook.
        if isinstance(error, Exception):
            abort_all(error)
        if error is None and threading.current_thread() is threading.main_thread():
            # Multiprocessing waits for threads only after this, and they may still need a group.
            threading._shutdown()  # type: ignore[attr-defined]
        leave_all_but([])
        for server in _servers():
            server.finish()

    sys.excepthook = abort
    # Unlike atexit, this also runs in a process that multiprocessing started.
    multiprocessing.util.Finalize(None, leave, exitpriority=0)
