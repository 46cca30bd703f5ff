"""Small collectives over a channel: metrics and buffers, never weights or gradients."""

import functools
import math
from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_by_rank
from shoal.comm.control.channel import Channel
from shoal.errors import MismatchError, ShoalError

REDUCTIONS = ("sum", "mean", "max", "min")


def as_number(rule: str, value: Any) -> float:
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return float(value.item())
    elif hasattr(value, "__float__") and not getattr(value, "ndim", 0):
        return float(value)
    raise ShoalError(f"{rule}, not a {type(value).__name__}.")


def exact_sum(values: Iterable[float]) -> float:
    """The sum, rounded once, so that it does not depend on the order of the terms."""
    terms = list(values)
    try:
        return math.fsum(terms)
    except (OverflowError, ValueError):  # Here plain addition gives inf or nan.
        return sum(terms)


def all_reduce(
    channel: Channel, value: float | Tensor, op: str, per_replica: Callable[[list[Any]], list[Any]]
) -> float | Tensor:
    """Sums and means count one rank of each replica, as the others have the same samples."""
    counted = per_replica if op in ("sum", "mean") else list
    if not isinstance(value, Tensor):
        value = int(value) if isinstance(value, Integral) else float(value)
    values = channel.all_gather(value)
    tensors = [each for each in values if isinstance(each, Tensor)]
    if not tensors:
        return _reduce_numbers(counted(values), op)
    if len(set(map(_describe, tensors))) > 1:
        table = describe_by_rank(map(_describe, values))
        raise MismatchError(f"all_reduce() needs one dtype and shape on all ranks:\n{table}")
    # A rank that had no batches may pass the plain 0 that its running total started at.
    terms = [torch.as_tensor(each, device="cpu") for each in counted(values)]
    result = _reduce_tensors(terms, op, like=tensors[0])
    return result.to(value.device) if isinstance(value, Tensor) else result


def concatenate(channel: Channel, part: Tensor | None) -> Tensor | None:
    """The ranks' flat tensors, joined in rank order. None if no rank has one."""
    parts = [each for each in channel.all_gather(part) if each is not None]
    return torch.cat(parts) if parts else None


def _reduce_numbers(numbers: list[float], op: str) -> float:
    if op in ("max", "min"):
        if any(number != number for number in numbers):
            return math.nan
        return max(numbers) if op == "max" else min(numbers)
    total = sum(numbers) if all(isinstance(n, int) for n in numbers) else exact_sum(numbers)
    return total / len(numbers) if op == "mean" else total


def _reduce_tensors(tensors: list[Tensor], op: str, like: Tensor) -> Tensor:
    if op in ("max", "min"):
        return functools.reduce(torch.maximum if op == "max" else torch.minimum, tensors)
    inexact = like.is_floating_point() or like.is_complex()
    wide = torch.promote_types(like.dtype, torch.float32 if inexact else torch.int64)
    total = functools.reduce(torch.add, tensors, torch.zeros_like(like, dtype=wide))
    if op == "mean":
        total = total / len(tensors)
    return total.to(like.dtype) if inexact else total


def _describe(value: float | Tensor) -> str:
    if not isinstance(value, Tensor):
        return "a number"
    return f"{str(value.dtype).removeprefix('torch.')} of shape {tuple(value.shape)}"
