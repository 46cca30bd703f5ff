"""The engine: one model, its optimizers, and the training step over all ranks."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property, partial
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from shoal._utils.phases import phase
from shoal.checkpoint.engine_state import EngineState, Initial, describe_conditions
from shoal.checkpoint.load.loader import Loaded, Loader
from shoal.checkpoint.load.model_match import Rename, Request
from shoal.checkpoint.readers import has_saves
from shoal.checkpoint.save.saver import Saver
from shoal.comm.control import bootstrap, values
from shoal.comm.control.channel import Channel
from shoal.config import Config, require_choice, require_integer
from shoal.data.batches import Batches, Repeatable, move, read_epoch
from shoal.data.position import Position
from shoal.data.reader import Reader
from shoal.data.seeds import derive_seed, seeded
from shoal.engine.backward_pass import check_loss, run_backward
from shoal.engine.loss_weights import Weight
from shoal.engine.model_setup import place, reclaim
from shoal.engine.step import FinalGradient, Stepper, StepStats
from shoal.engine.unmanaged_optimizers import noting_unmanaged
from shoal.errors import ConfigError, ShoalError
from shoal.generation import rollout
from shoal.optim.loss_scale import LossScale
from shoal.optim.optimizers import Optimizers, warn_of_unsharded
from shoal.profile.recorder import record
from shoal.profile.results import Profile
from shoal.sharding.context import describe_settings, make_context
from shoal.sharding.grads.order import current_micro_batch, enter_collective
from shoal.sharding.params.initial_weights import Init

Collate = Callable[[list[Any]], Any]


class _Dropped(Exception):
    """Leaves `gathered` as a failure does, so that its edits are not kept."""


class Engine:
    """Trains `model`, which it changes in place, on all ranks of the job.

    Every rank makes the engine and calls `step`, `zero_grad`, `barrier`, `all_reduce`,
    `state_dict`, `gathered`, `save` and `load`, in the same order. In between, ranks may run any
    code.

    Args:
        model: All ranks start from rank 0's weights, so the others may build it on `meta`.
        optimizer: One or a list. Without any, the model is only sharded.
        config: The settings.
        scheduler: One or a list. `step` advances them.
        init: The weights for a model built on `meta`: a safetensors file or folder, or a
            function that `model.apply` can call on each module.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | None = None,
        config: Config | None = None,
        *,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        init: Init = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"model must be a torch.nn.Module, not a {type(model).__name__}.")
        if not isinstance(config, Config | None):
            raise ConfigError(f"config must be a shoal.Config, not a {type(config).__name__}.")
        self._config = config = config or Config()
        reclaim(model)
        self._channel = channel = Channel(bootstrap.join(config.timeout), config.timeout)
        with channel.collective("Engine()"):
            with channel.sync_errors():
                self._optimizers = Optimizers(optimizer, scheduler)
                rules = self._optimizers.rules
                context = make_context(config, channel.control.host, rules)
            self._device, self._mesh = context.device, context.mesh
            settings = describe_settings(config, context) | self._optimizers.describe()
            settings["init"] = "a function" if callable(init) else "a file" if init else "None"
            channel.require_same(settings, "settings", "Give every rank the same ones.")
            self._split, self._model = place(model, rules, config, context, init, channel)
            sharded = self._model
            spans = {sharded.parameters[i]: span for i, span in sharded.placement.spans.items()}
            self._optimizers.take_over(spans, sharded.store)
        channel.number_engine()
        trained = {spec.dtype for spec in sharded.specs if spec.role.updated}
        computed = {spec.dtype for spec in sharded.specs}
        self._loss_scale = LossScale(is_dynamic=bool(trained) and torch.float16 in computed)
        self._position = Position(self._optimizers.groups, leads=self.rank == 0)
        conditions = describe_conditions(config, context)
        state = EngineState(
            channel,
            sharded,
            self._optimizers,
            Initial(self._optimizers),
            self._position,
            self._loss_scale,
            conditions,
            self._mesh,
        )
        self._state, self._stepper = state, Stepper(state, config, self._split, context.ordered)
        self._rollout_seeds = rollout.Seeds(config.seed, self._mesh.data.rank)
        self._saver, self._loader = Saver(state), Loader(state)
        self._release = weakref.finalize(self, _release, state, self._loader)
        self._release.atexit = False
        if self.rank == 0 and self.world_size > 1:
            warn_of_unsharded(rules)

    @property
    def rank(self) -> int:
        return self._channel.rank

    @property
    def world_size(self) -> int:
        return self._channel.size

    @property
    def device(self) -> torch.device:
        """Where the model computes, and so where its inputs belong."""
        return self._device

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The ranks by "data", "sequence" and "tensor". If none is split, all must ask at once."""
        if self._split:
            return self._split.device_mesh
        with self._collective("mesh"):
            return self._mesh.connect(self._device, self._channel)

    @property
    def step_count(self) -> int:
        """The steps taken, skipped ones included."""
        return self._stepper.count

    @property
    def epoch_count(self) -> int:
        """The epochs that `batches` has finished. A loop over epochs may resume from it."""
        return self._position.finished_epochs

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        micro_batch_size: int,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        collate_fn: Collate | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
    ) -> Batches:
        """For each step, this rank's micro-batches out of a global batch of `batch_size`.

        Every rank passes the whole dataset. The samples, and torch's random numbers inside the
        loop over micro-batches, do not depend on the number of ranks. `epochs=None` never ends.
        A call goes on where an unfinished one on the same dataset stopped. After a load, the
        script's calls give only what the saved run had yet to train on.
        """
        require_integer("batch_size", batch_size, least=1)
        if epochs is not None:
            require_integer("epochs", epochs, least=0)
        reader = self._make_reader(
            dataset, batch_size, micro_batch_size, shuffle, drop_last, collate_fn, num_workers
        )
        return Batches(reader, epochs, self._config.seed, self._position, self._device)

    def eval_batches(
        self,
        dataset: Any,
        micro_batch_size: int,
        *,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Iterator[Any]:
        """This rank's micro-batches of `dataset`, in order. Each sample goes to just one rank."""
        reader = self._make_reader(
            dataset, None, micro_batch_size, False, False, collate_fn, num_workers
        )

        def deal() -> Iterator[Any]:
            for share in read_epoch(reader, derive_seed(self._config.seed, "evaluation")):
                self._channel.control.check()
                yield from (move(each.contents, self._device) for each in share.micro_batches)

        return Repeatable(deal)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Adds `weight` times the gradient of `loss` to the step, which divides by all weights.

        The default is the count that `loss` is the mean of, such as its labelled tokens, so that
        the step's gradient is that of the whole batch.
        """
        backward(loss, [self], weight, retain_graph=retain_graph)

    def step(self) -> StepStats:
        """Clips the ranks' summed gradient, updates the weights and advances the schedulers."""
        return self._step(self._config.clip_norm, {})

    def zero_grad(self) -> None:
        """Drops the gradients of all backward calls since the last step, on all ranks."""
        self._require_usable("zero_grad()")
        with self._collective("zero_grad()"):
            self._model.drop_gradients()

    def barrier(self) -> None:
        """Returns when every rank has called it."""
        self._require_open()
        with self._collective("barrier()"):
            self._channel.barrier()

    @overload
    def all_reduce(self, value: Tensor, op: str = "sum") -> Tensor: ...
    @overload
    def all_reduce(self, value: float, op: str = "sum") -> float: ...
    def all_reduce(self, value: float | Tensor, op: str = "sum") -> float | Tensor:
        """The "sum", "mean", "max" or "min" of the ranks' numbers or tensors, as a new value."""
        self._require_open()
        require_choice("op", op, values.REDUCTIONS)
        if not isinstance(value, Tensor):
            values.as_number("all_reduce() takes a number or a tensor", value)
        with self._collective(f"all_reduce(op={op!r})"):
            return values.all_reduce(self._channel, value, op, self._mesh.replica.size)

    def state_dict(self) -> dict[str, Any]:
        """A CPU copy of the full weights (masters, where they exist) and of the buffers."""
        self._require_usable("state_dict()")
        with self._collective("state_dict()"):
            join = self._split.join if self._split else lambda _, whole: whole
            return self._model.state_dict(join)

    @contextmanager
    def gathered(self, writable: bool = False) -> Iterator[None]:
        """Inside it the model has its full weights.

        If `writable`, rank 0's edits are kept, and 16-bit weights are there as their fp32 masters.
        """
        self._require_usable("gathered()")
        self._serve_experts()
        is_made = writable and self._position.note_edit()
        with suppress(_Dropped), self._model.gathered(bool(writable)), ExitStack() as stack:
            if self._split and self._channel.shard_channel:
                stack.enter_context(self._split.gathered(bool(writable)))
            yield
            if is_made:
                raise _Dropped

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        samples: int = 1,
        timings: dict[str, float] | None = None,
        **options: Any,
    ) -> Any:
        """What the model's own `generate` gives for `options`, with the weights gathered once.

        All ranks call it. Each replica has its own prompts, which may be none.

        Args:
            input_ids: A row for each prompt, padded on the left.
            attention_mask: 0 for that padding.
            samples: How many rows each prompt gets. It is read only once for all of them.
            timings: A dict that gets the milliseconds of "gather", "prefill", "decode" and "total".
        """
        self._require_usable("generate()")
        clock = rollout.Timings(timings, self._device)
        with clock.of("total"), ExitStack() as stack:
            with clock.of("gather"):
                with self._collective("generate()"), self._channel.sync_errors():
                    self._model.check_intact()
                    rollout.check_request(
                        self._model.module, input_ids, samples, options, self._mesh.replica.size
                    )
                stack.enter_context(self._model.placement.gathered(False, "generate()"))
            with seeded(self._rollout_seeds.next(self.step_count)):
                model, prompts = self._model.module, input_ids.to(self._device)
                output = rollout.roll_out(model, prompts, attention_mask, samples, clock, options)
            self._serve_experts()
        return output

    def save(
        self,
        dir: str | os.PathLike[str],
        *,
        extra: Any = None,
        wait: bool = True,
        keep: int | None = None,
    ) -> None:
        """Saves all that the run needs to go on, in a new folder under `dir`.

        Args:
            dir: A folder that every rank sees.
            extra: Plain values and tensors of your own. Rank 0's are saved.
            wait: If false, it returns once the state is copied. The next `save`, `load` or `close`
                waits for the writing, and raises if that failed.
            keep: Once this save is on the disk, all but the latest `keep` are removed.
        """
        # Between finished epochs, a script that is run again asks for saves that it has made.
        if not (self._position.note_save() and self._all_gather("save()", has_saves(dir))[0]):
            self._save(dir, extra, bool(wait), keep, with_frozen=True)

    def load(
        self,
        dir: str | os.PathLike[str],
        *,
        step: int | None = None,
        strict: bool = True,
        rename: Rename = None,
        weights_only: bool = False,
    ) -> Loaded | None:
        """Goes on from the latest save in `dir`, or returns None if there is none yet.

        It may come from any ranks, stage or placement, from DeepSpeed, or from
        torch.distributed.checkpoint. If it is damaged or does not fit, nothing changes.

        Args:
            dir: A folder of saves, or that of one save.
            step: Loads the save of this step.
            strict: If false, what only one side has is reported and left alone.
            rename: From saved names, or their beginnings, to the model's: a dict or a function.
                None as the new name leaves a tensor out.
            weights_only: Loads the weights and buffers, and nothing else.
        """
        request = Request(step, bool(strict), rename, bool(weights_only))
        return self._load(dir, request, may_save_there=True)

    def profile(self, dir: str | os.PathLike[str] | None = None) -> AbstractContextManager[Profile]:
        """Measures the block that it opens, on all ranks. `dir` gets a page and a trace."""
        self._require_usable("profile()")
        return record(
            self._model, self._device, self._channel, self._collective, lambda: self.step_count, dir
        )

    def close(self) -> None:
        """Waits for a background save, and frees gradients and optimizer state.

        The model becomes an ordinary one again. If it is split, all ranks must call this. If a
        step or a load has left it half updated, this raises, and so does any use of its weights.
        """
        if not self._release.alive:
            return
        if not (self._model.torn or self._loader.is_torn):
            self._require_usable("close()")
            if self._channel.shard_channel:
                self.barrier()
        self._release()
        if not self._model.torn:
            self._model.placement.make_whole()
            if self._split:
                self._split.make_whole()
        self._saver.close()
        if self._model.torn:
            self._model.torn.refuse()

    def _finish_reduction(self) -> FinalGradient:
        """Completes the gradient ahead of the step, for an adapter that wants to see it."""
        self._require_usable("step()", needs_optimizer=True)
        if self._model.gradients.final:
            return self._stepper.finish_reduction()
        with self._collective("the reading of the gradient"):
            return self._stepper.finish_reduction()

    def _step(self, clip_norm: float | None, schedule: dict[str, Any]) -> StepStats:
        self._require_usable("step()", needs_optimizer=True)
        with phase("update"), self._collective("step()"):
            stats = self._stepper.update(clip_norm)
        self._stepper.conclude(stats, schedule)
        return stats

    def _save(self, dir: Any, extra: Any, wait: bool, keep: int | None, with_frozen: bool) -> None:
        self._require_usable("save()")
        with self._collective("save()"):
            self._saver.save(dir, self.step_count, extra, wait, keep, with_frozen)

    def _load(self, dir: Any, request: Request, may_save_there: bool = False) -> Loaded | None:
        self._require_usable("load()", may_be_torn=True)
        with self._collective("load()"):
            self._position.note_load()
            self._saver.await_saves(dir)
            if may_save_there:
                self._saver.lease_to_resume(dir, request)
            loaded = self._loader.load(dir, request)
        if loaded:
            self._saver.take_over(dir)
            self._stepper.count = self.step_count if request.weights_only else loaded.step
            self._loader.warn_of_changes()
        return loaded

    def _collective(self, name: str) -> AbstractContextManager[None]:
        self._serve_experts()
        enter_collective()
        return self._channel.collective(name)

    def _serve_experts(self) -> None:
        if self._split and self._split.expert_server:
            self._split.expert_server.serve(
                self._split.dummy_loss, partial(self.backward, weight=0)
            )

    def _make_reader(
        self,
        dataset: Any,
        batch_size: int | None,
        micro_batch_size: int,
        shuffle: bool,
        drop_last: bool,
        collate: Collate | None,
        workers: int,
    ) -> Reader:
        require_integer("micro_batch_size", micro_batch_size, least=1)
        require_integer("num_workers", workers, least=0)
        return Reader(
            dataset=dataset,
            batch_size=int(batch_size or micro_batch_size * self._mesh.data.size),
            micro_batch_size=int(micro_batch_size),
            shuffle=shuffle,
            drop_last=drop_last,
            collate=collate or default_collate,
            workers=int(workers),
            rank=self._mesh.data.rank,
            ranks=self._mesh.data.size,
            replica_size=self._mesh.replica.size,
            in_lockstep=batch_size is not None,
            all_gather=partial(self._all_gather, "batches()" if batch_size else "eval_batches()"),
        )

    def _all_gather(self, call: str, value: Any) -> list[Any]:
        with self._collective(call):
            return self._channel.all_gather(value)

    def _require_open(self) -> None:
        if not self._release.alive:
            raise ShoalError("This engine is closed. Make a new one.")

    def _require_usable(
        self, call: str, needs_optimizer: bool = False, may_be_torn: bool = False
    ) -> None:
        self._require_open()
        if self._model.torn:
            self._channel.control.check()
            self._model.torn.refuse()
        if self._loader.is_torn and not may_be_torn:
            raise ShoalError(f"{call} cannot run, as a load failed halfway. Load again first.")
        if self._model.is_gathered:
            raise ShoalError(f"{call} cannot run inside gathered(). Leave that block first.")
        if needs_optimizer and not self._optimizers.rules:
            raise ShoalError(f"{call} needs an optimizer, and this engine was made without one.")


def backward(
    loss: Tensor,
    engines: Engine | Iterable[Engine],
    weight: float | Tensor | None = None,
    *,
    retain_graph: bool = False,
) -> None:
    """Like `Engine.backward`, for a loss that trains several engines. No other gets a gradient."""
    named = list(dict.fromkeys([engines] if isinstance(engines, Engine) else engines))
    if not named or not all(isinstance(engine, Engine) for engine in named):
        raise ShoalError("shoal.backward() needs the engines to train, as in [engine, other].")
    for engine in named:
        engine._require_usable("backward()", needs_optimizer=True)
    given = None if weight is None else values.as_number("weight must be one number", weight)
    check_loss(loss, given)
    weighed = _infer_weight(loss, named) if given is None else Weight(given)
    scales = (engine._loss_scale.value for engine in named if engine._loss_scale.is_dynamic)
    receivers = [engine._stepper.losses for engine in named]
    takes_mean = named[0]._config.reduce == "mean"
    is_partial = takes_mean and (named[0].world_size > 1 or current_micro_batch() is not None)
    strays = noting_unmanaged(None if named[0].step_count else loss)
    try:
        with phase("backward"), strays if is_partial else nullcontext():
            run_backward(loss, receivers, weighed, min(scales, default=1.0), retain_graph)
    except RuntimeError:
        for engine in named:  # Autograd's own complaint of a shape names no parameter.
            engine._model.check_shapes()
        raise


def _infer_weight(loss: Tensor, engines: list[Engine]) -> Weight:
    if len({engine._config.reduce for engine in engines}) > 1:
        raise ShoalError("Some of these engines take a mean and some a sum, so pass a weight.")
    weight = engines[0]._stepper.losses.infer_weight(loss)
    return weight if engines[0]._config.reduce == "mean" else Weight(float(weight.value > 0))


def _release(state: EngineState, loader: Loader) -> None:
    if loader.is_torn:
        state.model.tear("a load failed halfway")
    state.optimizers.release()
    state.model.close()
