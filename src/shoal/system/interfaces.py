"""This host's network interfaces."""

import fcntl
import ipaddress
import os
import socket
from contextlib import suppress

from shoal.errors import ConfigError

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915


def is_loopback(host: str) -> bool:
    """Whether it is so by name. A host's own name may resolve to loopback on that host alone."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def listen(host: str, port: int) -> socket.socket:
    """On the address of `host` alone, and not on every interface."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot find the host {host!r}: {error}") from None
    if is_loopback(str(address[0])) and not is_loopback(host):
        address = ("", port)  # The others know this host by another address.
    return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)


def listen_everywhere(port: int) -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def is_listening(host: str, port: int) -> bool:
    """Asked before torch's store is, whose attempts are deaf to Ctrl-C and log every failure."""
    try:
        socket.create_connection((host, port), timeout=5).close()
    except OSError:
        return False
    return True


def keep_to_loopback() -> dict[str, str]:
    """The variables that make Gloo and NCCL listen there alone, unless the user has chosen."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return {name: os.environ.get(name, "lo") for name in names}


def interface_towards(host: str) -> str | None:
    """The interface over which others can reach us as we reach `host`, if IPv4 tells."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe, suppress(OSError):
        probe.connect((host, 9))  # It only chooses a route, and sends nothing.
        ours = probe.getsockname()[0]
        if is_loopback(ours):
            return "lo" if is_loopback(host) else None
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(reply[20:24]) == ours:
                    return name
    return None
