"""Splits flat buffers, such as DeepSpeed's, into parameters and their optimizer state."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from shoal._utils.tensors import bitwise_equal
from shoal.checkpoint.format.contents import SavedGroup
from shoal.checkpoint.format.stored import Piece, StoredTensor, allocate, whole_box, windows
from shoal.checkpoint.format.values import State

Shape = tuple[int, ...]

SAMPLE = 4096  # The elements that are compared first.


def concatenate(shape: Shape, runs: Sequence[tuple[StoredTensor, range]]) -> StoredTensor:
    """Concatenates these ranges of buffers into one tensor. Any excess is padding."""
    pieces, done, size = [], 0, math.prod(shape)
    for buffer, run in runs:
        if run.stop > buffer.size or buffer.dtype != runs[0][0].dtype:
            raise ValueError("a flat buffer does not hold what it should")
        if count := min(len(run), size - done):
            (whole,) = buffer.pieces
            span = range(done, done := done + count)
            pieces.append(Piece(whole_box(shape), span, whole.storage, run.start))
    return StoredTensor(runs[0][0].dtype, shape, pieces)


def reshape(tensor: StoredTensor, shape: Shape) -> StoredTensor:
    """For a tensor that is stored in row-major order."""
    pieces = [replace(piece, box=whole_box(shape)) for piece in tensor.pieces]
    return StoredTensor(tensor.dtype, shape, pieces)


def rounds_to(master: StoredTensor, weight: StoredTensor, most: int | None = None) -> bool:
    """Compares their first `most` elements, or all."""

    def read(tensor: StoredTensor, span: range) -> Tensor:
        tensor.read_into(span, values := allocate(len(span), weight.dtype))
        return values

    every = range(weight.size)[:most]
    return master.shape == weight.shape and all(
        bitwise_equal(read(master, span), read(weight, span))
        for span in (every[:SAMPLE], *windows(every[SAMPLE:]))
    )


def split_concatenated(
    buffers: Sequence[StoredTensor], shapes: Sequence[Shape]
) -> list[StoredTensor]:
    """For buffers that, concatenated, hold one tensor after another, as in ZeRO stages 1 and 2."""
    edges = [0, *itertools.accumulate(buffer.size for buffer in buffers)]
    tensors, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        runs = [
            (buffer, range(buffer.size)[max(start - edge, 0) : max(stop - edge, 0)])
            for buffer, edge in zip(buffers, edges, strict=False)
        ]
        tensors.append(concatenate(shape, runs))
        start = stop
    return tensors


def split_sharded(buffers: Sequence[StoredTensor], shapes: Sequence[Shape]) -> list[StoredTensor]:
    """For buffers that each hold an equal shard of every tensor, as in ZeRO stage 3."""
    tensors, start = [], 0
    for shape in shapes:
        run = range(start, start := start + -(-math.prod(shape) // len(buffers)))
        tensors.append(concatenate(shape, [(buffer, run) for buffer in buffers]))
    return tensors


def split_state(states: Sequence[State], shapes: Sequence[Shape], split: Any) -> list[State]:
    """Turns the flat buffers' optimizer states into one for each tensor. Scalars are repeated."""
    columns = {
        name: split([state[name] for state in states], shapes)
        if isinstance(value, StoredTensor) and value.shape
        else [value] * len(shapes)
        for name, value in states[0].items()
    }
    return [{name: column[at] for name, column in columns.items()} for at in range(len(shapes))]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def split_unnamed(
    group: SavedGroup, shapes: Sequence[Shape]
) -> list[tuple[StoredTensor | None, State]]:
    """The master weight and state of each parameter. Empty if the shapes do not fit the group."""
    states, masters = group.unnamed, group.masters
    if not isinstance(masters, StoredTensor):
        positions = range(len(states)) if len(shapes) == len(states) else ()
        return [(masters[at] if masters else None, states[at]) for at in positions]
    if masters.size != sum(map(math.prod, shapes)):
        return []
    split = split_concatenated([masters], shapes), split_state(states, shapes, split_concatenated)
    return list(zip(*split, strict=True))


def join_schedules(sources: Sequence[tuple[State, int, int]]) -> State:
    """A scheduler's state for new groups. Each has a state, its number of groups, and a place."""

    def joined(key: str, first: Any) -> Any:
        if key == "_schedulers":
            return [
                join_schedules([(state[key][at], count, place) for state, count, place in sources])
                for at in range(len(first))
            ]
        is_by_group = "milestones" not in key and all(
            isinstance(state.get(key), list) and len(state[key]) == count
            for state, count, _ in sources
        )
        return [state[key][place] for state, _, place in sources] if is_by_group else first

    return {key: joined(key, value) for key, value in sources[0][0].items()}
