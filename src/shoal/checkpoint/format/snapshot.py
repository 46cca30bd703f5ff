"""What one save holds, in the same terms for every format. Its tensors are `Stored`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import Stored

State = dict[str, Any]


@dataclass
class SavedGroup:
    settings: dict[str, Any]
    names: list[str]
    # For files that know parameters only by their places: each one's state, and any masters. If
    # those are one flat buffer, so is the state.
    unnamed: Sequence[State] = ()
    masters: Sequence[Stored] | Stored | None = None
    initial: State | None = None  # The settings that the script gave it, if they are known.


@dataclass
class SavedOptimizer:
    kind: str | None  # The name of its class, which only our own format has.
    groups: list[SavedGroup]
    shared: dict[Any, Any] = field(default_factory=dict)  # State that is of no one parameter.
    own: State = field(default_factory=dict)  # What its own state dict adds to torch's.


@dataclass
class SavedScheduler:
    kind: str | None
    state: State
    initial: State | None = None


@dataclass(kw_only=True)
class Snapshot:
    files: Files
    origin: str  # What wrote it.
    step: int
    model: dict[str, Any]  # The names of a tied weight have one value.
    outside: State = field(default_factory=dict)  # What optimizers hold besides the model's.
    buffers: list[str] = field(default_factory=list)
    other_buffers: State = field(default_factory=dict)  # Those that are in no state dict.
    left_out: list[str] = field(default_factory=list)  # Frozen weights, on purpose.
    masters: dict[str, torch.dtype] = field(default_factory=dict)  # The dtypes that they stand for.
    optimizers: list[SavedOptimizer] = field(default_factory=list)
    optimizer_state: dict[str, State] = field(default_factory=dict)
    schedulers: list[SavedScheduler] = field(default_factory=list)
    schedule_steps: int | None = None
    loss_scale: State | None = None
    position: State | None = None
    generators: list[State] = field(default_factory=list)  # By rank.
    conditions: dict[str, str] = field(default_factory=dict)
    hugging_face: State = field(default_factory=dict)
    extra: Any = None
    # Checks the parts of the files that are not tensors, given a rank and the number of ranks.
    check_files: Callable[[int, int], None] = lambda rank, ranks: None
