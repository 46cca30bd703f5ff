"""Reads a parameter's master weights, gradient and optimizer state: in full, or the local shard.

All ranks must call the `full` functions, and those for the gradient.
"""

import logging
from typing import Any

from torch import Tensor, nn

from shoal.compat.deepspeed.runtime.dataloader import RepeatingLoader
from shoal.compat.deepspeed.runtime.engine import is_mid_accumulation
from shoal.compat.deepspeed.utils import zero_to_fp32
from shoal.compat.driver import Driver, drivers_of
from shoal.errors import ShoalError

__all__ = [
    "RepeatingLoader",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_get_local_fp32_param",
    "safe_get_local_grad",
    "safe_get_local_optimizer_state",
    "safe_set_full_fp32_param",
    "set_z3_leaf_modules",
    "zero_to_fp32",
]

logger = logging.getLogger("DeepSpeed")


def safe_get_local_fp32_param(param: Tensor) -> Tensor:
    return _driver_of(param).weight_shard(param).float()


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    shard = safe_get_local_fp32_param(param)
    return _driver_of(param).all_gather("safe_get_full_fp32_param()", param, shard)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _driver_of(param).set_weight(param, value)


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    """Call it between an accumulation's last backward call and its step. It is not yet clipped."""
    driver = _driver_of(param)
    if not driver.has_gradients:
        return None
    if is_mid_accumulation(driver):
        raise ShoalError(
            "Gradients can be read only once they are complete. Put that under "
            "`if engine.is_gradient_accumulation_boundary():`, before step()."
        )
    return driver.gradient_shard(param)


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    return _driver_of(param).all_gather("safe_get_full_grad()", param, safe_get_local_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    value = _driver_of(param).state_shard(param).get(optim_state_key)
    return value.flatten().clone() if isinstance(value, Tensor) else None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    shard = safe_get_local_optimizer_state(param, optim_state_key)
    return _driver_of(param).all_gather("safe_get_full_optimizer_state()", param, shard)


def set_z3_leaf_modules(model: nn.Module, leaf_module_classes: list[Any]) -> list[nn.Module]:
    """Only returns the modules, as ranks may always use different parts of a model."""
    return [
        module
        for module in model.modules()
        if {type(module), type(module).__name__} & set(leaf_module_classes)
    ]


def _driver_of(parameter: Tensor) -> Driver:
    if not (drivers := drivers_of([parameter])):
        raise ShoalError("This parameter belongs to no engine. Call initialize() first.")
    return drivers[0]
