"""A rank's link to its launcher under `--survive`, from which it learns who is in the job.

`launch/survival/views.py` defines the terms. Messages are lines of JSON on a Unix socket.
"""

import atexit
import json
import os
import queue
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from shoal._utils.polling import wait_for
from shoal.errors import RankFailure
from shoal.job import job

MOST_LOSSES = 3  # A micro-batch in which so many ranks were lost stops the job.
_PLACE_BYTES = 128
_POLL_SECONDS, _NEWS_SECONDS = 0.02, 5.0

T = TypeVar("T")


@dataclass(frozen=True)
class View:
    number: int
    base: int  # The view that was installed when it was proposed.
    run: str  # The same in all views of a job.
    voters: list[str]  # The leader is the first.
    members: list[str]  # By rank.
    size: int  # The members after so many only hand over their state, and leave.
    is_start: bool  # Whether its members run the script from the top.
    restarts: int
    changes: list[str]  # Sentences on the ranks that it has lost or gained.
    lacks_output: bool  # Whether rank 0 was lost in the script's own code, which may write some.
    suspects: dict[str, int]  # How many ranks were lost in each micro-batch.

    @property
    def hosts(self) -> list[str]:
        return list(dict.fromkeys(map(host_of, self.members)))


@dataclass(frozen=True)
class Wait:
    """What a member says when it begins to wait for the next view."""

    calls: int = -1  # The collective calls that it has finished, or -1 if it has no state yet.
    is_planned: bool = False  # Whether all have agreed to wait, and so nothing has failed.
    is_leaving: bool = False
    admitted: list[str] = field(default_factory=list)
    late: list[str] = field(default_factory=list)  # The members that have missed the timeout.
    timeout: float = 0
    replica_size: int = 1  # The number of ranks must be a multiple of it.


def host_of(member: str) -> str:
    return member.partition(".")[0]


def describe_suspect(place: str, losses: int) -> str:
    return (
        f"The job stops, as {place} has ended all {losses} ranks that took it. Look at its "
        "samples, which may be too large for the memory."
    )


def take_place(folder: Path, slot: int) -> tuple[bool, str]:
    """Of a rank that has ended: whether it was in a call of the engine, and in which micro-batch.

    It keeps these in a file, as a message would wake the launcher.
    """
    with suppress(FileNotFoundError):
        text = (path := _place_file(folder, slot)).read_text()
        path.unlink()
        return text[:1] == "+", text[1:].strip()
    return False, ""


def _place_file(folder: Path, slot: int) -> Path:
    return folder / f"{slot}.place"


class Membership:
    def __init__(self, folder: Path, address: str, slot: int) -> None:
        """Waits until the launcher says whether this rank starts the job or joins it."""
        self.view: View | None = None  # None until it is admitted.
        self.store_port = 0  # The view's, on loopback.
        self.calls = -1  # As in `Wait`.
        self.is_leaving = False
        self.lacks_output = False  # As in `View`, for any since the last step.
        self._entered, self._dissolved = 0, -1  # The view that its groups are of, and the latest.
        self.on_dissolve: Callable[[], None] = lambda: None  # It runs on another thread.
        self.requests: dict[str, dict[str, Any]] = {}  # On rank 0, those of the ranks that join.
        self._pid, self._inbox = os.getpid(), queue.SimpleQueue[dict[str, Any]]()
        self._place = os.open(_place_file(folder, slot), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)
        self._lock, self._requests = threading.Lock(), 0
        threading.Thread(target=self._listen, name="shoal-membership", daemon=True).start()
        self.send(pid=self._pid)
        self.name: str = self._receive()["name"]
        if "view" in self._receive():
            self.enter_view()
        atexit.register(self._say_goodbye)

    @property
    def is_dissolved(self) -> bool:
        return self._dissolved >= self._entered

    def enter_view(self) -> None:
        """Once the groups of the last view have ended."""
        assert self.view
        self._entered = self.view.number

    def send(self, **message: Any) -> None:
        if os.getpid() == self._pid:
            with self._lock, suppress(OSError):
                self._socket.sendall(f"{json.dumps(message)}\n".encode())

    def wait(self, wait: Wait) -> View | None:
        """The next view, or None if another member has got through the call that this one is in."""
        self.send(wait=asdict(wait))
        return self.view if "view" in self._receive() else None

    def request(self, request: dict[str, Any]) -> dict[str, Any] | None:
        """Asks to join. Returns rank 0's answer, or None once this rank is in `view`."""
        self._requests += 1
        self.send(request=request | {"number": self._requests})
        return self._receive().get("answer")

    def note_place(self, place: str) -> None:
        self._write_place(place.ljust(_PLACE_BYTES), 1)

    @contextmanager
    def outside_script(self) -> Iterator[None]:
        self._write_place("+", 0)
        try:
            yield
        finally:
            self._write_place(" ", 0)

    def exit(self, **message: Any) -> NoReturn:
        """At once, as the script's clean-up might make calls that the other ranks do not."""
        self.send(**message)
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(os.EX_TEMPFAIL)

    def _write_place(self, text: str, offset: int) -> None:
        with suppress(OSError):
            os.pwrite(self._place, text.encode(), offset)

    def _say_goodbye(self) -> None:
        if self.lacks_output and self.view and self.view.members[0] == self.name:
            self.send(restart="Rank 0 was lost after the last step, and may have left work undone.")
        self.send(calls=self.calls)

    def _receive(self) -> dict[str, Any]:
        message = self._inbox.get()
        for name, value in message.get("variables", {}).items():
            os.environ[name] = value
        if "view" in message:
            self.view, self.store_port = View(**message["view"]), message["port"]
        return message

    def _listen(self) -> None:
        with suppress(OSError), self._socket.makefile("rb") as lines:
            for message in map(json.loads, lines):
                if "dissolve" in message:
                    self._dissolved = message["dissolve"]
                    self.on_dissolve()
                elif "requests" in message:
                    self.requests = message["requests"]
                elif "leave" in message:
                    self.is_leaving = True
                else:
                    if "view" in message:
                        self._dissolved = message["view"]["number"] - 1
                    self._inbox.put(message)


class _Own:
    membership: Membership | None = None


def start(folder: Path, address: str, slot: int) -> None:
    job.state(_Own).membership = Membership(folder, address, slot)


def find_membership() -> Membership | None:
    """None unless this process is a rank of a job with `--survive`."""
    return job.state(_Own).membership


def is_dissolved() -> bool:
    """If so, a wait for another rank is in vain."""
    return bool((own := find_membership()) and own.is_dissolved)


def unless_dissolved(work: Callable[[], T]) -> T:
    """For work that nothing can interrupt. If the view dissolves, it is left on its thread."""
    if not (own := find_membership()):
        return work()
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shoal-connect", daemon=True).start()
    while not wait([future], _POLL_SECONDS).done and not own.is_dissolved:
        pass
    # A dying peer drops its connections a moment before its launcher knows.
    if future.done() and not (future.exception() and wait_for(is_dissolved, _NEWS_SECONDS)):
        return future.result()
    raise RankFailure("A rank was lost while the ranks were connecting.")
