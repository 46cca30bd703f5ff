"""The iterators of `batches`, which follow the changes of the ranks."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from shoal.comm.control.transports import ShmControlGroup
from shoal.data.batches import MicroBatches, Plan, read_epoch
from shoal.data.loader import LocalBatch
from shoal.data.seeds import derive_seed, preserving_generators
from shoal.engine.survival.admission import Place, answer_requests, ask_to_join, find_place
from shoal.engine.survival.loops import Loops
from shoal.engine.survival.reconfiguration import Obstacle
from shoal.engine.survival.survivor import Survivor
from shoal.engine.survival.trial import Trial
from shoal.job import job
from shoal.sharding.grads.order import MicroBatch
from shoal.sharding.shared.reducer import SharedReducer

if TYPE_CHECKING:
    from shoal.engine.survival.engine import SurvivingEngine


@dataclass
class SurvivingPlan(Plan):
    engine: "SurvivingEngine"
    _survivor: Survivor = field(default_factory=lambda: job.state(Survivor))
    _loops: Loops = field(default_factory=lambda: job.state(Loops))
    _reader: Iterator[LocalBatch] | None = None
    _generation = -1  # In which the reader was opened.
    place: Place = field(init=False)  # Of the script, as this call began.
    counted: tuple[object, int] = None, 0  # A control group, and its counter as the item began.

    def reload(self, batch: LocalBatch) -> LocalBatch:
        """The latest item's batch, with the micro-batches that are this rank's now."""
        return self._reopen() if self._is_outdated else batch

    def load_first(self, batch: LocalBatch) -> MicroBatch:
        """Of the latest item, on any rank."""
        if batch.load:
            return batch.load(0)
        state, loader = self.position.state, replace(self.loader, rank=0, all_gather=None)
        seed, start = derive_seed(self.seed, "epoch", state.epochs), self._loops.facts["start"]
        return next(read_epoch(loader, seed, state.epochs - 1, start, state.split)).micro_batches[0]

    def _make_item(self, batch: LocalBatch) -> MicroBatches:
        return SurvivingMicroBatches(self, batch, *self._describe_item())

    def _read_epochs(self, done: int, start: int) -> Iterator[LocalBatch]:
        self.place = find_place(self)
        try:
            if not self.engine._is_joining:
                self._open(done, start, is_together=True)
            elif self._join(done, start):
                self._loops.begin_item()
                yield self._reopen()
                self._follow_ranks()
            while self._reader and (batch := next(self._reader, None)):
                self._loops.facts["start"] = self.position.state.sample - batch.global_size
                if not (self._loops.items or self._survivor.obstacle):
                    self._pass_edge()
                self._loops.begin_item()
                yield batch
                self._follow_ranks()
        finally:
            self._reader, self._generation = None, -1

    @property
    def _is_outdated(self) -> bool:
        return not self.loader.is_lazy and self._generation != self._survivor.generation

    def _follow_ranks(self) -> None:
        if self._is_outdated:
            self._open(self.position.state.epochs_of_call, self.position.state.sample)

    def _open(self, done: int, start: int, is_together: bool = False) -> None:
        mesh = self.engine._mesh
        loader = replace(self.loader, rank=mesh.data.rank, replicas=mesh.replicas, all_gather=None)
        self.loader = self.engine._comparing_streams(loader) if is_together else loader
        self._reader, self._generation = (
            super()._read_epochs(done, start),
            self._survivor.generation,
        )

    def _reopen(self) -> LocalBatch:
        state, start = self.position.state, self._loops.facts["start"]
        self.position.state = replace(
            state, batches=state.batches - 1, epochs=state.epochs - (not start)
        )
        self._open(state.epochs_of_call, start)
        assert self._reader
        return next(self._reader)

    def _pass_edge(self) -> None:
        """Between steps, ranks may leave or join."""
        survivor, engine = self._survivor, self.engine

        def ask() -> list[Any]:
            control = engine._channel.control
            if isinstance(control, ShmControlGroup):
                self.counted = control, control.native.add_to_counter(0)
            admitted = answer_requests(self) if engine.rank == 0 else []
            flags = (
                survivor.membership.is_leaving,
                survivor.handles_sigterm,
                self._loops.is_odd,
            )
            # Not as the engine's other calls, which would end the step's first micro-steps.
            with engine._channel.collective("batches()"):
                return engine._channel.all_gather([*flags, admitted])

        survivor.evaluators = set()
        for each in survivor.engines:
            each._make_up_for_lost_save()
        leave, may_stop, are_odd, (admitted, *_) = zip(*survivor.call(ask), strict=True)
        self._loops.facts["is_odd"] |= any(are_odd)
        # If all are to stop, a script that handles the signal does that itself.
        if admitted or (any(leave) and (all(may_stop) or not all(leave))):
            survivor.reconfigure(admitted=admitted)

    def _join(self, done: int, start: int) -> bool:
        """Returns False if the job has finished this call of `batches`."""
        state = self.position.state
        first = state.epochs + (start == 0)
        last = math.inf if self.epochs is None else first + self.epochs - done - 1
        if not (epoch := ask_to_join(self, first, last)):
            self._survivor.reconfigure()
            return True
        # If the job is in one of its epochs, the script has broken off, and a later call goes on.
        epochs = int(min(last, epoch - 1))
        self.position.state = replace(state, batches=state.batches + 1, epochs=epochs)
        self.position.finish_call(self.epochs or 0)
        return False


class SurvivingMicroBatches(MicroBatches):
    def __init__(self, plan: SurvivingPlan, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._plan, self._survivor, self._loops = plan, job.state(Survivor), job.state(Loops)
        self._taken: list[int] | None = None  # By this rank, once it has finished a loop.
        self._is_dealt = False
        self._generation: int | None = None  # In which its latest loop began.

    def __len__(self) -> int:
        self._loops.is_odd = True
        data = self._plan.engine._mesh.data
        return len(
            range(data.rank, self._batch.count, data.size) if self._taken is None else self._taken
        )

    def __iter__(self) -> Iterator[Any]:
        loop = self._iterate()
        if self._survivor.is_in_call:
            self._loops.in_call.add(loop)
        return loop

    def try_newcomers(self) -> Iterator[Any]:
        with preserving_generators():
            yield from job.state(Trial).run(lambda: self._plan.load_first(self._batch), self._begin)

    def _iterate(self) -> Generator[Any, None, None]:
        survivor = self._survivor
        if self._generation not in (None, survivor.generation):
            self._taken = None
            if not survivor.is_in_call:  # The script may have kept results of the last loop.
                reason = "the ranks have changed between two loops over the same micro-batches"
                survivor.give_up(Obstacle(reason, not self._loops.has_stepped))
        if self._generation is None and survivor.untried:
            yield from self.try_newcomers()
        with preserving_generators():
            yield from self._loops.run(self._loop, self._generation != survivor.generation)

    def _loop(self, set_current: Callable[[MicroBatch], None]) -> Iterator[Any]:
        engine, engines = self._plan.engine, self._survivor.engines
        is_first = self._generation != self._survivor.generation
        self._generation, self._batch = self._survivor.generation, self._plan.reload(self._batch)
        data, first = engine._mesh.data, max(each._first_to_compute for each in engines)
        numbers: Iterable[int] = range(first + data.rank, self._batch.count, data.size)
        if not is_first and self._taken is not None:
            numbers = self._taken
        elif self._begin_dealing():
            numbers, self._is_dealt = self._deal(first, set_current), True
        else:
            self._is_dealt = first > 0
        loaded, taken = {each.number: each for each in self._batch.micro_batches}, []
        for number in numbers:
            self._loops.note_place(f"micro-batch {number} of step {engine.step_count + 1}", engine)
            micro_batch = self._batch.load(number) if self._batch.load else loaded[number]
            set_current(replace(micro_batch, is_dealt=self._is_dealt))
            yield self._begin(micro_batch)
            taken.append(number)
            for each in engines if self._batch.load else ():
                each._note_micro_batch(number)
        self._taken = taken

    def _begin_dealing(self) -> bool:
        """Returns whether micro-batches may go to whichever rank is free."""
        engines, is_plain = self._survivor.engines, self._loops.is_plain
        reducers = [engine._model.placement.reducer for engine in engines]
        may_deal = is_plain and self._batch.load and 1 < engines[0].world_size < self._batch.count
        are_free = all(
            engine._model.placement.shares_weights
            and engine._mesh.partition.size == engine.world_size
            and not engine._parallel
            for engine in engines
        )
        for reducer in reducers:
            if isinstance(reducer, SharedReducer):
                reducer.set_dealt(bool(may_deal and are_free))
        return bool(may_deal and are_free)

    def _deal(self, first: int, set_current: Callable[[MicroBatch], None]) -> Iterator[int]:
        channel = self._plan.engine._channel
        control, (counted_in, base) = channel.control, self._plan.counted
        assert isinstance(control, ShmControlGroup)
        number = first + channel.rank
        offset = first + channel.size - (base if counted_in is control else 0)
        while number < self._batch.count:
            yield number
            # So that no rank that takes a later one adds its gradient first.
            set_current(MicroBatch(offset + control.native.add_to_counter(0), 0, None, True))
            number = offset + control.native.add_to_counter(1)
