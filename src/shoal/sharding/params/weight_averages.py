"""Keeps moving averages of 16-bit weights in fp32, so that small updates are not rounded away."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

_HALF_DTYPES = torch.bfloat16, torch.float16


class UpcastOnCopy:
    """Makes `copy.deepcopy` return fp32 for a weight that `precision` has cast to 16 bits.

    An average starts as a copy of the model, which has no master weights.
    """

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, self._attributes = parameter, vars(parameter)
        self._attributes["__deepcopy__"] = self

    def __call__(self, memo: dict[int, Any]) -> Any:
        clone = type(self._parameter).__deepcopy__(self._parameter, memo)
        clone.data = upcast(clone)
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (None,)  # A parameter's attributes are pickled, and this gives None.

    def remove(self) -> None:
        self._attributes.pop("__deepcopy__", None)


def upcast(parameter: Tensor) -> Tensor:
    return parameter.detach().float() if parameter.dtype in _HALF_DTYPES else parameter.detach()
