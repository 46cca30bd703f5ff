"""Exports the model of `shoal train`. LoRA is merged in, and also saved alone in `adapter/`."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.export import exporter
from shoal.checkpoint.export.hugging_face import Source, config_files, merged_weights, read
from shoal.checkpoint.format.model_folder import write_folder
from shoal.checkpoint.readers import open_checkpoint, require_checkpoint
from shoal.errors import CheckpointError
from shoal.hf.conversion import to_stored
from shoal.hf.description import describe


def export(model: Any, folder: Path) -> None:
    """Writes what `save_pretrained` would, one tensor at a time, and needs no checkpoint."""
    state, description = model.state_dict(keep_vars=True), describe(model, use_diff=True)
    if not description["files"]:
        raise CheckpointError("The model's config holds an object that JSON cannot. Remove it.")
    _save_adapter(model, state, folder)
    lora = description.get("lora", {})
    base = model.get_base_model() if lora else model
    with torch.device("meta"):
        meta_model = type(base)(copy.deepcopy(base.config))  # Without PEFT's layers.
    weights = to_stored(meta_model, merged_weights(state, lora, lambda name: state[name].dtype))
    write_folder(folder, weights, config_files(description["files"], weights))


def export_checkpoint(model: Any, root: Path, folder: Path, precision: str) -> None:
    """For a model that the ranks divide, whose full tensors only a checkpoint has."""
    exporter.export(root, folder, None, precision, as_dcp=False)
    with open_checkpoint(require_checkpoint(root, None)) as checkpoint:
        _save_adapter(model, checkpoint.model, folder)


def export_quantised(model: Any, folder: Path) -> None:
    """Only the quantiser can merge and save its weights. It needs the whole, unsharded model."""
    if _save_adapter(model, model.state_dict(), folder):
        model = model.merge_and_unload()
    model.save_pretrained(folder)


def _save_adapter(model: Any, state: Mapping[str, Source], folder: Path) -> bool:
    """Returns whether there is one."""
    adapter = {name: read(tensor).cpu() for name, tensor in state.items() if ".lora_" in name}
    if adapter:
        model.save_pretrained(folder / "adapter", state_dict=adapter, save_embedding_layers=False)
    return bool(adapter)
