"""Finds out whether a block relates tokens to one another, or to their places, outside attention.

It runs the block on a number of tokens that is no other size in it, and watches each operator. So
the answer does not depend on weights or rounding.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.dispatch import DecomposingMode
from shoal._utils.torch_internals import (
    schema_arguments,
    tree_leaves,
    without_dispatch_modes,
)
from shoal.system import devices

# Operators without a `dim` that treat all tokens alike and apart, beyond those tagged as pointwise.
_APART = {
    *("_to_copy", "_unsafe_view", "clone", "copy", "fill", "zero", "masked_fill", "scalar_tensor"),
    *("empty", "zeros", "ones", "full", "empty_like", "zeros_like", "ones_like", "rand_like"),
    *("new_empty", "new_zeros", "uniform", "bernoulli", "exponential", "native_dropout"),
    *("native_layer_norm", "_fused_rms_norm", "unsqueeze", "squeeze"),
}


class _Mixes(BaseException):
    """Not an `Exception`, which the block's code might catch."""


class _Watcher(DecomposingMode):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self._tokens, self.is_paused = tokens, False

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        if not (
            self.is_paused or op.namespace == "shoal" or self._is_apart(op, name, args, kwargs)
        ):
            raise _Mixes(f"its {name} may relate tokens to one another")
        return op(*args, **kwargs)

    def _is_apart(self, op: Any, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        if name in _APART or torch.Tag.pointwise in op.tags:
            return True
        arguments = schema_arguments(op)
        values = {each.name: each.default_value for each in arguments}
        values |= dict(zip(values, args, strict=False)) | kwargs
        if name in ("mm", "addmm"):
            return bool(values["mat2"].shape[0] % self._tokens)
        if "dim" not in values:
            return bool(op.is_view)
        first = next((each for each in tree_leaves(args) if isinstance(each, Tensor)), None)
        if first is None or values["dim"] in (None, []):
            return False
        if name == "slice" and op(*args, **kwargs).shape == first.shape:
            return True
        shape = (*first.shape, 1) if name == "stack" else first.shape
        return all(shape[dim] % self._tokens for dim in tree_leaves(values["dim"]))


def find_token_mixing(
    block: nn.Module, prepare: Callable[[int], Callable[[], Any]], trusted: Sequence[nn.Module]
) -> str | None:
    """Says how it may do so, or returns None. `prepare` makes a call of it on so many tokens."""
    sizes = {size for each in block.parameters() for size in each.shape}
    primes = (n for n in itertools.count(17) if all(n % d for d in range(2, math.isqrt(n) + 1)))
    watcher = _Watcher(tokens := next(n for n in primes if all(size % n for size in sizes if size)))
    with ExitStack() as stack:
        stack.enter_context(without_dispatch_modes())
        stack.enter_context(torch.no_grad())
        stack.enter_context(devices.preserving_generators())
        for module in trusted:
            stack.push(
                module.register_forward_pre_hook(lambda *_: setattr(watcher, "is_paused", True))
            )
            stack.push(
                module.register_forward_hook(lambda *_: setattr(watcher, "is_paused", False))
            )
        run = prepare(tokens)
        try:
            with watcher:
                result = run()
        except _Mixes as found:
            return str(found)
        except (TypeError, AttributeError, RuntimeError, ValueError, IndexError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            return f"it fails on joined rows ({type(error).__name__})"
    is_one_row = isinstance(result, Tensor) and result.shape[:-1] == (1, tokens)
    return None if is_one_row else "it returns more than its tokens' hidden states"
