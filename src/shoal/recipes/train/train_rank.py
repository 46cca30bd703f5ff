"""One rank of `shoal train`. Its argument is the folder that `finetune` prepared."""

import os
import shutil
import socket
import sys
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from shoal._utils.logs import log_to_stderr
from shoal.checkpoint.export import live_model
from shoal.compat.driver import scale_losses
from shoal.engine import Engine
from shoal.engine.survival.for_recipes import begin_output, share, survives
from shoal.errors import CheckpointError, ShoalError
from shoal.hf.pretrained import load_tokenizer
from shoal.recipes.datasets.packing import Packer, find_abilities
from shoal.recipes.objectives.distill import Distillation
from shoal.recipes.objectives.dpo import Dpo
from shoal.recipes.objectives.frozen import FrozenModel
from shoal.recipes.objectives.grpo import Grpo
from shoal.recipes.objectives.objective import Objective
from shoal.recipes.objectives.sft import Supervised
from shoal.recipes.train import fallback, models
from shoal.recipes.train.best import Best
from shoal.recipes.train.checkpoints import Checkpointer, NowhereToSave
from shoal.recipes.train.data import Data
from shoal.recipes.train.loop import Loop
from shoal.recipes.train.output import PUBLISHED, Output
from shoal.recipes.train.plot import plot_losses
from shoal.recipes.train.progress import Recorder, open_recorder, say
from shoal.recipes.train.recipe import Recipe

_OBJECTIVES = {"sft": Supervised, "dpo": Dpo, "grpo": Grpo, "distill": Distillation}


def main(folder: Path) -> None:
    recipe, is_rank_0 = Recipe.read(folder), os.environ["RANK"] == "0"
    training, held_out = Data.read(folder).splits
    steps, output = recipe.count_steps(len(training)), Output(recipe.output)

    log_to_stderr()
    objective = _make_objective(recipe, steps, folder, is_rank_0)
    engine, model = objective.engine, objective.model
    checkpointer = Checkpointer(engine, output.checkpoints, recipe, folder / "tokenizer")
    best = (
        Best(engine, output.best, checkpointer, steps, recipe.reward_files)
        if recipe.keep_best
        else None
    )
    name = output.metrics_file(resumes=engine.step_count > 0).name
    logs = share(engine, "logs", lambda: {"metrics": name})
    if is_rank_0 and engine.step_count:
        say(f"Resuming from step {engine.step_count}, which is saved in {checkpointer.latest}")
    stack, recorders = ExitStack(), list[Recorder]()

    def find_recorder(steps_before: int) -> Recorder | None:
        """Under --survive, a rank may become rank 0 at any time."""
        if engine.rank == 0 and not recorders:
            board = (
                output.tensorboard_folder(checkpointer.extra["began"])
                if recipe.tensorboard
                else None
            )
            record = open_recorder(steps_before, steps, output.folder / logs["metrics"], board)
            recorders.append(stack.enter_context(record))
        return next(iter(recorders), None)

    try:
        with stack:
            find_recorder(engine.step_count)
            Loop(objective, training, held_out, find_recorder, checkpointer, best).run()
        # These cannot keep their weights if the export fails, as the engine is closed or broken.
        needs_checkpoint = recipe.is_quantised or survives(engine)
        if engine.step_count == steps and (recipe.exports_checkpoint or needs_checkpoint):
            checkpointer.save_somewhere()
    except NowhereToSave as error:
        raise CheckpointError(f"{error}{_keep_weights(engine, model, recipe, folder)}") from None
    if engine.step_count < steps:
        if os.environ["LOCAL_RANK"] == "0":
            say(f"Saved step {engine.step_count}. The same command resumes from there.")
        sys.exit(128 + checkpointer.stop_signal)
    saved = checkpointer.latest
    if best and best.is_earlier:
        engine.load(saved := best.folder, weights_only=True)
    if engine.rank:  # The other ranks serve their shards until rank 0 has ended.
        return
    begin_output(engine)
    if best:
        say(f"Keeping step {best.step or steps}, which has the lowest held-out loss.")
    metrics = output.folder / logs["metrics"]
    try:
        output.stage(folder)
        _export(engine, model, recipe, saved, output.staging)
        if (adapter := output.staging / "adapter").is_dir():  # It is used with these.
            shutil.copytree(folder / "tokenizer", adapter, dirs_exist_ok=True)
            with suppress(FileNotFoundError):
                shutil.copy(output.staging / "generation_config.json", adapter)
        for recorder in recorders:
            recorder.write_lines()
        plot_losses(metrics, output.staging / "loss.png")
        output.publish(metrics)
        (folder / PUBLISHED).touch()
    except (OSError, SafetensorError, CheckpointError) as error:
        remedy = f"Fix the cause, and the same command resumes from {checkpointer.latest}."
        is_readable = not (recipe.is_quantised or recipe.exports_checkpoint)
        if is_readable and (kept := _write_to_fallback(model, recipe, folder, "model")):
            remedy = f"It is in {kept} instead.{fallback.warn_if_in_memory(kept)}"
        raise ShoalError(f"Cannot save the model in {output.folder}: {error}\n{remedy}") from None


def _make_objective(recipe: Recipe, steps: int, prepared: Path, is_rank_0: bool) -> Objective:
    packers: list[Packer] = []

    def make_packer(model: Any, engine: Engine, name: str) -> Packer:
        is_split = recipe.fewest_ranks > 1 or recipe.sequence_chunk is not None
        probe = partial(find_abilities, model, engine.device, recipe.packs)
        abilities = share(engine, f"packer {len(packers)}", probe)
        packer = Packer(model, engine.device, abilities, is_split, recipe.pipeline_parallel > 1)
        packers.append(packer)
        if is_rank_0 and recipe.packs and not packer.packs:
            say(f"{name} would let packed samples see one another, so they are padded instead.")
        return packer

    torch.manual_seed(recipe.seed)
    model, config = models.build_model(recipe, with_weights=is_rank_0), models.make_config(recipe)
    models.add_stop_tokens(model, recipe.stop_tokens)
    optimizer = models.make_optimizer(model, recipe)
    scheduler = models.make_scheduler(optimizer, recipe, steps)
    init = models.initial_weights(model, recipe)
    engine = Engine(model, optimizer, config, scheduler=scheduler, init=init)
    scale_losses(engine, models.scale_config(recipe))
    packer, frozen = make_packer(model, engine, recipe.model), None
    if recipe.frozen_model:
        other = models.build_frozen_model(recipe, with_weights=is_rank_0)
        settings = replace(config, offload=None, clip_norm=None, quantize=None)
        its_engine = Engine(other, None, settings, init=recipe.frozen_weights)
        frozen = FrozenModel(its_engine, make_packer(other, its_engine, recipe.frozen_model))
    elif recipe.needs_frozen_model:
        frozen = FrozenModel(engine, packer, model.disable_adapter)
    tokenizer = load_tokenizer(str(prepared / "tokenizer")) if recipe.rewards else None
    return _OBJECTIVES[recipe.objective](engine, model, packer, frozen, tokenizer, recipe)


def _export(engine: Engine, model: Any, recipe: Recipe, checkpoints: Path, folder: Path) -> None:
    if recipe.exports_checkpoint:
        live_model.export_checkpoint(model, checkpoints, folder, recipe.precision)
    elif recipe.is_quantised:
        engine.close()
        live_model.export_quantised(model, folder)
    else:
        live_model.export(model, folder)


def _keep_weights(engine: Engine, model: Any, recipe: Recipe, prepared: Path) -> str:
    """Saves only the weights, which need less space and no shared folder. Returns a message."""
    step, kept = engine.step_count, None
    with engine.gathered() if recipe.is_sliced or recipe.is_quantised else nullcontext():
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
        if not (recipe.is_quantised or recipe.quantize):
            live_model.export(model, folder)
        else:  # With LoRA this is the adapter alone, as a merge would edit the engine's weights.
            model.save_pretrained(folder)

    return fallback.keep_model(recipe, name, write)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
