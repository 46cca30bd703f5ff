"""How far an engine has come through its data. That is the same on every rank.

A script that is run again makes the same calls of `batches` from the top. After a load, those that
the saved run had finished are *replayed*: they give no batches.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoal._utils.logs import log
from shoal.data.reader import Reader
from shoal.data.replay import Replay
from shoal.data.script import Location, Script
from shoal.errors import ConfigError
from shoal.job import job


class _Steps:
    count = 0  # Of all engines, as one engine's batches may feed another.


@dataclass(frozen=True)
class Call:
    """What a call of `batches` is known by in another run."""

    location: Location
    source: str  # It and the fingerprint are empty if each round of a loop has other data.
    fingerprint: str

    @property
    def site(self) -> Location:
        """Its location without the loops' variables."""
        return [part for part in self.location if str(part).startswith("call ")]

    def is_like(self, other: "Call") -> bool:
        ours, theirs = ([part for part in call.location if part != 0] for call in (self, other))
        has_same_samples = len({self.fingerprint, other.fingerprint} - {""}) < 2
        return ours == theirs and self.source in ("", other.source) and has_same_samples


@dataclass(frozen=True)
class Place:
    batches: int = 0  # Handed out in all.
    epochs: int = 0  # Begun in all.
    source: str = ""  # The data of the latest call, unless it has run to its end.
    epochs_of_call: int = 0  # How many that call has completed,
    sample: int = 0  # and how many samples of the next it has handed out.
    split: str | None = None  # Among what that epoch's stream is split.
    calls: int = 0  # From `first_call` on. One that goes on from an unfinished one is not counted.
    first_call: Call | None = None
    saves: int = 0  # Since the latest call ran to its end,
    edits: int = 0  # and how often the weights have been edited since.


class Position:
    def __init__(self, groups: Sequence[dict[str, Any]], leads: bool) -> None:
        """`groups` are the optimizers'. Only a rank that `leads` logs."""
        self.place, self.script = Place(), Script()
        self.latest = "", ""  # The latest batch and a digest of its data, for ranks to compare.
        self.is_restored = False  # From a checkpoint, with no batch handed out since.
        self._groups, self._leads = groups, leads
        self._dataset: Any = None  # That of the unfinished call.
        self._before_untrained: tuple[int, Place] | None = None
        self._calls, self._first_call = 0, self.place.first_call  # Of this script.
        self._replay: Replay | None = None
        self._steps_before = job.state(_Steps).count
        self._fingerprinted: tuple[Any, str] = None, ""

    @property
    def trained_place(self) -> Place:
        """Before the batches that no step has followed yet. A checkpoint has no gradients."""
        steps, place = self._before_untrained or (None, self.place)
        return place if steps == job.state(_Steps).count else self.place

    @property
    def finished_epochs(self) -> int:
        return self.place.epochs - bool(self.place.source)

    def fingerprint(self, reader: Reader) -> str:
        if self._fingerprinted[0] is not reader.dataset:
            self._fingerprinted = reader.dataset, reader.fingerprint()
        return self._fingerprinted[1]

    def describe(self, reader: Reader, site: Location) -> Call:
        location = [*site, *self.script.counters()] if not self._calls else []
        return Call(location, reader.source, self.fingerprint(reader))

    def find_start(self, call: Call, reader: Reader, epochs: int | None) -> tuple[int, int] | None:
        """The epochs that it would find done and the samples of the next, or None if all."""
        place, replayed = self._find_replayed(call, reader, epochs)
        if replayed > 1:
            return None
        if replayed and not place.source:
            return place.epochs_of_call, 0
        if not self._is_within(reader):
            return 0, 0
        done = place.epochs_of_call
        return done if epochs is None else min(done, epochs - 1), place.sample

    def begin_call(
        self, call: Call, reader: Reader, epochs: int | None, is_again: bool
    ) -> tuple[int, int] | None:
        """As `find_start`. It `is_again` if the loop has loaded a checkpoint."""
        start, is_first = self.find_start(call, reader, epochs), not self._calls
        if is_first and self._replay and self._is_redrawn(call) and self._replay.has_drawn():
            raise ConfigError(
                "The dataset is not the one that the checkpoint's run began with, and the script "
                "has drawn random numbers since load() restored the generators. Make or split the "
                "dataset before load(), or give it a generator of its own."
            )
        self.place, replayed = self._find_replayed(call, reader, epochs)
        if self._replay and replayed:
            self._replay.begin_call(replayed, is_unfinished=bool(self.place.source))
        else:
            self._replay = None
        if start:
            self._check_data(reader, start[1])
        if is_first:
            self._report_start(call, replayed, start in (None, (epochs, 0)))
            self._calls = self.place.calls if replayed else 1
            self._first_call = self.place.first_call if replayed else call
        elif not (replayed or is_again or self._is_within(reader)):
            self._count_call(call)
        return start

    def advance(self, place: Place, dataset: Any) -> None:
        self._before_untrained = job.state(_Steps).count, self.trained_place
        place = replace(place, calls=self._calls, first_call=self._first_call)
        self.place, self._dataset = replace(place, saves=0, edits=0), dataset
        self.is_restored, self._replay = False, None

    def finish_call(self, epochs: int) -> None:
        if self.place.source:  # Any save that was loaded is from inside this loop.
            self._replay = None
        counts = self.place.batches, self.place.epochs
        self.place = Place(*counts, "", epochs, calls=self._calls, first_call=self._first_call)
        self._dataset, self.is_restored = None, False

    def note_save(self) -> bool:
        """Returns whether a replay leaves it out."""
        if self._calls and not self.is_restored:
            self.place = replace(self.place, saves=self.place.saves + 1)
        return bool(self._replay and self._replay.skips_save())

    def note_edit(self) -> bool:
        """Returns whether a replay leaves it out."""
        if self._calls and not self.is_restored:
            self.place = replace(self.place, edits=self.place.edits + 1)
        return bool(self._replay and self._replay.skips_edit())

    def note_load(self) -> None:
        """Calls before it with no step, as for a look at the data, are not the run's."""
        if self._groups and job.state(_Steps).count == self._steps_before and not self.is_restored:
            self.place, self._dataset, self._before_untrained, self._calls = Place(), None, None, 0

    def restore(self, place: Place) -> None:
        """Once the optimizers and generators are as they were saved."""
        # A script that is under way does not start over.
        self._replay = None if self._calls else Replay(self._groups, place.saves, place.edits)
        self.place, self.is_restored = place, True
        self.latest, self._before_untrained = ("", ""), None

    def _count_call(self, call: Call) -> None:
        self._calls, first = self._calls + 1, self._first_call
        if first and first.location and not first.is_like(replace(call, location=first.location)):
            self._first_call = Call(first.location, "", "")

    def _is_redrawn(self, call: Call) -> bool:
        """Whether the run's first call has as many samples again, but other ones."""
        first = self.place.first_call
        if not first or first.site != call.site:
            return False
        if first.is_like(replace(call, location=first.location)):
            return False
        subset, _, whole = call.source.rpartition(" of ")
        is_second_round = first.location != call.location and self.place.calls < 2
        may_be_new_each_round = is_second_round and not subset
        return first.source.rpartition(" of ")[2] == whole and not may_be_new_each_round

    def _is_within(self, reader: Reader) -> bool:
        """Whether a call on this data goes on from an unfinished one."""
        if self.is_restored:
            return self.place.source == reader.source
        return self._dataset is reader.dataset

    def _find_replayed(self, call: Call, reader: Reader, epochs: int | None) -> tuple[Place, int]:
        """The place, and how many of its calls the script has yet to make, with this one."""
        if self._calls:
            return self.place, self._replay.calls if self._replay else 0
        place = (
            self.place if self.place.first_call else _count_calls(self.place, call, reader, epochs)
        )
        is_from_the_top = place.first_call and place.first_call.is_like(call)
        if not is_from_the_top or self.script.counts_what_is_left():
            return self.place, 0
        if place.calls > bool(place.source) and self.script.may_count_what_is_left():
            raise ConfigError(
                "It is unclear whether the loop around batches() is over all epochs or those that "
                "are left, as its function is passed a number less the run's progress. Loop "
                "over range(engine.epoch_count, epochs), with the epochs of the whole run."
            )
        return place, place.calls

    def _check_data(self, reader: Reader, start: int) -> None:
        if start and reader.is_used_up_by_reading and self._dataset is reader.dataset:
            raise ConfigError(
                "An iterator cannot be read again up to where the last call stopped. Keep what "
                "batches() returned and go on with that, or give it a dataset that can start over."
            )
        if self.is_restored and self.place.source and not self._is_within(reader):
            warnings.warn(
                f"The checkpoint was in the middle of {self.place.source}, and batches() has been "
                f"given {reader.source}. So it begins a new epoch.",
                stacklevel=6,
            )

    def _report_start(self, call: Call, replayed: int, is_finished: bool) -> None:
        first = self.place.first_call
        if replayed and is_finished and self._leads:
            log.warning(
                "batches() passes over the %d epoch(s) that the checkpoint has finished. To train "
                "on after the last, raise the epochs. Code between epochs runs again, on the "
                "loaded weights and without its saves and edits, unless the loop is over "
                "range(engine.epoch_count, epochs).",
                self.finished_epochs,
            )
        elif first and first.location == call.location and not first.is_like(call) and self._leads:
            log.warning("batches() has other data than the checkpoint's run began with.")


def _count_calls(place: Place, call: Call, reader: Reader, epochs: int | None) -> Place:
    """Format 1 counted only epochs. They are taken to be those of calls like this one."""
    earlier = place.epochs - (place.epochs_of_call + 1 if place.source else 0)
    counters = [part for part in call.location if isinstance(part, int)]
    fits = not reader.indexed or place.source or place.batches == earlier * reader.count_batches(0)
    if not (earlier and fits and place.source in ("", reader.source)):
        return place
    if counters and epochs and counters[-1] < earlier // epochs:
        done = place.epochs_of_call if place.source else epochs
        calls = earlier // epochs + bool(place.source)
        return replace(place, calls=calls, epochs_of_call=done, first_call=call)
    if not call.location and not place.source:
        return replace(place, calls=1, epochs_of_call=earlier, first_call=call)
    return place


def note_step() -> None:
    job.state(_Steps).count += 1
