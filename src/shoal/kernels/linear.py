"""Linear layers: plain, with LoRA, and grouped for experts."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels import ops, recomputation, reference
from shoal.kernels.autograd import as_rows, differentiate, needs_formula, reshaped
from shoal.kernels.recomputation import Recomputation

# From so many tokens a row for each feature, attention recomputes its queries, keys and values.
# That spares about a sixth of a block's activations, and adds about a twentieth to its arithmetic.
LONG_ROW = 3

# add(total, scale, overwrite) adds a weight's gradient to a sum, as `ops.addmm_` does.
AddGradient = Callable[[Tensor, float, bool], None]


class WeightProduct(torch.autograd.Function):
    """A function whose weights' gradients can go straight into sums, without being stored.

    For that, set `sinks` on its node, by edge. Backward calls a weight's with an `AddGradient`, and
    returns the gradient to autograd as usual only if the result is false.
    """


class Projection(NamedTuple):
    """`x @ weight.T + bias`. LoRA adds `scale * dropout(x) @ a.T @ b.T`."""

    weight: Tensor
    bias: Tensor | None
    a: Tensor | None = None
    b: Tensor | None = None
    dropout: Callable[[Tensor], Tensor] | None = None
    scale: float = 0.0
    weight_source: Recomputation | None = None  # If given, it is saved in place of the weight.


class _Operands(NamedTuple):
    """A projection's tensors, or something about each. `dropped` is None if it would be x."""

    weight: Any
    bias: Any
    a: Any
    b: Any
    dropped: Any


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return linears(x, [Projection(weight, bias)])[0]


def linears(x: Tensor, layers: Sequence[Projection]) -> tuple[Tensor, ...]:
    """Layers with one input. In backward they share its recomputation, and add up its gradient."""
    operands = []
    for layer in layers:
        dropped = x if layer.dropout is None else layer.dropout(x)
        operands.append(_Operands(*layer[:4], None if dropped is x else dropped))
    scales = tuple(layer.scale for layer in layers)
    source = _find_cheap_recomputation(x)
    sources = source, *(layer.weight_source for layer in layers)
    results: tuple[Tensor, ...] = _Linears.apply(x, *_flatten(operands), scales, sources)
    if source and len(layers) > 1 and _has_long_rows(x) and not any(sources[1:]):
        source = source._replace(has_product=True)
        for result, tensors, scale in zip(results, operands, scales, strict=True):
            recomputation.offer(result, source.then(partial(_project_again, scale), *tensors))
    return results


def grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    result: Tensor = _GroupedLinear.apply(x, weights, offsets, _find_cheap_recomputation(x))
    return result


def _find_cheap_recomputation(x: Tensor) -> Recomputation | None:
    found = recomputation.find(x)
    return None if found is None or found.has_product else found


def _has_long_rows(x: Tensor) -> bool:
    return x.ndim == 3 and x.shape[1] >= LONG_ROW * x.shape[2]


def _project_again(scale: float, x: Tensor, *operands: Any) -> Tensor:
    layer = _Operands(*operands)
    if torch.is_grad_enabled():
        return _linear_formula(x, *layer, scale)
    return _project(as_rows(x), layer, scale)[0]


def _flatten(layers: Sequence[_Operands]) -> list[Any]:
    """All the weights come first. Autograd has no edge for a None, so only theirs are known."""
    return [layer[i] for i in range(len(_Operands._fields)) for layer in layers]


def _unflatten(values: Sequence[Any]) -> list[_Operands]:
    count = len(values) // len(_Operands._fields)
    return [_Operands(*values[i::count]) for i in range(count)]


class _Linears(WeightProduct):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
        *tensors, ctx.scales, (source, *weight_sources) = arguments
        layers, needed = _unflatten(tensors), _unflatten(ctx.needs_input_grad[1:-2])
        rows, results, low_ranks = as_rows(x), [], []
        for layer, scale in zip(layers, ctx.scales, strict=True):
            y, low_rank = _project(rows, layer, scale)
            results.append(reshaped(y, x))
            low_ranks.append(low_rank)
        if len(layers) > 1:  # As separate nodes would, so that an unused layer gets no gradient.
            ctx.set_materialize_grads(False)
            if not ctx.needs_input_grad[0]:
                wants = zip(results, needed, strict=True)
                ctx.mark_non_differentiable(*(y for y, wanted in wants if not any(wanted)))
        needs_x = any(each.weight or each.a for each in needed)
        pairs = zip(layers, weight_sources, strict=True)
        kept = _flatten(
            [each._replace(weight=made or each.weight, bias=None) for each, made in pairs]
        )
        recomputation.save(ctx, *kept, *low_ranks, (source or x) if needs_x else None)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        *saved, x = recomputation.load(ctx)
        layers, low_ranks = _unflatten(saved[: -len(grads)]), saved[-len(grads) :]
        if (first := next((grad for grad in grads if grad is not None), None)) is None:
            return (None,) * len(ctx.needs_input_grad)
        if needs_formula(first):
            return _differentiate_linears(ctx, x, layers, grads)
        needed = _unflatten(ctx.needs_input_grad[1:-2])
        rows: Any = x if x is None else as_rows(x)
        grad_x, found = None, [_Operands(None, None, None, None, None)] * len(layers)
        for i, grad in enumerate(grads):
            if grad is None:
                continue
            grad, layer = as_rows(grad), layers[i]
            grad_low_rank = None
            if layer.a is not None:
                grad_low_rank = _product(grad, layer.b.to(grad.dtype), grad.dtype, ctx.scales[i])
                found[i] = _lora_gradients(
                    rows, layer, needed[i], low_ranks[i], grad, grad_low_rank
                )
            if ctx.needs_input_grad[0] and grad_low_rank is not None and layer.dropped is None:
                a = layer.a.to(grad.dtype)
                grad_x = ops.lora_matmul(grad, layer.weight, grad_x, grad_low_rank, a)
            elif ctx.needs_input_grad[0]:
                grad_x = ops.matmul(grad, layer.weight, grad_x)
            if needed[i].weight and not _sink(ctx, 1 + i, partial(_add_product, grad.T, rows)):
                found[i] = found[i]._replace(weight=_weight_gradient(rows, layer.weight, grad))
            if needed[i].bias:
                found[i] = found[i]._replace(bias=grad.sum(0))
        return grad_x if grad_x is None else reshaped(grad_x, first), *_flatten(found), None, None


def _project(x: Tensor, layer: _Operands, scale: float) -> tuple[Tensor, Tensor | None]:
    """Returns the result, and LoRA's scaled intermediate one."""
    if layer.a is None:
        return ops.matmul(x, layer.weight.T, layer.bias), None
    dropped = x if layer.dropped is None else as_rows(layer.dropped)
    low_rank = _product(dropped, layer.a.to(x.dtype).T, x.dtype, scale)
    return ops.lora_matmul(x, layer.weight.T, layer.bias, low_rank, layer.b.to(x.dtype).T), low_rank


def _weight_gradient(x: Tensor, weight: Tensor, grad: Tensor) -> Tensor:
    is_transposed = weight.stride(0) == 1 != weight.stride(1)
    return ops.matmul(x.T, grad, None).T if is_transposed else ops.matmul(grad.T, x, None)


def _lora_gradients(
    x: Any, layer: _Operands, needed: _Operands, low_rank: Any, grad: Tensor, grad_low_rank: Tensor
) -> _Operands:
    grad_a = grad_b = grad_dropped = None
    if needed.a:
        dropped = x if layer.dropped is None else as_rows(layer.dropped)
        grad_a = _product(grad_low_rank.T, dropped, layer.a.dtype, 1.0)
    if needed.b:  # This way round, only the small factor needs transposing.
        grad_b = _product(low_rank.T, grad, layer.b.dtype, 1.0).T
    if needed.dropped:
        rows = ops.matmul(grad_low_rank, layer.a.to(grad.dtype), None)
        grad_dropped = reshaped(rows, layer.dropped)
    return _Operands(None, None, grad_a, grad_b, grad_dropped)


def _differentiate_linears(ctx: Any, x: Any, layers: list[_Operands], grads: Sequence[Any]) -> Any:
    used = [i for i, grad in enumerate(grads) if grad is not None]

    def formula(x: Tensor, *tensors: Any) -> list[Tensor]:
        return [_linear_formula(x, *_unflatten(tensors)[i], ctx.scales[i]) for i in used]

    # Where these were not saved, no derivative depends on their values.
    weight = layers[0].weight
    shape = *grads[used[0]].shape[:-1], weight.shape[1]
    x = weight.new_zeros(shape) if x is None else x.reshape(shape)
    layers = [layer._replace(bias=weight.new_zeros(len(layer.weight))) for layer in layers]
    inputs = x, *_flatten(layers)
    return differentiate(formula, inputs, ctx.needs_input_grad, [grads[i] for i in used])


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
        ctx: Any, x: Tensor, weights: Tensor, offsets: Tensor, source: Recomputation | None
    ) -> Tensor:
        recomputation.save(
            ctx, weights, offsets, (source or x) if ctx.needs_input_grad[1] else None
        )
        return ops.grouped_matmul(x, weights.mT, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        weights, offsets, x = recomputation.load(ctx)
        needed = ctx.needs_input_grad
        if needs_formula(grad):
            x = weights.new_zeros(len(grad), weights.shape[2]) if x is None else x
            return differentiate(reference.grouped_linear, (x, weights, offsets), needed, grad)

        def add_groups(total: Tensor, scale: float, overwrite: bool) -> None:
            for part, (begin, end) in zip(total, pairwise(offsets.tolist()), strict=True):
                _add_product(grad[begin:end].T, x[begin:end], part, scale, overwrite)

        grad_x = ops.grouped_matmul(grad, weights, offsets) if needed[0] else None
        if not needed[1] or _sink(ctx, 1, add_groups):
            return grad_x, None, None, None
        return grad_x, ops.grouped_matmul_transposed(grad, x, offsets), None, None


def _sink(ctx: Any, edge: int, add: AddGradient) -> bool:
    sinks = {} if torch.compiler.is_compiling() else getattr(ctx, "sinks", {})
    return edge in sinks and bool(sinks[edge](add))


def _add_product(a: Tensor, b: Tensor, total: Tensor, scale: float, overwrite: bool) -> None:
    ops.addmm_(total, a, b, scale, overwrite, True)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    if dtype == a.dtype and scale == 1:
        return ops.matmul(a, b, None)
    result = a.new_empty(len(a), b.shape[1], dtype=dtype)
    ops.addmm_(result, a, b, scale, True, False)
    return result
