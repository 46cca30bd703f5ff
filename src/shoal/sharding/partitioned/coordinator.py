"""Lets ranks that do different things make the same collectives. One serves all engines.

Ranks go through *rounds*. In each, every rank posts a *request* on the host: the units whose
weights it wants, and a bucket of gradients that it *offers*. Then all serve the union, in one
order. A request is posted a block ahead of need and collected later, so agreeing ranks never wait
for it. A rank with nothing to ask for keeps taking part in three places:

- At the end of a forward or backward *pass*, while others are in one like it. So ranks that make
  as many passes leave them in the same round, whatever their routes, and the user's own
  collectives may follow.
- In a call that all ranks make, until all have arrived.
- At the end of its process or process group, if others may still need its weights.
"""

import atexit
import enum
import itertools
import os
import threading
import warnings
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from shoal._utils.formatting import describe_ranks
from shoal._utils.phases import phase
from shoal._utils.torch_internals import in_backward, outside_modes
from shoal.comm import exit_hooks
from shoal.comm.control.channel import Channel
from shoal.comm.control.exchange import AllGather
from shoal.comm.control.group import ControlGroup
from shoal.comm.flat_collectives import FlatCollectives
from shoal.errors import Cause, RankFailure, ShoalError
from shoal.job import job

WARN_AFTER = 60.0  # Seconds of waiting in a pass.

_ADVICE = (
    "A rank serves the others only inside the model's passes and the engine's calls. If ranks "
    "have done different work, call engine.barrier() before a collective of your own."
)


class Activity(enum.IntEnum):
    OTHER = 0
    FORWARD = 1
    BACKWARD = 2
    AFTER_FORWARD = 3
    AFTER_BACKWARD = 4
    IN_COLLECTIVE = 5


_AFTER = {Activity.FORWARD: Activity.AFTER_FORWARD, Activity.BACKWARD: Activity.AFTER_BACKWARD}


class ReadyBucket(NamedTuple):
    engine: int
    bucket: int
    late: bool
    micro_step: int
    slots: int  # A bit for each slot of the bucket that has a gradient.


class _Request(NamedTuple):
    activity: int
    wants: list[tuple[int, int]]  # By engine and unit.
    ready: ReadyBucket | None
    floors: dict[int, int]  # By engine, the lowest turn that the rank may still offer.
    unneeded: list[int]  # The engines whose weights it will never want again.


@dataclass
class Transfer:
    """Collectives under way, and what is to be done once they have ended."""

    works: Sequence[Any]
    then: Callable[[], None] | None = None

    def wait(self) -> None:
        works, then, self.works, self.then = self.works, self.then, (), None
        for work in works:
            work.wait()
        if then:
            then()


class Weights(Protocol):
    def serve(self, unit: int, wanted: bool) -> Transfer: ...
    def forget(self) -> None: ...


class Reducer(Protocol):
    micro_step: int

    def is_early(self, ready: ReadyBucket) -> bool: ...
    def serve(self, ready_buckets: Mapping[int, ReadyBucket], ours: Tensor | None) -> Transfer: ...
    def move_floors(self, floors: list[int]) -> Transfer | None: ...


class Coordinator:
    def __init__(self, channel: Channel) -> None:
        self._control, self._timeout = channel.control, channel.timeout
        self._requests = self._control.new_group(channel.timeout)
        self.collectives = FlatCollectives(channel)
        self.weights: dict[int, Weights] = {}
        self.reducers: dict[int, Reducer] = {}
        self.unneeded: set[int] = set()
        self._numbers = itertools.count()
        self._ready: deque[tuple[ReadyBucket, Tensor]] = deque()
        self._posted: tuple[AllGather, dict[int, Reducer]] | None = None
        self._transfers: deque[Transfer] = deque()
        self._passes: list[Activity] = []
        self._talked = self._has_ready = False  # In this pass, and since the last request.
        self._pid, self._thread = os.getpid(), threading.get_ident()
        self._has_left = self._is_idle = False
        for group in self._control.process_groups:
            group.before_shutdown = self.leave
        self._control.on_collective = self.drain
        atexit.register(self.leave)  # Ahead of the end of the process groups.
        exit_hooks.watch(self)

    def admit(self) -> int:
        """A number for a new engine. All ranks call it."""
        return next(self._numbers)

    @property
    def in_pass(self) -> bool:
        return bool(self._passes)

    @contextmanager
    def guard(self, activity: str, timeout: float) -> Iterator[None]:
        """Wraps all communication. A rank that fails in it is out of step for good."""
        self._control.check()
        if timeout != self._timeout:
            self._timeout = timeout
            for group in self._control.process_groups:
                group.endpoint.maker.timeout = timeout
        try:
            with outside_modes(), phase("communication"):
                yield
        except RankFailure as failure:
            self._control.adopt_failure(failure)
            late = not self._is_idle and any(each.cause is Cause.LATE for each in failure.faults)
            raise self._control.failure(
                f"{activity}. {_ADVICE[:-1]}" if late else activity
            ) from None
        except BaseException as error:
            self._control.abort(error)
            raise

    def begin_pass(self, kind: Activity, talks: bool) -> None:
        if not self.in_pass:
            self._thread = threading.get_ident()
        elif self._thread != threading.get_ident() and not in_backward():
            error = ShoalError("Two threads are running partitioned models. Call them from one.")
            self._control.abort(error)
            raise error
        self._talked = talks or (self.in_pass and self._talked)
        self._passes.append(kind)

    def end_pass(self, timeout: float, completed: bool = True) -> None:
        if not self._passes:
            return
        kind = self._passes[0]
        try:
            if completed and self._talked and len(self._passes) == 1:
                with self.guard(f"the end of a {kind.name.lower()} pass", timeout):
                    self._serve_until(_AFTER[kind], lambda states: kind not in states)
        finally:
            self._passes.pop()

    def ask(self, engine: int, units: Sequence[int]) -> None:
        """Posts a request, which the next `collect` serves."""
        self.collect()
        self._post([(engine, unit) for unit in units])

    def submit(self, ready: ReadyBucket, buffer: Tensor) -> None:
        """Queues a bucket of gradients. The next requests carry it."""
        self._ready.append((ready, buffer))

    def send_ready_buckets(self) -> None:
        """Makes rounds for the offers, unless requests for weights are carrying them off."""
        if self._has_ready or len(self._ready) > 2:
            self.collect()
            while len(self._ready) > 1:
                self._post([])
                self.collect()
            if self._ready:
                self._post([])
        else:
            self._has_ready = True

    def collect(self) -> list[int]:
        """Serves the posted round, if there is one. Returns what each rank is doing."""
        if not self._posted:
            return []
        (gather, serving), self._posted = self._posted, None
        with phase("waiting"):
            self._warn_if_slow(gather.work)
            requests = [_decode(*each) for each in gather.wait()]
        self.finish_transfers()  # So that no more than a round's buffers are ever under way.
        self._serve_wants(requests)
        self._serve_ready_buckets(requests, serving)
        for engine in set.intersection(*(set(request.unneeded) for request in requests)):
            self.weights.pop(engine)
            self.unneeded.remove(engine)
        return [request.activity for request in requests]

    def finish_transfers(self) -> None:
        while self._transfers:
            self._transfers.popleft().wait()

    def drain(self, call: str, timeout: float) -> None:
        """Serves the others until all are here, and all that was offered has been added."""
        with self.guard(call, timeout):
            self._serve_until(
                Activity.IN_COLLECTIVE, lambda states: set(states) == {Activity.IN_COLLECTIVE}
            )
            self.finish_transfers()
            self._passes.clear()  # Ctrl-C ends a forward pass without its hooks.
            for weights in self.weights.values():
                weights.forget()  # Ranks that hold other units would need other rounds.

    def abort(self, error: BaseException) -> None:
        self._control.abort(error)

    def leave(self) -> None:
        atexit.unregister(self.leave)
        exit_hooks.forget(self)
        job.state(_Coordinators).pop(self._control, None)
        has_left, self._has_left = self._has_left, True
        if not has_left and os.getpid() == self._pid and self.weights and self._control.size > 1:
            exit_hooks.leave_all_but(
                [self._control, *(group.endpoint for group in self._control.process_groups)]
            )
            with suppress(ShoalError):
                self.drain("its exit", self._timeout)

    def _serve_until(self, activity: Activity, done: Callable[[list[int]], bool]) -> None:
        self.collect()
        while True:
            self._post([], None if self._ready else activity)
            busy = bool(self._ready)
            if done(self.collect()) and not busy:
                return

    def _post(self, wants: list[tuple[int, int]], activity: Activity | None = None) -> None:
        serving = dict(self.reducers)  # The garbage collector may close an engine at any time.
        self._ready = deque(entry for entry in self._ready if entry[0].engine in serving)
        floors = {engine: reducer.micro_step for engine, reducer in serving.items()}
        for ready, _ in self._ready:
            floors[ready.engine] = min(ready.micro_step, floors[ready.engine])
        activity = activity or (self._passes[0] if self._passes else Activity.OTHER)
        first = self._ready[0][0] if self._ready else None
        # In hexadecimal, since Python limits the digits of a decimal.
        ready_fields = first and [*first[:-1], hex(first.slots)]
        request = [activity, wants, ready_fields, floors, sorted(self.unneeded)]
        gather = AllGather(self._requests.allgather, self._control.size, request, width=256)
        self._posted = gather, serving
        self._talked, self._has_ready, self._is_idle = (
            True,
            False,
            activity is Activity.IN_COLLECTIVE,
        )

    def _warn_if_slow(self, work: Any) -> None:
        if self._timeout > WARN_AFTER and not self._is_idle:
            with suppress(ShoalError):  # A failure is raised again below.
                work.wait(timedelta(seconds=WARN_AFTER))
            if not work.is_completed():
                warnings.warn(
                    f"Rank {self._control.rank} has waited {WARN_AFTER:g} s for the other ranks. "
                    + _ADVICE,
                    stacklevel=1,
                )

    def _serve_wants(self, requests: list[_Request]) -> None:
        ours = requests[self._control.rank].wants
        for engine, unit in dict.fromkeys(want for request in requests for want in request.wants):
            wanted = (engine, unit) in ours
            self._begin(self.weights[engine].serve(unit, wanted), wanted)

    def _serve_ready_buckets(self, requests: list[_Request], serving: dict[int, Reducer]) -> None:
        ready_buckets = {
            rank: request.ready for rank, request in enumerate(requests) if request.ready
        }
        for engine in {ready.engine for ready in ready_buckets.values()}:
            if gone := [r for r, request in enumerate(requests) if engine not in request.floors]:
                raise RankFailure(
                    f"{describe_ranks(gone).capitalize()} closed an engine, or exited while others "
                    "waited in it. Every rank must make the same calls.",
                    gone,
                )
        for engine, reducer in serving.items():
            if all(engine in request.floors for request in requests):
                self._begin(reducer.move_floors([request.floors[engine] for request in requests]))
        early = {
            rank for rank, ready in ready_buckets.items() if serving[ready.engine].is_early(ready)
        }
        states = [request.activity for request in requests]
        stuck = {
            Activity.IN_COLLECTIVE,
            *(after for kind, after in _AFTER.items() if kind in states),
        }
        waiting = {rank for rank, state in enumerate(states) if state in stuck}
        if len(early | waiting) == len(requests):
            early.clear()  # The turns that they wait for will not come until they have gone on.
        alike: dict[tuple[int, int, bool], dict[int, ReadyBucket]] = defaultdict(dict)
        for rank in sorted(ready_buckets.keys() - early):
            alike[ready_buckets[rank][:3]][rank] = ready_buckets[rank]
        for (engine, _, _), group in alike.items():
            ours = self._ready.popleft()[1] if self._control.rank in group else None
            self._begin(serving[engine].serve(group, ours), ours is not None)

    def _begin(self, transfer: Transfer | None, ours: bool = True) -> None:
        if transfer:
            self._transfers.append(transfer)
        if not ours:  # Each rank may ask for another unit, and there is no room for them all.
            self.finish_transfers()


class _Coordinators(dict[ControlGroup, Coordinator]):
    """A split model's shard group has another than the whole job."""


def find_coordinator(channel: Channel) -> Coordinator:
    """All ranks call it."""
    coordinators = job.state(_Coordinators)
    if channel.control not in coordinators:
        coordinators[channel.control] = Coordinator(channel)
    return coordinators[channel.control]


def _decode(activity: int, wants: Any, ready: Any, floors: Any, unneeded: list[int]) -> _Request:
    return _Request(
        activity,
        [(engine, unit) for engine, unit in wants],
        ready and ReadyBucket._make([*ready[:-1], int(ready[-1], 16)]),
        {int(engine): floor for engine, floor in floors.items()},
        unneeded,
    )
