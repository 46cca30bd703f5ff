"""Messages in a group that spans hosts.

A message's envelope goes ahead over Gloo, so that one list can match receives from any source, and
so that a wrong size is an error: Gloo would abort the process. The payload follows once it is asked
for, through shared memory if the two ranks share a host.
"""

import json
import math
import threading
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from shoal import _native
from shoal._native import Buffer, Call, Fault, Kind
from shoal.comm.hosts import Host
from shoal.comm.network import wire
from shoal.comm.network.wire import LinkError, Wire

_ENVELOPE_BYTES = 2048
_PAYLOAD_TAGS = 1 << 29


class Envelope(NamedTuple):
    sender: int
    number: int  # Among the sender's messages to this receiver.
    tag: int
    digest: int
    description: str


class PointToPoint:
    def __init__(
        self,
        native: _native.Communicator,
        host: Host,
        between: Wire,
        carry_out: Callable[[Call, Callable[[], None]], None],
        give_up: Callable[[list[int], str], None],
    ) -> None:
        """`carry_out(call, job)` runs the job on a thread, and then counts the call as finished."""
        self._native, self._host, self._wire = native, host, between
        self._carry_out, self._give_up = carry_out, give_up
        self._lock = threading.Lock()
        self._sent: Counter[int] = Counter()
        self._posted: list[Call] = []
        self._unasked: list[Envelope] = []
        self._gone: dict[int, str] = {}
        self.listeners: dict[int, threading.Thread] = {}

    def sources(self, call: Call) -> list[int]:
        """The ranks that a call waits for."""
        others = [rank for rank in range(len(self._host.names)) if rank != self._host.rank]
        return others if call.root < 0 else [call.root]

    def send(self, call: Call) -> None:
        peer, payload = call.root, call.given_to(call.root)
        with self._lock:
            number = self._sent[peer]
            self._sent[peer] += 1
            envelope = Envelope(
                self._host.rank, number, call.tag, payload.digest(), call.describe()
            )
            announcement = None
            if peer == self._host.rank:
                self._arrive(envelope)
            else:
                encoded = wire.encode(json.dumps(envelope))
                announcement = self._wire.send(encoded, peer, wire.ENVELOPE_TAG)

        def job() -> None:
            self._move(Kind.SEND, payload, peer, number)
            if announcement:
                announcement.wait()

        self._carry_out(call, job)

    def receive(self, call: Call) -> None:
        with self._lock:
            for envelope in self._unasked:
                if _matches(call, envelope):
                    self._unasked.remove(envelope)
                    self._deliver(call, envelope)
                    return
            self._posted.append(call)
            for peer in set(self.sources(call)) - {self._host.rank, *self.listeners}:
                self.listeners[peer] = wire.spawn("listener", lambda p=peer: self._listen(p))  # type: ignore[misc]
            self._look_for_orphans()

    def drop_posted(self) -> None:
        with self._lock:
            self._posted.clear()

    def _listen(self, peer: int) -> None:
        room = wire.empty(_ENVELOPE_BYTES)
        try:
            while True:
                self._wire.receive(room, peer, wire.ENVELOPE_TAG).wait()
                with self._lock:
                    self._arrive(Envelope(*json.loads(wire.decode(room))))
        except LinkError as error:
            with self._lock:
                self._gone[peer] = str(error)
                self._look_for_orphans()

    def _look_for_orphans(self) -> None:
        for sources in map(self.sources, self._posted):
            if self._gone.keys() >= set(sources):
                self._give_up(sources, self._gone[sources[0]])

    def _arrive(self, envelope: Envelope) -> None:
        for call in self._posted:
            if _matches(call, envelope):
                self._posted.remove(call)
                self._deliver(call, envelope)
                return
        self._unasked.append(envelope)

    def _deliver(self, call: Call, envelope: Envelope) -> None:
        def job() -> None:
            room, names = call.taken_from(envelope.sender), self._host.names
            if room.digest() != envelope.digest:
                table = (
                    f"  rank {names[envelope.sender]}: {envelope.description}\n"
                    f"  rank {names[self._host.rank]}: {call.describe()}"
                )
                self._native.abort(table.encode(), Fault.UNMATCHED)
                raise _native.Broken
            self._move(Kind.RECV, room, envelope.sender, envelope.number)
            call.source = envelope.sender

        self._carry_out(call, job)

    def _move(self, kind: Kind, payload: Buffer, peer: int, number: int) -> None:
        tag = wire.FIRST_PAYLOAD_TAG + number % _PAYLOAD_TAGS
        sends, receives = ({peer: payload}, {}) if kind is Kind.SEND else ({}, {peer: payload})
        if peer in self._host.ranks:
            neighbour = self._host.ranks.index(peer)
            phase = self._native.phase(
                kind, [*sends.values()], [*receives.values()], neighbour, tag
            )
            self._native.start(phase)
            self._native.wait(phase, math.inf)
        else:
            self._wire.swap(sends, receives, tag)


def _matches(call: Call, envelope: Envelope) -> bool:
    return call.tag == envelope.tag and call.root in (-1, envelope.sender)
