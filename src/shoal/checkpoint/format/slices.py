"""Maps between a checkpoint's full tensors and a rank's slices or channels-last weights."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from shoal.checkpoint.format.stored import WINDOW, StoredTensor, allocate, count_before
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.layout.slices import Box, Slicing

Chunks = Callable[[], Iterable[Tensor]]


def as_boxes(slicing: Slicing, run: range, chunks: Chunks) -> Iterator[tuple[Box, range, Chunks]]:
    """Splits a run of this rank's slice into a run of each box that it covers of the full one."""
    for outer, inner in slicing.boxes():
        if own := range(*(count_before(at, inner, slicing.shape) for at in (run.start, run.stop))):
            yield outer, own, partial(_select, chunks, run.start, inner, slicing.shape)


def _select(chunks: Chunks, start: int, box: Box, shape: tuple[int, ...]) -> Iterator[Tensor]:
    for chunk in (each for whole in chunks() for each in whole.split(WINDOW)):
        if box.shape != shape:
            places = torch.arange(start, start + len(chunk), device=chunk.device)
            inside = torch.ones_like(places, dtype=torch.bool)
            for axis in (axis for axis in range(len(shape)) if box.shape[axis] != shape[axis]):
                along = places // math.prod(shape[axis + 1 :]) % shape[axis] - box.offset[axis]
                inside &= (along >= 0) & (along < box.shape[axis])
        start += len(chunk)
        yield chunk if box.shape == shape else chunk[inside]


def local_slice(stored: StoredTensor, slicing: Slicing) -> StoredTensor:
    """This rank's slice. A tensor of another shape, such as a step count, is returned unchanged."""
    if stored.shape != slicing.full_shape or slicing.shape == slicing.full_shape:
        return stored
    return StoredTensor.in_one_piece(stored.dtype, slicing.shape, _Rows(stored, slicing))


def in_memory_order(stored: StoredTensor, spec: ParameterSpec) -> StoredTensor:
    """For a channels-last parameter. A tensor of another shape is returned unchanged."""
    if stored.shape != spec.shape:
        return stored
    return StoredTensor.in_one_piece(stored.dtype, stored.shape, _Permuted(stored, spec))


class _Permuted:
    def __init__(self, stored: StoredTensor, spec: ParameterSpec) -> None:
        self._stored, self._spec = stored, spec

    def verify(self, span: range) -> None:
        self._stored.verify()

    def read(self, start: int, out: Tensor) -> None:
        out.copy_(self._spec.flatten(self._stored.read())[start : start + len(out)])


class _Rows:
    """A slice's storage. It reads the full tensor's rows that the slice crosses, in windows."""

    def __init__(self, stored: StoredTensor, slicing: Slicing) -> None:
        self._stored, self._slicing = stored, slicing
        self._full, self._local = math.prod(stored.shape[1:]), math.prod(slicing.shape[1:])

    def verify(self, span: range) -> None:
        for _, full in self._windows(span):
            self._stored.verify(full)

    def read(self, start: int, out: Tensor) -> None:
        for first, full in self._windows(range(start, start + len(out))):
            self._stored.read_into(full, rows := allocate(len(full), out.dtype))
            values = self._slicing.take(rows.view(-1, *self._stored.shape[1:]), 1).reshape(-1)
            wanted = values[max(start - first, 0) : start + len(out) - first]
            out[max(first - start, 0) :][: len(wanted)] = wanted

    def _windows(self, span: range) -> Iterator[tuple[int, range]]:
        """Yields each window's start in the slice, and its span in the full tensor."""
        first, last = span.start // self._local, -(-span.stop // self._local)
        step, at = max(WINDOW // self._full, 1), 0
        for run in self._slicing.runs[0]:
            for row in range(max(first - at, 0), stop := min(last - at, len(run)), step):
                rows = run[row : min(row + step, stop)]
                span = range(rows.start * self._full, rows.stop * self._full)
                yield (at + row) * self._local, span
            at += len(run)
