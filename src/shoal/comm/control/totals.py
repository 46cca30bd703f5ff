"""Exact sums and comparisons over the ranks, in one all-reduce of a fixed size.

A sum is kept as a *fixed-point* Python integer, with a bit for every power of two that a float can
hold. Adding those never rounds, so the result does not depend on how the terms are divided among
the ranks. The integers travel as 32-bit digits in 64-bit words, which leaves room for the carries.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from shoal.comm.control.channel import Channel

_POINT = 1074 + 53  # The bits after the point: those of the least float, and `frexp`'s mantissa.
_FINITE = _POINT + 1024 + 64  # Above these bits, two counters hold the terms that are not finite.
_POSITIVE, _NEGATIVE = 1 << _FINITE, 1 << _FINITE + 48
_DIGITS = (_FINITE + 96) // 32 + 1
_MODULUS = 1 << 32 * _DIGITS
_EXACT_TERMS = 1 << 26  # So many halves of mantissas add up exactly in a float.


class Totals(NamedTuple):
    agreed: set[str]  # The names of the facts that are equal on all ranks.
    sums: dict[str, float]  # Each is rounded once.


def all_reduce(channel: Channel, facts: Mapping[str, object], sums: Mapping[str, int]) -> Totals:
    """Compares `facts` by their `repr`, and adds up `sums`, which `fixed_sum` has made."""
    digests = [xxhash.xxh3_64_digest(ascii(fact).encode()) for fact in facts.values()]
    numbers = [(value % _MODULUS).to_bytes(4 * _DIGITS, "little") for value in sums.values()]
    ours = np.frombuffer(b"".join([*digests, *numbers]), "<u4").astype(np.int64)
    total, split = channel.sum(ours), 2 * len(facts)
    are_equal = (total[:split] == ours[:split] * channel.size).reshape(-1, 2).all(1)
    agreed = {name for name, is_equal in zip(facts, are_equal, strict=True) if is_equal}
    rows = total[split:].reshape(-1, _DIGITS)
    return Totals(agreed, {name: _round(row) for name, row in zip(sums, rows, strict=True)})


def fixed_sum(terms: Iterable[float]) -> int:
    return sum(map(_fix, terms))


def fixed_sum_of_array(terms: NDArray[np.float64]) -> int:
    """Like `fixed_sum`, for millions. Those with one exponent are added by NumPy."""
    if len(terms) > _EXACT_TERMS:
        return sum(map(fixed_sum_of_array, np.array_split(terms, 2)))
    if not (is_finite := np.isfinite(terms)).all():
        return fixed_sum(np.unique(terms[~is_finite]).tolist())
    mantissas, exponents = np.frexp(terms)
    least = int(exponents.min(initial=0))
    low, high = np.modf(mantissas * 2.0**26)
    highs, lows = (np.bincount(exponents - least, half).tolist() for half in (high, low * 2.0**27))
    by_exponent = enumerate(zip(highs, lows, strict=True), _POINT - 53 + least)
    return sum(((int(a) << 27) + int(b)) << shift for shift, (a, b) in by_exponent if a or b)


def _fix(value: float) -> int:
    if not math.isfinite(value):
        return _POSITIVE * (value != -math.inf) + _NEGATIVE * (value != math.inf)
    numerator, denominator = value.as_integer_ratio()
    return numerator << _POINT + 1 - denominator.bit_length()


def _round(digits: NDArray[np.int64]) -> float:
    low, carries = (
        int.from_bytes(half.astype("<u4").tobytes(), "little") for half in (digits, digits >> 32)
    )
    return as_float(low + (carries << 32))


def as_float(total: int) -> float:
    """Rounds a sum of results of `fixed_sum`."""
    half = _POSITIVE // 2
    counters, finite = divmod((total + half) % _MODULUS, _POSITIVE)
    negatives, positives = divmod(counters, _NEGATIVE // _POSITIVE)
    if counters:
        return math.nan if positives and negatives else math.inf if positives else -math.inf
    try:
        return (finite - half) / (1 << _POINT)
    except OverflowError:
        return math.inf if finite > half else -math.inf
