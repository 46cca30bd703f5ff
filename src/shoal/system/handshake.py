"""Mutual challenge and response: both ends of a connection prove that they have the same key.

    server: the service's greeting, and a nonce
    client: a nonce, and HMAC(key, "client" + greeting + both nonces)
    server: HMAC(key, "server" + greeting + both nonces), or zeros if the client's was wrong

The nonces prevent replay on another connection, and the roles prevent reflection. The greeting
depends on the service and its port, so a proof cannot be relayed to another job of the same user.
The client proves first, so a stranger who only connects gets no proof.
"""

import asyncio
import hashlib
import hmac
import secrets
import socket

from shoal.errors import ConfigError
from shoal.system.secret import VARIABLE, Secret

_TIMEOUT = 30.0
_SIZE = 32  # Of a greeting, a nonce and a proof.


class OtherService(ConfigError):
    """Another program or job listens at the port."""


class WrongSecret(ConfigError):
    """The server has a different secret."""


def connect(
    host: str, port: int, service: str, secret: Secret, timeout: float = _TIMEOUT
) -> socket.socket:
    """Connects to a server and authenticates it. An OSError means that no server answers."""
    peer = socket.create_connection((host, port), timeout)
    try:
        if (greeting := _receive(peer)) != _greeting(service, port):
            raise OtherService(
                f"Another program listens at {host}:{port}. Give this job another port."
            )
        theirs, ours = _receive(peer), secrets.token_bytes(_SIZE)
        challenge = greeting + theirs + ours
        peer.sendall(ours + _prove(secret.key, b"client", challenge))
        if not hmac.compare_digest(_receive(peer), _prove(secret.key, b"server", challenge)):
            raise WrongSecret(
                f"The job at {host}:{port} does not have the secret that this host has in "
                f"{secret.source}. Copy ~/.shoal/secret from that host to this one, or give "
                f"{VARIABLE} one value on every host. If the job is not yours, use another port."
            )
    except BaseException:
        peer.close()
        raise
    return peer


async def accept(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, service: str, key: bytes
) -> bool:
    """The server's side. Returns whether the client has proved the key."""
    greeting = _greeting(service, writer.get_extra_info("sockname")[1])
    writer.write(challenge := greeting + secrets.token_bytes(_SIZE))
    reply = await asyncio.wait_for(reader.readexactly(2 * _SIZE), _TIMEOUT)
    challenge += reply[:_SIZE]
    is_proved = hmac.compare_digest(reply[_SIZE:], _prove(key, b"client", challenge))
    writer.write(_prove(key, b"server", challenge) if is_proved else bytes(_SIZE))
    return is_proved


def _greeting(service: str, port: int) -> bytes:
    return hashlib.sha256(f"shoal {service} at {port}".encode()).digest()


def _prove(key: bytes, role: bytes, challenge: bytes) -> bytes:
    return hmac.digest(key, role + challenge, "sha256")


def _receive(peer: socket.socket) -> bytes:
    data = b""
    while len(data) < _SIZE:
        if not (more := peer.recv(_SIZE - len(data))):
            raise ConnectionError("The server closed the connection.")
        data += more
    return data
