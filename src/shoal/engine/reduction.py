"""Completes the ranks' sums into a step's gradient, and keeps it as the script has left it."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from shoal._utils.phases import phase
from shoal._utils.torch_internals import in_backward
from shoal.checkpoint.engine_state import EngineState
from shoal.comm.control import totals
from shoal.config import Config
from shoal.engine.backward_pass import Losses, ReadLosses
from shoal.engine.calls import Calls
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.gradients import Change, Gradients
from shoal.engine.script_edits import ScriptEdits
from shoal.engine.step_report import Report, ReportExchange
from shoal.errors import RankFailure, ShoalError
from shoal.optim.wrapper import OptimizerWrapper, Shard
from shoal.parallel.parallel_model import ParallelModel
from shoal.sharding.placement import Fill
from shoal.system.transfers import Download

T = TypeVar("T")

REDUCTION = "step()"


class Reduction:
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
        self.losses, self.reports = Losses(state.model.gradients), ReportExchange(state, parallel)
        self.gradients = Gradients(state.model, self._finish_for_reader)
        self.edits = ScriptEdits(state, calls)
        self.has_news = True
        self.refusal = ""  # Why the gradient cannot be reduced now, if it cannot.
        self.read_refusal = ""  # The same, but only for a script that would look at it.
        self.stepped: list[OptimizerWrapper] = []  # Those that have used the final gradient.
        self.was_skipped = False  # Whether the first of their steps was skipped.
        self._is_weighted = False  # Whether the final gradient was divided by its losses' weights.
        self._carried: dict[int, Tensor | None] = {}  # Shards to add to the next one, or zeros.
        self._carried_loss, self._carries_values = 0.0, False
        self._reached_elsewhere = 0  # A bit for each parameter.
        state.model.on_drop = self.forget

    def before_backward(self) -> None:
        self.begin_sums()
        self.gradients.accept_fp32(False)

    def begin_sums(self) -> None:
        """Keeps what the script has left in `.grad`. If it has looked, that needs all ranks."""
        gradients = self.gradients
        changes = gradients.changes()
        if not (gradients.final or changes):
            return
        if not gradients.final and gradients.has_values(changes):
            self._finish("after `.grad` was edited")
            changes = gradients.changes()
        if self.stepped and not gradients.remaining(changes):
            self._wait_for_readers()
            return
        if self._is_weighted and not self.stepped and gradients.has_values(changes):
            raise ShoalError(
                "The gradient has been read or edited, so no loss with a weight can be added to "
                "it. Take the step first, or call zero_grad()."
            )
        with self._calls.collective("zero_grad()", "or the lack of it", ends_step=True):
            kept = {"the gradient": "kept"} | gradients.describe(changes)
            self.require_alike(
                kept if gradients.has_values(changes) else {"the gradient": "zeroed"}
            )
            self._carry_over(changes)

    def after_backward(self) -> None:
        self.gradients.show(self._model.gradients.reached)
        self.gradients.accept_fp32(True)

    def after_pipeline(self, reached: int) -> None:
        """All stages count a parameter as having a gradient if any has given it one."""
        self._reached_elsewhere |= reached
        self.gradients.show(reached)

    def before_dummy_backward(self) -> None:
        """Under expert parallelism, a rank may have to serve others before its own next step."""
        if self.gradients.final:
            self.gradients.stop_serving()
            self.forget()

    def zero_grad(self) -> None:
        with self._calls.collective("zero_grad()", ends_step=True):
            self.require_alike({})
            self._model.drop_gradients()

    def finish(self, purpose: str) -> FinalGradient:
        """All ranks call it, or `step`. Until a backward call, it then returns the same result."""
        if self.gradients.is_cleared() or (self.stepped and not self.gradients.is_shown):
            self.begin_sums()
        return self.gradients.final or self._finish(purpose)

    def check_may_reduce(self) -> None:
        if in_backward():
            raise ShoalError(
                "The gradient is not complete during backward, so a hook cannot read `.grad` or "
                "step. Use parameter.register_hook(), or a post-accumulate hook on that parameter."
            )
        if self.refusal:
            raise ShoalError(self.refusal)

    def reduce(self, pauses: bool) -> bool:
        """Returns whether any rank pauses. What it reads from an accelerator takes one wait.

        If any rank has an error, or they disagree, all drop the step's gradient and raise.
        """
        model, problems = self._model, Problems()
        find_edits = None if pauses else problems.noting(self.edits.start_finding)
        problems.noting(model.gradients.check_valid)
        read_losses, read_news = self.losses.start_reading(), model.start_reading_buffers()
        uses_own_loader = self.losses.has_samples and not self._state.position.last_batch[0]
        plain_calls = self.losses.plain_calls
        model.gradients.clear()
        self.losses.clear()
        with phase("communication"):
            kept = sum(1 << index for index in self._carried) | self._reached_elsewhere
            shards, self._reached_elsewhere = model.placement.finish_reduction(kept), 0
            mismatch = self._parallel.sync_gradients(shards) if self._parallel else None
            self._state.shards.average_among_workers(shards)
            squares = self.sum_squares(shards)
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
            None if pauses else self.describe_settings(),
        )
        refusal = None
        is_at_risk = model.placement.shares_weights and not pauses
        with phase("communication"), model.changing_weights() if is_at_risk else nullcontext():
            try:
                total = self.reports.exchange(report)
            except ShoalError as error:
                if isinstance(error, RankFailure):
                    raise
                refusal = error  # All ranks have it, so none has begun to update.
        if refusal:
            self.forget()
            model.placement.discard()
            raise refusal
        indices, self.has_news = model.placement.reduced, total.has_news
        if total.has_unweighted:  # Such parameters have no gradient, which is not one of zeros.
            masks = {int(each, 16) for each in self._state.channel.all_gather(hex(losses.weighted))}
            indices = [i for i in indices if i in self._carried or any(m >> i & 1 for m in masks)]
            shards = {index: shards[index] for index in indices if index in shards}
        divisor = total.divisor if self.takes_mean else 1.0
        self._is_weighted = self.takes_mean and total.is_weighted
        loss = total.loss / divisor + self._carried_loss
        # See the note in `sharding/workers/__init__.py`.
        divisor /= (workers := self._state.mesh.workers.size)
        norm = total.norm / math.sqrt(workers) / divisor
        self.gradients.final = FinalGradient(shards, indices, divisor, norm, loss, 1 / divisor)
        self._add_carried()
        return total.pauses

    def after_pause(self) -> FinalGradient:
        final = self.gradients.reduced
        self.gradients.show_only(final.indices)
        for index, hooks in self._model.gradients.find_hooked().items():
            for hook in list(hooks.values()) if index in final.indices else ():
                with torch.no_grad():
                    hook(self._model.parameters[index])
        return final

    def apply(self, changes: dict[int, Change]) -> None:
        """Writes the changes to the sums. A parameter that had no gradient has no sum yet."""
        gradients, before = self.gradients, (self.stepped, self.was_skipped)
        final = gradients.reduced
        if set(gradients.remaining(changes)) <= set(final.indices):
            shards, indices = gradients.apply_in_place(changes)
            gradients.final = FinalGradient(
                shards, indices, 1.0, self.measure(shards), final.loss, 1.0
            )
            return
        self._carry_over(changes)
        self._model.end_accumulation()
        self._state.channel.arrive()
        self.reduce(pauses=True)
        gradients.final = replace(gradients.reduced, loss=final.loss)
        self.stepped, self.was_skipped = before

    def restore(self, final: FinalGradient, fill: Fill) -> None:
        """Takes a gradient that was reduced before. All ranks call it, in a collective call."""
        model = self._model
        model.end_accumulation()
        self._state.channel.arrive()
        model.gradients.clear()
        shards = model.placement.finish_reduction(sum(1 << index for index in final.indices))
        for index, shard in shards.items():
            fill(index, range(shard.start, shard.start + len(shard.gradient)), shard.gradient)
        self.sum_squares(shards)
        self.gradients.final, self._is_weighted = replace(final, shards=shards), self.takes_mean
        self.gradients.show_only(final.indices)

    def forget(self, kept: Iterable[int] = ()) -> None:
        self.gradients.forget(kept)
        self.losses.clear()
        self.stepped, self.was_skipped, self._is_weighted = [], False, False
        self._carried, self._carried_loss, self._reached_elsewhere = {}, 0.0, 0

    def describe_settings(self) -> dict[str, str]:
        return self._state.optimizers.settings() | self.edits.averages.describe()

    def require_alike(self, facts: dict[str, str]) -> None:
        self._state.channel.require_same(
            facts,
            "edits",
            "Every rank must do the same to the gradient and the optimizer, as it is one for all.",
            absent="as it was",
        )

    def sum_squares(self, shards: dict[int, Shard]) -> int:
        blocks = self._model.placement.square_blocks(shards)
        blocks = blocks if blocks.is_cpu or self._is_ordered else blocks.sum(0, keepdim=True)
        return totals.fixed_sum_of_array(Download(blocks).get().double().numpy())

    def measure(self, shards: dict[int, Shard]) -> float:
        """The norm of the sums. All ranks call it."""
        squares = {"squares": self.sum_squares(shards)}
        total = totals.all_reduce(self._state.channel, {}, squares).sums["squares"]
        return math.sqrt(total / self._state.mesh.workers.size)

    def _finish_for_reader(self) -> FinalGradient:
        if self.read_refusal:
            raise ShoalError(self.read_refusal)
        return self.finish("to read `.grad`")

    def _finish(self, purpose: str) -> FinalGradient:
        self._calls.check_usable("step()", needs_optimizer=True)
        self.check_may_reduce()
        with self._calls.collective(REDUCTION, purpose, ends_step=True):
            self.reduce(pauses=True)
        return self.after_pause()

    def _carry_over(self, changes: dict[int, Change]) -> None:
        """Begins new sums, to which what is left in `.grad` will be added."""
        final, has_values = self.gradients.final, self.gradients.has_values(changes)
        carried = self.gradients.take_shards(changes)
        if not has_values:  # Ranks that used different parameters have zeroed different ones.
            zeroed = self._state.channel.all_gather(list(carried))
            carried = dict.fromkeys(index for theirs in zeroed for index in theirs)
        loss = final.loss if final and has_values and not self.stepped else 0.0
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
            self.gradients.final = replace(final, norm=self.measure(final.shards) / final.divisor)

    def _wait_for_readers(self) -> None:
        """Another rank may still be reading the last step's sums, which backward overwrites.

        Under expert parallelism it may need this rank's backward pass, so its read raises instead.
        """
        channel = self._state.channel
        if self._state.mesh.expert.size > 1:
            self.gradients.stop_serving()
        elif not self._model.placement.waits_to_overwrite:
            with channel.collective("a backward pass", "the first of its step"):
                channel.barrier()
        self.forget()


class Problems(list[ShoalError]):
    def noting(self, check: Callable[[], T], is_first: bool = False) -> T | None:
        try:
            return check()
        except ShoalError as error:
            self.insert(0 if is_first else len(self), error)
            return None
