"""Keeps an average of 16-bit weights in fp32, where a step of it is not rounded away."""

import copy
import functools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from shoal.job import job
from shoal.sharding.params.precision import cast_layer_inputs

_NARROW = torch.bfloat16, torch.float16


class _Mastered(weakref.WeakValueDictionary[int, nn.Module]):
    """The model of each parameter that has a master, by the parameter's id."""

    def __init__(self) -> None:
        super().__init__()
        _wrap_update(self)


class WideCopy:
    """Makes deep copies of a weight that `precision` has narrowed come out in fp32 again.

    A copy of the model is how an average begins, and it has no masters.
    """

    def __init__(self, parameter: nn.Parameter) -> None:
        self._parameter, self._attributes = parameter, vars(parameter)
        self._attributes["__deepcopy__"] = self

    def __call__(self, memo: dict[int, Any]) -> Any:
        twin = type(self._parameter).__deepcopy__(self._parameter, memo)
        twin.data = _widen(twin)
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        return copy.copy, (None,)  # A parameter is pickled with its attributes.

    def remove(self) -> None:
        self._attributes.pop("__deepcopy__", None)


def widen_averages_of(model: nn.Module, parameters: Sequence[nn.Parameter]) -> None:
    """`parameters` are those of its own that have masters."""
    if parameters:
        job.state(_Mastered).update(dict.fromkeys(map(id, parameters), model))


class _Widened:
    def __init__(self, model: nn.Module) -> None:
        self._model, self.buffers = model, model.buffers

    def parameters(self) -> Iterator[Tensor]:
        return map(_widen, self._model.parameters())


def _widen(parameter: Tensor) -> Tensor:
    return parameter.detach().float() if parameter.dtype in _NARROW else parameter.detach()


def _wrap_update(mastered: _Mastered) -> None:
    """`AveragedModel` takes both models to have one dtype, and has no hook."""
    update = AveragedModel.update_parameters

    @functools.wraps(update)
    def update_parameters(self: AveragedModel, model: Any) -> None:
        if not any(id(parameter) in mastered for parameter in model.parameters()):
            return update(self, model)
        if narrow := [parameter for parameter in self.parameters() if parameter.dtype in _NARROW]:
            for parameter in narrow:
                parameter.data = _widen(parameter)
            list(cast_layer_inputs(self.module))  # So that it takes the inputs that it did.
        return update(self, _Widened(model))  # type: ignore[arg-type]

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
