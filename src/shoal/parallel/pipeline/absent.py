"""Keeps outer code from computing with another stage's parameter, which has no elements here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn

from shoal._utils.torch_internals import without_subclasses
from shoal.errors import ShoalError
from shoal.parallel.pipeline.structure import flatten
from shoal.parallel.pipeline.tape import METADATA, name_of

_SIZES = {"shape", "size", "dim", "ndim", "numel", "__len__"}


class _Absent(nn.Parameter):
    described: ClassVar[dict[int, tuple[str, torch.Size]]]  # The name and full shape, by id.

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands, kwargs = flatten([*args, *(kwargs or {}).values()]), kwargs or {}
        parameter, shape = next(cls.described[id(each)] for each in operands if type(each) is cls)
        if (name := name_of(function)) in _SIZES:
            return function(torch.empty(shape, device="meta"), *args[1:], **kwargs)
        if name in METADATA or name == "requires_grad":
            with without_subclasses():
                return function(*args, **kwargs)
        raise ShoalError(
            f"{parameter!r} is on another pipeline stage, and {name!r} uses it outside the call of "
            "its module. Call that module as module(x). To tie a weight, give it to a module that "
            "is called, as in `head.weight = embedding.weight`. For a penalty on the weights, use "
            "the optimizer's weight_decay."
        )


class AbsentParameters:
    def __init__(self, names: Mapping[nn.Parameter, str]) -> None:
        """They must still have their full shapes."""
        self._parameters = list(names)
        described = {id(parameter): (name, parameter.shape) for parameter, name in names.items()}
        self._class = type("Parameter", (_Absent,), {"described": described})

    @contextmanager
    def guarded(self) -> Iterator[None]:
        classes = list(map(type, self._parameters))
        for parameter in self._parameters:
            parameter.__class__ = self._class
        try:
            yield
        finally:
            for parameter, kind in zip(self._parameters, classes, strict=True):
                parameter.__class__ = kind
