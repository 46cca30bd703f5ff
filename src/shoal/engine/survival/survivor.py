"""Makes each collective call until it counts. See the note in `__init__.py`."""

import gc
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch.distributed as dist

from shoal import _native
from shoal._utils.formatting import describe_count
from shoal._utils.logs import log
from shoal.comm import exit_hooks
from shoal.engine.survival.reconfiguration import Obstacle, Reconfiguration
from shoal.errors import Cause, MismatchError, RankFailure
from shoal.job import job
from shoal.system.membership import Wait, find_membership

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine

T = TypeVar("T")

_END = "the end of a call"


class Survivor:
    """There is one for all engines of a process, as they share its groups."""

    def __init__(self) -> None:
        membership = find_membership()
        assert membership
        self.membership, membership.on_dissolve = membership, _abort_groups
        self.engines: list[SurvivingEngine] = []  # The open ones, oldest first on every rank.
        self.made = 0  # Of all engines.
        self.generation = 0  # Counts this rank's reconfigurations.
        self.is_newcomer = membership.view is None
        self.newcomers: set[int] = set()  # The ranks that have joined a running job.
        self.is_untried = self.is_newcomer  # Until it has passed `trial.py`.
        self.untried: set[int] = set()  # The ranks for which that is so.
        self.evaluators: set[str] = set()  # The members, if they have evaluated since the edge.
        self.refusal = ""  # Why this rank is turned away, if it is.
        self.refused: set[str] = set()  # On rank 0, the ranks that it has turned away.
        self.obstacle: Obstacle | None = None  # Why the job could not go on from here.
        self.before_reconfiguring: list[Callable[[], Obstacle | None]] = []
        self.before_rescue: Callable[[], None] = lambda: None
        self.after_reconfiguring: Callable[[], None] = lambda: None  # A failure in it counts too.
        self.shared: dict[str, dict[str, Any]] = {}  # A rank that joins gets rank 0's.
        self._depth = 0
        self.changes: list[str] = []  # Those of the views that have not been logged.
        self._logged_view = -1

    @property
    def is_in_call(self) -> bool:
        """If so, a failure ends all that is under way, and the outermost call is made again."""
        return bool(self._depth)

    @property
    def members(self) -> set[str]:
        return set(self.membership.view.members if self.membership.view else ())

    @property
    def handles_sigterm(self) -> bool:
        return signal.getsignal(signal.SIGTERM) == self._on_sigterm

    def add(self, engine: "SurvivingEngine") -> None:
        self.engines.append(engine)
        self.made += 1
        if not self.is_newcomer:
            self.note_state()

    def note_state(self) -> None:
        """From now on this rank has something to lose, and to hand over."""
        if self.membership.calls < 0:
            self.membership.calls = 0
            is_main = threading.current_thread() is threading.main_thread()
            if is_main and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
                signal.signal(signal.SIGTERM, self._on_sigterm)
            self.membership.send(has_state=True)

    def call(self, work: Callable[[], T]) -> T:
        """All ranks call it. After a reconfiguration, `work` must find the engines' parts anew."""
        if self._depth:
            return work()
        results: list[T] = []
        with self.membership.outside_script():
            while True:
                results.clear()
                with self.noting_failure() as late:
                    for engine in self.engines:
                        engine._redundancy.is_stale |= engine._reduction.edits.are_due()
                    results.append(work())
                    self._end_call()
                if not late or not self.reconfigure(late[0]):
                    break
        self.membership.calls += 1
        return results[0]

    def reconfigure(self, late: Sequence[int] = (), admitted: Sequence[str] | None = None) -> bool:
        """Returns False, and changes nothing, if the call under way turns out to count.

        If the ranks have agreed to do this, they give the names of any that are `admitted`.
        """
        membership, is_first = self.membership, True
        is_planned, names = admitted is not None, list(admitted or ())
        while True:
            if not is_planned:
                _abort_groups()
            if is_first and membership.calls < 0:
                view = membership.view  # It has just been admitted.
            else:
                view = membership.wait(self._describe_wait(is_planned, names, late))
            if not view or (is_first and any(e._has_unknown_update() for e in self.engines)):
                return False
            self.changes += view.changes if view.number > self._logged_view else []
            self._logged_view = view.number
            membership.lacks_output |= view.lacks_output
            obstacles = [find() for find in self.before_reconfiguring] if is_first else []
            obstacles += [engine._take_apart() for engine in self.engines]
            self.obstacle = self.obstacle or next(filter(None, obstacles), None)
            is_first = is_planned = False
            with self.noting_failure(dist.DistError) as failures:
                change = Reconfiguration(self, view)
                is_planned = change.is_handover
                if change.run():
                    self.generation += 1
                    self._log(view.size)
                    self.after_reconfiguring()
                    break
            late, is_planned = failures[0] if failures else (), is_planned and not failures
        gc.collect()  # The old shards are in reference cycles.
        return True

    def give_up(self, obstacle: Obstacle) -> None:
        """All ranks call it, to save and restart."""
        self.obstacle = self.obstacle or obstacle
        self.reconfigure(admitted=[])

    def turn_away(self, reason: str) -> None:
        """For a newcomer whose script has gone another way than rank 0's."""
        self.membership.is_leaving, self.refusal = True, reason

    @contextmanager
    def at_risk(self, reason: str, may_save: bool = True) -> Iterator[None]:
        """In the block, a loss ends in a restart."""
        before, self.obstacle = self.obstacle, self.obstacle or Obstacle(reason, may_save)
        try:
            yield
        finally:
            self.obstacle = before

    @contextmanager
    def tolerating(self) -> Iterator[list[list[int]]]:
        """A failure ends the block, and the next call finds it again."""
        with self.noting_failure() as failures:
            yield failures
        if failures:
            _abort_groups()

    @contextmanager
    def noting_failure(self, other: type[Exception] = RankFailure) -> Iterator[list[list[int]]]:
        """The list gets an entry if a rank has failed: those that have missed the timeout."""
        failures: list[list[int]] = []
        self._depth += 1
        try:
            yield failures
        except RankFailure as failure:
            failures.append([fault.rank for fault in failure.faults if fault.cause is Cause.LATE])
        except (_native.Broken, other):
            failures.append([])
        except MismatchError as error:
            dissenters = job.control.find_dissenters() if job.control else []
            if not dissenters or not self.newcomers.issuperset(dissenters):
                raise
            if job.control and job.control.rank in dissenters:
                self.turn_away(str(error))
            failures.append([])
        finally:
            self._depth -= 1

    def _end_call(self) -> None:
        channel = self.engines[0]._channel
        with channel.collective(_END, has_arrived=True):
            stale = channel.all_gather([engine._redundancy.is_stale for engine in self.engines])
        outdated = [e for e, *flags in zip(self.engines, *stale, strict=True) if any(flags)]
        for engine in outdated:
            with engine._channel.collective(_END, has_arrived=True):
                engine._refresh()
                engine._channel.barrier()

    def _describe_wait(self, is_planned: bool, admitted: list[str], late: Sequence[int]) -> Wait:
        membership, configs = self.membership, [engine._config for engine in self.engines]
        members = membership.view.members if membership.view else []
        return Wait(
            calls=membership.calls,
            is_planned=is_planned,
            is_leaving=membership.is_leaving,
            admitted=admitted,
            late=[members[rank] for rank in late if rank < len(members)],
            timeout=max(config.timeout for config in configs),
            replica_size=self.replica_size,
        )

    @property
    def replica_size(self) -> int:
        configs = (engine._config for engine in self.engines)
        return math.lcm(
            *(c.tensor_parallel * c.sequence_parallel * c.pipeline_parallel for c in configs)
        )

    def _log(self, size: int) -> None:
        changes, self.changes = " ".join(self.changes), []
        if self.engines[0].rank == 0:
            ranks, step = describe_count(size, "rank"), self.engines[0].step_count
            log.warning(f"{changes} Training goes on with {ranks}, after step {step}.".lstrip())

    def _on_sigterm(self, *_: object) -> None:
        self.membership.is_leaving = True


def _abort_groups() -> None:
    exit_hooks.abort_all(RankFailure("A rank was lost."))
