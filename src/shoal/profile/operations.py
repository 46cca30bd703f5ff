"""Counts each operation's arithmetic by torch's own formulas, and the memory of its results."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shoal._utils.torch_internals import (
    CPU_ATTENTION,
    CPU_ATTENTION_BACKWARD,
    GROUPED_MM,
    OpOverload,
    TorchDispatchMode,
    is_mutating,
)
from shoal.profile.timeline import Timeline


def _attention(first: int, products: tuple[int, int], *args: Any, **_: Any) -> int:
    """`products` says how many are as wide as the keys, and how many as the values."""
    query, key, value = args[first : first + 3]
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    return int(2 * scores * (products[0] * key.shape[-1] + products[1] * value.shape[-1]))


def _grouped_product(left: Tensor, right: Tensor, *_: Any, **__: Any) -> int:
    groups = len(left) if left.ndim == right.ndim == 3 else 1
    return 2 * groups * left.shape[-2] * left.shape[-1] * right.shape[-1]


# Torch leaves these out, so that its count would depend on the device.
_FORMULAS: dict[Any, Callable[..., int]] = {
    CPU_ATTENTION: partial(_attention, 0, (1, 1)),
    CPU_ATTENTION_BACKWARD: partial(_attention, 1, (3, 2)),
    GROUPED_MM: _grouped_product,
}


class Operations(TorchDispatchMode):
    """Torch's FlopCounterMode would also decompose operations, and hook the gradients."""

    supports_higher_order_operators = True

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._timeline, self._formulas = timeline, flop_registry | _FORMULAS
        self.flops: Counter[tuple[bool, str | None]] = Counter()  # By "is backward", and module.
        self._live: dict[int, weakref.ref[Any]] = {}
        self._bytes = self.peak_bytes = 0

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), named: Any = None
    ) -> Any:
        named, timeline = named or {}, self._timeline
        if not isinstance(operation, OpOverload):
            return operation(*args, **named)
        formula = self._formulas.get(operation.overloadpacket)
        if not formula and torch.is_inference_mode_enabled():  # Then `linear` comes here whole.
            with self:
                if (parts := operation.decompose(*args, **named)) is not NotImplemented:
                    return parts
        result = operation(*args, **named)
        if formula and timeline.phases[-1] != "update":
            place = timeline.phases[-1] == "backward", timeline.module
            self.flops[place] += formula(*args, **named, out_val=result)
        if timeline.is_computing and not operation.is_view and not is_mutating(operation):
            for each in result if isinstance(result, tuple | list) else [result]:
                if type(each) is Tensor and each.layout is torch.strided:
                    self._watch(each.untyped_storage())
        return result

    def _watch(self, storage: Any) -> None:
        if id(storage) not in self._live:
            release = partial(self._release, id(storage), storage.nbytes())
            self._live[id(storage)] = weakref.ref(storage, release)
            self._bytes += storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    def _release(self, key: int, size: int, _: object) -> None:
        del self._live[key]
        self._bytes -= size
