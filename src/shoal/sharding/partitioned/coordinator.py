"""Makes ranks that run different code issue the same collectives. All engines share a coordinator.

Note [Negotiation rounds]
-------------------------
In a *negotiation round*, every rank posts a *request* in a small all-gather on the host. It names
the units whose weights the rank wants, and one *ready bucket* of gradients to reduce, or several
small ones. Then all ranks *serve* the union of the requests: they start its collectives, in one
order. A request is posted one block early and collected later, so ranks that run the same code
never wait for it.

A *pass* is one forward or backward call. A rank with nothing to request keeps serving the others:

- At the end of a pass, while other ranks are in a pass of that kind. Ranks that run equally many
  passes thus leave them in the same round, and the user's own collectives may follow.
- In an engine call that all ranks make, until all have arrived.
- When its process or process group ends, if other ranks may still need its shards.

No background thread serves requests, because its NCCL calls could interleave with the user's.
"""

import atexit
import itertools
import os
import threading
import time
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from shoal._utils.formatting import describe_ranks
from shoal._utils.phases import phase
from shoal._utils.torch_internals import in_backward, outside_modes
from shoal.comm import exit_hooks
from shoal.comm.control.channel import Channel
from shoal.comm.control.exchange import AllGather
from shoal.comm.control.group import ControlGroup
from shoal.comm.flat_collectives import FlatCollectives
from shoal.comm.network.wire import spawn
from shoal.errors import Cause, RankFailure, ShoalError
from shoal.job import job
from shoal.sharding.partitioned.requests import (
    AFTER,
    RankState,
    ReadyBucket,
    Request,
    batch,
    request_bytes,
)

WARN_AFTER = 60.0  # Seconds of waiting in a pass.

_ADVICE = (
    "A rank joins the engine's collectives only inside the model's passes and the engine's calls. "
    "If ranks have done different work, call engine.barrier() before a collective of your own."
)


@dataclass
class PendingWork:
    """Collectives in flight, and a callback to run once they have finished."""

    works: Sequence[Any]
    callback: Callable[[], None] | None = None

    def wait(self) -> None:
        works, callback, self.works, self.callback = self.works, self.callback, (), None
        for work in works:
            work.wait()
        if callback:
            callback()


class WeightServer(Protocol):
    def start_all_gather(self, unit: int, wanted: bool) -> PendingWork: ...
    def clear(self) -> None: ...


class GradientServer(ABC):
    micro_step: int  # That of the next gradients on this rank.

    @abstractmethod
    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        """Starts to reduce one bucket, which the ranks in `ready` send. All ranks call it."""

    def should_wait(self, ready: ReadyBucket) -> bool:
        """Whether to hold the bucket back until earlier micro-steps have been reduced."""
        return False

    def set_watermarks(self, watermarks: list[int]) -> PendingWork | None:
        """Takes the lowest micro-step that each rank may still send."""
        return None


class Coordinator:
    def __init__(self, channel: Channel) -> None:
        self._control, self._timeout = channel.control, channel.timeout
        self._request_group = self._control.new_group(channel.timeout)
        self.collectives = FlatCollectives(channel)
        self._request_bytes = 192
        self._in_lockstep = False  # If so, rounds must not depend on sizes. See `schedule.py`.
        self._engine_ids = itertools.count()  # The keys of the next three.
        self.weight_servers: dict[int, WeightServer] = {}
        self.reducers: dict[int, GradientServer] = {}
        self.retired: set[int] = set()
        self.ready_buckets: deque[tuple[ReadyBucket, Tensor]] = deque()  # With their send buffers.
        self._posted: tuple[AllGather, dict[int, GradientServer]] | None = None
        self._pending: deque[PendingWork] = deque()
        self._passes: list[RankState] = []  # Those under way, outermost first.
        self._pass_sends = False  # Whether the outermost pass takes part in rounds.
        self._has_unposted_bucket = False  # Whether one has become ready since the last request.
        self.is_requesting_units = False  # Whether the posted request has any.
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._has_left, self._is_idle = threading.Event(), False
        self._waiting_since: float | None = None  # In a round of a pass.
        spawn("rounds", self._warn_if_slow)
        for group in self._control.process_groups:
            group.before_shutdown = self.leave
        self._control.on_collective = self.drain
        atexit.register(self.leave)  # It runs before the process groups are destroyed.
        exit_hooks.watch(self)

    def add_engine(self, units: int, max_slots: int, in_lockstep: bool) -> int:
        """Returns its id. A request that outgrew its width would take a second, blocking gather."""
        self._request_bytes += request_bytes(units, max_slots)
        self._in_lockstep |= in_lockstep
        return next(self._engine_ids)

    @property
    def in_pass(self) -> bool:
        return bool(self._passes)

    @contextmanager
    def guard(self, activity: str, timeout: float) -> Iterator[None]:
        """Wraps all communication. An error in it aborts the group, as ranks no longer match."""
        self._control.check()
        if timeout != self._timeout:
            self._timeout = timeout
            for group in self._control.process_groups:
                group.endpoint.builder.timeout = timeout
        try:
            with outside_modes(), phase("communication"):
                yield
        except RankFailure as failure:
            self._control.adopt_failure(failure)
            if not self._is_idle and any(each.cause is Cause.LATE for each in failure.faults):
                activity = f"{activity}. {_ADVICE[:-1]}"
            raise self._control.failure(activity) from None
        except BaseException as error:
            self._control.abort(error)
            raise

    def begin_pass(self, kind: RankState, sends: bool = True) -> None:
        if not self.in_pass:
            self._thread = threading.get_ident()
        elif self._thread != threading.get_ident() and not in_backward():
            error = ShoalError("Two threads are running partitioned models. Call them from one.")
            self._control.abort(error)
            raise error
        self._pass_sends = sends or (self.in_pass and self._pass_sends)
        self._passes.append(kind)

    def end_pass(self, timeout: float, completed: bool) -> None:
        if not self._passes:
            return
        kind = self._passes[0]
        try:
            if completed and self._pass_sends and len(self._passes) == 1:
                with self.guard(f"the end of a {kind.name.lower()} pass", timeout):
                    self._serve_until(AFTER[kind], lambda states: kind not in states)
        finally:
            self._passes.pop()

    @contextmanager
    def run_pass(self, kind: RankState, timeout: float, sends: bool = True) -> Iterator[None]:
        self.begin_pass(kind, sends)
        completed = False
        try:
            yield
            completed = True
        finally:
            self.end_pass(timeout, completed)

    def request_units(self, engine_id: int, units: Sequence[int]) -> None:
        """Posts a request for weights. The next `collect` starts their all-gathers."""
        self.collect()
        self._post([(engine_id, unit) for unit in units])

    def send_ready_buckets(self) -> None:
        """Runs rounds for the ready buckets, unless requests for weights are carrying them."""
        batches, has_room = batch(self.ready_buckets, self._in_lockstep)
        if has_room and len(batches) <= 2:  # The first may have been posted already.
            return
        if self._has_unposted_bucket or len(batches) > 2 or len(batches[-1]) > 1:
            self.collect()
            while len(batch(self.ready_buckets, self._in_lockstep)[0]) > 1:
                self._post([])
                self.collect()
            if self.ready_buckets:
                self._post([])
        else:
            self._has_unposted_bucket = True

    def collect(self) -> list[int]:
        """Waits for the posted round, if there is one, and serves it. Returns the ranks' states."""
        if not self._posted:
            return []
        (gather, reducers), self._posted = self._posted, None
        self.is_requesting_units = False
        with phase("waiting"):
            self._waiting_since = None if self._is_idle else time.monotonic()
            try:
                # This limits the buffers in flight to those of one round. It comes first, since
                # a rank that has yet to post its request may be waiting for these collectives.
                with phase("communication"):
                    self._finish_pending()
                requests = [Request.decode(*each) for each in gather.wait()]
            finally:
                self._waiting_since = None
        self._start_all_gathers(requests)
        self._start_reductions(requests, reducers)
        for engine_id in set.intersection(*(set(request.retired) for request in requests)):
            self.weight_servers.pop(engine_id)
            self.retired.remove(engine_id)
        return [request.state for request in requests]

    def drain(self, call: str, timeout: float) -> None:
        """Serves the other ranks until all have arrived and every ready bucket is reduced."""
        state = RankState.IN_COLLECTIVE
        with self.guard(call, timeout):
            self._serve_until(state, lambda states: set(states) == {state})
            self._finish_pending()
            self._passes.clear()  # Ctrl-C ends a forward pass without running its hooks.
            for server in self.weight_servers.values():
                server.clear()  # Ranks with different cached units would need different rounds.

    def abort(self, error: BaseException) -> None:
        self._control.abort(error)

    def leave(self) -> None:
        """Serves the other ranks one last time, before the process or its process group ends."""
        atexit.unregister(self.leave)
        exit_hooks.forget(self)
        job.state(_Coordinators).pop(self._control, None)
        has_left = self._has_left.is_set()
        self._has_left.set()
        is_needed = self.weight_servers and self._control.size > 1
        if is_needed and not has_left and os.getpid() == self._pid:
            exit_hooks.leave_all_but(
                [self._control, *(group.endpoint for group in self._control.process_groups)]
            )
            with suppress(ShoalError):
                self.drain("its exit", self._timeout)

    def _serve_until(self, state: RankState, done: Callable[[list[int]], bool]) -> None:
        self.collect()
        while True:
            self._post([], None if self.ready_buckets else state)
            busy = bool(self.ready_buckets)
            if done(self.collect()) and not busy:
                return

    def _post(self, wanted: list[tuple[int, int]], state: RankState | None = None) -> None:
        reducers = dict(self.reducers)  # The garbage collector may close an engine at any time.
        queue = self.ready_buckets = deque(
            e for e in self.ready_buckets if e[0].engine_id in reducers
        )
        watermarks = {engine_id: reducer.micro_step for engine_id, reducer in reducers.items()}
        for ready, _ in queue:
            watermarks[ready.engine_id] = min(ready.micro_step, watermarks[ready.engine_id])
        state = state or (self._passes[0] if self._passes else RankState.OTHER)
        first = batch(queue, self._in_lockstep)[0][0] if queue else []
        request = Request(state, wanted, first, watermarks, sorted(self.retired)).encode()
        launch, width = self._request_group.allgather, self._request_bytes
        gather = AllGather(launch, self._control.size, request, width)
        self._posted, self.is_requesting_units = (gather, reducers), bool(wanted)
        self._pass_sends, self._has_unposted_bucket = True, False
        self._is_idle = state is RankState.IN_COLLECTIVE

    def _warn_if_slow(self) -> None:
        """It has a thread, since a wait with a time limit would cost each round two wake-ups."""
        warned_of = None
        while not self._has_left.wait(WARN_AFTER / 8):
            since = self._waiting_since
            if since and since != warned_of and time.monotonic() - since > WARN_AFTER:
                warned_of = since
                warnings.warn(
                    f"Rank {self._control.rank} has waited {WARN_AFTER:g} s for the other ranks. "
                    + _ADVICE,
                    stacklevel=1,
                )

    def _start_all_gathers(self, requests: list[Request]) -> None:
        for engine_id, unit in dict.fromkeys(
            pair for request in requests for pair in request.wanted
        ):
            wanted = (engine_id, unit) in requests[self._control.rank].wanted
            self._track(self.weight_servers[engine_id].start_all_gather(unit, wanted), wanted)

    def _start_reductions(
        self, requests: list[Request], reducers: dict[int, GradientServer]
    ) -> None:
        by_rank = {rank: request.ready[0] for rank, request in enumerate(requests) if request.ready}
        for engine_id in {ready.engine_id for ready in by_rank.values()}:
            if gone := [r for r, each in enumerate(requests) if engine_id not in each.watermarks]:
                raise RankFailure(
                    f"{describe_ranks(gone).capitalize()} closed an engine, or exited while others "
                    "waited in it. Every rank must make the same calls.",
                    gone,
                )
        for engine_id, reducer in reducers.items():
            if all(engine_id in request.watermarks for request in requests):
                self._track(
                    reducer.set_watermarks([each.watermarks[engine_id] for each in requests])
                )
        held = {r for r, ready in by_rank.items() if reducers[ready.engine_id].should_wait(ready)}
        states = [request.state for request in requests]
        blocked = {RankState.IN_COLLECTIVE, *(AFTER[kind] for kind in AFTER if kind in states)}
        if all(rank in held or state in blocked for rank, state in enumerate(states)):
            held.clear()  # No rank could send the earlier micro-steps, so waiting would deadlock.
        # By the place in the request, which keeps each rank's order, and the bucket.
        by_bucket: dict[tuple[int, int, int, bool], dict[int, ReadyBucket]] = defaultdict(dict)
        for rank in sorted(by_rank.keys() - held):
            for place, ready in enumerate(requests[rank].ready):
                by_bucket[place, *ready[:3]][rank] = ready
        for (_, engine_id, _, _), senders in sorted(by_bucket.items()):
            ours = self.ready_buckets.popleft()[1] if self._control.rank in senders else None
            self._track(reducers[engine_id].start_reduction(senders, ours), ours is not None)

    def _track(self, work: PendingWork | None, is_ours: bool = True) -> None:
        if work:
            self._pending.append(work)
        if not is_ours:  # Every rank may request a different unit, and they would not all fit.
            self._finish_pending()

    def _finish_pending(self) -> None:
        while self._pending:
            self._pending.popleft().wait()


class _Coordinators(dict[ControlGroup, Coordinator]):
    """One for each shard group. Under tensor or expert parallelism, that is not the whole job."""


def find_coordinator(channel: Channel) -> Coordinator:
    """All ranks call it."""
    coordinators = job.state(_Coordinators)
    if channel.control not in coordinators:
        coordinators[channel.control] = Coordinator(channel)
    return coordinators[channel.control]
