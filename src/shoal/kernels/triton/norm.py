"""RMSNorm. A program holds whole rows in registers."""

import torch
import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import kernel, launch, padded, strides_in_units, tiles
from shoal.kernels.triton.primitives import load_rows, store_rows

# Of the weight's gradient. A fixed number, so that the bits do not depend on the GPU's size.
PARTIAL_SUMS = 256


def rms_norm(result: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    _normalize(result, None, x, None, weight, eps, offset)


def add_rms_norm(
    result: Tensor,
    total: Tensor,
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
) -> None:
    _normalize(result, total, x, residual, weight, eps, offset)


def rms_norm_backward(
    grad_x: Tensor,
    grad_weight: Tensor,
    grad: Tensor,
    grad_residual: Tensor | None,
    x: Tensor,
    weight: Tensor,
    eps: float,
    offset: float,
) -> None:
    rows, width = x.shape
    tile = _tile(width)
    programs = min(tiles(rows, tile["ROWS"]), PARTIAL_SUMS)
    partial_sums = x.new_empty(programs, width, dtype=torch.float32)
    strides, unit = strides_in_units(grad, grad if grad_residual is None else grad_residual, x)
    tensors = grad_x, partial_sums, grad, grad_residual, x, _aligned(weight)
    launch(_norm_backward, programs, *tensors, *strides, rows, eps, offset, UNIT=unit, **tile)
    grad_weight.copy_(partial_sums.sum(0))


def _normalize(
    result: Tensor,
    total: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    eps: float,
    offset: float,
) -> None:
    rows, width = x.shape
    tile = _tile(width)
    strides, unit = strides_in_units(x, x if residual is None else residual)
    tensors = result, total, x, residual, _aligned(weight)
    programs = tiles(rows, tile["ROWS"])
    launch(_norm_forward, programs, *tensors, *strides, rows, eps, offset, UNIT=unit, **tile)


def _tile(width: int) -> dict[str, int]:
    columns = padded(width)
    warps = min(max(columns // 512, 4), 16)
    return {"WIDTH": width, "ROWS": max(2048 // columns, 1), "COLUMNS": columns, "num_warps": warps}


def _aligned(weight: Tensor) -> Tensor:
    """Alignment decides which thread sums what, and a weight's may depend on the sharding."""
    return weight.clone() if weight.data_ptr() % 16 else weight


@kernel()
def _norm_forward(
    result: tl.tensor, total: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor,
    x_stride: tl.int64, residual_stride: tl.int64,
    count: tl.int64, eps: tl.float32, offset: tl.float32,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = rows < count
    columns = tl.arange(0, COLUMNS)
    values = load_rows(x, rows * x_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    if residual is not None:
        added = load_rows(residual, rows * residual_stride * UNIT, present, columns, WIDTH)
        rounded = (values + added.to(tl.float32)).to(added.dtype)
        store_rows(total, rows * WIDTH, present, columns, WIDTH, rounded)
        values = rounded.to(tl.float32)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    inverse_rms = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)
    normalized = values * inverse_rms[:, None]
    store_rows(result, rows * WIDTH, present, columns, WIDTH, normalized * gain[None, :])


@kernel()
def _norm_backward(
    grad_x: tl.tensor, partial_sums: tl.tensor,
    grad: tl.tensor, grad_residual: tl.tensor, x: tl.tensor, weight: tl.tensor,
    grad_stride: tl.int64, residual_stride: tl.int64, x_stride: tl.int64,
    count: tl.int64, eps: tl.float32, offset: tl.float32,
    UNIT: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, mask=columns < WIDTH, other=0.0).to(tl.float32) + offset
    grad_gain = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(program * ROWS, count, tl.num_programs(0).to(tl.int64) * ROWS):
        rows = first + tl.arange(0, ROWS).to(tl.int64)
        present = rows < count
        values = load_rows(x, rows * x_stride * UNIT, present, columns, WIDTH).to(tl.float32)
        grads = load_rows(grad, rows * grad_stride * UNIT, present, columns, WIDTH).to(tl.float32)
        # An absent row would add NaN to the weight's gradient if `eps` is 0.
        inverse_rms = tl.where(present, tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps), 0.0)
        normalized = values * inverse_rms[:, None]
        grad_gain += grads * normalized
        grads *= gain[None, :]
        along = tl.sum(grads * normalized, 1) / WIDTH
        grads = (grads - normalized * along[:, None]) * inverse_rms[:, None]
        if grad_residual is not None:
            starts = rows * residual_stride * UNIT
            grads += load_rows(grad_residual, starts, present, columns, WIDTH).to(tl.float32)
        store_rows(grad_x, rows * WIDTH, present, columns, WIDTH, grads)
    tl.store(partial_sums + program * WIDTH + columns, tl.sum(grad_gain, 0), mask=columns < WIDTH)
