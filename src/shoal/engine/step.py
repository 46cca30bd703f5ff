"""The optimizer step: check that the ranks agree, finish the gradient reduction, and update."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control.totals import fixed_sum_of_array
from shoal.config import Config
from shoal.data.position import record_step
from shoal.engine.backward_pass import Losses, ReadLosses
from shoal.engine.step_report import Report, ReportExchange
from shoal.errors import RankFailure, ShoalError
from shoal.optim.wrapper import Shard
from shoal.parallel.parallel_model import ParallelModel
from shoal.sharding.params.partial_update import interrupt_deferred
from shoal.system.transfers import Download

T = TypeVar("T")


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
    def __init__(
        self, state: EngineState, config: Config, parallel: ParallelModel | None, is_ordered: bool
    ) -> None:
        self._state, self._parallel, self._is_ordered = state, parallel, is_ordered
        self._takes_mean = config.reduce == "mean"
        self.losses, self._reports = Losses(state.model.gradients), ReportExchange(state, parallel)
        self.count, self._has_news = 0, True

    def finish_reduction(self) -> FinalGradient:
        """All ranks call it. Further calls before the update return the same result.

        If any rank has an error, or they disagree, all drop the step's gradient and raise.
        """
        gradients = self._state.model.gradients
        if gradients.final:
            self._has_news = True  # The script may have run the model since.
        else:
            gradients.final = self._reduce()
        final: FinalGradient = gradients.final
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
            model.sync_buffers(self._has_news)
            if model.compiled:
                model.compiled.replan(self._has_news)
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

    def _reduce(self) -> FinalGradient:
        """All that it reads from an accelerator arrives in one wait, at the end."""
        model, problems = self._state.model, list[ShoalError]()

        def noting_problem(check: Callable[[], T]) -> T | None:
            try:
                return check()
            except ShoalError as error:
                problems.append(error)
                return None

        finish_check = noting_problem(model.start_check)
        noting_problem(model.gradients.check_valid)
        noting_problem(self._state.optimizers.check_unchanged)
        read_losses, read_news = self.losses.start_reading(), model.start_reading_buffers()
        uses_own_loader = self.losses.has_samples and not self._state.position.last_batch[0]
        model.gradients.clear()
        shards = model.placement.finish_reduction()
        mismatch = self._parallel.sync_gradients(shards) if self._parallel else None
        blocks = model.placement.square_blocks(shards)
        blocks = blocks if blocks.is_cpu or self._is_ordered else blocks.sum(0, keepdim=True)
        squares = fixed_sum_of_array(Download(blocks).get().double().numpy())
        host_problems = len(problems)
        if finish_check:
            noting_problem(finish_check)
        # An edit comes first, as it may be the cause of the others.
        problems[:] = [*problems[host_problems:], *problems[:host_problems]]
        losses = noting_problem(read_losses) or ReadLosses([])
        problem = next(iter(problems), None)
        report = Report(
            problem,
            mismatch,
            losses.terms,
            losses.has_unweighted,
            uses_own_loader,
            squares,
            read_news(),
        )
        refusal = None
        with model.changing_weights() if model.placement.shares_weights else nullcontext():
            try:
                divisor, loss, norm, has_unweighted, self._has_news = self._reports.exchange(report)
            except ShoalError as error:
                if isinstance(error, RankFailure):
                    raise
                refusal = error  # All ranks have it, so none has begun to update.
        if refusal:
            model.placement.discard()
            raise refusal
        if has_unweighted:  # Such parameters have no gradient, which is not one of zeros.
            masks = [
                int(each, 16) for each in set(self._state.channel.all_gather(hex(losses.weighted)))
            ]
            shards = {i: shard for i, shard in shards.items() if any(m >> i & 1 for m in masks)}
        divisor = divisor if self._takes_mean else 1.0
        return FinalGradient(shards, divisor, norm / divisor, loss / divisor)
