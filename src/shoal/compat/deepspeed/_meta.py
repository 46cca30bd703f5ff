"""Parameters whose values are on other ranks, until `initialize` has placed them."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_registration

from shoal._utils.tensors import replace_data
from shoal.data.seeds import preserving_generators


class _MetaParameter(nn.Parameter):
    """A parameter that stays on the meta device when the model is moved."""

    def to(self, *args: Any, **options: Any) -> Any:
        if not self.is_meta:
            return super().to(*args, **options)
        return super().to(torch.empty(0, dtype=self.dtype).to(*args, **options).dtype)

    def cuda(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cuda(*args, **options)

    def xpu(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().xpu(*args, **options)

    def cpu(self, *args: Any, **options: Any) -> Any:
        return self if self.is_meta else super().cpu(*args, **options)


def drop_values(parameter: nn.Parameter) -> None:
    with suppress(RuntimeError):  # Something else refers to its values, so they must stay.
        replace_data(parameter, torch.empty_like(parameter, device="meta"))
        if type(parameter) is nn.Parameter:
            parameter.__class__ = _MetaParameter


def build_on_meta(build: Callable[[], nn.Module], arguments: list[Any]) -> nn.Module:
    """Only parameters go there, and not the arguments', which a layer of this rank may have too."""
    given = {parameter for each in arguments for parameter in _parameters_of(each)}

    def drop(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
        if parameter is not None and not parameter.is_meta and parameter not in given:
            drop_values(parameter)

    with suppress(Exception), preserving_generators(), on_registration(drop):
        if not _has_other_meta_tensors(layer := build()):
            return layer
    # The constructor computes with its weights, as `weight_norm` does, so it must have them.
    with preserving_generators():
        layer = build()
    for name, parameter in layer.named_parameters():
        drop(layer, name, parameter)
    return layer


def _parameters_of(argument: Any) -> Iterable[Any]:
    if isinstance(argument, nn.Module):
        return argument.parameters()
    return [argument] if isinstance(argument, nn.Parameter) else []


def _has_other_meta_tensors(layer: nn.Module) -> bool:
    attributes = (value for module in layer.modules() for value in vars(module).values())
    return any(
        isinstance(each, Tensor) and each.is_meta for each in (*layer.buffers(), *attributes)
    )
