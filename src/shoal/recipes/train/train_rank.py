"""One rank of `shoal train`. Its argument is the folder that `finetune` prepared."""

import os
import shutil
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from shoal._utils.logs import log_to_stderr
from shoal.checkpoint.export import live_model
from shoal.compat.deepspeed.config import factories, translation
from shoal.compat.deepspeed.config.settings import Settings
from shoal.compat.driver import scale_losses
from shoal.config import Config
from shoal.engine import Engine, StepStats
from shoal.errors import CheckpointError, ShoalError
from shoal.hf.pretrained import add_lora, causal_model
from shoal.optim.loss_scale import LossScaleConfig
from shoal.recipes.datasets.samples import IGNORED, SavedSamples, collate, count_targets
from shoal.recipes.train import fallback
from shoal.recipes.train.checkpoints import Checkpointer, NowhereToSave
from shoal.recipes.train.output import Output
from shoal.recipes.train.progress import Recorder, open_recorder, say
from shoal.recipes.train.recipe import Recipe

_AXES = ("tensor", "sequence", "expert")


def main(folder: Path) -> None:
    recipe, is_rank_0 = Recipe.read(folder), os.environ["RANK"] == "0"
    training, held_out = SavedSamples(folder / "training"), SavedSamples(folder / "held-out")
    steps, output = recipe.count_steps(len(training)), Output(recipe.output)

    log_to_stderr()
    torch.manual_seed(recipe.seed)
    model = build_model(recipe, with_weights=is_rank_0)
    _add_stop_tokens(model, recipe.stop_tokens)
    optimizer = make_optimizer(model, recipe)
    scheduler = make_scheduler(optimizer, recipe, steps)
    engine = Engine(model, optimizer, make_config(recipe), scheduler=scheduler, init=recipe.weights)
    scale_losses(engine, _scale_config(recipe))

    checkpointer = Checkpointer(engine, output.checkpoints, recipe, folder / "tokenizer")
    metrics = output.metrics_file(resumes=engine.step_count > 0)
    board = output.tensorboard_folder(checkpointer.extra["began"]) if recipe.tensorboard else None
    if is_rank_0 and engine.step_count:
        say(f"Resuming from step {engine.step_count}, which is saved in {checkpointer.latest}")
    record = open_recorder(engine.step_count, steps, metrics, board) if is_rank_0 else nullcontext()
    try:
        with record as recorder:
            _train(engine, model, recipe, training, held_out, recorder, checkpointer)
        if engine.step_count == steps and (recipe.is_sliced or not recipe.weights):
            # A tensor- or expert-parallel model is exported from this checkpoint. A quantised one
            # needs it in case the export fails, as its engine is closed by then.
            checkpointer.save_somewhere()
    except NowhereToSave as error:
        raise CheckpointError(f"{error}{_keep_weights(engine, model, recipe, folder)}") from None
    if engine.step_count < steps:
        if os.environ["LOCAL_RANK"] == "0":
            say(f"Saved step {engine.step_count}. The same command resumes from there.")
        sys.exit(128 + checkpointer.stop_signal)
    if not is_rank_0:  # They serve their shards until rank 0 has ended.
        return
    try:
        if recipe.is_sliced:
            live_model.export_checkpoint(
                model, checkpointer.latest, output.staging, recipe.precision
            )
        elif recipe.weights:
            live_model.export(model, output.staging)
        else:
            engine.close()
            live_model.export_quantised(model, output.staging)
        assert recorder
        recorder.write_lines()
        output.publish(metrics)
    except (OSError, SafetensorError, CheckpointError) as error:
        remedy = f"Fix the cause, and the same command resumes from {checkpointer.latest}."
        is_readable = recipe.weights and not recipe.is_sliced
        if is_readable and (kept := _write_to_fallback(model, recipe, folder, "model")):
            remedy = f"It is in {kept} instead.{fallback.warn_if_in_memory(kept)}"
        raise ShoalError(f"Cannot save the model in {output.folder}: {error}\n{remedy}") from None


def _keep_weights(engine: Engine, model: Any, recipe: Recipe, prepared: Path) -> str:
    """Saves only the weights, which need less space and no shared folder. Returns a message."""
    step, kept = engine.step_count, None
    with engine.gathered() if recipe.is_sliced or not recipe.weights else nullcontext():
        if engine.rank == 0:
            kept = _write_to_fallback(model, recipe, prepared, f"model-step-{step}")
    if engine.rank:
        engine.barrier()  # They serve their shards, until rank 0's error ends this.
    if not kept:
        return ""
    return (
        f" The model of step {step}, without the optimizer's state, is in {kept} on "
        f"{socket.gethostname()}.{fallback.warn_if_in_memory(kept)}"
    )


def _write_to_fallback(model: Any, recipe: Recipe, prepared: Path, name: str) -> Path | None:
    def write(folder: Path) -> None:
        shutil.copytree(prepared / "tokenizer", folder, dirs_exist_ok=True)
        if recipe.weights:
            live_model.export(model, folder)
        else:  # With LoRA this is the adapter alone, as a merge would edit the engine's weights.
            model.save_pretrained(folder)

    return fallback.keep_model(recipe, name, write)


def build_model(recipe: Recipe, with_weights: bool) -> Any:
    """Tensors left on the meta device are later filled from rank 0 or from `recipe.weights`."""
    dtype: Any = torch.float32 if recipe.precision == "fp32" else "auto"
    model = causal_model(recipe.model, dtype, with_weights and not recipe.weights)
    if recipe.activation_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if recipe.lora_rank:
        model = add_lora(model, recipe.lora_rank, with_weights)
    return model.train()


def make_config(recipe: Recipe) -> Config:
    config = Config(timeout=recipe.timeout)
    if recipe.config is not None:
        on_gpu = translation.has_gpu()
        config = translation.engine_config(Settings(recipe.config), on_gpu, recipe.timeout)
    degrees = {f"{axis}_parallel": getattr(recipe, f"{axis}_parallel") for axis in _AXES}
    degrees["replicas"] = recipe.replicas
    return replace(
        config, **degrees, precision=recipe.precision, clip_norm=recipe.clip_norm, seed=recipe.seed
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


def _add_stop_tokens(model: Any, taught: Sequence[int]) -> None:
    """Call it before any save, so that an exported checkpoint has them too."""
    own = model.generation_config.eos_token_id
    own = [own] if isinstance(own, int) else list(own or ())
    if new := [token for token in taught if token not in own]:
        model.generation_config.eos_token_id = own + new


def _scale_config(recipe: Recipe) -> LossScaleConfig:
    is_configured = recipe.config is not None and recipe.precision == "fp16"
    return translation.scale_config(Settings(recipe.config)) if is_configured else LossScaleConfig()


def _train(
    engine: Engine,
    model: Any,
    recipe: Recipe,
    training: SavedSamples,
    held_out: SavedSamples,
    recorder: Recorder | None,
    checkpointer: Checkpointer,
) -> None:
    steps = recipe.count_steps(len(training))
    eval_every = recipe.eval_every or -(-steps // 4)
    if held_out and not engine.step_count:
        first_loss = _evaluate(engine, model, held_out, recipe)
        if recorder:
            recorder.record_start(first_loss)
    batches = engine.batches(
        training, recipe.batch_size, recipe.micro_batch_size, epochs=None, collate_fn=collate
    )
    for stats, all_tokens, seconds in _take_steps(engine, model, batches, steps, recipe):
        due = held_out and (stats.step % eval_every == 0 or stats.step == steps)
        eval_loss = _evaluate(engine, model, held_out, recipe) if due else None
        if recorder:
            recorder.record_step(stats, all_tokens, seconds, eval_loss)
        skipped_in_a_row = checkpointer.extra["skipped in a row"] + 1 if stats.skipped else 0
        checkpointer.extra["skipped in a row"] = skipped_in_a_row
        gives_up = skipped_in_a_row >= 3 or (stats.skipped and stats.step == steps)
        # While fp16's loss scale can still come down, a skipped step is routine.
        has_diverged = gives_up and stats.loss_scale <= _scale_config(recipe).minimum
        if has_diverged or skipped_in_a_row == steps:
            raise ShoalError(
                f"Training diverged: the gradient of step {stats.step} is not finite. No model "
                "was saved. Try a lower --lr."
            )
        if stats.step < steps and checkpointer.after_step():
            return


def _take_steps(
    engine: Engine, model: Any, batches: Iterator[Any], steps: int, recipe: Recipe
) -> Iterator[tuple[StepStats, float, float]]:
    """Yields each step's statistics, tokens and seconds."""

    def take_step() -> tuple[StepStats, float, float]:
        started, tokens = time.perf_counter(), 0
        for batch in next(batches):
            engine.backward(_loss_of(model, batch, recipe), weight=count_targets(batch))
            tokens += batch["input_ids"].numel()
        return engine.step(), engine.all_reduce(tokens), time.perf_counter() - started

    # The first two steps also make the optimizer's state, and grow the heap.
    profiled = min(engine.step_count + 2, steps - 1) if recipe.profile else None
    while engine.step_count < steps:
        if engine.step_count != profiled:
            yield take_step()
            continue
        with engine.profile(folder := Output(recipe.output).profile) as profile:
            step = take_step()
        if engine.rank == 0:
            say(f"\n{profile}\n\nThe page and the trace are in {folder}.\n")
        yield step


def _loss_of(model: Any, batch: dict[str, Tensor], recipe: Recipe) -> Any:
    """A mask hides what follows each row's last label, so that fused blocks leave it out."""
    is_needed = (batch["labels"] != IGNORED).flip(1).cummax(1).values.flip(1)
    # Transformers makes it a matrix for each row, which only pays if much is left out.
    is_whole = all(getattr(recipe, f"{axis}_parallel") == 1 for axis in _AXES)
    mask = is_needed.long() if is_whole and is_needed.float().mean() < 0.95 else None
    return model(**batch, attention_mask=mask, use_cache=False).loss


def _evaluate(engine: Engine, model: Any, samples: SavedSamples, recipe: Recipe) -> float:
    total, targets = 0.0, 0
    model.eval()
    with torch.no_grad():
        for batch in engine.eval_batches(samples, recipe.micro_batch_size, collate_fn=collate):
            total += model(**batch, use_cache=False).loss.item() * count_targets(batch)
            targets += count_targets(batch)
    model.train()
    return engine.all_reduce(total) / engine.all_reduce(targets)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
