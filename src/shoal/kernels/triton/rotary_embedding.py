"""The rotary embedding. A program takes some heads of one token, which share their angles."""

import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import kernel, launch, padded, strides_in_units, tiles
from shoal.kernels.triton.primitives import load_rows, store_rows


def rotary(result: Tensor, x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> None:
    batch, tokens, heads, features = x.shape
    half = cos.shape[-1] // 2
    rows = min(padded(heads), max(2048 // padded(features), 1))
    strides, unit = strides_in_units(x, cos, sin)
    launch(
        _rotate, batch * tokens * tiles(heads, rows), result, x, cos, sin, *strides, tokens,
        BACKWARD=backward, UNIT=unit, HEADS=heads, FEATURES=features, HALF=half, ROWS=rows,
        HALF_COLUMNS=padded(half), REST_COLUMNS=padded(features - 2 * half),
    )  # fmt: skip


@kernel()
def _rotate(
    result: tl.tensor, x: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    x_batch: tl.int64, x_token: tl.int64, x_head: tl.int64,
    cos_batch: tl.int64, cos_token: tl.int64, sin_batch: tl.int64, sin_token: tl.int64,
    tokens: tl.int32,
    BACKWARD: tl.constexpr, UNIT: tl.constexpr, HEADS: tl.constexpr, FEATURES: tl.constexpr,
    HALF: tl.constexpr, ROWS: tl.constexpr, HALF_COLUMNS: tl.constexpr, REST_COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    per_token = (HEADS + ROWS - 1) // ROWS
    place = tl.program_id(0) // per_token
    batch, token = place // tokens, place % tokens
    heads = tl.program_id(0) % per_token * ROWS + tl.arange(0, ROWS)
    present = heads < HEADS
    sources = (batch * x_batch + token * x_token + heads * x_head) * UNIT
    targets = (place.to(tl.int64) * HEADS + heads) * FEATURES

    columns = tl.arange(0, HALF_COLUMNS)
    inside = (columns < HALF)[None, :]
    cosines = cos + (batch * cos_batch + token * cos_token) * UNIT + columns[None, :]
    sines = sin + (batch * sin_batch + token * sin_token) * UNIT + columns[None, :]
    first_cos = tl.load(cosines, mask=inside, other=0.0).to(tl.float32)
    second_cos = tl.load(cosines + HALF, mask=inside, other=0.0).to(tl.float32)
    first_sin = tl.load(sines, mask=inside, other=0.0).to(tl.float32)
    second_sin = tl.load(sines + HALF, mask=inside, other=0.0).to(tl.float32)
    first = load_rows(x, sources, present, columns, HALF).to(tl.float32)
    second = load_rows(x + HALF, sources, present, columns, HALF).to(tl.float32)
    if BACKWARD:  # By the transposed matrix.
        new_first = first * first_cos + second * second_sin
        new_second = second * second_cos - first * first_sin
    else:
        new_first = first * first_cos - second * first_sin
        new_second = second * second_cos + first * second_sin
    store_rows(result, targets, present, columns, HALF, new_first)
    store_rows(result + HALF, targets, present, columns, HALF, new_second)

    if FEATURES > 2 * HALF:
        rest = 2 * HALF + tl.arange(0, REST_COLUMNS)
        unchanged = load_rows(x, sources, present, rest, FEATURES)
        store_rows(result, targets, present, rest, FEATURES, unchanged)
