"""An open checkpoint, in the same form for every format. Its tensors are still on disk."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State


@dataclass
class SavedGroup:
    """One of an optimizer's `param_groups`."""

    settings: dict[str, Any]
    names: list[str]
    # For formats that identify parameters by position: each one's state, and any master weights.
    # If the master weights are one flat buffer, so is the state.
    unnamed: Sequence[State] = ()
    masters: Sequence[StoredTensor] | StoredTensor | None = None
    initial: State | None = None  # The settings that the script gave it, if they are known.
    assumed: frozenset[str] = frozenset()  # Of `names`, those whose own settings were not saved.


@dataclass
class SavedOptimizer:
    kind: str | None  # The name of its class, which only our own format has.
    groups: list[SavedGroup]
    shared: dict[Any, Any] = field(default_factory=dict)  # State of no single parameter.
    own: State = field(default_factory=dict)  # What its `state_dict` adds to torch's.


@dataclass
class SavedScheduler:
    kind: str | None
    state: State
    initial: State | None = None


@dataclass
class SavedMethod:
    """The state of a lossy method, as `sharding/method_state.py` defines it."""

    count: int
    arrays: dict[str, dict[str, StoredTensor]]  # By parameter and name, with a row for each copy.


@dataclass(kw_only=True)
class Checkpoint:
    """A reader of another format leaves out the fields that it lacks."""

    files: Files
    origin: str  # The tool and job that wrote it, as text.
    step: int
    model: dict[str, Any]  # The state dict. All names of a tied weight map to one object.
    outside: State = field(default_factory=dict)  # Optimized tensors that are not in the model.
    buffers: list[str] = field(default_factory=list)
    other_buffers: State = field(default_factory=dict)  # Non-persistent buffers.
    left_out: list[str] = field(default_factory=list)  # Frozen weights omitted on purpose.
    doubts: list[str] = field(default_factory=list)  # Signs that a file is missing, as sentences.
    compute_dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # Of master weights.
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    optimizer_state: dict[str, State] = field(default_factory=dict)
    # Under DiLoCo, that of each worker after the first.
    worker_states: list[dict[str, State]] = field(default_factory=list)
    methods: dict[str, SavedMethod] = field(default_factory=dict)
    schedulers: list[SavedScheduler] = field(default_factory=list)
    schedule_steps: int | None = None
    loss_scale: State | None = None
    position: State | None = None  # In the training data.
    generators: list[State] = field(default_factory=list)  # By rank.
    conditions: dict[str, str] = field(default_factory=dict)  # For determinism, such as the CPU.
    hugging_face: State = field(default_factory=dict)
    extra: Any = None
    # Checks file sizes and headers. It takes a rank and the world size, so ranks share the work.
    check_files: Callable[[int, int], None] = lambda rank, ranks: None

    @property
    def tensors(self) -> dict[str, StoredTensor]:
        """The model's state dict, without the entries that are no tensors."""
        return {name: each for name, each in self.model.items() if isinstance(each, StoredTensor)}

    @property
    def groups(self) -> list[SavedGroup]:
        return [group for optimizer in self.optimizers for group in optimizer.groups]
