"""This host's network interfaces, and listening sockets on them."""

import ipaddress
import os
import socket
from contextlib import suppress

from shoal.errors import ConfigError
from shoal.system import platform

LOOPBACK = "127.0.0.1"


def is_loopback(host: str) -> bool:
    """Does not resolve names, as a host's own name may resolve to loopback only on that host."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """Listens only on the address of `host`, and not on every interface."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot find the host {host!r}: {error}") from None
    if is_loopback(str(address[0])) and not is_loopback(host):
        address = ("", port)  # The others know this host by another address.
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def listen_everywhere(port: int) -> socket.socket:
    dualstack = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dualstack else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dualstack
    )


def is_listening(host: str, port: int) -> bool:
    """Call it before using torch's store, whose retries ignore Ctrl-C and log every failure."""
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def loopback_variables() -> dict[str, str]:
    """The variables that restrict Gloo and NCCL to loopback, unless the user has set them."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return {name: os.environ.get(name, platform.LOOPBACK_INTERFACE) for name in names}


def address_towards(host: str) -> str | None:
    """This host's own address on the IPv4 route to `host`."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))  # It only chooses a route, and sends nothing.
        return str(probe.getsockname()[0])
    return None


def interface_towards(host: str) -> str | None:
    """The interface on the IPv4 route to `host`, on which other hosts can reach this one."""
    if not (own_address := address_towards(host)):
        return None
    if is_loopback(own_address):
        return platform.LOOPBACK_INTERFACE if is_loopback(host) else None
    return platform.interface_with(own_address)
