"""Attention that never stores the scores, after Dao, "FlashAttention-2" (2023).

A *row* is one head of one query. The heads that share a key-value head are adjacent rows, so they
share each tile of keys, even when there is one query. A program visits only the tiles from the
first to the last that its rows see.

The backward pass needs no atomics, since it has one kernel for the queries' gradient and one for
the keys' and values'. In 16 bits, the weights and their gradients are rounded before a product.
"""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from shoal.kernels.ops import LARGEST_GPU_HEAD
from shoal.kernels.triton.launcher import (
    device_function,
    dot_precision,
    kernel,
    launch,
    padded,
    strides_in_units,
    tiles,
)
from shoal.kernels.triton.primitives import capped, finite_shift, load_rows, store_rows

# One query gives too few programs to fill a GPU, so this many share its keys.
DECODE_SPLITS = 8

# Rows, keys, warps and stages, by the bytes of an element and the largest head that they serve.
# All fit the 99 KiB of shared memory that sm_86 and sm_89 have.
TILES = {
    "forward": {
        (2, 64): (64, 64, 4, 3), (2, 128): (64, 64, 4, 2), (2, 256): (64, 32, 4, 2),
        (4, 64): (32, 32, 4, 2), (4, 128): (32, 16, 4, 2), (4, 256): (16, 16, 4, 2),
    },
    "decode": {
        (2, 64): (16, 64, 4, 3), (2, 128): (16, 64, 4, 2), (2, 256): (16, 32, 4, 2),
        (4, 64): (16, 32, 4, 2), (4, 128): (16, 16, 4, 2), (4, 256): (16, 16, 4, 2),
    },
    "queries": {
        (2, 64): (64, 64, 4, 2), (2, 128): (64, 32, 4, 2), (2, 256): (32, 32, 8, 1),
        (4, 64): (32, 32, 4, 2), (4, 128): (32, 16, 4, 2), (4, 256): (16, 16, 8, 1),
    },
    "keys": {
        (2, 64): (32, 64, 4, 2), (2, 128): (16, 64, 4, 2), (2, 256): (32, 32, 8, 1),
        (4, 64): (32, 32, 4, 2), (4, 128): (16, 32, 8, 2), (4, 256): (16, 16, 8, 1),
    },
}  # fmt: skip


def attention(
    result: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float,
) -> None:
    inputs = query, key, value, ranges, scale, softcap
    batch, queries, heads, width = result.shape
    if queries != 1:
        _launch(_attend, "forward", (result, logsumexp), *inputs, SPLITS=1)
        return
    parts = result.new_empty(batch, heads, DECODE_SPLITS, width, dtype=torch.float32)
    part_sums = logsumexp.new_empty(batch, heads, DECODE_SPLITS)
    _launch(_attend, "decode", (parts, part_sums), *inputs, SPLITS=DECODE_SPLITS)
    launch(
        _merge_splits, batch * heads, result, logsumexp, parts, part_sums,
        SPLITS=DECODE_SPLITS, WIDTH=width, COLUMNS=padded(width),
    )  # fmt: skip


def attention_backward(
    grad_query: Tensor,
    grad_key: Tensor,
    grad_value: Tensor,
    grad: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float,
) -> None:
    inputs = query, key, value, ranges, scale, softcap
    # Each row's sum of grad × result. The first kernel writes it, and the second reads it.
    delta = logsumexp.new_empty(logsumexp.shape)
    common = delta, grad.contiguous(), logsumexp.contiguous()
    _launch(_grad_queries, "queries", (grad_query, result.contiguous(), *common), *inputs)
    _launch(_grad_keys, "keys", (grad_key, grad_value, *common), *inputs)


def _launch(
    function: Any,
    role: str,
    contiguous: tuple[Tensor, ...],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    ranges: Tensor,
    scale: float,
    softcap: float,
    **constants: int,
) -> None:
    (batch, queries, heads, features), (_, keys, kv_heads, width) = query.shape, value.shape
    if (head := max(features, width)) > LARGEST_GPU_HEAD:
        raise RuntimeError(
            f"On a GPU, a head may have up to {LARGEST_GPU_HEAD} features, not {head}."
        )
    tile_rows, tile_keys, warps, stages = TILES[role][query.element_size(), padded(head, 64)]
    group = heads // kv_heads
    per_head = tiles(keys, tile_keys) if role == "keys" else tiles(queries * group, tile_rows)
    strides, unit = strides_in_units(query, key, value)
    launch(
        function, batch * kv_heads * per_head * constants.get("SPLITS", 1),
        *contiguous, query, key, value, ranges, *strides, *ranges.stride()[:2],
        queries, keys, scale, softcap,
        CAPPED=bool(softcap), PRECISION=dot_precision(query.dtype), UNIT=unit,
        KV_HEADS=kv_heads, GROUP=group, FEATURES=features, WIDTH=width,
        ROWS=tile_rows, KEYS=tile_keys,
        FEATURE_COLUMNS=padded(features, 64), COLUMNS=padded(width, 64),
        num_warps=warps, num_stages=stages, **constants,
    )  # fmt: skip


@device_function
def _locate(program: tl.tensor, per_head: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    """A program's batch, key-value head and tile."""
    return program // per_head // KV_HEADS, program // per_head % KV_HEADS, program % per_head


@device_function
def _rows(
    first: tl.tensor, batch: tl.tensor, kv_head: tl.tensor, queries: tl.tensor,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, ROWS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Each row's token and head, and its index in a contiguous result and in the log-sum-exp."""
    rows = first + tl.arange(0, ROWS)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    before = batch.to(tl.int64) * queries * (KV_HEADS * GROUP)
    by_token = before + tokens.to(tl.int64) * (KV_HEADS * GROUP) + heads
    return tokens, heads, by_token, before + heads.to(tl.int64) * queries + tokens


@device_function
def _load_ranges(pairs: tl.tensor, present: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """An empty range becomes (keys, 0), which moves neither the least start nor the largest end."""
    starts = tl.maximum(tl.load(pairs, mask=present, other=0), 0)
    ends = tl.minimum(tl.load(pairs + 1, mask=present, other=0), keys)
    return tl.where(starts < ends, starts, keys), tl.where(starts < ends, ends, 0)


@kernel("ranges")
def _attend(
    result: tl.tensor, logsumexp: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    range_batch: tl.int64, range_token: tl.int64,
    queries: tl.int32, keys: tl.int32, scale: tl.float32, softcap: tl.float32,
    CAPPED: tl.constexpr, PRECISION: tl.constexpr, UNIT: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEATURE_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    # Under a causal mask the last rows take longest, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    split = program % SPLITS
    batch, kv_head, tile = _locate(program // SPLITS, tl.cdiv(queries * GROUP, ROWS), KV_HEADS)
    tokens, heads, by_token, by_head = _rows(
        tile * ROWS, batch, kv_head, queries, KV_HEADS, GROUP, ROWS
    )
    present = tokens < queries
    features, columns = tl.arange(0, FEATURE_COLUMNS), tl.arange(0, COLUMNS)
    q_rows = (batch * q_batch + tokens * q_token + heads * q_head) * UNIT
    q = load_rows(query, q_rows, present, features, FEATURES)
    key += (batch * k_batch + kv_head * k_head) * UNIT
    value += (batch * v_batch + kv_head * v_head) * UNIT

    starts, ends = _load_ranges(ranges + batch * range_batch + tokens * range_token, present, keys)
    low, high = tl.min(starts, 0), tl.max(ends, 0)
    # Tiles begin at multiples of KEYS, so that a row's bits do not depend on its neighbours.
    begin = low // KEYS * KEYS
    if SPLITS > 1:
        share = tl.cdiv(tl.maximum(high - begin, 0), KEYS * SPLITS) * KEYS
        begin += split * share
        high = tl.minimum(high, begin + share)

    largest = tl.full((ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((ROWS,), tl.float32)
    mixed = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(begin, high, KEYS):
        places = first + tl.arange(0, KEYS)
        # The rest of a cache may hold NaN, which a weight of 0 would not remove.
        needed = (places >= low) & (places < high)
        k = load_rows(key, places * k_token * UNIT, needed, features, FEATURES)
        v = load_rows(value, places * v_token * UNIT, needed, columns, WIDTH)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores, _ = capped(products * scale, softcap, CAPPED)
        visible = (starts[:, None] <= places[None, :]) & (places[None, :] < ends[:, None])
        scores = tl.where(visible, scores, float("-inf"))
        previous = largest
        largest = tl.maximum(largest, tl.max(scores, 1))
        shift = finite_shift(largest)
        decay = tl.exp(previous - shift)
        weights = tl.exp(scores - shift[:, None])
        total = total * decay + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision=PRECISION)

    total = tl.where(total == 0, 1.0, total)
    mixed = tl.where((starts < ends)[:, None], mixed / total[:, None], 0.0)
    store_rows(result, (by_token * SPLITS + split) * WIDTH, present, columns, WIDTH, mixed)
    tl.store(logsumexp + by_head * SPLITS + split, largest + tl.log(total), mask=present)


@kernel()
def _merge_splits(
    result: tl.tensor, logsumexp: tl.tensor, parts: tl.tensor, part_sums: tl.tensor,
    SPLITS: tl.constexpr, WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    splits, columns = row * SPLITS + tl.arange(0, SPLITS), tl.arange(0, COLUMNS)
    inside = columns < WIDTH
    sums = tl.load(part_sums + splits)
    largest = tl.max(sums, 0)
    weights = tl.exp(sums - finite_shift(largest))
    total = tl.sum(weights, 0)
    total = tl.where(total == 0, 1.0, total)
    mixed = tl.load(
        parts + splits[:, None] * WIDTH + columns[None, :], mask=inside[None, :], other=0.0
    )
    merged = tl.sum(mixed * weights[:, None], 0) / total
    tl.store(result + row * WIDTH + columns, merged.to(result.dtype.element_ty), mask=inside)
    tl.store(logsumexp + row, largest + tl.log(total))


@kernel("ranges")
def _grad_queries(
    grad_query: tl.tensor, result: tl.tensor,
    delta: tl.tensor, grad: tl.tensor, logsumexp: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    range_batch: tl.int64, range_token: tl.int64,
    queries: tl.int32, keys: tl.int32, scale: tl.float32, softcap: tl.float32,
    CAPPED: tl.constexpr, PRECISION: tl.constexpr, UNIT: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEATURE_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, kv_head, tile = _locate(program, tl.cdiv(queries * GROUP, ROWS), KV_HEADS)
    tokens, heads, by_token, by_head = _rows(
        tile * ROWS, batch, kv_head, queries, KV_HEADS, GROUP, ROWS
    )
    present = tokens < queries
    features, columns = tl.arange(0, FEATURE_COLUMNS), tl.arange(0, COLUMNS)
    q_rows = (batch * q_batch + tokens * q_token + heads * q_head) * UNIT
    q = load_rows(query, q_rows, present, features, FEATURES)
    grads = load_rows(grad, by_token * WIDTH, present, columns, WIDTH)
    mixed = load_rows(result, by_token * WIDTH, present, columns, WIDTH)
    deltas = tl.sum(grads.to(tl.float32) * mixed.to(tl.float32), 1)
    tl.store(delta + by_head, deltas, mask=present)
    sums = tl.load(logsumexp + by_head, mask=present, other=0.0)
    key += (batch * k_batch + kv_head * k_head) * UNIT
    value += (batch * v_batch + kv_head * v_head) * UNIT

    starts, ends = _load_ranges(ranges + batch * range_batch + tokens * range_token, present, keys)
    low, high = tl.min(starts, 0), tl.max(ends, 0)
    grad_q = tl.zeros((ROWS, FEATURE_COLUMNS), tl.float32)
    for first in range(low // KEYS * KEYS, high, KEYS):
        places = first + tl.arange(0, KEYS)
        needed = (places >= low) & (places < high)
        k = load_rows(key, places * k_token * UNIT, needed, features, FEATURES)
        v = load_rows(value, places * v_token * UNIT, needed, columns, WIDTH)
        products = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        scores, slope = capped(products * scale, softcap, CAPPED)
        visible = (starts[:, None] <= places[None, :]) & (places[None, :] < ends[:, None])
        grad_weights = tl.dot(grads, tl.trans(v), input_precision=PRECISION)
        grad_scores = tl.exp(scores - sums[:, None]) * (grad_weights - deltas[:, None]) * slope
        grad_scores = tl.where(visible, grad_scores, 0.0)
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q, input_precision=PRECISION)
    store_rows(grad_query, by_token * FEATURES, present, features, FEATURES, grad_q * scale)


@device_function
def _queries_that_see(
    first_key: tl.tensor, ranges: tl.tensor, range_token: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, KEYS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The first query that sees a tile of keys, and one more than the last."""
    low = tl.zeros((512,), tl.int32) + queries
    high = tl.zeros((512,), tl.int32)
    for first in range(0, queries, 512):
        tokens = first + tl.arange(0, 512)
        starts, ends = _load_ranges(ranges + tokens * range_token, tokens < queries, keys)
        sees = (starts < first_key + KEYS) & (first_key < ends)
        low = tl.where(sees, tl.minimum(low, tokens), low)
        high = tl.where(sees, tokens + 1, high)
    return tl.min(low, 0), tl.max(high, 0)


@kernel("ranges")
def _grad_keys(
    grad_key: tl.tensor, grad_value: tl.tensor,
    delta: tl.tensor, grad: tl.tensor, logsumexp: tl.tensor,
    query: tl.tensor, key: tl.tensor, value: tl.tensor, ranges: tl.tensor,
    q_batch: tl.int64, q_token: tl.int64, q_head: tl.int64,
    k_batch: tl.int64, k_token: tl.int64, k_head: tl.int64,
    v_batch: tl.int64, v_token: tl.int64, v_head: tl.int64,
    range_batch: tl.int64, range_token: tl.int64,
    queries: tl.int32, keys: tl.int32, scale: tl.float32, softcap: tl.float32,
    CAPPED: tl.constexpr, PRECISION: tl.constexpr, UNIT: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, FEATURES: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, FEATURE_COLUMNS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    batch, kv_head, tile = _locate(tl.program_id(0), tl.cdiv(keys, KEYS), KV_HEADS)
    places = tile * KEYS + tl.arange(0, KEYS)
    features, columns = tl.arange(0, FEATURE_COLUMNS), tl.arange(0, COLUMNS)
    k_rows = (batch * k_batch + places * k_token + kv_head * k_head) * UNIT
    v_rows = (batch * v_batch + places * v_token + kv_head * v_head) * UNIT
    k = load_rows(key, k_rows, places < keys, features, FEATURES)
    v = load_rows(value, v_rows, places < keys, columns, WIDTH)
    ranges += batch * range_batch
    low, high = _queries_that_see(tile * KEYS, ranges, range_token, queries, keys, KEYS)

    # The scores here are keys × rows, so that only loaded tiles are transposed.
    grad_k = tl.zeros((KEYS, FEATURE_COLUMNS), tl.float32)
    grad_v = tl.zeros((KEYS, COLUMNS), tl.float32)
    for first in range(low * GROUP, high * GROUP, ROWS):
        tokens, heads, by_token, by_head = _rows(
            first, batch, kv_head, queries, KV_HEADS, GROUP, ROWS
        )
        present = tokens < high
        q_rows = (batch * q_batch + tokens * q_token + heads * q_head) * UNIT
        q = load_rows(query, q_rows, present, features, FEATURES)
        grads = load_rows(grad, by_token * WIDTH, present, columns, WIDTH)
        sums = tl.load(logsumexp + by_head, mask=present, other=0.0)
        deltas = tl.load(delta + by_head, mask=present, other=0.0)
        starts, ends = _load_ranges(ranges + tokens * range_token, present, keys)
        products = tl.dot(k, tl.trans(q), input_precision=PRECISION)
        scores, slope = capped(products * scale, softcap, CAPPED)
        visible = (starts[None, :] <= places[:, None]) & (places[:, None] < ends[None, :])
        weights = tl.where(visible, tl.exp(scores - sums[None, :]), 0.0)
        grad_v = tl.dot(weights.to(v.dtype), grads, grad_v, input_precision=PRECISION)
        grad_weights = tl.dot(v, tl.trans(grads), input_precision=PRECISION)
        grad_scores = tl.where(visible, weights * (grad_weights - deltas[None, :]) * slope, 0.0)
        grad_k = tl.dot(grad_scores.to(k.dtype), q, grad_k, input_precision=PRECISION)
    by_key = (batch.to(tl.int64) * keys + places) * KV_HEADS + kv_head
    store_rows(grad_key, by_key * FEATURES, places < keys, features, FEATURES, grad_k * scale)
    store_rows(grad_value, by_key * WIDTH, places < keys, columns, WIDTH, grad_v)
