"""The layout: where each parameter lies in flat buffers, and which rank updates which part.

It is plain data, the same on every rank.

- A *unit* is one repeated block of the model, or all that is in no such block.
- A *bucket* is one flat buffer: those of a unit's parameters that have one dtype and treatment.
- A *slot* is one parameter's place in its bucket. It begins on a block edge.
- A *shard* is the run of a bucket that one rank updates. It is cut on block edges.
"""

import enum
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shoal._native import BLOCK
from shoal.optim.rule import Needs, master_dtype
from shoal.sharding.layout.slices import Slicing

OUTSIDE = "optimizer_tensors."  # Begins the name of what an optimizer holds outside the model.


class Role(enum.Enum):
    TRAINED = "trained"
    FROZEN = "frozen"  # An optimizer holds it, so it may thaw. Until then it costs as if fixed.
    FIXED = "in no optimizer"
    UNTRAINABLE = "frozen for good"  # An optimizer holds it, but its dtype cannot be trained.

    @property
    def updated(self) -> bool:
        """Whether a step may change such a parameter."""
        return self in (Role.TRAINED, Role.FROZEN)


@dataclass(frozen=True)
class Spec:
    """What the layout must know of a parameter."""

    names: tuple[str, ...]  # Several if it is tied.
    unit: str
    shape: tuple[int, ...]
    slicing: Slicing  # Which part of the full tensor this parameter is.
    dtype: torch.dtype
    role: Role
    needs: Needs
    state_arrays: int
    axes: tuple[str, ...] = ()  # Those along which it is split.
    is_first_copy: bool = True  # Other teams may have the same part, and then one speaks for all.

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.slicing.full_shape

    @property
    def is_split(self) -> bool:
        return bool(self.axes)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_outside(self) -> bool:
        return self.name.startswith(OUTSIDE)

    @property
    def precise_dtype(self) -> torch.dtype:
        """That of its master, if it may have one."""
        return master_dtype(self.dtype) if self.role.updated else self.dtype

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return torch.empty(self.shape, device="meta").stride()

    @cached_property
    def blocks(self) -> int:
        return -(-self.size // BLOCK)


@dataclass(frozen=True)
class Slot:
    index: int  # Of the parameter, in the model's order.
    spec: Spec
    offset: int

    def of(self, whole: Tensor) -> Tensor:
        """Its elements in a buffer of the whole bucket."""
        return whole[self.offset : self.offset + self.spec.size]

    def blocks_of(self, whole: Tensor) -> Tensor:
        """The same, with the padding that follows."""
        return whole[self.offset : self.offset + self.spec.blocks * BLOCK]

    def alone(self, whole: Tensor) -> Tensor:
        """The same memory, shaped, with a storage of its own as saving a tensor needs."""
        if not self.spec.size:
            return whole.new_empty(self.spec.shape)
        start = (whole.storage_offset() + self.offset) * whole.itemsize
        storage: torch.UntypedStorage = whole.untyped_storage()[
            start : start + self.spec.size * whole.itemsize
        ]
        return whole.new_empty(0).set_(storage, 0, self.spec.shape, self.spec.strides)

    def shaped(self, whole: Tensor) -> Tensor:
        offset = whole.storage_offset() + self.offset
        return whole.as_strided(self.spec.shape, self.spec.strides, offset)

    def span_in(self, run: range) -> range:
        """Which of the parameter's elements lie in a run of the bucket."""
        span = range(max(run.start - self.offset, 0), min(run.stop - self.offset, self.spec.size))
        return span or range(0)

    def within(self, buffer: Tensor, run: range) -> Tensor:
        """Those elements, in a buffer of that run."""
        start = max(self.offset - run.start, 0)
        return buffer[start : start + len(self.span_in(run))]


@dataclass(frozen=True)
class Bucket:
    dtype: torch.dtype
    role: Role
    slots: tuple[Slot, ...]
    bounds: tuple[int, ...]  # Rank r's shard is from bounds[r] to bounds[r + 1].

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @property
    def master_dtype(self) -> torch.dtype:
        return master_dtype(self.dtype)

    @property
    def has_masters(self) -> bool:
        return self.role.updated and self.master_dtype != self.dtype


@dataclass(frozen=True)
class Unit:
    name: str
    buckets: tuple[Bucket, ...]


@dataclass(frozen=True)
class Layout:
    specs: tuple[Spec, ...]
    units: tuple[Unit, ...]

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for unit in self.units for bucket in unit.buckets]

    def parts(self, rank: int) -> dict[int, range]:
        """The elements in `rank`'s shards, by parameter index."""
        return {
            slot.index: slot.span_in(range(*bucket.bounds[rank : rank + 2]))
            for bucket in self.buckets
            for slot in bucket.slots
        }

    def spans(self, rank: int) -> dict[int, range]:
        """The same for the parameters that a step may change, if they have any there."""
        return {i: s for i, s in self.parts(rank).items() if s and self.specs[i].role.updated}


def plan_layout(specs: Sequence[Spec], ranks: int, padded: bool = False) -> Layout:
    """Lays out `specs` over a data-parallel group. Padding makes the shards of a bucket equal."""
    owners = _choose_owners(specs, ranks)
    members: dict[str, dict[object, list[int]]] = {}
    for index, spec in enumerate(specs):
        # With buckets of their own, the copies in other teams are cut at the same places.
        kind = (spec.dtype, spec.role, index in owners, spec.axes)
        members.setdefault(spec.unit, {}).setdefault(kind, []).append(index)
    units = (
        Unit(name, tuple(_plan_bucket(specs, i, owners, ranks, padded) for i in kinds.values()))
        for name, kinds in members.items()
    )
    return Layout(tuple(specs), tuple(units))


def _choose_owners(specs: Sequence[Spec], ranks: int) -> dict[int, int]:
    """A rank for each parameter that cannot be cut: largest first, to the least loaded."""
    owners = {index: 0 for index, spec in enumerate(specs) if spec.needs is Needs.EVERYTHING}
    for kind in {(spec.role, spec.axes) for spec in specs}:
        loads = [0] * ranks
        for index, spec in sorted(enumerate(specs), key=lambda entry: -entry[1].size):
            if spec.needs is Needs.WHOLE_PARAMETERS and (spec.role, spec.axes) == kind:
                owners[index] = loads.index(min(loads))
                loads[owners[index]] += spec.size
    return owners


def _plan_bucket(
    specs: Sequence[Spec], indices: list[int], owners: dict[int, int], ranks: int, padded: bool
) -> Bucket:
    indices = sorted(indices, key=lambda index: owners.get(index, 0))
    edges = [0, *itertools.accumulate(specs[index].blocks * BLOCK for index in indices)]
    if indices[0] in owners:
        bounds = [edges[sum(owners[i] < rank for i in indices)] for rank in range(ranks + 1)]
    else:
        blocks = edges[-1] // BLOCK
        blocks += -blocks % ranks if padded else 0
        bounds = [blocks * rank // ranks * BLOCK for rank in range(ranks + 1)]
    slots = tuple(Slot(i, specs[i], offset) for i, offset in zip(indices, edges, strict=False))
    return Bucket(slots[0].spec.dtype, slots[0].spec.role, slots, tuple(bounds))
