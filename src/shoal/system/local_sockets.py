"""Unix sockets between the processes of one user on one host."""

import secrets
import select
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from shoal.system import platform

K = TypeVar("K")


@dataclass(frozen=True)
class Listener:
    address: str
    _socket: socket.socket

    def accept(self, token: str) -> list[socket.socket]:
        """The pending connections that have sent the token. It never waits."""
        links: list[socket.socket] = []
        while True:
            try:
                link, _ = self._socket.accept()
            except BlockingIOError:
                return links
            except ConnectionAbortedError:  # The BSDs report a peer that has already left.
                continue
            presented = b""
            with suppress(OSError):
                presented = link.recv(len(token), socket.MSG_DONTWAIT)
            if secrets.compare_digest(presented, token.encode()) and platform.is_own_user(link):
                links.append(link)
            else:
                link.close()


@contextmanager
def listen(backlog: int) -> Iterator[Listener]:
    """Listens on a new address. Connections that it has accepted outlive it."""
    with platform.unix_address() as address, platform.unix_socket() as listener:
        listener.setblocking(False)
        listener.bind(address)
        listener.listen(max(backlog, socket.SOMAXCONN))
        yield Listener(address, listener)


def connect(address: str) -> socket.socket | None:
    """A non-blocking connection, or None if the listener is on another host or another user's."""
    link = platform.unix_socket()
    link.setblocking(False)
    if link.connect_ex(address) == 0 and platform.is_own_user(link):
        return link
    link.close()
    return None


def disconnected(links: Mapping[K, socket.socket]) -> list[K]:
    """The keys of the links whose other end has closed."""
    poll = select.poll()
    for link in links.values():
        poll.register(link, select.POLLHUP)
    closed = {fd for fd, _ in poll.poll(0)}
    return [key for key, link in links.items() if link.fileno() in closed]
