"""A model under an engine: its placement, gradient capture, buffers and hooks."""

import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal._utils.torch_internals import outside_modes, without_subclasses
from shoal.comm.control.bootstrap import check_peers, connect_rpc
from shoal.errors import ConfigError, ShoalError
from shoal.job import job
from shoal.optim.stores import MAX_ARRAYS, DiskStore, MemoryStore, Store
from shoal.sharding.buffers.batch_norms import BatchNormSync
from shoal.sharding.buffers.sync import BufferSync
from shoal.sharding.buffers.sync_batch_norm import CpuForward, find_sync_norms
from shoal.sharding.compiled.blocks import CompiledBlocks, make_planner
from shoal.sharding.context import EngineContext, check_dtypes, check_model_offload
from shoal.sharding.grads.capture import GradientCapture, LossSharing
from shoal.sharding.layout.blocks import find_blocks
from shoal.sharding.layout.buckets import ParameterSpec, Role, plan_layout
from shoal.sharding.layout.ownership import Ownership
from shoal.sharding.memory_check import check_memory
from shoal.sharding.model_scan import name_parameters, scan_model
from shoal.sharding.params.edits import resized_error
from shoal.sharding.params.initial_weights import FindSource, broadcast_buffers
from shoal.sharding.params.max_norm import MaxNormSync
from shoal.sharding.params.partial_update import PartialUpdate
from shoal.sharding.params.precision import cast_layer_inputs
from shoal.sharding.params.resharded import Resharded
from shoal.sharding.params.weight_averages import UpcastOnCopy
from shoal.sharding.partitioned.disk_buffers import DiskBuffers
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from shoal.sharding.partitioned.stage_plan import StagePlan
from shoal.sharding.placement import Placement
from shoal.sharding.remote_shards import RemoteShards
from shoal.sharding.shared.placement import SharedPlacement
from shoal.sharding.weight_edits import WeightEdits
from shoal.sharding.workers.group import WorkerGroup
from shoal.system.membership import find_membership
from shoal.system.scratch_files import PAGE

T = TypeVar("T")


class _Managed(set[int]):
    """The ids of the parameters that an engine manages."""


class ShardedModel:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        context: EngineContext,
        specs: Sequence[ParameterSpec],
        find_source: FindSource,
        sharing: LossSharing,
    ) -> None:
        """All ranks call it."""
        self._world = world = context.channel
        self.workers = WorkerGroup(context) if context.has_workers else None
        self._channel = channel = world.shard_channel or world
        self.module, self.parameters, self.specs = model, parameters, specs
        self._device, self.is_gathered = context.device, False
        self.partial_update: PartialUpdate | None = None
        self.on_drop: Callable[[Iterable[int]], None] = lambda kept: None
        self.downcast = downcast = [
            index
            for index, (parameter, spec) in enumerate(zip(parameters, specs, strict=True))
            if spec.dtype.itemsize == 2 < parameter.dtype.itemsize
        ]
        plan = self._plan_stage(context)
        with world.sync_errors() if context.config.compile else nullcontext():
            planner = make_planner(model, plan, context) if context.config.compile else None
        self.placement, self.store = self._make_placement(plan, context, find_source)
        for control in {world.control, channel.control} if self._device.type != "cpu" else ():
            control.on_failure.append(weakref.WeakMethod(self._refuse_torn_weights))
        with ExitStack() as undo:
            undo.callback(self.placement.abandon)
            broadcast_buffers(model, self._device, world if self.workers else channel)
            connect_rpc(world.control, world.timeout)  # So that no hook comes before a collective.
            undo.pop_all()
        self._norms = norms = BatchNormSync(model, world, context.mesh)
        self.buffers = BufferSync(model, norms.modules, world, self._device)
        if any(True for _ in find_sync_norms(model)) and not sharing.before_backward:
            sharing = replace(sharing, before_backward=lambda: None)  # Its gradients cross ranks.
        self.gradients = GradientCapture(
            parameters, self.placement, channel, sharing, norms.end_micro_step
        )
        self._hooks: list[RemovableHandle | UpcastOnCopy | CompiledBlocks | CpuForward] = [
            block.register_forward_pre_hook(check_peers)
            for block in find_blocks(model).values()
            if not find_membership()  # Under --survive, forward must not raise.
        ]
        copies = context.mesh.workers.size if context.config.diloco else 1
        self.edits = WeightEdits(model, parameters, self.placement, world, downcast, copies)
        self.max_norm = MaxNormSync(model, self._device)
        self._hooks += [*norms.hooks, *self.edits.hooks, *self.max_norm.hooks]
        self._hooks += map(CpuForward, find_sync_norms(model)) if self._device.type == "cpu" else ()
        self.remote = RemoteShards(
            world, specs, self.placement.owned_spans, self._device, context.mesh.workers.rank
        )
        self.remote.readers["weights"] = partial(
            _weight_piece, self.remote, self.placement.read_shard
        )
        self.placement.read_alone_with(self.read_weight)
        if context.config.precision != "auto":
            self._hooks += cast_layer_inputs(model)
        job.state(_Managed).update(map(id, self.parameters))
        pairs = zip(parameters, specs, strict=True)
        self._with_masters = [p for p, spec in pairs if spec.precise_dtype != spec.dtype]
        self._hooks += [UpcastOnCopy(parameters[i]) for i in downcast if self._with_masters]
        self.compiled = planner and CompiledBlocks(model, self.placement, planner, context)
        self._hooks += [self.compiled] if self.compiled else []

    def start_finding_edits(self) -> Callable[[], dict[int, bool]]:
        """Raises for changes that cannot be kept. What would wait for a device is in the result."""
        if not self._has_same_parameters():
            raise ShoalError(
                "Parameters were added to the model, removed or replaced after the Engine was "
                "made. Finish the model first, or close the engine and make a new one."
            )
        self.check_shapes()
        return partial(self._run_check, self._run_check(self.edits.start_finding))

    def commit_edits(self, found: dict[int, bool] | None = None) -> None:
        """Stores the edits that all ranks have made alike, or raises. All ranks call it."""
        if found is None:
            with self._world.sync_errors():
                found = self.start_finding_edits()()
            if not any(self._world.all_gather(bool(found))):
                return
        self._run_check(partial(self.edits.commit, found))

    def read_weight(self, index: int) -> Tensor:
        """The full parameter, or its master weights. It needs no other rank, and may be a view."""
        spec, visible = self.specs[index], self.placement.whole_weight(index)
        if visible is not None and not spec.is_sliced:
            return spec.shaped(visible)
        pieces = self.remote.read_whole("weights", index)
        return (
            cast(Tensor, pieces["values"])
            if pieces
            else torch.empty(spec.full_shape, dtype=spec.dtype)
        )

    def _run_check(self, check: Callable[[], T]) -> T:
        try:
            return check()
        except ShoalError:
            self.gradients.attach()
            raise

    def check_shapes(self) -> None:
        """Raises if a parameter was resized. That is not undone, as its module has changed too."""
        with without_subclasses():
            pairs = zip(self.parameters, self.specs, strict=True)
            resized = [spec.name for parameter, spec in pairs if parameter.shape != spec.shape]
        if resized:
            raise resized_error(resized)

    @contextmanager
    def changing_weights(self, masters: Sequence[Tensor] | None = None) -> Iterator[None]:
        """The context of the part of a step in which this rank, or a faster one, may write weights.

        A failure in it marks the model as partially updated, unless all `masters` are unchanged.
        """

        def sums() -> list[Tensor]:
            return [each.view(torch.int32).sum(dtype=torch.int32) for each in masters or ()]

        before = sums()
        try:
            yield
        except BaseException:
            if masters is None or sums() != before:
                self.mark_partially_updated("a step failed while its weights were being updated")
            raise

    def mark_partially_updated(self, cause: str) -> None:
        self.partial_update = self.partial_update or PartialUpdate(
            self.parameters, self.specs, cause
        )

    def _refuse_torn_weights(self) -> None:
        """On an accelerator, a step returns before the all-gather of its weights has finished."""
        if not self.partial_update and self.placement.has_torn_weights():
            self.mark_partially_updated("a rank failed before it had sent its updated weights")

    def end_forward(self, number: int) -> None:
        """For a pipeline, whose forward passes run ahead of their backward passes.

        `number` counts them in the step, and is the same for the same pass on all replicas.
        """
        self._norms.end_forward(number)

    def end_accumulation(self) -> None:
        """Sends this rank's last gradients, just before the collective call that uses them."""
        self.gradients.end_micro_step()
        self.placement.reducer.end()

    def drop_gradients(self, kept: Iterable[int] = ()) -> None:
        """All ranks call it. The caller has copied the gradients of the `kept` parameters."""
        self.gradients.clear()
        self.on_drop(kept)
        self.placement.reducer.end()
        self.placement.discard()

    def start_reading_buffers(self) -> Callable[[], bool]:
        """The result tells whether this rank has anything for `sync_buffers` or `replan`."""
        with outside_modes():
            self._norms.end_step()
            find_changes = self.buffers.start_comparing()
        return lambda: bool(find_changes() or (self.compiled and self.compiled.has_news))

    def sync_buffers(self, may_have_changed: bool) -> None:
        """All ranks call it alike."""
        with outside_modes():
            self._norms.sync(may_have_changed)
            if may_have_changed:
                self.buffers.sync()

    def leave_buffers(self) -> None:
        """From now on, each rank keeps its own."""
        self._norms.stop()
        self.buffers.stop()

    @property
    def has_changing_buffers(self) -> bool:
        """Whether forward passes have changed any, as far as this rank knows."""
        return bool(self._norms.modules or self.buffers.updated or self.buffers.start_comparing()())

    def buffers_to_save(self) -> dict[int, Tensor]:
        """In mid-batch, the buffers' earlier values by id, because a resume repeats the batch."""
        return self.buffers_at_last_step() if self.gradients.has_loss else {}

    def buffers_at_last_step(self) -> dict[int, Tensor]:
        """By id. It leaves out the large ones that have never changed."""
        return self.buffers.at_last_step() | self._norms.at_last_step()

    def restore_buffers(self, outside_state_dict: dict[str, Tensor]) -> None:
        """Call it after all ranks have loaded new values into the buffers."""
        self.buffers.restore(outside_state_dict)
        self._norms.refresh()

    def state_dict(self, join: Callable[[int, Tensor], Tensor]) -> dict[str, Any]:
        """`join` builds a parameter's full tensor from this shard group's slice."""
        with self._world.sync_errors():
            state = self.module.state_dict(keep_vars=True)
        tensors = enumerate(self.placement.read_all())
        copies = {id(self.parameters[index]): join(index, values) for index, values in tensors}
        others = [k for k, v in state.items() if isinstance(v, Tensor) and id(v) not in copies]
        values = self._world.broadcast_tensors([state[name] for name in others])
        state.update({name: copies[id(v)] for name, v in state.items() if id(v) in copies})
        state.update(zip(others, values, strict=True))
        return state

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        """The caller has just committed the edits, in a collective call."""
        name, self.is_gathered = f"gathered(writable={writable})", True
        self.edits.is_paused = writable or bool(self._world.shard_channel)
        # While parameters hold their master weights, layers must still accept 16-bit inputs.
        hooks = list(cast_layer_inputs(self.module)) if writable and self._with_masters else []
        if writable:
            self.placement.announce_overwrite(range(len(self.specs)))
        try:
            with self.placement.gathered(writable, f"the end of {name}"):
                yield
        finally:
            self.is_gathered = self.edits.is_paused = False
            self.gradients.attach()
            for hook in hooks:
                hook.remove()
        with self._world.collective(f"the end of {name}"):
            # If parameters were replaced, as by merging LoRA, the engine no longer checks them.
            is_intact = all(self._world.all_gather(self._has_same_parameters()))
            if is_intact:
                self.commit_edits()
            if is_intact and writable and self.workers:
                self.workers.follow_first(self.placement)
                self._world.barrier()
            if is_intact and writable:
                broadcast_buffers(self.module, self._device, self._world)
                self._norms.refresh()

    def close(self, when_unused: Callable[[], None]) -> None:
        """`when_unused` runs, on any thread, once no other rank can read this one's shards."""
        for hook in self._hooks:
            hook.remove()
        self.gradients.close()
        shards = list(map(self.placement.read_shard, range(len(self.specs))))
        self.remote.readers["weights"] = partial(_weight_piece, self.remote, shards.__getitem__)
        self.remote.close(self.store.close, when_unused)
        self.placement.read_alone_with(None)
        self.placement.close()
        job.state(_Managed).difference_update(map(id, self.parameters))

    def _plan_stage(self, context: EngineContext) -> StagePlan:
        mesh, config, is_shared = context.mesh, context.config, context.is_shared
        # Shared memory is divided as in stage 3, and within each partition group alone.
        axis, replicas = (mesh.partition, 1) if is_shared else (mesh.shard, mesh.replicate.size)
        layout = plan_layout(
            self.specs, axis.size, 1 if is_shared else axis.size * mesh.expert.size
        )
        return StagePlan(
            Ownership(layout, axis.rank, axis.size, replicas, mesh.expert.rank, mesh.expert.size),
            # What a worker exchanges must be on just one of its ranks.
            3 if is_shared else max(config.stage, int(context.has_workers)),
            context.ordered,
            context.device,
            context.offload,
            offloads_saved=bool(context.offload.activations) and not config.sequence_chunk,
            in_lockstep=mesh.splits_layers,
            reduce_dtype=config.reduce_dtype,
            gather_dtype=config.gather_dtype,
            loco=config.loco,
        )

    def _make_placement(
        self, plan: StagePlan, context: EngineContext, find_source: FindSource
    ) -> tuple[Placement, Store]:
        model, channel, layout = self.module, self._channel, plan.layout
        self.optimizer_device = plan.optimizer_device
        if context.inherited is None:
            check_memory(plan, context, self.parameters, channel)
        with ExitStack() as undo:
            with channel.sync_errors():
                store = undo.enter_context(closing(_open_store(plan)))
                disk = _open_disk_buffers(plan)
            source = find_source(None if context.is_shared else layout.spans(plan.ownership.shard))
            parameters, mesh = self.parameters, context.mesh
            source = self.workers.from_first(source, layout.specs) if self.workers else source
            placement = (
                SharedPlacement(
                    channel,
                    mesh,
                    plan.ownership,
                    parameters,
                    source,
                    plan.ordered,
                    torch.bfloat16 if plan.reduce_dtype == "bf16" else None,
                    context.inherited,
                )
                if context.is_shared
                else PartitionedPlacement(channel, mesh, plan, model, parameters, source, disk)
            )
            undo.pop_all()
        return placement, store

    def _has_same_parameters(self) -> bool:
        own = [id(p) for p, s in zip(self.parameters, self.specs, strict=True) if not s.is_outside]
        # PEFT changes their order, where it adapts a parameter and not a module.
        return sorted(map(id, self.module.parameters())) == sorted(own)


def check_model(model: nn.Module, context: EngineContext) -> list[ParameterSpec]:
    """Runs the checks that are possible before the model changes. All ranks call it."""
    with context.channel.sync_errors():
        _check_unmanaged(name_parameters(model, context.wrappers))
        specs = scan_model(model, context.wrappers, context.config.precision)
        check_model_offload(context.offload, model, specs)
        check_dtypes(context.device, model, specs)
    context.channel.require_same(
        describe_model(model, specs), "models", "Build the same model and optimizer on every rank."
    )
    return specs


def is_in_engine(tensor: Tensor) -> bool:
    """Whether an engine manages the tensor. That engine may be unreachable already."""
    return id(tensor) in job.state(_Managed)


def any_in_engine(parameters: Iterable[nn.Parameter]) -> bool:
    identities = list(map(id, parameters))
    if not (managed := job.state(_Managed)).isdisjoint(identities):
        gc.collect()  # The other engine may be unreachable already.
    return not managed.isdisjoint(identities)


def unshard_abandoned(model: nn.Module) -> None:
    """Unshards a model whose stage-3 engine was dropped, so that a new engine can take it."""
    if any(isinstance(parameter, Resharded) for parameter in model.parameters()):
        gc.collect()  # That engine may be unreachable already.
    for parameter in model.parameters():
        if isinstance(parameter, Resharded) and not is_in_engine(parameter):
            if isinstance(parameter._source, PartialUpdate):
                parameter._source.raise_error()
            if isinstance(parameter._source, ShardedWeights):
                parameter._source.unshard_permanently()
            else:  # A weight average.
                parameter._source.unshard(parameter)


def _weight_piece(remote: RemoteShards, read_shard: Callable[[int], Tensor], index: int) -> Any:
    return remote.piece(index, {"values": read_shard(index)})


def _open_store(plan: StagePlan) -> Store:
    if plan.offload.optimizer != "disk" or plan.offload.folder is None:
        return MemoryStore(plan.optimizer_device)
    specs, size = plan.layout.specs, 0
    for index, span in plan.updated_spans().items():
        if (spec := specs[index]).role is Role.TRAINED:
            size += int(len(span) * spec.state_bytes) + MAX_ARRAYS * PAGE
    return DiskStore(plan.offload.folder, size)


def _open_disk_buffers(plan: StagePlan) -> DiskBuffers | None:
    if not plan.has_disk_buffers or plan.offload.folder is None:
        return None
    return DiskBuffers(plan.offload.folder, plan.disk_needs(), 3 * len(plan.layout.buckets) + 1)


def _check_unmanaged(names: dict[nn.Parameter, list[str]]) -> None:
    for parameter, (name, *_) in names.items() if any_in_engine(names) else ():
        if is_in_engine(parameter):
            raise ConfigError(
                f"Parameter {name!r} belongs to another Engine. Call close() on that one first, "
                "or give one engine both models and a list of optimizers."
            )


def describe_model(model: nn.Module, specs: Sequence[ParameterSpec]) -> dict[str, str]:
    facts = {
        f"parameter {' = '.join(map(repr, spec.names))}": (
            f"{spec.dtype} of shape {spec.shape}, {spec.role.value}"
            + ", channels last" * (spec.memory_format != torch.contiguous_format)
        )
        for spec in specs
    }
    for name, buffer in model.named_buffers(remove_duplicate=False):
        facts[f"buffer {name!r}"] = f"{buffer.dtype} of shape {tuple(buffer.shape)}"
    # These come last, because a difference in the facts above gives a clearer error.
    return facts | {
        f"the place of {spec.name!r}": f"in block {spec.unit!r}, updated as {spec.needs.value}"
        for spec in specs
    }
