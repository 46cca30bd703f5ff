"""Linear layers: plain, with LoRA, and grouped for experts."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels import ops, reference
from shoal.kernels.autograd import (
    Recomputation,
    as_rows,
    differentiate,
    find_recomputation,
    needs_formula,
    reshaped,
)

# add(total, scale, overwrite) adds a weight's gradient to a sum, as `ops.addmm_` does.
AddGradient = Callable[[Tensor, float, bool], None]
WEIGHT_EDGE = 1  # The weight's place among the inputs of a `WeightProduct`.


class WeightProduct(torch.autograd.Function):
    """A function whose weight's gradient can go straight into a sum, without being stored.

    For that, set `sink` on its node. Backward calls it with an `AddGradient`, and returns the
    gradient to autograd as usual only if the result is false.
    """


class Lora(NamedTuple):
    """Adds `scale * dropped @ a.T @ b.T`. Without dropout, `dropped` is None and stands for x."""

    a: Tensor | None = None
    b: Tensor | None = None
    dropped: Tensor | None = None
    scale: float = 0.0


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, lora: Lora | None = None) -> Tensor:
    a, b, dropped, scale = lora or Lora()
    dropped = None if dropped is None else as_rows(dropped)
    rows = _Linear.apply(as_rows(x), weight, bias, a, b, dropped, scale, find_recomputation(x))
    result: Tensor = rows if x.ndim == 2 else reshaped(rows, *x.shape[:-1], len(weight))
    return result


def grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    result: Tensor = _GroupedLinear.apply(x, weights, offsets, find_recomputation(x))
    return result


class _Linear(WeightProduct):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor | None,
        b: Tensor | None,
        dropped: Tensor | None,
        scale: float,
        recomputation: Recomputation | None,
    ) -> Tensor:
        y, low_rank = ops.matmul(x, weight.T, bias), None
        if a is not None and b is not None:
            low_rank = ops.matmul(x if dropped is None else dropped, a.to(x.dtype).T, None)
            ops.addmm_(y, low_rank, b.to(x.dtype).T, scale, False, False)
        ctx.scale, needed = scale, ctx.needs_input_grad
        needs_x = needed[1] or (needed[3] and dropped is None)
        _save(ctx, (weight, a, b, dropped, low_rank), x if needs_x else None, recomputation)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weight, a, b, dropped, low_rank), x = _load(ctx, 5)
        needed, scale = ctx.needs_input_grad, ctx.scale
        if needs_formula(grad):
            # Where these were not saved, no derivative depends on their values.
            x = weight.new_zeros(len(grad), weight.shape[1]) if x is None else x
            bias = weight.new_zeros(len(weight))
            inputs = x, weight, bias, a, b, dropped, scale
            return differentiate(_linear_formula, inputs, needed, grad)
        grads: list[Tensor | None] = [None] * len(needed)
        if needed[0]:
            grads[0] = ops.matmul(grad, weight, None)
        if needed[1] and not _sink(ctx, partial(_add_product, grad.T, x)):
            is_transposed = weight.stride(0) == 1 != weight.stride(1)
            grads[1] = _product(x.T, grad).T if is_transposed else _product(grad.T, x)
        if needed[2]:
            grads[2] = grad.sum(0)
        if a is None:
            return tuple(grads)
        grad_low_rank = ops.matmul(grad, b.to(grad.dtype), None).mul_(scale)
        if needed[3]:
            grads[3] = _product(grad_low_rank.T, x if dropped is None else dropped, a.dtype)
        if needed[4]:  # This way round, only the small factor needs transposing.
            grads[4] = _product(low_rank.T, grad, b.dtype, scale).T
        if needed[5]:
            grads[5] = ops.matmul(grad_low_rank, a.to(grad.dtype), None)
        elif grads[0] is not None and dropped is None:
            ops.addmm_(grads[0], grad_low_rank, a.to(grad.dtype), 1.0, False, False)
        return tuple(grads)


def _linear_formula(
    x: Tensor, weight: Tensor, bias: Tensor, a: Any, b: Any, dropped: Tensor | None, scale: float
) -> Tensor:
    y = functional.linear(x, weight, bias)
    if a is None:
        return y
    update: Tensor = (x if dropped is None else dropped).to(a.dtype) @ a.T @ b.T
    return y + (scale * update).to(y.dtype)


class _GroupedLinear(WeightProduct):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, offsets: Tensor, recomputation: Recomputation | None
    ) -> Tensor:
        _save(ctx, (weights, offsets), x if ctx.needs_input_grad[1] else None, recomputation)
        return ops.grouped_matmul(x, weights.mT, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (weights, offsets), x = _load(ctx, 2)
        needed = ctx.needs_input_grad
        if needs_formula(grad):
            x = weights.new_zeros(len(grad), weights.shape[2]) if x is None else x
            return differentiate(reference.grouped_linear, (x, weights, offsets), needed, grad)

        def add_groups(total: Tensor, scale: float, overwrite: bool) -> None:
            for part, (begin, end) in zip(total, pairwise(offsets.tolist()), strict=True):
                _add_product(grad[begin:end].T, x[begin:end], part, scale, overwrite)

        grad_x = ops.grouped_matmul(grad, weights, offsets) if needed[0] else None
        if not needed[1] or _sink(ctx, add_groups):
            return grad_x, None, None, None
        return grad_x, ops.grouped_matmul_transposed(grad, x, offsets), None, None


def _save(
    ctx: Any, tensors: tuple[Any, ...], x: Tensor | None, recomputation: Recomputation | None
) -> None:
    if x is None or recomputation is None:
        ctx.recomputation = None
        ctx.save_for_backward(*tensors, x)
    else:
        # Only saved tensors are seen by activation checkpointing and offloading.
        ctx.recomputation = recomputation._replace(tensors=())
        ctx.save_for_backward(*tensors, *recomputation.tensors)


def _load(ctx: Any, count: int) -> tuple[Any, Any]:
    saved = ctx.saved_tensors
    x = ctx.recomputation.run(saved[count:]) if ctx.recomputation else saved[count]
    return saved[:count], x


def _sink(ctx: Any, add: AddGradient) -> bool:
    return not torch.compiler.is_compiling() and hasattr(ctx, "sink") and bool(ctx.sink(add))


def _add_product(a: Tensor, b: Tensor, total: Tensor, scale: float, overwrite: bool) -> None:
    ops.addmm_(total, a, b, scale, overwrite, True)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None, scale: float = 1.0) -> Tensor:
    if dtype is None:
        return ops.matmul(a, b, None)
    result = a.new_empty(len(a), b.shape[1], dtype=dtype)
    ops.addmm_(result, a, b, scale, True, False)
    return result
