"""Which slice of a full tensor a rank has, under model parallelism."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

_NOTHING = ((range(0),),)


@dataclass(frozen=True)
class Box:
    """A rectangular part of a full tensor."""

    offset: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Slicing:
    """The slice concatenates `runs` along each dimension. A fused weight has several runs."""

    full_shape: tuple[int, ...]
    runs: tuple[tuple[range, ...], ...]

    @staticmethod
    def whole(shape: tuple[int, ...]) -> "Slicing":
        return Slicing(shape, tuple((range(size),) for size in shape))

    @staticmethod
    def nothing(shape: tuple[int, ...]) -> "Slicing":
        """What a pipeline stage has of another's tensor."""
        return Slicing(shape, _NOTHING)

    def narrow(self, dimension: int, runs: tuple[range, ...]) -> "Slicing":
        return Slicing(self.full_shape, (*self.runs[:dimension], runs, *self.runs[dimension + 1 :]))

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.runs)

    def boxes(self) -> Iterator[tuple[Box, Box]]:
        """Yields each rectangular part: its box in the full tensor, and its box in the slice."""
        placed = [
            zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False)
            for runs in self.runs
        ]
        for sides in itertools.product(*placed):
            shape = tuple(len(run) for run, _ in sides)
            full, local = tuple(run.start for run, _ in sides), tuple(at for _, at in sides)
            yield Box(full, shape), Box(local, shape)

    def take(self, full: Tensor, first: int = 0) -> Tensor:
        """Slices the dimensions from `first` on. The result may be a view."""
        if self.runs == _NOTHING:
            return full.new_empty(0)
        for dimension, runs in list(enumerate(self.runs))[first:]:
            parts = [full.narrow(dimension, run.start, len(run)) for run in runs]
            full = parts[0] if len(parts) == 1 else torch.cat(parts, dimension)
        return full

    def put(self, local: Tensor, full: Tensor) -> None:
        for outer, inner in self.boxes() if local.numel() else ():
            full[_index(outer)] = local[_index(inner)]


def _index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(box.offset, box.shape, strict=True))
