"""The interface on which the first host reaches the others, when its name does not tell.

Ranks use the interface that leads to the first host. But Debian and Ubuntu resolve a host's own
name to 127.0.1.1, where Gloo would then listen in vain. So the other hosts leave an address in the
store, and the first takes the interface that leads there.
"""

import os

import torch.distributed as dist

from shoal._utils.formatting import describe_ranks
from shoal._utils.polling import wait_for
from shoal.errors import RankFailure
from shoal.system.interfaces import address_towards, interface_towards, is_loopback

_VARIABLE = "GLOO_SOCKET_IFNAME"
_ADDRESS, _ARRIVED = "routes/address", "routes/arrived"


def announce(store: dist.Store, first_host: str) -> None:
    if (address := address_towards(first_host)) and not is_loopback(address):
        store.set(_ADDRESS, address)


def follow(store: dist.Store, first_host: str) -> None:
    """Sets Gloo's interface, if this host needs that and another has announced itself."""
    is_known = _lacks_route(first_host) and store.check([_ADDRESS])
    if is_known and (interface := interface_towards(store.get(_ADDRESS).decode())):
        os.environ[_VARIABLE] = interface


def exchange(store: dist.Store, first_host: str, rank: int, size: int, timeout: float) -> None:
    """Both, for ranks that have no launcher to do it. They all call it."""

    def list_missing() -> list[int]:
        return sorted(set(range(size)) - set(map(int, store.get(_ARRIVED).split())))

    if is_loopback(first_host):
        return
    try:
        announce(store, first_host)
        store.append(_ARRIVED, f"{rank} ")  # type: ignore[attr-defined]
        if _lacks_route(first_host):
            wait_for(lambda: store.check([_ADDRESS]) or not list_missing(), timeout)
            if (missing := list_missing()) and not store.check([_ADDRESS]):
                who = describe_ranks(missing).capitalize()
                raise RankFailure(
                    f"{who} did not arrive at Engine() within {timeout:g} s.", missing
                )
            follow(store, first_host)
    except dist.DistError as error:
        reason = str(error).splitlines()[0]
        raise RankFailure(f"The job's store went away during Engine(). ({reason})", [0]) from None


def _lacks_route(first_host: str) -> bool:
    is_open = _VARIABLE not in os.environ and not is_loopback(first_host)
    return is_open and is_loopback(address_towards(first_host) or "")
