"""Sends and receives in a group that spans hosts.

A message's envelope is sent first, over Gloo. So one list can match receives from any source, and a
wrong size raises an error where Gloo would abort the process. The payload follows once a receive
has matched, through shared memory if the two ranks share a host.
"""

import json
import math
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shoal import _native
from shoal._native import Buffer, Call, Fault, Kind
from shoal.comm.network import wire
from shoal.comm.network.wire import LinkError, Wire
from shoal.comm.transport import HostTransport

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
        native: HostTransport,
        link: Wire,
        run_async: Callable[[Call, Callable[[], None]], None],
    ) -> None:
        """`run_async(call, task)` runs the task on a thread, and then marks the call finished."""
        self._native, self._host, self._wire = native, native.host, link
        self._run_async = run_async
        self._lock = threading.Lock()
        self._sent: Counter[int] = Counter()
        self._posted: list[Call] = []  # Receives that no envelope has matched yet.
        self._unexpected: list[Envelope] = []  # Envelopes that no receive has matched yet.
        self._disconnected: dict[int, str] = {}
        self.listeners: dict[int, threading.Thread] = {}

    def sources(self, call: Call) -> list[int]:
        """The ranks that a call waits for."""
        others = [rank for rank in range(len(self._host.global_ranks)) if rank != self._host.rank]
        return others if call.root < 0 else [call.root]

    def send(self, call: Call) -> None:
        rank, peer, payload = self._host.rank, call.root, call.send_buffer(call.root)
        with self._lock:
            number = self._sent[peer]
            self._sent[peer] += 1
            envelope = Envelope(rank, number, call.tag, payload.digest(), call.describe())
            envelope_send = None
            if peer == rank:
                self._on_envelope(envelope)
            else:
                encoded = wire.encode(json.dumps(envelope))
                envelope_send = self._wire.send(encoded, peer, wire.ENVELOPE_TAG)

        def task() -> None:
            self._transfer(Kind.SEND, payload, peer, number)
            if envelope_send:
                envelope_send.wait()

        self._run_async(call, task)

    def receive(self, call: Call) -> None:
        with self._lock:
            for envelope in self._unexpected:
                if _matches(call, envelope):
                    self._unexpected.remove(envelope)
                    self._deliver(call, envelope)
                    return
            self._posted.append(call)
            for peer in set(self.sources(call)) - {self._host.rank, *self.listeners}:
                self.listeners[peer] = wire.spawn("listener", partial(self._listen, peer))
            self._fail_unreachable()

    def drop_posted(self) -> None:
        with self._lock:
            self._posted.clear()

    def _listen(self, peer: int) -> None:
        buffer = wire.empty(_ENVELOPE_BYTES)
        try:
            while True:
                self._wire.receive(buffer, peer, wire.ENVELOPE_TAG).wait()
                with self._lock:
                    self._on_envelope(Envelope(*json.loads(wire.decode(buffer))))
        except LinkError as error:
            with self._lock:
                self._disconnected[peer] = str(error)
                self._fail_unreachable()

    def _fail_unreachable(self) -> None:
        for sources in map(self.sources, self._posted):
            if self._disconnected.keys() >= set(sources):
                self._native.give_up_on(sources, self._disconnected[sources[0]])

    def _on_envelope(self, envelope: Envelope) -> None:
        for call in self._posted:
            if _matches(call, envelope):
                self._posted.remove(call)
                self._deliver(call, envelope)
                return
        self._unexpected.append(envelope)

    def _deliver(self, call: Call, envelope: Envelope) -> None:
        def task() -> None:
            buffer, ranks = call.recv_buffer(envelope.sender), self._host.global_ranks
            if buffer.digest() != envelope.digest:
                table = (
                    f"  rank {ranks[envelope.sender]}: {envelope.description}\n"
                    f"  rank {ranks[self._host.rank]}: {call.describe()}"
                )
                self._native.abort(table.encode(), Fault.UNMATCHED)
                raise _native.Broken
            self._transfer(Kind.RECV, buffer, envelope.sender, envelope.number)
            call.source = envelope.sender

        self._run_async(call, task)

    def _transfer(self, kind: Kind, payload: Buffer, peer: int, number: int) -> None:
        tag = wire.FIRST_PAYLOAD_TAG + number % _PAYLOAD_TAGS
        sends, receives = ({peer: payload}, {}) if kind is Kind.SEND else ({}, {peer: payload})
        if peer in self._host.ranks:
            local = self._host.ranks.index(peer)
            phase = self._native.phase(kind, [*sends.values()], [*receives.values()], local, tag)
            self._native.start(phase)
            self._native.wait(phase, math.inf)
        else:
            self._wire.exchange(sends, receives, tag)


def _matches(call: Call, envelope: Envelope) -> bool:
    return call.tag == envelope.tag and call.root in (-1, envelope.sender)
