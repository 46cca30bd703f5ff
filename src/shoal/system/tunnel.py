"""An authenticated tunnel to a server that cannot authenticate, such as torch's store.

The server listens on loopback. A *proxy* on its host accepts connections from the network, and
relays those that prove the secret. On another host, a *forwarder* accepts connections on loopback
and proves the secret for them. Neither encrypts.

Each is a process of its own. A thread would stall whenever torch waits for the store with the GIL
held, and its sockets would live on in forked data workers.
"""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import closing, suppress

from shoal._utils.logs import log, log_to_stderr
from shoal.errors import ConfigError
from shoal.system import handshake, platform
from shoal.system.interfaces import LOOPBACK, listen
from shoal.system.secret import Secret

_WATCH_SECONDS = 0.05
_MAX_LOGGED = 20  # Refused addresses, so that strangers cannot fill the log.

Link = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Tunnel:
    """A proxy or forwarder. It runs until it is closed or collected, or this process ends."""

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
            settings = [role, listener.fileno(), *to, service, secret.key.hex()]
        self.close = weakref.finalize(self, _kill, process)
        self.close.atexit = False  # Other exit handlers may still need the store.
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError), process.stdin:
            process.stdin.write(json.dumps(settings).encode())
        with process.stdout:
            if b"ready\n" not in process.stdout:
                raise ConfigError(
                    f"Cannot start the {role} that links this job's hosts. Check that "
                    f"`{sys.executable} -c 'import shoal'` works."
                )


def proxy(listener: socket.socket, port: int, service: str, secret: Secret) -> Tunnel:
    """Takes over `listener`, and relays to the server at `port` on loopback."""
    return Tunnel("proxy", listener, (LOOPBACK, port), service, secret)


def forwarder(host: str, port: int, service: str, secret: Secret) -> Tunnel:
    """Listens on loopback, and relays to the proxy at `host` and `port`."""
    return Tunnel("forwarder", listen(LOOPBACK, 0), (host, port), service, secret)


def _kill(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    process.wait()


async def join(one: Link, other: Link) -> None:
    """Relays between two connections, until both have ended."""
    await asyncio.gather(_copy(one[0], other[1]), _copy(other[0], one[1]))


def log_refusal(writer: asyncio.StreamWriter, logged: set[str]) -> None:
    address = writer.get_extra_info("peername")[0].removeprefix("::ffff:")
    if address not in logged and len(logged) < _MAX_LOGGED:
        logged.add(address)
        log.warning("Refused %s, which lacks this job's secret.", address)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with closing(writer), suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def _serve(
    parent: int, role: str, descriptor: int, host: str, port: int, service: str, key: str
) -> None:
    secret = Secret(bytes.fromhex(key), "use")
    refused: set[str] = set()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # A client whose connection is closed reports that itself.
        with closing(writer), suppress(OSError, EOFError, ConfigError):
            if role == "forwarder":
                peer = await asyncio.to_thread(handshake.connect, host, port, service, secret)
                server = await asyncio.open_connection(sock=peer)
            elif await handshake.accept(reader, writer, service, secret.key):
                server = await asyncio.open_connection(host, port)
            else:
                log_refusal(writer, refused)
                return
            await join((reader, writer), server)

    listener = socket.socket(fileno=descriptor)
    await asyncio.start_server(relay, sock=listener, backlog=socket.SOMAXCONN)
    print("ready", flush=True)
    while os.getppid() == parent:  # PR_SET_PDEATHSIG would follow the thread that started us.
        await asyncio.sleep(_WATCH_SECONDS)
    os._exit(0)


if __name__ == "__main__":
    # A scheduler signals every process of a job, and ranks that then save may need the store.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    platform.raise_open_file_limit()
    log_to_stderr()
    asyncio.run(_serve(int(sys.argv[1]), *json.load(sys.stdin)))
