"""The `Engine` of a job with `--survive`. See the note in `__init__.py`."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.logs import log
from shoal.checkpoint.load.loader import Loaded
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.checkpoint.readers import as_folder
from shoal.config import Offload
from shoal.data.batches import Plan, RestartableIterator
from shoal.data.digests import are_same_stream
from shoal.data.loader import RankLoader
from shoal.engine.engine import Engine
from shoal.engine.model_setup import ModelSetup
from shoal.engine.step import StepRequest, StepStats
from shoal.engine.survival.batches import SurvivingMicroBatches, SurvivingPlan
from shoal.engine.survival.evaluation import read_for_evaluation
from shoal.engine.survival.forwards import Forwards
from shoal.engine.survival.reconfiguration import Obstacle
from shoal.engine.survival.rescue import Keeper
from shoal.engine.survival.resharding import ReshardingEngine
from shoal.engine.survival.trial import Trial
from shoal.errors import ConfigError, ShoalError
from shoal.job import job
from shoal.optim.one_bit import OneBit
from shoal.optim.optimizers import Optimizers, has_post_hooks, run_step_hooks
from shoal.optim.wrapper import Needs
from shoal.sharding.context import EngineContext
from shoal.sharding.optimizer_shards import OptimizerShards
from shoal.sharding.params.initial_weights import Init

T = TypeVar("T")

_OWN_CALLS = (
    "Under --survive, train with engine.backward(loss) and engine.step(), in a loop over "
    "engine.batches(). The gradient of torch's own calls depends on the number of ranks."
)


class SurvivingEngine(ReshardingEngine):
    _last_save: tuple[int, Callable[[], None]] | None  # Its step, and how to make it again.
    _reduced_among: set[str]  # The members at the latest `all_reduce`.

    # The public calls

    def eval_batches(
        self, dataset: Any, micro_batch_size: int, *, collate_fn: Any = None, num_workers: int = 0
    ) -> Iterator[Any]:
        loader = self._make_loader(
            dataset, None, micro_batch_size, False, False, collate_fn, num_workers
        )
        return RestartableIterator(partial(read_for_evaluation, self, loader))

    def forward_backward(self, micro_batches: Iterable[Any], loss_fn: Any) -> list[Any]:
        def run() -> list[Any]:
            if self._pipeline and torch.is_grad_enabled():  # It makes no call of `backward`.
                self._loops.note_training([self])
            return Engine.forward_backward(self, micro_batches, loss_fn)

        if isinstance(micro_batches, SurvivingMicroBatches):
            if not self._pipeline and job.state(Trial).is_due:
                super().forward_backward(micro_batches.try_newcomers(), loss_fn)
            return self._repeat(run)
        if not self._pipeline or self._survivor.is_in_call:
            return run()
        if torch.is_grad_enabled():
            raise ShoalError(
                "Under --survive, give forward_backward() an item of engine.batches()."
            )
        with self._survivor.at_risk("a pipeline was evaluating"):
            return self._repeat(run)

    def zero_grad(self) -> None:
        self._survivor.call(super().zero_grad)
        self._is_committed = False
        self._restart_progress()
        self._loops.forget()

    def barrier(self) -> None:
        self._survivor.call(super().barrier)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        survivor, reduce = self._survivor, partial(super().all_reduce, value, op)
        if survivor.is_in_call:
            return reduce()
        result, members = survivor.call(reduce), survivor.members
        if not members >= survivor.evaluators:
            reason = "a rank was lost with its part of an evaluation's totals"
            survivor.give_up(Obstacle(reason, may_save=True))
        if not members >= self._reduced_among and self.rank == 0:
            log.warning("The result of all_reduce() lacks the values of the ranks that were lost.")
        self._reduced_among = members
        return result

    def state_dict(self) -> dict[str, Any]:
        return self._survivor.call(super().state_dict)

    @contextmanager
    def gathered(self, writable: bool = False) -> Iterator[None]:
        survivor, enter = self._survivor, super().gathered
        with survivor.at_risk("the script was inside gathered()", not writable):
            survivor.call(lambda: self._calls.all_gather("gathered()", None))
            with ExitStack() as stack:
                survivor.call(lambda: stack.enter_context(enter(writable)))
                yield
                survivor.call(stack.close)

    def generate(self, *arguments: Any, **options: Any) -> Any:
        return self._survivor.call(partial(super().generate, *arguments, **options))

    def save(
        self, dir: Any, *, extra: Any = None, wait: bool = True, keep: int | None = None
    ) -> None:
        state = self._position.state
        save = partial(super().save, dir, extra=extra, wait=wait, keep=keep)

        def attempt() -> None:
            self._position.state = state  # It counts the saves.
            save()

        self._survivor.call(attempt)
        self._destination.note_save(as_folder(dir), extra)
        again = partial(self.save, dir, extra=None if wait else copy.deepcopy(extra), keep=keep)
        self._last_save, self._has_lost_save = (self.step_count, again), False

    def profile(self, dir: Any = None) -> Any:
        stack = ExitStack()
        stack.enter_context(self._survivor.at_risk("the script was inside profile()"))
        return _entering(stack, super().profile(dir))

    def close(self) -> None:
        if self in self._survivor.engines:
            self._survivor.call(lambda: self._saver.wait_for_saves("."))
            self._make_up_for_lost_save()
            self._survivor.engines.remove(self)
            self._watching.close()
        super().close()

    # What those build on

    def _start(self, model: nn.Module, optimizer: Any, scheduler: Any, init: Init) -> None:
        self._prepare(model, optimizer, scheduler)
        if dist.is_initialized() and not job.control:
            raise ConfigError(
                "Under --survive the engine makes torch's process group, and again for each change "
                "of the ranks. Leave out init_process_group()."
            )
        super()._start(model, optimizer, scheduler, init)
        self._ranks_per_copy = self.world_size // self._config.replicas
        with self._channel.collective("Engine()"):
            self._redundancy = self._choose_redundancy()
            self._refresh()
        self._survivor.add(self)

    def _prepare(self, model: nn.Module, optimizer: Any, scheduler: Any) -> Optimizers:
        self._last_save, self._has_lost_save = None, False
        optimizers = super()._prepare(model, optimizer, scheduler)
        self._reduced_among = self._survivor.members
        self._trains = bool(optimizers.wrappers)
        _refuse_settings(self, optimizers)
        return optimizers

    def _assemble(
        self,
        context: EngineContext,
        optimizers: Optimizers,
        setup: ModelSetup,
        shards: OptimizerShards,
    ) -> None:
        super()._assemble(context, optimizers, setup, shards)
        self._loop.refusal, self._position.logs = _OWN_CALLS, self.rank == 0
        self._stepper.publishing = cast(Any, self._survivor.tolerating)
        if self._parallel or (not context.is_shared and self._config.stage == 3):
            self._watching = job.state(Forwards).watch(self)
        if shards.owners:
            raise ConfigError(
                "--survive cannot keep the state of an optimizer that needs whole parameters which "
                "the model splits. Use Adam, AdamW or SGD, or no model parallelism."
            )

    def _make_loader(self, *arguments: Any) -> RankLoader:
        loader = super()._make_loader(*arguments)
        if loader.is_iterator and loader.num_workers:
            raise ConfigError("Under --survive, workers need a dataset that can be iterated again.")
        return replace(loader, all_gather=None, is_lazy=not loader.num_workers)

    def _comparing_streams(self, loader: RankLoader) -> RankLoader:
        """All ranks must open its first epoch together. A rank that joins opens it alone."""
        is_first, ranks = True, sum(map(len, loader.replicas))

        def compare(prefixes: list[Any]) -> list[Any]:
            nonlocal is_first
            if is_first:
                is_first, ours = False, list(itertools.chain(*prefixes))
                gathered = self._survivor.call(lambda: self._calls.all_gather("batches()", ours))
                if not are_same_stream(gathered, "ranks"):
                    raise ConfigError(
                        "Under --survive, a stream must not split itself by rank, as the ranks "
                        "change. Give every rank the whole dataset."
                    )
            return [prefixes] * ranks

        return replace(loader, all_gather=compare)

    def _plan_batches(self, loader: RankLoader, epochs: int | None) -> Plan:
        plan = super()._plan_batches(loader, epochs)
        return SurvivingPlan(**vars(plan), engine=self)

    def _repeat(self, work: Callable[[], T]) -> T:
        return self._loops.repeat(work)

    def _backward(self, loss: Tensor, engines: list[Engine], weight: Any, retains: bool) -> None:
        if not job.state(Trial).takes(loss, weight):
            run = partial(super()._backward, loss, engines, weight, retains)
            self._loops.backward(run, cast("list[SurvivingEngine]", engines))

    def _step(
        self, clip_norm: float | None, schedule: dict[str, Any], clears: bool = True
    ) -> StepStats:
        survivor, results = self._survivor, list[StepStats | None]()
        if not self._trains or self._calls.is_closed:
            self._calls.check_usable("step()", needs_optimizer=True)
        self._loops.finish(self)
        run_step_hooks(self._optimizers.wrappers, after=False)

        def agree() -> tuple[StepRequest, float]:
            wrappers, gradients = self._optimizers.wrappers, self._reduction.gradients
            self._loop.is_driven = True
            self._redundancy.is_stale |= gradients.common_factor(gradients.changes()) is None
            return self._stepper.agree(
                StepRequest(wrappers, clip_norm, True, has_post_hooks(wrappers))
            )

        def update() -> None:
            if not results:
                self._is_committed, self._buffers = False, {}
                results.append(self._stepper.update(*agreed))

        @cache
        def finish() -> None:
            self._stepper.after_update(cast(StepStats, results[0]), schedule)

        try:
            agreed = survivor.call(agree)
        except ShoalError:
            self._is_committed = bool(self._reduction.gradients.final)
            raise
        self._loops.note_step()
        survivor.before_rescue = finish
        survivor.call(update)
        survivor.before_rescue = lambda: None
        run_step_hooks(self._optimizers.wrappers, after=True)
        if self._reduction.gradients.final:
            self._reduction.gradients.hide()
        finish()
        return cast(StepStats, results[0])

    def _load(self, dir: Any, request: LoadOptions, may_save_there: bool = False) -> Loaded | None:
        loaded = self._survivor.call(partial(super()._load, dir, request, may_save_there))
        self._is_committed &= not loaded
        self._note_load(dir, request, loaded)
        return loaded

    def _note_load(self, dir: Any, request: LoadOptions, loaded: Loaded | None) -> None:
        if not request.weights_only:
            self._destination.note_load(as_folder(dir), loaded)

    # Called by the loops

    @property
    def _first_to_compute(self) -> int:
        return self._redundancy.progress.first if self._redundancy.progress else 0

    def _note_micro_batch(self, number: int) -> None:
        if self._redundancy.progress:
            self._redundancy.progress.note(number, self._reduction.losses)

    def _restart_progress(self) -> None:
        if self._redundancy.progress:
            self._redundancy.progress.restart()

    def _commit(self) -> None:
        final = self._reduction.finish("at the end of the micro-batches")
        with self._channel.collective("step()", has_arrived=True):
            self._model.sync_buffers(self._reduction.has_news)
            self._redundancy.commit(final)

    def _start_keeper(self) -> Keeper | None:
        if not self._destination.find():
            return None
        (holding,) = self._redundancy.list_holdings(None)
        return Keeper(self._state, holding, self.step_count, self._destination)

    def _make_up_for_lost_save(self) -> None:
        """For one in the background. A later step goes only where the script would resume it."""
        if not self._has_lost_save:
            return
        destination, self._has_lost_save = self._destination, False
        step, save = self._last_save or (None, None)
        is_there = self._survivor.call(
            lambda: all(self._calls.all_gather("save()", step == self.step_count))
        )
        may_replace = destination.is_resumable and destination.saved_in == destination.resumed_from
        if not is_there:
            later = partial(self.save, destination.saved_in, extra=destination.extra)
            save = later if may_replace else None
        if self.rank == 0:
            remedy = f"Saving step {self.step_count}." if save else "Its step has passed."
            log.warning(f"A save in {destination.saved_in} was lost with a rank. {remedy}")
        if save:
            save()


@contextmanager
def _entering(outer: ExitStack, inner: Any) -> Iterator[Any]:
    with outer, inner as value:
        yield value


def _refuse_settings(engine: Engine, optimizers: Optimizers) -> None:
    config, offload = engine._config, engine._config.offload or Offload()
    wrappers = optimizers.wrappers
    settings = {
        "diloco": config.diloco,
        "loco": config.loco,
        "a 1-bit optimizer": any(isinstance(each.optimizer, OneBit) for each in wrappers),
        "zenflow": offload.zenflow,
        "overlap": offload.overlap,
        "offload to disk": "disk" in (offload.optimizer, offload.weights),
        "expert_parallel": config.expert_parallel > 1,
        "an optimizer that needs all parameters together": any(
            each.needs is Needs.EVERYTHING for each in wrappers
        ),
    }
    if setting := next(filter(settings.get, settings), None):
        raise ConfigError(
            f"--survive cannot be combined with {setting}, whose state it keeps no copy of. Use "
            "--max-restarts in its place, and save often."
        )
