"""A *holding*: one rank's shards of the weights and of the optimizers' state, as plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from shoal import _native
from shoal.checkpoint.engine_state import EngineState
from shoal.optim.wrapper import State
from shoal.sharding.layout.buckets import ParameterSpec


@dataclass(frozen=True)
class Holding:
    """Its tensors are flat views, by the parameters' indices. It may be a copy of another's."""

    rank: int
    ranks: int  # The holdings of so many make up the whole.
    specs: Sequence[ParameterSpec]
    spans: Mapping[int, range]
    weights: Mapping[int, Tensor]  # Master weights, where there are any.
    states: Mapping[int, State]
    gradients: Mapping[int, Tensor] = field(default_factory=dict)  # Reduced, and not yet applied.
    segments: Mapping[str, _native.Segment] = field(default_factory=dict)  # If it is all of those.


def find_holding(engine: EngineState) -> Holding:
    """This rank's own."""
    model, channel = engine.model, engine.channel
    weights = {index: model.placement.read_shard(index) for index in range(len(model.specs))}
    states = {
        engine.indices[id(parameter)]: wrapper.state_of(parameter)
        for wrapper in engine.optimizers.wrappers
        for _, parameter in wrapper.parameters()
    }
    spans = model.placement.owned_spans
    return Holding(channel.rank, channel.size, model.specs, spans, weights, states)
