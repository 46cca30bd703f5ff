"""Carries connections to a server that cannot authenticate, such as torch's store, between hosts.

The server listens on loopback. A *proxy* on its host takes connections from the network, and
passes on those that prove the secret. On another host, a *forwarder* takes connections on loopback
and proves the secret for them. Neither encrypts.

Each is a process of its own. A thread would stall whenever torch waits for the store with the GIL
held, and its sockets would live on in forked data workers.
"""

import asyncio
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import weakref
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import Any

from shoal._utils.logs import log
from shoal.errors import ConfigError
from shoal.system import handshake
from shoal.system.interfaces import LOOPBACK, listen
from shoal.system.secret import Secret

_WATCH_SECONDS = 0.05
_MOST_NOTES = 20  # Of refused addresses, so that strangers cannot fill the log.

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Tunnel:
    """One end. It lasts until it is closed or dropped, or until this process ends."""

    def __init__(
        self, role: str, listener: socket.socket, to: tuple[str, int], service: str, secret: Secret
    ) -> None:
        self.port: int = listener.getsockname()[1]
        with listener:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
            orders = [role, listener.fileno(), *to, service, secret.key.hex()]
        self.close = weakref.finalize(self, _end, process)
        self.close.atexit = False  # Other exit handlers may still need the store.
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(orders).encode())
        with process.stdout:
            if b"ready\n" not in process.stdout:
                raise ConfigError(
                    f"Cannot start the {role} that links this job's hosts. Check that "
                    f"`{sys.executable} -c 'import shoal'` works."
                )


def proxy(listener: socket.socket, port: int, service: str, secret: Secret) -> Tunnel:
    """Takes over `listener`, for the server at that port of loopback."""
    return Tunnel("proxy", listener, (LOOPBACK, port), service, secret)


def forwarder(host: str, port: int, service: str, secret: Secret) -> Tunnel:
    """Its own port, on loopback, leads to the proxy at that address."""
    return Tunnel("forwarder", listen(LOOPBACK, 0), (host, port), service, secret)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


class _Relay:
    def __init__(self, host: str, port: int, service: str, key: str) -> None:
        self._to, self._service = (host, port), service
        self._secret = Secret(bytes.fromhex(key), "use")
        self._refused: set[str] = set()

    async def admit(self, client: _Streams) -> _Streams | None:
        if await handshake.accept(*client, self._service, self._secret.key):
            return await asyncio.open_connection(*self._to)
        address = client[1].get_extra_info("peername")[0].removeprefix("::ffff:")
        if address not in self._refused and len(self._refused) < _MOST_NOTES:
            self._refused.add(address)
            log.warning("Refused %s, which lacks this job's secret.", address)
        return None

    async def dial(self, _: _Streams) -> _Streams:
        peer = await asyncio.to_thread(handshake.connect, *self._to, self._service, self._secret)
        return await asyncio.open_connection(sock=peer)


async def _carry(
    link: Callable[[_Streams], Awaitable[_Streams | None]],
    reader: asyncio.StreamReader,
    writer: asyncio.StreamWriter,
) -> None:
    # A client that is hung up on reports that itself.
    with closing(writer), suppress(OSError, EOFError, ConfigError):
        if server := await link((reader, writer)):
            await asyncio.gather(_copy(reader, server[1]), _copy(server[0], writer))


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _serve(parent: int, role: str, descriptor: int, *orders: Any) -> None:
    relay = _Relay(*orders)
    carry = partial(_carry, relay.admit if role == "proxy" else relay.dial)
    listener = socket.socket(fileno=descriptor)
    await asyncio.start_server(carry, sock=listener, backlog=socket.SOMAXCONN)
    print("ready", flush=True)
    while os.getppid() == parent:  # PR_SET_PDEATHSIG would follow the thread that started us.
        await asyncio.sleep(_WATCH_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and ranks that then save may need the store.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _, _most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (_most_files, _most_files))
    asyncio.run(_serve(int(sys.argv[1]), *json.load(sys.stdin)))
