"""Keeps a second job out of the folder that a job saves in.

A *claim* is an empty file in that folder. Its name says which process made it, and a thread of that
process keeps its time fresh. On the same host, the kernel says at once whether the process lives.
From another, the claim is watched until it is refreshed, or its lease runs out.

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

BEAT_SECONDS = 3.0
LEASE_SECONDS = 75.0  # Mounts may show a file's old time for a minute.
_LEAST_BEATS = 3  # To watch for, however old a claim looks: the hosts' clocks may differ.
_POLL_SECONDS = 0.1
_NAME = re.compile(r"\.claim-(\w+)-(\d+)-(\d+)-(\w+)-(.*)-\w+")


class _Owner(NamedTuple):
    machine: str  # The same for processes that see one another in /proc.
    pid: str
    started: str  # Pids are used again.
    folder: str  # A claim that was copied along with its folder holds nothing.
    host: str


class Taken(Exception):
    """Another job has the folder. The text names its process."""


class Claim:
    """It lasts until it is released or collected, or the process ends."""

    def __init__(self, root: Path, made: Sequence[Path]) -> None:
        """`made` are folders to remove with it, if they have stayed empty."""
        self._root, self._owner = root, _this_process(root)
        self._path = root / f".claim-{'-'.join(self._owner)}-{secrets.token_hex(4)}"
        self._ended = threading.Event()
        self.release = weakref.finalize(self, _release, self._path, made, self._ended, os.getpid())

    def is_held(self) -> bool:
        """Not if the folder was removed, or another job has taken this one for dead."""
        with suppress(FileNotFoundError):
            return self._path.name in os.listdir(self._root)
        return False

    def acquire(self) -> Iterator[None]:
        """Raises `Taken`, or ends with the claim held. It yields whenever it has had to wait."""
        dead: set[str] = set()
        while True:
            for name, owner in self._list_rivals(dead).items():
                if (yield from self._is_alive(self._root / name, owner)):
                    raise Taken(f"process {owner.pid} on {owner.host}")
                dead.add(name)
                with suppress(OSError):
                    (self._root / name).unlink()
            self._path.touch()
            if not self._list_rivals(dead):
                break
            self._path.unlink(missing_ok=True)  # Two came at once. Chance picks one.
            time.sleep(_POLL_SECONDS * secrets.randbelow(100) / 20)
            yield
        beat = (self._path, self._ended)
        threading.Thread(target=_refresh, args=beat, name="shoal-claim", daemon=True).start()

    def _list_rivals(self, dead: set[str]) -> dict[str, _Owner]:
        matches = filter(None, map(_NAME.fullmatch, set(os.listdir(self._root)) - dead))
        owners = {match[0]: _Owner(*match.groups()) for match in matches}
        return {name: owner for name, owner in owners.items() if owner[:3] != self._owner[:3]}

    def _is_alive(self, path: Path, owner: _Owner) -> Generator[None, None, bool]:
        if owner.machine == self._owner.machine:
            if _start_of(owner.pid) != owner.started:
                return False
            if owner.folder == self._owner.folder:
                return True
        with suppress(FileNotFoundError):
            first = _time_of(path)
            left = min(first + LEASE_SECONDS - time.time(), LEASE_SECONDS)
            patience = max(left, _LEAST_BEATS * BEAT_SECONDS)
            log.warning(
                f"Process {owner.pid} on {owner.host} has claimed {self._root}. Waiting up "
                f"to {patience:.0f} s to see whether it still runs."
            )
            deadline = time.monotonic() + patience
            while time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                yield
                if _time_of(path) != first:
                    return True
        return False


def remove_all(root: Path) -> None:
    for name in filter(_NAME.fullmatch, os.listdir(root)):
        (root / name).unlink(missing_ok=True)


def _this_process(root: Path) -> _Owner:
    host, pid = re.sub(r"[^\w.-]", "_", socket.gethostname()), os.readlink("/proc/self")
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    machine = f"{host} {boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}"
    return _Owner(_digest(machine), pid, str(_start_of(pid)), _digest(str(root)), host)


def _digest(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(os.fsencode(text))


def _start_of(pid: str) -> str | None:
    """In ticks since the boot. None if the process has ended."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()


def _time_of(path: Path) -> float:
    with open(path, "rb") as file:  # Unlike a bare stat, opening makes NFS ask the server.
        return os.fstat(file.fileno()).st_mtime


def _refresh(path: Path, ended: threading.Event) -> None:
    while not ended.wait(BEAT_SECONDS):
        with suppress(OSError):  # The next save finds out whether the claim is lost.
            os.utime(path)


def _release(path: Path, made: Sequence[Path], ended: threading.Event, pid: int) -> None:
    if os.getpid() == pid:  # A forked child, such as a data worker, is not the owner.
        ended.set()
        with suppress(OSError):
            path.unlink(missing_ok=True)
            for folder in made:
                folder.rmdir()
