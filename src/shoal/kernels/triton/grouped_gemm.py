"""Matrix products for all the experts of a layer, in one launch.

Only the GPU knows the groups' sizes, so the grid has room for any. An offset that is out of order
counts as the largest before it, so no row is in two groups.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import (
    device_function,
    dot_precision,
    kernel,
    launch,
    padded,
    strides_in_units,
    tiles,
)
from shoal.kernels.triton.primitives import load_rows, store_rows

# By the bytes of an element. A tile of the result is ROWS × COLUMNS, and takes STEP terms at once.
TILES = {
    2: {"ROWS": 128, "COLUMNS": 128, "STEP": 32, "num_warps": 8, "num_stages": 4},
    4: {"ROWS": 64, "COLUMNS": 64, "STEP": 16, "num_warps": 4, "num_stages": 3},
}


def grouped_matmul(result: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> None:
    groups, depth, width = b.shape
    tile = _constants(a, groups)
    transposed = b.stride(2) != 1 and width != 1
    strides, unit = strides_in_units(a, b.mT if transposed else b)
    slots = len(a) // tile["ROWS"] + groups + 1 if len(a) else 0
    launch(
        _grouped_matmul, slots * tiles(width, tile["COLUMNS"]), result, a, b, offsets, *strides,
        len(a), TRANSPOSED=transposed, UNIT=unit, DEPTH=depth, WIDTH=width, **tile,
    )  # fmt: skip


def grouped_matmul_transposed(result: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> None:
    groups, height, width = result.shape
    tile = _constants(a, groups)
    strides, unit = strides_in_units(a, b)
    programs = groups * tiles(height, tile["ROWS"]) * tiles(width, tile["COLUMNS"])
    launch(
        _grouped_matmul_transposed, programs, result, a, b, offsets, *strides, len(a),
        UNIT=unit, HEIGHT=height, WIDTH=width, **tile,
    )  # fmt: skip


def _constants(a: Tensor, groups: int) -> dict[str, Any]:
    fixed = {"GROUPS": groups, "EDGES": padded(groups + 2), "PRECISION": dot_precision(a.dtype)}
    return fixed | TILES[a.element_size()]


@device_function
def _load_edges(
    offsets: tl.tensor, count: tl.tensor, GROUPS: tl.constexpr, EDGES: tl.constexpr
) -> tl.tensor:
    """The clipped offsets, and then `count`, which ends one more group: the rows after the last."""
    index = tl.arange(0, EDGES)
    edges = tl.load(offsets + index, mask=(index > 0) & (index <= GROUPS), other=0)
    return index, tl.where(index > GROUPS, count, tl.minimum(tl.maximum(edges, 0), count))


@device_function
def _edge(index: tl.tensor, edges: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.max(tl.where(index <= group, edges, 0), 0)


@kernel("offsets")
def _grouped_matmul(
    result: tl.tensor, a: tl.tensor, b: tl.tensor, offsets: tl.tensor,
    a_stride: tl.int64, b_group: tl.int64, b_stride: tl.int64, count: tl.int32,
    TRANSPOSED: tl.constexpr, UNIT: tl.constexpr, DEPTH: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, EDGES: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    slot = tl.program_id(0) // across
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)

    # Group g's tiles take the slots from start // ROWS + g on, which leaves enough for each group.
    # The minimum is the first group whose slots begin after this one.
    index, edges = _load_edges(offsets, count, GROUPS, EDGES)
    group = tl.min(tl.maximum(index, slot - edges // ROWS + 1), 0) - 1
    start, end = _edge(index, edges, group), _edge(index, edges, group + 1)
    first = start + (slot - start // ROWS - group) * ROWS
    rows = first.to(tl.int64) + tl.arange(0, ROWS)
    present = rows < end

    b += group * b_group * UNIT
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, tl.where((first < end) & (group < GROUPS), DEPTH, 0), STEP):
        terms = done + tl.arange(0, STEP)
        left = load_rows(a, rows * a_stride * UNIT, present, terms, DEPTH)
        if TRANSPOSED:
            right = tl.trans(load_rows(b, columns * b_stride * UNIT, columns < WIDTH, terms, DEPTH))
        else:
            right = load_rows(b, terms * b_stride * UNIT, terms < DEPTH, columns, WIDTH)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    store_rows(result, rows * WIDTH, present, columns, WIDTH, total)


@kernel("offsets")
def _grouped_matmul_transposed(
    result: tl.tensor, a: tl.tensor, b: tl.tensor, offsets: tl.tensor,
    a_stride: tl.int64, b_stride: tl.int64, count: tl.int32,
    UNIT: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    GROUPS: tl.constexpr, EDGES: tl.constexpr, PRECISION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    down = (HEIGHT + ROWS - 1) // ROWS
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    group = tl.program_id(0) // (down * across)
    rows = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    index, edges = _load_edges(offsets, count, GROUPS, EDGES)
    start, end = _edge(index, edges, group), _edge(index, edges, group + 1)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, STEP):
        terms = first + tl.arange(0, STEP)
        left = load_rows(a, terms * a_stride * UNIT, terms < end, rows, HEIGHT)
        right = load_rows(b, terms * b_stride * UNIT, terms < end, columns, WIDTH)
        total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
    starts = (group.to(tl.int64) * HEIGHT + rows) * WIDTH
    store_rows(result, starts, rows < HEIGHT, columns, WIDTH, total)
