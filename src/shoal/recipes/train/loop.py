"""The steps and evaluations of a run, for any objective."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shoal.engine import StepStats
from shoal.engine.survival.for_recipes import repeat_until_whole, share, survives
from shoal.errors import ShoalError
from shoal.recipes.datasets.splits import Mixture
from shoal.recipes.objectives.objective import Loss, MicroBatches, Objective
from shoal.recipes.train import models
from shoal.recipes.train.best import Best
from shoal.recipes.train.checkpoints import Checkpointer
from shoal.recipes.train.output import Output
from shoal.recipes.train.progress import Recorder, say


class _Step(NamedTuple):
    stats: StepStats
    means: dict[str, float]
    seconds: float


class _Totals:
    """Sums and counts of a rank's losses and metrics. They stay on the device until `reduce`."""

    def __init__(self, objective: Objective) -> None:
        self._engine, self._tokens = objective.engine, 0
        self._terms: dict[str, list[tuple[torch.Tensor, int, int]]] = {
            name: [] for name in ("loss", *objective.metrics)
        }

    def add(self, loss: Loss, with_loss: bool) -> None:
        self._tokens += loss.tokens
        if with_loss:
            self._terms["loss"].append((loss.loss, loss.weight, loss.weight))
        for name, values in loss.metrics.items():
            self._terms[name].append((values.float().sum(), 1, len(values)))

    def reduce(self) -> dict[str, float]:
        """Collective. The means over all ranks, and all their tokens."""
        rows = [
            [
                math.fsum(value.item() * factor for value, factor, _ in terms),
                sum(n for *_, n in terms),
            ]
            for terms in self._terms.values()
        ]
        ours = torch.tensor([[self._tokens, 0], *rows], dtype=torch.float64)
        (tokens, _), *rows = self._engine.all_reduce(ours).tolist()
        means = {name: a / b for name, (a, b) in zip(self._terms, rows, strict=True) if b}
        return means | {"tokens": tokens}


@dataclass(frozen=True)
class Loop:
    objective: Objective
    training: Mixture
    held_out: Mixture
    find_recorder: Callable[[int], Recorder | None]  # It takes the steps that are recorded.
    checkpointer: Checkpointer
    best: Best | None

    def run(self) -> None:
        """Until the last step, or a signal to stop."""
        engine, recipe = self.objective.engine, self.objective.recipe
        steps = recipe.count_steps(len(self.training))
        eval_every = recipe.count_steps_between_evaluations(steps)
        if self.held_out and not engine.step_count:
            first = repeat_until_whole(engine, self._evaluate)
            if recorder := self.find_recorder(0):
                recorder.record_start(first)
        for stats, means, seconds in self._take_steps(steps):
            is_due = self.held_out and (stats.step % eval_every == 0 or stats.step == steps)
            held_out = repeat_until_whole(engine, self._evaluate) if is_due else {}
            if recorder := self.find_recorder(stats.step - 1):
                recorder.record_step(stats, means.pop("tokens"), seconds, means | held_out)
            self._check_for_divergence(stats, steps)
            if self.best and held_out:
                self.best.offer(held_out["eval_loss"])
            if stats.step < steps and self.checkpointer.after_step():
                return

    def _take_steps(self, steps: int) -> Iterator[_Step]:
        engine, recipe = self.objective.engine, self.objective.recipe
        batches = engine.batches(
            self.training,
            recipe.batch_size,
            recipe.micro_batch_size,
            epochs=None,
            lengths=self.training.lengths,
            collate_fn=list,
        )
        # The first two steps also make the optimizer's state, and grow the heap.
        third = min(engine.step_count + 2, steps - 1)
        profiled = share(engine, "profile", lambda: {"step": third} if recipe.profile else {})
        while engine.step_count < steps:
            if engine.step_count != profiled.get("step"):
                yield self._take_step(batches)
                continue
            with engine.profile(folder := Output(recipe.output).profile) as profile:
                step = self._take_step(batches)
            if engine.rank == 0:
                say(f"\n{profile}\n\nThe page and the trace are in {folder}.\n")
            yield step

    def _take_step(self, batches: Iterator[MicroBatches]) -> _Step:
        engine, started, item = self.objective.engine, time.perf_counter(), next(batches)

        def run_passes() -> Callable[[], dict[str, float]]:
            totals = _Totals(self.objective)
            for loss in self.objective.losses(item):
                totals.add(loss, with_loss=False)
            # Otherwise it waits for the step, as it reads from the device.
            return totals.reduce().copy if survives(engine) else totals.reduce

        find_means = repeat_until_whole(engine, run_passes)
        return _Step(engine.step(), find_means(), time.perf_counter() - started)

    def _evaluate(self) -> dict[str, float]:
        objective, totals = self.objective, _Totals(self.objective)
        size = objective.recipe.micro_batch_size
        objective.model.eval()
        with torch.no_grad():
            batches = objective.engine.eval_batches(self.held_out, size, collate_fn=list)
            for loss in objective.losses(batches):
                totals.add(loss, with_loss=True)
        models.set_training_mode(objective.model, objective.recipe)
        means = totals.reduce()
        metrics = {f"eval_{name}": means[name] for name in objective.metrics}
        return {"eval_loss": objective.held_out_loss(means)} | metrics

    def _check_for_divergence(self, stats: StepStats, steps: int) -> None:
        extra = self.checkpointer.extra
        in_a_row = extra["skipped in a row"] = extra["skipped in a row"] + 1 if stats.skipped else 0
        gives_up = in_a_row >= 3 or (stats.skipped and stats.step == steps)
        # While fp16's loss scale can still come down, a skipped step is routine.
        has_diverged = gives_up and (
            stats.loss_scale <= models.scale_config(self.objective.recipe).minimum
        )
        if has_diverged or in_a_row == steps:
            raise ShoalError(
                f"Training diverged: the gradient of step {stats.step} is not finite. No model "
                "was saved. Try a lower --lr."
            )
