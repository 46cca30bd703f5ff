"""Small collectives over a channel: metrics and buffers, never weights or gradients."""

import functools
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_by_rank
from shoal.comm.control.channel import Channel
from shoal.errors import MismatchError, ShoalError

REDUCTIONS = ("sum", "mean", "max", "min")


def as_number(rule: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() == 1:
        return float(value.item())
    if (
        not isinstance(value, Tensor)
        and hasattr(value, "__float__")
        and not getattr(value, "ndim", 0)
    ):
        return float(value)
    raise ShoalError(f"{rule}, not a {type(value).__name__}.")


def exact_sum(values: Iterable[float]) -> float:
    """The sum, rounded once, so that neither order nor grouping changes a bit of it."""
    terms = list(values)
    try:
        return math.fsum(terms)
    except (OverflowError, ValueError):  # It refuses what plain addition calls inf or nan.
        return sum(terms)


def all_reduce(channel: Channel, value: float | Tensor, op: str, stride: int) -> float | Tensor:
    """Sums and means count only one rank in `stride`, as the others have the same samples."""
    counted = slice(None, None, stride if op in ("sum", "mean") else 1)
    if isinstance(value, Tensor):
        everyones = channel.all_gather(_describe(value))
    else:
        everyones = channel.all_gather(int(value) if isinstance(value, Integral) else float(value))
    kinds = [kind for kind in everyones if isinstance(kind, list)]
    if not kinds:
        return _reduce_numbers(everyones[counted], op)
    if any(kind != kinds[0] for kind in kinds):
        rows = (f"{k[0]} of shape {tuple(k[1])}" if k in kinds else "a number" for k in everyones)
        raise MismatchError(
            f"all_reduce() needs one dtype and shape on all ranks:\n{describe_by_rank(rows)}"
        )
    # A rank that had no batches still holds the plain 0 that its running total began as.
    payloads = channel.gather_bytes(_to_bytes(value) if isinstance(value, Tensor) else b"")
    tensors = [
        _from_bytes(payload, kind) if isinstance(kind, list) else torch.tensor(kind)
        for kind, payload in zip(everyones, payloads, strict=True)
    ]
    result = _reduce_tensors(tensors[counted], op, like=tensors[everyones.index(kinds[0])])
    return result.to(value.device) if isinstance(value, Tensor) else result


def copy_from_rank_zero(channel: Channel, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies of rank 0's tensors. Those of the other ranks are not read."""
    return copy_from_rank(channel, 0, tensors)


def copy_from_rank(channel: Channel, source: int, tensors: Sequence[Tensor]) -> list[Tensor]:
    ours = tensors if channel.rank == source else []
    kinds = channel.all_gather([_describe(tensor) for tensor in ours])[source]
    return [
        _from_bytes(channel.gather_bytes(_to_bytes(ours[i]) if ours else b"")[source], kind)
        for i, kind in enumerate(kinds)
    ]


def concatenate(channel: Channel, part: Tensor | None) -> Tensor | None:
    """The ranks' flat tensors, in their order. None if no rank has one."""
    kinds = channel.all_gather(None if part is None else _describe(part))
    payloads = channel.gather_bytes(b"" if part is None else _to_bytes(part))
    parts = [_from_bytes(data, kind) for data, kind in zip(payloads, kinds, strict=True) if kind]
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


def _describe(tensor: Tensor) -> list[object]:
    return [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]


def _to_bytes(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach().to_dense())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def _from_bytes(payload: bytes, kind: list[object]) -> Tensor:
    dtype, shape = getattr(torch, str(kind[0])), kind[1]
    assert isinstance(shape, list)
    if not payload:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(bytearray(payload), dtype=dtype).view(shape).clone()
