"""Brings parameters whole to one rank for their update, if the layout has cut them into pieces.

That is so under tensor or expert parallelism for an optimizer that is not elementwise, such as
Muon, and for a parameter that joined an optimizer with no fused kernel after the layout was made.
Its *owner* has its state, gets the master weights and the gradient, and sends the new weights back.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.comm.control.channel import Channel
from shoal.comm.flat_collectives import FlatCollectives, can_use_library, find_collectives
from shoal.optim.wrapper import Needs, Shard
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.layout.slices import Slicing
from shoal.sharding.placement import Placement


class _Piece(NamedTuple):
    """What one rank has of a parameter."""

    slicing: Slicing
    owned: range  # Empty if another rank has a copy of the same elements, and sends them.
    updated: range


def is_redistributed(spec: ParameterSpec, needs: Needs) -> bool:
    """`needs` are its optimizer's."""
    if needs in (Needs.ELEMENTS, spec.needs):
        return False
    return spec.needs is Needs.ELEMENTS or needs is Needs.EVERYTHING


class Redistribution:
    def __init__(self, channel: Channel, placement: Placement, device: torch.device) -> None:
        """`channel` is the job's."""
        self._channel, self._placement, self._device = channel, placement, device
        self._specs = placement.layout.specs
        self.owners: dict[int, int] = {}  # By index.
        self._loads = [0] * channel.size
        self._pieces: dict[int, list[_Piece]] = {}  # By index, and then by rank.
        self._group: FlatCollectives | None = None

    def assign(self, needs: Mapping[int, Needs]) -> None:
        """Gives these parameters owners: the largest first, each to the least loaded rank."""
        new = (index for index in needs if index not in self.owners)
        for index in sorted(new, key=lambda index: -self._full_size(index)):
            is_free = needs[index] is not Needs.EVERYTHING
            self.owners[index] = owner = self._loads.index(min(self._loads)) if is_free else 0
            self._loads[owner] += self._full_size(index)

    @contextmanager
    def whole(
        self, shards: Mapping[int, Shard], indices: Sequence[int]
    ) -> Iterator[dict[int, Shard]]:
        """Yields the shards to update, for the parameters `indices`. All ranks call it."""
        moved = [index for index in indices if index in self.owners]
        ours = {i: shards[i] for i in indices if i in shards and i not in self.owners}
        self._connect([index for index in moved if index not in self._pieces])
        rounds = self._plan_rounds(moved)
        for by_owner in rounds:
            masters = self._gather(by_owner, {i: each.master for i, each in shards.items()})
            gradient = self._gather(by_owner, {i: each.gradient for i, each in shards.items()})
            if masters is not None and gradient is not None:
                ours[by_owner[self._channel.rank]] = Shard(0, masters, masters, gradient)
        yield ours
        for by_owner in rounds:
            self._scatter(by_owner, ours, shards)

    def _connect(self, indices: list[int]) -> None:
        if not indices:
            return
        channel, placement = self._channel, self._placement
        if not self._group:
            self._group = find_collectives(channel, channel.control.host.global_ranks)
            self._group.connect(self._device, can_use_library(self._device, channel))

        def describe(index: int) -> list[list[list[int]]]:
            spec = self._specs[index]
            owned = placement.owned_spans[index] if spec.is_first_copy else range(0)
            spans = owned, placement.updated_spans.get(index, range(0))
            return [[[run.start, run.stop] for run in each] for each in (spans, *spec.slicing.runs)]

        for theirs in channel.all_gather(list(map(describe, indices))):
            for index, described in zip(indices, theirs, strict=True):
                spans, *runs = (tuple(range(*run) for run in each) for each in described)
                slicing = Slicing(self._specs[index].full_shape, tuple(runs))
                self._pieces.setdefault(index, []).append(_Piece(slicing, *spans))

    def _plan_rounds(self, indices: list[int]) -> list[dict[int, int]]:
        """In each, some owners get one parameter each, all of one dtype."""
        rounds: dict[tuple[torch.dtype, int], dict[int, int]] = {}
        counts: dict[tuple[torch.dtype, int], int] = {}
        for index in indices:
            dtype, owner = self._specs[index].precise_dtype, self.owners[index]
            counts[dtype, owner] = counts.get((dtype, owner), 0) + 1
            rounds.setdefault((dtype, counts[dtype, owner]), {})[owner] = index
        return list(rounds.values())

    def _gather(self, by_owner: dict[int, int], arrays: Mapping[int, Tensor]) -> Tensor | None:
        rank, nothing = self._channel.rank, self._nothing(by_owner)
        sends, receives, slices = list(nothing), list(nothing), dict[Slicing, Tensor]()
        for owner, index in by_owner.items():
            if (piece := self._pieces[index][rank]).owned:
                sends[owner] = arrays[index][piece.owned.start - piece.updated.start :][
                    : len(piece.owned)
                ]
        for peer, piece in enumerate(self._pieces[by_owner[rank]]) if rank in by_owner else ():
            if piece.slicing not in slices:
                slices[piece.slicing] = nothing[0].new_empty(piece.slicing.shape)
            receives[peer] = slices[piece.slicing].view(-1)[piece.owned.start : piece.owned.stop]
        self._exchange(receives, sends)
        if len(slices) < 2:
            return next((each.view(-1) for each in slices.values()), None)
        full = nothing[0].new_empty(self._specs[by_owner[rank]].full_shape)
        for slicing, values in slices.items():
            slicing.put(values, full)
        return full.view(-1)

    def _scatter(
        self, by_owner: dict[int, int], whole: Mapping[int, Shard], shards: Mapping[int, Shard]
    ) -> None:
        rank, nothing = self._channel.rank, self._nothing(by_owner)
        sends, receives = list(nothing), list(nothing)
        if rank in by_owner:
            pieces = self._pieces[index := by_owner[rank]]
            full = whole[index].master.view(self._specs[index].full_shape)
            slices = {each: each.take(full).reshape(-1) for each in {p.slicing for p in pieces}}
            sends = [slices[p.slicing][p.updated.start : p.updated.stop] for p in pieces]
        ours = {owner: shards[index] for owner, index in by_owner.items() if index in shards}
        for owner, shard in ours.items():
            receives[owner] = shard.master
        self._exchange(receives, sends)
        for shard in ours.values():
            shard.weight.copy_(shard.master)

    def _exchange(self, receives: list[Tensor], sends: list[Tensor]) -> None:
        assert self._group
        self._group.all_to_all(receives, sends).wait()

    def _nothing(self, by_owner: dict[int, int]) -> list[Tensor]:
        dtype = self._specs[next(iter(by_owner.values()))].precise_dtype
        return [torch.empty(0, dtype=dtype, device=self._device)] * self._channel.size

    def _full_size(self, index: int) -> int:
        return torch.Size(self._specs[index].full_shape).numel()
