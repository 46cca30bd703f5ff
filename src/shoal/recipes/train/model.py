"""The model that a recipe trains."""

from pathlib import Path
from typing import Any

import torch

from shoal.hf.pretrained import add_lora, causal_model
from shoal.recipes.train.recipe import Recipe


def build_model(recipe: Recipe, with_weights: bool) -> Any:
    """What is on the meta device comes from rank 0, or from `recipe.weights`."""
    dtype: Any = torch.float32 if recipe.precision == "fp32" else "auto"
    model = causal_model(recipe.model, dtype, with_weights and not recipe.weights)
    if recipe.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.lora_rank:
        model = add_lora(model, recipe.lora_rank, with_weights)
    return model.train()


def save_model(model: Any, recipe: Recipe, folder: Path) -> None:
    """As `export` does, for a model that was quantised. It must be whole."""
    if recipe.lora_rank:
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        model = model.merge_and_unload()
    model.save_pretrained(folder)
