"""Tells the parameters of experts from the others. Shoal trains them in any optimizer group."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from shoal.compat.deepspeed.moe.layer import MoE

Group = dict[str, Any]


def has_moe_layers(m: nn.Module) -> tuple[bool, int]:
    """Whether it has one, and the first one's number of experts."""
    count = next((each.num_experts for each in m.modules() if isinstance(each, MoE)), 0)
    return count > 0, count


def is_moe_param(param: Tensor) -> bool:
    return not getattr(param, "allreduce", True)


def is_moe_param_group(param_group: Group) -> bool:
    return bool(param_group.get("moe"))


def split_params_into_shared_and_expert_params(
    params: Iterable[Any],
) -> tuple[list[Any], list[Any]]:
    listed = list(params)
    return [p for p in listed if not is_moe_param(p)], list(filter(is_moe_param, listed))


def split_params_into_different_moe_groups_for_optimizer(
    param_groups: Group | Iterable[Group], max_group_size: float | None = None
) -> list[Group]:
    """`max_group_size` limits DeepSpeed's flat buffers, and Shoal's do not follow the groups."""
    groups, added = [param_groups] if isinstance(param_groups, dict) else list(param_groups), []
    for group in groups:
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        group["params"], experts = split_params_into_shared_and_expert_params(given)
        for name in dict.fromkeys(parameter.group_name for parameter in experts):
            own = [parameter for parameter in experts if parameter.group_name == name]
            added.append(group | {"name": name, "moe": True, "params": own})
    return groups + added


def configure_moe_param_groups(model_parameters: list[Any]) -> list[Group]:
    if not any(isinstance(each, dict) for each in model_parameters):
        model_parameters = [{"params": model_parameters, "name": "dense-params"}]
    if any("moe" in group for group in model_parameters):
        return model_parameters
    return split_params_into_different_moe_groups_for_optimizer(model_parameters)
