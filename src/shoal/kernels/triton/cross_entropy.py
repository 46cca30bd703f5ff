"""Log-probabilities of targets. A program reads its row once, and once more for the gradient."""

import triton.language as tl
from torch import Tensor

from shoal.kernels.triton.launcher import kernel, launch, padded, strides_in_units
from shoal.kernels.triton.primitives import capped, finite_shift


def cross_entropy_(
    result: Tensor,
    logits: Tensor,
    targets: Tensor,
    scale: float,
    softcap: float,
    differentiate: bool,
) -> None:
    rows, classes = logits.shape
    # At least 8 columns a thread. With fewer, two threads could hold the same logit, and one could
    # read it after the other has replaced it.
    columns = min(padded(classes, 2048), 4096)
    strides, unit = strides_in_units(logits)
    launch(
        _cross_entropy, rows, result, logits, targets, *strides, scale, softcap,
        CAPPED=bool(softcap), DIFFERENTIATE=differentiate, UNIT=unit, CLASSES=classes,
        COLUMNS=columns, num_warps=8,
    )  # fmt: skip


@kernel("targets")
def _cross_entropy(
    result: tl.tensor, logits: tl.tensor, targets: tl.tensor,
    stride: tl.int64, scale: tl.float32, softcap: tl.float32,
    CAPPED: tl.constexpr, DIFFERENTIATE: tl.constexpr, UNIT: tl.constexpr,
    CLASSES: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row * stride * UNIT
    target = tl.load(targets + row)
    valid = (target >= 0) & (target < CLASSES)
    target = tl.where(valid, target, -1).to(tl.int32)

    largest = tl.full((), float("-inf"), tl.float32)
    sums = tl.zeros((COLUMNS,), tl.float32)
    chosen = tl.zeros((COLUMNS,), tl.float32)
    for first in range(0, CLASSES, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        raw = tl.load(logits + columns, mask=columns < CLASSES, other=0.0).to(tl.float32)
        scores, slope = capped(raw * scale, softcap, CAPPED)
        scores = tl.where(columns < CLASSES, scores, float("-inf"))
        chosen = tl.where(columns == target, scores, chosen)
        previous = largest
        largest = tl.maximum(largest, tl.max(scores, 0))
        shift = finite_shift(largest)
        sums = sums * tl.exp(previous - shift) + tl.exp(scores - shift)
    log_total = tl.where(valid, tl.log(tl.sum(sums, 0)), float("nan"))
    tl.store(result + row, tl.sum(chosen, 0) - largest - log_total)

    if DIFFERENTIATE:
        for first in range(0, CLASSES, COLUMNS):
            columns = first + tl.arange(0, COLUMNS)
            raw = tl.load(logits + columns, mask=columns < CLASSES, other=0.0).to(tl.float32)
            scores, slope = capped(raw * scale, softcap, CAPPED)
            grads = tl.where(columns == target, 1.0, 0.0) - tl.exp(scores - largest - log_total)
            rounded = (grads * (slope * scale)).to(logits.dtype.element_ty)
            tl.store(logits + columns, rounded, mask=columns < CLASSES)
