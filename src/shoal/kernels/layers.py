"""RMSNorm, gated activations, rotary embeddings and attention, as `reference.py` defines them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.kernels import ops, recomputation, reference
from shoal.kernels.autograd import as_rows, differentiate, needs_formula, reshaped
from shoal.kernels.recomputation import Recomputation, by_rows


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float, recompute: bool) -> Tensor:
    y: Tensor = _RmsNorm.apply(x, weight, eps, offset)
    if recompute:
        _offer_norm(y, x, weight, eps, offset)
    return y


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float, recompute: bool
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum."""
    y, total = _AddRmsNorm.apply(x, residual, weight, eps, offset)
    if recompute:
        _offer_norm(y, total, weight, eps, offset)
    return y, total


def _offer_norm(y: Tensor, x: Tensor, weight: Tensor, *settings: float) -> None:
    run = by_rows(ops.rms_norm, reference.rms_norm, *settings)
    recomputation.offer(y, Recomputation(run, (x, weight)))


def add(x: Tensor, residual: Tensor) -> Tensor:
    """Torch's sum, in memory from `ops.empty`. The next norm keeps it until backward."""
    result: Tensor = _Add.apply(x, residual)
    return result


def gated_activation(gate: Tensor, up: Tensor, activation: str, recompute: bool) -> Tensor:
    y: Tensor = _GatedActivation.apply(gate, up, activation)
    if recompute:
        run = by_rows(ops.gated_activation, reference.gated_activation, activation)
        recomputation.offer(y, Recomputation(run, (gate, up)))
    return y


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` get no gradient."""
    if len(cos) != len(x):
        cos, sin = (each.expand(len(x), -1, -1) for each in (cos, sin))
    result: Tensor = _Rotary.apply(x, cos, sin, False)
    if source := recomputation.find(x):
        recomputation.offer(result, source.then(partial(_rotate_again, x.shape), cos, sin))
    return result


def _rotate_again(shape: torch.Size, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.reshape(shape)
    return (
        reference.rotary(x, cos, sin) if torch.is_grad_enabled() else ops.rotary(x, cos, sin, False)
    )


def attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, scale: float, softcap: float
) -> Tensor:
    sources = [recomputation.find(each) for each in (query, key, value)]
    result: Tensor = _Attention.apply(query, key, value, ranges, scale, softcap, sources)
    return result


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = eps, offset
        return reshaped(ops.rms_norm(as_rows(x), weight, eps, offset), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return *_norm_backward(ctx, grad, None), None, None


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor) -> Tensor:
        return torch.add(x, residual, out=ops.empty(x, *x.shape))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, grad


class _AddRmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
    ) -> tuple[Tensor, Tensor]:
        results = ops.add_rms_norm(as_rows(x), as_rows(residual), weight, eps, offset)
        y, total = (reshaped(each, x) for each in results)
        ctx.save_for_backward(total, weight)
        ctx.settings = eps, offset
        return y, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_total: Tensor) -> Any:
        grad_x, grad_weight = _norm_backward(ctx, grad, grad_total)
        return grad_x, grad_x, grad_weight, None, None


def _norm_backward(ctx: Any, grad: Tensor, grad_total: Tensor | None) -> Any:
    x, weight = ctx.saved_tensors
    if not needs_formula(grad):
        added = None if grad_total is None else as_rows(grad_total)
        grads = ops.rms_norm_backward(as_rows(grad), added, as_rows(x), weight, *ctx.settings)
        return reshaped(grads[0], x), grads[1]
    needed = x.requires_grad, weight.requires_grad, False, False
    grads = differentiate(reference.rms_norm, (x, weight, *ctx.settings), needed, grad)
    return grads[0] if grad_total is None else grad_total + grads[0], grads[1]


class _GatedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return reshaped(ops.gated_activation(as_rows(gate), as_rows(up), activation), gate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        if needs_formula(grad):
            inputs = gate, up, ctx.activation
            return differentiate(reference.gated_activation, inputs, ctx.needs_input_grad, grad)
        rows = as_rows(grad), as_rows(gate), as_rows(up)
        grads = ops.gated_activation_backward(*rows, ctx.activation)
        return reshaped(grads[0], gate), reshaped(grads[1], up), None


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.is_backward = backward
        return ops.rotary(x, cos, sin, backward)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        # The map is linear, so forward and backward are each other's derivatives.
        rotate = _Rotary.apply if torch.is_grad_enabled() else ops.rotary
        cos, sin = ctx.saved_tensors
        return rotate(grad, cos, sin, not ctx.is_backward), None, None, None


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        ranges: Tensor,
        scale: float,
        softcap: float,
        sources: list[Recomputation | None],
    ) -> Tensor:
        result, logsumexp = ops.attention(query, key, value, ranges, scale, softcap)
        inputs = query, key, value
        kept = (source or each for source, each in zip(sources, inputs, strict=True))
        recomputation.save(ctx, result, logsumexp, ranges, *kept)
        ctx.settings, ctx.shapes = (scale, softcap), [each.shape for each in inputs]
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        result, logsumexp, ranges, *inputs = recomputation.load(ctx)
        if ctx.recomputations:
            inputs = list(map(torch.reshape, inputs, ctx.shapes))
        arguments = *inputs, ranges, *ctx.settings
        if needs_formula(grad):
            return differentiate(reference.attention, arguments, ctx.needs_input_grad, grad)
        return *ops.attention_backward(grad, result, logsumexp, *arguments), *[None] * 4
