"""A job's TCP store, which other hosts can reach only with the job's secret.

Torch's store has no authentication. So it always listens on loopback, and other hosts connect to
it through a tunnel. A job on one host has no secret, and no tunnel.
"""

import os
import socket
from dataclasses import dataclass
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

from shoal._utils.polling import wait_for
from shoal.errors import ConfigError
from shoal.job import job
from shoal.system import handshake, tunnel
from shoal.system.interfaces import LOOPBACK, is_listening, is_loopback, listen, listen_everywhere
from shoal.system.membership import Membership, unless_dissolved
from shoal.system.schedulers import is_on_one_host
from shoal.system.secret import Secret, find_secret

_SERVICE = "store"


@dataclass(frozen=True)
class JobStore:
    client: dist.TCPStore  # This host's processes can connect at its address.
    port: int  # On the first host's own address.
    tunnel: tunnel.Tunnel | None


class _OpenStores(dict[tuple[int, str, int], JobStore]):
    """They last as long as the process, so that a process group can be created again."""


def serve(listener: socket.socket, secret: Secret | None, timeout: float) -> JobStore:
    """Takes over `listener`, which must be on loopback if there is no secret."""
    inner = listen(LOOPBACK, 0) if secret else listener
    port, limit = inner.getsockname()[1], timedelta(seconds=timeout)
    client = dist.TCPStore(
        LOOPBACK, port, 1, True, limit, multi_tenant=not secret, master_listen_fd=inner.detach()
    )
    proxy = tunnel.proxy(listener, port, _SERVICE, secret) if secret else None
    return JobStore(client, proxy.port if proxy else port, proxy)


def is_served(host: str, port: int, secret: Secret | None) -> bool:
    """Whether a store answers. Raises if it belongs to another job or program."""
    if not secret:
        return is_listening(host, port)
    try:
        handshake.connect(host, port, _SERVICE, secret).close()
    except OSError:
        return False
    return True


def connect(host: str, port: int, secret: Secret | None, timeout: float) -> JobStore:
    forwarder = tunnel.forwarder(host, port, _SERVICE, secret) if secret else None
    limit = timedelta(seconds=timeout)
    client = dist.TCPStore(LOOPBACK, forwarder.port if forwarder else port, timeout=limit)
    return JobStore(client, port, forwarder)


def rendezvous(
    timeout: float, url: str = "env://", rank: int = -1, size: int = -1
) -> tuple[dist.Store, int, int]:
    """Like torch's, ValueErrors included, but a store that rank 0 starts needs the secret."""
    parts, limit = urlparse(url), timedelta(seconds=timeout)
    has_launcher = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if has_launcher or parts.scheme not in ("env", "tcp"):
        store, rank, size = next(dist.rendezvous(url, rank, size, timeout=limit))
        return store, rank, size
    query = dict(parse_qsl(parts.query))
    rank = rank if rank >= 0 else int(query.get("rank") or _variable("RANK"))
    size = size if size >= 0 else int(query.get("world_size") or _variable("WORLD_SIZE"))
    if parts.scheme == "tcp":
        host, port = parts.hostname or "", parts.port or 0
    else:
        host, port = _variable("MASTER_ADDR"), int(_variable("MASTER_PORT"))
    if size == 1:
        return dist.HashStore(), 0, 1
    if not (host and 0 < port < 1 << 16 and 0 <= rank < size):
        raise ValueError(f"there can be no rank {rank} of {size} at {host}:{port}")
    if is_loopback(host) or is_on_one_host(size):
        host = LOOPBACK
    opened = job.state(_OpenStores)
    if (key := (os.getpid(), host, port)) not in opened:
        opened[key] = _open(host, port, rank, timeout)
    opened[key].client.set_timeout(limit)
    return opened[key].client, rank, size


def open_view(own: Membership, timeout: float) -> tuple[dist.Store, int, int]:
    """As `rendezvous`, under --survive. The launcher cuts the connection if the view dissolves."""
    view, port = own.view, own.store_port
    assert view
    client = unless_dissolved(lambda: connect(LOOPBACK, port, None, timeout).client)
    store = dist.PrefixStore(f"{view.run}/{view.number}", client)
    return store, view.members.index(own.name), len(view.members)


def _open(host: str, port: int, rank: int, timeout: float) -> JobStore:
    secret = None if host == LOOPBACK else find_secret()
    if rank == 0:
        try:
            # The others may know this host by an address that it does not have, as behind NAT.
            listener = listen_everywhere(port) if secret else listen(host, port)
        except OSError as error:
            raise ConfigError(
                f"Rank 0 cannot listen at port {port}: {error}. Choose another MASTER_PORT."
            ) from None
        return serve(listener, secret, timeout)
    if not wait_for(lambda: is_served(host, port, secret), timeout):
        raise ConfigError(
            f"Rank 0 has not answered at {host}:{port} within {timeout:g} s. Check that it "
            "runs, that it has the same MASTER_ADDR, and that no firewall blocks the port."
        )
    return connect(host, port, secret, timeout)


def _variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise ValueError(f"{name} is not set")
    return value
