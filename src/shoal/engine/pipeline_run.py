"""`Engine.forward_backward` on a pipeline: runs this rank's part of a schedule.

Every action sends one message and takes one, whatever happens, so no error leaves a stage waiting.
Once a micro-batch's loss is known, its *outcome* travels with them to all stages. All replicas run
the same schedule, and one with fewer micro-batches only keeps pace in the actions that it lacks.

The first micro-batch of a new loss function runs alone. It shows how many passes the function
takes, since it may call the model more than once, and which tensors must cross the cuts. A later
one that takes more is finished alone too, after the schedule.
"""

import functools
import itertools
import operator
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoal._utils.patching import patched
from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState
from shoal.config import Config
from shoal.data import seeds
from shoal.engine.backward_pass import choose_weight, given_weight, propagate, readable_weight
from shoal.engine.calls import Calls
from shoal.engine.loss_function import LossFunction, call_loss_function
from shoal.engine.loss_terms import describe_terms
from shoal.engine.loss_weights import Weight
from shoal.engine.pipeline_inputs import CALL, Input, Message, make_fillers, read_inputs
from shoal.engine.reduction import Reduction
from shoal.errors import MismatchError, RankFailure, ShoalError, pack_error
from shoal.parallel.input_check import different_inputs_error
from shoal.parallel.parallel_model import ParallelModel
from shoal.parallel.pipeline import structure
from shoal.parallel.pipeline.schedules import Action, Work, make_schedule, simulate
from shoal.parallel.pipeline.stage_pass import StagePass, Usage
from shoal.sharding.grads.capture import Deferred
from shoal.sharding.grads.order import MicroBatch, micro_batch_loop
from shoal.sharding.partitioned.coordinator import alone_in_rounds

_PORTION = 16  # Micro-batches for each stage, so that the stages idle a sixteenth of the time.


@dataclass
class _Habits:
    """What is known of one loss function."""

    stages: int = 0  # That a micro-batch passes, in all calls of the model together.
    usage: Usage = field(default_factory=Usage)


class PipelineRunner:
    def __init__(
        self,
        state: EngineState,
        config: Config,
        parallel: ParallelModel,
        reduction: Reduction,
        calls: Calls,
    ) -> None:
        self.state, self.config, self.parallel = state, config, parallel
        self.reduction, self.calls = reduction, calls
        self._habits: dict[object, _Habits] = {}
        self._step = 0
        self.earlier = Counter[bool]()  # A replica's micro-batches in it, by whether they trained.

    def run(self, micro_batches: Iterable[Any], loss_fn: LossFunction, step: int) -> list[Any]:
        """All ranks call it."""
        if step != self._step:
            self._step, self.earlier = step, Counter()
        # An evaluation's micro-batches may be a whole dataset.
        most = None if torch.is_grad_enabled() else _PORTION * self.config.pipeline_stages
        remaining, results = iter(micro_batches), list[Any]()
        while True:
            outcomes, count = self._run_portion(itertools.islice(remaining, most), loss_fn)
            results += [structure.decode(outcome["result"]) for outcome in outcomes if outcome]
            if count != most:
                return results

    def _run_portion(
        self, micro_batches: Iterable[Any], loss_fn: LossFunction
    ) -> tuple[list[Message | None], int]:
        """Returns their outcomes, and the most that any replica had."""
        trains, mesh, step = torch.is_grad_enabled(), self.state.mesh, self._step
        key = trains, self.state.model.module.training, _code_of(loss_fn)
        habits = self._habits.pop(key, _Habits())  # It comes back unless the call fails.

        def seed_of(number: int) -> int:
            place = (self.earlier[trains] + number) * mesh.data.size + mesh.data.rank
            return seeds.derive_seed(self.config.seed, "pipeline", step, trains, place)

        inputs = list(read_inputs(micro_batches, seed_of))
        by_rank = self.calls.all_gather(CALL, [len(inputs), trains, habits.stages])
        counts, modes, stages = zip(*by_rank, strict=True)
        if len(set(modes)) > 1 or any(len({counts[r] for r in each}) > 1 for each in mesh.replicas):
            raise MismatchError(
                "The stages of a pipeline were given different numbers of micro-batches, or only "
                'some have gradients on. Use engine.batches, or shard by engine.mesh["data"].'
            )
        if len(set(stages)) > 1:
            habits = _Habits()
        if trains:
            self.reduction.before_backward()
        if mesh.expert.size > 1 and min(counts) < max(counts):
            inputs += make_fillers(inputs, counts, self.state, self.calls)
        run = _Run(self, inputs, loss_fn, habits)
        shard_group = (self.state.channel.shard_channel or self.state.channel).control
        with (
            seeds.preserving_generators(),
            self.parallel.in_lockstep(),
            alone_in_rounds(shard_group),
        ):
            run.execute(max(counts))
        self._habits[key] = habits
        self.earlier[trains] += max(counts)
        return [each.outcome for each in inputs if not each.is_filler], max(counts)


class _Run:
    def __init__(
        self, runner: PipelineRunner, inputs: list[Input], loss_fn: LossFunction, habits: _Habits
    ) -> None:
        assert runner.parallel.pipeline
        self._runner, self._state, self._pipeline = runner, runner.state, runner.parallel.pipeline
        self._inputs, self._loss_fn, self._habits = dict(enumerate(inputs)), loss_fn, habits
        self._links, self._model = self._pipeline.links, runner.state.model
        self._trains, self._error = torch.is_grad_enabled(), list[Exception]()
        self._defers = self._trains and runner.config.pipeline_schedule == "zero_bubble"
        # These are by stage and micro-batch.
        self._passes: dict[tuple[int, int], tuple[StagePass, Tensor | None]] = {}
        self._deferred = defaultdict[tuple[int, int], list[Deferred]](list)
        self._stages, self._micro_steps = self._pipeline.stages.count, 0
        self._set_position: Callable[[MicroBatch], None] = lambda _: None

    def execute(self, count: int) -> None:
        axis, first, unfinished = self._pipeline.axis, 0, list[int]()
        if count and not self._habits.stages:
            self._run_alone(0, start=0)
            first, unfinished = 1, self._share_news()
        if scheduled := self._habits.stages * (count > first):
            actions = _checked_schedule(axis.size, scheduled, count - first, self._defers)
            ours = actions[axis.rank]
            self._run([each._replace(micro_batch=each.micro_batch + first) for each in ours])
            unfinished = self._share_news()
        for number in unfinished:
            self._run_alone(number, start=scheduled)
            self._share_news()
        if self._trains:
            self._add_losses()
            self._runner.reduction.gradients.accept_fp32(True)

    def _run_alone(self, number: int, start: int) -> None:
        """Runs a micro-batch's passes from `start` on, and then all of its backward passes."""
        axis, links, ours = self._pipeline.axis, self._links, self._inputs.get(number)
        is_last_rank, message = axis.rank == axis.size - 1, (ours and ours.unsent) or {}
        for first in itertools.count(start, axis.size):
            stage, ends_round = first + axis.rank, not (first + axis.size) % self._stages
            with self._aborting():
                if is_last_rank and first:
                    links.send(links.next, f"F{first} {number}", message)
                message = self._forward(stage, number, is_last_rank and ends_round)
                if not is_last_rank:
                    links.send(links.next, f"F{stage + 1} {number}", message)
            is_done = "events" not in message or not is_last_rank
            if ends_round and all(self._runner.calls.all_gather(CALL, is_done)):
                break
        if ours:
            ours.unsent = None
        self._habits.stages = max(self._habits.stages, end := first + axis.size)
        with patched(self, _defers=False):
            stages = reversed(range(axis.rank, end, axis.size))
            self._run([Action(Work.BACKWARD, each, number) for each in stages])

    def _run(self, actions: list[Action]) -> None:
        links, axis = self._links, self._pipeline.axis
        last = max(each.stage for each in actions) - axis.rank + axis.size - 1
        sources = Counter(
            links.previous if work is Work.FORWARD else links.next
            for work, stage, _ in actions
            if (work is Work.FORWARD and stage) or (work is Work.BACKWARD and stage < last)
        )
        with self._aborting(), micro_batch_loop() as self._set_position:
            for peer, count in sources.items():
                links.expect(peer, count)
            for work, stage, number in actions:
                if work is Work.FORWARD:
                    message = self._forward(stage, number, stage == last)
                    if stage < last:
                        links.send(links.next, f"F{stage + 1} {number}", message)
                    elif "events" in message:
                        self._inputs[number].unsent = message
                elif work is Work.BACKWARD:
                    message = self._backward(stage, number, stage == last)
                    if stage:
                        links.send(links.previous, f"B{stage - 1} {number}", message)
                else:
                    self._add_deferred(self._deferred.pop((stage, number)))
                if work is not Work.FORWARD:
                    self._next_micro_step()
            links.flush()

    def _add_deferred(self, deferred: list[Deferred]) -> None:
        if deferred and not any(callable(each.gradient) for each in deferred):
            warnings.warn(
                "The zero-bubble schedule can put off only the gradients of fused linear layers, "
                "and this stage trains none. It only costs memory, so use '1f1b'.",
                stacklevel=1,
            )
        with phase("backward"):
            self._model.gradients.add_deferred(deferred)

    def _next_micro_step(self) -> None:
        """Each parameter gets its gradients in the micro-batches' order, so the sums are theirs."""
        self._micro_steps += 1
        self._set_position(MicroBatch(self._micro_steps * self._state.mesh.data.size, 0, None))

    def _forward(self, stage: int, number: int, is_last: bool) -> Message:
        links = self._links
        received = links.receive(links.previous, f"F{stage} {number}") if stage else None
        message, ours = dict[str, Any](), self._inputs.get(number)
        with self._model.placement.forward(), self._noting_errors():
            if ours and received is not None and "events" not in received:
                message, ours.outcome = received, received.get("outcome") or ours.outcome
            elif ours and not self._error:
                message = self._run_pass(ours, received, stage, number, is_last)
        self._model.end_forward(self._runner.earlier.total() + number)
        return message

    def _run_pass(
        self, ours: Input, received: Message | None, stage: int, number: int, is_last: bool
    ) -> Message:
        digest = ours.digest if received is None else received["inputs"]
        if None not in (digest, ours.digest) and digest != ours.digest:
            raise different_inputs_error()
        describe = functools.partial(describe_terms, batch=ours.position)
        stage_pass = StagePass(self._pipeline, stage, self._habits.usage, describe)

        def function() -> Any:
            # It may run twice on this rank, and may pop its labels or edit them in place.
            seeds.write_generators(ours.generators)
            return call_loss_function(self._loss_fn, structure.clone(ours.batch))

        restore_buffers = self._pipeline.keep_buffers(stage) if is_last else lambda: None
        has_ended = stage_pass.run(function, received, is_last)
        if is_last:
            self._require_experts_in_step(has_ended)
        if not has_ended:
            self._model.placement.leave_modules()
            restore_buffers()
            stage_pass.run(function, received, False)
        loss = None
        if stage_pass.message is None:
            loss, weight, result = stage_pass.result
            ours.outcome = {"result": _encode_result(result)}
            if self._trains:
                ours.outcome |= {"loss": loss.detach(), "weight": self._weigh(ours, loss, weight)}
        message, stage_pass.message, stage_pass.result = stage_pass.message, None, None
        self._passes[stage, number] = stage_pass, loss
        return {"outcome": ours.outcome} if message is None else message | {"inputs": digest}

    def _require_experts_in_step(self, has_ended: bool) -> None:
        experts = self._state.mesh.expert
        if experts.size > 1 and len(set(experts.all_gather(has_ended))) > 1:
            raise MismatchError(
                "With expert_parallel in a pipeline, loss_fn must call the model equally often for "
                "all micro-batches, as the replicas serve one another's experts in each call."
            )

    def _weigh(self, ours: Input, loss: Tensor, given: Any) -> Weight:
        if ours.is_filler:
            return Weight(0.0)
        losses, takes_mean = self._runner.reduction.losses, self._runner.reduction.takes_mean
        given = None if given is None else given_weight(given)
        weight = choose_weight(losses, loss, ours.position, takes_mean) if given is None else given
        return readable_weight(weight, [losses.gradients])

    def _backward(self, stage: int, number: int, is_last: bool) -> Message:
        received = {} if is_last else self._links.receive(self._links.next, f"B{stage} {number}")
        ours, outcome = self._inputs.get(number), received.get("outcome")
        if ours:
            ours.outcome = outcome = ours.outcome or outcome
        stage_pass, loss = None, None
        if outcome and (stage, number) in self._passes:
            stage_pass, loss = self._passes.pop((stage, number))
        weight, capture, root = Weight(0.0), self._model.gradients, None
        if stage_pass and outcome and self._trains and not self._error:
            weight = Weight(*outcome["weight"])
            root = stage_pass.root(dict(received.pop("gradients", ()))) if loss is None else loss
        if self._trains:
            scale, deferred = self._state.loss_scale.value, self._deferred[stage, number]
            with phase("backward"), capture.deferring(deferred) if self._defers else nullcontext():
                propagate(root, [capture], weight, scale, False, self._noting_errors)
            if ours:
                ours.reached |= capture.reached
        gradients = stage_pass.input_gradients if stage_pass else {}
        return {} if self._error else {"outcome": outcome, "gradients": list(gradients.items())}

    def _share_news(self) -> list[int]:
        """Raises if any rank has an error. Returns the micro-batches that are left unfinished."""
        usage, inputs, error = self._habits.usage, self._inputs, next(iter(self._error), None)
        reached = _union(each.reached for each in inputs.values())
        unfinished = [number for number, each in inputs.items() if each.unsent]
        with self._runner.calls.collective(CALL):
            ours = [error and pack_error(error), usage.take_news(), hex(reached), unfinished]
            errors, news, masks, numbers = zip(*self._state.channel.all_gather(ours), strict=True)
            if self._trains:
                self._runner.reduction.after_pipeline(_union(int(each, 16) for each in masks))
                self._model.gradients.is_interrupted |= any(errors)
            self._state.channel.raise_any(errors, error)
        for theirs in news:
            usage.learn(theirs)
        return sorted(set(itertools.chain(*numbers)))

    def _add_losses(self) -> None:
        reduction = self._runner.reduction
        for each in self._inputs.values():
            if each.outcome and (weight := Weight(*each.outcome["weight"])).counts:
                reduction.losses.add(weight, each.outcome["loss"], reached=each.reached)
                reduction.losses.has_samples |= not each.position

    @contextmanager
    def _noting_errors(self) -> Iterator[None]:
        """Ranks that divide a layer would wait for this one inside it, so then the job must end."""
        try:
            yield
        except Exception as error:
            if isinstance(error, RankFailure) or self._state.mesh.splits_layers:
                raise
            self._error.append(error)

    @contextmanager
    def _aborting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._state.channel.control.abort(error)
            raise


@functools.lru_cache(16)
def _checked_schedule(ranks: int, stages: int, count: int, defers: bool) -> list[list[Action]]:
    schedule = make_schedule(ranks, stages, count, defers)
    simulate(schedule)
    return schedule


def _union(masks: Iterable[int]) -> int:
    return functools.reduce(operator.or_, masks, 0)


def _code_of(function: Any) -> object:
    """It is the same for the closures that one `lambda` makes in each step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _encode_result(result: Any) -> Any:
    try:
        return structure.encode(result)
    except structure.NotSendable as error:
        advice = "For an output without a cache, call the model with use_cache=False."
        raise ShoalError(f"In the result of loss_fn, {error} {advice}") from None
