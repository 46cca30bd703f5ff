"""The rendezvous handler, which tells torchrun's agents which hosts take part in each attempt.

An *attempt* is one start of the job's ranks. Attempt 0 needs all hosts. After a failure, the first
host closes the next attempt when all hosts have joined it, or at the last call if `min_hosts` have.
A host that is late, or one too many, waits as a *spare* for the attempt after that.
"""

import json
import math
import time
from collections.abc import Callable
from contextlib import suppress

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from shoal._utils.logs import log
from shoal._utils.polling import wait_for
from shoal.comm import routes
from shoal.errors import ConfigError
from shoal.launch.rendezvous import JOIN_TIMEOUT, Rendezvous

LAST_CALL_SECONDS = 15.0  # A live host takes up to 7 to detect a failure and stop its ranks.
_CLOSED = 1 << 30  # Added to an attempt's count of hosts, so that a later host sees it is late.
_CHECK_SECONDS = 1.0
_INTERRUPTED = "shoal/interrupted"


class RestartHandler(StaticTCPRendezvous):
    def __init__(self, rendezvous: Rendezvous) -> None:
        self._job = rendezvous
        self._job_store = self._attempt_store = rendezvous.connect()  # They own the tunnels.
        self._client = self._job_store.client
        run = self._client.get("shoal/run").decode()
        super().__init__(rendezvous.host, rendezvous.port, 0, rendezvous.hosts, run, JOIN_TIMEOUT)
        self.attempt = -1
        self._last_check = 0.0

    def next_rendezvous(self) -> RendezvousInfo:
        job = self._job
        if self.attempt >= 0:
            if not job.is_listening():
                raise ConfigError(
                    f"The first host, at {job.address}, has gone, and the job cannot restart "
                    "without it. Start it again with another --rendezvous."
                )
            self._client.set(self._key("ended"), "")
        index = self._join()
        if job.is_first:
            self._close()
            routes.follow(self._client, job.host)  # The ranks inherit its variable.
        self._wait_for_hosts(lambda: self._client.check([self._key("plan")]))
        size, port = json.loads(self._client.get(self._key("plan")))
        if size < job.hosts:
            log.warning(f"Continuing with {size} of the {job.hosts} hosts.")
        if self.attempt and not job.is_first:
            self._attempt_store = job.open_store(port)
        client = self._attempt_store.client
        store = dist.PrefixStore(self.run_id, client)
        return RendezvousInfo(store, index, size, RendezvousStoreInfo(client.host, client.port))

    def confirm(self, index: int, size: int) -> None:
        """Records that this host has read its ranks from the store.

        The first host waits for all of them, or a short job could end and take the store away.
        """
        self._client.set(self._key(f"ranked {index}"), "")  # Unlike `add`, it needs no reply.
        if self._job.is_first:
            keys = [self._key(f"ranked {other}") for other in range(size)]
            wait_for(lambda: self._client.check(keys), LAST_CALL_SECONDS)

    def has_ended_elsewhere(self) -> bool:
        """Whether another host has ended this attempt."""
        if time.monotonic() - self._last_check < _CHECK_SECONDS:
            return False
        has_ended = self._is_set(self._key("ended"))
        self._last_check = time.monotonic()
        return has_ended

    def interrupt(self) -> None:
        """Tells the other hosts that the user has stopped the job, so that they do not restart."""
        with suppress(dist.DistError):
            if self._job.hosts > 1 and self._job.is_listening():
                self._client.set(_INTERRUPTED, "")
                # `set` returns before the store has the key. If our ranks stopped now, another
                # host could see them fail, find no key and restart. So wait for a reply.
                if self.attempt < self._job.restarts:
                    self._client.check([_INTERRUPTED])

    def is_interrupted(self) -> bool:
        return self._is_set(_INTERRUPTED)

    def _is_set(self, key: str) -> bool:
        try:
            return self._job.hosts > 1 and self._job.is_listening() and self._client.check([key])
        except dist.DistError:  # The first host may have finished and exited.
            return False

    def _join(self) -> int:
        """Joins the next attempt that is still open, and returns this host's index in it."""
        job = self._job

        def has_ended() -> bool:
            if not job.is_listening():
                raise ConfigError(f"The job at {job.address} has ended without this host.")
            return self._client.check([self._key("ended")])

        while True:
            self.attempt += 1
            index = 0 if job.is_first else self._client.add(self._key("joined"), 1)
            if index < job.hosts:
                return index
            if self.attempt == job.restarts:
                raise ConfigError(
                    f"The job at {job.address} is for {job.hosts} hosts, and has begun without "
                    "this one. Check --hosts, or give this job another port."
                )
            message = f"The job at {job.address} has begun. This host waits for its next restart."
            wait_for(has_ended, math.inf, message)

    def _close(self) -> None:
        """On the first host: waits for the others, and publishes their number and the store."""
        job, last_call = self._job, time.monotonic() + LAST_CALL_SECONDS

        def has_enough() -> bool:
            is_late = self.attempt > 0 and time.monotonic() > last_call
            return self._count_hosts() >= (job.min_hosts if is_late else job.hosts)

        self._wait_for_hosts(has_enough)
        size = min(self._client.add(self._key("joined"), _CLOSED) - _CLOSED + 1, job.hosts)
        if self.attempt:  # In the old store, ranks would find the keys of the previous attempt.
            self._attempt_store = job.serve_store()
        self._client.set(self._key("plan"), json.dumps([size, self._attempt_store.port]))

    def _wait_for_hosts(self, condition: Callable[[], bool]) -> None:
        job = self._job
        if not wait_for(condition, JOIN_TIMEOUT, f"Waiting for more hosts at {job.address}."):
            advice = "Lower --min-hosts" if self.attempt else "Start the same command on each"
            raise ConfigError(
                f"{job.hosts - self._count_hosts()} of the {job.hosts} hosts did not join "
                f"{job.address} within {JOIN_TIMEOUT} s. {advice}."
            )

    def _count_hosts(self) -> int:
        return 1 + self._client.add(self._key("joined"), 0)

    def _key(self, name: str) -> str:
        return f"shoal/attempt {self.attempt}/{name}"
