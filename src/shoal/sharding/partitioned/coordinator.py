"""Makes ranks that run different code issue the same collectives. All engines share a coordinator.

Note [Negotiation rounds]
-------------------------
In a *negotiation round*, every rank posts a *request*. It names the units whose weights the rank
wants, and one *ready bucket* of gradients to reduce, or several small ones. The ranks exchange them
on the host (`negotiation.py`), and then *serve* their union: they start its collectives, in one
order (`dispatcher.py`). A request is posted one block early and collected later, so ranks that run
the same code never wait for it. Once steps repeat, most rounds need no exchange (`replay.py`).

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
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._utils.patching import patched
from shoal._utils.phases import phase
from shoal._utils.torch_internals import in_backward, outside_modes
from shoal.comm import exit_hooks
from shoal.comm.control.channel import Channel
from shoal.comm.control.group import ControlGroup
from shoal.comm.flat_collectives import find_collectives
from shoal.comm.watch import collective_watch
from shoal.errors import Cause, RankFailure, ShoalError
from shoal.job import job
from shoal.sharding.partitioned.dispatcher import Dispatcher
from shoal.sharding.partitioned.negotiation import Negotiation, Round
from shoal.sharding.partitioned.replay import Replay
from shoal.sharding.partitioned.requests import (
    AFTER,
    Progress,
    RankState,
    ReadyBucket,
    Request,
    batch,
)
from shoal.sharding.partitioned.servers import GradientServer, PendingWork
from shoal.sharding.partitioned.watchdog import ADVICE, Watchdog

_ANSWER_SECONDS = 20.0  # The ranks' watchdogs may notice a stall this far apart.


class _Posted(NamedTuple):
    request: Request
    idle_state: RankState | None
    is_replayed: bool


class Coordinator:
    def __init__(self, channel: Channel) -> None:
        self._control, self._timeout = channel.control, channel.timeout
        self._negotiation = Negotiation(
            find_collectives(channel, self._control.host.global_ranks).group
        )
        self._replay, self._dispatcher = Replay(), Dispatcher(channel.rank, channel.size)
        self._in_lockstep = False  # If so, rounds must not depend on sizes. See `schedule.py`.
        self._engine_ids = itertools.count()  # The keys of the next three.
        self.weight_servers = self._dispatcher.weight_servers
        self.reducers: dict[int, GradientServer] = {}
        self.retired: set[int] = set()
        # Those of the posted round, or of the replay. An engine may be collected at any time.
        self._serving: dict[int, GradientServer] = {}
        self._posted: _Posted | None = None
        self._passes: list[RankState] = []  # Those under way, outermost first.
        self._finished_passes = 0  # Since the last engine call that all ranks make.
        self._pass_sends = False  # Whether the outermost pass takes part in rounds.
        self._has_grad = False  # Whether it began with gradients enabled.
        self._has_unposted_bucket = False  # Whether one has become ready since the last request.
        self.is_requesting_units = False  # Whether the posted request has any.
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._is_guarded = False
        self._call = ""  # The engine call in which this rank is serving the others.
        self._watchdog = Watchdog(
            channel.rank, channel.timeout, self._is_stuck, self._name_late_ranks
        )
        self._control.before_shutdown, self._control.on_collective = self.leave, self.drain
        collective_watch().add_listener(self._before_own_call)
        atexit.register(self.leave)  # It runs before the process groups are destroyed.

    def add_engine(self, request_bytes: int, in_lockstep: bool, may_replay: bool) -> int:
        """Returns its id. Call it once the engine has made its process groups."""
        exit_hooks.forget(self)
        exit_hooks.watch(self)  # The newest leaves first, and this needs those groups to do so.
        self._negotiation.width += request_bytes
        self._in_lockstep |= in_lockstep
        self._replay.is_allowed &= may_replay
        return next(self._engine_ids)

    @property
    def in_pass(self) -> bool:
        return bool(self._passes)

    @contextmanager
    def guard(self, activity: str, timeout: float) -> Iterator[None]:
        """Wraps all communication. An error in it aborts the group, as ranks no longer match."""
        self._control.check()
        if timeout != self._timeout:
            self._timeout = self._watchdog.timeout = timeout
            for group in self._control.process_groups:
                group.endpoint.builder.timeout = timeout
        was_guarded, self._is_guarded = self._is_guarded, True
        try:
            with outside_modes(), phase("communication"):
                yield
        except RankFailure as failure:
            self._control.adopt_failure(failure)
            if not self._call and any(each.cause is Cause.LATE for each in failure.faults):
                activity = f"{activity}. {ADVICE[:-1]}"
            raise self._control.failure(activity) from None
        except BaseException as error:
            self._control.abort(error)
            raise
        finally:
            self._is_guarded, self._watchdog.waiting_since = was_guarded, None

    def begin_pass(self, kind: RankState, sends: bool = True) -> None:
        if not self.in_pass:
            if sends and job.state(_Coordinators).only not in (None, self._control):
                raise ShoalError(
                    "This model is sharded over ranks of other pipeline stages, which cannot serve "
                    "its weights inside forward_backward(). Run it before that call, or give its "
                    "Engine stage=0."
                )
            self._thread, self._has_grad = threading.get_ident(), torch.is_grad_enabled()
        elif self._thread != threading.get_ident() and not in_backward():
            error = ShoalError("Two threads are running partitioned models. Call them from one.")
            self._control.abort(error)
            raise error
        self._pass_sends = sends or (self.in_pass and self._pass_sends)
        self._passes.append(kind)

    def end_pass(self, timeout: float, completed: bool) -> None:
        if not self._passes:
            return
        try:
            if completed and len(self._passes) == 1:
                self.pause_pass(timeout)
        finally:
            self._passes.pop()
            self._finished_passes += self._pass_sends and not self._passes

    def pause_pass(self, timeout: float) -> None:
        """Serves the ranks that are in a pass of this kind, until they have come as far."""
        if self._passes and self._pass_sends:
            with self.guard(f"the end of a {self._passes[0].name.lower()} pass", timeout):
                self._serve_others(AFTER[self._passes[0]])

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
        self._post(tuple((engine_id, unit) for unit in units))

    def add_ready_bucket(self, ready: ReadyBucket, buffer: Tensor) -> None:
        self._dispatcher.ready_buckets.append((ready, buffer))

    def send_ready_buckets(self) -> None:
        """Runs rounds for the ready buckets, unless requests for weights are carrying them."""
        batches, has_room = self._batches()
        if has_room and len(batches) <= 2:  # The first may have been posted already.
            return
        if self._has_unposted_bucket or len(batches) > 2 or len(batches[-1]) > 1:
            self.collect()
            while len(self._batches()[0]) > 1:
                self._post()
                self.collect()
            if self._dispatcher.ready_buckets:
                self._post()
        else:
            self._has_unposted_bucket = True

    def collect(self) -> Round | None:
        """Waits for the posted round, if there is one, and serves it."""
        if not self._posted:
            return None
        (request, idle_state, is_replayed), self._posted = self._posted, None
        self.is_requesting_units = False
        # This limits the buffers in flight to those of one round. It comes first, since a rank
        # that has yet to post its request may be waiting for these collectives.
        if not self._finish_round():
            self._post(request.wanted, idle_state)
            return self.collect()
        if is_replayed:
            self._watchdog.replayed_at = time.monotonic()
            self._replay.advance(request)
            self._dispatcher.serve_replayed(request, self._serving, is_ours=True)
            return Round([request], [])
        with phase("waiting"):
            exchanged = self._negotiation.wait()
        self._replay.note_exchange(exchanged)
        self._dispatcher.serve(exchanged, self._serving)
        for engine_id in set.intersection(*(set(each.retired) for each in exchanged.progress)):
            self.weight_servers.pop(engine_id)
            self.retired.remove(engine_id)
            self._replay.forget()
        if not (self._replay.is_active or self._replay.may_be_ahead):
            self._serving = {}
        return exchanged

    def wait(self, work: PendingWork) -> None:
        self._watchdog.waiting_since = time.monotonic()
        work.wait()

    def drain(self, call: str, site: str, timeout: float) -> bool:
        """Serves the other ranks until all have arrived and every ready bucket is reduced.

        Returns whether they are all in this call.
        """
        self._call = call
        try:
            with self.guard(f"{call} at {site}" if site else call, timeout):
                last = self._serve_others(RankState.IN_COLLECTIVE)
                self._finish_round()
                self._passes.clear()  # Ctrl-C ends a forward pass without running its hooks.
                self._finished_passes = 0
                for server in self.weight_servers.values():
                    server.clear()  # Ranks with different cached units would need different rounds.
        finally:
            self._call = ""
        return all(each.call == call for each in last.progress)

    def abort(self, error: BaseException) -> None:
        self._control.abort(error)

    def leave(self) -> None:
        """Serves the other ranks one last time, before the process or its process group ends."""
        atexit.unregister(self.leave)
        exit_hooks.forget(self)
        job.state(_Coordinators).pop(self._control, None)
        has_left = self._watchdog.stopped.is_set()
        self._watchdog.stopped.set()
        if not has_left:
            collective_watch().listeners.remove(self._before_own_call)
        is_needed = (self.weight_servers or self._replay.may_be_ahead) and self._control.size > 1
        if is_needed and not has_left and os.getpid() == self._pid:
            exit_hooks.leave_all_but(
                [self._control, *(group.endpoint for group in self._control.process_groups)]
            )
            with suppress(ShoalError):
                self.drain("its exit", "", self._timeout)

    def _before_own_call(self, is_message: bool) -> None:
        is_ours = threading.get_ident() == self._thread or (self._passes and in_backward())
        # Our layers' collectives are among ranks that take the same path, and so depart together.
        if self._is_guarded or not is_ours or (self._passes and collective_watch().in_layer):
            return
        if not (job.control and job.control.in_collective.locked()):
            self._replay.note_own_call(is_message, self._posted is not None)
        if self._replay.may_be_ahead and os.getpid() == self._pid:
            with self.guard("a collective of the script's own", self._timeout):
                self._serve_others(RankState.BEFORE_OWN_CALL)

    def _serve_others(self, state: RankState) -> Round:
        """Sends the ready buckets, and then takes rounds while any rank needs this one."""
        self.collect()
        while True:
            self._post((), state)
            served, rank = self.collect(), self._control.rank
            assert served
            has_sent_all = served.requests[rank % len(served.requests)].state == state
            if has_sent_all and not served.is_serving(rank):
                return served

    def _post(
        self, wanted: tuple[tuple[int, int], ...] = (), idle_state: RankState | None = None
    ) -> None:
        """The rank is in `idle_state`, if it has no ready bucket."""
        # A rank that has departed may still need an engine that this one has closed since.
        reducers = (self._serving if self._replay.may_be_ahead else {}) | self.reducers
        request = self._make_request(wanted, idle_state, reducers)
        if not (is_replayed := request == self._expected()):
            if self._replay.is_active:
                self._catch_up()
                request = self._make_request(wanted, idle_state, reducers)
            self._serving, self._watchdog.replayed_at = reducers, None
            self._negotiation.post(request, self._make_progress(request, reducers))
        self._posted = _Posted(request, idle_state, is_replayed)
        self.is_requesting_units = bool(wanted)
        if idle_state is not RankState.BEFORE_OWN_CALL:
            self._pass_sends, self._has_unposted_bucket = True, False

    def _expected(self) -> Request | None:
        request, reducers = self._replay.expected, self._serving
        if request and all(reducers[each.engine_id].can_replay(each) for each in request.ready):
            return request
        return None

    def _catch_up(self) -> None:
        """Joins the pattern's collectives, until all ranks will exchange the next round."""
        while self._dispatcher.may_be_refused or self._expected():
            if self._finish_round() and (request := self._expected()):
                self._replay.has_departed = True
                self._replay.advance(request)
                self._dispatcher.serve_replayed(request, self._serving, is_ours=False)

    def _finish_round(self) -> bool:
        """False if a rank's departure has made all ranks refuse the round's gradients."""
        self._watchdog.waiting_since = None if self._call else time.monotonic()
        is_accepted = self._dispatcher.finish_round()
        self._replay.is_active &= is_accepted
        return is_accepted

    def _batches(self) -> tuple[list[list[ReadyBucket]], bool]:
        return batch(self._dispatcher.ready_buckets, self._in_lockstep)

    def _make_request(
        self,
        wanted: tuple[tuple[int, int], ...],
        idle_state: RankState | None,
        reducers: dict[int, GradientServer],
    ) -> Request:
        queue = self._dispatcher.ready_buckets
        queue = self._dispatcher.ready_buckets = deque(
            entry for entry in queue if entry[0].engine_id in reducers
        )
        if idle_state is RankState.BEFORE_OWN_CALL:  # Its buckets can wait.
            return Request(idle_state, False, tuple(reducers), (), ())
        state = (not queue and idle_state) or (self._passes[0] if self._passes else RankState.OTHER)
        has_grad = state is RankState.FORWARD and self._has_grad
        ready = tuple(self._batches()[0][0]) if queue else ()
        return Request(state, has_grad, tuple(reducers), wanted, ready)

    def _make_progress(self, request: Request, reducers: dict[int, GradientServer]) -> Progress:
        watermarks = {engine_id: reducer.number for engine_id, reducer in reducers.items()}
        for ready, _ in self._dispatcher.ready_buckets:
            watermarks[ready.engine_id] = min(ready.number, watermarks[ready.engine_id])
        has_arrived = request.state == RankState.IN_COLLECTIVE
        return Progress(
            watermarks=list(watermarks.values()),
            summaries=[has_arrived and reducer.summary() for reducer in reducers.values()],
            retired=sorted(self.retired),
            call=self._call,
            passes=self._finished_passes + (request.state in AFTER.values()),
            has_departed=self._replay.has_departed,
            own_calls=self._replay.own_calls,
            sends_messages=self._replay.sends_messages,
            before_own_calls=sorted(self._replay.before_own_calls),
        )

    def _is_stuck(self) -> bool:
        return any(each.is_stuck() for each in list(self._control.flat_collectives.values()))

    def _name_late_ranks(self) -> None:
        """The ranks whose devices are stuck all start a round, which the late ones do not join."""
        try:
            self._negotiation.wait_for_all(min(self._timeout, _ANSWER_SECONDS))
            raise RankFailure(f"A device's collective has not finished in {self._timeout:g} s.")
        except RankFailure as failure:
            self._control.adopt_failure(failure)  # The device's library is then aborted.


class _Coordinators(dict[ControlGroup, Coordinator]):
    """One for each shard group. Under model parallelism, that is not the whole job."""

    only: ControlGroup | None = None


def alone_in_rounds(control: ControlGroup) -> AbstractContextManager[None]:
    """In the block, a pass of any other shard group's model raises."""
    return patched(job.state(_Coordinators), only=control)


def find_coordinator(channel: Channel) -> Coordinator:
    """All ranks call it."""
    coordinators = job.state(_Coordinators)
    if channel.control not in coordinators:
        coordinators[channel.control] = Coordinator(channel)
    return coordinators[channel.control]
