"""Gathered copies of stage-3 parameters, and the detection of edits to gathered weights.

A *gathered copy* holds one parameter's full values, for an operation that uses the parameter while
it is resharded. An edit to it or to an unsharded weight never reaches the shards, so it raises.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal._utils.torch_internals import has_other_references
from shoal.sharding.layout.buckets import Bucket, ParamSlot
from shoal.sharding.params import saved_tensors
from shoal.sharding.partitioned import buffer_pool
from shoal.system.transfers import Download

_RECENT = 8  # How many of the latest copies each new copy checks and frees.


def slot_ends(bucket: Bucket, part: range, device: torch.device) -> Tensor:
    """For each slot, the number of norm blocks of a part of the bucket that lie before its end."""
    ends = (slot.offset + slot.spec.padded_size - part.start for slot in bucket.slots)
    return torch.tensor([min(max(end, 0), len(part)) // NORM_BLOCK for end in ends], device=device)


def slot_checksums(part: Tensor, ends: Tensor) -> Tensor:
    """The checksum of a part of a bucket up to each of `slot_ends`, in one pass over it."""
    words = part.view(torch.int64) if part.numel() else part.long()
    blocks = words.view(-1, NORM_BLOCK * part.itemsize // 8).sum(1)
    return torch.constant_pad_nd(blocks.cumsum(0), (1, 0)).index_select(0, ends)


class Checksummed:
    """The weights in a buffer, with their `slot_checksums`. The caller may have those already."""

    def __init__(
        self, indices: Sequence[int], buffer: Tensor, ends: Tensor, known: Tensor | None = None
    ) -> None:
        self.indices, self.buffer, self.ends = indices, buffer, ends
        self.checksums = slot_checksums(buffer, ends) if known is None else known


class EditDetector:
    def __init__(self) -> None:
        self.edited: set[int] = set()  # Parameter indices.
        self._on_device: list[tuple[Sequence[int], Tensor]] = []  # Reading them needs a GPU sync.
        self._reading: list[tuple[Sequence[Sequence[int]], Download]] = []

    def check(self, weights: Checksummed) -> None:
        old, weights.checksums = weights.checksums, slot_checksums(weights.buffer, weights.ends)
        if not old.is_cpu:
            self._on_device.append((weights.indices, weights.checksums - old))
        elif not torch.equal(old, weights.checksums):
            self._note(weights.indices, (weights.checksums - old).tolist())

    def start_reading(self) -> None:
        if self._on_device:
            indices, changes = zip(*self._on_device, strict=True)
            self._reading.append((indices, Download(torch.cat(changes))))
            self._on_device.clear()

    def sync_device(self) -> None:
        self.start_reading()
        while self._reading:
            groups, download = self._reading.pop()
            changes = iter(download.get().tolist())
            for indices in groups:
                self._note(indices, [next(changes) for _ in indices])

    def take(self) -> list[int]:
        """Returns the edited parameters that were found since the last call."""
        self.sync_device()
        found, self.edited = sorted(self.edited), set()
        return found

    def _note(self, indices: Sequence[int], changes: list[int]) -> None:
        """Each checksum includes the slots before it, so an edit shows where the change moves."""
        pairs = zip(indices, itertools.pairwise([0, *changes]), strict=True)
        self.edited.update(index for index, (before, after) in pairs if before != after)


class GatheredCopies:
    def __init__(self, edits: EditDetector) -> None:
        self._edits = edits
        self._all: list[tuple[Tensor, Checksummed]] = []
        self._current: dict[int, Tensor] = {}  # By index, the copies that are up to date.

    def __len__(self) -> int:
        return len(self._all)

    def get(self, slot: ParamSlot, full: Tensor, gatherer: saved_tensors.WeightGatherer) -> Tensor:
        """A parameter's copy. It has only one at a time, so that tied weights stay tied."""
        if slot.index not in self._current:
            source = slot.padded(full)
            padded = buffer_pool.take(len(source), source.dtype, source.device).copy_(source)
            self._current[slot.index] = values = replace(slot, offset=0).with_own_storage(padded)
            ends = torch.full((1,), len(padded) // NORM_BLOCK, device=padded.device)
            self._all.append((values, Checksummed([slot.index], padded, ends)))
            saved_tensors.register_weight(values, gatherer, slot.index)
        return self._current[slot.index].data

    def free_unused(self, only_recent: bool = False) -> None:
        """Checks and frees the copies that the user no longer holds."""
        first = max(len(self._all) - _RECENT, 0) if only_recent else 0
        chosen, self._all = self._all[first:], self._all[:first]
        for values, weight in chosen:
            if has_other_references(values):
                self._all.append((values, weight))
                continue
            self._edits.check(weight)
            if self._current.get(weight.indices[0]) is values:
                saved_tensors.unregister_weight(self._current.pop(weight.indices[0]))

    def check_all(self) -> None:
        self.free_unused()
        for _, weight in self._all:
            self._edits.check(weight)

    def invalidate(self) -> None:
        """From now on, the existing copies are ordinary tensors and not the weights."""
        while self._current:
            saved_tensors.unregister_weight(self._current.popitem()[1])
