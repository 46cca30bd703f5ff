"""Keeps moving averages of 16-bit weights in fp32, so that small updates are not rounded away."""

import copy
import functools
import weakref
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shoal.job import job
from shoal.sharding.params.precision import cast_layer_inputs

_HALF_DTYPES = torch.bfloat16, torch.float16


class _WithMasters(weakref.WeakValueDictionary[int, nn.Module]):
    """The model of each parameter that has master weights, by the parameter's id."""

    def __init__(self) -> None:
        super().__init__()
        _patch_averaged_model(self)


class UpcastOnCopy:
    """Makes `copy.deepcopy` return fp32 for a weight that `precision` has cast to 16 bits.

    An average starts as a copy of the model, which has no master weights.
    """

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, self._attributes = parameter, vars(parameter)
        self._attributes["__deepcopy__"] = self

    def __call__(self, memo: dict[int, Any]) -> Any:
        clone = type(self._parameter).__deepcopy__(self._parameter, memo)
        clone.data = _upcast(clone)
        return clone

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (None,)  # A parameter's attributes are pickled, and this gives None.

    def remove(self) -> None:
        self._attributes.pop("__deepcopy__", None)


def upcast_averages_of(model: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
    """`parameters` are those of the model that have master weights."""
    if parameters:
        job.state(_WithMasters).update(dict.fromkeys(map(id, parameters), model))


def _upcast(parameter: Tensor) -> Tensor:
    return parameter.detach().float() if parameter.dtype in _HALF_DTYPES else parameter.detach()


def _patch_averaged_model(with_masters: _WithMasters) -> None:
    """`AveragedModel` assumes that both models have one dtype, and offers no hook."""
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: Any) -> None:
        if not any(id(parameter) in with_masters for parameter in model.parameters()):
            return update(self, model)
        if halves := [each for each in self.parameters() if each.dtype in _HALF_DTYPES]:
            for parameter in halves:
                parameter.data = _upcast(parameter)
            list(cast_layer_inputs(self.module))  # It must still accept 16-bit inputs.
        upcast = SimpleNamespace(
            parameters=lambda: map(_upcast, model.parameters()), buffers=model.buffers
        )
        return update(self, upcast)  # type: ignore[arg-type]

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
