"""This host's ranks under `--survive`. Each has a *slot*, in which it is started again if lost."""

import asyncio
import itertools
import json
import signal
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from subprocess import Popen
from typing import Any

from shoal.launch.rank_main import ErrorReport
from shoal.launch.survival.views import RankStatus, State
from shoal.system import platform
from shoal.system.membership import Wait, take_place

STOPPED_SECONDS = 2.0  # A rank that has been suspended for so long counts as hung.
_LINE_BYTES = 1 << 26


@dataclass
class Rank:
    name: str
    slot: int
    process: Popen[Any]
    status: RankStatus = field(default_factory=RankStatus)
    link: asyncio.StreamWriter | None = None
    started_at: float = field(default_factory=time.monotonic)
    stopped_at: float | None = None
    exited_at: float | None = None
    why_killed: str | None = None  # If the launcher has. It is empty if that was not its fault.
    said: dict[str, Any] = field(default_factory=dict)  # The latest message of each kind.
    told: dict[str, Any] = field(default_factory=dict)

    def send(self, **message: Any) -> None:
        if self.link and not self.link.is_closing():
            self.link.write(f"{json.dumps(message)}\n".encode())

    def tell(self, kind: str, value: Any) -> None:
        """Unless it knows already."""
        if self.link and self.told.get(kind) != value:
            self.told[kind] = value
            self.send(**{kind: value})

    def kill(self, why: str) -> None:
        self.why_killed = why if self.why_killed is None else self.why_killed
        platform.signal_group(self.process.pid, signal.SIGKILL)


@dataclass(frozen=True)
class Exit:
    rank: Rank
    code: int
    report: ErrorReport | None
    was_in_call: bool
    place: str


class Ranks:
    def __init__(
        self,
        host: str,
        folder: Path,
        processes: dict[int, Popen[Any]],
        restart: Callable[[int], Popen[Any]],
        wake: Callable[[], None],
    ) -> None:
        self._folder, self._restart, self._wake = folder, restart, wake
        self._names = (f"{host}.{serial}" for serial in itertools.count())
        self.live = {slot: Rank(next(self._names), slot, each) for slot, each in processes.items()}

    def start(self, slot: int) -> None:
        (self._folder / f"{slot}.report").unlink(missing_ok=True)
        self.live[slot] = Rank(next(self._names), slot, self._restart(slot))

    def reap(self) -> list[Exit]:
        """A rank counts as lost only once it has ended, as until then it may write to memory."""
        exits, now = [], time.monotonic()
        for slot, rank in list(self.live.items()):
            code, report = platform.exit_code(rank.process), ErrorReport.read(self._folder, slot)
            if code is None:
                is_stopped = platform.is_stopped(rank.process)
                rank.stopped_at = (rank.stopped_at or now) if is_stopped or report else None
                if rank.stopped_at and now - rank.stopped_at > STOPPED_SECONDS:
                    rank.kill(f"was suspended for {STOPPED_SECONDS:g} s.")
                continue
            platform.signal_group(rank.process.pid, signal.SIGKILL)  # Its data workers.
            rank.exited_at = rank.exited_at or now
            if rank.link and now - rank.exited_at < STOPPED_SECONDS:
                continue  # Its last words are on their way.
            rank.process.wait()
            exits.append(Exit(self.live.pop(slot), code, report, *take_place(self._folder, slot)))
        return exits

    async def serve(self, listener: Any) -> asyncio.Server:
        return await asyncio.start_unix_server(self._listen, sock=listener, limit=_LINE_BYTES)

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        rank = None
        with closing(writer), suppress(OSError, ValueError, asyncio.CancelledError):
            pid = json.loads(await reader.readline())["pid"]
            rank = next((each for each in self.live.values() if each.process.pid == pid), None)
            rank = rank if platform.is_own_user(writer.get_extra_info("socket")) else None
            if rank:
                rank.link = writer
                rank.send(name=rank.name)
                self._wake()
                async for line in reader:
                    _note(rank, json.loads(line))
                    self._wake()
        if rank:
            rank.link = None
            self._wake()


def _note(rank: Rank, message: dict[str, Any]) -> None:
    rank.said |= message
    if "wait" in message:
        rank.status.state, rank.status.wait = State.WAITING, Wait(**message["wait"])
    elif "request" in message:
        rank.status.request = message["request"]
    elif "calls" in message:
        rank.status.wait = Wait(message["calls"])
