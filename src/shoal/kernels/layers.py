"""RMSNorm, gated activations, rotary embeddings and attention, as `reference.py` defines them."""

from typing import Any

import torch
from torch import Tensor

from shoal.kernels import ops, reference
from shoal.kernels.autograd import (
    as_rows,
    differentiate,
    needs_formula,
    offer_recomputation,
    reshaped,
)


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    y = _RmsNorm.apply(x, weight, eps, offset)
    return offer_recomputation(y, ops.rms_norm, reference.rms_norm, (x, weight), (eps, offset))


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum."""
    y, total = _AddRmsNorm.apply(x, residual, weight, eps, offset)
    offer_recomputation(y, ops.rms_norm, reference.rms_norm, (total, weight), (eps, offset))
    return y, total


def add(x: Tensor, residual: Tensor) -> Tensor:
    """Torch's sum, in memory from `ops.empty`. The next norm keeps it until backward."""
    result: Tensor = _Add.apply(x, residual)
    return result


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    y, formula = _GatedActivation.apply(gate, up, activation), reference.gated_activation
    return offer_recomputation(y, ops.gated_activation, formula, (gate, up), (activation,))


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`cos` and `sin` get no gradient."""
    if len(cos) != len(x):
        cos, sin = (each.expand(len(x), -1, -1) for each in (cos, sin))
    result: Tensor = _Rotary.apply(x, cos, sin, False)
    return result


def attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, scale: float, softcap: float
) -> Tensor:
    result: Tensor = _Attention.apply(query, key, value, ranges, scale, softcap)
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
    ) -> Tensor:
        result, logsumexp = ops.attention(query, key, value, ranges, scale, softcap)
        ctx.save_for_backward(result, logsumexp, query, key, value, ranges)
        ctx.settings = scale, softcap
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = *ctx.saved_tensors, *ctx.settings
        if needs_formula(grad):
            return differentiate(reference.attention, saved[2:], ctx.needs_input_grad, grad)
        return *ops.attention_backward(grad, *saved), None, None, None
