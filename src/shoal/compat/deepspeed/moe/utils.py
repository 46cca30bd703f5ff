"""Shoal has no `MoE` layer, so no parameter is one of its experts'."""

from typing import Any


def is_moe_param(param: Any) -> bool:
    return False


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Any, max_group_size: Any = None
) -> list[dict[str, Any]]:
    return [param_groups] if isinstance(param_groups, dict) else list(param_groups)
