"""Discovery of which ranks share a host, and the sockets over which they share memory.

Ranks share a *host* if they can reach one another's Unix sockets as the same user. Host names and
variables are never trusted for that. A host's first rank, its *leader*, sends segments only to
ranks that present its token from the store.
"""

import json
import os
import secrets
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import NoReturn, Self

import torch.distributed as dist

from shoal import _native
from shoal._utils.formatting import describe_ranks
from shoal.errors import RankFailure
from shoal.system import local_sockets, platform

_MAX_POLL_SECONDS = 0.05
_FAILED = 1 << 40  # What a failure adds to a counter of ranks.


@dataclass
class Host:
    """This rank's host. Ranks are numbered within their group."""

    rank: int
    hosts: list[list[int]]  # The ranks of every host, ordered by leader.
    global_ranks: list[int]  # Messages use these.
    links: list[socket.socket]  # From the leader to the others, or from another to the leader.

    @property
    def ranks(self) -> list[int]:
        return next(ranks for ranks in self.hosts if self.rank in ranks)

    @property
    def members(self) -> list[int]:
        """The global ranks of this host."""
        return [self.global_ranks[rank] for rank in self.ranks]

    @property
    def local_rank(self) -> int:
        return self.ranks.index(self.rank)

    def new_segment(self, size: int, old: _native.Segment | None = None) -> _native.Segment:
        """`size` bytes of zeros that the host's ranks all map. The leader does not wait."""
        if self.local_rank == 0:
            segment = old or _native.Segment(_native.Segment.create(size))
            for link in self.links:
                with suppress(ConnectionError):  # The next collective reports the dead rank.
                    socket.send_fds(link, [b"."], [segment.fd])
            return segment
        try:
            _, fds, _, _ = socket.recv_fds(self.links[0], 1, 1)
        except (ConnectionError, TimeoutError):
            fds = []
        if not fds:
            leader = self.members[0]
            raise RankFailure(
                f"Rank {leader} sent no shared memory. It has ended or stalled, or this process "
                "has too many open files (see `ulimit -n`).",
                [leader],
            )
        os.set_inheritable(fds[0], False)
        return _native.Segment(fds[0])

    def close(self) -> None:
        for link in self.links:
            link.close()


def find_host(store: dist.Store, rank: int, size: int, timeout: float, call: str) -> Host:
    """All ranks call it. `call` is what the user called, for error messages."""
    token = secrets.token_hex(16)
    global_rank = dist.get_rank() if dist.is_initialized() else rank
    with (
        local_sockets.listen(size) as listener,
        _Discovery(store, rank, size, timeout, call) as discovery,
    ):
        discovery.post_contact(platform.boot_id(), listener.address, token)
        global_ranks = discovery.gather("global rank", global_rank)
        leader = min([rank, *discovery.local_peers])
        if leader != rank:
            with suppress(ConnectionError):  # The next gather reports the cause.
                discovery.local_peers[leader].send(discovery.tokens[leader].encode())
        leaders = discovery.gather("leader", leader)
        links = listener.accept(token) if leader == rank else [discovery.local_peers.pop(leader)]
    for link in links:
        link.settimeout(timeout)
    hosts: dict[int, list[int]] = {first: [] for first in sorted(leaders)}
    for peer, first in enumerate(leaders):
        hosts[first].append(peer)
    return Host(rank, list(hosts.values()), global_ranks, links)


def unique_store(store: dist.Store, purpose: str, rank: int, size: int) -> dist.Store:
    """A prefix that no earlier use had, since a store can outlive process groups and ranks."""
    prefix = f"shoal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{purpose} of {size}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses by {rank}', 1)}", store)


class _Discovery:
    """An all-gather over the store. Ranks append lines to a key, and poll only their count.

    They read the contacts only of ranks that run on the same kernel, as no others can be reached.
    """

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, call: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._call = timeout, call
        self._contacts = ""  # The key of this kernel's.
        self.tokens: dict[int, str] = {}  # Of its ranks.
        self.local_peers: dict[int, socket.socket] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for link in self.local_peers.values():
            link.close()
        if isinstance(error, dist.DistError):
            raise RankFailure(
                f"The job's store went away during {self._call}. Unless a launcher holds it, "
                f"rank 0 does, and has ended. ({str(error).splitlines()[0]})",
                [0],
            ) from None

    def post_contact(self, kernel: str, address: str, token: str) -> None:
        self._contacts = f"contacts on {kernel}"
        self.post(self._contacts, json.dumps([address, token]))

    def post(self, topic: str, value: object) -> None:
        self._store.append(topic, f"{self._rank} {value}\n")  # type: ignore[attr-defined]
        self._store.add(f"count of {topic}", 1)

    def gather(self, topic: str, value: int) -> list[int]:
        """Every rank's value. It connects to a peer as soon as it sees that peer's contact."""
        self.post(topic, value)
        start, pause, seen = time.monotonic(), 0.001, 0
        while True:
            # Checked before the store is read, since a rank that has finished also disconnects.
            dead = local_sockets.disconnected(self.local_peers)
            if (count := self._store.add(f"count of {topic}", 0)) >= _FAILED:
                raise RankFailure(*json.loads(self._store.get("failure")))
            if count > seen:
                self._connect()
            if (seen := count) >= self._size:
                values = self._read(topic)
                return [int(values[peer]) for peer in range(self._size)]
            if dead:
                self._fail(dead, f"died in {self._call}.")
            if time.monotonic() - start > self._timeout and (
                missing := sorted(set(range(self._size)) - self._read(topic).keys())
            ):
                self._fail(missing, f"did not arrive at {self._call} within {self._timeout:g} s.")
            time.sleep(pause)  # The store's own wait ignores Ctrl-C.
            pause = min(pause * 1.5, _MAX_POLL_SECONDS)

    def _read(self, topic: str) -> dict[int, str]:
        lines = (line.partition(" ") for line in self._store.get(topic).decode().splitlines())
        return {int(peer): value for peer, _, value in lines}

    def _connect(self) -> None:
        if self._store.add(f"count of {self._contacts}", 0) == len(self.tokens):
            return
        for peer, contact in self._read(self._contacts).items():
            if peer not in self.tokens:
                address, self.tokens[peer] = json.loads(contact)
                if peer != self._rank and (link := local_sockets.connect(address)):
                    self.local_peers[peer] = link

    def _fail(self, peers: list[int], what: str) -> NoReturn:
        known = self._read("global rank")
        ranks = [int(known.get(peer, peer)) for peer in peers]
        # A rank of a subgroup that never arrived has not told us its global rank.
        is_unknown = any(peer not in known for peer in peers)
        in_subgroup = dist.is_initialized() and self._size != dist.get_world_size()
        who = describe_ranks(ranks).capitalize() + " of the group" * (is_unknown and in_subgroup)
        self._store.set("failure", json.dumps([f"{who} {what}", ranks]))
        for topic in ("global rank", "leader"):
            self._store.add(f"count of {topic}", _FAILED)
        raise RankFailure(f"{who} {what}", ranks)
