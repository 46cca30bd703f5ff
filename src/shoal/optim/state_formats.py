"""Optimizer state in 16 or 8 bits, in plain PyTorch. The fused kernels compute the same bits.

An update widens the state to fp32, runs as usual, and rounds the new state stochastically. Rounding
to nearest would lose a second moment's small changes for good. The random bits are a hash of the
step and of the element's place in its parameter, so they do not depend on the ranks.

8-bit state is quantised in blocks, after Dettmers et al. (2022), but as a float, which needs no
table. A value's *level* is its exponent and three bits of its fraction. A block stores its highest
level, and each *code* counts down from that: 16 octaves and a sign for a first moment, and 32 for a
second. Below those, a first moment becomes 0 and a second the lowest code, so no step grows.

Widening loses nothing, and rounding that result again changes nothing. So checkpoints hold fp32.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal._native import STATE_BLOCK, StateFormat

FORMATS = {"fp32": StateFormat.PLAIN, "bf16": StateFormat.BFLOAT16, "8bit": StateFormat.BYTES}
CODE_DTYPES = {StateFormat.BFLOAT16: torch.bfloat16, StateFormat.BYTES: torch.uint8}
AT_ONCE = 1 << 22  # The most elements that torch's operators convert at a time.

_LEVEL_SHIFT = 20
_WORD = (1 << 32) - 1


def bytes_per_element(name: str, master_dtype: torch.dtype) -> float:
    """Float64 state is never narrowed."""
    if name == "fp32" or master_dtype != torch.float32:
        return master_dtype.itemsize
    return 2 if name == "bf16" else 1 + 2 / STATE_BLOCK


def rounding_seed(step: int, start: int) -> int:
    """For a parameter's elements from `start` on."""
    return (step * 0x9E3779B1 + start) & _WORD


@dataclass(frozen=True)
class StoredArray:
    """One array of a parameter's state, of which a `Store` keeps the codes."""

    codes: Any
    format: StateFormat
    is_signed: bool
    tops: Tensor | None = None  # With 8 bits, each block's highest level. They stay in memory.

    def tops_from(self, start: int) -> Tensor | None:
        return self.tops if self.tops is None else self.tops[start // STATE_BLOCK :]

    def widen(self, codes: Tensor, start: int) -> Tensor:
        """`codes` are the array's from `start` on, which is a multiple of the block."""
        if (tops := self.tops_from(start)) is None:
            return codes if self.format is StateFormat.PLAIN else codes.float()
        highest, wide = self._highest, codes.int()
        code = wide & highest
        level = code + _by_element(tops, len(codes)) - highest
        bits = (wide - code) << 24 | level << _LEVEL_SHIFT
        return bits.where(code != 0, 0).view(torch.float32)

    def narrow(self, values: Tensor, codes: Tensor, start: int, seed: int | None) -> None:
        """The inverse of `widen`. Without a seed it rounds to nearest."""
        bits, random = values.view(torch.int32), torch.tensor(0x8000, dtype=torch.int32)
        if seed is not None:
            noise = _random_bits(seed, len(values), values.device)
            random = (noise & 0xFFFF if self.is_signed else noise >> 16).int()
        if (tops := self.tops_from(start)) is None:
            codes.view(torch.int16).copy_((bits + random) >> 16)
            return
        size = bits & 0x7FFFFFFF
        blocks = torch.constant_pad_nd(size, (0, -len(size) % STATE_BLOCK)).view(-1, STATE_BLOCK)
        tops[: len(blocks)] = (blocks.amax(1) + (1 << _LEVEL_SHIFT) - 1) >> _LEVEL_SHIFT
        level = (size + (random << _LEVEL_SHIFT - 16)) >> _LEVEL_SHIFT
        code = (level - _by_element(tops, len(size)) + self._highest).clamp(min=1 - self.is_signed)
        codes.copy_((code | (bits >> 24 & 128) * self.is_signed).where(size != 0, 0))

    @property
    def _highest(self) -> int:
        return 127 if self.is_signed else 255


def pieces(length: int) -> Iterator[slice]:
    return (slice(at, min(at + AT_ONCE, length)) for at in range(0, length, AT_ONCE))


def _by_element(tops: Tensor, length: int) -> Tensor:
    used = tops[: -(-length // STATE_BLOCK), None].int()
    return used.expand(-1, STATE_BLOCK).flatten()[:length]


def _random_bits(seed: int, length: int, device: torch.device) -> Tensor:
    x = torch.arange(seed, seed + length, device=device) & _WORD
    x = (x ^ x >> 16) * 0x7FEB352D & _WORD
    x = (x ^ x >> 15) * 0x846CA68B & _WORD
    return x ^ x >> 16
