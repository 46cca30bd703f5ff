"""Turns an attention mask into the range of keys that each query sees.

Working from the mask, and not from the model's config, covers every way of making one: padding on
either side, packed sequences, sliding windows, chunks and a script's own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.torch_internals import version, without_dispatch_modes
from shoal.job import job


class KeyRanges(NamedTuple):
    """It can be passed to a fused attention layer in place of a mask."""

    ranges: Tensor  # As `shoal.kernels.reference.attention` takes them.

    @staticmethod
    def between(begin: Tensor, end: Tensor) -> "KeyRanges":
        return KeyRanges(torch.stack(torch.broadcast_tensors(begin, end), -1).int())

    def visible(self, keys: int) -> Tensor:
        """The mask: batch × 1 × queries × keys."""
        positions = torch.arange(keys, dtype=torch.int32, device=self.ranges.device)
        return ((self.ranges[..., :1] <= positions) & (positions < self.ranges[..., 1:]))[:, None]


class _Found(NamedTuple):
    ranges: KeyRanges | None
    has_blind_rows: bool = False  # Whether it is additive, and hides all keys from some query.


class _Known(WeakIdKeyDictionary):
    """For each mask, its version or else a copy, and its ranges. A pass has only a few masks."""


class _Deferred:
    checks: list[Tensor] | None = None


def unmasked_ranges(queries: int, keys: int, is_causal: bool, device: torch.device) -> KeyRanges:
    counts = torch.arange(1, queries + 1, dtype=torch.int32, device=device)[None]
    ends = counts.clamp(max=keys) if is_causal else torch.full_like(counts, keys)
    return KeyRanges.between(torch.zeros_like(ends), ends)


def ranges_of(mask: Any, queries: int, keys: int) -> KeyRanges | None:
    """None if the mask has gaps, differs between heads, or adds a bias."""
    if type(mask) is not Tensor or mask.shape[1:] != (1, queries, keys) or mask.requires_grad:
        return None
    known: Any = job.state(_Known)
    if job.state(_Deferred).checks is not None:  # A graph must record the work, and only once.
        if mask not in known:
            known[mask] = None, _find_ranges(mask)
    elif mask not in known or not _is_unchanged(mask, known[mask][0]):
        with without_dispatch_modes():  # Selective checkpointing expects the same operators twice.
            known[mask] = mask.clone() if mask.is_inference() else version(mask), _find_ranges(mask)
    ranges: KeyRanges | None = known[mask][1].ranges
    return ranges


def has_blind_rows(mask: Tensor) -> bool:
    """Call it after `ranges_of`. Such a query gives all keys the same weight."""
    return bool(job.state(_Known)[mask][1].has_blind_rows)


def _is_unchanged(mask: Tensor, state: Any) -> bool:
    return torch.equal(mask, state) if isinstance(state, Tensor) else state == version(mask)


def _holds(condition: Tensor) -> bool:
    if (checks := job.state(_Deferred).checks) is None:
        return bool(condition)
    checks.append(condition)
    return True


@contextmanager
def deferring_checks() -> Iterator[list[Tensor]]:
    """Takes masks to be fit for the kernel, as a graph cannot branch. Yields the conditions."""
    deferred = job.state(_Deferred)
    deferred.checks = []
    try:
        yield deferred.checks
    finally:
        deferred.checks = None


def _find_ranges(mask: Tensor) -> _Found:
    is_additive = mask.is_floating_point()
    visible = mask == 0 if is_additive else mask
    if visible.dtype != torch.bool or not visible.numel():
        return _Found(None)
    rows = visible[:, 0].view(torch.uint8)
    (sees_any, begin), last = rows.max(-1), rows.flip(-1).argmax(-1)
    found = KeyRanges.between(begin, (rows.shape[-1] - last) * sees_any)
    matches = found.visible(rows.shape[-1]) == visible
    if is_additive:
        matches = matches & (visible | (mask <= torch.finfo(mask.dtype).min))
    if not _holds(matches.all()):
        return _Found(None)
    return _Found(found, is_additive and not _holds(sees_any.bool().all()))
