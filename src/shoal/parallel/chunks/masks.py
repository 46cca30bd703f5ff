"""Turns a model's attention mask into ranges of keys, a few queries at a time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ShoalError
from shoal.hf.fusion.masks import ranges_of

_AT_ONCE = 1 << 22  # Elements of the mask.


@dataclass(frozen=True)
class RangeMask:
    """What a block gets in place of its mask. A fused layer would expand a `KeyRanges`."""

    ranges: Tensor


def make_ranges(
    batch_size: int, q_length: int, kv_length: int, q_offset: int = 0, **options: Any
) -> RangeMask:
    """A function for Transformers' mask interface."""
    from transformers.masking_utils import sdpa_mask

    options |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    rows, parts = max(_AT_ONCE // (batch_size * kv_length), 1), []
    for start in range(0, q_length, rows):
        count = min(rows, q_length - start)
        mask = sdpa_mask(batch_size, count, kv_length, q_offset + start, **options)
        parts.append(as_ranges(mask, count, kv_length))
    return RangeMask(torch.cat(parts, 1))


def as_ranges(mask: Any, queries: int, keys: int) -> Tensor:
    if not (found := mask if isinstance(mask, RangeMask) else ranges_of(mask, queries, keys)):
        raise ShoalError(
            "With sequence_chunk, each token must attend to one range of tokens, and this mask has "
            "gaps or adds a bias. Pad only at the ends of a row, or leave sequence_chunk out."
        )
    return found.ranges
