"""How far an engine has come through its data. That is the same on every rank.

A script that is run again makes the same calls of `batches` from the top. After a load, those that
the saved run had finished are *replayed*: they give no batches.
"""

import copy
import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shoal.data import seeds
from shoal.data.loading import Reader
from shoal.data.script import Location, Script
from shoal.errors import ConfigError

_log = logging.getLogger("shoal")
_steps = 0  # Of all engines, as one engine's batches may feed another.


@dataclass(frozen=True)
class Call:
    """What a call of `batches` is known by in another run."""

    location: Location
    source: str  # It and the fingerprint are empty if each round of a loop has other data.
    fingerprint: str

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
        self._replayed: int | None = None  # The calls yet to be, once the first has been made.
        self._calls, self._first_call = 0, self.place.first_call
        self._bookmark: _Bookmark | None = None
        self._saves_made = self._edits_made = 0  # After the last call, and yet to be replayed.
        self._steps_before = _steps
        self._fingerprinted: tuple[Any, str] = None, ""

    @property
    def trained_place(self) -> Place:
        """Before the batches that no step has followed yet. A checkpoint has no gradients."""
        steps, place = self._before_untrained or (None, self.place)
        return place if steps == _steps else self.place

    @property
    def finished_epochs(self) -> int:
        return self.place.epochs - bool(self.place.source)

    def fingerprint(self, reader: Reader) -> str:
        if self._fingerprinted[0] is not reader.dataset:
            self._fingerprinted = reader.dataset, reader.fingerprint()
        return self._fingerprinted[1]

    def describe(self, reader: Reader, site: Location) -> Call:
        location = [*site, *self.script.counters()] if self._replayed is None else []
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
        start, is_first = self.find_start(call, reader, epochs), self._replayed is None
        self.place, replayed = self._find_replayed(call, reader, epochs)
        self._replayed = max(replayed - 1, 0)
        if is_first:
            self._report_start(call, replayed, start == (epochs, 0) or start is None)
        if self._bookmark and (not replayed or (is_first and start and self.place.source)):
            self._bookmark = None
        elif self._bookmark:
            self._bookmark.note_replay()
            if replayed == 1:
                self._bookmark.go_back()
        if start:
            self._check_data(reader, start[1])
        if is_first:
            self._calls = self.place.calls if replayed else 1
            self._first_call = self.place.first_call if replayed else call
        elif not (replayed or is_again or self._is_within(reader)):
            self._calls += 1
            first = self._first_call
            if (
                first
                and first.location
                and not first.is_like(replace(call, location=first.location))
            ):
                self._first_call = Call(first.location, "", "")
        if replayed == 1 and not self.place.source:
            self._saves_made, self._edits_made = self.place.saves, self.place.edits
        return start

    def advance(self, place: Place, dataset: Any) -> None:
        self._before_untrained = _steps, self.trained_place
        self.place = replace(
            place, calls=self._calls, first_call=self._first_call, saves=0, edits=0
        )
        self._dataset, self._saves_made, self._edits_made = dataset, 0, 0
        self.is_restored, self._bookmark = False, None

    def finish_call(self, epochs: int) -> None:
        if self.place.source:  # The save was made inside this loop.
            self._bookmark = None
        counts = self.place.batches, self.place.epochs
        self.place = Place(*counts, "", epochs, calls=self._calls, first_call=self._first_call)
        self._dataset, self.is_restored = None, False

    def note_save(self) -> bool:
        """Returns whether the saved run made this save, and with other weights than today's."""
        if self._replayed:
            return True
        if self._bookmark and self._saves_made:
            self._bookmark.go_back()
        self._saves_made = max(self._saves_made - 1, 0)
        self.place = replace(self.place, saves=self.place.saves + 1)
        return self._edits_made > 0 and self._saves_made > 0

    def note_edit(self) -> bool:
        """Returns whether the saved run made this edit, so that the weights have it already."""
        if self._replayed:
            return True
        is_made, self._edits_made = self._edits_made > 0, max(self._edits_made - 1, 0)
        self.place = replace(self.place, edits=self.place.edits + 1)
        return is_made

    def note_load(self) -> None:
        """Calls before it with no step, as for a look at the data, are not the run's."""
        if self._groups and _steps == self._steps_before and not self.is_restored:
            self.place, self._dataset, self._replayed = Place(), None, None
            self._before_untrained = None

    def restore(self, place: Place) -> None:
        """Once the optimizers and generators are as they were saved."""
        if self._replayed is None:
            self._bookmark = _Bookmark(self._groups)
        else:  # The script is under way, and does not start over.
            self._replayed, self._bookmark = 0, None
        self._saves_made = self._edits_made = 0
        self.place, self.is_restored = place, True
        self.latest, self._before_untrained = ("", ""), None

    def _is_within(self, reader: Reader) -> bool:
        """Whether a call on this data goes on from an unfinished one."""
        if self.is_restored:
            return self.place.source == reader.source
        return self._dataset is reader.dataset

    def _find_replayed(self, call: Call, reader: Reader, epochs: int | None) -> tuple[Place, int]:
        """The place, and how many of its calls the script has yet to make, with this one."""
        if self._replayed is not None:
            return self.place, self._replayed
        place = (
            self.place if self.place.first_call else _count_calls(self.place, call, reader, epochs)
        )
        is_from_the_top = place.first_call and place.first_call.is_like(call)
        is_from_the_top = is_from_the_top and not self.script.counts_what_is_left()
        return (place, place.calls) if is_from_the_top else (self.place, 0)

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
            _log.warning(
                "batches() passes over the %d epoch(s) that the checkpoint has finished. To train "
                "on after the last, raise the epochs. Code between epochs runs again, on the "
                "loaded weights, unless the loop is over range(engine.epoch_count, epochs).",
                self.finished_epochs,
            )
        elif first and first.location == call.location and not first.is_like(call) and self._leads:
            _log.warning("batches() has other data than the checkpoint's run began with.")


class _Bookmark:
    """What the script may change again between replayed calls, as by stepping a scheduler."""

    def __init__(self, groups: Sequence[dict[str, Any]]) -> None:
        self._groups, self._generators = groups, dict(seeds.generator_states())
        self._saved = self._read()
        self._before: list[dict[str, Any]] | None = None

    def note_replay(self) -> None:
        """What the script changed before the first is its own choice."""
        self._before = self._before or self._read()

    def go_back(self) -> None:
        seeds.set_generator_states(self._generators)
        for group, before, saved in zip(
            self._groups, self._before or (), self._saved, strict=False
        ):
            changed = (key for key in saved if repr(group.get(key)) != repr(before.get(key)))
            group.update({key: copy.deepcopy(saved[key]) for key in changed})

    def _read(self) -> list[dict[str, Any]]:
        return [
            {key: copy.deepcopy(value) for key, value in group.items() if key != "params"}
            for group in self._groups
        ]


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
    global _steps
    _steps += 1
