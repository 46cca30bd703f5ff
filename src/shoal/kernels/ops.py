"""The kernels, as `torch.ops.shoal.*`, where profilers and `torch.compile` can see them.

Each function here checks its arguments and returns the uninitialized results. A backend's function
of the same name gets those results and then the arguments, and fills the results. All kernels
compute in fp32, and round once to the result's dtype, but a GPU's 16-bit attention also rounds
its weights. None has an autograd formula.

Results are contiguous. A backend gets arguments whose last dimension is contiguous, except for the
factors of a matrix product, where either of the last two is. Other strides are arbitrary.
"""

import importlib
import math
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import SAC_IGNORED_OPS

from shoal import _native
from shoal._utils.torch_internals import has_plain_values, is_dispatch_observed

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
BACKENDS = {"CPU": "shoal.kernels.cpu", "CUDA": "shoal.kernels.triton"}
DEVICES = tuple(key.lower() for key in BACKENDS)
LARGEST_GPU_HEAD = 256  # Features.
PLAIN = (Tensor, nn.Parameter)
_LARGE = 1 << 14  # Elements.
# Their places among the arguments.
_FACTORS = {"matmul": (0, 1), "lora_matmul": (0, 1, 3, 4), "addmm_": (1, 2), "grouped_matmul": (1,)}

F = TypeVar("F", bound=Callable[..., Any])
_LIBRARY = torch.library.Library("shoal", "DEF")


@cache
def backend(dispatch_key: str) -> ModuleType:
    return importlib.import_module(BACKENDS[dispatch_key])


def _operator(mutates: tuple[str, ...] = ()) -> Callable[[F], F]:
    """Only the first argument may be one that it `mutates`."""

    def define(allocate: F) -> F:
        factors = _FACTORS.get(name := allocate.__name__, ())

        def run(dispatch_key: str, *args: Any) -> Any:
            results = allocate(*args)
            inputs = [
                each if _has_unit_stride(each, i in factors) else each.contiguous()
                for i, each in enumerate(args)
            ]
            getattr(backend(dispatch_key), name)(*as_tuple(results), *inputs)
            if mutates:
                torch.autograd.graph.increment_version(args[0])
            return results

        schema = torch.library.infer_schema(allocate, mutates_args=mutates)
        _LIBRARY.define(name + schema)
        torch.library.register_fake(f"shoal::{name}", allocate, lib=_LIBRARY)
        for dispatch_key in BACKENDS:
            _LIBRARY.impl(name, partial(run, dispatch_key), dispatch_key)
        op = getattr(torch.ops.shoal, name).default
        if mutates:  # If a policy saved its result, the recomputation would skip the write.
            SAC_IGNORED_OPS.add(op)

        def call(*args: Any) -> Any:
            if _needs_dispatcher(args):
                return op(*args)
            return run("CPU" if args[0].is_cpu else "CUDA", *args)

        return cast(F, call)

    return define


def _needs_dispatcher(args: tuple[Any, ...]) -> bool:
    """Just after a matrix product has emptied the caches, it costs a tenth of a millisecond."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or is_dispatch_observed():
        return True
    device = args[0].device
    return device.type not in ("cpu", "cuda") or not all(
        type(each) in PLAIN and each.device == device and has_plain_values(each)
        for each in args
        if isinstance(each, Tensor)
    )


def empty(like: Tensor, *shape: int) -> Tensor:
    """A large one for the CPU comes from csrc/platform/allocator.h, and cannot be resized."""
    if type(like) in PLAIN and like.is_cpu and math.prod(shape) >= _LARGE:
        try:
            return cast(Tensor, _native.empty(like, shape))
        except MemoryError:  # Scripts that search for a batch size look for torch's own error.
            _native.release_free_blocks()
    return like.new_empty(shape)


def as_tuple(results: Any) -> tuple[Tensor, ...]:
    if isinstance(results, tuple | list):
        return tuple(results)
    return () if results is None else (results,)


def takes_as_they_are(op: Any, args: tuple[Any, ...]) -> bool:
    """Whether the backend would get these very tensors, and no contiguous copy of one."""
    factors = _FACTORS.get(op.overloadpacket.__name__, ())
    return all(_has_unit_stride(each, i in factors) for i, each in enumerate(args))


def _has_unit_stride(value: Any, is_factor: bool) -> bool:
    if not isinstance(value, Tensor):
        return True
    return _is_unit(value, -1) or (is_factor and _is_unit(value, -2))


def _is_unit(tensor: Tensor, dim: int) -> bool:
    return tensor.stride(dim) == 1 or tensor.shape[dim] == 1 or not tensor.numel()


def _expect(tensor: Tensor | None, like: Tensor, *shape: int, dtype: Any = None) -> None:
    """A backend trusts the shapes, so this keeps it from reading out of bounds."""
    dtype = dtype or like.dtype
    if like.dtype not in DTYPES:
        raise RuntimeError(f"Shoal's kernels take floats of 16 or 32 bits, not {like.dtype}.")
    if tensor is not None and (
        tensor.shape != shape or tensor.dtype != dtype or tensor.device != like.device
    ):
        raise RuntimeError(
            f"Expected a {dtype} tensor of shape {shape} on {like.device}, but got a "
            f"{tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device}."
        )


def _expect_writable(tensor: Tensor) -> None:
    if not _is_unit(tensor, -1):
        raise RuntimeError("The rows of a tensor that a kernel writes to must be contiguous.")


@_operator()
def matmul(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    """a @ b + bias, where the bias is one row or a whole matrix."""
    return empty(a, *_check_product(a, b, bias))


@_operator()
def lora_matmul(a: Tensor, b: Tensor, bias: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """Like `matmul`, plus `left @ right`, which is of low rank."""
    (rows, columns), rank = _check_product(a, b, bias), left.shape[-1]
    _expect(left, a, rows, rank)
    _expect(right, a, rank, columns)
    return empty(a, rows, columns)


def _check_product(a: Tensor, b: Tensor, bias: Tensor | None) -> tuple[int, int]:
    (rows, depth), columns = a.shape, b.shape[-1]
    _expect(b, a, depth, columns)
    if bias is not None:
        _expect(bias, a, *((rows, columns) if bias.ndim == 2 else (columns,)))
    return rows, columns


@_operator(mutates=("c",))
def addmm_(c: Tensor, a: Tensor, b: Tensor, scale: float, overwrite: bool, rounded: bool) -> None:
    """c = (0 if overwrite else c) + scale * (a @ b), where `c` is fp32 or has the factors' dtype.

    If `rounded`, the product is first rounded to the factors' dtype, as `matmul` would return it.
    """
    shape = _check_product(a, b, None)
    _expect(c, a, *shape, dtype=torch.float32 if c.dtype == torch.float32 else None)
    _expect_writable(c)


@_operator()
def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """Multiplies rows `offsets[g]` up to `offsets[g + 1]` of `a` by `b[g]`.

    The offsets ascend from 0. Rows after the last give zeros.
    """
    (rows, depth), (groups, _, columns) = a.shape, b.shape
    _expect(b, a, groups, depth, columns)
    _expect(offsets, a, groups + 1, dtype=torch.int32)
    return empty(a, rows, columns)


@_operator()
def grouped_matmul_transposed(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """For each group of rows, a[rows].T @ b[rows]. An empty group gives zeros."""
    (rows, height), width, (edges,) = a.shape, b.shape[-1], offsets.shape
    _expect(b, a, rows, width)
    _expect(offsets, a, edges, dtype=torch.int32)
    return empty(a, edges - 1, height, width)


@_operator()
def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    rows, width = x.shape
    _expect(weight, x, width)
    return empty(x, rows, width)


@_operator()
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Returns the norm of `x + residual`, and that sum. The norm is of the sum as it is rounded."""
    rows, width = x.shape
    _expect(residual, x, rows, width)
    _expect(weight, x, width)
    return empty(x, rows, width), empty(x, rows, width)


@_operator()
def rms_norm_backward(
    grad: Tensor, grad_residual: Tensor | None, x: Tensor, weight: Tensor, eps: float, offset: float
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of `x`, with `grad_residual` added, and that of `weight`."""
    rows, width = x.shape
    _expect(grad, x, rows, width)
    _expect(grad_residual, x, rows, width)
    _expect(weight, x, width)
    return empty(x, rows, width), empty(x, width)


@_operator()
def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    rows, width = gate.shape
    _expect(up, gate, rows, width)
    return empty(gate, rows, width)


@_operator()
def gated_activation_backward(
    grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> tuple[Tensor, Tensor]:
    rows, width = gate.shape
    _expect(up, gate, rows, width)
    _expect(grad, gate, rows, width)
    return empty(gate, rows, width), empty(gate, rows, width)


@_operator()
def rotary(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    """If `backward`, `x` is the result's gradient, and this returns the input's.

    `cos` and `sin` may have another dtype than `x`.
    """
    batch, tokens, _, features = x.shape
    rotated = min(cos.shape[-1], features) // 2 * 2
    for each in (cos, sin):
        _expect(each, cos, batch, tokens, rotated)
    _expect(cos, x, *cos.shape, dtype=cos.dtype)
    return empty(x, *x.shape)


@_operator()
def attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, scale: float, softcap: float
) -> tuple[Tensor, Tensor]:
    """Returns the result, and the log-sum-exp of each query's scores, as batch × heads × queries.

    A range is clipped to the keys that exist. An empty one has a log-sum-exp of -inf.
    """
    batch, queries, heads, width = _check_attention(query, key, value, ranges)
    return (
        empty(query, batch, queries, heads, width),
        query.new_empty(batch, heads, queries, dtype=torch.float32),
    )


@_operator()
def attention_backward(
    grad: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value."""
    batch, queries, heads, width = _check_attention(query, key, value, ranges)
    for each in (grad, result):
        _expect(each, query, batch, queries, heads, width)
    _expect(logsumexp, query, batch, heads, queries, dtype=torch.float32)
    return empty(query, *query.shape), empty(key, *key.shape), empty(value, *value.shape)


def _check_attention(query: Tensor, key: Tensor, value: Tensor, ranges: Tensor) -> tuple[int, ...]:
    (batch, queries, heads, features), (_, keys, kv_heads, width) = query.shape, value.shape
    if not kv_heads or heads % kv_heads:
        raise RuntimeError(f"{heads} query heads cannot share {kv_heads} key-value heads equally.")
    _expect(key, query, batch, keys, kv_heads, features)
    _expect(value, query, batch, keys, kv_heads, width)
    _expect(ranges, query, batch, queries, 2, dtype=torch.int32)
    return batch, queries, heads, width


@_operator(mutates=("logits",))
def cross_entropy_(
    logits: Tensor, targets: Tensor, scale: float, softcap: float, differentiate: bool
) -> Tensor:
    """Returns each target's log-probability, or NaN if the target is out of range.

    If `differentiate`, each row of `logits` is replaced by the gradient of its result, or by
    anything where that is NaN.
    """
    rows, _ = logits.shape
    _expect(targets, logits, rows, dtype=torch.int64)
    _expect_writable(logits)
    return logits.new_empty(rows, dtype=torch.float32)


@_operator(mutates=("cache",))
def append_(cache: Tensor, new: Tensor, position: Tensor) -> None:
    """cache[:, position : position + tokens] = new, less any tokens that fall outside the cache.

    Both are batch × tokens × heads × features. The position is a tensor, so that a graph can replay
    the call.
    """
    batch, _, heads, features = cache.shape
    _expect(new, cache, batch, new.shape[1], heads, features)
    _expect(position, cache, 1, dtype=torch.int64)
    _expect_writable(cache)
