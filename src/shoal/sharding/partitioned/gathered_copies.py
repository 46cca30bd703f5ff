"""Gathered copies of stage-3 parameters, and the detection of edits to gathered weights.

A *gathered copy* holds one parameter's full values, for an operation that uses the parameter while
it is resharded. An edit to it or to an unsharded weight never reaches the shards, so it raises.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal._utils.tensors import checksum
from shoal._utils.torch_internals import has_other_references
from shoal.sharding.layout.buckets import ParamSlot
from shoal.sharding.params import saved_tensors
from shoal.sharding.partitioned import buffer_pool

_RECENT = 8  # How many of the latest copies each new copy checks and frees.


class ChecksummedWeight:
    def __init__(self, index: int, padded: Tensor, known: Tensor | None = None) -> None:
        """`padded` is the parameter's slot. `known` is its checksum, if the caller has it."""
        self.index, self.padded = index, padded
        self.checksum = checksum(padded) if known is None else known


class EditDetector:
    def __init__(self) -> None:
        self.edited: set[int] = set()  # Parameter indices.
        self._on_device: list[tuple[int, Tensor]] = []  # Results that need a GPU sync to read.

    def check(self, weight: ChecksummedWeight) -> None:
        old, weight.checksum = weight.checksum, checksum(weight.padded)
        if not old.is_cpu:
            self._on_device.append((weight.index, old != weight.checksum))
        elif old != weight.checksum:
            self.edited.add(weight.index)

    def sync_device(self) -> None:
        if self._on_device:
            indices, results = zip(*self._on_device, strict=True)
            changes = torch.stack(results).tolist()
            self.edited.update(i for i, changed in zip(indices, changes, strict=True) if changed)
            self._on_device.clear()

    def take(self) -> list[int]:
        """Returns the edited parameters that were found since the last call."""
        self.sync_device()
        found, self.edited = sorted(self.edited), set()
        return found


class GatheredCopies:
    def __init__(self, edits: EditDetector) -> None:
        self._edits = edits
        self._all: list[tuple[Tensor, ChecksummedWeight]] = []
        self._current: dict[int, Tensor] = {}  # By index, the copies that are up to date.

    def __len__(self) -> int:
        return len(self._all)

    def get(self, slot: ParamSlot, full: Tensor, gatherer: saved_tensors.WeightGatherer) -> Tensor:
        """A parameter's copy. It has only one at a time, so that tied weights stay tied."""
        if slot.index not in self._current:
            source = slot.padded(full)
            padded = buffer_pool.take(len(source), source.dtype, source.device).copy_(source)
            self._current[slot.index] = values = replace(slot, offset=0).with_own_storage(padded)
            self._all.append((values, ChecksummedWeight(slot.index, padded)))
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
            if self._current.get(weight.index) is values:
                saved_tensors.unregister_weight(self._current.pop(weight.index))

    def check_all(self) -> None:
        self.free_unused()
        for _, weight in self._all:
            self._edits.check(weight)

    def invalidate(self) -> None:
        """From now on, the existing copies are ordinary tensors and not the weights."""
        while self._current:
            saved_tensors.unregister_weight(self._current.popitem()[1])


def link_to_parameter(parameter: Tensor, copy: Tensor) -> Tensor:
    """Returns the copy, connected so that its gradient goes to the parameter."""
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return copy
    linked: Tensor = LinkToParameter.apply(parameter, [copy])  # type: ignore[no-untyped-call]
    return linked


class LinkToParameter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
