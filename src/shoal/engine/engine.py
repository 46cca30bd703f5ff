"""`Engine` and `backward`, the public calls of training."""

import os
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, overload

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import default_collate

from shoal._utils.phases import phase
from shoal._validation import require_choice, require_integer
from shoal.checkpoint.engine_state import EngineState, InitialSettings, describe_conditions
from shoal.checkpoint.load.loader import Loaded, Loader
from shoal.checkpoint.load.model_match import LoadOptions, Rename
from shoal.checkpoint.readers import has_checkpoints
from shoal.checkpoint.save.saver import Saver
from shoal.comm.control import bootstrap, values
from shoal.comm.control.channel import Channel
from shoal.config import Config
from shoal.data.batches import Batches, Plan, RestartableIterator, read_epoch, to_device
from shoal.data.loader import RankLoader
from shoal.data.position import DataPosition
from shoal.data.seeds import derive_seed, seeded
from shoal.engine.backward_pass import check_loss, choose_weight, given_weight, run_backward
from shoal.engine.calls import Calls
from shoal.engine.loss_function import LossFunction, call_loss_function
from shoal.engine.loss_weights import Weight
from shoal.engine.model_setup import ModelSetup, restore_model, set_up_model
from shoal.engine.ordinary_loop import OrdinaryLoop
from shoal.engine.pipeline_run import PipelineRunner
from shoal.engine.reduction import Reduction
from shoal.engine.step import Stepper, StepRequest, StepStats
from shoal.engine.unmanaged_optimizers import tracking_unmanaged
from shoal.errors import ConfigError, ShoalError
from shoal.generation import rollout
from shoal.hf.fusion.logits import before_weights_change
from shoal.optim.loss_scale import LossScale
from shoal.optim.optimizers import Optimizers, has_post_hooks, run_step_hooks
from shoal.parallel.pipeline.inference import refuse_plain_loop
from shoal.profile.recorder import record
from shoal.profile.results import Profile
from shoal.sharding.context import (
    EngineContext,
    describe_settings,
    make_context,
    require_same_device,
)
from shoal.sharding.grads.order import current_micro_batch
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.optimizer_shards import OptimizerShards
from shoal.sharding.params.initial_weights import Init
from shoal.system.membership import find_membership

Collate = Callable[[list[Any]], Any]


class _DiscardEdits(Exception):
    """Raised to exit `gathered` as an error does, which discards the block's edits."""


class Engine:
    """Trains a model on all ranks, with ZeRO data parallelism and optional model parallelism.

    The engine joins the job, starts torch's default process group if there is none, and shards the
    model's parameters in place. You call the model as before. A process may have several engines.

    The constructor is a collective call. All ranks must make the collective calls in the same
    order, from one thread. Between those calls ranks may diverge: take other branches, make more
    backward calls or none, or generate text of different lengths.

    Args:
        model: All ranks start from rank 0's weights, so the others may build it on `meta`.
        optimizer: An optimizer or a list of them. With none, the model is only sharded, as for
            evaluation or a teacher.
        config: The settings. The default is `Config()`.
        scheduler: A learning-rate scheduler or a list of them. `step` advances them.
        init: The initial weights of a model built on `meta`: a safetensors file or folder, or a
            function that `model.apply` calls on each module.

    Raises:
        ConfigError: A setting, the model, an optimizer or a file cannot be used, or there is too
            little memory.
        MismatchError: The ranks have different settings, models or optimizers.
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
        self._config = config or Config()
        restore_model(model)
        if find_membership():
            from shoal.engine.survival.joining import choose_class  # Those subclass this one.

            self.__class__ = choose_class(type(self))
        self._start(model, optimizer, scheduler, init)

    @property
    def rank(self) -> int:
        """This process's rank in the job."""
        return self._channel.rank

    @property
    def world_size(self) -> int:
        """The number of ranks in the job."""
        return self._channel.size

    @property
    def device(self) -> torch.device:
        """The device that the model computes on, and that its inputs must be on."""
        return self._device

    @cached_property
    def mesh(self) -> DeviceMesh:
        """The `DeviceMesh` of the job, with dimensions `"data"`, `"sequence"` and `"tensor"`.

        A pipeline adds `"pipeline"` before those.

        The first access is a collective call, unless the engine uses model parallelism.
        """
        if self._parallel:
            return self._parallel.device_mesh
        with self._collective("mesh"):
            return self._mesh.connect(self._device, self._channel)

    @property
    def step_count(self) -> int:
        """The number of optimizer steps taken, including skipped ones."""
        return self._stepper.count

    @property
    def epoch_count(self) -> int:
        """The number of epochs that `batches` has finished. An epoch loop may resume from it."""
        return self._position.finished_epochs

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        micro_batch_size: int,
        *,
        epochs: int | None = 1,
        shuffle: bool = True,
        sampler: Iterable[int] | None = None,
        lengths: Any = None,
        collate_fn: Collate | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
    ) -> Batches:
        """The training data loader: yields, for each step, this rank's micro-batches.

        For gradient accumulation, call `backward` on each micro-batch of an item, and then `step`.
        All ranks must loop alike. Micro-batch *i* goes to data-parallel replica *i* mod their
        number. The samples, and the random numbers inside the loop over micro-batches, do not
        depend on the number of ranks.

        A call resumes an unfinished one on the same dataset. After `load`, the script's calls
        yield only the batches that the saved run had not yet trained on.

        Args:
            dataset: The whole dataset, on every rank. It may be map-style or iterable.
            batch_size: The global batch size: the samples of one step, over all ranks.
            micro_batch_size: The samples of one forward and backward pass.
            epochs: The number of epochs. `None` never ends.
            shuffle: Whether to shuffle each epoch, seeded by `Config.seed`.
            sampler: Gives each epoch's indices, in place of `shuffle`, as `WeightedRandomSampler`
                does. It must have a length. Its random numbers are seeded by `Config.seed`.
            lengths: Each sample's length, by its index. A step's samples are then dealt to its
                micro-batches so that those have about equal totals, and ranks wait less.
            collate_fn: Makes a micro-batch from a list of samples. The default is torch's.
            drop_last: Whether to drop an epoch's last batch if it is short.
            num_workers: The number of loader processes on each rank.

        Returns:
            An iterator with one item per step. An item has a length, and can be looped over more
                than once. Its micro-batches are on `device`. Its `epoch` counts from 0, and
                `ends_epoch` says whether it is the last of that, unless the dataset is a stream.
        """
        require_integer("batch_size", batch_size, least=1)
        if epochs is not None:
            require_integer("epochs", epochs, least=0)
        loader = self._make_loader(
            dataset, batch_size, micro_batch_size, shuffle, drop_last, collate_fn, num_workers
        )
        loader = replace(loader, sampler=sampler, lengths=lengths)
        return Batches(self._plan_batches(loader, epochs))

    def eval_batches(
        self,
        dataset: Any,
        micro_batch_size: int,
        *,
        collate_fn: Collate | None = None,
        num_workers: int = 0,
    ) -> Iterator[Any]:
        """The evaluation data loader: yields this rank's micro-batches, in order and unpadded.

        Each sample goes to exactly one data-parallel replica, so combine the results with
        `all_reduce`. The training position does not change. All ranks must loop over an iterable
        dataset. The arguments are those of `batches`.
        """
        loader = self._make_loader(
            dataset, None, micro_batch_size, False, False, collate_fn, num_workers
        )

        def read() -> Iterator[Any]:
            for batch in read_epoch(loader, derive_seed(self._config.seed, "evaluation")):
                self._channel.control.check()
                yield from (to_device(each.contents, self._device) for each in batch.micro_batches)

        return RestartableIterator(read)

    def backward(
        self, loss: Tensor, weight: float | Tensor | None = None, *, retain_graph: bool = False
    ) -> None:
        """Runs backward, and accumulates the gradient until the next `step`. Not collective.

        The step's gradient is Σ weight·∇loss / Σ weight, over the backward calls of all ranks. So
        do not divide the loss by the number of gradient accumulation steps.

        Args:
            loss: A tensor of one element.
            weight: The loss's weight. The default is the count that `loss` is the mean of, such as
                its labelled tokens, which gives the gradient of the whole batch. Weight 0 adds
                nothing, even if the loss is NaN.
            retain_graph: As for `torch.Tensor.backward`.
        """
        backward(loss, [self], weight, retain_graph=retain_graph)

    def forward_backward(self, micro_batches: Iterable[Any], loss_fn: LossFunction) -> list[Any]:
        """Calls `loss_fn(batch)` and `backward` for each micro-batch, in any layout.

        It is how a pipeline trains, and is then collective. Only the last stage runs the code that
        follows the model's call, and a rank with several stages runs the code before it repeatedly.
        So return metrics from the function, and keep no state in it.

        Under `torch.no_grad()` it only evaluates, and the function may return any tensors.

        Args:
            micro_batches: This replica's, such as an item of `batches`. There may be none.
            loss_fn: Runs the model on a micro-batch. It returns the loss, or a dict with `"loss"`,
                perhaps a `"weight"` as for `backward`, and any other tensors or numbers.

        Returns:
            What `loss_fn` returned for each micro-batch, detached, on all ranks of the replica.
        """
        trains = torch.is_grad_enabled()
        self._calls.check_usable("forward_backward()", needs_optimizer=trains)
        if isinstance(micro_batches, Mapping | Tensor):
            raise ShoalError(
                "forward_backward() takes several micro-batches. Put this one in a list."
            )
        if self._pipeline:
            self._loop.is_driven |= trains
            self._loop.has_gradients |= trains
            return self._pipeline.run(micro_batches, loss_fn, self.step_count)
        results = []
        for batch in micro_batches:
            loss, weight, result = call_loss_function(loss_fn, batch)
            if trains:
                self.backward(loss, weight)
            results.append(result)
        return results

    def step(self) -> StepStats:
        """Takes one optimizer step on the accumulated gradient. Collective.

        It finishes the gradient reduction, clips, updates the weights, clears the gradients and
        advances the schedulers. If the gradient is not finite, the update is skipped.

        Returns:
            The step's loss, gradient norm and learning rate, the same on every rank.

        Raises:
            ShoalError: Weights or gradients were changed outside the engine, or the losses cannot
                be combined. All ranks have dropped the step's gradient, and may continue.
            MismatchError: The ranks have different hyperparameters or batches. They may continue
                likewise.
        """
        return self._step(self._config.clip_norm, {})

    def zero_grad(self) -> None:
        """Drops the gradients accumulated since the last step, on all ranks. Collective."""
        self._calls.check_usable("zero_grad()")
        self._reduction.zero_grad()

    def barrier(self) -> None:
        """Waits until every rank has called it. Collective.

        Put it, or `step`, between uneven work and `torch.distributed` collectives of your own.
        """
        self._calls.check_open()
        with self._collective("barrier()"):
            self._channel.barrier()

    @overload
    def all_reduce(self, value: Tensor, op: str = "sum") -> Tensor: ...
    @overload
    def all_reduce(self, value: float, op: str = "sum") -> float: ...
    def all_reduce(self, value: float | Tensor, op: str = "sum") -> float | Tensor:
        """Reduces a metric over all ranks. Collective.

        It is meant for small values, since each rank receives those of all ranks. Under model
        parallelism, a sum or mean counts each replica once.

        Args:
            value: A number or a tensor. It is not modified.
            op: `"sum"`, `"mean"`, `"max"` or `"min"`.

        Returns:
            The result, as a new value.
        """
        self._calls.check_open()
        require_choice("op", op, values.REDUCTIONS)
        if not isinstance(value, Tensor):
            values.as_number("all_reduce() takes a number or a tensor", value)
        with self._collective(f"all_reduce(op={op!r})"):
            return values.all_reduce(self._channel, value, op, self._mesh.per_replica)

    def state_dict(self) -> dict[str, Any]:
        """Returns a CPU copy of the full weights and the buffers, on every rank. Collective.

        Under mixed precision it holds the fp32 master weights, where they exist.
        """
        self._calls.check_usable("state_dict()")
        with self._reduction.edits.one_model("state_dict()"):
            gather = self._parallel.gather_full if self._parallel else lambda _, full: full
            return self._model.state_dict(gather)

    @contextmanager
    def gathered(self, writable: bool = False) -> Iterator[None]:
        """A context manager in which every rank's model has its full weights. Collective.

        Args:
            writable: Keeps rank 0's edits to weights and buffers. 16-bit weights then appear as
                their fp32 master weights.
        """
        self._calls.check_usable("gathered()")
        if writable:
            before_weights_change(self._model.parameters, only_trained=False)
        with self._committed(f"gathered(writable={bool(writable)})"):
            self._reduction.edits.merge_workers()
        is_replayed = writable and self._position.record_edit()
        with suppress(_DiscardEdits), ExitStack() as stack:
            if self._state.shards.diloco:
                stack.callback(self._separate_workers)
            stack.enter_context(self._model.gathered(bool(writable)))
            if self._parallel and self._channel.shard_channel:
                stack.enter_context(self._parallel.gathered(bool(writable)))
            yield
            if is_replayed:
                raise _DiscardEdits

    def generate(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        samples: int = 1,
        seed: int | None = None,
        timings: dict[str, float] | None = None,
        **options: Any,
    ) -> Any:
        """Runs the model's own `generate` with the current weights, gathered once. Collective.

        Each data-parallel replica passes its own prompts, which may be none, and may stop at any
        length. Sampling is seeded by `Config.seed`, the step, the replica and the number of calls
        in this step.

        Args:
            input_ids: A row for each prompt, padded on the left.
            attention_mask: 0 for that padding. The default is inferred from the padding token.
            samples: The number of consecutive output rows for each prompt. Tensors in `options`
                with a row per prompt are repeated alike. A prompt's samples share one prefill if
                the model uses Transformers' `DynamicCache`.
            seed: Seeds this replica's sampling instead. With a seed for each micro-batch, the
                tokens do not depend on the number of ranks.
            timings: A dict that receives the milliseconds of `"gather"`, `"prefill"` (the shared
                one), `"decode"` and `"total"`.
            **options: Passed to the model's `generate`. If a replica has several ranks,
                `max_time` is refused.

        Returns:
            What the model's `generate` returns, or `input_ids` if it has no rows.
        """
        self._calls.check_usable("generate()")
        clock = rollout.Timings(timings, self._device)
        with clock.of("total"), ExitStack() as stack:
            with clock.of("gather"):
                with self._committed("generate()"), self._channel.sync_errors():
                    if seed is not None:
                        require_integer("seed", seed, least=0)
                    rollout.check_request(
                        self._model.module, input_ids, samples, options, self._mesh.replica.size
                    )
                stack.enter_context(self._model.placement.gathered(False, "generate()"))
            usual = self._rollout_seeds.next(self.step_count)
            with seeded(usual if seed is None else derive_seed(int(seed))):
                model, prompts = self._model.module, input_ids.to(self._device)
                inputs = prompts, attention_mask, samples, clock, options
                output = rollout.generate(model, *inputs, is_pipelined=bool(self._pipeline))
            self._calls.serve_experts()
        return output

    def save(
        self,
        dir: str | os.PathLike[str],
        *,
        extra: Any = None,
        wait: bool = True,
        keep: int | None = None,
    ) -> None:
        """Saves a checkpoint in a new folder under `dir`. Collective.

        It holds the weights, buffers, optimizer state, schedulers, loss scale, data position and
        random state, but no gradients.

        Args:
            dir: A folder that every rank sees.
            extra: Your own state: numbers, strings, bytes, paths, lists, tuples, sets, dicts,
                `argparse.Namespace`s, tensors and NumPy arrays, nested up to 64 deep. Subclasses
                come back as their base, and other objects are refused. Rank 0's is saved.
            wait: If false, the save is asynchronous: the call returns once the state is copied to
                host memory, or waits with a warning if there is no memory for the copy. The next
                `save`, `load` or `close` waits for the write, and raises if it failed.
            keep: Once this checkpoint is on disk, removes all but the latest `keep`.

        Raises:
            CheckpointError: It could not be written, or another job is using the folder. Earlier
                checkpoints are intact, and training may continue.
        """
        # Between finished epochs, a resumed script asks again for checkpoints that it has saved.
        if not (
            self._position.record_save()
            and self._calls.all_gather("save()", has_checkpoints(dir))[0]
        ):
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
        """Resumes from the latest checkpoint in `dir`, if there is one. Collective.

        The checkpoint may come from any number of ranks, ZeRO stage, placement or parallel
        degrees, from DeepSpeed, or from `torch.distributed.checkpoint`.

        Args:
            dir: A folder of checkpoints, or the folder of one.
            step: The step to load. The default is the checkpoint that was saved last, even if an
                earlier one has a higher step.
            strict: If false, what only the checkpoint or only the engine has is left alone, and
                listed in the result's `unexpected` or `missing`.
            rename: Maps saved names to the model's, for weights and optimizer state: a dict of
                names or prefixes, such as `{"encoder": "backbone"}`, or a function. `None` as the
                new name leaves a tensor out.
            weights_only: Loads only weights and buffers. The step count and all else are unchanged.

        Returns:
            What was loaded, or `None` if `dir` has no checkpoint yet.

        Raises:
            CheckpointError: The checkpoint is damaged or does not fit, or another job is using
                the folder. The engine is unchanged.
        """
        request = LoadOptions(step, bool(strict), rename, bool(weights_only))
        return self._load(dir, request, may_save_there=True)

    def profile(self, dir: str | os.PathLike[str] | None = None) -> AbstractContextManager[Profile]:
        """A context manager that profiles time, FLOPs and memory on all ranks. Collective.

        Take two steps before it, since those also allocate memory.

        Args:
            dir: A folder in which rank 0 writes `profile.html`, and `trace.json` for Perfetto.

        Returns:
            A context manager that yields a `Profile`. Once the block has ended, that is filled in,
                and the same on all ranks.
        """
        self._calls.check_usable("profile()")
        return record(
            self._model,
            self._fusion,
            self._device,
            self._channel,
            self._collective,
            lambda: self.step_count,
            dir,
        )

    def close(self) -> None:
        """Waits for an asynchronous save, and frees the gradients and optimizer state.

        Each rank is left with an ordinary model that has the full weights. Dropping the engine
        does the same, except in partitioned stage 3. It is collective only under model parallelism.

        Raises:
            CheckpointError: The asynchronous save failed.
            ShoalError: A failed step or load left the model partially updated. Any use of its
                weights then raises too.
        """
        if not self._release.alive:
            return
        if not (self._model.partial_update or self._loader.is_partially_updated):
            self._calls.check_usable("close()")
            if self._channel.shard_channel:
                with self._collective("close()"):
                    self._channel.barrier()
                    self._reduction.edits.merge_workers()
        self._calls.is_closed = True
        self._release()
        if not self._model.partial_update:
            self._model.placement.unshard_permanently()
            if self._parallel:
                self._parallel.restore_full_model()
                self._fusion.revert()  # Again, now that no wrapper covers the fused layers.
        self._saver.close()
        if self._model.partial_update:
            self._model.partial_update.raise_error()

    def _start(self, model: nn.Module, optimizer: Any, scheduler: Any, init: Init) -> None:
        config = self._config
        channel = Channel(bootstrap.join(config.timeout), config.timeout)
        with channel.collective("Engine()"):
            with channel.sync_errors():
                optimizers = Optimizers(optimizer, scheduler, config.optimizer_state)
                context = make_context(config, channel, optimizers.wrappers)
            require_same_device(context)
            settings = describe_settings(config, context) | optimizers.describe()
            settings["init"] = "a function" if callable(init) else "a file" if init else "None"
            channel.require_same(settings, "settings", "Give every rank the same ones.")
            setup = set_up_model(model, context, init)
            shards = OptimizerShards(optimizers, setup.sharded, context)
        self._begin_run(optimizers, setup.specs, logs=channel.rank == 0)
        self._assemble(context, optimizers, setup, shards)
        if self.rank == 0 and self.world_size > 1:
            self._optimizers.warn_if_unsharded()

    def _begin_run(
        self, optimizers: Optimizers, specs: Sequence[ParameterSpec], logs: bool
    ) -> None:
        """Makes what does not depend on the ranks."""
        trains = any(spec.role.is_updatable for spec in specs)
        has_fp16 = any(spec.dtype == torch.float16 for spec in specs)
        self._loss_scale = LossScale(is_dynamic=trains and has_fp16)
        self._position = DataPosition(optimizers.groups, logs)
        self._initial = InitialSettings(optimizers)

    def _assemble(
        self,
        context: EngineContext,
        optimizers: Optimizers,
        setup: ModelSetup,
        shards: OptimizerShards,
    ) -> None:
        config, channel, self._optimizers = context.config, context.channel, optimizers
        self._channel, self._device, self._mesh = channel, context.device, context.mesh
        self._fusion, self._parallel, self._model = setup.fusion, setup.parallel, setup.sharded
        channel.register_engine()
        state = EngineState(
            channel,
            self._model,
            optimizers,
            shards,
            self._initial,
            self._position,
            self._loss_scale,
            describe_conditions(config, context, self._model.specs),
            self._mesh,
        )
        self._state, self._saver, self._loader = state, Saver(state), Loader(state)
        self._calls = calls = Calls(state, self._parallel, self._loader)
        self._reduction = Reduction(state, config, self._parallel, calls, context.ordered)
        self._stepper = Stepper(state, self._reduction, calls)
        self._loop = OrdinaryLoop(state, self._stepper, calls, config.clip_norm)
        calls.backward_for_nothing = partial(_backward_for_nothing, self._loop)
        self._collective, self._committed = calls.collective, self._reduction.edits.committed
        self._pipeline = None
        if (parallel := self._parallel) and parallel.pipeline:
            self._pipeline = PipelineRunner(state, config, parallel, self._reduction, calls)
        self._rollout_seeds = rollout.Seeds(config.seed, self._mesh.data.rank)
        self._release = weakref.finalize(self, _release, self._loop, self._loader, setup)
        self._release.atexit = False

    def _plan_batches(self, loader: RankLoader, epochs: int | None) -> Plan:
        position = self._position
        site = position.inspector.call_site()
        return Plan(loader, epochs, self._config.seed, position, self._device, site)

    def _backward(self, loss: Tensor, engines: list["Engine"], weight: Any, retains: bool) -> None:
        _backward(loss, engines, weight, retains)

    def _step(
        self, clip_norm: float | None, schedule: dict[str, Any], clears: bool = True
    ) -> StepStats:
        self._calls.check_usable("step()", needs_optimizer=True)
        self._loop.is_driven = True
        run_step_hooks(self._optimizers.wrappers, after=False)
        keeps = not clears or has_post_hooks(self._optimizers.wrappers)
        stats = self._stepper.step(StepRequest(self._optimizers.wrappers, clip_norm, True, keeps))
        assert stats  # All optimizers step, so this is the first step on its gradient.
        run_step_hooks(self._optimizers.wrappers, after=True)
        if clears and self._reduction.gradients.final:
            self._reduction.gradients.hide()
        self._stepper.after_update(stats, schedule)
        return stats

    def _separate_workers(self) -> None:
        with self._collective("the end of gathered()"):
            self._reduction.edits.separate_workers()

    def _save(self, dir: Any, extra: Any, wait: bool, keep: int | None, with_frozen: bool) -> None:
        self._calls.check_usable("save()")
        with self._reduction.edits.one_model("save()"):
            self._saver.save(dir, self.step_count, extra, wait, keep, with_frozen)

    def _load(self, dir: Any, request: LoadOptions, may_save_there: bool = False) -> Loaded | None:
        self._calls.check_usable("load()", loads=True)
        before_weights_change(self._model.parameters, only_trained=False)
        with self._committed("load()"):
            self._position.record_load()
            self._saver.wait_for_saves(dir)
            if may_save_there:
                self._saver.lease_to_resume(dir, request)
            loaded = self._loader.load(dir, request)
        if loaded:
            self._saver.record_load(dir)
            self._stepper.count = self.step_count if request.weights_only else loaded.step
            self._loader.warn_of_changes()
        return loaded

    def _make_loader(
        self,
        dataset: Any,
        batch_size: int | None,
        micro_batch_size: int,
        shuffle: bool,
        drop_last: bool,
        collate: Collate | None,
        workers: int,
    ) -> RankLoader:
        require_integer("micro_batch_size", micro_batch_size, least=1)
        require_integer("num_workers", workers, least=0)
        call = "batches()" if batch_size else "eval_batches()"
        return RankLoader(
            dataset=dataset,
            batch_size=int(batch_size or micro_batch_size * self._mesh.data.size),
            micro_batch_size=int(micro_batch_size),
            shuffle=shuffle,
            drop_last=drop_last,
            collate_fn=collate or default_collate,
            num_workers=int(workers),
            rank=self._mesh.data.rank,
            replicas=self._mesh.replicas,
            in_lockstep=batch_size is not None,
            all_gather=lambda value: self._calls.all_gather(call, value),
        )


def backward(
    loss: Tensor,
    engines: Engine | Iterable[Engine],
    weight: float | Tensor | None = None,
    *,
    retain_graph: bool = False,
) -> None:
    """Like `Engine.backward`, for a loss that trains several engines. Not collective.

    An engine that is not listed gets no gradient, so a generator's loss may pass through a
    discriminator.

    Args:
        loss: A tensor of one element.
        engines: The engine or engines that accumulate the gradient.
        weight: As for `Engine.backward`. Required if the engines differ in `Config.reduce`.
        retain_graph: As for `torch.Tensor.backward`.
    """
    targets = list(dict.fromkeys([engines] if isinstance(engines, Engine) else engines))
    if not targets or not all(isinstance(engine, Engine) for engine in targets):
        raise ShoalError("shoal.backward() needs the engines to train, as in [engine, other].")
    targets[0]._backward(loss, targets, weight, retain_graph)


def _backward(
    loss: Tensor, targets: Sequence[Engine], weight: float | Tensor | None, retain_graph: bool
) -> None:
    for engine in targets:
        engine._calls.check_usable("backward()", needs_optimizer=True)
        if engine._pipeline:
            refuse_plain_loop()
    given = None if weight is None else given_weight(weight)
    check_loss(loss)
    for engine in targets:
        engine._loop.is_driven = engine._loop.has_gradients = True
        engine._reduction.before_backward()
    receivers = [engine._reduction.losses for engine in targets]
    takes_mean = targets[0]._config.reduce == "mean"
    if given is not None:
        loss_weight = given
    elif len({engine._config.reduce for engine in targets}) > 1:
        raise ShoalError("Some of these engines take a mean and some a sum, so pass a weight.")
    else:
        loss_weight = choose_weight(receivers[0], loss, current_micro_batch(), takes_mean)
    scales = (engine._loss_scale.value for engine in targets if engine._loss_scale.is_dynamic)
    is_partial = takes_mean and (targets[0].world_size > 1 or current_micro_batch() is not None)
    tracking = tracking_unmanaged(None if targets[0].step_count else loss)
    try:
        with phase("backward"), tracking if is_partial else nullcontext():
            run_backward(loss, receivers, loss_weight, min(scales, default=1.0), retain_graph)
    except RuntimeError:
        for engine in targets:  # Autograd's own shape error does not name the parameter.
            engine._model.check_shapes()
        raise
    for engine in targets:
        engine._reduction.after_backward()


def _backward_for_nothing(loop: OrdinaryLoop, loss: Tensor) -> None:
    loop.reduction.before_dummy_backward()
    run_backward(loss, [loop.reduction.losses], Weight(0.0), loop.state.loss_scale.value, False)


def _release(loop: OrdinaryLoop, loader: Loader, setup: ModelSetup) -> None:
    state, was_closed, loop.calls.is_closed = loop.state, loop.calls.is_closed, True
    setup.restore_forwards()
    if loader.is_partially_updated:
        state.model.mark_partially_updated("a load failed halfway")
    if setup.parallel:
        setup.parallel.guard.read_full = None
    loop.stepper.close()
    loop.close(was_dropped=not was_closed)
    state.optimizers.wrappers, state.optimizers.schedulers = [], []
    state.model.close(when_unused=state.shards.holders.clear)
