"""The links between the launchers of a job, each of which proves the job's secret.

All listen at the job's port and keep calling every address that they know of, so any of them can be
lost, and any can let a new host in. A link carries statuses, or else a rank's calls to a store.

Statuses go one way on each link. A launcher never closes one that it writes to, and its kernel ends
that cleanly, as nothing is left unread. So a clean end proves that the launcher has ended, which a
reset or a refusal would not: a firewall sends those too.
"""

import asyncio
import errno
import json
import socket
import time
from collections.abc import Callable, Coroutine
from contextlib import closing, suppress
from dataclasses import asdict
from typing import Any

from shoal._utils.logs import log
from shoal.comm import stores
from shoal.errors import ConfigError
from shoal.launch.rendezvous import JOIN_TIMEOUT, Rendezvous
from shoal.launch.survival.views import HostStatus
from shoal.system import handshake, interfaces, tunnel
from shoal.system.interfaces import LOOPBACK

SILENCE_SECONDS = 2.0  # After which a host counts as out of reach.
_CALL_SECONDS = 1.0
_SERVICE = "survival"
_TO_READ, _TO_WRITE, _STORE = b"R", b"W", b"S"  # What the caller wants a link for.
_LINE_BYTES = 1 << 26

Address = tuple[str, int]


class Peers:
    def __init__(self, rendezvous: Rendezvous, own: HostStatus, wake: Callable[[], None]) -> None:
        self._job, self._own, self._wake = rendezvous, own, wake
        self.statuses: dict[str, HostStatus] = {}
        self.error: ConfigError | None = None  # Of the latest call to the job's address.
        self.address = LOOPBACK  # This host's, as the others know it.
        self._heard_at: dict[str, float] = {}
        self._writers: set[asyncio.StreamWriter] = set()
        self._called: dict[Address, str | None] = {}  # Who has answered, or None while it rings.
        self._called_at = 0.0
        self._sent = b""
        self._strangers: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._store = stores.serve(interfaces.listen(LOOPBACK, 0), None, JOIN_TIMEOUT)
        self._forwarder: asyncio.Server | None = None
        self._relays: set[asyncio.StreamWriter] = set()

    async def start(self) -> None:
        if self._job.hosts > 1:
            listener = self._listen()
            self._port = listener.getsockname()[1]
            self._server = await asyncio.start_server(
                lambda *link: self._spawn(self._answer(*link)), sock=listener, limit=_LINE_BYTES
            )

    def refresh(self) -> None:
        """Notes who is in reach, and calls who is not."""
        own, now = self._own, time.monotonic()
        own.sees = sorted(n for n, at in self._heard_at.items() if now - at < SILENCE_SECONDS)
        if self._job.hosts == 1 or now - self._called_at < _CALL_SECONDS / 2:
            return
        self._called_at = now
        linked = {tuple(own.contacts[n]) for n in (own.id, *own.sees) if n in own.contacts}
        known = {(host, port) for host, port in own.contacts.values()}
        known |= set() if self._is_first else {(self._job.host, self._job.port)}
        for address in known - linked:
            if self._called.get(address, "") not in (None, *own.sees):
                self._called[address] = None
                self._spawn(self._call(address))

    def publish(self) -> None:
        """Sends this host's status if that has changed, and else a heartbeat."""
        line = b"\n"
        if self._job.hosts > 1 and self._encode() != self._sent:
            self._own.serial += 1
            line = self._sent = self._encode()
        for writer in self._writers if line != b"\n" or self._is_beat_due() else ():
            writer.write(line)

    async def forward_store(self, host: str) -> int:
        """Returns a port on loopback that leads to that host's store, until `drop_store`."""
        self.drop_store()
        self._forwarder = await asyncio.start_server(
            lambda *link: self._spawn(self._forward(host, *link)), LOOPBACK, 0
        )
        return int(self._forwarder.sockets[0].getsockname()[1])

    def drop_store(self) -> None:
        """Ends the waits of ranks that are forming a group which will never be complete."""
        if self._forwarder:
            self._forwarder.close()
        for writer in self._relays:
            writer.transport.abort()
        self._forwarder, self._relays = None, set()

    async def close(self) -> None:
        self.publish()
        self.drop_store()
        if self._job.hosts > 1:
            self._server.close()
            with suppress(OSError, TimeoutError):
                for writer in list(self._writers):
                    writer.close()
                    await asyncio.wait_for(writer.wait_closed(), _CALL_SECONDS)

    def _listen(self) -> socket.socket:
        job = self._job
        own = interfaces.address_towards(job.host) or job.host
        for address in [(job.host, job.port), (own, job.port), (own, 0)]:
            try:
                listener = interfaces.listen(*address)
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EADDRINUSE) or not address[1]:
                    raise ConfigError(f"Cannot listen at {job.address}: {error}") from None
            else:
                break
        self._is_first = address == (job.host, job.port)
        self._own.seniority = [not self._is_first, time.time()]
        self._beat_at = 0.0
        return listener

    def _is_beat_due(self) -> bool:
        if self._writers and (now := time.monotonic()) - self._beat_at > SILENCE_SECONDS / 10:
            self._beat_at = now
            return True
        return False

    def _encode(self) -> bytes:
        return f"{json.dumps(asdict(self._own))}\n".encode()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _connect(
        self, address: Address, purpose: bytes
    ) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        assert self._job.secret
        arguments = *address, _SERVICE, self._job.secret, SILENCE_SECONDS
        link = await asyncio.to_thread(handshake.connect, *arguments)
        reader, writer = await asyncio.open_connection(sock=link, limit=_LINE_BYTES)
        writer.write(purpose)
        return reader, writer

    async def _call(self, address: Address) -> None:
        try:
            incoming = await self._connect(address, _TO_READ)
            with closing(incoming[1]):
                self._spawn(self._write_statuses(*await self._connect(address, _TO_WRITE)))
                await self._read_statuses(incoming[0], address)
        except ConfigError as error:
            self.error = error if address == (self._job.host, self._job.port) else self.error
        except OSError:
            pass
        finally:
            if self._called[address] is None:
                self._called[address] = ""

    async def _answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        assert self._job.secret
        with closing(writer), suppress(OSError, EOFError):
            if not await handshake.accept(reader, writer, _SERVICE, self._job.secret.key):
                tunnel.log_refusal(writer, self._strangers)
            elif (purpose := await reader.readexactly(1)) == _TO_READ:
                await self._write_statuses(reader, writer)
            elif purpose == _TO_WRITE:
                await self._read_statuses(reader, None)
            else:
                store = await asyncio.open_connection(LOOPBACK, self._store.port)
                await tunnel.join((reader, writer), store)

    async def _write_statuses(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.address = writer.get_extra_info("sockname")[0]
        self._own.contacts[self._own.id] = [self.address, self._port]
        self.publish()
        writer.write(self._sent)
        self._writers.add(writer)
        with suppress(OSError):
            await reader.read()  # Until the other side has gone.
        self._writers.remove(writer)
        writer.transport.abort()

    async def _read_statuses(self, reader: asyncio.StreamReader, called: Address | None) -> None:
        own, name = self._own, None
        while (line := await reader.readline()).endswith(b"\n"):
            if line != b"\n":
                name = self._note(HostStatus.from_json(json.loads(line)))
            if called:
                self._called[called], called = name, None
            if name and name not in own.ended:
                self._heard_at[name] = time.monotonic()
        if name:
            own.ended.append(name)
            self._heard_at.pop(name, None)
            self._wake()

    def _note(self, status: HostStatus) -> str:
        known = self.statuses.setdefault(status.id, status)
        self.statuses[status.id] = max(known, status, key=lambda each: each.serial)
        if status.id not in self._heard_at and self._own.installed and not status.installed:
            log.warning(f"{status.name} has come, and is starting its ranks.")
        self._own.contacts = status.contacts | self._own.contacts
        self._wake()
        return status.id

    async def _forward(
        self, host: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._relays.add(writer)
        with closing(writer), suppress(OSError, ConfigError):
            if host == self._own.id:
                store = await asyncio.open_connection(LOOPBACK, self._store.port)
            else:
                address, port = self._own.contacts[host]
                store = await self._connect((address, port), _STORE)
            await tunnel.join((reader, writer), store)
