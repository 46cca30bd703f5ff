"""The optimizer step: check that the ranks agree, finish the gradient reduction, and update.

Note [Paused steps]
-------------------
`Engine.step` usually does all that in one collective call. If any rank's script wants to see the
gradient, or has edited something, the step *pauses* after the reduction. A second collective call
then checks that all ranks have done the same to gradients, weights and state, and updates.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from shoal._utils.logs import script_level
from shoal._utils.phases import phase
from shoal._utils.torch_internals import STEPPED_FLAG
from shoal.checkpoint.engine_state import EngineState
from shoal.data.position import record_step
from shoal.engine.calls import Calls
from shoal.engine.reduction import REDUCTION, Problems, Reduction
from shoal.errors import RankFailure, ShoalError, pack_error
from shoal.hf.fusion.logits import before_weights_change
from shoal.optim.optimizers import repr_digest
from shoal.optim.wrapper import OptimizerWrapper
from shoal.sharding.params.partial_update import interrupt_deferred

_UPDATE = "the update of step()"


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
    def __init__(self, state: EngineState, reduction: Reduction, calls: Calls) -> None:
        self._state, self._model, self._calls = state, state.model, calls
        self._gradients, self._edits = reduction.gradients, reduction.edits
        self.reduction, self.count = reduction, 0
        # Under --survive: what gets each update's optimizers, parameters and scale beforehand, and
        # the context of the collectives that follow it.
        self.before_update: (
            Callable[[Sequence[OptimizerWrapper], list[int], float], None] | None
        ) = None
        self.publishing: Callable[[], AbstractContextManager[None]] = nullcontext
        self._open_steps = 0  # Those that DiLoCo has yet to count.

    def step(self, request: StepRequest) -> StepStats | None:
        """All ranks call it. It returns None if another optimizer has begun the step already."""
        self._calls.check_usable("step()", needs_optimizer=True)
        gradients = self._gradients
        if (
            any(wrapper in self.reduction.stepped for wrapper in request.wrappers)
            or gradients.is_cleared()
            or (self.reduction.stepped and not gradients.is_shown)
        ):
            self.reduction.begin_sums()
        before_weights_change(self._model.parameters, only_trained=True)
        if not gradients.final:
            must_pause = bool(
                request.keeps_gradient or gradients.changes() or self._edits.are_due()
            )
            must_pause |= bool(self._model.gradients.find_hooked())
            self.reduction.check_may_reduce()
            with phase("update"), self._calls.collective(REDUCTION, ends_step=True):
                if not self.reduction.reduce(must_pause):
                    return self._update(request, 1.0)
            self.reduction.after_pause()
        self._edits.share_rows(_UPDATE)
        with phase("update"), self._calls.collective(_UPDATE, ends_step=True):
            self.reduction.has_news = True  # The script may have run the model since.
            return self._update(*self._resume(request))

    def agree(self, request: StepRequest) -> tuple[StepRequest, float]:
        """The first half of a paused `step`, after which `update` needs no other rank."""
        self._edits.share_rows(_UPDATE)
        with phase("update"), self._calls.collective(_UPDATE, ends_step=True):
            self.reduction.has_news = True
            return self._resume(request)

    def update(self, request: StepRequest, factor: float) -> StepStats | None:
        before_weights_change(self._model.parameters, only_trained=True)
        with phase("update"), self._state.channel.collective(_UPDATE, has_arrived=True):
            return self._update(request, factor)

    def after_update(self, stats: StepStats, schedule: dict[str, Any] | None) -> None:
        """Advances the loss scale, and the schedulers if they get `schedule`. Not collective."""
        record_step()
        can_recover = self._state.loss_scale.update(overflowed=stats.skipped)
        if not stats.skipped:
            if schedule is not None:
                self._state.optimizers.advance_schedules(schedule)
            self._state.optimizers.schedule_steps += 1
        elif self._state.channel.rank == 0 and not can_recover:
            warnings.warn(
                "A step was skipped, as its gradient is not finite.", stacklevel=script_level()
            )

    def close(self) -> None:
        self._edits.close()
        self._gradients.close()
        self.reduction.forget()

    def _resume(self, request: StepRequest) -> tuple[StepRequest, float]:
        """Applies what all ranks have done during the pause. Returns the gradient's factor too."""
        state, gradients, problems = self._state, self._gradients, Problems()
        edits = problems.noting(lambda: self._edits.start_finding()())
        changes = gradients.changes()
        if assigned := [index for index, each in changes.items() if isinstance(each, Tensor)]:
            problems.noting(lambda: self._model.gradients.check_attached(assigned))
        facts = gradients.describe(changes) | self._edits.describe()
        facts["the optimizer that steps"] = str(
            [state.optimizers.wrappers.index(wrapper) for wrapper in request.wrappers]
        )
        settings = self.reduction.describe_settings()
        error, digest = next(map(pack_error, problems), None), repr_digest((facts, settings))
        ours = [error, digest, request.keeps_gradient, self._edits.summarize(edits or {})]
        errors, digests, keep, summaries = zip(*state.channel.all_gather(ours), strict=True)
        try:
            state.channel.raise_any(errors, next(iter(problems), None))
            if len(set(digests)) > 1:
                self.reduction.reports.require_same_settings(settings)
                self.reduction.require_alike(facts)
            self._edits.commit(edits or {}, summaries)
        except ShoalError as refusal:
            if not isinstance(refusal, RankFailure):
                self._edits.discard()
                self._model.drop_gradients()
            raise
        if (factor := gradients.common_factor(changes)) is None:
            self.reduction.apply(changes)
        return replace(request, keeps_gradient=any(keep)), 1.0 if factor is None else factor

    def _end_local_steps(self, request: StepRequest, is_first: bool) -> set[int]:
        """A step ends once all optimizers have used its gradient, or else with the next one."""
        shards, stepped = self._state.shards, {*self.reduction.stepped, *request.wrappers}
        holders = {shards.holders.get(index) for index in self._gradients.reduced.indices}
        self._open_steps += is_first
        changed: set[int] = set()
        while shards.diloco and self._open_steps > bool(holders - stepped - {None}):
            self._open_steps -= 1
            changed |= shards.diloco.after_update()
        return changed

    def _update(self, request: StepRequest, factor: float) -> StepStats | None:
        state, model, gradients = self._state, self._model, self._gradients
        final = gradients.reduced
        holders, is_first = state.shards.holders, not self.reduction.stepped
        norm = final.norm * abs(factor)
        if is_first and request.clip_norm and not holders.keys() >= set(final.indices):
            norm = (
                abs(factor)
                * self.reduction.measure({i: s for i, s in final.shards.items() if i in holders})
                / final.divisor
            )
            self.reduction.sum_squares(final.shards)
        if is_first and request.clip_norm:  # The formula of torch's clip_grad_norm_.
            factor *= min(1.0, request.clip_norm / (norm + 1e-6))
        if is_first:
            self.reduction.was_skipped = request.skips_overflow and not math.isfinite(norm)
        skipped = self.reduction.was_skipped
        rate = state.optimizers.groups[0].get("lr")
        lr = math.nan if rate is None else float(rate)
        indices = [i for i in final.indices if holders.get(i) in request.wrappers and not skipped]
        is_fused = all(wrapper.traits.fused for wrapper in request.wrappers)
        if self.before_update:
            self.before_update(request.wrappers, indices, factor / final.divisor)
        if all(wrapper.applies_scale(model.optimizer_device) for wrapper in request.wrappers):
            gradients.note_factor(factor)
            scale = factor / final.divisor
        else:
            gradients.scale_in_place(factor)
            scale = 1.0
        self._edits.before_update()
        # An optimizer's own `step` may fail before it changes anything. The model is then usable.
        may_fail_cleanly = state.channel.size == 1 and not is_fused
        masters = [shard.master for shard in final.shards.values()] if may_fail_cleanly else None
        with interrupt_deferred(), model.changing_weights(masters):
            if not skipped:
                state.shards.update(request.wrappers, final.shards, indices, scale, final.divisor)
            with phase("communication"), self.publishing():
                if state.shards.diloco:
                    indices = sorted({*indices, *self._end_local_steps(request, is_first)})
                model.placement.end_step(indices)
        model.gradients.clear()
        with phase("communication"), self.publishing():
            model.sync_buffers(self.reduction.has_news)
            if model.compiled:
                model.compiled.replan(self.reduction.has_news)
        self.count += is_first
        stats = StepStats(
            step=self.count,
            loss=final.loss,
            grad_norm=norm,
            lr=lr,
            skipped=skipped,
            loss_scale=state.loss_scale.value,
        )
        self.reduction.stepped = [*self.reduction.stepped, *request.wrappers]
        for wrapper in request.wrappers:
            setattr(wrapper.optimizer, STEPPED_FLAG, True)
        if not request.keeps_gradient:
            gradients.stop_serving()
            self.reduction.forget()
        return stats if is_first else None
