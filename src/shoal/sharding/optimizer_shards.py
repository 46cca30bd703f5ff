"""Connects the optimizers with a sharded model: which rank updates what, and has whose state."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import tree_map_only
from shoal.comm.control.channel import Channel
from shoal.errors import ConfigError
from shoal.optim.optimizers import Optimizers
from shoal.optim.wrapper import Needs, OptimizerWrapper, Part, Shard, State, StateArray
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.params.precision import untrainable_error
from shoal.sharding.redistribution import Redistribution, is_redistributed
from shoal.sharding.sharded_model import ShardedModel


class OptimizerShards:
    def __init__(self, optimizers: Optimizers, model: ShardedModel, channel: Channel) -> None:
        """Each rank keeps only its part of the state that the optimizers have so far."""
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
    ) -> None:
        """Steps these optimizers on the parameters `indices`. All ranks call it."""
        parameters = self._model.parameters
        with self._redistribution.whole(shards, indices) as ours, self._model.placement.updating():
            by_parameter = {parameters[index]: shard for index, shard in ours.items()}
            for wrapper in wrappers:
                if wrapper.needs is Needs.EVERYTHING:
                    self._update_on_rank_0(wrapper, by_parameter, scale)
                else:
                    wrapper.update(by_parameter, scale)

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
