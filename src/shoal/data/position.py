"""Tracks an engine's position in its data, which is the same on every rank, and resumes from it.

A *call* is one call of `Engine.batches`. A restarted script makes the same calls from its top.
After a load, the calls that the saved run had finished are *replayed*: they yield no batches.
"""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from shoal._utils.logs import log, script_level
from shoal.data.call_site import CallSiteInspector, Location
from shoal.data.loader import RankLoader
from shoal.data.replay import Replay
from shoal.errors import ConfigError
from shoal.job import job


class _OptimizerSteps:
    count = 0  # Over all engines, as one engine's batches may feed another.


@dataclass(frozen=True)
class CallKey:
    """Identifies a call across runs. The field names are checkpoint keys."""

    location: Location
    source: str  # This and `fingerprint` are empty if each loop iteration has different data.
    fingerprint: str

    @property
    def site(self) -> Location:
        """The location without the values of loop variables."""
        return [part for part in self.location if str(part).startswith("call ")]

    def matches(self, other: "CallKey") -> bool:
        ours, theirs = ([part for part in call.location if part != 0] for call in (self, other))
        has_same_samples = len({self.fingerprint, other.fingerprint} - {""}) < 2
        return ours == theirs and self.source in ("", other.source) and has_same_samples


@dataclass(frozen=True)
class PositionState:
    """What a checkpoint stores of the position. The field names are its keys."""

    batches: int = 0  # Yielded by all calls.
    epochs: int = 0  # Started by all calls.
    source: str = ""  # The latest call's dataset, or "" if that call has finished.
    epochs_of_call: int = 0  # Completed by the latest call.
    sample: int = 0  # The offset in the current epoch.
    split: str | None = None  # Of the current epoch, as `LocalBatch` has it.
    calls: int = 0  # From `first_call` on, not counting any that continues an unfinished one.
    first_call: CallKey | None = None
    saves: int = 0  # Calls of `save` since the latest call finished.
    edits: int = 0  # Weight edits since then.


class DataPosition:
    def __init__(self, groups: Sequence[dict[str, Any]], logs: bool) -> None:
        """`groups` are the optimizers' `param_groups`."""
        self.state, self.inspector = PositionState(), CallSiteInspector()
        self.last_batch = "", ""  # A description and a digest, which ranks compare.
        self.is_restored = False  # A checkpoint was loaded, and no batch yielded since.
        self._groups, self.logs = groups, logs
        self._dataset: Any = None  # The dataset of the unfinished call.
        self._at_last_step: tuple[int, PositionState] | None = None  # With the step count.
        self._calls, self._first_call = 0, self.state.first_call  # In this process.
        self._replay: Replay | None = None
        self._steps_before = job.state(_OptimizerSteps).count
        self._cached_fingerprint: tuple[Any, str] = None, ""

    @property
    def trained_state(self) -> PositionState:
        """Leaves out the batches that no step has followed, as a checkpoint has no gradients."""
        steps, state = self._at_last_step or (None, self.state)
        return state if steps == job.state(_OptimizerSteps).count else self.state

    @property
    def finished_epochs(self) -> int:
        return self.state.epochs - bool(self.state.source)

    def fingerprint(self, loader: RankLoader) -> str:
        if self._cached_fingerprint[0] is not loader.dataset:
            self._cached_fingerprint = loader.dataset, loader.fingerprint()
        return self._cached_fingerprint[1]

    def identify(self, loader: RankLoader, site: Location) -> CallKey:
        location = [*site, *self.inspector.loop_values()] if not self._calls else []
        return CallKey(location, loader.source, self.fingerprint(loader))

    def find_start(
        self, call: CallKey, loader: RankLoader, epochs: int | None
    ) -> tuple[int, int] | None:
        """The call's completed epochs and sample offset, or None if all of it is skipped."""
        state, replayed = self._find_replayed(call, loader, epochs)
        if replayed > 1:
            return None
        if replayed and not state.source:
            return state.epochs_of_call, 0
        if not self._continues_call(loader):
            return 0, 0
        done = state.epochs_of_call
        return done if epochs is None else min(done, epochs - 1), state.sample

    def begin_call(
        self, call: CallKey, loader: RankLoader, epochs: int | None, is_reloaded: bool
    ) -> tuple[int, int] | None:
        """Returns as `find_start` does. `is_reloaded` is set if its loop has called `load`."""
        start, is_first = self.find_start(call, loader, epochs), not self._calls
        if is_first and self._replay and self._is_resampled(call) and self._replay.has_drawn():
            raise ConfigError(
                "The dataset is not the one that the checkpoint's run began with, and the script "
                "has drawn random numbers since load() restored the generators. Make or split the "
                "dataset before load(), or give it a generator of its own."
            )
        self.state, replayed = self._find_replayed(call, loader, epochs)
        if self._replay and replayed:
            self._replay.begin_call(replayed, is_unfinished=bool(self.state.source))
        else:
            self._replay = None
        if start:
            self._check_data(loader, start[1])
        if is_first:
            self._log_start(call, replayed, start in (None, (epochs, 0)))
            self._calls = self.state.calls if replayed else 1
            self._first_call = self.state.first_call if replayed else call
        elif not (replayed or is_reloaded or self._continues_call(loader)):
            self._count_call(call)
        return start

    def advance(self, state: PositionState, dataset: Any) -> None:
        self._at_last_step = job.state(_OptimizerSteps).count, self.trained_state
        state = replace(state, calls=self._calls, first_call=self._first_call)
        self.state, self._dataset = replace(state, saves=0, edits=0), dataset
        self.is_restored, self._replay = False, None

    def finish_call(self, epochs: int) -> None:
        if self.state.source:  # Any loaded checkpoint was saved inside this loop.
            self._replay = None
        state = PositionState(self.state.batches, self.state.epochs, epochs_of_call=epochs)
        self.state = replace(state, calls=self._calls, first_call=self._first_call)
        self._dataset, self.is_restored = None, False

    def export(self) -> list[Any]:
        """For `adopt` on a rank that joins the job."""
        return [asdict(self.state), asdict(self.trained_state)]

    def adopt(self, state: PositionState, trained: PositionState) -> None:
        self.restore(state)
        self._calls, self._first_call, self._replay = state.calls, state.first_call, None
        self._at_last_step = job.state(_OptimizerSteps).count, trained

    def record_save(self) -> bool:
        """Returns whether to skip the save, because it is being replayed."""
        if self._calls and not self.is_restored:
            self.state = replace(self.state, saves=self.state.saves + 1)
        return bool(self._replay and self._replay.should_skip_save())

    def record_edit(self) -> bool:
        """Returns whether to discard the edit, because it is being replayed."""
        if self._calls and not self.is_restored:
            self.state = replace(self.state, edits=self.state.edits + 1)
        return bool(self._replay and self._replay.should_skip_edit())

    def record_load(self) -> None:
        """Forgets earlier calls if no step was taken, as when a script only inspects its data."""
        has_stepped = job.state(_OptimizerSteps).count != self._steps_before
        if self._groups and not has_stepped and not self.is_restored:
            self.state, self._calls = PositionState(), 0
            self._dataset = self._at_last_step = None

    def restore(self, state: PositionState) -> None:
        """Call it after the optimizers and generators have been restored."""
        # A script that has already made calls does not repeat them.
        self._replay = None if self._calls else Replay(self._groups, state.saves, state.edits)
        self.state, self.is_restored = state, True
        self.last_batch, self._at_last_step = ("", ""), None

    def _count_call(self, call: CallKey) -> None:
        self._calls, first = self._calls + 1, self._first_call
        if first and first.location and not first.matches(replace(call, location=first.location)):
            self._first_call = CallKey(first.location, "", "")

    def _is_resampled(self, call: CallKey) -> bool:
        """Whether this is the saved run's first call, with as many samples but different ones."""
        first = self.state.first_call
        if not first or first.site != call.site:
            return False
        if first.matches(replace(call, location=first.location)):
            return False
        subset, _, whole = call.source.rpartition(" of ")
        is_second_iteration = first.location != call.location and self.state.calls < 2
        may_vary_by_iteration = is_second_iteration and not subset
        return first.source.rpartition(" of ")[2] == whole and not may_vary_by_iteration

    def _continues_call(self, loader: RankLoader) -> bool:
        """Whether a call on this dataset continues an unfinished one."""
        if self.is_restored:
            return self.state.source == loader.source
        return self._dataset is loader.dataset

    def _find_replayed(
        self, call: CallKey, loader: RankLoader, epochs: int | None
    ) -> tuple[PositionState, int]:
        """The state, and the number of saved calls left to replay, including this one."""
        if self._calls:
            return self.state, self._replay.calls if self._replay else 0
        state = self.state
        if not state.first_call:
            state = _upgrade_format_1(state, call, loader, epochs)
        starts_from_top = state.first_call and state.first_call.matches(call)
        if not starts_from_top or self.inspector.loops_over_remainder():
            return self.state, 0
        if state.calls > bool(state.source) and self.inspector.may_loop_over_remainder():
            raise ConfigError(
                "It is unclear whether the loop around batches() is over all epochs or the "
                "remaining ones, as its function is passed a number minus the run's progress. "
                "Loop over range(engine.epoch_count, epochs), with the epochs of the whole run."
            )
        return state, state.calls

    def _check_data(self, loader: RankLoader, start: int) -> None:
        if start and loader.is_iterator and self._dataset is loader.dataset:
            raise ConfigError(
                "An iterator cannot be rewound to where the last call stopped. Continue with the "
                "object that batches() returned, or give it a dataset that can be iterated again."
            )
        if self.is_restored and self.state.source and not self._continues_call(loader):
            warnings.warn(
                f"The checkpoint was in the middle of {self.state.source}, and batches() has been "
                f"given {loader.source}. So it begins a new epoch.",
                stacklevel=script_level(),
            )

    def _log_start(self, call: CallKey, replayed: int, is_finished: bool) -> None:
        first = self.state.first_call
        if replayed and is_finished and self.logs:
            log.warning(
                "batches() skips the %d epoch(s) that the checkpoint has finished. To train "
                "further, raise the epochs. Code between epochs runs again, on the "
                "loaded weights and without its saves and edits, unless the loop is over "
                "range(engine.epoch_count, epochs).",
                self.finished_epochs,
            )
        elif first and first.location == call.location and not first.matches(call) and self.logs:
            log.warning("batches() has different data than the saved run began with.")


def _upgrade_format_1(
    state: PositionState, call: CallKey, loader: RankLoader, epochs: int | None
) -> PositionState:
    """Format 1 counted only epochs. Assumes that they came from calls like this one."""
    earlier = state.epochs - (state.epochs_of_call + 1 if state.source else 0)
    indices = [part for part in call.location if isinstance(part, int)]
    is_countable = loader.is_map_style and not state.source
    fits = not is_countable or state.batches == earlier * loader.count_batches(0)
    if not (earlier and fits and state.source in ("", loader.source)):
        return state
    if indices and epochs and indices[-1] < earlier // epochs:
        done = state.epochs_of_call if state.source else epochs
        calls = earlier // epochs + bool(state.source)
        return replace(state, calls=calls, epochs_of_call=done, first_call=call)
    if not call.location and not state.source:
        return replace(state, calls=1, epochs_of_call=earlier, first_call=call)
    return state


def record_step() -> None:
    job.state(_OptimizerSteps).count += 1
