"""Mixed precision: chooses each parameter's compute dtype, and casts layers' inputs to it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized
from torch.utils.hooks import RemovableHandle

from shoal._utils.torch_internals import NormBase, tree_map_only
from shoal.errors import ConfigError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_dtypes(model: nn.Module, precision: str) -> dict[nn.Parameter, torch.dtype]:
    dtypes = {parameter: parameter.dtype for parameter in model.parameters()}
    if precision in DTYPES:
        dtypes |= {p: DTYPES[precision] for p in dtypes if p.is_floating_point()}
        for module in model.modules():
            # Torch needs these to match their statistics, which are buffers and so never cast.
            if (statistics := running_mean(module)) is not None:
                dtypes |= dict.fromkeys(module.parameters(recurse=False), statistics.dtype)
    return dtypes


def cast_layer_inputs(model: nn.Module) -> Iterator[RemovableHandle]:
    """Hooks torch's layers, which reject other dtypes, as from data or from an fp32 buffer."""
    for module in model.modules():
        is_layer = any(
            base.__module__.startswith("torch.nn.modules.") and base is not nn.Module
            for base in type(module).__mro__
        )
        if is_layer and _float_parameter(module) is not None and running_mean(module) is None:
            yield module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)


def _cast_inputs(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = getattr(_float_parameter(module), "dtype", None)
    if len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) == dtype:
        return None
    return tree_map_only(
        Tensor,
        lambda value: value.to(dtype) if value.is_floating_point() else value,
        (args, kwargs),
    )


def _float_parameter(module: nn.Module) -> Tensor | None:
    """The first floating-point parameter. For an integer weight, that is its scale or bias."""
    parameters = module.parameters(recurse=is_parametrized(module))
    return next((parameter for parameter in parameters if parameter.is_floating_point()), None)


def running_mean(module: nn.Module) -> Tensor | None:
    return module.running_mean if isinstance(module, NormBase) else None


def untrainable_error(name: str, dtype: torch.dtype) -> ConfigError:
    return ConfigError(
        f"Parameter {name!r} is {dtype}, and only floats of 16, 32 or 64 bits can be trained. "
        "Freeze it, or cast real-valued weights with Config(precision='bf16') or 'fp32'."
    )
