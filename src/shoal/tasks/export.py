"""Saves a Hugging Face model a tensor at a time, so that a sharded one is never whole."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.finding import open_save
from shoal.checkpoint.model_folder import untied, write_model
from shoal.checkpoint.tensor_files import Part
from shoal.sharding.weight_files import bare_name
from shoal.tasks.checkpoints import conversion
from shoal.tasks.checkpoints.inspection import require_save


def export_save(model: Any, saves: Path, folder: Path, precision: str) -> None:
    """As `export` does, from the latest save of the model."""
    conversion.export(saves, folder, None, precision, as_dcp=False)
    with open_save(require_save(saves, None)) as snapshot:
        adapter = {n: stored.read() for n, stored in snapshot.model.items() if is_adapter(n)}
    if adapter:
        model.save_pretrained(folder / "adapter", state_dict=adapter, save_embedding_layers=False)


@torch.no_grad()
def export(model: Any, folder: Path) -> None:
    """With LoRA, saves the merged model, and the adapter in a folder beside it."""
    state = model.state_dict(keep_vars=True)
    adapter = {name: tensor for name, tensor in state.items() if is_adapter(name)}
    if adapter:
        values = {name: tensor.detach().cpu() for name, tensor in adapter.items()}
        model.save_pretrained(folder / "adapter", state_dict=values, save_embedding_layers=False)
    adapted = {
        id(layer.get_base_layer().weight): partial(layer.get_delta_weight, "default")
        for layer in model.modules()
        if "default" in getattr(layer, "lora_A", {})
    }
    parts = []
    for name, tensor in untied({n: t for n, t in state.items() if n not in adapter}).items():
        chunks = partial(_read, tensor, adapted.get(id(tensor)))
        shape, run = tuple(tensor.shape), range(tensor.numel())
        parts.append(Part(bare_name(name), tensor.dtype, shape, run, chunks))
    write_model(folder, parts)

    base = model.get_base_model() if adapter else model
    base.config.dtype, base.config.architectures = base.dtype, [type(base).__name__]
    base.config.save_pretrained(folder)
    if base.can_generate():
        base.generation_config.save_pretrained(folder)


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _read(tensor: Tensor, change: Callable[[], Tensor] | None) -> list[Tensor]:
    values = tensor.detach()
    return [
        (values if change is None else (values + change()).to(values.dtype)).contiguous().view(-1)
    ]
