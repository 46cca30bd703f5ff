"""Collectives that autograd can differentiate, named as in Megatron-LM's `mappings.py`.

Inside a *region* each rank computes a part of the values. Outside it all ranks have the same.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._utils.torch_internals import ORDERED_EFFECT
from shoal.comm.mesh import Axis, find_axis


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, forward: Any, backward: Any) -> Any:
        ctx.backward_collective = backward
        return forward(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return ctx.backward_collective(grad), None, None


def copy_to_region(values: Tensor, axis: Axis) -> Tensor:
    """Forward: identity. Backward: all-reduce."""
    return _apply(values, lambda x: x.view_as(x), lambda grad: _all_reduce(grad.clone(), axis))


def reduce_from_region(part: Tensor, axis: Axis) -> Tensor:
    """Forward: all-reduce, which may overwrite `part`. Backward: identity."""
    if not _is_tracked(part):
        return _all_reduce(part, axis)
    return _apply(part, lambda x: _all_reduce(x.clone(), axis), lambda grad: grad)


def gather_from_region(part: Tensor, dim: int, ranges: Sequence[range], axis: Axis) -> Tensor:
    """Forward: all-gather along `dim`. Backward: keeps this rank's range."""
    own = ranges[axis.rank]
    return _apply(
        part,
        lambda x: _all_gather(x, dim, ranges, axis),
        lambda grad: grad.narrow(dim, own.start, len(own)),
    )


def scatter_to_region(full: Tensor, dim: int, ranges: Sequence[range], axis: Axis) -> Tensor:
    """Forward: keeps this rank's range of `dim`. Backward: all-gather."""
    own = ranges[axis.rank]
    return _apply(
        full,
        lambda x: x.narrow(dim, own.start, len(own)).clone(),
        lambda grad: _all_gather(grad, dim, ranges, axis),
    )


def all_to_all(rows: Tensor, sends: list[int], receives: list[int], axis: Axis) -> Tensor:
    """Forward: all-to-all with these row counts per rank. Backward: the reverse all-to-all."""

    def send(values: Tensor, out: list[int], back: list[int]) -> Tensor:
        received = values.new_empty(sum(back), *values.shape[1:])
        with axis.guard():
            dist.all_to_all_single(received, values.contiguous(), back, out, axis.group)
        return received

    return _apply(rows, lambda x: send(x, sends, receives), lambda g: send(g, receives, sends))


def _is_tracked(values: Tensor) -> bool:
    return values.requires_grad and torch.is_grad_enabled()


def _apply(values: Tensor, forward: Any, backward: Any) -> Tensor:
    apply: Any = _Collective.apply
    result: Tensor = apply(values, forward, backward) if _is_tracked(values) else forward(values)
    return result


def _all_reduce(values: Tensor, axis: Axis) -> Tensor:
    if torch.compiler.is_compiling():
        return cast(Tensor, _all_reduce_op(values, axis.name))
    return _all_reduce_in_place(values, axis)


def _all_reduce_in_place(values: Tensor, axis: Axis) -> Tensor:
    values = values.contiguous()
    with axis.guard():
        dist.all_reduce(values, group=axis.group)
    return values


def _all_gather(part: Tensor, dim: int, ranges: Sequence[range], axis: Axis) -> Tensor:
    lengths = [span.stop - span.start for span in ranges]
    if torch.compiler.is_compiling():
        return cast(Tensor, _all_gather_op(part, dim, lengths, axis.name))
    return _all_gather_parts(part, dim, lengths, axis)


def _all_gather_parts(part: Tensor, dim: int, lengths: list[int], axis: Axis) -> Tensor:
    shape = list(part.shape)
    shape[dim] = lengths[0]  # The longest. NCCL is fastest with equal parts.
    buffers = list(part.new_empty(axis.size, *shape))
    buffers[axis.rank].narrow(dim, 0, part.shape[dim]).copy_(part)
    with axis.guard():
        dist.all_gather(buffers, buffers[axis.rank], axis.group)
    parts = [each.narrow(dim, 0, length) for each, length in zip(buffers, lengths, strict=True)]
    return torch.cat(parts, dim)


# In a compiled graph the collectives are operators. Ranks with uneven slices compile different
# graphs, so the compiler must keep each call, in its place among the others.


@torch.library.custom_op("shoal::axis_all_reduce", mutates_args=())
def _all_reduce_op(values: Tensor, axis: str) -> Tensor:
    return _all_reduce_in_place(
        values.clone(memory_format=torch.contiguous_format), find_axis(axis)
    )


@torch.library.custom_op("shoal::axis_all_gather", mutates_args=())
def _all_gather_op(part: Tensor, dim: int, lengths: list[int], axis: str) -> Tensor:
    return _all_gather_parts(part, dim, lengths, find_axis(axis))


@_all_gather_op.register_fake
def _(part: Tensor, dim: int, lengths: list[int], axis: str) -> Tensor:
    shape = list(part.shape)
    shape[dim] = sum(lengths)
    return part.new_empty(shape)


_all_reduce_op.register_fake(lambda values, axis: values.new_empty(values.shape))
_all_reduce_op.register_effect(ORDERED_EFFECT)
_all_gather_op.register_effect(ORDERED_EFFECT)
