"""The optimizer step: check that the ranks agree, finish the gradient reduction, and update.

Note [Paused steps]
-------------------
`Engine.step` usually does all that in one collective call. If any rank's script wants to see the
gradient, or has edited something, the step *pauses* after the reduction. A second collective call
then checks that all ranks have done the same to gradients, weights and state, and updates.
"""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from shoal._utils.phases import phase
from shoal._utils.torch_internals import STEPPED_FLAG, in_backward
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control import totals
from shoal.config import Config
from shoal.data.position import record_step
from shoal.engine.backward_pass import Losses, ReadLosses
from shoal.engine.calls import Calls
from shoal.engine.gradients import Change, FinalGradient, Gradients
from shoal.engine.script_edits import ScriptEdits
from shoal.engine.step_report import Report, ReportExchange
from shoal.errors import RankFailure, ShoalError, pack_error
from shoal.hf.fusion.logits import before_weights_change
from shoal.optim.optimizers import repr_digest
from shoal.optim.wrapper import OptimizerWrapper, Shard
from shoal.parallel.parallel_model import ParallelModel
from shoal.sharding.params.partial_update import interrupt_deferred
from shoal.system.transfers import Download

T = TypeVar("T")

_REDUCTION, _UPDATE = "step()", "the update of step()"


@dataclass(frozen=True, kw_only=True)
class StepStats:
    """The result of `Engine.step`. It is the same on every rank.

    Attributes:
        step: The number of steps taken, including this one.
        loss: The loss, reduced over micro-batches and ranks as the gradient is. It is NaN if no
            rank called `backward`.
        grad_norm: The gradient's L2 norm before `Config.clip_norm` is applied.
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
class StepRequest:
    wrappers: Sequence[OptimizerWrapper]
    clip_norm: float | None
    skips_overflow: bool  # Whether a gradient that is not finite leaves the weights as they are.
    keeps_gradient: bool  # Whether the script may look at `.grad` afterwards.


class Stepper:
    def __init__(
        self,
        state: EngineState,
        config: Config,
        parallel: ParallelModel | None,
        calls: Calls,
        is_ordered: bool,
    ) -> None:
        self._state, self._parallel, self._calls = state, parallel, calls
        self._model, self._is_ordered = state.model, is_ordered
        self.takes_mean = config.reduce == "mean"
        self.losses, self._reports = Losses(state.model.gradients), ReportExchange(state, parallel)
        self.gradients = Gradients(state.model, lambda: self.finish_reduction("to read `.grad`"))
        self.edits = ScriptEdits(state, calls)
        self.count, self._has_news = 0, True
        self.refusal = ""  # Why the gradient cannot be reduced now, if it cannot.
        self._stepped: list[OptimizerWrapper] = []  # Those that have used the final gradient.
        self._stats: StepStats | None = None  # Of the first of their steps.
        self._is_weighted = False  # Whether the final gradient was divided by its losses' weights.
        self._carried: dict[int, Tensor | None] = {}  # Shards to add to the next one, or zeros.
        self._carried_loss, self._carries_values = 0.0, False
        state.model.on_drop = self._forget

    # Around backward calls

    def before_backward(self) -> None:
        """Keeps what the script has left in `.grad`. If it has looked, that needs all ranks."""
        gradients = self.gradients
        changes = gradients.changes()
        if not (gradients.final or changes):
            return
        if not gradients.final and gradients.has_values(changes):
            self._finish("after `.grad` was edited")
            changes = gradients.changes()
        if self._stepped and not gradients.remaining(changes):
            self._wait_for_readers()
            return
        if self._is_weighted and not self._stepped and gradients.has_values(changes):
            raise ShoalError(
                "The gradient has been read or edited, so no loss with a weight can be added to "
                "it. Take the step first, or call zero_grad()."
            )
        with self._calls.collective("zero_grad()", "or the lack of it", ends_step=True):
            self._require_alike(
                gradients.describe(changes) if gradients.has_values(changes) else {}
            )
            self._carry_over(changes)

    def after_backward(self) -> None:
        self.gradients.show(self._model.gradients.reached)

    def before_dummy_backward(self) -> None:
        """Under expert parallelism, a rank may have to serve others before its own next step."""
        if self.gradients.final:
            self._forget()

    def zero_grad(self) -> None:
        with self._calls.collective("zero_grad()", ends_step=True):
            self._require_alike({})
            self._model.drop_gradients()

    # The step

    def finish_reduction(self, purpose: str) -> FinalGradient:
        """All ranks call it, or `step`. Until a backward call, it then returns the same result."""
        if self.gradients.is_cleared() or (self._stepped and not self.gradients.is_shown):
            self.before_backward()
        return self.gradients.final or self._finish(purpose)

    def step(self, request: StepRequest) -> StepStats | None:
        """All ranks call it. It returns None if another optimizer has begun the step already."""
        self._calls.check_usable("step()", needs_optimizer=True)
        gradients = self.gradients
        if (
            any(wrapper in self._stepped for wrapper in request.wrappers)
            or gradients.is_cleared()
            or (self._stepped and not gradients.is_shown)
        ):
            self.before_backward()
        before_weights_change(self._model.parameters, only_trained=True)
        if not gradients.final:
            must_pause = bool(request.keeps_gradient or gradients.changes() or self.edits.are_due())
            must_pause |= bool(self._model.gradients.find_hooked())
            self._check_may_reduce()
            with phase("update"), self._calls.collective(_REDUCTION, ends_step=True):
                if not self._reduce(must_pause):
                    return self._update(request, 1.0)
            self._after_reduction()
        self.edits.share_rows(_UPDATE)
        with phase("update"), self._calls.collective(_UPDATE, ends_step=True):
            self._has_news = True  # The script may have run the model since.
            return self._update(*self._resume(request))

    def after_update(self, stats: StepStats, schedule: dict[str, Any] | None) -> None:
        """Advances the loss scale, and the schedulers if they get `schedule`. Not collective."""
        record_step()
        can_recover = self._state.loss_scale.update(overflowed=stats.skipped)
        if not stats.skipped:
            if schedule is not None:
                self._state.optimizers.advance_schedules(schedule)
            self._state.optimizers.schedule_steps += 1
        elif self._state.channel.rank == 0 and not can_recover:
            warnings.warn("A step was skipped, as its gradient is not finite.", stacklevel=5)

    def close(self) -> None:
        self.edits.close()
        self._forget()
        self.gradients.close()

    def _finish(self, purpose: str) -> FinalGradient:
        self._calls.check_usable("step()", needs_optimizer=True)
        self._check_may_reduce()
        with self._calls.collective(_REDUCTION, purpose, ends_step=True):
            self._reduce(pauses=True)
        return self._after_reduction()

    def _check_may_reduce(self) -> None:
        if in_backward():
            raise ShoalError(
                "The gradient is not complete during backward, so a hook cannot read `.grad` or "
                "step. Use parameter.register_hook(), or a post-accumulate hook on that parameter."
            )
        if self.refusal:
            raise ShoalError(self.refusal)

    def _after_reduction(self) -> FinalGradient:
        final = self.gradients.reduced
        self.gradients.show_only(final.indices)
        for index, hooks in self._model.gradients.find_hooked().items():
            for hook in list(hooks.values()) if index in final.indices else ():
                with torch.no_grad():
                    hook(self._model.parameters[index])
        return final

    def _reduce(self, pauses: bool) -> bool:
        """Returns whether any rank pauses. What it reads from an accelerator takes one wait.

        If any rank has an error, or they disagree, all drop the step's gradient and raise.
        """
        model, problems = self._model, _Problems()
        find_edits = None if pauses else problems.noting(self.edits.start_finding)
        problems.noting(model.gradients.check_valid)
        read_losses, read_news = self.losses.start_reading(), model.start_reading_buffers()
        uses_own_loader = self.losses.has_samples and not self._state.position.last_batch[0]
        plain_calls = self.losses.plain_calls
        model.gradients.clear()
        self.losses.clear()
        with phase("communication"):
            shards = model.placement.finish_reduction(sum(1 << index for index in self._carried))
            mismatch = self._parallel.sync_gradients(shards) if self._parallel else None
            squares = self._sum_squares(shards)
        # An edit comes first, as it may be the cause of the others.
        pauses |= bool(find_edits and problems.noting(find_edits, is_first=True))
        losses = problems.noting(read_losses) or ReadLosses([])
        report = Report(
            next(iter(problems), None),
            mismatch,
            losses.terms,
            losses.has_unweighted,
            uses_own_loader,
            squares,
            read_news(),
            plain_calls,
            None if pauses else self._describe_settings(),
        )
        refusal = None
        is_at_risk = model.placement.shares_weights and not pauses
        with phase("communication"), model.changing_weights() if is_at_risk else nullcontext():
            try:
                total = self._reports.exchange(report)
            except ShoalError as error:
                if isinstance(error, RankFailure):
                    raise
                refusal = error  # All ranks have it, so none has begun to update.
        if refusal:
            self._forget()
            model.placement.discard()
            raise refusal
        indices, self._has_news = model.placement.reduced, total.has_news
        if total.has_unweighted:  # Such parameters have no gradient, which is not one of zeros.
            masks = {int(each, 16) for each in self._state.channel.all_gather(hex(losses.weighted))}
            indices = [i for i in indices if i in self._carried or any(m >> i & 1 for m in masks)]
            shards = {index: shards[index] for index in indices if index in shards}
        divisor = total.divisor if self.takes_mean else 1.0
        self._is_weighted = self.takes_mean and total.is_weighted
        loss = total.loss / divisor + self._carried_loss
        self.gradients.final = FinalGradient(
            shards, indices, divisor, total.norm / divisor, loss, 1 / divisor
        )
        self._add_carried()
        return total.pauses

    def _resume(self, request: StepRequest) -> tuple[StepRequest, float]:
        """Applies what all ranks have done during the pause. Returns the gradient's factor too."""
        state, gradients, problems = self._state, self.gradients, _Problems()
        edits = problems.noting(lambda: self.edits.start_finding()())
        changes = gradients.changes()
        facts = gradients.describe(changes) | self.edits.describe()
        facts["the optimizer that steps"] = str(
            [state.optimizers.wrappers.index(wrapper) for wrapper in request.wrappers]
        )
        settings = self._describe_settings()
        error, digest = next(map(pack_error, problems), None), repr_digest((facts, settings))
        ours = [error, digest, request.keeps_gradient, self.edits.summarize(edits or {})]
        errors, digests, keep, summaries = zip(*state.channel.all_gather(ours), strict=True)
        try:
            state.channel.raise_any(errors, next(iter(problems), None))
            if len(set(digests)) > 1:
                self._reports.require_same_settings(settings)
                self._require_alike(facts)
            self.edits.commit(edits or {}, summaries)
        except ShoalError as refusal:
            if not isinstance(refusal, RankFailure):
                self.edits.discard()
                self._model.drop_gradients()
            raise
        if (factor := gradients.common_factor(changes)) is None:
            self._apply(changes)
        return replace(request, keeps_gradient=any(keep)), 1.0 if factor is None else factor

    def _update(self, request: StepRequest, factor: float) -> StepStats | None:
        state, model, gradients = self._state, self._model, self.gradients
        final = gradients.reduced
        holders, is_first = state.shards.holders, not self._stepped
        norm = final.norm * abs(factor)
        if is_first and request.clip_norm and not holders.keys() >= set(final.indices):
            norm = (
                abs(factor)
                * self._measure({i: s for i, s in final.shards.items() if i in holders})
                / final.divisor
            )
            self._sum_squares(final.shards)
        if is_first and request.clip_norm:  # The formula of torch's clip_grad_norm_.
            factor *= min(1.0, request.clip_norm / (norm + 1e-6))
        skipped = (
            self._stats.skipped
            if self._stats
            else request.skips_overflow and not math.isfinite(norm)
        )
        rate = state.optimizers.groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)
        indices = [i for i in final.indices if holders.get(i) in request.wrappers and not skipped]
        is_fused = all(wrapper.traits.fused for wrapper in request.wrappers)
        if all(wrapper.applies_scale(model.optimizer_device) for wrapper in request.wrappers):
            gradients.note_factor(factor)
            scale = factor / final.divisor
        else:
            gradients.scale_in_place(factor)
            scale = 1.0
        self.edits.before_update()
        # An optimizer's own `step` may fail before it changes anything. The model is then usable.
        may_fail_cleanly = state.channel.size == 1 and not is_fused
        masters = [shard.master for shard in final.shards.values()] if may_fail_cleanly else None
        with interrupt_deferred(), model.changing_weights(masters):
            if not skipped:
                state.shards.update(request.wrappers, final.shards, indices, scale)
            with phase("communication"):
                model.placement.end_step(indices)
        model.gradients.clear()
        with phase("communication"):
            model.sync_buffers(self._has_news)
            if model.compiled:
                model.compiled.replan(self._has_news)
        self.count += is_first
        stats = StepStats(
            step=self.count,
            loss=final.loss,
            grad_norm=norm,
            lr=lr,
            skipped=skipped,
            loss_scale=state.loss_scale.value,
        )
        self._stepped, self._stats = [*self._stepped, *request.wrappers], self._stats or stats
        for wrapper in request.wrappers:
            setattr(wrapper.optimizer, STEPPED_FLAG, True)
        if not request.keeps_gradient:
            self._forget()
        return stats if is_first else None

    def _apply(self, changes: dict[int, Change]) -> None:
        """Writes the changes to the sums. A parameter that had no gradient has no sum yet."""
        gradients, stepped, stats = self.gradients, self._stepped, self._stats
        final = gradients.reduced
        if set(gradients.remaining(changes)) <= set(final.indices):
            shards, indices = gradients.apply_in_place(changes)
            gradients.final = FinalGradient(
                shards, indices, 1.0, self._measure(shards), final.loss, 1.0
            )
            return
        self._carry_over(changes)
        self._model.end_accumulation()
        self._state.channel.arrive()
        self._reduce(pauses=True)
        gradients.final = replace(gradients.reduced, loss=final.loss)
        self._stepped, self._stats = stepped, stats

    def _carry_over(self, changes: dict[int, Change]) -> None:
        """Begins new sums, to which what is left in `.grad` will be added."""
        final, has_values = self.gradients.final, self.gradients.has_values(changes)
        carried = self.gradients.take_shards(changes)
        if not has_values:  # Ranks that used different parameters have zeroed different ones.
            zeroed = self._state.channel.all_gather(list(carried))
            carried = dict.fromkeys(index for theirs in zeroed for index in theirs)
        loss = final.loss if final and has_values and not self._stepped else 0.0
        self._model.drop_gradients(kept=carried)
        self._carried, self._carries_values = carried, has_values
        self._carried_loss = 0.0 if math.isnan(loss) else loss

    def _add_carried(self) -> None:
        final = self.gradients.reduced
        carried, self._carried, self._carried_loss = self._carried, {}, 0.0
        for index, values in carried.items():
            if values is not None:
                final.shards[index].gradient.add_(values, alpha=final.divisor)
        if carried and self._carries_values:
            self.gradients.final = replace(final, norm=self._measure(final.shards) / final.divisor)

    def _wait_for_readers(self) -> None:
        """Another rank may still be reading the last step's sums, which backward overwrites.

        Where a forward pass needs that rank too, it has finished. If not, its read raises.
        """
        channel = self._state.channel
        if not (self._model.placement.shards_weights or self._state.mesh.expert.size > 1):
            with channel.collective("a backward pass", "the first of its step"):
                channel.barrier()
        self._forget()

    def _forget(self, kept: Iterable[int] = ()) -> None:
        self.gradients.forget(kept)
        self.losses.clear()
        self._stepped, self._stats, self._is_weighted = [], None, False
        self._carried, self._carried_loss = {}, 0.0

    def _describe_settings(self) -> dict[str, str]:
        return self._state.optimizers.settings() | self.edits.averages.describe()

    def _require_alike(self, facts: dict[str, str]) -> None:
        self._state.channel.require_same(
            facts,
            "edits",
            "Every rank must do the same to the gradient and the optimizer, as it is one for all.",
            absent="as it was",
        )

    def _sum_squares(self, shards: dict[int, Shard]) -> int:
        blocks = self._model.placement.square_blocks(shards)
        blocks = blocks if blocks.is_cpu or self._is_ordered else blocks.sum(0, keepdim=True)
        return totals.fixed_sum_of_array(Download(blocks).get().double().numpy())

    def _measure(self, shards: dict[int, Shard]) -> float:
        """The norm of the sums. All ranks call it."""
        squares = {"squares": self._sum_squares(shards)}
        return math.sqrt(totals.all_reduce(self._state.channel, {}, squares).sums["squares"])


class _Problems(list[ShoalError]):
    def noting(self, check: Callable[[], T], is_first: bool = False) -> T | None:
        try:
            return check()
        except ShoalError as error:
            self.insert(0 if is_first else len(self), error)
            return None
