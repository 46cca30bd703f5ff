"""A dispatch mode that counts FLOPs with torch's formulas, and the peak memory of activations."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry, register_flop_formula

from shoal._utils.dispatch import DecomposingMode
from shoal._utils.torch_internals import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    GROUPED_MM,
    OpOverload,
    is_mutating,
)
from shoal.kernels import ops  # noqa: F401 (It defines `torch.ops.shoal`.)
from shoal.profile.timeline import Timeline


def _attention(first: int, products: tuple[int, int], *args: Any, **_: Any) -> int:
    """`products` counts the matrix products with the keys' head size, and with the values'."""
    query, key, value = args[first : first + 3]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * scores * (products[0] * key.shape[-1] + products[1] * value.shape[-1]))


def _grouped_mm(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


def _product(first: int, *args: Any, **_: Any) -> int:
    return int(2 * args[first].numel() * args[first + 1].shape[-1])


def _products(firsts: tuple[int, ...], *args: Any, **_: Any) -> int:
    return sum(_product(first, *args) for first in firsts)


def _fused_attention(first: int, products: tuple[int, int], *args: Any, **_: Any) -> int:
    """Only the scores that the mask leaves count, as the kernel skips the others."""
    query, key, value, ranges = args[first : first + 4]
    scores = query.shape[2] * int(ranges.diff().sum())
    return int(2 * scores * (products[0] * key.shape[-1] + products[1] * value.shape[-1]))


# Torch has no formulas for these. Without them, the count would depend on the device.
_FORMULAS: dict[Any, Callable[..., int]] = {
    CPU_ATTENTION: partial(_attention, 0, (1, 1)),
    CPU_ATTENTION_BACKWARD: partial(_attention, 1, (3, 2)),
    GROUPED_MM: _grouped_mm,
}
# Torch's own counter gets these too.
for _op, _formula in {
    torch.ops.shoal.matmul: partial(_product, 0),
    torch.ops.shoal.lora_matmul: partial(_products, (0, 3)),
    torch.ops.shoal.addmm_: partial(_product, 1),
    torch.ops.shoal.grouped_matmul: partial(_product, 0),
    torch.ops.shoal.grouped_matmul_transposed: partial(_product, 0),
    torch.ops.shoal.attention: partial(_fused_attention, 0, (1, 1)),
    torch.ops.shoal.attention_backward: partial(_fused_attention, 3, (3, 2)),
}.items():
    register_flop_formula(_op, get_raw=True)(_formula)


class OpCounter(DecomposingMode):
    """Unlike torch's FlopCounterMode, it changes no result and hooks no gradient."""

    supports_higher_order_operators = True

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self._timeline, self._formulas = timeline, flop_registry | _FORMULAS
        self.flops: Counter[tuple[str, str | None]] = Counter()  # By pass and module.
        self._live: dict[int, weakref.ref[Any]] = {}
        self._bytes = self.peak_bytes = 0

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        formula, timeline = self._formulas.get(op.overloadpacket), self._timeline
        result = op(*args, **kwargs)
        if formula and timeline.phases[-1] != "update":
            direction = "backward" if timeline.phases[-1] == "backward" else "forward"
            self.flops[direction, timeline.module] += formula(*args, **kwargs, out_val=result)
        if timeline.is_computing and not op.is_view and not is_mutating(op):
            for each in result if isinstance(result, tuple | list) else [result]:
                if type(each) is Tensor and each.layout is torch.strided:
                    self._track(each.untyped_storage())
        return result

    def _track(self, storage: Any) -> None:
        if id(storage) not in self._live:
            on_free = partial(self._on_free, id(storage), storage.nbytes())
            self._live[id(storage)] = weakref.ref(storage, on_free)
            self._bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    def _on_free(self, key: int, size: int, _: object) -> None:
        del self._live[key]
        self._bytes -= size
