"""Connects the optimizers with a sharded model: which rank updates what, and has whose state."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.patching import patched
from shoal._utils.torch_internals import tree_map_only
from shoal.errors import ConfigError
from shoal.optim.generic import GenericWrapper
from shoal.optim.one_bit import OneBit
from shoal.optim.optimizers import Optimizers
from shoal.optim.wrapper import Needs, OptimizerWrapper, Part, Shard, State, StateArray
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.offload.speculation import Speculation
from shoal.sharding.offload.zenflow import ZenFlow
from shoal.sharding.params.precision import untrainable_error
from shoal.sharding.partitioned.placement import PartitionedPlacement
from shoal.sharding.redistribution import Redistribution, is_redistributed
from shoal.sharding.sharded_model import ShardedModel
from shoal.sharding.workers.diloco import DiLoCo
from shoal.sharding.workers.one_bit import OneBitExchange


class OptimizerShards:
    def __init__(self, optimizers: Optimizers, model: ShardedModel, context: EngineContext) -> None:
        """Each rank keeps only its part of the state that the optimizers have so far."""
        channel = context.channel
        channel = (model.workers and channel.shard_channel) or channel
        self._optimizers, self._model = optimizers, model
        self._channel, self._rank = channel, channel.rank
        self.indices = {id(parameter): index for index, parameter in enumerate(model.parameters)}
        self.holders: dict[int, OptimizerWrapper] = {}  # By index.
        self._parts: dict[nn.Parameter, Part] = {}
        self._known_ids: list[int] = []
        self._redistribution = Redistribution(channel, model.placement, model.optimizer_device)
        self.owners = self._redistribution.owners
        self.refresh()
        for wrapper in optimizers.wrappers:
            wrapper.shard_state(self._parts, model.store)
        model.gradients.find_optimized = self.refresh
        model.remote.readers["state"] = self._state_piece
        model.remote.readers["state keys"] = self._state_keys
        self._set_up_methods(context)

    def refresh(self) -> dict[int, OptimizerWrapper]:
        """Notices the parameters that the script has added to the optimizers, or removed."""
        if (identities := self._optimizers.parameter_ids()) != self._known_ids:
            holders = self._find_holders()
            specs, spans = self._model.specs, self._model.placement.updated_spans
            needs = {index: wrapper.needs for index, wrapper in holders.items()}
            self._redistribution.assign(
                {i: each for i, each in needs.items() if is_redistributed(specs[i], each)}
            )
            for index in holders.keys() - self.holders.keys():
                self._parts.pop(self._model.parameters[index], None)
                if part := self._find_part(index, specs[index], spans.get(index, range(0))):
                    self._parts[self._model.parameters[index]] = part
            self.holders, self._known_ids = holders, identities
        return self.holders

    def add_optimizer(self, wrapper: OptimizerWrapper) -> None:
        if isinstance(wrapper.optimizer, OneBit) and not self._model.workers:
            raise ConfigError(
                "A 1-bit optimizer must be made before the model's first forward pass."
            )
        self._optimizers.wrappers.append(wrapper)
        try:
            self.refresh()
        except ConfigError:
            self._optimizers.wrappers.pop()
            raise
        wrapper.shard_state(self._parts, self._model.store)

    def update(
        self,
        wrappers: Sequence[OptimizerWrapper],
        shards: Mapping[int, Shard],
        indices: Sequence[int],
        scale: float,
        divisor: float,
    ) -> None:
        """Steps these optimizers on the parameters `indices`. All ranks call it.

        The gradients are their sums times `scale`, which includes the division by `divisor`.
        """
        if self.diloco:
            self.diloco.before_update(shards, indices)
        shards = {index: shards[index] for index in indices if index in shards}
        if self.speculation:
            shards = self.speculation.update(shards, scale, divisor)
        elif self._zenflow:
            shards = self._zenflow.update(shards, indices, self.holders, scale)
        with self._redistribution.whole(shards, indices) as ours, self._model.placement.updating():
            by_parameter = {self._model.parameters[index]: shard for index, shard in ours.items()}
            for wrapper in wrappers:
                self._update_with(wrapper, by_parameter, scale)

    def average_among_workers(self, shards: Mapping[int, Shard]) -> None:
        """For the gradients that no lossy method takes care of. All ranks call it."""
        if self._one_bit:
            self._one_bit.average_gradients(shards, self.holders)
        elif self.diloco:
            self.diloco.average_gradients(shards)

    def _set_up_methods(self, context: EngineContext) -> None:
        placement, workers = self._model.placement, self._model.workers
        parameters = self._model.parameters
        self.speculation: Speculation | None = None
        self._zenflow: ZenFlow | None = None
        self.diloco: DiLoCo | None = None
        self._one_bit: OneBitExchange | None = None
        if isinstance(placement, PartitionedPlacement) and context.offload.overlap:
            copies = context.mesh.sequence.size
            self.speculation = Speculation(placement, parameters, self.refresh, copies)
        if isinstance(placement, PartitionedPlacement) and context.offload.zenflow:
            self._zenflow = ZenFlow(
                context.offload.zenflow, placement, parameters, not context.offload.weights
            )
        if workers and context.config.diloco:
            self.diloco = DiLoCo(context.config.diloco, workers, placement, parameters)
        elif workers and workers.size > 1:
            self._one_bit = OneBitExchange(workers, placement, parameters)
        placement.methods += filter(None, (self._zenflow, self.diloco, self._one_bit))
        self.methods = placement.methods

    def _update_with(
        self, wrapper: OptimizerWrapper, shards: Mapping[nn.Parameter, Shard], scale: float
    ) -> None:
        one_bit = self._one_bit

        def exchange(momenta: Mapping[nn.Parameter, Tensor]) -> None:
            assert one_bit and isinstance(wrapper, GenericWrapper)
            one_bit.average_signs({wrapper.original(p): each for p, each in momenta.items()})

        compresses = one_bit and isinstance(wrapper.optimizer, OneBit)
        with patched(wrapper.optimizer, exchange=exchange) if compresses else nullcontext():
            if wrapper.needs is Needs.EVERYTHING:
                self._update_on_rank_0(wrapper, shards, scale)
            else:
                wrapper.update(shards, scale)

    def take_state(self, index: int, whole: State) -> None:
        """Replaces a parameter's state. Its arrays have the shape of the full parameter."""
        spec = self._model.specs[index]
        if spec.is_sliced and index not in self.owners:
            whole = {
                name: spec.slicing.take(value).clone()
                if _has_shape(value, spec.full_shape)
                else value
                for name, value in whole.items()
            }
        self.holders[index].take_state(self._model.parameters[index], whole)

    def has_state(self, index: int) -> bool:
        """Whether this rank keeps any of the parameter's state."""
        return self._model.parameters[index] in self._parts

    def read_state(self, index: int) -> State:
        """A copy of a parameter's whole state, on the CPU. It needs no other rank."""
        return self.holders[index].in_torch_form(self._model.remote.read_whole("state", index))

    def find_stateful(self) -> Collection[int]:
        """The parameters that have state on any rank."""
        return {index for theirs in self._model.remote.ask("state keys") for index in theirs}

    def _update_on_rank_0(
        self, wrapper: OptimizerWrapper, shards: Mapping[nn.Parameter, Shard], scale: float
    ) -> None:
        """The others get the numbers that its step keeps in its groups, or beside its state."""
        groups, changed = wrapper.optimizer.param_groups, None
        if self._rank == 0:
            before = list(map(_numbers_in, groups))
            if any(parameter in shards for _, parameter in wrapper.parameters()):
                wrapper.update(shards, scale)
            changed = [
                {
                    k: v
                    for k, v in _numbers_in(group).items()
                    if torch.is_tensor(v) or old.get(k) != v
                }
                for group, old in zip(groups, before, strict=True)
            ]
        changed, shared = self._channel.broadcast([changed, _numbers_in(wrapper.shared_state())])
        for ours, theirs in zip(groups, changed, strict=True) if self._rank else ():
            ours.update(theirs)
        wrapper.local_state.update(shared if self._rank else {})

    def _find_holders(self) -> dict[int, OptimizerWrapper]:
        holders: dict[int, OptimizerWrapper] = {}
        for wrapper in self._optimizers.wrappers:
            for _, parameter in wrapper.parameters():
                if (index := self.indices.get(id(parameter))) is None:
                    raise ConfigError(
                        f"A tensor of shape {tuple(parameter.shape)} was added to the optimizer, "
                        "and the engine has no place for it. Make it a parameter of the model, or "
                        "of the optimizer, before the Engine is made."
                    )
                spec = self._model.specs[index]
                if index in holders or self.holders.get(index, wrapper) is not wrapper:
                    raise ConfigError(f"{spec.name!r} was added to a second optimizer. Keep one.")
                if parameter.requires_grad and not spec.role.is_updatable:
                    raise untrainable_error(spec.name, spec.dtype)
                holders[index] = wrapper
        return holders

    def _find_part(self, index: int, spec: ParameterSpec, span: range) -> Part | None:
        like, device = spec.like, self._model.optimizer_device
        if index in self.owners:
            like = like.new_empty(spec.full_shape) if spec.is_sliced else like
            span = range(like.numel() * (self.owners[index] == self._rank))
        return Part(span, like, device) if span else None

    def _own_state(self, index: int) -> State:
        parameter, wrapper = self._model.parameters[index], self.holders.get(index)
        return wrapper.state_of(parameter) if wrapper and parameter in self._parts else {}

    def _state_keys(self) -> list[int]:
        return [index for index in self.holders if self._own_state(index)]

    def _state_piece(self, index: int) -> Any:
        spec, span = self._model.specs[index], self._model.placement.owned_spans[index]
        arrays, others = dict[str, Any](), dict[str, Any]()
        copy = partial(self._model.remote.side.read, copy=True)
        for name, value in self._own_state(index).items() if span or index in self.owners else ():
            if isinstance(value, StateArray):  # A chunk from disk is valid only until the next.
                arrays[name] = list(map(copy, value.read(span)))
            elif spec.is_sliced and index not in self.owners and _has_shape(value, spec.shape):
                arrays[name] = value.reshape(-1)
            else:
                others[name] = tree_map_only(Tensor, copy, value)
        return self._model.remote.piece(index, arrays, others)


def _numbers_in(entries: dict[Any, Any]) -> dict[str, Any]:
    return {
        key: value
        for key, value in entries.items()
        if type(key) is str and type(value) in (bool, int, float, Tensor)
    }


def _has_shape(value: object, shape: tuple[int, ...]) -> bool:
    return isinstance(value, Tensor) and value.shape == shape
