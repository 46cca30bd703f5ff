"""Finds out which ranks share a host, and links them so that they can share memory.

Ranks share a host if they can reach one another's Unix sockets as one user. Names and environment
variables are never trusted for that. The sockets are abstract, so nothing is left on disk. A host's
first rank, its *leader*, hands out segments, and only to ranks that show its token from the store.
"""

import json
import os
import secrets
import select
import socket
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from shoal import _native
from shoal._utils.formatting import describe_ranks
from shoal.errors import RankFailure

_LONGEST_POLL = 0.05


@dataclass
class Host:
    """This rank's host. Ranks are numbered within their group."""

    rank: int
    hosts: list[list[int]]  # The ranks of every host, by leader.
    names: list[int]  # Each rank's number in the whole job, which is what messages use.
    links: list[socket.socket]  # From the leader to the others, or from another to the leader.

    @property
    def ranks(self) -> list[int]:
        return next(ranks for ranks in self.hosts if self.rank in ranks)

    @property
    def local_rank(self) -> int:
        return self.ranks.index(self.rank)

    def new_segment(self, size: int) -> _native.Segment:
        """`size` bytes of zeros that the host's ranks all map. The leader does not wait."""
        if self.local_rank == 0:
            segment = _native.Segment(_native.Segment.create(size))
            for link in self.links:
                with suppress(ConnectionError):  # The next call names a dead rank better than this.
                    socket.send_fds(link, [b"."], [segment.fd])
            return segment
        try:
            _, fds, _, _ = socket.recv_fds(self.links[0], 1, 1)
        except (ConnectionError, TimeoutError):
            fds = []
        if not fds:
            leader = self.names[self.ranks[0]]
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
    name = dist.get_rank() if dist.is_initialized() else rank
    with _unix_socket() as listener, _rendezvous(store, rank, size, timeout, call) as rendezvous:
        listener.bind(address)
        listener.listen(max(size, socket.SOMAXCONN))
        invitations = rendezvous.invite(address, token, name)
        leader = min([rank, *rendezvous.neighbours])
        if leader != rank:
            with suppress(ConnectionError):  # The wait that follows finds out why.
                rendezvous.neighbours[leader].send(invitations[leader][1].encode())
        leaders = rendezvous.gather("leader", leader)
        links = _accept(listener, token) if leader == rank else [rendezvous.neighbours.pop(leader)]
    for link in links:
        link.settimeout(timeout)
    hosts = [[r for r in range(size) if leaders[r] == first] for first in sorted(set(leaders))]
    return Host(rank, hosts, [name for _, _, name in invitations], links)


def fresh_keys(store: dist.Store, purpose: str, rank: int, size: int) -> dist.Store:
    """A store can outlive a process group, and even the ranks, so each use has its own keys."""
    prefix = f"shoal/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}/{purpose} of {size}"
    return dist.PrefixStore(f"{prefix}/{store.add(f'{prefix}/uses by {rank}', 1)}", store)


class _Rendezvous:
    """Ranks append lines to one key, so that a look at the store costs one request."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float, call: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._timeout, self._call = timeout, call
        self._names: dict[int, int] = {}
        self.neighbours: dict[int, socket.socket] = {}

    def invite(self, address: str, token: str, name: int) -> list[Any]:
        """Every rank's invitation. Connects to each that can be reached, as soon as it is seen."""
        return self.gather("invitation", [address, token, name], self._connect)

    def gather(
        self, topic: str, value: object, on_news: Callable[[int, Any], None] | None = None
    ) -> list[Any]:
        self._post(topic, value)
        values: dict[int, Any] = {}
        start, pause = time.monotonic(), 0.001
        while True:
            # Looked at first: a rank that has all it needs hangs up too.
            dead = self._hung_up()
            for line in self._store.get("rendezvous").splitlines():
                their_topic, peer, theirs = json.loads(line)
                if their_topic == "failure":
                    raise RankFailure(*theirs)
                if their_topic == topic and peer not in values:
                    values[peer] = theirs
                    if on_news:
                        on_news(peer, theirs)
            missing = [peer for peer in range(self._size) if peer not in values]
            if not missing:
                return [values[peer] for peer in range(self._size)]
            if dead:
                self._fail(dead, f"died in {self._call}.")
            if time.monotonic() - start > self._timeout:
                self._fail(missing, f"did not arrive at {self._call} within {self._timeout:g} s.")
            time.sleep(pause)  # The store's own wait is deaf to Ctrl-C.
            pause = min(pause * 1.5, _LONGEST_POLL)

    def _post(self, topic: str, value: object) -> None:
        line = json.dumps([topic, self._rank, value]) + "\n"
        self._store.append("rendezvous", line)  # type: ignore[attr-defined]

    def _connect(self, peer: int, invitation: Any) -> None:
        address, _, self._names[peer] = invitation
        if peer != self._rank:
            link = _unix_socket()
            if link.connect_ex(address) == 0 and _is_our_user(link):
                self.neighbours[peer] = link
            else:
                link.close()

    def _hung_up(self) -> list[int]:
        poll = select.poll()
        for link in self.neighbours.values():
            poll.register(link, select.POLLHUP)
        closed = {fd for fd, _ in poll.poll(0)}
        return [peer for peer, link in self.neighbours.items() if link.fileno() in closed]

    def _fail(self, peers: list[int], what: str) -> NoReturn:
        names = [self._names.get(peer, peer) for peer in peers]
        # A rank of a subgroup that never came has not told us its number in the job.
        unnamed = any(peer not in self._names for peer in peers)
        in_subgroup = dist.is_initialized() and self._size != dist.get_world_size()
        who = describe_ranks(names).capitalize() + (" of the group" * (unnamed and in_subgroup))
        self._post("failure", [f"{who} {what}", names])
        raise RankFailure(f"{who} {what}", names)


@contextmanager
def _rendezvous(
    store: dist.Store, rank: int, size: int, timeout: float, call: str
) -> Iterator[_Rendezvous]:
    rendezvous = _Rendezvous(store, rank, size, timeout, call)
    try:
        yield rendezvous
    except dist.DistError as error:
        raise RankFailure(
            f"The job's store went away during {call}. Unless a launcher holds it, rank 0 does, "
            f"and has ended. ({str(error).splitlines()[0]})",
            [0],
        ) from None
    finally:
        for link in rendezvous.neighbours.values():
            link.close()


def _unix_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _accept(listener: socket.socket, token: str) -> list[socket.socket]:
    """The callers that showed the token. All have done so by now, so this never waits."""
    links: list[socket.socket] = []
    while True:
        try:
            link, _ = listener.accept()
        except BlockingIOError:
            return links
        shown = b""
        with suppress(OSError):
            shown = link.recv(len(token), socket.MSG_DONTWAIT)
        if _is_our_user(link) and secrets.compare_digest(shown, token.encode()):
            links.append(link)
        else:
            link.close()


def _is_our_user(link: socket.socket) -> bool:
    credentials = struct.Struct("iII")
    _, user, _ = credentials.unpack(
        link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
    )
    return bool(user == os.geteuid())
