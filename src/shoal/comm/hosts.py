"""Discovery of which ranks share a host, and the sockets over which they share memory.

Ranks share a *host* if they can reach one another's Unix sockets as the same user. Host names and
variables are never trusted for that. The sockets are abstract, so nothing is left on disk. A host's
first rank, its *leader*, sends segments only to ranks that present its token from the store.
"""

import json
import os
import secrets
import select
import socket
import struct
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import torch.distributed as dist

from shoal import _native
from shoal._utils.formatting import describe_ranks
from shoal.errors import RankFailure

_MAX_POLL_SECONDS = 0.05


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

    def new_segment(self, size: int) -> _native.Segment:
        """`size` bytes of zeros that the host's ranks all map. The leader does not wait."""
        if self.local_rank == 0:
            segment = _native.Segment(_native.Segment.create(size))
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
    address, token = f"\0shoal-{secrets.token_hex(8)}", secrets.token_hex(16)
    global_rank = dist.get_rank() if dist.is_initialized() else rank
    with _unix_socket() as listener, _Discovery(store, rank, size, timeout, call) as discovery:
        listener.bind(address)
        listener.listen(max(size, socket.SOMAXCONN))
        contacts = discovery.gather("contact", [address, token, global_rank])
        leader = min([rank, *discovery.local_peers])
        if leader != rank:
            with suppress(ConnectionError):  # The next gather reports the cause.
                discovery.local_peers[leader].send(contacts[leader][1].encode())
        leaders = discovery.gather("leader", leader)
        links = _accept(listener, token) if leader == rank else [discovery.local_peers.pop(leader)]
    for link in links:
        link.settimeout(timeout)
    hosts = [[r for r in range(size) if leaders[r] == first] for first in sorted(set(leaders))]
    return Host(rank, hosts, [global_rank for _, _, global_rank in contacts], links)


def unique_store(store: dist.Store, purpose: str, rank: int, size: int) -> dist.Store:
    """A prefix that no earlier use had, since a store can outlive process groups and ranks."""
    prefix = f"shoal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{purpose} of {size}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses by {rank}', 1)}", store)


class _Discovery:
    """An all-gather over the store. Ranks append lines to one key, so a poll is one request."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, call: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._call = timeout, call
        self._global_ranks: dict[int, int] = {}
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

    def gather(self, topic: str, value: object) -> list[Any]:
        """Every rank's value. It connects to a peer as soon as it sees that peer's contact."""
        self._post(topic, value)
        values: dict[int, Any] = {}
        start, pause = time.monotonic(), 0.001
        while True:
            # Checked before the store is read, since a rank that has finished also disconnects.
            dead = self._disconnected()
            for line in self._store.get("rendezvous").splitlines():
                their_topic, peer, theirs = json.loads(line)
                if their_topic == "failure":
                    raise RankFailure(*theirs)
                if their_topic == topic and peer not in values:
                    values[peer] = theirs
                    if topic == "contact":
                        self._connect(peer, theirs)
            missing = [peer for peer in range(self._size) if peer not in values]
            if not missing:
                return [values[peer] for peer in range(self._size)]
            if dead:
                self._fail(dead, f"died in {self._call}.")
            if time.monotonic() - start > self._timeout:
                self._fail(missing, f"did not arrive at {self._call} within {self._timeout:g} s.")
            time.sleep(pause)  # The store's own wait ignores Ctrl-C.
            pause = min(pause * 1.5, _MAX_POLL_SECONDS)

    def _post(self, topic: str, value: object) -> None:
        line = json.dumps([topic, self._rank, value]) + "\n"
        self._store.append("rendezvous", line)  # type: ignore[attr-defined]

    def _connect(self, peer: int, contact: Any) -> None:
        address, _, self._global_ranks[peer] = contact
        if peer != self._rank:
            link = _unix_socket()
            if link.connect_ex(address) == 0 and _is_our_user(link):
                self.local_peers[peer] = link
            else:
                link.close()

    def _disconnected(self) -> list[int]:
        poll = select.poll()
        for link in self.local_peers.values():
            poll.register(link, select.POLLHUP)
        closed = {fd for fd, _ in poll.poll(0)}
        return [peer for peer, link in self.local_peers.items() if link.fileno() in closed]

    def _fail(self, peers: list[int], what: str) -> NoReturn:
        ranks = [self._global_ranks.get(peer, peer) for peer in peers]
        # A rank of a subgroup that never arrived has not told us its global rank.
        is_unknown = any(peer not in self._global_ranks for peer in peers)
        in_subgroup = dist.is_initialized() and self._size != dist.get_world_size()
        who = describe_ranks(ranks).capitalize() + " of the group" * (is_unknown and in_subgroup)
        self._post("failure", [f"{who} {what}", ranks])
        raise RankFailure(f"{who} {what}", ranks)


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _accept(listener: socket.socket, token: str) -> list[socket.socket]:
    """The connections that sent the token. All have sent it by now, so this never waits."""
    links: list[socket.socket] = []
    while True:
        try:
            link, _ = listener.accept()
        except BlockingIOError:
            return links
        presented = b""
        with suppress(OSError):
            presented = link.recv(len(token), socket.MSG_DONTWAIT)
        if _is_our_user(link) and secrets.compare_digest(presented, token.encode()):
            links.append(link)
        else:
            link.close()


def _is_our_user(link: socket.socket) -> bool:
    credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    _, user, _ = struct.unpack("iII", credentials)
    return bool(user == os.geteuid())
