"""`OptimizerWrapper`, which applies a user's optimizer to this rank's shards, and its types."""

import enum
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._utils.patching import patched
from shoal._utils.torch_internals import STATE_DICT_HOOKS
from shoal.optim import state_formats
from shoal.optim.state_formats import StoredArray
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
    WHOLE_SLICES = "whole parameters or slices"  # It is elementwise, but runs its own `step`.
    WHOLE_PARAMETERS = "whole parameters"
    EVERYTHING = "all parameters together"

    @property
    def is_elementwise(self) -> bool:
        """Only such an optimizer is correct on a slice of tensor or expert parallelism."""
        return self in (Needs.ELEMENTS, Needs.WHOLE_SLICES)


class Traits(NamedTuple):
    """What Shoal knows of an optimizer class: a row of the table in `registry.py`."""

    needs: Needs
    state_arrays: int = 0  # The fewest parameter-sized state arrays that it keeps, if not fused.
    fused: "type[OptimizerWrapper] | None" = None  # The wrapper that runs it with a fused kernel.


class Part(NamedTuple):
    """What this rank's optimizer gets of one parameter."""

    span: range  # Of its elements, in the order of their memory.
    like: Tensor  # On `meta`, with the parameter's shape, strides and dtype.
    device: torch.device


@dataclass(frozen=True)
class Shard:
    """The part of one flattened parameter that this rank updates."""

    start: int
    weight: Tensor
    master: Tensor  # The weight itself, unless that is in half precision.
    gradient: Tensor  # The step's sum, in the master's dtype.
    # If any of those is on disk, the context in which views of them are read, and written.
    paging: Callable[[list[Tensor], list[Tensor]], AbstractContextManager[None]] | None = None


@dataclass(frozen=True)
class StateArray:
    """Optimizer state with a value per element of a parameter. This rank holds `span` of it."""

    store: Store
    array: StoredArray
    span: range

    def read(self, span: range) -> Iterator[Tensor]:
        start, array = span.start - self.span.start, self.array
        for codes in self.store.read(array.codes, range(start, start + len(span))):
            for piece in state_formats.pieces(len(codes)):
                yield array.widen(codes[piece], start + piece.start)
            start += len(codes)


class OptimizerWrapper(ABC):
    state_format = "fp32"  # As `Config.optimizer_state`. Only a fused one takes another.

    def __init__(self, optimizer: torch.optim.Optimizer, traits: Traits) -> None:
        assert traits.fused or traits.needs is not Needs.ELEMENTS
        self.optimizer, self.traits, self.needs = optimizer, traits, traits.needs
        # What the optimizer's own code keeps on this rank. The script sees a view of all ranks'.
        self.local_state: defaultdict[Any, Any] = optimizer.state

    @property
    def kind(self) -> str:
        """Optimizers of one kind can load each other's state."""
        own = type(self.optimizer)
        return str(vars(own).get("steps_like", own).__name__)

    @abstractmethod
    def state_arrays(self, group: Group) -> int:
        """How many arrays of a parameter's size its state is known to need."""

    def state_bytes(self, group: Group, dtype: torch.dtype) -> float:
        """For each element of a parameter of that dtype."""
        width = state_formats.bytes_per_element(self.state_format, master_dtype(dtype))
        return self.state_arrays(group) * width

    def shard_state(self, parts: Mapping[nn.Parameter, Part], store: Store) -> None:
        """Drops the existing state, except for `parts`. The caller keeps those up to date."""
        self._parts, self._store = parts, store
        whole, self.local_state = self.local_state, defaultdict(dict)
        for key in list(whole):
            if isinstance(key, Tensor):
                self.take_state(key, whole.pop(key))  # type: ignore[arg-type]
            else:
                self.local_state[key] = whole[key]

    @abstractmethod
    def take_state(self, parameter: nn.Parameter, whole: State) -> None:
        """Replaces a parameter's state by this rank's part of `whole`, which may be empty."""

    @abstractmethod
    def update(self, shards: Mapping[nn.Parameter, Shard], scale: float) -> None:
        """Takes one step on the shards of its own parameters, with gradients times `scale`.

        The scale must be 1 unless it `applies_scale`.
        """

    def applies_scale(self, device: torch.device) -> bool:
        """Whether its kernels scale the gradient as they read it."""
        return False

    @abstractmethod
    def state_of(self, parameter: nn.Parameter) -> State:
        """The parameter's state, under torch's names. It is empty before its first step."""

    @abstractmethod
    def replace_state(self, states: Mapping[nn.Parameter, State]) -> None:
        """Loads a checkpoint's state of parameters that this rank has a shard of."""

    def in_torch_form(self, state: State) -> State:
        """A result of `state_of` with whole arrays, as the optimizer's own code would keep it."""
        return state

    def shared_state(self) -> State:
        """The state that belongs to no single parameter."""
        return {key: value for key, value in self.local_state.items() if not torch.is_tensor(key)}

    def replace_shared_state(self, state: State) -> None:
        for key in self.shared_state():
            del self.local_state[key]
        self.local_state.update(state)

    def extra_state(self) -> State:
        """What a subclass's `state_dict` adds to torch's."""
        kind = type(self.optimizer)
        if kind.state_dict is torch.optim.Optimizer.state_dict:
            return {}
        with self._without_state():
            entries = kind.state_dict(self.optimizer)
        return {key: entries[key] for key in entries if key not in ("state", "param_groups")}

    def load_extra_state(self, entries: State) -> None:
        if entries:
            kind = type(self.optimizer)
            with self._without_state():
                kind.load_state_dict(self.optimizer, kind.state_dict(self.optimizer) | entries)

    def parameters(self) -> Iterator[tuple[Group, nn.Parameter]]:
        """Each parameter, with its group."""
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                yield group, parameter

    def _without_state(self) -> AbstractContextManager[None]:
        """Hides the sharded state and the script's hooks, and then restores the groups too."""
        empty = {name: defaultdict(dict) for name in ("state", *STATE_DICT_HOOKS)}  # type: ignore[var-annotated]
        return patched(self.optimizer, param_groups=self.optimizer.param_groups, **empty)


def master_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of a parameter's master weight, gradient sum and optimizer state."""
    return torch.promote_types(dtype, torch.float32)
