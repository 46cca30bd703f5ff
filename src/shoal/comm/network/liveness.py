"""The *liveness check*, by which the hosts of a group agree on the cause of a failure.

Each leader sends every other leader exactly one report of its host's ranks: when the host's group
breaks, or else when it leaves. A report of a failure breaks the group on the receiving host, which
then sends its own. Each leader then publishes a diagnosis for its ranks to raise. The reports have
their own connections and need no store, which may have ended with rank 0.
"""

import dataclasses
import json
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from shoal._native import Fault
from shoal.comm import diagnosis
from shoal.comm.diagnosis import Status
from shoal.comm.network import wire
from shoal.comm.network.wire import LinkError, Transfer, Wire, connect_gloo
from shoal.comm.transport import HostTransport
from shoal.errors import ShoalError, pack_error, unpack_error
from shoal.system.membership import is_dissolved

_ANSWER_SECONDS = 3.0
_REPORT_BYTES_PER_RANK = 32 << 10
_NO_ANSWER = "its host does not answer"


class LivenessCheck:
    def __init__(self, native: HostTransport, store: dist.Store, timeout: float) -> None:
        self._native, self._host = native, native.host
        self._reports: dict[int, list[Status]] = {}
        self._listeners: list[threading.Thread] = []
        self._sends: list[Transfer] | None = None
        self._wire: Wire | None = None
        here, count = self._host.hosts.index(self._host.ranks), len(self._host.hosts)
        self._others = [other for other in range(count) if other != here]
        if self._host.local_rank == 0:
            store = dist.PrefixStore("leaders", store)
            self._wire = Wire(connect_gloo(store, here, count, timeout, is_local=False))
            self._listeners = [self._listen(self._wire, other) for other in self._others]

    def run(self) -> None:
        """On a leader whose group has broken, gathers the reports and publishes the diagnosis."""
        if not self._wire:
            return
        time.sleep(0.05)  # A dying rank drops its connections a moment before it counts as dead.
        ours = self._report()
        wire.join(self._listeners, _ANSWER_SECONDS)
        statuses = dict(zip(self._host.ranks, ours, strict=True))
        for other in self._others:
            ranks = self._host.hosts[other]
            silent = [Status(self._host.global_ranks[r], reason=_NO_ANSWER) for r in ranks]
            statuses |= zip(ranks, self._reports.get(other, silent), strict=True)
        kind, message, ranks, faults = pack_error(_diagnose(statuses))
        # Truncated to fit its slot in the segment.
        self._native.post_diagnosis(json.dumps([kind, message[:4000], ranks[:1000], faults[:32]]))

    def failure(self) -> ShoalError:
        deadline = time.monotonic() + _ANSWER_SECONDS + 2
        while self._native.broken and not self._native.diagnosis() and time.monotonic() < deadline:
            leader = self._native.statuses()[0]
            if leader.left or not leader.alive or is_dissolved():
                break
            time.sleep(0.01)
        if posted := self._native.diagnosis():
            return unpack_error(*json.loads(posted))
        # With no leader to ask the other hosts, use what this host knows.
        statuses = dict(enumerate(map(Status, self._host.global_ranks)))
        statuses |= zip(self._host.ranks, self._native.statuses(), strict=True)
        if time.monotonic() >= deadline:
            statuses[self._host.ranks[0]].reason = "it has stopped"
        return _diagnose(statuses)

    def close(self) -> None:
        if not self._wire:
            return
        self._report()
        for transfer in [] if is_dissolved() else self._sends or []:
            with suppress(LinkError):
                transfer.wait(timedelta(seconds=_ANSWER_SECONDS))
        self._wire.disconnect()
        wire.join(self._listeners)

    def _report(self) -> list[Status]:
        assert self._wire
        ours = self._native.statuses()
        if self._sends is None:
            self._sends = []
            rows = [dataclasses.asdict(status) | {"fault": status.fault.name} for status in ours]
            report = wire.encode(json.dumps(rows))
            for other in self._others:
                with suppress(LinkError):
                    self._sends.append(self._wire.send(report, other, 0))
        return ours

    def _listen(self, link: Wire, other: int) -> threading.Thread:
        ranks = self._host.hosts[other]
        buffer = wire.empty(_REPORT_BYTES_PER_RANK * len(ranks))

        def listen() -> None:
            try:
                link.receive(buffer, other, 0).wait()
                rows = json.loads(wire.decode(buffer))
                report = [Status(**row | {"fault": Fault[row["fault"]]}) for row in rows]
            except LinkError:
                if self._native.left:
                    return  # We have closed the connection ourselves.
                report = [Status(self._host.global_ranks[rank]) for rank in ranks]
                report[0].fault = Fault.DIED
            self._reports[other] = report
            if any(status.fault is not Fault.NONE for status in report):
                self._native.give_up([], "")

        return wire.spawn("liveness", listen)


def _diagnose(statuses: dict[int, Status]) -> ShoalError:
    """Finds the root cause, since a rank that gave up on its peers is not at fault."""
    late, unreachable = _clear_give_ups(statuses)
    silent = {rank: status.reason for rank, status in statuses.items() if status.reason}
    # From the strongest evidence to the weakest.
    candidates: list[tuple[Fault, Iterable[int]]] = [
        (Fault.DIED, [r for r, status in statuses.items() if not (status.alive or status.left)]),
        (Fault.EXITED, [rank for rank in late | unreachable.keys() if statuses[rank].left]),
        (Fault.GAVE_UP, silent),
        (Fault.LATE, late),  # A timeout makes hosts disconnect, the late rank's host too.
        (Fault.GAVE_UP, unreachable),
    ]
    for fault, ranks in candidates:
        if any(status.fault is not Fault.NONE for status in statuses.values()):
            break
        for rank in ranks:
            statuses[rank].fault = fault
            statuses[rank].reason = (unreachable | silent).get(rank, "")
    return diagnosis.explain([statuses[rank] for rank in sorted(statuses)])


def _clear_give_ups(statuses: dict[int, Status]) -> tuple[set[int], dict[int, str]]:
    """Clears the fault of ranks that gave up. Returns their late and their unreachable peers."""
    late: set[int] = set()
    unreachable: dict[int, str] = {}
    for rank, status in statuses.items():
        if status.fault is not Fault.GAVE_UP:
            continue
        peers, cause = status.awaited, status.reason
        status.fault, status.reason = Fault.NONE, ""
        if peers is None:
            started = {r: s.collectives for r, s in statuses.items() if s.collectives is not None}
            peers = [peer for peer, count in started.items() if count < started[rank]]
            if not peers:
                peers = [peer for peer in statuses if peer != rank]
                cause = "it is in the collective, but that has not finished within the timeout"
        if cause:
            unreachable |= dict.fromkeys(peers, cause)
        else:
            late.update(peers)
    return late, unreachable
