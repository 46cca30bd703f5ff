"""How far an engine has come through its data. That is the same on every rank."""

from dataclasses import dataclass, replace
from typing import Any

from shoal.data.loading import Reader

_steps = 0  # Of all engines, as one engine's batches may feed another.


@dataclass(frozen=True)
class Place:
    batches: int = 0  # Handed out in all.
    epochs: int = 0  # Begun in all.
    source: str = ""  # The data of a call that has not run to its end.
    epochs_of_call: int = 0  # How many that call has completed,
    sample: int = 0  # and how many samples of the next it has handed out.


class Position:
    def __init__(self) -> None:
        self.place = Place()
        self.dataset: Any = None  # That of the unfinished call.
        self.latest = ""  # Describes the latest batch, for ranks to compare.
        self.is_restored = False  # From a checkpoint, with no batch handed out since.
        self._before_untrained: tuple[int, Place] | None = None

    @property
    def trained_place(self) -> Place:
        """Before the batches that no step has followed yet. A checkpoint has no gradients."""
        steps, place = self._before_untrained or (None, self.place)
        return place if steps == _steps else self.place

    def is_within(self, reader: Reader) -> bool:
        """Whether a call on this data goes on from an unfinished one."""
        if self.is_restored:
            return self.place.source == reader.source
        return self.dataset is reader.dataset

    def advance(self, place: Place, dataset: Any) -> None:
        self._before_untrained = _steps, self.trained_place
        self.place, self.dataset, self.is_restored = place, dataset, False

    def finish_call(self) -> None:
        self.place = replace(self.place, source="", epochs_of_call=0, sample=0)
        self.dataset, self.is_restored = None, False

    def restore(self, place: Place) -> None:
        self.place, self.is_restored = place, True
        self.latest, self._before_untrained = "", None


def note_step() -> None:
    global _steps
    _steps += 1
