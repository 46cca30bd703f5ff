"""The model that a recipe trains."""

from typing import Any

import torch

from shoal.hf.pretrained import add_lora, causal_model
from shoal.recipes.train.recipe import Recipe


def build_model(recipe: Recipe, with_weights: bool) -> Any:
    """Tensors left on the meta device are later filled from rank 0 or from `recipe.weights`."""
    dtype: Any = torch.float32 if recipe.precision == "fp32" else "auto"
    model = causal_model(recipe.model, dtype, with_weights and not recipe.weights)
    if recipe.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.lora_rank:
        model = add_lora(model, recipe.lora_rank, with_weights)
    return model.train()
