"""Keeps an average of 16-bit weights in fp32, where a step of it is not rounded away.

Torch's `AveragedModel` takes both models to have one dtype, and has no hook, so its method is
wrapped. That changes nothing for a model that no engine trains in 16 bits.
"""

import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shoal.optim.rule import master_dtype
from shoal.sharding.precision import cast_layer_inputs

_NARROW = torch.bfloat16, torch.float16
_mastered: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def widen_averages_of(model: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
    """`parameters` are those of its own that have masters."""
    if parameters:
        _wrap_update()
        _mastered.update(dict.fromkeys(map(id, parameters), model))


class _Widened:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.buffers = model, model.buffers

    def parameters(self) -> Iterator[Tensor]:
        return map(_widen, self._model.parameters())


def _widen(parameter: Tensor) -> Tensor:
    return (
        parameter.detach().to(master_dtype(parameter.dtype))
        if parameter.dtype in _NARROW
        else parameter
    )


@functools.cache
def _wrap_update() -> None:
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: Any) -> None:
        if not any(id(parameter) in _mastered for parameter in model.parameters()):
            return update(self, model)
        if narrow := [parameter for parameter in self.parameters() if parameter.dtype in _NARROW]:
            for parameter in narrow:
                parameter.data = _widen(parameter)
            list(cast_layer_inputs(self.module))  # So that it takes the inputs that it did.
        return update(self, _Widened(model))  # type: ignore[arg-type]

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
