"""`Engine.forward_backward` on a pipeline: runs this rank's part of a schedule.

Every action sends one message and takes one, whatever happens, so no error leaves a stage waiting.
Once a micro-batch's loss is known, its *outcome* travels with them to all stages. All replicas run
the same schedule, and one with fewer micro-batches only keeps pace in the actions that it lacks.

The first micro-batch of a new loss function runs alone. It shows how many segments the function
takes, since it may call the model more than once, and which tensors must cross the cuts.
"""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState
from shoal.config import Config
from shoal.data import seeds
from shoal.data.batches import to_device
from shoal.engine.backward_pass import choose_weight, given_weight, propagate, readable_weight
from shoal.engine.calls import Calls
from shoal.engine.loss_function import LossFunction, call_loss_function
from shoal.engine.loss_weights import Weight
from shoal.engine.reduction import Reduction
from shoal.errors import MismatchError, RankFailure, ShoalError, pack_error
from shoal.parallel.input_check import different_inputs_error, digest_inputs
from shoal.parallel.parallel_model import ParallelModel
from shoal.parallel.pipeline import structure
from shoal.parallel.pipeline.schedules import Action, Work, make_schedule, simulate
from shoal.parallel.pipeline.segment import Segment, Usage
from shoal.sharding.grads.capture import Deferred
from shoal.sharding.grads.order import MicroBatch, current_micro_batch, micro_batch_loop

_CALL = "forward_backward()"

Message = dict[str, Any]


@dataclass
class _Input:
    """A micro-batch, and what becomes of it on this rank."""

    batch: Any
    position: MicroBatch | None  # If it comes from `Engine.batches`.
    generators: dict[str, Any]  # Their states, with which each of its segments begins.
    digest: int | None
    is_filler: bool = False  # It only keeps this rank's experts at work for other replicas.
    outcome: Message | None = None
    reached: int = 0  # A bit for each parameter that it has given a gradient here.


@dataclass
class _Habits:
    """What is known of one loss function."""

    segments: int = 0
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
        self._step = self.earlier = 0  # How many micro-batches a replica has had in that step.

    def run(self, micro_batches: Iterable[Any], loss_fn: LossFunction, step: int) -> list[Any]:
        """All ranks call it."""
        if step != self._step:
            self._step, self.earlier = step, 0
        trains, mesh = torch.is_grad_enabled(), self.state.mesh
        key = trains, self.state.model.module.training, _code_of(loss_fn)
        habits = self._habits.pop(key, _Habits())  # It comes back unless the call fails.
        seed = self.config.seed, "pipeline", step, trains

        def seed_of(number: int) -> int:
            return seeds.derive_seed(
                *seed, (self.earlier + number) * mesh.data.size + mesh.data.rank
            )

        inputs = list(_read_inputs(micro_batches, seed_of))
        by_rank = self.calls.all_gather(_CALL, [len(inputs), trains, habits.segments])
        counts, modes, segments = zip(*by_rank, strict=True)
        if len(set(modes)) > 1 or any(len({counts[r] for r in each}) > 1 for each in mesh.replicas):
            raise MismatchError(
                "The stages of a pipeline were given different numbers of micro-batches, or only "
                'some have gradients on. Use engine.batches, or shard by engine.mesh["data"].'
            )
        if len(set(segments)) > 1:
            habits = _Habits()
        if trains:
            self.reduction.before_backward()
        if mesh.expert.size > 1 and min(counts) < max(counts):
            inputs += self._make_fillers(inputs, max(counts) - len(inputs))
        run = _Run(self, inputs, loss_fn, habits)
        with seeds.preserving_generators(), self.parallel.in_lockstep():
            run.execute(max(counts))
        self._habits[key] = habits
        self.earlier += max(counts) * trains
        outcomes = [each.outcome for each in inputs if not each.is_filler]
        return [structure.decode(outcome["result"]) for outcome in outcomes if outcome]

    def _make_fillers(self, inputs: list[_Input], count: int) -> list[_Input]:
        """Another replica's micro-batch is as good as its own, if this one has none."""
        batch, mesh = inputs[-1].batch if inputs else None, self.state.mesh
        has_any = self.calls.all_gather(_CALL, bool(inputs))
        if not all(has_any):
            with self.calls.collective(_CALL), self.state.channel.sync_errors():
                is_lender = self.state.channel.rank == has_any.index(True)
                lent = structure.encode(batch) if is_lender else None
            borrowed = structure.decode(self.calls.all_gather(_CALL, lent)[has_any.index(True)])
            batch = batch if inputs else to_device(borrowed, self.state.model.placement.device)
        with seeds.seeded(mesh.data.rank):
            return [_Input(batch, None, seeds.read_generators(), None, True) for _ in range(count)]


class _Run:
    def __init__(
        self, runner: PipelineRunner, inputs: list[_Input], loss_fn: LossFunction, habits: _Habits
    ) -> None:
        assert runner.parallel.pipeline
        self._runner, self._state, self._pipeline = runner, runner.state, runner.parallel.pipeline
        self._inputs, self._loss_fn, self._habits = dict(enumerate(inputs)), loss_fn, habits
        self._links, self._model = self._pipeline.links, runner.state.model
        self._trains, self._error = torch.is_grad_enabled(), list[Exception]()
        self._defers = self._trains and runner.config.pipeline_schedule == "zero_bubble"
        # These are by stage and micro-batch.
        self._segments: dict[tuple[int, int], tuple[Segment, Tensor | None]] = {}
        self._deferred = defaultdict[tuple[int, int], list[Deferred]](list)
        self._micro_steps = 0
        self._set_position: Callable[[MicroBatch], None] = lambda _: None

    def execute(self, count: int) -> None:
        first = 0
        if count and not self._habits.segments:
            self._run_first_alone()
            self._finish(is_final=False)
            first = 1
        if count > first:
            size, segments = self._pipeline.axis.size, self._habits.segments
            actions = _checked_schedule(size, segments, count - first, self._defers)
            ours = actions[self._pipeline.axis.rank]
            self._run([each._replace(micro_batch=each.micro_batch + first) for each in ours])
        self._finish(is_final=True)

    def _run_first_alone(self) -> None:
        axis, stage = self._pipeline.axis, self._pipeline.axis.rank
        is_last_rank, is_over = axis.rank == axis.size - 1, False
        while not is_over:
            ends_round = (stage - axis.rank + axis.size) % self._pipeline.stages.count == 0
            with self._aborting():
                message = self._forward(stage, 0, is_last_rank and ends_round, is_first=True)
                if not is_last_rank:
                    self._links.send(self._links.next, f"F{stage + 1} 0", message)
            is_done = "events" not in message or not is_last_rank
            is_over = ends_round and all(self._runner.calls.all_gather(_CALL, is_done))
            if is_last_rank and not is_over:
                self._links.send(self._links.next, f"F{stage + 1} 0", message)
            stage += axis.size
        self._habits.segments = stage - axis.rank
        defers, self._defers = self._defers, False
        stages = range(axis.rank, self._habits.segments, axis.size)
        self._run([Action(Work.BACKWARD, each, 0) for each in reversed(stages)])
        self._defers = defers

    def _run(self, actions: list[Action]) -> None:
        links, last = self._links, self._habits.segments - 1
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
                elif work is Work.BACKWARD:
                    message = self._backward(stage, number)
                    if stage:
                        links.send(links.previous, f"B{stage - 1} {number}", message)
                else:
                    with phase("backward"):
                        self._model.gradients.add_deferred(self._deferred.pop((stage, number)))
                if work is not Work.FORWARD:
                    self._next_micro_step()
            links.flush()

    def _next_micro_step(self) -> None:
        """Each parameter gets its gradients in the micro-batches' order, so the sums are theirs."""
        self._micro_steps += 1
        self._set_position(MicroBatch(self._micro_steps * self._state.mesh.data.size, 0, None))

    def _forward(self, stage: int, number: int, is_last: bool, is_first: bool = False) -> Message:
        received = (
            self._links.receive(self._links.previous, f"F{stage} {number}") if stage else None
        )
        message, ours = dict[str, Any](), self._inputs.get(number)
        with self._model.placement.forward(), self._noting_errors():
            if ours and received is not None and "events" not in received:
                message, ours.outcome = received, received.get("outcome")
            elif ours and not self._error:
                message = self._run_segment(ours, received, stage, number, is_last, is_first)
        self._model.end_forward(self._runner.earlier + number)
        return message

    def _run_segment(
        self,
        ours: _Input,
        received: Message | None,
        stage: int,
        number: int,
        is_last: bool,
        is_first: bool,
    ) -> Message:
        digest = ours.digest if received is None else received["inputs"]
        if None not in (digest, ours.digest) and digest != ours.digest:
            raise different_inputs_error()
        segment = Segment(self._pipeline, stage, self._habits.usage)

        def function() -> Any:
            seeds.write_generators(ours.generators)
            return call_loss_function(self._loss_fn, _own_copy(ours.batch))

        if not segment.run(function, received, is_last, is_first):
            if not is_first:
                raise ShoalError(
                    "loss_fn has called the model more often than for its first micro-batch, for "
                    "which the pipeline was scheduled. Make the same calls for every micro-batch."
                )
            self._model.placement.leave_modules()
            segment.run(function, received, False, is_first)
        loss = None
        if segment.message is None:
            loss, weight, result = segment.result
            ours.outcome = {"result": _encode_result(result)}
            if self._trains:
                ours.outcome |= {"loss": loss.detach(), "weight": self._weigh(ours, loss, weight)}
        message, segment.message, segment.result = segment.message, None, None
        self._segments[stage, number] = segment, loss
        return {"outcome": ours.outcome} if message is None else message | {"inputs": digest}

    def _weigh(self, ours: _Input, loss: Tensor, given: Any) -> Weight:
        if ours.is_filler:
            return Weight(0.0)
        losses, takes_mean = self._runner.reduction.losses, self._runner.reduction.takes_mean
        given = None if given is None else given_weight(given)
        weight = choose_weight(losses, loss, ours.position, takes_mean) if given is None else given
        return readable_weight(weight, [losses.gradients])

    def _backward(self, stage: int, number: int) -> Message:
        is_last, ours = stage == self._habits.segments - 1, self._inputs.get(number)
        received = {} if is_last else self._links.receive(self._links.next, f"B{stage} {number}")
        segment, loss = self._segments.pop((stage, number), (None, None))
        outcome = ours and (ours.outcome or received.get("outcome"))
        if ours:
            ours.outcome = outcome
        weight, capture, root = Weight(0.0), self._model.gradients, None
        if segment and outcome and self._trains and not self._error:
            weight = Weight(*outcome["weight"])
            root = segment.root(dict(received.pop("gradients", ()))) if loss is None else loss
        if self._trains:
            scale, deferred = self._state.loss_scale.value, self._deferred[stage, number]
            with phase("backward"), capture.deferring(deferred) if self._defers else nullcontext():
                propagate(root, [capture], weight, scale, False, self._noting_errors)
            if ours:
                ours.reached |= capture.reached
        gradients = segment.input_gradients if segment else {}
        return {} if self._error else {"outcome": outcome, "gradients": list(gradients.items())}

    def _finish(self, is_final: bool) -> None:
        """Shares errors, and what the stages have learnt."""
        usage, reached, reduction = self._habits.usage, 0, self._runner.reduction
        for each in self._inputs.values():
            reached |= each.reached
        error = next(iter(self._error), None)
        with self._runner.calls.collective(_CALL):
            ours = [error and pack_error(error), usage.take_news(), hex(reached)]
            errors, news, masks = zip(*self._state.channel.all_gather(ours), strict=True)
            if any(errors):
                self._model.gradients.is_interrupted |= self._trains
                self._state.channel.raise_any(errors, error)
        for theirs in news:
            usage.learn(theirs)
        if is_final and self._trains:
            for each in self._inputs.values():
                if each.outcome and (weight := Weight(*each.outcome["weight"])).counts:
                    reduction.losses.add(weight, each.outcome["loss"], reached=each.reached)
                    reduction.losses.has_samples |= not each.position
            reduction.after_pipeline(functools.reduce(int.__or__, (int(m, 16) for m in masks)))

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


def _read_inputs(micro_batches: Iterable[Any], seed_of: Callable[[int], int]) -> Iterator[_Input]:
    for number, batch in enumerate(micro_batches):
        if position := current_micro_batch():  # The step checks that ranks agree on those.
            yield _Input(batch, position, seeds.read_generators(), None)
            continue
        with seeds.seeded(seed_of(number)):
            generators = seeds.read_generators()
        digest = None if batch is None else digest_inputs(structure.flatten([batch]))
        yield _Input(batch, None, generators, digest)


def _code_of(function: Any) -> object:
    """It is the same for the closures that one `lambda` makes in each step."""
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__code__", type(function))


def _own_copy(batch: Any) -> Any:
    """The function may run twice on this rank, and may pop its labels."""
    return batch if isinstance(batch, Tensor) else copy.copy(batch)


def _encode_result(result: Any) -> Any:
    try:
        return structure.encode(result)
    except structure.NotSendable as error:
        raise ShoalError(f"In the result of loss_fn, {error}") from None
