"""Leaves padding out of a block, by joining the batch's other tokens into one row.

Each block packs its input and unpacks its result, so the model's own code sees the usual shapes.
What a block needs comes in its arguments, which activation checkpointing replays.
"""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shoal._utils.torch_internals import without_dispatch_modes
from shoal.hf.fusion.masks import KeyRanges, ranges_of
from shoal.system.transfers import upload

# The keyword that Transformers passes on from a model to its blocks.
ARGUMENT = "shoal_kept_tokens"


class NotPackable(Exception):
    """The message says why not, as a clause."""


@dataclass(frozen=True)
class Packing:
    shape: tuple[int, int]  # The batch's rows and their length.
    places: Tensor  # Of the kept tokens, in the flattened batch.
    ranges: KeyRanges
    fills_cache: bool = True

    def pack(self, values: Tensor) -> Tensor:
        rows = values.expand(*self.shape, *values.shape[2:]).flatten(0, 1)
        return rows.index_select(0, self.places)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        rows = packed.new_zeros(self.shape[0] * self.shape[1], *packed.shape[2:])
        return rows.index_copy_(0, self.places, packed[0]).view(*self.shape, *packed.shape[2:])

    def pack_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        others = {name: each for name, each in arguments.items() if name != "attention_mask"}
        return {n: self._pack_value(n, each) for n, each in others.items()} | {
            "attention_mask": self.ranges
        }

    def sample(self, tokens: int) -> "Packing":
        """One of so many tokens, for a trial that leaves no trace."""
        positions = torch.arange(tokens, device=self.places.device)[None]
        ranges = KeyRanges.between(positions, positions + 1)
        return replace(
            self, places=self.places[:1].repeat(tokens), ranges=ranges, fills_cache=False
        )

    def _pack_value(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._pack_value(name, each) for each in value)
        if isinstance(value, Tensor):
            is_by_token = value.shape[:2] in (self.shape, (1, self.shape[1]))
            return self.pack(value) if is_by_token else value
        if type(value) is sys.modules["transformers.cache_utils"].DynamicCache:
            return _UnpackingCache(value, self)
        if not isinstance(value, int | float | str | None):
            raise NotPackable(f"it takes {name}")
        return value


@dataclass(frozen=True)
class _UnpackingCache:
    """Fills an empty cache as if no token had been left out. Masks hide the padding's zeros."""

    cache: Any
    packing: Packing

    def update(
        self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.packing.fills_cache:
            both = (
                self.packing.unpack(each.transpose(1, 2)).transpose(1, 2) for each in (key, value)
            )
            self.cache.update(*both, *args, **kwargs)
        return key, value


class KeptTokens:
    """The tokens of one forward pass that are not padding, or that predict a label."""

    def __init__(self, is_kept: Tensor, device: torch.device) -> None:
        """`is_kept` is on the CPU."""
        self.is_kept = upload(is_kept, device)
        self.places = upload(is_kept.flatten().nonzero()[:, 0], device)
        self._packings: list[tuple[Tensor, Packing]] = []  # One for each mask of the pass.

    def packing_for(self, hidden: Tensor, mask: Any) -> Packing:
        if hidden.shape[:-1] != self.is_kept.shape:
            raise NotPackable("its input is not one vector for each token")
        if not any(known is mask for known, _ in self._packings):
            with without_dispatch_modes():  # As in `ranges_of`.
                self._packings.append((mask, self._make_packing(mask)))
        return next(packing for known, packing in self._packings if known is mask)

    def _make_packing(self, mask: Any) -> Packing:
        rows, length = self.is_kept.shape
        if not (found := ranges_of(mask, length, length)):
            raise NotPackable("its mask has gaps, or is not a full one")
        starts = length * torch.arange(rows, device=mask.device)[:, None, None]
        before = (found.ranges + starts).flatten(0, 1)[self.places]
        after = torch.searchsorted(self.places, before)
        if not torch.equal(after.diff(), before.diff()):
            raise NotPackable("its tokens attend to padding")
        return Packing((rows, length), self.places, KeyRanges(after.int()[None]))
