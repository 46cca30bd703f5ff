"""The layout: where each parameter lies in flat buffers, and which rank updates which elements.

Note [Layout terms]
-------------------
- A *unit* is the parameters of one repeated block, of a large embedding or head (an *outer* unit),
  or all the others (the *root* unit).
- A *bucket* is one flat buffer, with a unit's parameters of one dtype and role.
- A *slot* is one parameter's place in its bucket.
- A *shard* is the range of a bucket that one rank owns.
- A *span* is a range of one flattened parameter's elements.
- A *norm block* is `NORM_BLOCK` elements, over which the gradient norm takes one partial sum. Slots
  and shards start at multiples of it, so the norm does not depend on the number of ranks.

A parameter's *index* is its position in `Layout.specs`. All ranks have the same layout.
"""

import enum
import itertools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal._utils.tensors import in_memory_order, shaped_like
from shoal.comm.flat_collectives import divide_blocks
from shoal.optim.wrapper import Needs, master_dtype
from shoal.sharding.layout.blocks import ABSENT_UNIT, ROOT_UNIT, Ends
from shoal.sharding.layout.slices import Slicing

OUTSIDE_PREFIX = "optimizer_tensors."  # Of the names of optimized tensors outside the model.


class Role(enum.Enum):
    TRAINED = "trained"
    FROZEN = "frozen"  # Or in no optimizer yet. It gets training memory with its first gradient.
    NO_OPTIMIZER = "in no optimizer"  # And it never can be.
    UNTRAINABLE = "not trainable"  # It is in an optimizer, but its dtype cannot be trained.

    @cached_property
    def is_updatable(self) -> bool:
        """Whether a step may change such a parameter."""
        return self in (Role.TRAINED, Role.FROZEN)


@dataclass(frozen=True)
class ParameterSpec:
    """What the layout needs to know about a parameter."""

    names: tuple[str, ...]  # Several if it is tied.
    unit: str
    shape: tuple[int, ...]
    slicing: Slicing  # Which part of the full tensor this parameter is.
    dtype: torch.dtype
    role: Role
    needs: Needs
    state_bytes: float  # Of optimizer state, for each element.
    axes: tuple[str, ...] = ()  # The mesh axes along which it is sliced.
    is_first_copy: bool = True  # Whether no earlier rank of our tensor group has this slice.
    ends: Ends | None = None  # If its unit is an outer one.
    # If that permutes its elements, spans count them in the order of memory. It then lies whole on
    # one rank, which converts it for checkpoints.
    memory_format: torch.memory_format = torch.contiguous_format

    @property
    def full_shape(self) -> tuple[int, ...]:
        return self.slicing.full_shape

    @property
    def block(self) -> str:
        """Its unit, if that is a block, or else the root's name."""
        return ROOT_UNIT if self.ends else self.unit

    @property
    def is_sliced(self) -> bool:
        return bool(self.axes)

    @property
    def is_absent(self) -> bool:
        """Whether only other stages of a pipeline have it."""
        return self.unit == ABSENT_UNIT

    @property
    def name(self) -> str:
        return self.names[0]

    @cached_property
    def is_outside(self) -> bool:
        return self.name.startswith(OUTSIDE_PREFIX)

    @cached_property
    def precise_dtype(self) -> torch.dtype:
        """The dtype of its master weights if it may have any, or else its own."""
        return master_dtype(self.dtype) if self.role.is_updatable else self.dtype

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def like(self) -> Tensor:
        """A tensor on `meta` with its shape, strides and dtype."""
        form = self.memory_format
        return torch.empty(self.shape, dtype=self.dtype, device="meta", memory_format=form)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        return self.like.stride()

    @cached_property
    def is_permuted(self) -> bool:
        return not self.like.is_contiguous()

    def flatten(self, values: Tensor) -> Tensor:
        return in_memory_order(values, self.like)

    def shaped(self, flat: Tensor) -> Tensor:
        return shaped_like(flat, self.like)

    @cached_property
    def padded_size(self) -> int:
        return count_norm_blocks(self.size) * NORM_BLOCK


@dataclass(frozen=True)
class ParamSlot:
    """The argument `full` of its methods is a buffer of the whole bucket."""

    index: int  # Of the parameter.
    spec: ParameterSpec
    bucket_id: int
    position: int  # Among the bucket's slots.
    offset: int  # In elements.

    def flat(self, full: Tensor) -> Tensor:
        return full[self.offset : self.offset + self.spec.size]

    def padded(self, full: Tensor) -> Tensor:
        return full[self.offset : self.offset + self.spec.padded_size]

    def with_own_storage(self, full: Tensor) -> Tensor:
        """Like `shaped`, but saving the result does not write the whole bucket."""
        if not self.spec.size:
            return full.new_empty(self.spec.shape)
        start = (full.storage_offset() + self.offset) * full.itemsize
        stop = start + self.spec.size * full.itemsize
        storage: torch.UntypedStorage = full.untyped_storage()[start:stop]
        return full.new_empty(0).set_(storage, 0, self.spec.shape, self.spec.strides)

    def shaped(self, full: Tensor) -> Tensor:
        offset = full.storage_offset() + self.offset
        return full.as_strided(self.spec.shape, self.spec.strides, offset)

    def span_in(self, part: range) -> range:
        """The parameter's elements that lie in a part of the bucket."""
        span = range(max(part.start - self.offset, 0), min(part.stop - self.offset, self.spec.size))
        return span or range(0)

    def within(self, buffer: Tensor, part: range) -> Tensor:
        """A view of `span_in(part)`, in a buffer that starts where `part` does."""
        start = max(self.offset - part.start, 0)
        return buffer[start : start + len(self.span_in(part))]


@dataclass(frozen=True)
class Bucket:
    id: int  # Its position in `Layout.buckets`.
    unit: str
    dtype: torch.dtype
    role: Role
    slots: tuple[ParamSlot, ...]
    bounds: Sequence[int]  # Shard r is from bounds[r] to bounds[r + 1]. If all are equal, a range.

    @property
    def size(self) -> int:
        return self.bounds[-1]

    @cached_property
    def master_dtype(self) -> torch.dtype:
        return master_dtype(self.dtype)

    @property
    def has_masters(self) -> bool:
        return self.role.is_updatable and self.master_dtype != self.dtype

    def shard(self, rank: int) -> range:
        return range(self.bounds[rank], self.bounds[rank + 1])

    def select(self, mask: int) -> list[ParamSlot]:
        """The slots whose positions have a bit in `mask`."""
        return [slot for slot in self.slots if mask >> slot.position & 1]


@dataclass(frozen=True)
class Unit:
    name: str
    buckets: tuple[Bucket, ...]

    @cached_property
    def slots(self) -> list[ParamSlot]:
        return [slot for bucket in self.buckets for slot in bucket.slots]

    @property
    def ends(self) -> Ends:
        return self.slots[0].spec.ends or Ends(0)

    @property
    def is_block(self) -> bool:
        return self.name not in (ROOT_UNIT, ABSENT_UNIT) and not self.ends

    @cached_property
    def gathered_bytes(self) -> int:
        return sum(bucket.size * bucket.dtype.itemsize for bucket in self.buckets)


@dataclass(frozen=True)
class Layout:
    specs: tuple[ParameterSpec, ...]
    units: tuple[Unit, ...]

    @cached_property
    def buckets(self) -> list[Bucket]:
        return [bucket for unit in self.units for bucket in unit.buckets]

    @cached_property
    def slots(self) -> dict[int, ParamSlot]:
        return {slot.index: slot for unit in self.units for slot in unit.slots}

    def buckets_of(self, indices: Iterable[int]) -> list[Bucket]:
        """The buckets that hold these parameters, in the layout's order."""
        return [self.buckets[each] for each in sorted({self.slots[i].bucket_id for i in indices})]

    def spans(self, part_of: Callable[[Bucket], range]) -> dict[int, range]:
        """By parameter index, the elements that lie in a part of each bucket."""
        parts = list(map(part_of, self.buckets))
        return {index: slot.span_in(parts[slot.bucket_id]) for index, slot in self.slots.items()}

    def updatable_spans(self, part_of: Callable[[Bucket], range]) -> dict[int, range]:
        """The `spans` that are not empty, and that a step may change."""
        spans = self.spans(part_of)
        return {i: s for i, s in spans.items() if s and self.specs[i].role.is_updatable}


def count_norm_blocks(elements: int) -> int:
    return -(-elements // NORM_BLOCK)


def plan_layout(specs: Sequence[ParameterSpec], ranks: int, padding: int = 1) -> Layout:
    """Lays out `specs` over a shard group. Each bucket divides into `padding` equal parts."""
    owners = _choose_owners(specs, ranks)
    members: dict[str, dict[object, list[int]]] = {}
    for index, spec in enumerate(specs):
        # Separating by `axes` shards a parameter's copies in other shard groups at the same places.
        kind = (spec.dtype, spec.role, index in owners, spec.axes)
        members.setdefault(spec.unit, {}).setdefault(kind, []).append(index)
    units, ids = [], itertools.count()
    for name, kinds in members.items():
        buckets = [
            _plan_bucket(next(ids), specs, i, owners, ranks, padding) for i in kinds.values()
        ]
        units.append(Unit(name, tuple(buckets)))
    return Layout(tuple(specs), tuple(units))


def _choose_owners(specs: Sequence[ParameterSpec], ranks: int) -> dict[int, int]:
    """Assigns each parameter that must stay on one rank: largest first, to the least loaded."""
    owners = {index: 0 for index, spec in enumerate(specs) if spec.needs is Needs.EVERYTHING}
    for kind in {(spec.role, spec.axes) for spec in specs}:
        loads = [0] * ranks
        for index, spec in sorted(enumerate(specs), key=lambda entry: -entry[1].size):
            is_whole = spec.needs in (Needs.WHOLE_SLICES, Needs.WHOLE_PARAMETERS)
            if is_whole and (spec.role, spec.axes) == kind:
                owners[index] = loads.index(min(loads))
                loads[owners[index]] += spec.size
    return owners


def _plan_bucket(
    id: int,
    specs: Sequence[ParameterSpec],
    indices: list[int],
    owners: dict[int, int],
    ranks: int,
    padding: int,
) -> Bucket:
    indices = sorted(indices, key=lambda index: owners.get(index, 0))
    edges = [0, *itertools.accumulate(specs[index].padded_size for index in indices)]
    if indices[0] in owners:
        ordered = [owners[index] for index in indices]
        bounds: Sequence[int] = tuple(edges[bisect_left(ordered, r)] for r in range(ranks + 1))
    else:
        blocks = edges[-1] // NORM_BLOCK
        bounds = divide_blocks(blocks + -blocks % padding, ranks)
    slots = tuple(ParamSlot(i, specs[i], id, at, edges[at]) for at, i in enumerate(indices))
    first = slots[0].spec
    return Bucket(id, first.unit, first.dtype, first.role, slots, bounds)
