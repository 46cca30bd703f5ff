"""The collectives inside a split model, each with the one that its gradient needs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal.comm.mesh import Axis


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, forward: Any, backward: Any) -> Any:
        context.undo = backward
        return forward(values)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.undo(gradient), None, None


def fan_out(values: Tensor, axis: Axis) -> Tensor:
    """For values that all ranks have, and that each uses for a part of the result."""
    return _paired(values, lambda x: x.view_as(x), lambda gradient: _sum(gradient.clone(), axis))


def add_up(part: Tensor, axis: Axis) -> Tensor:
    """For a sum of which every rank then makes the same use. It may overwrite `part`."""
    if not _is_tracked(part):
        return _sum(part, axis)
    return _paired(part, lambda x: _sum(x.clone(), axis), lambda gradient: gradient)


def join(part: Tensor, dimension: int, runs: Sequence[range], axis: Axis) -> Tensor:
    """For a whole of which every rank then makes the same use."""
    ours = runs[axis.rank]

    def back(gradient: Tensor) -> Tensor:
        return gradient.narrow(dimension, ours.start, len(ours))

    return _paired(part, lambda x: _gather(x, dimension, runs, axis), back)


def keep_own(whole: Tensor, dimension: int, runs: Sequence[range], axis: Axis) -> Tensor:
    """The reverse of `join`."""
    ours = runs[axis.rank]
    return _paired(
        whole,
        lambda x: x.narrow(dimension, ours.start, len(ours)).clone(),
        lambda gradient: _gather(gradient, dimension, runs, axis),
    )


def exchange(rows: Tensor, sends: list[int], receives: list[int], axis: Axis) -> Tensor:
    """An all-to-all along the first dimension."""

    def send(values: Tensor, out: list[int], back: list[int]) -> Tensor:
        room = values.new_empty(sum(back), *values.shape[1:])
        with axis.guard():
            dist.all_to_all_single(room, values.contiguous(), back, out, axis.group)
        return room

    return _paired(rows, lambda x: send(x, sends, receives), lambda g: send(g, receives, sends))


def exchange_parts(
    parts: list[Tensor], shapes: Sequence[tuple[int, ...]], axis: Axis
) -> list[Tensor]:
    """Gives each rank its one of `parts`, and takes a tensor of each shape."""
    receives, flat = list(map(math.prod, shapes)), torch.cat([part.flatten() for part in parts])
    taken = exchange(flat, [part.numel() for part in parts], receives, axis).split(receives)
    return [each.view(shape) for each, shape in zip(taken, shapes, strict=True)]


def _is_tracked(values: Tensor) -> bool:
    return values.requires_grad and torch.is_grad_enabled()


def _paired(values: Tensor, forward: Any, backward: Any) -> Tensor:
    apply: Any = _Paired.apply
    result: Tensor = apply(values, forward, backward) if _is_tracked(values) else forward(values)
    return result


def _sum(values: Tensor, axis: Axis) -> Tensor:
    values = values.contiguous()
    with axis.guard():
        dist.all_reduce(values, group=axis.group)
    return values


def _gather(part: Tensor, dimension: int, runs: Sequence[range], axis: Axis) -> Tensor:
    shape = list(part.shape)
    shape[dimension] = len(runs[0])  # The longest. NCCL is fastest with equal parts.
    rooms = list(part.new_empty(axis.size, *shape))
    rooms[axis.rank].narrow(dimension, 0, part.shape[dimension]).copy_(part)
    with axis.guard():
        dist.all_gather(rooms, rooms[axis.rank], axis.group)
    return torch.cat(
        [r.narrow(dimension, 0, len(run)) for r, run in zip(rooms, runs, strict=True)], dimension
    )
