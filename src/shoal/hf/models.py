"""Recognises the models of Transformers and PEFT, and the names of their tensors.

It imports neither library.
"""

import sys
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from shoal._utils.torch_internals import CHECKPOINTED_CHILD, COMPILED_CHILD, non_persistent_buffers

# What torch.compile, activation checkpointing and PEFT add to a parameter's name.
_TORCH_WRAPPERS = (COMPILED_CHILD, CHECKPOINTED_CHILD)
_WRAPPERS = (*_TORCH_WRAPPERS, "base_layer", "original_module")
_PEFT_PREFIX = "base_model.model."

IGNORED_LABEL = -100  # What Transformers leaves out of a loss, unless it is given another.
PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


def is_pretrained(module: nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is transposed."""
    library = sys.modules.get("transformers.pytorch_utils")
    return library is not None and type(module) is library.Conv1D


def pretrained_parts(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The outermost Transformers models in it, each with the prefix of its tensors' names."""
    if is_pretrained(module):
        yield prefix, module
        return
    for name, child in module.named_children():
        yield from pretrained_parts(child, f"{prefix}{name}.")


def persistent_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and the buffers that belong in a file, under each of their names."""
    tensors: dict[str, Tensor] = dict(model.named_parameters(remove_duplicate=False))
    for name, buffer in model.named_buffers(remove_duplicate=False):
        path, _, attribute = name.rpartition(".")
        if attribute not in non_persistent_buffers(model.get_submodule(path)):
            tensors[name] = buffer
    return tensors


def bare_name(name: str) -> str:
    """The name in the original model, without the wrappers of torch or of PEFT."""
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return bare.removeprefix(_PEFT_PREFIX)


def plain_lora_adapters(model: nn.Module) -> dict[str, object]:
    """Each adapter's `init_lora_weights`, unless it depends on the base weights, as PiSSA does."""
    configs = (vars(module).get("peft_config", {}) for module in model.modules())
    inits = {n: getattr(c, "init_lora_weights", None) for each in configs for n, c in each.items()}
    return {name: how for name, how in inits.items() if how in (True, False, "gaussian")}


def find_pretrained(model: nn.Module) -> tuple[str, Any] | None:
    """The outermost Hugging Face model in it, with its name."""
    modules = model.named_modules()
    return next(((n, m) for n, m in modules if hasattr(type(m), "base_model_prefix")), None)


def plain_name(name: str) -> str:
    """The name without torch's wrappers, so that a run may resume without them."""
    return ".".join(part for part in name.split(".") if part not in _TORCH_WRAPPERS)
