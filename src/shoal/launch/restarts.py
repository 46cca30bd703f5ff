"""Tells torchrun's agents which hosts take part in each *round*: one start of the job's ranks.

Round 0 needs all hosts. After a failure, the first host calls the next round, and closes it when
all are back, or when enough are and the rest have had their time. A host that comes too late, or
is one too many, waits as a spare for the round after.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shoal.errors import ConfigError
from shoal.launch.rendezvous import PATIENCE, Rendezvous, wait_for

LAST_CALL_SECONDS = 15.0  # A host that lives takes up to 7 to hear of a failure and end its ranks.
_CLOSED = 1 << 30  # Added to the count of a round's hosts, so that any later one sees it is late.
_LOOK_SECONDS = 1.0
_INTERRUPTED = "shoal/interrupted"


class Rounds(StaticTCPRendezvous):
    def __init__(self, rendezvous: Rendezvous, say: Callable[[str], None]) -> None:
        self._job, self._say = rendezvous, say
        self._first_store = self._round_store = rendezvous.connect(say)
        self._board = self._first_store.client
        run = self._board.get("shoal/run").decode()
        super().__init__(rendezvous.host, rendezvous.port, 0, rendezvous.hosts, run, PATIENCE)
        self.number = -1
        self._last_look = 0.0

    def next_rendezvous(self) -> RendezvousInfo:
        job = self._job
        if self.number >= 0:
            if not job.is_listening():
                raise ConfigError(
                    f"The first host, at {job.address}, has gone, and the job cannot restart "
                    "without it. Start it again with another --rendezvous."
                )
            self._board.set(self._key("ended"), "")
        place = self._join()
        size, port = self._close() if job.is_first else self._await_closing()
        if size < job.hosts:
            self._say(f"Going on with {size} of the {job.hosts} hosts.")
        if self.number and not job.is_first:
            self._round_store = job.open_store(port)
        client = self._round_store.client
        store = dist.PrefixStore(self.run_id, client)
        return RendezvousInfo(store, place, size, RendezvousStoreInfo(client.host, client.port))

    def confirm(self, place: int, size: int) -> None:
        """This host has its ranks. The first waits for all, or a short job could end before."""
        self._board.set(self._key(f"ranked {place}"), "")  # Unlike `add`, it needs no answer.
        if self._job.is_first:
            keys = [self._key(f"ranked {other}") for other in range(size)]
            wait_for(lambda: self._board.check(keys), "", self._say, LAST_CALL_SECONDS)

    def has_ended_elsewhere(self) -> bool:
        """Whether another host has called for the next round."""
        if self._job.hosts == 1 or time.monotonic() - self._last_look < _LOOK_SECONDS:
            return False
        has_ended = self._is_posted(self._key("ended"))
        self._last_look = time.monotonic()
        return has_ended

    def interrupt(self) -> None:
        """Tells the other hosts that the user has stopped the job, so no round is to follow."""
        with suppress(dist.DistError):
            if self._job.hosts > 1 and self._job.is_listening():
                self._board.set(_INTERRUPTED, "")

    def is_interrupted(self) -> bool:
        return self._job.hosts > 1 and self._is_posted(_INTERRUPTED)

    def _is_posted(self, key: str) -> bool:
        try:
            return self._job.is_listening() and self._board.check([key])
        except dist.DistError:  # The first host may have finished its part.
            return False

    def _join(self) -> int:
        """Returns this host's place in the round."""
        job = self._job
        while True:
            self.number += 1
            place = 0 if job.is_first else self._board.add(self._key("joined"), 1)
            if place < job.hosts:
                return place
            if self.number == job.restarts:
                raise ConfigError(
                    f"The job at {job.address} is for {job.hosts} hosts, and has begun without "
                    "this one. Check --hosts, or give this job another port."
                )
            news = f"The job at {job.address} has begun. This host waits for its next restart."
            wait_for(self._has_ended, news, self._say, math.inf)

    def _has_ended(self) -> bool:
        if not self._job.is_listening():
            raise ConfigError(f"The job at {self._job.address} has ended without this host.")
        return self._board.check([self._key("ended")])

    def _close(self) -> tuple[int, int]:
        job, last_call = self._job, time.monotonic() + LAST_CALL_SECONDS

        def has_enough() -> bool:
            is_late = self.number > 0 and time.monotonic() > last_call
            return self._count() >= (job.min_hosts if is_late else job.hosts)

        self._await_hosts(has_enough)
        size = min(self._board.add(self._key("joined"), _CLOSED) - _CLOSED + 1, job.hosts)
        # Ranks would find their predecessors' keys in a store that had served a round.
        if self.number:
            self._round_store = job.serve_store()
        self._board.set(self._key("plan"), json.dumps([size, self._round_store.port]))
        return size, self._round_store.port

    def _await_closing(self) -> tuple[int, int]:
        self._await_hosts(lambda: self._board.check([self._key("plan")]))
        size, port = json.loads(self._board.get(self._key("plan")))
        return size, port

    def _await_hosts(self, condition: Callable[[], bool]) -> None:
        job = self._job
        if not wait_for(condition, f"Waiting for more hosts at {job.address}.", self._say):
            advice = "Lower --min-hosts" if self.number else "Start the same command on each"
            raise ConfigError(
                f"{job.hosts - self._count()} of the {job.hosts} hosts did not come to "
                f"{job.address} within {PATIENCE} s. {advice}."
            )

    def _count(self) -> int:
        return 1 + self._board.add(self._key("joined"), 0)

    def _key(self, name: str) -> str:
        return f"shoal/round {self.number}/{name}"
