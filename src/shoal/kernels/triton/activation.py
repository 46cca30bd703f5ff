"""SwiGLU and GeGLU. Both activations are x × sigmoid(f(x)), for a polynomial f."""

from typing import Any

import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import (
    device_function,
    kernel,
    launch,
    padded,
    strides_in_units,
    tiles,
)
from shoal.kernels.triton.primitives import load_rows, store_rows

TILE_ELEMENTS = 1024


def gated_activation(result: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    _launch(_gate_forward, (result,), (gate, up), activation)


def gated_activation_backward(
    grad_gate: Tensor, grad_up: Tensor, grad: Tensor, gate: Tensor, up: Tensor, activation: str
) -> None:
    _launch(_gate_backward, (grad_gate, grad_up), (grad, gate, up), activation)


def _launch(
    function: Any, results: tuple[Tensor, ...], inputs: tuple[Tensor, ...], activation: str
) -> None:
    if activation not in ("silu", "gelu_tanh"):
        raise RuntimeError(f"The activation must be 'silu' or 'gelu_tanh', not {activation!r}.")
    count, width = results[0].shape
    columns = min(padded(width), TILE_ELEMENTS)
    rows = TILE_ELEMENTS // columns
    strides, unit = strides_in_units(*inputs)
    launch(
        function, tiles(count, rows) * tiles(width, columns), *results, *inputs, *strides, count,
        GELU=activation == "gelu_tanh", UNIT=unit, WIDTH=width, ROWS=rows, COLUMNS=columns,
    )  # fmt: skip


@device_function
def _tile(WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    across = (WIDTH + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    return rows, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)


@device_function
def _activate(x: tl.tensor, GELU: tl.constexpr) -> tl.tensor:
    """The activation, and its derivative."""
    if GELU:
        # 1 + tanh(u) is 2 sigmoid(2u), and the factor is 2 sqrt(2 / pi).
        inner = 1.5957691216057308 * x * (1.0 + 0.044715 * x * x)
        slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * x * x)
    else:
        inner = x
        slope = 1.0
    sigmoid = 1.0 / (1.0 + tl.exp(-inner))
    return x * sigmoid, sigmoid * (1.0 + x * (1.0 - sigmoid) * slope)


@kernel()
def _gate_forward(
    result: tl.tensor, gate: tl.tensor, up: tl.tensor,
    gate_stride: tl.int64, up_stride: tl.int64, count: tl.int64,
    GELU: tl.constexpr, UNIT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = _tile(WIDTH, ROWS, COLUMNS)
    present = rows < count
    gates = load_rows(gate, rows * gate_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    ups = load_rows(up, rows * up_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    activated, _ = _activate(gates, GELU)
    store_rows(result, rows * WIDTH, present, columns, WIDTH, activated * ups)


@kernel()
def _gate_backward(
    grad_gate: tl.tensor, grad_up: tl.tensor, grad: tl.tensor, gate: tl.tensor, up: tl.tensor,
    grad_stride: tl.int64, gate_stride: tl.int64, up_stride: tl.int64, count: tl.int64,
    GELU: tl.constexpr, UNIT: tl.constexpr,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, columns = _tile(WIDTH, ROWS, COLUMNS)
    present = rows < count
    grads = load_rows(grad, rows * grad_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    gates = load_rows(gate, rows * gate_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    ups = load_rows(up, rows * up_stride * UNIT, present, columns, WIDTH).to(tl.float32)
    activated, slope = _activate(gates, GELU)
    store_rows(grad_gate, rows * WIDTH, present, columns, WIDTH, grads * ups * slope)
    store_rows(grad_up, rows * WIDTH, present, columns, WIDTH, grads * activated)
