"""The step: the ranks agree that it is sound, complete the gradient, and update."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from shoal._utils.formatting import describe_by_rank
from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control.values import exact_sum
from shoal.config import Config
from shoal.data.position import note_step
from shoal.engine.backward_pass import Losses
from shoal.engine.loss_weights import Weight, find_divisor
from shoal.errors import MismatchError, ShoalError, pack_error
from shoal.optim.optimizers import digest
from shoal.optim.rule import Shard
from shoal.parallel.split_model import SplitModel
from shoal.sharding.params.torn import interrupt_deferred

_MOST_TWIN_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """What one step did. It is the same on every rank."""

    step: int  # How many steps have been taken, with this one.
    loss: float  # Reduced as the gradient is. NaN if no rank called backward.
    grad_norm: float  # Before clipping.
    lr: float  # What the first parameter group used in this step.
    skipped: bool  # The gradient was not finite, so weights and schedule stayed as they were.
    loss_scale: float  # What the losses were multiplied by for fp16's sake, or else 1.


@dataclass(frozen=True)
class FinalGradient:
    """A step's gradient, to which no more can be added."""

    shards: dict[int, Shard]  # Of the sum, which has yet to be divided.
    divisor: float
    norm: float
    loss: float


class Stepper:
    def __init__(
        self, state: EngineState, config: Config, split: SplitModel | None, ordered: bool
    ) -> None:
        self._state, self._split, self._ordered = state, split, ordered
        self._takes_mean = config.reduce == "mean"
        self.losses = Losses(state.model.gradients)
        self.count = self._twin_steps = 0

    def finish_reduction(self) -> FinalGradient:
        """All ranks call it. Until the step, it gives the same again."""
        gradients = self._state.model.gradients
        if not gradients.final:
            divisor, loss = self._agree()
            is_shared = self._state.model.placement.shares_weights
            with self._state.model.changing_weights() if is_shared else nullcontext():
                reduced = self._state.model.placement.reduce()
            if self._split and self._state.channel.shard_channel:
                parts = self._state.model.placement.parts
                norm = self._split.combine(reduced.shards, parts, exact=self._ordered)
                reduced = replace(reduced, norm=norm)
            gradients.final = FinalGradient(
                reduced.shards, divisor, reduced.norm / divisor, loss / divisor
            )
        final: FinalGradient = gradients.final
        return final

    def update(self, clip_norm: float | None) -> StepStats:
        """All ranks call it, and then `conclude`."""
        model, optimizers = self._state.model, self._state.optimizers
        with phase("communication"):
            final = self.finish_reduction()
        model.gradients.final, skipped = None, not math.isfinite(final.norm)
        rate = optimizers.learning_rate()
        # As torch's clip_grad_norm_ has it.
        clip = min(1.0, (clip_norm or math.inf) / (final.norm + 1e-6))
        shards = {model.parameters[index]: shard for index, shard in final.shards.items()}
        # Other people's optimizers may well fail before they have changed anything.
        is_watched = self._state.channel.size == 1 and not optimizers.are_fused
        masters = [shard.master for shard in shards.values()] if is_watched else None
        with interrupt_deferred(), model.changing_weights(masters):
            if not skipped:
                with model.placement.updating():
                    optimizers.update(shards, clip / final.divisor)
            with phase("communication"):
                model.placement.end_step()
        with phase("communication"):
            model.agree_on_buffers()
        self.count += 1
        return StepStats(
            step=self.count,
            loss=final.loss,
            grad_norm=final.norm,
            lr=rate,
            skipped=skipped,
            loss_scale=self._state.loss_scale.value,
        )

    def conclude(self, stats: StepStats, schedule: dict[str, Any]) -> None:
        """The part of a step that needs no other rank. `schedule` goes to the schedulers."""
        note_step()
        is_routine = self._state.loss_scale.update(overflowed=stats.skipped)
        if not stats.skipped:
            self._state.optimizers.advance_schedules(schedule)
            self._state.optimizers.schedule_steps += 1
        elif self._state.channel.rank == 0 and not is_routine:
            warnings.warn("A step was skipped, as its gradient is not finite.", stacklevel=4)

    def _agree(self) -> tuple[float, float]:
        """The divisor and the summed loss. If any rank refuses the step, all drop it and raise."""
        sharded, channel, optimizers = (
            self._state.model,
            self._state.channel,
            self._state.optimizers,
        )
        problem = None
        try:
            sharded.check_intact()
            sharded.gradients.check_sound()
            optimizers.check_unchanged()
        except ShoalError as error:
            problem = error
        sharded.gradients.end_micro_step()
        settings = optimizers.settings()
        own_terms = [(weight, loss.item()) for weight, loss in self.losses.terms]
        report = [
            problem and pack_error(problem),
            digest(settings),
            self._state.position.latest,
            own_terms,
        ]
        may_be_twin = self.losses.has_samples and not self._state.position.latest[0]
        sharded.gradients.clear()
        reports = sharded.placement.gather_reports(report)
        problems, digests, batches, terms = zip(
            *(channel.all_gather(report) if channel.shard_channel else reports), strict=True
        )
        weighed = [[(weight[0], loss) for weight, loss in theirs if weight[0]] for theirs in terms]
        if self._split and not any(problems):
            try:
                self._split.check_replicas(weighed)
            except MismatchError:
                sharded.placement.discard()
                raise
            per_replica = self._state.mesh.per_replica
            terms, weighed = tuple(per_replica(terms)), per_replica(weighed)

        batches, samples = zip(*batches, strict=True)
        differing = [len(set(each) - {""}) > 1 for each in (digests, batches, samples)]
        if any(problems) or any(differing):
            sharded.placement.discard()
            channel.raise_any(problems, problem)
            channel.require_same(
                settings, "hyperparameters", "Change them, and step schedulers, on every rank."
            )
            what = (
                f"are at different batches:\n{describe_by_rank(batches)}"
                if differing[1]
                else f"have different samples, with the digests:\n{describe_by_rank(samples)}"
            )
            raise MismatchError(
                f"The ranks {what}\nEvery rank must call batches() alike, with the whole dataset. "
                "If it is random, seed it alike on all."
            )
        try:
            divisor = find_divisor([Weight(*weight) for theirs in terms for weight, _ in theirs])
        except ShoalError as error:
            sharded.placement.discard()
            channel.raise_on_all(error)
        self._look_for_twins(weighed if may_be_twin else [])
        losses = [weight * loss for theirs in weighed for weight, loss in theirs]
        return divisor if self._takes_mean else 1.0, exact_sum(losses) if losses else math.nan

    def _look_for_twins(self, terms: list[list[tuple[float, float]]]) -> None:
        """Replicas that keep getting the very same losses have the same samples."""
        are_twins = len(terms) > 1 and all(theirs == terms[0] for theirs in terms)
        are_twins = are_twins and any(loss for _, loss in terms[0])
        self._twin_steps = self._twin_steps + 1 if are_twins else 0
        if self._twin_steps == _MOST_TWIN_STEPS and self._state.channel.rank == 0:
            warnings.warn(
                f"All ranks have had the same losses for {_MOST_TWIN_STEPS} steps, so they are "
                "training on the same samples. Use engine.batches(), or give your DataLoader a "
                "DistributedSampler.",
                stacklevel=7,
            )
