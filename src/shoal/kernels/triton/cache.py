"""Writes keys or values to a static cache, at a position that only the GPU knows."""

import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import kernel, launch, padded, strides_in_units, tiles
from shoal.kernels.triton.primitives import load_rows, store_rows


def append_(cache: Tensor, new: Tensor, position: Tensor) -> None:
    batch, tokens, heads, features = new.shape
    rows = min(padded(heads), max(2048 // padded(features), 1))
    strides, unit = strides_in_units(cache, new)
    launch(
        _append, batch * tokens * tiles(heads, rows), cache, new, position, *strides,
        tokens, cache.shape[1],
        UNIT=unit, HEADS=heads, FEATURES=features, ROWS=rows, COLUMNS=padded(features),
    )  # fmt: skip


@kernel("position")
def _append(
    cache: tl.tensor, new: tl.tensor, position: tl.tensor,
    cache_batch: tl.int64, cache_token: tl.int64, cache_head: tl.int64,
    new_batch: tl.int64, new_token: tl.int64, new_head: tl.int64,
    tokens: tl.int32, capacity: tl.int64,
    UNIT: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    per_token = (HEADS + ROWS - 1) // ROWS
    place = tl.program_id(0) // per_token
    batch, token = place // tokens, place % tokens
    first = tl.load(position)
    # Compared before it is added to, since the sum could overflow.
    if (first >= -token) & (first < capacity - token):
        heads = tl.program_id(0) % per_token * ROWS + tl.arange(0, ROWS)
        columns = tl.arange(0, COLUMNS)
        sources = (batch * new_batch + token * new_token + heads * new_head) * UNIT
        targets = (batch * cache_batch + (first + token) * cache_token + heads * cache_head) * UNIT
        values = load_rows(new, sources, heads < HEADS, columns, FEATURES)
        store_rows(cache, targets, heads < HEADS, columns, FEATURES, values)
