"""Puts a model under a placement, and takes it out again."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from shoal._utils.torch_internals import outside_modes, without_subclasses
from shoal.comm.control.bootstrap import check_peers
from shoal.comm.control.channel import Channel
from shoal.config import Config
from shoal.errors import ConfigError, ShoalError
from shoal.job import job
from shoal.optim.rule import Rule, master_dtype
from shoal.optim.stores import PAGE, DiskStore, MemoryStore, Store
from shoal.sharding.buffers.batch_norms import BatchNorms
from shoal.sharding.buffers.sync import Buffers
from shoal.sharding.context import EngineContext, check_offload
from shoal.sharding.grads.capture import GradientCapture, LossSharing
from shoal.sharding.grads.order import enter_collective
from shoal.sharding.layout.blocks import find_blocks
from shoal.sharding.layout.buckets import Role, Spec, plan_layout
from shoal.sharding.memory_check import check_memory
from shoal.sharding.model_scan import name_parameters, scan_model
from shoal.sharding.params.edits import resized_error
from shoal.sharding.params.initial_weights import Source, share_buffers
from shoal.sharding.params.precision import cast_layer_inputs
from shoal.sharding.params.resharded import Resharded
from shoal.sharding.params.torn import Torn
from shoal.sharding.params.weight_averages import WideCopy, widen_averages_of
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from shoal.sharding.placement import Placement
from shoal.sharding.shared.placement import SharedPlacement


class _Claimed(set[int]):
    """The ids of the parameters that some engine has."""


class ShardedModel:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        config: Config,
        context: EngineContext,
        everyone: Channel,
        specs: Sequence[Spec],
        find_source: Callable[[Mapping[int, range] | None], Source],
        sharing: LossSharing,
    ) -> None:
        """All ranks call it. `find_source` gets the parts that this rank will read."""
        self._everyone, self._channel = everyone, (channel := everyone.shard_channel or everyone)
        self.module, self.parameters, self.specs = model, parameters, specs
        self._device, self.is_gathered = context.device, False
        self.torn: Torn | None = None
        narrowed = [
            parameter
            for parameter, spec in zip(parameters, specs, strict=True)
            if spec.dtype.itemsize == 2 < parameter.dtype.itemsize
        ]
        self.placement, self.store = self._place(config, context, find_source)
        share_buffers(model, self._device, channel)
        self._norms = norms = BatchNorms(model, everyone, context.mesh)
        self.buffers = Buffers(model, norms.modules, everyone, self._device)
        self.gradients = GradientCapture(
            parameters,
            specs,
            self.placement,
            channel.rank,
            channel.size,
            sharing,
            norms.end_micro_step,
        )
        self._hooks: list[RemovableHandle | WideCopy] = [
            block.register_forward_pre_hook(check_peers) for block in find_blocks(model).values()
        ]
        if config.precision != "auto":
            self._hooks += cast_layer_inputs(model)
        job.state(_Claimed).update(map(id, self.parameters))
        self._mastered = [
            parameter
            for parameter, spec in zip(parameters, specs, strict=True)
            if spec.precise_dtype != spec.dtype
        ]
        widen_averages_of(model, self._mastered)
        self._hooks += map(WideCopy, narrowed if self._mastered else ())

    def check_intact(self) -> None:
        if not self._has_same_parameters():
            raise ShoalError(
                "Parameters were added to the model, removed or replaced after the Engine was "
                "made. Finish the model first, or close the engine and make a new one."
            )
        self.check_shapes()
        try:
            self.placement.check_intact()
        except ShoalError:
            self.gradients.attach()
            raise

    def check_shapes(self) -> None:
        """A parameter that was resized stays so, as its module and its config have changed too."""
        with without_subclasses():
            pairs = zip(self.parameters, self.specs, strict=True)
            resized = [spec.name for parameter, spec in pairs if parameter.shape != spec.shape]
        if resized:
            raise resized_error(resized)

    @contextmanager
    def changing_weights(self, masters: Sequence[Tensor] | None = None) -> Iterator[None]:
        """Wraps a part of a step in which this rank, or one that is ahead, may be updating.

        A failure in it tears the model, unless all of `masters` are as they were.
        """

        def sums() -> list[Tensor]:
            return [each.view(torch.int32).sum(dtype=torch.int32) for each in masters or ()]

        before = sums()
        try:
            yield
        except BaseException:
            if masters is None or sums() != before:
                self.tear("a step failed while its weights were being updated")
            raise

    def tear(self, cause: str) -> None:
        self.torn = self.torn or Torn(self.parameters, [spec.name for spec in self.specs], cause)

    def drop_gradients(self) -> None:
        """All ranks call it."""
        self.gradients.clear()
        self.placement.gather_reports(None)
        self.placement.discard()

    def agree_on_buffers(self) -> None:
        """All ranks call it."""
        with outside_modes():
            self._norms.combine()
            self.buffers.agree()

    def buffers_to_save(self) -> dict[int, Tensor]:
        """By their ids, those that the batch under way has changed, as it will be taken again."""
        is_midway = self.gradients.has_loss
        return self.buffers.at_last_step() | self._norms.at_last_step() if is_midway else {}

    def restore_buffers(self, outside_state_dict: dict[str, Tensor]) -> None:
        """For when all ranks have given the buffers new values."""
        self.buffers.restore(outside_state_dict)
        self._norms.refresh()

    def state_dict(self, join: Callable[[int, Tensor], Tensor]) -> dict[str, Any]:
        """`join` makes a parameter's full tensor from the team's."""
        with self._everyone.sync_errors():
            self.check_intact()
            state = self.module.state_dict(keep_vars=True)
        wholes = enumerate(self.placement.read_all())
        copies = {id(self.parameters[index]): join(index, values) for index, values in wholes}
        others = [k for k, v in state.items() if isinstance(v, Tensor) and id(v) not in copies]
        values = self._everyone.broadcast_tensors([state[name] for name in others])
        state.update({name: copies[id(v)] for name, v in state.items() if id(v) in copies})
        state.update(zip(others, values, strict=True))
        return state

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        name = f"gathered(writable={writable})"
        everyone = self._everyone
        enter_collective()
        with everyone.collective(name), everyone.sync_errors():
            self.check_intact()
        self.is_gathered = True
        # Where it shows masters, layers take the inputs that they always do.
        hooks = list(cast_layer_inputs(self.module)) if writable and self._mastered else []
        try:
            with self.placement.gathered(writable, f"the end of {name}"):
                yield
        finally:
            self.is_gathered = False
            self.gradients.attach()
            for hook in hooks:
                hook.remove()
        with everyone.collective(f"the end of {name}"):
            with everyone.sync_errors():
                # A model that was taken apart, as by merging LoRA, has left the engine for good.
                if self._has_same_parameters():
                    self.check_intact()
            if writable and all(everyone.all_gather(self._has_same_parameters())):
                share_buffers(self.module, self._device, everyone)
                self._norms.refresh()

    def close(self) -> None:
        self._norms.close()
        for hook in self._hooks:
            hook.remove()
        self.gradients.close()
        self.placement.close()
        self.store.close()
        job.state(_Claimed).difference_update(map(id, self.parameters))

    def _place(
        self, config: Config, context: EngineContext, find_source: Callable[..., Source]
    ) -> tuple[Placement, Store]:
        model, channel, specs = self.module, self._channel, self.specs
        layout = plan_layout(specs, channel.size, padded=not context.is_shared)
        stage = 3 if context.is_shared else config.stage  # Shared memory is divided as in stage 3.
        offload, device = context.offload, context.device
        plan = Plan(
            layout,
            channel.rank,
            channel.size,
            stage,
            context.ordered,
            device,
            offload,
            context.mesh.is_split,
        )
        self.optimizer_device = plan.optimizer_device
        check_memory(*plan.memory_needs(), device, self.parameters, channel)
        with ExitStack() as undo:
            with channel.sync_errors():
                store = undo.enter_context(closing(_open_store(plan)))
            parts = None if context.is_shared else layout.parts(channel.rank)
            source = find_source(parts)
            placement = (
                SharedPlacement(channel, layout, self.parameters, source, context.ordered)
                if context.is_shared
                else PartitionedPlacement(channel, plan, model, self.parameters, source)
            )
            undo.pop_all()
        return placement, store

    def _has_same_parameters(self) -> bool:
        own = [id(p) for p, s in zip(self.parameters, self.specs, strict=True) if not s.is_outside]
        return list(map(id, self.module.parameters())) == own


def examine(
    model: nn.Module,
    rules: Sequence[Rule],
    config: Config,
    context: EngineContext,
    channel: Channel,
) -> list[Spec]:
    """Checks whatever can be checked before the model changes. All ranks call it."""
    with channel.sync_errors():
        _refuse_claimed(name_parameters(model, rules))
        specs = scan_model(model, rules, config.precision)
        check_offload(context.offload, model, specs)
    channel.require_same(
        _describe(model, specs), "models", "Build the same model and optimizer on every rank."
    )
    return specs


def is_taken(tensor: Tensor) -> bool:
    """By an engine, though that may be garbage already."""
    return id(tensor) in job.state(_Claimed)


def is_claimed(parameters: Iterable[nn.Parameter]) -> bool:
    identities = list(map(id, parameters))
    if not (claimed := job.state(_Claimed)).isdisjoint(identities):
        gc.collect()  # The other engine may be garbage already.
    return not claimed.isdisjoint(identities)


def reclaim(model: nn.Module) -> None:
    """Makes whole a model whose engine was dropped in stage 3, so that another can have it."""
    if any(isinstance(parameter, Resharded) for parameter in model.parameters()):
        gc.collect()  # That engine may be garbage already.
    for parameter in model.parameters():
        if isinstance(parameter, Resharded) and not is_taken(parameter):
            if isinstance(parameter._source, Torn):
                parameter._source.refuse()
            assert isinstance(parameter._source, ShardedWeights)
            parameter._source.make_whole()


def _open_store(plan: Plan) -> Store:
    if plan.offload.folder is None:
        return MemoryStore(plan.optimizer_device)
    specs, size = plan.layout.specs, 0
    for index, span in plan.spans().items():
        if (spec := specs[index]).role is Role.TRAINED:
            size += spec.state_arrays * (len(span) * master_dtype(spec.dtype).itemsize + PAGE)
    return DiskStore(plan.offload.folder, size)


def _refuse_claimed(names: dict[nn.Parameter, list[str]]) -> None:
    for parameter, (name, *_) in names.items() if is_claimed(names) else ():
        if is_taken(parameter):
            raise ConfigError(
                f"Parameter {name!r} belongs to another Engine. Call close() on that one first, "
                "or give one engine both models and a list of optimizers."
            )


def _describe(model: nn.Module, specs: Sequence[Spec]) -> dict[str, str]:
    facts = {
        f"parameter {' = '.join(map(repr, spec.names))}": (
            f"{spec.dtype} of shape {spec.shape}, {spec.role.value}"
        )
        for spec in specs
    }
    for name, buffer in model.named_buffers(remove_duplicate=False):
        facts[f"buffer {name!r}"] = f"{buffer.dtype} of shape {tuple(buffer.shape)}"
    # Last, since a difference above explains itself better.
    return facts | {
        f"the place of {spec.name!r}": f"in block {spec.unit!r}, updated as {spec.needs.value}"
        for spec in specs
    }
