"""Seeding, and the ways in which a `PipelineModule` divides its layers."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from shoal.data.seeds import seed_generators


class _Cut(NamedTuple):
    bounds: tuple[int, ...]
    heaviest: float = 0
    lightest: float = math.inf

    def extended(self, stop: int, weight: float) -> "_Cut":
        return _Cut((*self.bounds, stop), max(self.heaviest, weight), min(self.lightest, weight))


def set_random_seed(seed: int) -> None:
    seed_generators(seed % (1 << 63))


def partition_uniform(num_items: int, num_parts: int) -> list[int]:
    """The bounds of the parts. The first ones take the remainder."""
    least, extras = divmod(num_items, num_parts)
    return [least * part + min(part, extras) for part in range(num_parts + 1)]


def partition_balanced(weights: Sequence[float], num_parts: int) -> list[int]:
    """The bounds of parts whose weights differ little.

    They are DeepSpeed's, and not the best, as a layer's first weights depend on its stage. Each
    prefix keeps only its most even cut, and among equals the one whose last part is shortest.
    """
    if len(weights) <= num_parts:
        return partition_uniform(len(weights), num_parts)
    sums, cuts = [0, *accumulate(weights)], {0: _Cut((0,))}  # By the length of the prefix.
    for parts in range(1, num_parts + 1):
        cuts = {
            stop: min(
                (
                    cuts[at].extended(stop, sums[stop] - sums[at])
                    for at in reversed(cuts)
                    if at < stop
                ),
                key=lambda cut: cut.heaviest - cut.lightest,
            )
            for stop in range(parts, len(sums))
        }
    return list(cuts[len(weights)].bounds)
