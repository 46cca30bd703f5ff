"""Views of samples: without those that are held out, and mixed by weight. None needs a table."""

import bisect
import itertools
import math
import random
from collections.abc import Sequence
from typing import Protocol

from shoal.errors import ConfigError
from shoal.recipes.datasets.samples import Sample


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Sample: ...
    def length(self, index: int) -> int: ...


class Part:
    """A source's samples: those that are `listed`, or else all but them."""

    def __init__(self, samples: Dataset, listed: list[int], is_listed: bool) -> None:
        self.samples, self._listed, self._is_listed = samples, listed, is_listed
        self._kept_before = [index - number for number, index in enumerate(listed)]

    def __len__(self) -> int:
        return len(self._listed) if self._is_listed else len(self.samples) - len(self._listed)

    def locate(self, index: int) -> int:
        if self._is_listed:
            return self._listed[index]
        return index + bisect.bisect_right(self._kept_before, index)


class Mixture:
    """With weights, sources repeat so that an epoch has those shares, and every sample."""

    def __init__(self, parts: Sequence[Part], weights: Sequence[float] | None = None) -> None:
        self._parts, self.counts = parts, list(map(len, parts))
        if weights:
            scale = max(count / weight for count, weight in zip(self.counts, weights, strict=True))
            self.counts = [math.ceil(round(weight * scale, 6)) for weight in weights]
        self._starts = [0, *itertools.accumulate(self.counts)]
        self.lengths = _Lengths(self)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Sample:
        samples, inner = self.locate(index)
        return samples[inner]._replace(number=index)

    def locate(self, index: int) -> tuple[Dataset, int]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = bisect.bisect_right(self._starts, index) - 1
        part, slot = self._parts[number], index - self._starts[number]
        return part.samples, part.locate(slot * len(part) // self.counts[number])


class _Lengths:
    def __init__(self, mixture: Mixture) -> None:
        self._mixture = mixture

    def __len__(self) -> int:
        return len(self._mixture)

    def __getitem__(self, index: int) -> int:
        samples, inner = self._mixture.locate(index)
        return samples.length(inner)


def split(
    sources: Sequence[Dataset], weights: Sequence[float] | None, held_out: int, seed: int
) -> tuple[Mixture, Mixture]:
    """The samples to train on, and those held out, which no repeat brings back."""
    starts = [0, *itertools.accumulate(map(len, sources))]
    aside = sorted(random.Random(seed).sample(range(starts[-1]), min(held_out, starts[-1])))
    lists = [[i - a for i in aside if a <= i < b] for a, b in itertools.pairwise(starts)]
    kept, held = (
        [Part(source, listed, is_listed) for source, listed in zip(sources, lists, strict=True)]
        for is_listed in (False, True)
    )
    if not all(map(len, kept)):
        of_one = " in a source" * (len(kept) > 1)
        raise ConfigError(
            f"--eval-samples {held_out} leaves nothing to train on{of_one}, as the data makes "
            f"{starts[-1]} samples. Lower it, or give more data."
        )
    return Mixture(kept, weights), Mixture(held)
