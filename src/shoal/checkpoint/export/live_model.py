"""Saves a Hugging Face model a tensor at a time, so that a sharded one is never whole."""

import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.export import exporter
from shoal.checkpoint.format.model_folder import untied, write_model
from shoal.checkpoint.format.tensor_files import Part
from shoal.checkpoint.inspection import require_save
from shoal.checkpoint.readers import open_save
from shoal.hf.conversion import to_stored
from shoal.hf.models import bare_name
from shoal.hf.weight_files import LazyTensor


def export_save(model: Any, saves: Path, folder: Path, precision: str) -> None:
    """As `export` does, from the latest save of the model."""
    exporter.export(saves, folder, None, precision, as_dcp=False)
    with open_save(require_save(saves, None)) as snapshot:
        adapter = {n: stored.read() for n, stored in snapshot.model.items() if is_adapter(n)}
    if adapter:
        model.save_pretrained(folder / "adapter", state_dict=adapter, save_embedding_layers=False)


@torch.no_grad()
def export(model: Any, folder: Path) -> None:
    """Writes what `save_pretrained` would. LoRA is merged in, and also saved in a folder."""
    state = model.state_dict(keep_vars=True)
    adapter = {name: tensor for name, tensor in state.items() if is_adapter(name)}
    if adapter:
        values = {name: tensor.detach().cpu() for name, tensor in adapter.items()}
        model.save_pretrained(folder / "adapter", state_dict=values, save_embedding_layers=False)
    adapted = {
        id(_adapted_weight(layer)): partial(layer.get_delta_weight, "default")
        for layer in model.modules()
        if "default" in getattr(layer, "lora_A", {})
    }
    tensors = {}
    for name, tensor in untied({n: t for n, t in state.items() if n not in adapter}).items():
        like = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        read = partial(_read, tensor, adapted.get(id(tensor)))
        tensors[bare_name(name)] = LazyTensor(like, read, (name,))
    base = model.get_base_model() if adapter else model
    with torch.device("meta"):
        outline = type(base)(copy.deepcopy(base.config))  # Without PEFT's layers.
    write_model(folder, [_part(key, each) for key, each in to_stored(outline, tensors).items()])

    base.config.dtype, base.config.architectures = base.dtype, [type(base).__name__]
    base.config.save_pretrained(folder)
    if base.can_generate():
        # Its `save_pretrained` refuses settings that load well, such as an unused temperature.
        base.generation_config.to_json_file(folder / "generation_config.json")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _part(key: str, tensor: LazyTensor) -> Part:
    like, run = tensor.like, range(tensor.like.numel())
    shape = tuple(like.shape)
    return Part(key, like.dtype, shape, run, lambda: [tensor.read().contiguous().view(-1)])


def _adapted_weight(layer: Any) -> Any:
    """PEFT adapts stacked experts, which are no linear layer, by the parameter's name."""
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def _read(tensor: Tensor, change: Callable[[], Tensor] | None) -> Tensor:
    values = tensor.detach()
    return values if change is None else (values + change()).to(values.dtype)
