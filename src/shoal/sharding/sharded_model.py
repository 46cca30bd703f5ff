"""Puts a model under a placement, and takes it out again."""

import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from torch import Tensor, nn

from shoal.comm.channel import Channel
from shoal.comm.job import check_peers
from shoal.comm.values import copy_from_rank_zero
from shoal.config import Config
from shoal.errors import ConfigError, ShoalError
from shoal.optim.rule import Rule, master_dtype
from shoal.optim.stores import PAGE, DiskStore, MemoryStore, Store
from shoal.sharding.gradients import Gradients, Sharing
from shoal.sharding.initial import Source, share_buffers
from shoal.sharding.layout import Role, Spec, plan_layout
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.sharded_weights import ShardedWeights
from shoal.sharding.placement import Placement
from shoal.sharding.precision import cast_layer_inputs, running_mean
from shoal.sharding.released import Released
from shoal.sharding.room import require_room
from shoal.sharding.setting import Setting, check_offload
from shoal.sharding.shared.placement import SharedPlacement
from shoal.sharding.survey import find_blocks, survey
from shoal.sharding.turns import pass_meeting

_claimed: set[int] = set()  # The ids of the parameters that some engine has.


class ShardedModel:
    def __init__(
        self,
        model: nn.Module,
        config: Config,
        setting: Setting,
        channel: Channel,
        specs: Sequence[Spec],
        find_source: Callable[[Mapping[int, range] | None], Source],
        sharing: Sharing,
    ) -> None:
        """All ranks of the team call it. `find_source` gets the parts that this rank will read."""
        self.module, self._channel, self._device = model, channel, setting.device
        self.parameters = list(model.parameters())
        self.is_gathered = False
        self.specs = specs
        self.placement, self.store = self._place(config, setting, find_source)
        share_buffers(model, self._device, channel)
        self.gradients = Gradients(
            self.parameters, specs, self.placement, channel.rank, channel.size, sharing
        )
        self._hooks = [
            block.register_forward_pre_hook(check_peers) for block in find_blocks(model).values()
        ]
        if config.precision != "auto":
            self._hooks += cast_layer_inputs(model)
        self._norms = [module for module in model.modules() if running_mean(module) is not None]
        _claimed.update(map(id, self.parameters))

    def check_intact(self) -> None:
        if not self._has_same_parameters():
            raise ShoalError(
                "Parameters were added to the model, removed or replaced after the Engine was "
                "made. Finish the model first, or close the engine and make a new one."
            )
        try:
            self.placement.check_intact()
        except ShoalError:
            self.gradients.attach()
            raise

    def drop_gradients(self) -> None:
        """All ranks call it."""
        self.gradients.clear()
        self.placement.gather_reports(None)
        self.placement.discard()

    def share_statistics(self) -> None:
        """Gives all ranks rank 0's running statistics, or one with no batches would have none."""
        if self._norms and self._channel.size > 1:
            buffers = [buffer for norm in self._norms for buffer in norm.buffers(recurse=False)]
            values = copy_from_rank_zero(self._channel, buffers)
            for buffer, value in zip(buffers, values, strict=True):
                buffer.data.copy_(value)

    def state_dict(
        self, everyone: Channel, join: Callable[[int, Tensor], Tensor]
    ) -> dict[str, Any]:
        """`join` makes a parameter's full tensor from the team's."""
        with everyone.together():
            self.check_intact()
            state = self.module.state_dict(keep_vars=True)
        wholes = enumerate(self.placement.read_all())
        copies = {id(self.parameters[index]): join(index, values) for index, values in wholes}
        others = [k for k, v in state.items() if isinstance(v, Tensor) and id(v) not in copies]
        values = copy_from_rank_zero(everyone, [state[name] for name in others])
        state.update({name: copies[id(v)] for name, v in state.items() if id(v) in copies})
        state.update(zip(others, values, strict=True))
        return state

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        name = f"gathered(writable={writable})"
        pass_meeting()
        with self._channel.call(name), self._channel.together():
            self.check_intact()
        self.is_gathered = True
        try:
            with self.placement.gathered(writable, f"the end of {name}"):
                yield
        finally:
            self.is_gathered = False
            self.gradients.attach()
        with self._channel.call(f"the end of {name}"):
            with self._channel.together():
                # A model that was taken apart, as by merging LoRA, has left the engine for good.
                if self._has_same_parameters():
                    self.check_intact()
            if writable and all(self._channel.gather(self._has_same_parameters())):
                share_buffers(self.module, self._device, self._channel)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self.gradients.close()
        self.placement.close()
        self.store.close()
        _claimed.difference_update(map(id, self.parameters))

    def _place(
        self, config: Config, setting: Setting, find_source: Callable[..., Source]
    ) -> tuple[Placement, Store]:
        model, channel, specs = self.module, self._channel, self.specs
        layout = plan_layout(specs, channel.size, padded=not setting.is_shared)
        stage = 3 if setting.is_shared else config.stage  # Shared memory is divided as in stage 3.
        offload, device = setting.offload, setting.device
        plan = Plan(
            layout,
            channel.rank,
            channel.size,
            stage,
            setting.ordered,
            device,
            offload,
            setting.in_lockstep,
        )
        self.optimizer_device = plan.optimizer_device
        require_room(*plan.memory_needs(), device, self.parameters, channel)
        with ExitStack() as undo:
            with channel.together():
                store = undo.enter_context(closing(_open_store(plan)))
            parts = None if setting.is_shared else layout.parts(channel.rank)
            source = find_source(parts)
            placement = (
                SharedPlacement(channel, layout, self.parameters, source, setting.ordered)
                if setting.is_shared
                else PartitionedPlacement(channel, plan, model, source)
            )
            undo.pop_all()
        return placement, store

    def _has_same_parameters(self) -> bool:
        return list(map(id, self.module.parameters())) == list(map(id, self.parameters))


def examine(
    model: nn.Module, rules: Sequence[Rule], config: Config, setting: Setting, channel: Channel
) -> list[Spec]:
    """Checks whatever can be checked before the model changes. All ranks call it."""
    with channel.together():
        _refuse_claimed(model)
        specs = survey(model, rules, config.precision)
        check_offload(setting.offload, model, specs)
    channel.require_same(
        _describe(model, specs), "models", "Build the same model and optimizer on every rank."
    )
    return specs


def is_claimed(model: nn.Module) -> bool:
    if not _claimed.isdisjoint(map(id, model.parameters())):
        gc.collect()  # The other engine may be garbage already.
    return not _claimed.isdisjoint(map(id, model.parameters()))


def take_back(model: nn.Module) -> None:
    """Makes whole a model whose engine was dropped in stage 3, so that another can have it."""
    if any(isinstance(parameter, Released) for parameter in model.parameters()):
        gc.collect()  # That engine may be garbage already.
    for parameter in model.parameters():
        if isinstance(parameter, Released) and id(parameter) not in _claimed:
            assert isinstance(parameter._keeper, ShardedWeights)
            parameter._keeper.make_whole()


def _open_store(plan: Plan) -> Store:
    if plan.offload.folder is None:
        return MemoryStore(plan.optimizer_device)
    specs, size = plan.layout.specs, 0
    for index, span in plan.spans().items():
        if (spec := specs[index]).role is Role.TRAINED:
            size += spec.state_arrays * (len(span) * master_dtype(spec.dtype).itemsize + PAGE)
    return DiskStore(plan.offload.folder, size)


def _refuse_claimed(model: nn.Module) -> None:
    for name, parameter in model.named_parameters() if is_claimed(model) else ():
        if id(parameter) in _claimed:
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
        f"the place of {spec.name!r}": f"in block {spec.unit!r}, cut {spec.cut.value}"
        for spec in specs
    }
