"""`OptimizerWrapper`, which applies a user's optimizer to this rank's shards, and its types."""

import enum
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    """What an optimizer's step must see at once, which decides how its parameters are sharded."""

    ELEMENTS = "each element alone"  # Only for a fused optimizer.
    WHOLE_PARAMETERS = "whole parameters"
    EVERYTHING = "all parameters together"


class Traits(NamedTuple):
    """What Shoal knows of an optimizer class: a row of the table in `registry.py`."""

    needs: Needs
    is_elementwise: bool = False  # Only such an optimizer is correct on a slice of a tensor.
    state_arrays: int = 0  # The fewest parameter-sized state arrays that it keeps, if not fused.
    fused: "type[OptimizerWrapper] | None" = None  # The wrapper that runs it with a fused kernel.


@dataclass(frozen=True)
class Shard:
    """The part of one flattened parameter that this rank updates."""

    start: int
    weight: Tensor
    master: Tensor  # The weight itself, unless that is in half precision.
    gradient: Tensor  # The step's sum, in the master's dtype. The update may overwrite it.


@dataclass(frozen=True)
class StateArray:
    """Optimizer state with a value per element of a parameter. This rank holds `span` of it."""

    store: Store
    array: Any
    span: range

    def read(self, span: range) -> Iterator[Tensor]:
        start = span.start - self.span.start
        return self.store.read(self.array, range(start, start + len(span)))


class OptimizerWrapper(ABC):
    def __init__(self, optimizer: torch.optim.Optimizer, traits: Traits) -> None:
        assert traits.fused or traits.needs is not Needs.ELEMENTS
        self.optimizer, self.traits, self.needs = optimizer, traits, traits.needs

    @property
    def kind(self) -> str:
        """Optimizers of one kind can load each other's state."""
        own = type(self.optimizer)
        return str(vars(own).get("steps_like", own).__name__)

    @abstractmethod
    def state_arrays(self, group: Group) -> int:
        """How many arrays of a parameter's size its state is known to need."""

    @abstractmethod
    def shard_state(self, spans: Mapping[nn.Parameter, range], store: Store) -> None:
        """Drops the optimizer's existing state, except for the elements in `spans`."""

    @abstractmethod
    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        """Takes one step on the shards of its own parameters, with gradients times `scale`."""

    @abstractmethod
    def state_of(self, parameter: nn.Parameter) -> State:
        """The parameter's state, under torch's names. It is empty before its first step."""

    @abstractmethod
    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """Loads the state of parameters that this rank has a shard of."""

    def extra_state(self) -> State:
        """What a subclass's `state_dict` adds to torch's."""
        if type(self.optimizer).state_dict is torch.optim.Optimizer.state_dict:
            return {}
        with self._without_state():
            entries = self.optimizer.state_dict()
        return {key: entries[key] for key in entries if key not in ("state", "param_groups")}

    def load_extra_state(self, entries: State) -> None:
        if entries:
            with self._without_state():
                self.optimizer.load_state_dict(self.optimizer.state_dict() | entries)

    def parameters(self) -> Iterator[tuple[Group, nn.Parameter]]:
        """Each parameter, with its group."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                yield group, parameter

    @contextmanager
    def _without_state(self) -> Iterator[None]:
        """Hides the sharded state and the hooks that guard it, and then restores the groups too."""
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
    """The dtype of a parameter's master weight, gradient sum and optimizer state."""
    return torch.promote_types(dtype, torch.float32)
