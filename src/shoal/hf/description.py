"""What a checkpoint records of a Hugging Face model, so that it can be exported without it."""

import json
from typing import Any

from torch import nn

from shoal._utils.torch_internals import COMPILED_CHILD
from shoal.hf.models import plain_name

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_ADAPTER = "default"


def describe(model: nn.Module, use_diff: bool = False) -> dict[str, Any]:
    """Its config files, without defaults if `use_diff`, and how to merge each LoRA layer."""
    model = getattr(model, COMPILED_CHILD, model)
    has_adapter = hasattr(type(model), "get_base_model")
    base: Any = model.get_base_model() if has_adapter else model  # type: ignore[operator]
    if not hasattr(getattr(base, "config", None), "to_json_string"):
        return {}
    try:
        config = json.loads(base.config.to_json_string(use_diff=use_diff))
        config.pop("_name_or_path", None)
        files = {CONFIG: config | {"architectures": [type(base).__name__]}}
        # Not by its `save_pretrained`, which refuses harmless settings like an unused temperature.
        if generation := getattr(base, "generation_config", None):
            files[GENERATION_CONFIG] = json.loads(generation.to_json_string())
        texts = {name: json.dumps(contents, indent=2) for name, contents in files.items()}
    except (TypeError, ValueError):  # The config holds an object. That must not fail a save.
        texts = {}
    has_adapter |= any(hasattr(module, "base_layer") for module in model.modules())  # Injected.
    return {"files": texts} | ({"lora": _describe_lora(model)} if has_adapter else {})


def lora_names(layer: str, how: dict[str, Any]) -> tuple[str, str, str]:
    """The names of the layer's frozen weight, and of its factors A and B."""
    base = how.get("weight", "base_layer.weight")
    down, up = (f"{layer}.lora_{factor}.{_ADAPTER}.weight" for factor in "AB")
    return f"{layer}.{base}", down, up


def _describe_lora(model: nn.Module) -> dict[str, Any]:
    """Describes only the layers whose update is the plain product of two matrices."""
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
