"""Each rank's shard has a *mirror* on another rank, which is on another host if there are several.

A mirror gets the shard's reduced gradient, and runs the same update. That sends a third of what
the new weights and Adam's state would take, and leaves no moment at which it is behind.
"""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_bytes
from shoal._utils.torch_internals import foreach_mul_, tree_map_only
from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.save.holding import Holding
from shoal.comm.control.channel import Channel
from shoal.comm.flat_collectives import can_use_library, find_collectives
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.survival import transfer
from shoal.engine.survival.redundancy import Redundancy
from shoal.engine.survival.transfer import Offer, Reader
from shoal.errors import ConfigError
from shoal.optim.optimizers import wrap
from shoal.optim.stores import MemoryStore
from shoal.optim.wrapper import OptimizerWrapper, Part, Shard
from shoal.sharding.context import EngineContext
from shoal.sharding.layout.buckets import ParameterSpec, Role
from shoal.sharding.partitioned import buffer_pool
from shoal.system import devices
from shoal.system.memory import available_memory

_MESSAGE = 1 << 20  # A rank sends smaller gradients together, up to about so many elements.
_IN_FLIGHT = 3  # Messages.


class Mirror:
    def __init__(
        self, state: EngineState, channel: Channel, offer: Offer, indices: Sequence[int]
    ) -> None:
        """Copies a holding, and its gradients of these parameters. Its holder must be `serving`."""
        self._state, self._offer, device = state, offer, state.model.optimizer_device
        self._specs = [offer.spec(index, spec) for index, spec in enumerate(state.model.specs)]
        self.spans = {index: offer.span(index) for index in range(len(self._specs))}
        reader, self._weights = Reader(channel, [], [offer], self._specs), dict[int, Tensor]()
        for index, span in self.spans.items():
            self._weights[index] = buffer_pool.allocate(len(span), offer.dtype(index), device)
            reader.read_into(index, transfer.WEIGHTS, span, self._weights[index])
        parameters = state.model.parameters
        parts = {
            parameters[i]: Part(s, self._specs[i].like, device) for i, s in self.spans.items() if s
        }
        self._wrappers: dict[Any, OptimizerWrapper] = {}  # By the script's optimizer.
        for theirs in state.optimizers.wrappers:
            wrapper = wrap(_imitate(theirs), theirs.state_format)
            wrapper.shard_state(parts, MemoryStore(device))
            for _, parameter in wrapper.parameters():
                if parameter in parts:
                    index = state.indices[id(parameter)]
                    wrapper.replace_state({parameter: reader.read_state(index, device)})
            self._wrappers[theirs.optimizer] = wrapper
        self._buffers: dict[tuple[int, ...], Tensor] = {}
        self.gradients: dict[int, Tensor] = {}
        for index in indices:
            reader.read_into(index, transfer.GRADIENT, self.spans[index], self.receive([index]))

    def receive(self, indices: Sequence[int]) -> Tensor:
        """One flat tensor for these parameters' gradients, which have one dtype."""
        sizes = [len(self.spans[index]) for index in indices]
        if (key := tuple(indices)) not in self._buffers:
            self._buffers = {k: v for k, v in self._buffers.items() if set(k).isdisjoint(key)}
            dtype, device = self._specs[key[0]].precise_dtype, self._state.model.optimizer_device
            self._buffers[key] = buffer_pool.allocate(sum(sizes), dtype, device)
        parts = zip(indices, self._buffers[key].split(sizes), strict=True)
        self.gradients |= {index: part for index, part in parts if len(part)}
        return self._buffers[key]

    def update(
        self, wrappers: Sequence[OptimizerWrapper], indices: list[int], scale: float
    ) -> None:
        model, shards = self._state.model, {}
        for index in filter(self.spans.get, indices):
            master = self._weights[index] = self._weights[index].to(
                self._specs[index].precise_dtype
            )
            start, gradient = self.spans[index].start, self.gradients[index]
            shards[model.parameters[index]] = Shard(start, master, master, gradient)
        if not all(wrapper.applies_scale(model.optimizer_device) for wrapper in wrappers):
            if scale != 1 and shards:
                foreach_mul_([shard.gradient for shard in shards.values()], scale)
            scale = 1.0
        with model.placement.updating():
            for theirs in wrappers:
                wrapper = self._wrappers[theirs.optimizer]
                _imitate(theirs, wrapper.optimizer)
                wrapper.update(shards, scale)

    def as_holding(self, indices: Sequence[int]) -> Holding:
        states = {
            self._state.indices[id(parameter)]: wrapper.state_of(parameter)
            for wrapper in self._wrappers.values()
            for _, parameter in wrapper.parameters()
        }
        gradients = {index: self.gradients[index] for index in indices if self.spans[index]}
        place = self._offer.description["rank"], self._offer.description["ranks"]
        return Holding(*place, self._specs, self.spans, dict(self._weights), states, gradients)


class Mirrors(Redundancy):
    def __init__(self, state: EngineState, context: EngineContext) -> None:
        super().__init__(state, context)
        channel, self._mirrors = state.channel, dict[int, Mirror]()  # By the rank that each copies.
        self._keepers = choose_keepers(channel.control.host.hosts)
        self._collectives = find_collectives(channel, range(channel.size))
        device = state.model.optimizer_device
        self._collectives.connect(device, can_use_library(device, channel))

    def refresh(self) -> None:
        channel, self._mirrors = self._state.channel, {}
        own = super().list_holdings(None)
        descriptions = channel.all_gather(transfer.describe(own[0]))
        with channel.sync_errors():
            self._check_memory([Offer(rank, 0, each) for rank, each in enumerate(descriptions)])
        with transfer.serving(channel, own):
            for rank in (r for r, keeper in self._keepers.items() if keeper == channel.rank):
                offer = Offer(rank, 0, descriptions[rank])
                self._mirrors[rank] = Mirror(self._state, channel, offer, [])
        super().refresh()

    def commit(self, final: FinalGradient) -> None:
        channel, placement = self._state.channel, self._placement
        device, sent = self._state.model.optimizer_device, list[Any]()
        for indices in self._divide(final.indices):
            dtype = placement.layout.specs[indices[0]].precise_dtype
            empty = torch.empty(0, dtype=dtype, device=device)
            sends, receives = [empty] * channel.size, [empty] * channel.size
            ours = (i for i in indices if i in final.shards and placement.owned_spans[i])
            if parts := [placement.owned_gradient(i, final.shards[i]) for i in ours]:
                sends[self._keepers[channel.rank]] = _join(parts)
            for rank, mirror in self._mirrors.items():
                receives[rank] = mirror.receive(indices)
            sent.append(self._collectives.all_to_all(receives, sends))
            if len(sent) > _IN_FLIGHT:
                sent.pop(0).wait()
        for work in sent:
            work.wait()
        devices.synchronize(device)  # A library's aborted collective has then broken the group.

    def before_update(
        self, wrappers: Sequence[OptimizerWrapper], indices: list[int], scale: float
    ) -> None:
        for mirror in self._mirrors.values():
            mirror.update(wrappers, indices, scale)

    def list_holdings(self, final: FinalGradient | None) -> list[Holding]:
        copies = (
            each.as_holding(final.indices if final else []) for each in self._mirrors.values()
        )
        return [*super().list_holdings(final), *copies]

    def _check_memory(self, offers: Sequence[Offer]) -> None:
        """A device's allocator raises by itself, but on the host the kernel would kill a rank."""
        model, near = self._state.model, self._state.channel.control.host.ranks
        needed = sum(
            len(offer.span(index)) * _count_bytes(spec)
            for offer in offers
            if self._keepers[offer.holder] in near and model.optimizer_device.type == "cpu"
            for index, spec in enumerate(model.specs)
        )
        if needed > (available := available_memory()):
            raise ConfigError(
                f"The mirrors of --survive need {describe_bytes(int(needed))} on this host, and "
                f"{describe_bytes(available)} is available. Add hosts, or use --max-restarts."
            )

    def _divide(self, indices: Sequence[int]) -> list[list[int]]:
        """Into messages, alike on all ranks."""
        specs, messages, room = self._placement.layout.specs, list[list[int]](), 0
        for index in indices:
            size = math.prod(specs[index].full_shape)
            if room <= size or specs[index].precise_dtype != specs[messages[-1][0]].precise_dtype:
                messages.append([])
                room = _MESSAGE * self._state.channel.size
            messages[-1].append(index)
            room -= size
        return messages


def choose_keepers(hosts: Sequence[Sequence[int]]) -> dict[int, int]:
    """For each rank, the one that has its mirror: on the next host, or else the next rank."""
    groups = hosts if len(hosts) > 1 else [[rank] for rank in hosts[0]]
    pairs = zip(groups, [*groups[1:], groups[0]], strict=True)
    return {rank: after[at % len(after)] for ours, after in pairs for at, rank in enumerate(ours)}


def _count_bytes(spec: ParameterSpec) -> float:
    """For each element of a mirror."""
    is_trained = spec.role is Role.TRAINED
    return 2 * spec.precise_dtype.itemsize + spec.state_bytes if is_trained else spec.dtype.itemsize


def _join(parts: list[Tensor]) -> Tensor:
    """In a pooled buffer, as a new one would fault in each of its pages."""
    if len(parts) == 1:
        return parts[0]
    size = sum(map(len, parts))
    buffer = buffer_pool.take(size + -size % _MESSAGE, parts[0].dtype, parts[0].device)
    return torch.cat(parts, out=buffer[:size])


def _imitate(wrapper: OptimizerWrapper, twin: Any = None) -> Any:
    """An optimizer with the same settings, whose step leaves the script's as it is."""
    optimizer = wrapper.optimizer
    twin = twin or object.__new__(type(optimizer))
    groups = [
        tree_map_only(Tensor, Tensor.clone, group | {"params": []}) | {"params": group["params"]}
        for group in optimizer.param_groups
    ]
    own = {
        name: value
        for name, value in vars(optimizer).items()
        if name not in ("step", "state_dict", "load_state_dict")
    }
    state = vars(twin).get("state", copy.deepcopy(wrapper.shared_state()))
    vars(twin).update(own, param_groups=groups, state=state)
    return twin
