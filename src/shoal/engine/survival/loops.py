"""Follows the script's loops over micro-batches, and commits or repeats their steps."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from shoal.engine.survival.reconfiguration import Obstacle
from shoal.engine.survival.rescue import Keeper
from shoal.engine.survival.survivor import Survivor
from shoal.errors import RankFailure, ShoalError
from shoal.job import job
from shoal.optim.optimizers import repr_digest
from shoal.sharding.grads.order import MicroBatch, micro_batch_loop

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine

T = TypeVar("T")

_COMMIT = "the end of the micro-batches"
_ONE_LOOP = "Only a step with one loop over its micro-batches can be repeated"
NEWCOMER_ADVICE = (
    "A rank that joins gets only what the engine has, and not the script's variables. So give the "
    "engine the scheduler too, and count steps with engine.step_count."
)


class _Repeat(Exception):
    """The ranks have reconfigured since the loop began."""


class Loops:
    def __init__(self) -> None:
        self._survivor = survivor = job.state(Survivor)
        survivor.before_reconfiguring.append(self._interrupt)
        # All ranks know these alike. `start` is the offset of the latest item in its epoch.
        self.facts = survivor.shared["loops"] = {
            "has_committed": False,
            "is_odd": False,
            "start": 0,
        }
        self.is_void = False  # Whether the rest of the running micro-batch counts for nothing.
        self.is_odd = False  # Whether the script has done anything that rules out dealing.
        self.items = 0  # Of `batches`, since the last step.
        self.has_stepped = False  # Since the latest of those.
        self.most_forwards = 0  # In a micro-batch, once one has ended.
        self.forwards = 0
        self._contexts: list[ExitStack] = []  # Of the running loops.
        self._trained: list[SurvivingEngine] = []  # By this rank, and not yet committed.
        self._obstacle = ""  # Why what is not committed could not be repeated.
        self._first_call: int | None = None  # Of the loop that is to commit.
        self._committing: list[SurvivingEngine] = []  # Those that any rank has trained.
        self._is_repeating = False
        self.in_call = weakref.WeakSet[Generator[Any, None, None]]()  # Loops that a loss abandons.
        self._keeper: Keeper | None = None

    @property
    def is_looping(self) -> bool:
        return bool(self._contexts)

    @property
    def is_plain(self) -> bool:
        """Whether each step so far has had one loop, which has done nothing but train."""
        return bool(self.facts["has_committed"] and not self.facts["is_odd"] and self.items == 1)

    @property
    def may_resume(self) -> bool:
        """Whether the loop could go on from a later micro-batch than its first."""
        engines = self._survivor.engines
        return not self._is_repeating and sum(engine._trains for engine in engines) == 1

    def begin_item(self) -> None:
        self.items, self.has_stepped = self.items + 1, False
        self._obstacle = self._obstacle if self._trained else ""

    def run(
        self, loop: Callable[[Callable[[MicroBatch], None]], Iterator[T]], is_first: bool
    ) -> Iterator[T]:
        """Yields all that `loop` does, and again if need be. `is_first` is for its item."""
        survivor = self._survivor
        if not is_first or self._contexts:
            self._refuse(f"the step has several loops. {_ONE_LOOP}")
        if is_first and not survivor.is_in_call:
            self.keep_buffers()
        is_finished, is_in_call, first_generation = False, survivor.is_in_call, survivor.generation
        try:
            while not is_finished:
                generation, self._first_call = survivor.generation, survivor.membership.calls
                with self.looping() as set_current:
                    for value in loop(set_current):
                        self.forwards = 0
                        yield value
                        if self.is_void:
                            break
                        self.most_forwards = max(self.most_forwards, self.forwards, 1)
                is_finished = is_in_call or self._commit_unless_repeated(generation)
        finally:
            self._first_call = None
            if not (is_finished or is_in_call):
                self._refuse("the script has left a loop over micro-batches before its end")
        if not (is_in_call or self._committing):
            self._refuse(reason := f"a loop of the step has made no backward call. {_ONE_LOOP}")
            if generation != first_generation:  # It may have counted some micro-batches twice.
                survivor.give_up(Obstacle(reason, not self.has_stepped))

    def repeat(self, work: Callable[[], T]) -> T:
        """Runs `work` until no rank is lost in it, and commits. All ranks call it."""

        def attempt() -> T:
            self._is_repeating = True
            result = work()
            self._commit([])
            return result

        if self._survivor.is_in_call:
            return work()
        self.keep_buffers()
        try:
            result = self._survivor.call(attempt)
        finally:
            self._is_repeating = False
        self._note_commit()
        return result

    def backward(self, run: Callable[[], None], engines: Sequence["SurvivingEngine"]) -> None:
        if not (self._contexts or self.is_void or self._is_repeating):
            raise ShoalError(
                "Under --survive, backward() must be called inside the loop over the micro-batches "
                "that engine.batches() gives, as only that loop can repeat those of a lost rank."
            )
        self.note_training(engines)
        if self._survivor.is_in_call:
            run()
        elif not self.is_void:
            with self._survivor.tolerating() as failures:
                run()
            self.is_void = bool(failures)

    def note_training(self, engines: Sequence["SurvivingEngine"]) -> None:
        if any(engine._is_committed for engine in engines):
            raise ShoalError(
                "Under --survive, a step's gradient is complete at the end of its loop over "
                "micro-batches. Call step() there, and raise batch_size to accumulate more."
            )
        self._trained += [engine for engine in engines if engine not in self._trained]

    def finish(self, engine: "SurvivingEngine") -> None:
        """Commits an engine's gradient, if the loop has not. All ranks call it."""
        if self._contexts:
            raise ShoalError("Under --survive, call step() after the loop over micro-batches.")
        while not engine._is_committed:
            with self._survivor.at_risk(_ONE_LOOP.lower(), not self.has_stepped):
                self._survivor.call(lambda: self._commit([engine]))
            self._note_commit()
        self.dismiss_keeper()

    def note_step(self) -> None:
        self.items, self.has_stepped = 0, True
        self._survivor.membership.lacks_output = False
        self.forget()

    def forget(self) -> None:
        self._trained, self._obstacle = [], ""

    def note_place(self, place: str, engine: "SurvivingEngine") -> None:
        """If ranks were lost there and this is the last, another process stands by to save."""
        membership = self._survivor.membership
        is_suspect = bool(membership.view and place in membership.view.suspects)
        if is_suspect and engine.world_size == 1 and not self._keeper and not self.has_stepped:
            self._keeper = engine._start_keeper()
            membership.send(keeper=self._keeper and self._keeper.pid)
        membership.note_place(place)

    def dismiss_keeper(self) -> None:
        if keeper := self._keeper:
            keeper.dismiss()
            self._keeper = None
            self._survivor.membership.send(keeper=None)

    @contextmanager
    def looping(self) -> Iterator[Callable[[MicroBatch], None]]:
        self.is_void = False
        self._contexts.append(context := ExitStack())
        try:
            with context:
                yield context.enter_context(micro_batch_loop())
        finally:
            self._contexts = [each for each in self._contexts if each is not context]
            self._survivor.membership.note_place("")

    def _commit_unless_repeated(self, generation: int) -> bool:
        def commit() -> None:
            if self._survivor.generation != generation:
                raise _Repeat
            if self.is_void:
                raise RankFailure("A rank was lost in backward.")
            self._commit([])

        self.is_odd |= self._survivor.membership.calls != self._first_call
        try:
            self._survivor.call(commit)
        except _Repeat:
            for engine in self._survivor.engines:  # A void forward pass may have changed them.
                engine._undo_commit()
            return False
        self._note_commit()
        return True

    def _commit(self, wanted: Sequence["SurvivingEngine"]) -> None:
        survivor, engines = self._survivor, self._survivor.engines
        trained = [
            at
            for at, each in enumerate(engines)
            if each in (*self._trained, *wanted) or each._first_to_compute
        ]
        facts = {
            "the batch": repr_digest([each._position.last_batch for each in engines]),
            "the optimizer's settings": repr_digest(
                [each._optimizers.settings() for each in engines]
            ),
        }
        gathered = engines[0]._calls.all_gather(
            _COMMIT, [trained, facts if survivor.newcomers else {}]
        )
        first = gathered[0][1]
        dissenters = {rank for rank, (_, theirs) in enumerate(gathered) if theirs != first}
        if dissenters and dissenters <= survivor.newcomers:
            if engines[0].rank in dissenters:
                what = next(name for name in facts if facts[name] != first[name])
                survivor.turn_away(f"It differs from rank 0 in {what}. {NEWCOMER_ADVICE}")
            raise RankFailure("A rank that has joined differs from the others.")
        self._committing = [
            engines[at] for at in sorted({at for each, _ in gathered for at in each})
        ]
        for engine in self._committing:
            engine._commit()

    def _note_commit(self) -> None:
        """Once that counts."""
        for engine in self._committing:
            engine._is_committed = True
            engine._restart_progress()
        if self._committing:
            self.facts["has_committed"] = True
            self.forget()

    def keep_buffers(self) -> None:
        for engine in self._survivor.engines:
            engine._keep_buffers()

    def _refuse(self, reason: str) -> None:
        self.is_odd = True
        if not self._survivor.is_in_call:
            self._obstacle = self._obstacle or reason

    def _interrupt(self) -> Obstacle | None:
        """Before a reconfiguration, which drops all that is not committed."""
        for loop in list(self.in_call):  # Or one would restore the generators at any later time.
            loop.close()
        reason, calls = self._obstacle, self._survivor.membership.calls
        if self._first_call is not None and not self._is_repeating:
            if calls != self._first_call:
                reason = reason or "the script makes collective calls between its micro-batches"
            self.is_void = True
        self.dismiss_keeper()
        for context in self._contexts:
            context.close()
        self._contexts, self._trained = [], []
        return Obstacle(reason, not self.has_stepped) if reason else None
