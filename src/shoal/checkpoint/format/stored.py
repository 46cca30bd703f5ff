"""A tensor on disk, of which any range can be read, however it was sharded when it was saved.

Elements are numbered in row-major order. A *span* is a range of the tensor's elements, and a *run*
a range within one box of it. A *piece*, like a chunk in DCP, says which storage holds a run.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shoal._utils.formatting import describe_bytes
from shoal.errors import CheckpointError
from shoal.sharding.layout.slices import Box
from shoal.system.memory import available_memory

WINDOW = 1 << 21  # The most elements that go through a scratch buffer at a time.
_MAX_DIMENSIONS = 64
_UNCHECKED_BYTES = 64 << 20


class Storage(Protocol):
    """A flat sequence of elements in a file."""

    def verify(self, span: range) -> None: ...
    def read(self, start: int, out: Tensor) -> None: ...


@dataclass(frozen=True)
class Piece:
    box: Box
    run: range
    storage: Storage
    storage_offset: int = 0  # Where the run begins in the storage.


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """The constructor raises `ValueError` unless the pieces cover the tensor exactly once."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pieces: Sequence[Piece]

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, torch.dtype):
            raise ValueError("a tensor has no known dtype")
        _check_cover(as_shape(self.shape), self.pieces)

    @staticmethod
    def in_one_piece(dtype: torch.dtype, shape: tuple[int, ...], data: Storage) -> "StoredTensor":
        return StoredTensor(dtype, shape, [Piece(whole_box(shape), range(math.prod(shape)), data)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def verify(self, span: range | None = None) -> None:
        for piece, run, first in self._overlaps(range(self.size) if span is None else span):
            piece.storage.verify(range(first, first + len(run)))

    def read(self) -> Tensor:
        whole = allocate(self.size, self.dtype)
        self.read_into(range(self.size), whole)
        return whole.view(self.shape)

    def read_windows(self) -> Iterator[Tensor]:
        for span in windows(range(self.size)):
            self.read_into(span, values := allocate(len(span), self.dtype))
            yield values

    def read_into(self, span: range, out: Tensor) -> None:
        """`out` is flat and contiguous, and may have any dtype and device."""
        if out.dtype != self.dtype or not out.is_cpu:
            for part in windows(span):
                self.read_into(part, values := allocate(len(part), self.dtype))
                out[part.start - span.start : part.stop - span.start] = values
            return
        for piece, run, first in self._overlaps(span):
            if piece.box.shape == self.shape:
                piece.storage.read(first, out[run.start - span.start : run.stop - span.start])
                continue
            strides = _strides(self.shape)
            for box in _boxes_of(run, piece.box.shape):
                corner = zip(piece.box.offset, box.offset, strides, strict=True)
                at = sum((outer + inner) * stride for outer, inner, stride in corner) - span.start
                target = out.as_strided(box.shape, strides, out.storage_offset() + at)
                if target.is_contiguous():
                    piece.storage.read(first, target.view(-1))
                else:
                    piece.storage.read(first, values := allocate(target.numel(), self.dtype))
                    target.copy_(values.view(box.shape))
                first += target.numel()

    def _overlaps(self, span: range) -> Iterator[tuple[Piece, range, int]]:
        """Each piece's run of elements in `span`, and where that begins in its storage."""
        for piece in self.pieces if span else ():
            start, stop = span.start, span.stop
            if piece.box.shape != self.shape:
                start, stop = (count_before(at, piece.box, self.shape) for at in (start, stop))
            if run := range(max(start, piece.run.start), min(stop, piece.run.stop)):
                yield piece, run, piece.storage_offset + run.start - piece.run.start


def whole_box(shape: tuple[int, ...]) -> Box:
    return Box((0,) * len(shape), shape)


def as_count(value: object) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError(f"{value!r:.40} is not a count")
    return value


def as_shape(sizes: Sequence[object]) -> tuple[int, ...]:
    if len(sizes) > _MAX_DIMENSIONS:
        raise ValueError("a tensor has too many dimensions")
    shape = tuple(map(as_count, sizes))
    as_count(math.prod(filter(None, shape)))
    return shape


def allocate(count: int, dtype: torch.dtype) -> Tensor:
    size = count * dtype.itemsize
    if size > _UNCHECKED_BYTES and size > (available := available_memory()):
        raise CheckpointError(
            f"A tensor in the checkpoint takes {describe_bytes(size)}, and this host has "
            f"{describe_bytes(available)} of memory left."
        )
    return torch.empty(count, dtype=dtype, device="cpu")


def windows(span: range) -> Iterator[range]:
    return (span[at : at + WINDOW] for at in range(0, len(span), WINDOW))


def _strides(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[dimension + 1 :]) for dimension in range(len(shape))]


def count_before(element: int, box: Box, shape: tuple[int, ...]) -> int:
    """How many of the box's elements come before this one of the full tensor."""
    count = 0
    dimensions = zip(box.offset, box.shape, _strides(shape), _strides(box.shape), strict=True)
    for offset, size, stride, own_stride in dimensions:
        index, element = divmod(element, stride)
        count += min(max(index - offset, 0), size) * own_stride
        if not offset <= index < offset + size:
            break
    return count


def _boxes_of(run: range, shape: tuple[int, ...]) -> Iterator[Box]:
    """Splits a run into a few boxes, in order: row ends, whole rows, then row beginnings."""
    at, strides = run.start, _strides(shape)
    while at < run.stop:
        corner = tuple(at // stride % size for stride, size in zip(strides, shape, strict=True))
        axis = next(a for a, step in enumerate(strides) if not at % step and at + step <= run.stop)
        count = min((run.stop - at) // strides[axis], shape[axis] - corner[axis])
        yield Box(corner, (*[1] * axis, count, *shape[axis + 1 :]))
        at += count * strides[axis]


def _check_cover(shape: tuple[int, ...], pieces: Sequence[Piece]) -> None:
    covered: dict[Box, int] = {}
    for piece in sorted(pieces, key=lambda piece: piece.run.start):
        if not piece.run or piece.run.start != covered.get(piece.box, 0):
            raise ValueError("the pieces of a tensor overlap or leave a gap")
        covered[piece.box] = piece.run.stop
    if sum(covered.values()) != math.prod(shape):
        raise ValueError("the pieces of a tensor do not add up to it")
    active: list[Box] = []  # The earlier boxes that extend to the next box's first row.
    for box in sorted(covered, key=lambda box: box.offset):
        edges = zip(as_shape(box.offset), as_shape(box.shape), shape, strict=True)
        active = [other for other in active if other.offset[0] + other.shape[0] > box.offset[0]]
        if (
            covered[box] != math.prod(box.shape)
            or any(start + size > limit for start, size, limit in edges)
            or any(_intersect(box, other) for other in active)
        ):
            raise ValueError("the pieces of a tensor overlap or lie outside it")
        active.append(box)


def _intersect(first: Box, second: Box) -> bool:
    edges = zip(first.offset, first.shape, second.offset, second.shape, strict=True)
    return all(one < other + its and other < one + size for one, size, other, its in edges)
