"""The platform's calls on Linux."""

import os
import secrets
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager


def unix_socket() -> socket.socket:
    """A connection-oriented socket. It may be a stream, so give each message a known size."""
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


@contextmanager
def unix_address() -> Iterator[str]:
    """A new address to bind such a socket to. It is abstract, so nothing is left on disk."""
    yield f"\0shoal-{secrets.token_hex(8)}"


def is_own_user(link: socket.socket) -> bool:
    """Whether the other end of a connection belongs to this process's user."""
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())
