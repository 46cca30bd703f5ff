"""The optimizer step: check that the ranks agree, finish the gradient reduction, and update."""

import math
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from shoal._utils.formatting import describe_by_rank
from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control.values import exact_sum
from shoal.config import Config
from shoal.data.position import record_step
from shoal.engine.backward_pass import Losses
from shoal.engine.loss_weights import ShareCheck, Weight, find_divisor
from shoal.errors import MismatchError, ShoalError, pack_error
from shoal.optim.optimizers import repr_digest
from shoal.optim.wrapper import Shard
from shoal.parallel.parallel_model import ParallelModel
from shoal.sharding.params.partial_update import interrupt_deferred

_SAME_LOSS_STEPS = 3


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """The result of `Engine.step`. It is the same on every rank.

    Attributes:
        step: The number of steps taken, including this one.
        loss: The loss, reduced over micro-batches and ranks as the gradient is. It is NaN if no
            rank called `backward`.
        grad_norm: The gradient's L2 norm before clipping.
        lr: The learning rate that the first parameter group used in this step.
        skipped: Whether the gradient was not finite. Such a step is counted, but leaves weights,
            optimizer state and schedulers unchanged. It warns, unless the loss scale can drop.
        loss_scale: The factor by which fp16 loss scaling multiplied the losses, or else 1.
    """

    step: int
    loss: float
    grad_norm: float
    lr: float
    skipped: bool
    loss_scale: float


@dataclass(frozen=True)
class FinalGradient:
    """A step's fully reduced gradient. No backward call can add to it."""

    shards: dict[int, Shard]  # By parameter index. They hold the sum, which is not yet divided.
    divisor: float
    norm: float
    loss: float


class Stepper:
    def __init__(self, state: EngineState, config: Config, parallel: ParallelModel | None) -> None:
        self._state, self._parallel = state, parallel
        self._takes_mean = config.reduce == "mean"
        self.losses = Losses(state.model.gradients)
        self.count = self._same_loss_steps = 0
        self._shares = ShareCheck()

    def finish_reduction(self) -> FinalGradient:
        """All ranks call it. Further calls before the update return the same result."""
        model = self._state.model
        if not model.gradients.final:
            divisor, loss = self._exchange_reports()
            with model.changing_weights() if model.placement.shares_weights else nullcontext():
                shards, norm = model.placement.finish_reduction()
            if self._parallel and self._state.channel.shard_channel:
                self._parallel.sync_gradients(shards)
                norm = self._parallel.gradient_norm(shards, model.placement.owned_spans)
            model.gradients.final = FinalGradient(shards, divisor, norm / divisor, loss / divisor)
        final: FinalGradient = model.gradients.final
        return final

    def update(self, clip_norm: float | None) -> StepStats:
        """Clips the gradient and updates the weights. All ranks call it, then `after_update`."""
        model, optimizers = self._state.model, self._state.optimizers
        with phase("communication"):
            final = self.finish_reduction()
        model.gradients.final, skipped = None, not math.isfinite(final.norm)
        rate = optimizers.groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)
        # The formula of torch's clip_grad_norm_.
        clip = min(1.0, (clip_norm or math.inf) / (final.norm + 1e-6))
        shards = {model.parameters[index]: shard for index, shard in final.shards.items()}
        # An optimizer's own `step` may fail before it changes anything. The model is then usable.
        is_fused = all(wrapper.traits.fused for wrapper in optimizers.wrappers)
        may_fail_cleanly = self._state.channel.size == 1 and not is_fused
        masters = [shard.master for shard in shards.values()] if may_fail_cleanly else None
        with interrupt_deferred(), model.changing_weights(masters):
            if not skipped:
                with model.placement.updating():
                    optimizers.update(shards, clip / final.divisor)
            with phase("communication"):
                model.placement.end_step()
        with phase("communication"):
            model.sync_buffers()
            if model.compiled:
                model.compiled.replan()
        self.count += 1
        return StepStats(
            step=self.count,
            loss=final.loss,
            grad_norm=final.norm,
            lr=lr,
            skipped=skipped,
            loss_scale=self._state.loss_scale.value,
        )

    def after_update(self, stats: StepStats, schedule: dict[str, Any]) -> None:
        """Advances the loss scale and the schedulers, which get `schedule`. Not collective."""
        record_step()
        can_recover = self._state.loss_scale.update(overflowed=stats.skipped)
        if not stats.skipped:
            self._state.optimizers.advance_schedules(schedule)
            self._state.optimizers.schedule_steps += 1
        elif self._state.channel.rank == 0 and not can_recover:
            warnings.warn("A step was skipped, as its gradient is not finite.", stacklevel=4)

    def _exchange_reports(self) -> tuple[float, float]:
        """Ends the accumulation, and returns the divisor and the summed loss of all ranks.

        If any rank reports an error, or they disagree, all drop the step's gradient and raise.
        """
        state, problem = self._state, None
        sharded, channel, optimizers = state.model, state.channel, state.optimizers
        try:
            sharded.check_intact()
            sharded.gradients.check_valid()
            optimizers.check_unchanged()
        except ShoalError as error:
            problem = error
        sharded.gradients.end_micro_step()
        settings = optimizers.settings()
        losses = [(weight, loss.item()) for weight, loss in self.losses.terms]
        last_batch = state.position.last_batch
        report = [problem and pack_error(problem), repr_digest(settings), last_batch, losses]
        uses_own_loader = self.losses.has_samples and not last_batch[0]
        sharded.gradients.clear()
        reports = sharded.placement.drain_and_all_gather(report)
        problems, digests, batches, terms = zip(
            *(channel.all_gather(report) if channel.shard_channel else reports), strict=True
        )
        weighted = [[(weight[0], loss) for weight, loss in theirs if weight[0]] for theirs in terms]
        if self._parallel and not any(problems):
            try:
                self._parallel.check_replicas(weighted)
            except MismatchError:
                sharded.placement.discard()
                raise
            terms, weighted = tuple(state.mesh.per_replica(terms)), state.mesh.per_replica(weighted)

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
        weights = [[Weight(*weight) for weight, _ in theirs] for theirs in terms]
        try:
            self._shares.check(weights)
            divisor = find_divisor([each for theirs in weights for each in theirs])
        except ShoalError as error:
            sharded.placement.discard()
            channel.raise_on_all(error)
        self._warn_of_same_losses(weighted if uses_own_loader else [])
        products = [weight * loss for theirs in weighted for weight, loss in theirs]
        return divisor if self._takes_mean else 1.0, exact_sum(products) if products else math.nan

    def _warn_of_same_losses(self, terms: list[list[tuple[float, float]]]) -> None:
        """Replicas whose losses are identical step after step are training on the same samples."""
        are_same = len(terms) > 1 and all(theirs == terms[0] for theirs in terms)
        are_same = are_same and any(loss for _, loss in terms[0])
        self._same_loss_steps = self._same_loss_steps + 1 if are_same else 0
        if self._same_loss_steps == _SAME_LOSS_STEPS and self._state.channel.rank == 0:
            warnings.warn(
                f"All ranks have had the same losses for {_SAME_LOSS_STEPS} steps, so they are "
                "training on the same samples. Use engine.batches(), or give your DataLoader a "
                "DistributedSampler.",
                stacklevel=7,
            )
