"""The step's passes over flat tensors on an NVIDIA GPU, in Triton: `csrc/kernels/` for the CPU.

Torch's own operators take twice the traffic, and several launches for each parameter. Here one
launch serves many tensors: a *table* has a row for each, with its first program, its length and the
addresses of its arrays.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal._native import NORM_BLOCK, STATE_BLOCK
from shoal.system.transfers import upload

_TILE, _TILES = 2048, 4  # A program's elements at once, and how many times it takes so many.
_ROWS = 256  # The most in a table.
_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}
_TYPES |= {torch.float32: tl.float32, torch.float64: tl.float64, torch.uint8: tl.uint8}


def accumulate(
    total: Tensor, values: Tensor, scale: float, factor: Tensor | None, fresh: bool
) -> None:
    """As `flat_ops.accumulate`. The two have their elements in the same order in memory."""
    programs = triton.cdiv(total.numel(), _TILE)
    _launch(_accumulate, programs, total, values, factor, scale, total.numel(), fresh, _TILE)


def square_blocks(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Writes the sums of squares of each first tensor's norm blocks into the second, of float64."""
    for dtype in {values.dtype for values, _ in pairs}:
        rows = [pair for pair in pairs if pair[0].dtype == dtype]
        _launch_tables(_square_blocks, rows, _TYPES[dtype], NORM_BLOCK)


def adam(
    rows: Sequence[Sequence[Tensor]], scale: float, seeds: Sequence[int] = (), **settings: Any
) -> None:
    """A row has master weights, weights, the gradient, the state, and then any 8-bit state's tops.

    All rows have the same dtypes. Narrow state needs a seed for each.
    """
    lr, decay, beta1, beta2 = (settings[name] for name in ("lr", "weight_decay", "beta1", "beta2"))
    decay, l2 = (decay, 0.0) if settings["decoupled"] else (0.0, decay)
    bias1, bias2 = (1 - beta ** settings["step"] for beta in (beta1, beta2))
    numbers = scale, l2, 1 - lr * decay, beta1, beta2, lr / bias1, 1 / bias2**0.5, settings["eps"]
    master, weight, _, state, *_ = rows[0]
    arrays = sum(each.dtype == state.dtype for each in rows[0][3:])
    table = [[*row, seed] for row, seed in zip(rows, seeds or [0] * len(rows), strict=True)]
    types = (_TYPES[each.dtype] for each in (master, weight, state))
    _launch_tables(_adam, table, *numbers, *types, arrays, STATE_BLOCK)


def _launch_tables(kernel: Any, rows: Sequence[Sequence[Any]], *args: Any) -> None:
    for start in range(0, len(rows), _ROWS):
        table, programs = [], 0
        for row in rows[start : start + _ROWS]:
            entries = (each if isinstance(each, int) else each.data_ptr() for each in row)
            table.append([programs, row[0].numel(), *entries])
            programs += triton.cdiv(row[0].numel(), _TILE * _TILES)
        sent = upload(torch.tensor(table, device="cpu"), rows[0][0].device)
        _launch(kernel, programs, sent, len(table), *args, len(table[0]), _ROWS, _TILE, _TILES)


def _launch(kernel: Any, programs: int, first: Tensor, *args: Any) -> None:
    if programs:
        with torch.cuda.device_of(first):
            kernel[(programs,)](first, *args, num_warps=8, enable_fp_fusion=False)


@triton.jit(do_not_specialize=["factor"])
def _accumulate(
    total: tl.tensor,
    values: tl.tensor,
    factor: tl.tensor,
    scale: tl.float64,
    length: tl.int64,
    FRESH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    DTYPE: tl.constexpr = total.dtype.element_ty
    addend = tl.load(values + at, at < length).to(DTYPE)
    if factor is None:
        addend *= tl.cast(scale, DTYPE)
    else:
        product = tl.cast(scale * tl.load(factor).to(tl.float64), DTYPE)
        addend = tl.where(product != 0, addend * product, 0)
    if not FRESH:
        addend += tl.load(total + at, at < length)
    tl.store(total + at, addend, at < length)


@triton.jit
def _find_row(
    table: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> tl.tuple:
    """The addresses of this program's arrays, their length, and its number among their programs."""
    numbers = tl.arange(0, ROWS)
    firsts = tl.load(table + numbers * WIDTH, numbers < rows, other=1 << 40)
    row = table + (tl.sum((firsts <= tl.program_id(0)).to(tl.int32)) - 1) * WIDTH
    return row + 2, tl.load(row + 1), tl.program_id(0) - tl.load(row)


@triton.jit(do_not_specialize=["rows"])
def _square_blocks(
    table: tl.tensor,
    rows: tl.int32,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    arrays, length, number = _find_row(table, rows, WIDTH, ROWS)
    blocks = number * (TILE * TILES // BLOCK) + tl.arange(0, TILE * TILES // BLOCK)
    at = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(tl.load(arrays).to(tl.pointer_type(DTYPE)) + at, at < length, other=0)
    wide = values.to(tl.float64)
    squares = tl.load(arrays + 1).to(tl.pointer_type(tl.float64))
    tl.store(squares + blocks, tl.sum(wide * wide, 1), blocks * BLOCK < length)


@triton.jit
def _widen(
    arrays: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    NUMBER: tl.constexpr,
    STATE: tl.constexpr,
    ARRAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Loads one of the state arrays. `state_formats.py` defines this and the next."""
    values = tl.load(tl.load(arrays + 3 + NUMBER).to(tl.pointer_type(STATE)) + at, at < length, 0)
    if tl.uint8 == STATE:
        HIGHEST: tl.constexpr = 255 if NUMBER else 127
        tops = tl.load(arrays + 3 + ARRAYS + NUMBER).to(tl.pointer_type(tl.int16))
        top = tl.load(tops + at // BLOCK, at < length, 0).to(tl.int32)
        code = values.to(tl.int32) & HIGHEST
        bits = ((values.to(tl.int32) - code) << 24) | ((code + top - HIGHEST) << 20)
        values = tl.where(code != 0, bits, 0).to(tl.float32, bitcast=True)
    elif tl.bfloat16 == STATE:
        values = values.to(tl.float32)
    return values


@triton.jit
def _narrow(
    values: tl.tensor,
    arrays: tl.tensor,
    at: tl.tensor,
    length: tl.tensor,
    seed: tl.tensor,
    NUMBER: tl.constexpr,
    STATE: tl.constexpr,
    ARRAYS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`at` has a row for each block."""
    address, mask = tl.load(arrays + 3 + NUMBER), at < length
    if values.dtype == STATE:
        tl.store(address.to(tl.pointer_type(STATE)) + at, values, mask)
    else:
        x = (seed + at).to(tl.uint32)
        x = (x ^ (x >> 16)) * 0x7FEB352D
        x = (x ^ (x >> 15)) * 0x846CA68B
        x = x ^ (x >> 16)
        random = (x >> 16 if NUMBER else x & 0xFFFF).to(tl.int32)
        bits = values.to(tl.int32, bitcast=True)
        if tl.bfloat16 == STATE:
            codes = ((bits + random) >> 16).to(tl.int16)
            tl.store(address.to(tl.pointer_type(tl.int16)) + at, codes, mask)
        else:
            size = tl.where(mask, bits & 0x7FFFFFFF, 0)
            top, first = (tl.max(size, 1) + 0xFFFFF) >> 20, tl.min(at, 1)
            tops = tl.load(arrays + 3 + ARRAYS + NUMBER).to(tl.pointer_type(tl.int16))
            tl.store(tops + first // BLOCK, top.to(tl.int16), first < length)
            code = ((size + (random << 4)) >> 20) - top[:, None]
            if NUMBER:
                code = tl.maximum(code + 255, 1)
            else:
                code = tl.maximum(code + 127, 0) | ((bits >> 24) & 128)
            codes = tl.where(size != 0, code, 0).to(tl.uint8)
            tl.store(address.to(tl.pointer_type(tl.uint8)) + at, codes, mask)


@triton.jit(do_not_specialize=["rows"])
def _adam(
    table: tl.tensor,
    rows: tl.int32,
    scale: tl.float64,
    l2: tl.float64,
    decay: tl.float64,
    beta1: tl.float64,
    beta2: tl.float64,
    step_size: tl.float64,
    correction: tl.float64,
    eps: tl.float64,
    DTYPE: tl.constexpr,
    WEIGHT: tl.constexpr,
    STATE: tl.constexpr,
    ARRAYS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """It has the operations of the CPU's kernel, in the same order, and so the same bits."""
    arrays, length, number = _find_row(table, rows, WIDTH, ROWS)
    masters = tl.load(arrays).to(tl.pointer_type(DTYPE))
    weights = tl.load(arrays + 1).to(tl.pointer_type(WEIGHT))
    gradients = tl.load(arrays + 2).to(tl.pointer_type(DTYPE))
    seed = tl.load(arrays + WIDTH - 3)
    within = tl.arange(0, TILE // BLOCK)[:, None] * BLOCK + tl.arange(0, BLOCK)
    for tile in tl.static_range(TILES):
        at = (number * TILES + tile) * TILE + within
        mask = at < length
        master, gradient = tl.load(masters + at, mask), tl.load(gradients + at, mask)
        mean = _widen(arrays, at, length, 0, STATE, ARRAYS, BLOCK)
        square = _widen(arrays, at, length, 1, STATE, ARRAYS, BLOCK)
        gradient = tl.cast(scale, DTYPE) * gradient + tl.cast(l2, DTYPE) * master
        mean += tl.cast(1 - beta1, DTYPE) * (gradient - mean)
        square = tl.cast(beta2, DTYPE) * square + tl.cast(1 - beta2, DTYPE) * gradient * gradient
        if tl.uint8 == STATE:  # Other threads read the tops that are about to change.
            tl.debug_barrier()
        _narrow(mean, arrays, at, length, seed, 0, STATE, ARRAYS, BLOCK)
        _narrow(square, arrays, at, length, seed, 1, STATE, ARRAYS, BLOCK)
        if ARRAYS > 2:  # AMSGrad.
            most = _widen(arrays, at, length, 2, STATE, ARRAYS, BLOCK)
            square = tl.where(square > most, square, most)
            if tl.uint8 == STATE:
                tl.debug_barrier()
            _narrow(square, arrays, at, length, seed, 2, STATE, ARRAYS, BLOCK)
        # In fp32, Triton's plain root and quotient are approximate.
        root = tl.sqrt_rn(square) if DTYPE.is_fp32() else tl.sqrt(square)
        above = tl.cast(step_size, DTYPE) * mean
        below = root * tl.cast(correction, DTYPE) + tl.cast(eps, DTYPE)
        change = tl.div_rn(above, below) if DTYPE.is_fp32() else above / below
        master = tl.cast(decay, DTYPE) * master - change
        tl.store(masters + at, master, mask)
        if WEIGHT != DTYPE:
            tl.store(weights + at, master.to(WEIGHT), mask)
