"""Device functions that several kernels use."""

import triton.language as tl

from shoal.kernels.triton.launcher import device_function


@device_function
def load_rows(
    pointer: tl.tensor, starts: tl.tensor, present: tl.tensor, columns: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """The tile whose rows begin at `starts`, with zeros in absent rows and beyond `width`."""
    mask = present[:, None] & (columns < width)[None, :]
    return tl.load(pointer + starts[:, None] + columns[None, :], mask=mask, other=0.0)


@device_function
def store_rows(
    pointer: tl.tensor,
    starts: tl.tensor,
    present: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    values: tl.tensor,
) -> None:
    mask = present[:, None] & (columns < width)[None, :]
    rounded = values.to(pointer.dtype.element_ty)
    tl.store(pointer + starts[:, None] + columns[None, :], rounded, mask=mask)


@device_function
def capped(scores: tl.tensor, softcap: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """The soft-capped scores, and their derivative."""
    if CAPPED:
        ratio = _tanh(scores / softcap)
        scores = ratio * softcap
        slope = 1.0 - ratio * ratio
    else:
        slope = 1.0
    return scores, slope


@device_function
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near 0 the quotient loses digits, which a cap of 50 would magnify, so a series takes over."""
    decay = tl.exp(-2.0 * tl.abs(x))
    quotient = (1.0 - decay) / (1.0 + decay)
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 0.0625, x + x * square * series, tl.where(x < 0, -quotient, quotient))


@device_function
def finite_shift(largest: tl.tensor) -> tl.tensor:
    """What a softmax subtracts. While every score is -inf, their maximum would give NaN."""
    return tl.where(largest == float("-inf"), 0.0, largest)
