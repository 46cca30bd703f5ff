"""What a save notes of a Hugging Face model, so that it can be exported without the model."""

import json
from typing import Any

from torch import nn

from shoal.hf.models import plain_name

_ADAPTER = "default"


def describe(model: nn.Module) -> dict[str, Any]:
    """Its configuration files and, with PEFT, how to merge each LoRA layer. Empty for others."""
    model = getattr(model, "_orig_mod", model)
    has_adapter = hasattr(type(model), "get_base_model")
    base: Any = model.get_base_model() if has_adapter else model  # type: ignore[operator]
    if not hasattr(getattr(base, "config", None), "to_json_string"):
        return {}
    try:
        files = {"config.json": json.loads(base.config.to_json_string(use_diff=False))}
        if generation := getattr(base, "generation_config", None):
            files["generation_config.json"] = json.loads(generation.to_json_string())
        files["config.json"]["architectures"] = [type(base).__name__]
        files["config.json"].pop("_name_or_path", None)
        texts = {name: json.dumps(contents, indent=2) for name, contents in files.items()}
    except (TypeError, ValueError):  # The user has put an object in it, and training needs none.
        texts = {}
    has_adapter |= any(hasattr(module, "base_layer") for module in model.modules())  # Injected.
    return {"files": texts} | ({"lora": _describe_lora(model)} if has_adapter else {})


def lora_names(layer: str, how: dict[str, Any]) -> tuple[str, str, str]:
    """Of the frozen weight, and of the two factors."""
    base = how.get("weight", "base_layer.weight")
    down, up = (f"{layer}.lora_{factor}.{_ADAPTER}.weight" for factor in "AB")
    return f"{layer}.{base}", down, up


def _describe_lora(model: nn.Module) -> dict[str, Any]:
    """Only the layers whose change is the plain product of two matrices."""
    layers: dict[str, Any] = dict(model.named_modules())
    return {
        plain_name(name): _describe_layer(layer)
        for name, layer in layers.items()
        if _ADAPTER in getattr(layer, "lora_A", ())
        and isinstance(layer.lora_A[_ADAPTER], nn.Linear)
        and _ADAPTER not in getattr(layer, "lora_variant", ())
    }


def _describe_layer(layer: Any) -> dict[str, Any]:
    how = {"scale": layer.scaling[_ADAPTER], "transposed": layer.fan_in_fan_out}
    if not hasattr(layer, "parameter_name"):
        return how
    # PEFT wraps a module once for each parameter that it adapts, such as a stack of experts.
    path = next(name for name, inner in layer.named_modules() if inner is layer.get_base_layer())
    if layer.num_experts > 1:
        how["transposed"] = not getattr(layer, "_did_swap_in_out_features", False)
    return how | {"weight": f"{path}.{layer.parameter_name}", "experts": layer.num_experts}
