"""Cuts parameters out of flat buffers, and finds the state of those that have no name."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from shoal.checkpoint.format.snapshot import SavedGroup, State
from shoal.checkpoint.format.stored import Piece, Stored, whole_box

Shape = tuple[int, ...]
EngineState = tuple[Stored, range]  # Some elements of a buffer.


def join(shape: Shape, runs: Sequence[EngineState]) -> Stored:
    """The tensor that is these runs, one after another. What is left over is padding."""
    pieces, done, size = [], 0, math.prod(shape)
    for buffer, run in runs:
        if run.stop > buffer.size or buffer.dtype != runs[0][0].dtype:
            raise ValueError("a flat buffer does not hold what it should")
        if count := min(len(run), size - done):
            (whole,) = buffer.pieces
            pieces.append(
                Piece(whole_box(shape), range(done, done + count), whole.array, run.start)
            )
            done += count
    return Stored(runs[0][0].dtype, shape, pieces)


def cut_in_turn(buffers: Sequence[Stored], shapes: Sequence[Shape]) -> list[Stored]:
    """The buffers, joined, hold one tensor after another."""
    edges = [0, *itertools.accumulate(buffer.size for buffer in buffers)]
    tensors, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        runs = [
            (buffer, range(buffer.size)[max(start - edge, 0) : max(stop - edge, 0)])
            for buffer, edge in zip(buffers, edges, strict=False)
        ]
        tensors.append(join(shape, runs))
        start = stop
    return tensors


def cut_across(buffers: Sequence[Stored], shapes: Sequence[Shape]) -> list[Stored]:
    """Each buffer holds an equal part of every tensor."""
    tensors, start = [], 0
    for shape in shapes:
        run = range(start, start := start + -(-math.prod(shape) // len(buffers)))
        tensors.append(join(shape, [(buffer, run) for buffer in buffers]))
    return tensors


def cut_state(states: Sequence[State], shapes: Sequence[Shape], cut: Any) -> list[State]:
    """From the state of each flat buffer, that of each tensor. Scalars hold for all."""
    columns = {
        name: cut([state[name] for state in states], shapes)
        if isinstance(value, Stored) and value.shape
        else [value] * len(shapes)
        for name, value in states[0].items()
    }
    return [{name: column[at] for name, column in columns.items()} for at in range(len(shapes))]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def cut_unnamed(group: SavedGroup, shapes: Sequence[Shape]) -> list[tuple[Stored | None, State]]:
    """The master and the state of parameters of these shapes. Empty if they do not fit."""
    states, masters = group.unnamed, group.masters
    if not isinstance(masters, Stored):
        places = range(len(states)) if len(shapes) == len(states) else ()
        return [(masters[at] if masters else None, states[at]) for at in places]
    if masters.size != sum(map(math.prod, shapes)):
        return []
    cut = cut_in_turn([masters], shapes), cut_state(states, shapes, cut_in_turn)
    return list(zip(*cut, strict=True))
