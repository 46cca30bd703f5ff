"""Results that backward makes again, from tensors that it needs anyway, so that they are not kept.

The function that makes a result offers its recomputation. One that would save the result saves
the recomputation's tensors in its place. The bits are the same either way.

An edit through `.data` leaves no trace, so only a result that no script's code sees may be offered.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.torch_internals import custom_function, is_checkpointing, version, view_base
from shoal.job import job
from shoal.kernels.autograd import as_rows


class Recomputation(NamedTuple):
    """`run(*tensors)` gives the result's elements in order, in any shape."""

    run: Callable[..., Tensor]
    tensors: tuple[Tensor | None, ...]
    has_product: bool = False

    def then(self, step: Callable[..., Tensor], *tensors: Tensor | None) -> "Recomputation":
        run, count = self.run, len(self.tensors)
        return self._replace(
            run=lambda *saved: step(run(*saved[:count]), *saved[count:]),
            tensors=self.tensors + tensors,
        )


def by_rows(
    kernel: Callable[..., Tensor], formula: Callable[..., Tensor], *settings: Any
) -> Callable[..., Tensor]:
    """Runs a kernel that takes matrices, or its formula if backward makes a graph."""

    def run(*tensors: Tensor) -> Tensor:
        if torch.is_grad_enabled():
            return formula(*tensors, *settings)
        return kernel(*(as_rows(each) if each.ndim > 1 else each for each in tensors), *settings)

    return run


class _Offers(WeakIdKeyDictionary):
    """For each result, its version and its recomputation."""


def offer(result: Tensor, recomputation: Recomputation) -> None:
    if result.requires_grad and result.ndim > 1 and not torch.compiler.is_compiling():
        job.state(_Offers)[result] = version(result), recomputation


def find(x: Tensor) -> Recomputation | None:
    """That of a result, or of a view of all of one. For a view, it gives the view's shape."""
    # Checkpointing keeps nothing for long, and its second pass might not find the same offers.
    if torch.compiler.is_compiling() or x.grad_fn is None or is_checkpointing():
        return None
    base = view_base(x)
    found: Recomputation
    made_at, found = job.state(_Offers).get(x if base is None else base, (None, None))
    if made_at != version(x):
        return None
    if base is None:
        return found
    return found.then(partial(_viewed, x.shape, x.stride())) if _is_plain_view(x, base) else None


def _is_plain_view(x: Tensor, base: Tensor) -> bool:
    """A custom function may return a view too, and second derivatives must pass through it."""
    node: Any = x.grad_fn
    while node and not custom_function(node):
        node = node.next_functions[0][0] if node.next_functions else None
    is_whole = (x.numel(), x.storage_offset()) == (base.numel(), base.storage_offset())
    return is_whole and node is base.grad_fn


def _viewed(shape: torch.Size, strides: tuple[int, ...], base: Tensor) -> Tensor:
    return base.contiguous().as_strided(shape, strides)


def save(ctx: Any, *values: Tensor | Recomputation | None) -> None:
    """Only tensors that autograd saves are seen by activation checkpointing and offloading."""
    tensors: list[Any] = []
    ctx.recomputations = []
    for value in values:
        if isinstance(value, Recomputation):
            ctx.recomputations.append((len(tensors), len(value.tensors), value.run))
        tensors += value.tensors if isinstance(value, Recomputation) else (value,)
    ctx.save_for_backward(*tensors)


def load(ctx: Any) -> Sequence[Any]:
    values = list(ctx.saved_tensors)
    for start, count, run in reversed(ctx.recomputations):
        values[start : start + count] = [run(*values[start : start + count])]
    return values
