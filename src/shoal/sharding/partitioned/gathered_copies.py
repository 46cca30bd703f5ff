"""Copies of stage 3's weights that the user's code can reach, and the search for edits to them.

An operation on a released parameter gets a copy of it, a *loan*. An edit to a loan or to a gathered
weight never reaches the shards, so it must be reported.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shoal._utils.tensors import checksum
from shoal._utils.torch_internals import is_held_elsewhere
from shoal.sharding.layout.buckets import Slot
from shoal.sharding.params import saved_tensors
from shoal.sharding.partitioned import buffer_pool

_RECENT = 8  # The loans that are looked at whenever another is made.


class Watched:
    def __init__(self, index: int, blocks: Tensor, known: Tensor | None = None) -> None:
        """`blocks` are the parameter's values and the padding after them, with checksum `known`."""
        self.index, self.blocks = index, blocks
        self.checksum = checksum(blocks) if known is None else known


class Edits:
    def __init__(self) -> None:
        self.known: set[int] = set()  # By the parameters' indices.
        self._on_device: list[tuple[int, Tensor]] = []  # Verdicts that would need a wait to read.

    def judge(self, watched: Watched) -> None:
        was, watched.checksum = watched.checksum, checksum(watched.blocks)
        if not was.is_cpu:
            self._on_device.append((watched.index, was != watched.checksum))
        elif was != watched.checksum:
            self.known.add(watched.index)

    def await_device(self) -> None:
        if self._on_device:
            indices, verdicts = zip(*self._on_device, strict=True)
            changes = torch.stack(verdicts).tolist()
            self.known.update(i for i, changed in zip(indices, changes, strict=True) if changed)
            self._on_device.clear()

    def take(self) -> list[int]:
        """All that have been found since the last call."""
        self.await_device()
        found, self.known = sorted(self.known), set()
        return found


class GatheredCopies:
    def __init__(self, edits: Edits) -> None:
        self._edits = edits
        self._all: list[tuple[Tensor, Watched]] = []
        self._current: dict[int, Tensor] = {}  # Those that still have their parameters' values.

    def __len__(self) -> int:
        return len(self._all)

    def unshard(self, slot: Slot, whole: Tensor, gatherer: saved_tensors.Gatherer) -> Tensor:
        """A parameter has one at a time, or tied weights would come apart."""
        if slot.index not in self._current:
            source = slot.blocks_of(whole)
            blocks = buffer_pool.take(len(source), source.dtype, source.device).copy_(source)
            self._current[slot.index] = values = replace(slot, offset=0).alone(blocks)
            self._all.append((values, Watched(slot.index, blocks)))
            saved_tensors.note_weight(values, gatherer, slot.index)
        return self._current[slot.index].data

    def free_unused(self, only_recent: bool = False) -> None:
        """Judges and frees those that the user has finished with."""
        first = max(len(self._all) - _RECENT, 0) if only_recent else 0
        chosen, self._all = self._all[first:], self._all[:first]
        for values, watched in chosen:
            if is_held_elsewhere(values):
                self._all.append((values, watched))
                continue
            self._edits.judge(watched)
            if self._current.get(watched.index) is values:
                saved_tensors.forget_weight(self._current.pop(watched.index))

    def judge_all(self) -> None:
        self.free_unused()
        for _, watched in self._all:
            self._edits.judge(watched)

    def outdate(self) -> None:
        """From now on they are not the weights, but snapshots."""
        while self._current:
            saved_tensors.forget_weight(self._current.popitem()[1])


def link(parameter: Tensor, copy: Tensor) -> Tensor:
    """The loan, such that its gradient goes to the parameter."""
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return copy
    linked: Tensor = _Link.apply(parameter, [copy])  # type: ignore[no-untyped-call]
    return linked


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None
