"""What a DeepSpeed config means to `shoal train`. Its "auto" values come from the options."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from shoal.compat.deepspeed.config import translation
from shoal.compat.deepspeed.config.batch import resolve_batch
from shoal.compat.deepspeed.config.keys import (
    ACCUMULATION,
    LOG_SECTIONS,
    MICRO,
    SEQUENCE,
    TENSOR,
    TOTAL,
)
from shoal.compat.deepspeed.config.settings import Settings
from shoal.errors import ConfigError
from shoal.recipes.train.recipe import Recipe

_LR, _DECAY = "optimizer.params.lr", "optimizer.params.weight_decay"
_PEAK, _WARMUP = "scheduler.params.warmup_max_lr", "scheduler.params.warmup_num_steps"


@dataclass(frozen=True)
class ConfigResolver:
    """Reconciles the config with the options, in steps as more becomes known."""

    settings: Settings
    given: Collection[str]  # The options that the user typed.

    def apply(self, recipe: Recipe) -> Recipe:
        """Applies everything but the batch sizes and the schedule's length."""
        settings, given = self.settings, self.given
        values = {
            "fp16.enabled": (recipe.precision == "fp16", "--precision"),
            "bf16.enabled": (recipe.precision == "bf16", "--precision"),
            "gradient_clipping": (recipe.clip_norm or 0, "--clip-norm"),
            TENSOR: (recipe.tensor_parallel, "--tensor-parallel"),
            SEQUENCE: (recipe.sequence_parallel, "--sequence-parallel"),
            _LR: (recipe.learning_rate, "--lr"),
            _DECAY: (recipe.weight_decay, "--weight-decay"),
            "optimizer.params.betas": ([0.9, 0.999], "the default"),
            "optimizer.params.eps": (1e-8, "the default"),
            "scheduler.params.warmup_min_lr": (0, "the default"),
        }
        typed = [key for key, (_, option) in values.items() if option in given]
        settings.fill(values, binding=typed)
        for key in typed:
            if not key.startswith("optimizer") or settings.has_section("optimizer"):
                settings.set(key, values[key][0], f"from {values[key][1]}")
        peak = settings[_LR] if settings.has_value(_LR) else recipe.learning_rate
        settings.fill({_PEAK: (peak, "--lr")}, binding=[_PEAK] * ("--lr" in given))
        if "--lr" in given and settings["scheduler.type"] == "WarmupDecayLR":
            settings.set(_PEAK, peak, "from --lr")  # Its default is not the optimizer's rate.
        settings.check(translation.has_gpu())
        _refuse_unused(settings, given)
        own = translation.engine_config(settings, translation.has_gpu(), recipe.timeout)
        return replace(
            recipe,
            quantize=recipe.quantize or own.quantize,
            optimizer_state=recipe.optimizer_state
            if "--optimizer-state" in given
            else own.optimizer_state,
            precision=recipe.precision if settings.precision == "auto" else settings.precision,
            clip_norm=settings["gradient_clipping"] or None,
            tensor_parallel=settings[TENSOR] or 1,
            sequence_parallel=settings[SEQUENCE] or 1,
            config=settings.as_dict(),
        )

    def apply_batch(self, recipe: Recipe, ranks: int) -> Recipe:
        """Any world size can run any batch, so `ranks` matters only if the config depends on it."""
        settings, given = self.settings, self.given
        values = {
            TOTAL: (recipe.batch_size, "--batch-size"),
            MICRO: (recipe.micro_batch_size, "--micro-batch-size"),
        }
        sizes = Settings(settings.as_dict())
        sizes.origin = settings.origin
        for key, (value, option) in values.items():
            if option in given:
                sizes.fill({key: (value, option)}, binding=[key])
                sizes.set(key, value)
        has_auto = sizes.is_auto(TOTAL) or sizes.is_auto(ACCUMULATION)
        needs_options = has_auto or not settings.has_value(MICRO)
        is_elastic = sizes["elasticity.enabled"]
        if is_elastic or sizes.has_value(ACCUMULATION) or not (needs_options or sizes[TOTAL]):
            if not (sizes[TOTAL] or sizes[MICRO] or is_elastic):
                sizes.set(MICRO, recipe.micro_batch_size)
            total, micro, _ = resolve_batch(sizes, ranks)
        else:
            total, micro = (sizes[key] or value for key, (value, _) in values.items())
        return replace(recipe, batch_size=total, micro_batch_size=micro)

    def apply_replicas(self, recipe: Recipe, ranks: int) -> Recipe:
        slices = recipe.tensor_parallel * recipe.expert_parallel * recipe.pipeline_parallel
        sharded = ranks // slices
        replicas = translation.count_replicas(self.settings, sharded)
        if "--replicas" in self.given and replicas not in (1, recipe.replicas):
            raise ConfigError(
                f"{self.settings.origin} makes {replicas} replicas of {sharded} ranks, and "
                f"--replicas is {recipe.replicas}. Leave that option out."
            )
        return replace(recipe, replicas=max(replicas, recipe.replicas))

    def apply_length(self, recipe: Recipe, steps: int) -> Recipe:
        settings = self.settings
        warmup = steps // 10 if recipe.warmup_steps is None else recipe.warmup_steps
        values: dict[str, tuple[Any, str]] = {
            "scheduler.params.total_num_steps": (steps, "the number of steps"),
            _WARMUP: (max(warmup, 1), "--warmup-steps"),
        }
        settings.fill(values, binding=[_WARMUP] * (recipe.warmup_steps is not None))
        return replace(recipe, config=settings.as_dict())


def _refuse_unused(settings: Settings, given: Collection[str]) -> None:
    if settings.has_section("scheduler"):
        unused = {"--schedule"} | ({"--warmup-steps"} if _WARMUP not in settings.entries else set())
        if settings["scheduler.type"] in ("OneCycle", "LRRangeTest"):
            unused.add("--lr")
        if typed := sorted(unused & set(given)):
            raise ConfigError(
                f"{settings.origin} has a scheduler of its own. Leave out {typed[0]}."
            )
    usual = {"gradient_allreduce_op": "mean", "torch_autocast.enabled": False}
    for key, value in (usual | {"dataloader_drop_last": False}).items():
        if settings[key] != value:
            raise settings.error(key, "works with initialize(), and not with `shoal train`.")
    settings.ignore(
        ["managed_gradient_accumulation", "fp16.auto_cast", "hybrid_engine.enabled"],
        "there is no script",
    )
    logs = [key for section in LOG_SECTIONS for key in settings.keys_in(section)]
    settings.ignore(
        ["steps_per_print", "wall_clock_breakdown", *logs],
        "`shoal train` has its own log, and --tensorboard and --profile",
    )
