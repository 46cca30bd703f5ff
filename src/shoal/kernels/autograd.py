"""What the autograd functions share: when they apply, and second derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._utils.torch_internals import is_batched, is_transforming
from shoal.kernels.ops import DEVICES, DTYPES, PLAIN


def supports(first: Tensor, *others: Tensor | None) -> bool:
    """Whether the kernels can take these tensors, which is so for plain ones of one dtype."""
    dtype, device = first.dtype, first.device
    for each in (first, *others):
        if each is not None and not (
            type(each) in PLAIN
            and each.dtype == dtype
            and each.device == device
            and each.layout == torch.strided
            and not each.is_nested
        ):
            return False
    return dtype in DTYPES and device.type in DEVICES and not is_transforming()


def as_rows(x: Tensor) -> Tensor:
    """The functions reshape inside, since each view outside would be a node for autograd to run."""
    return x.flatten(0, -2) if x.ndim > 1 else x[None]


def reshaped(rows: Tensor, like: Tensor) -> Tensor:
    """Undoes `as_rows` for a result. Were it a view to autograd, it would refuse edits in place."""
    return rows if like.ndim == 2 else rows.view(*like.shape[:-1], rows.shape[1]).detach()


def needs_formula(grad: Tensor) -> bool:
    """Whether this backward pass makes a graph of its own, or is one of a batch of them."""
    if torch.compiler.is_compiling():
        return False
    return torch.is_grad_enabled() or is_batched(grad) or is_transforming()


def differentiate(
    formula: Callable[..., Any], inputs: Sequence[Any], needed: Sequence[bool], grads: Any
) -> tuple[Any, ...]:
    """A backward pass with torch's operators.

    `inputs` are the function's first arguments, and `needed` has an entry for every argument.
    """

    def alias(x: Tensor) -> Tensor:
        """Or an input that another was made from would get that one's gradient too."""
        return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()

    with torch.enable_grad():
        aliases = [alias(x) if wanted else x for x, wanted in zip(inputs, needed, strict=False)]
        result = formula(*aliases)
    chosen = [x for x, wanted in zip(aliases, needed, strict=False) if wanted]
    options: Any = {"create_graph": torch.is_grad_enabled(), "allow_unused": True}
    found = iter(torch.autograd.grad(result, chosen, grads, **options))
    return tuple(next(found) if wanted else None for wanted in needed)
