"""Builds a run's models, and the engines' settings, optimizer and schedule."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shoal.compat.deepspeed.config import factories, translation
from shoal.compat.deepspeed.config.settings import Settings
from shoal.config import Config
from shoal.diagnostics.planner.candidate import AXES
from shoal.hf.models import is_pretrained
from shoal.hf.pretrained import add_lora, causal_model
from shoal.optim.loss_scale import LossScaleConfig
from shoal.recipes.train.recipe import Recipe
from shoal.sharding.memory_check import OFFLOADS


def build_model(recipe: Recipe, with_weights: bool) -> Any:
    """Tensors left on the meta device are later filled from rank 0, or by `initial_weights`."""
    dtype: Any = torch.float32 if recipe.precision == "fp32" or recipe.from_scratch else "auto"
    model = causal_model(recipe.model, dtype, with_weights and recipe.is_quantised)
    if recipe.activation_checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)  # Its newer name.
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    if recipe.lora_rank:
        model = add_lora(model, recipe.lora_rank, with_weights)
    set_training_mode(model, recipe)
    return model


def build_frozen_model(recipe: Recipe, with_weights: bool) -> Any:
    assert recipe.frozen_model
    dtype: Any = torch.float32 if recipe.precision == "fp32" else "auto"
    model = causal_model(recipe.frozen_model, dtype, with_weights and not recipe.frozen_weights)
    return model.requires_grad_(False).eval()


def set_training_mode(model: Any, recipe: Recipe) -> None:
    """Only supervised training has dropout. The others compare the model with what it gave."""
    model.train(recipe.objective == "sft")
    for module in model.modules():
        if getattr(module, "gradient_checkpointing", False):  # It needs the flag to recompute.
            module.training = True


def initial_weights(model: Any, recipe: Recipe) -> str | Callable[[nn.Module], None] | None:
    """The engine's `init`."""
    if not recipe.from_scratch:
        return recipe.weights
    # Inner models come later, so each module gets the nearest one around it.
    owners = {
        each: part for part in model.modules() if is_pretrained(part) for each in part.modules()
    }
    return lambda module: owners[module]._init_weights(module)


def add_stop_tokens(model: Any, taught: Sequence[int]) -> None:
    """Call it before any save, so that an exported checkpoint has them too."""
    own = model.generation_config.eos_token_id
    own = [own] if isinstance(own, int) else list(own or ())
    if new := [token for token in taught if token not in own]:
        model.generation_config.eos_token_id = own + new


def make_config(recipe: Recipe) -> Config:
    offload = None if recipe.offload == "none" else OFFLOADS[recipe.offload]
    offload = replace(offload, folder=recipe.output) if offload and offload.folder else offload
    if offload and offload.weights == "disk" and recipe.sequence_chunk:
        offload = replace(offload, activations="disk")
    config = Config(
        timeout=recipe.timeout,
        stage=recipe.stage,
        offload=offload,
        sequence_chunk=recipe.sequence_chunk,
    )
    if recipe.config is not None:
        on_gpu = translation.has_gpu()
        config = translation.engine_config(Settings(recipe.config), on_gpu, recipe.timeout)
    options = {f"{axis}_parallel": getattr(recipe, f"{axis}_parallel") for axis in AXES}
    options |= {"replicas": recipe.replicas, "pipeline_schedule": recipe.pipeline_schedule}
    options |= {"quantize": recipe.quantize, "sequence_chunk": recipe.sequence_chunk}
    options["optimizer_state"] = recipe.optimizer_state
    return replace(
        config, **options, precision=recipe.precision, clip_norm=recipe.clip_norm, seed=recipe.seed
    )


def make_optimizer(model: torch.nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if (settings := Settings(recipe.config or {})).has_section("optimizer"):
        return factories.build_optimizer(settings, model, trained)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=recipe.learning_rate)


def make_scheduler(optimizer: torch.optim.Optimizer, recipe: Recipe, steps: int) -> Any:
    if (settings := Settings(recipe.config or {})).has_section("scheduler"):
        return factories.build_scheduler(settings, optimizer)
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: recipe.rate_factor(done, steps)
    )


def scale_config(recipe: Recipe) -> LossScaleConfig:
    is_configured = recipe.config is not None and recipe.precision == "fp16"
    return translation.scale_config(Settings(recipe.config)) if is_configured else LossScaleConfig()
