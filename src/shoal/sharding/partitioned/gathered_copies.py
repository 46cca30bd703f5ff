"""Gathered copies of stage-3 parameters, and the edits that a rank makes to gathered weights.

A *gathered copy* holds one parameter's full values, for an operation that uses the parameter while
it is resharded. An edit to it, or to an unsharded weight, does not reach the shards. The rank keeps
the edited values, and lays them over whatever it gathers, until the engine stores or drops them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from shoal._native import NORM_BLOCK
from shoal._utils.torch_internals import has_other_references
from shoal.sharding.layout.buckets import Bucket, ParamSlot
from shoal.sharding.params import saved_tensors
from shoal.sharding.params.saved_tensors import WeightGatherer
from shoal.sharding.partitioned import buffer_pool
from shoal.system.transfers import Download

_MOST_ON_DEVICE = 256 << 20  # Bytes of edited values. Further ones wait on the host.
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


def find_changed(indices: Sequence[int], changes: list[int]) -> list[int]:
    """Each checksum includes the slots before it, so an edit shows where the change moves."""
    pairs = zip(indices, itertools.pairwise([0, *changes]), strict=True)
    return [index for index, (before, after) in pairs if before != after]


class Edit(NamedTuple):
    values: Tensor
    original: Tensor | None  # The fingerprint of the stored values, if it is known.
    is_undone: bool  # Whether the script has put those back.


class Edits:
    def __init__(self) -> None:
        self.by_index: dict[int, Edit] = {}
        self.lost: set[int] = set()  # The parameters whose edited values were gone when found.
        self._on_device: list[tuple[Sequence[int], Tensor]] = []  # Reading them needs a GPU sync.
        self._reading: list[tuple[Sequence[Sequence[int]], Download]] = []
        self._held_bytes = 0

    def add(self, index: int, values: Tensor, before: Tensor | None, after: Tensor | None) -> None:
        """`before` and `after` are fingerprints. It takes a copy of `values`."""
        original = self.by_index[index].original if index in self.by_index else before
        is_undone = original is not None and after is not None and torch.equal(original, after)
        self._held_bytes += values.nbytes
        device = values.device if self._held_bytes <= _MOST_ON_DEVICE else "cpu"
        self.by_index[index] = Edit(values.detach().to(device, copy=True), original, is_undone)

    def clear(self) -> None:
        self.by_index, self.lost, self._held_bytes = {}, set(), 0

    def check(self, weights: Checksummed, may_wait: bool) -> list[int]:
        """The edited parameters. Unless it `may_wait` for a device, any there will be `lost`."""
        old, weights.checksums = weights.checksums, slot_checksums(weights.buffer, weights.ends)
        if not (old.is_cpu or may_wait):
            self.check_later(weights.indices, weights.checksums - old)
        elif not torch.equal(old, weights.checksums):
            return find_changed(weights.indices, (weights.checksums - old).tolist())
        return []

    def check_later(self, indices: Sequence[int], changes: Tensor) -> None:
        self._on_device.append((indices, changes))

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
                self.lost.update(find_changed(indices, [next(changes) for _ in indices]))


@dataclass(eq=False)
class _Copy:
    index: int
    values: Tensor
    padded: Tensor
    fingerprint: Tensor
    may_wait: bool  # False if only forward and backward passes have used it.


class GatheredCopies:
    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._all: list[_Copy] = []
        self._current: dict[int, _Copy] = {}  # By index, the copies that are up to date.

    def __len__(self) -> int:
        return len(self._all)

    def get(self, index: int, in_pass: bool) -> Tensor | None:
        """A parameter's copy. It has only one at a time, so that tied weights stay tied."""
        if not (copy := self._current.get(index)):
            return None
        copy.may_wait |= not in_pass
        return copy.values.data

    def add(
        self, slot: ParamSlot, source: Tensor, device: torch.device, gatherer: WeightGatherer
    ) -> None:
        padded = buffer_pool.take(slot.spec.padded_size, slot.spec.dtype, device)
        padded[slot.spec.size :].zero_()
        values = replace(slot, offset=0).with_own_storage(padded).copy_(source)
        copy = self._current[slot.index] = _Copy(
            slot.index, values, padded, _fingerprint(padded), False
        )
        self._all.append(copy)
        saved_tensors.register_weight(values, gatherer, slot.index)

    def replace(
        self, slot: ParamSlot, values: Tensor, device: torch.device, gatherer: WeightGatherer
    ) -> None:
        """Assigns to `.data`. The current copy becomes an ordinary tensor, as in torch."""
        self._check(old := self._current[slot.index])
        self.forget(slot.index)
        self.add(slot, values, device, gatherer)
        self._current[slot.index].fingerprint = old.fingerprint
        self._current[slot.index].may_wait = True

    def forget(self, index: int) -> None:
        if copy := self._current.pop(index, None):
            saved_tensors.unregister_weight(copy.values)
            self._all.remove(copy)

    def free_unused(self, only_recent: bool = False) -> None:
        """Checks and frees the copies that the user no longer holds."""
        first = max(len(self._all) - _RECENT, 0) if only_recent else 0
        chosen, self._all = self._all[first:], self._all[:first]
        for copy in chosen:
            if has_other_references(copy.values):
                self._all.append(copy)
                continue
            self._check(copy)
            if self._current.get(copy.index) is copy:
                saved_tensors.unregister_weight(self._current.pop(copy.index).values)

    def check_all(self) -> None:
        self.free_unused()
        for copy in self._all:
            self._check(copy)

    def invalidate(self) -> None:
        """From now on, the existing copies are ordinary tensors and not the weights."""
        while self._current:
            saved_tensors.unregister_weight(self._current.popitem()[1].values)

    def _check(self, copy: _Copy) -> None:
        before, copy.fingerprint = copy.fingerprint, _fingerprint(copy.padded)
        is_current = self._current.get(copy.index) is copy
        if not (before.is_cpu or (copy.may_wait and is_current)):
            self._edits.check_later([copy.index], before.ne(copy.fingerprint).sum().view(1))
        elif torch.equal(before, copy.fingerprint):
            return
        elif is_current:
            self._edits.add(copy.index, copy.values, before, copy.fingerprint)
        else:
            self._edits.lost.add(copy.index)


def _fingerprint(padded: Tensor) -> Tensor:
    """Unlike a checksum, it changes if elements trade places."""
    words = padded.view(torch.int64) if padded.numel() else padded.long()
    blocks = words.view(-1, NORM_BLOCK * padded.itemsize // 8)
    return torch.cat([blocks.sum(0), blocks.sum(1)])
