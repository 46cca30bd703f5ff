"""The lease that keeps a second job from saving in the same folder.

A lease is an empty `.claim-*` file in that folder. Its name identifies the owning process, in which
a heartbeat thread updates its modification time. On the same host, the OS shows at once whether the
owner is alive. Another host watches the file until it is updated or the lease expires. A job
that Slurm has requeued need not watch, as the name also tells which of its attempts the owner was.
Under `--survive`, each view is such an attempt.

File locks would not do: many network mounts have none, or grant them to each host separately, and
forked data workers inherit them.
"""

import os
import re
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from shoal._utils.logs import log
from shoal.checkpoint.format.folders import list_folder, stale_as_missing
from shoal.system import platform
from shoal.system.membership import find_membership
from shoal.system.schedulers import find_attempt

HEARTBEAT_SECONDS = 3.0
LEASE_SECONDS = 75.0  # Mounts may show a file's old time for a minute.
_MIN_HEARTBEATS = 3  # Heartbeats to wait for even if a lease looks expired, as clocks may differ.
_POLL_SECONDS = 0.1
_NAME = re.compile(r"\.claim-(\w+)-(\d+)-(\d+)-(\w+)-(.*)-\w+")
_ATTEMPT = re.compile(r".*-[0-9a-f]+_([0-9a-f]+)_([0-9]+)")  # It ends the name, under Slurm.


class _Owner(NamedTuple):
    machine: str  # The same for processes that see one another's pids.
    pid: str
    started: str  # The process's start time, because pids are reused.
    folder: str  # A lease that was copied along with its folder is not valid for the copy.
    host: str


class LeaseHeld(Exception):
    """Another job holds the lease. The message names its process."""


class Lease:
    """It is held until it is released or garbage-collected, or the process ends."""

    def __init__(self, root: Path, made: Sequence[Path]) -> None:
        """`made` lists new folders, which are removed on release if they are still empty."""
        self._root, self._owner = root, _this_process(root)
        self._view = view = (own := find_membership()) and own.view
        found = (view.run, view.number) if view else find_attempt()
        self._attempt = (_digest(found[0]), found[1]) if found else None
        suffix = "_".join([secrets.token_hex(4), *map(str, self._attempt or ())])
        self._path = root / f".claim-{'-'.join(self._owner)}-{suffix}"
        self._ended = threading.Event()
        self.release = weakref.finalize(self, _release, self._path, made, self._ended, os.getpid())

    def is_held(self) -> bool:
        """False if the folder was removed, or another job has judged the lease expired."""
        with suppress(FileNotFoundError):
            return self._path.name in list_folder(self._root)
        return False

    def acquire(self) -> Iterator[None]:
        """Takes the lease, or raises `LeaseHeld`. It yields after each short wait."""
        dead: set[str] = set()
        while True:
            for name, owner in self._list_others(dead).items():
                if (yield from self._is_alive(self._root / name, owner)):
                    raise LeaseHeld(f"process {owner.pid} on {owner.host}")
                dead.add(name)
                with suppress(OSError):
                    (self._root / name).unlink()
            self._path.touch()
            if not self._list_others(dead):
                break
            self._path.unlink(missing_ok=True)  # Two jobs raced. Each backs off for a random time.
            time.sleep(_POLL_SECONDS * secrets.randbelow(100) / 20)
            yield
        arguments = (self._path, self._ended)
        threading.Thread(target=_heartbeat, args=arguments, name="shoal-lease", daemon=True).start()

    def take(self) -> "Lease":
        """`acquire`, for a caller with nothing to do while it waits."""
        for _ in self.acquire():
            pass
        return self

    def _list_others(self, dead: set[str]) -> dict[str, _Owner]:
        matches = filter(None, map(_NAME.fullmatch, set(list_folder(self._root)) - dead))
        owners = {match[0]: _Owner(*match.groups()) for match in matches}
        return {name: owner for name, owner in owners.items() if owner[:3] != self._owner[:3]}

    def _is_alive(self, path: Path, owner: _Owner) -> Generator[None, None, bool]:
        if self._view and self._is_of_earlier_attempt(path.name):
            return False  # Even if it lives, it has no quorum.
        if owner.machine == self._owner.machine:
            if platform.start_time(owner.pid) != owner.started:
                return False
            if owner.folder == self._owner.folder:
                return True
        if self._is_of_earlier_attempt(path.name):
            return False  # If it lives on a node that Slurm has lost, its next save is refused.
        with suppress(FileNotFoundError), stale_as_missing():
            first = _modified_at(path)
            left = min(first + LEASE_SECONDS - time.time(), LEASE_SECONDS)
            seconds = max(left, _MIN_HEARTBEATS * HEARTBEAT_SECONDS)
            log.warning(
                f"Process {owner.pid} on {owner.host} has a lease on {self._root}. Waiting "
                f"up to {seconds:.0f} s to see whether it still runs."
            )
            deadline = time.monotonic() + seconds
            while time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                yield
                if _modified_at(path) != first:
                    return True
        return False

    def _is_of_earlier_attempt(self, name: str) -> bool:
        if not self._attempt or not (theirs := _ATTEMPT.fullmatch(name)):
            return False
        return theirs[1] == self._attempt[0] and int(theirs[2]) < self._attempt[1]


def remove_all(root: Path) -> None:
    for name in filter(_NAME.fullmatch, list_folder(root)):
        (root / name).unlink(missing_ok=True)


def _this_process(root: Path) -> _Owner:
    host, pid = re.sub(r"[^\w.-]", "_", socket.gethostname()), platform.own_pid()
    machine = f"{host} {platform.pid_space()} {os.geteuid()}"
    return _Owner(_digest(machine), pid, str(platform.start_time(pid)), _digest(str(root)), host)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def _modified_at(path: Path) -> float:
    with open(path, "rb") as file:  # Unlike a bare stat, opening makes NFS ask the server.
        return os.fstat(file.fileno()).st_mtime


def _heartbeat(path: Path, ended: threading.Event) -> None:
    while not ended.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):  # The next save finds out whether the lease is lost.
            os.utime(path)


def _release(path: Path, made: Sequence[Path], ended: threading.Event, pid: int) -> None:
    if os.getpid() == pid:  # A forked child, such as a data worker, is not the owner.
        ended.set()
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()
