"""A *rule* applies one of the user's optimizers to this rank's shards."""

import enum
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._utils.torch_internals import STATE_DICT_HOOKS
from shoal.optim.stores import Store

# The dtypes that can be trained.
NATIVE_DTYPES = {
    torch.float32: _native.Dtype.FLOAT32,
    torch.bfloat16: _native.Dtype.BFLOAT16,
    torch.float16: _native.Dtype.FLOAT16,
    torch.float64: _native.Dtype.FLOAT64,
}

Group = dict[str, Any]
State = dict[str, Any]


class Needs(enum.Enum):
    """What an optimizer must see at once, and so where its parameters may be sharded."""

    ELEMENTS = "each element alone"
    WHOLE_PARAMETERS = "whole parameters"
    EVERYTHING = "all parameters together"


@dataclass(frozen=True)
class Shard:
    """The part of one flattened parameter that this rank updates."""

    start: int
    weight: Tensor
    master: Tensor  # The weight itself, unless that is in half precision.
    gradient: Tensor  # The step's sum, in the master's dtype. A rule may overwrite it.


@dataclass(frozen=True)
class StateArray:
    """State with a value for each element of a parameter, of which this rank has `span`."""

    store: Store
    array: Any
    span: range

    def read(self, span: range) -> Iterator[Tensor]:
        start = span.start - self.span.start
        return self.store.read(self.array, range(start, start + len(span)))


@runtime_checkable
class Source(Protocol):
    """A tensor of which any run of elements can be fetched."""

    def read_into(self, span: range, out: Tensor) -> None: ...


class Rule(ABC):
    needs: Needs

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer = optimizer

    @property
    def kind(self) -> str:
        """Optimizers of one kind can take each other's state."""
        own = type(self.optimizer)
        return str(vars(own).get("steps_like", own).__name__)

    @abstractmethod
    def state_arrays(self, group: Group) -> int:
        """How many arrays of a parameter's size its state is known to need."""

    @abstractmethod
    def keep_state_of(self, spans: Mapping[nn.Parameter, range], store: Store) -> None:
        """Drops what state the optimizer already has, but for these elements."""

    @abstractmethod
    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        """Takes one step on those of `shards` that it holds, with gradients times `scale`."""

    @abstractmethod
    def state_of(self, parameter: nn.Parameter) -> State:
        """Under torch's names. It is empty before the parameter's first step."""

    @abstractmethod
    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """For parameters that this rank has a part of. A `Source` stands for a `StateArray`."""

    def own_entries(self) -> State:
        """What a subclass's `state_dict` adds to torch's."""
        if type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict:
            return {}
        with self._without_state():
            entries = self.optimizer.state_dict()
        return {key: entries[key] for key in entries if key not in ("state", "param_groups")}

    def load_own_entries(self, entries: State) -> None:
        if entries:
            with self._without_state():
                self.optimizer.load_state_dict(self.optimizer.state_dict() | entries)

    def held(self) -> Iterator[tuple[Group, nn.Parameter]]:
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                yield group, parameter

    @contextmanager
    def _without_state(self) -> Iterator[None]:
        """The state and groups are the engine's, and so are the hooks that guard them."""
        attributes = vars(self.optimizer)
        ours = {
            name: attributes[name]
            for name in ("state", "param_groups", *STATE_DICT_HOOKS)
            if name in attributes
        }
        attributes.update({name: defaultdict(dict) for name in ours if name != "param_groups"})
        try:
            yield
        finally:
            attributes.update(ours)


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a parameter's master, gradient sum and optimizer state."""
    return torch.promote_types(dtype, torch.float32)
