"""The order of an epoch's samples, and how a batch is dealt to micro-batches."""

import heapq
from collections.abc import Sequence

import numpy as np
import torch

from shoal.data.seeds import derive_seed

TABLE_LIMIT = 1 << 20  # Samples. A larger table takes too long to make, and too much memory.
_ROUNDS = 8


class Permutation:
    """A shuffle of `range(size)` that computes any part of itself.

    A Feistel network permutes the numbers of an even count of bits. It is applied again to each
    result that is out of range (cycle walking; Black and Rogaway, 2002). Checkpoints depend on it.
    """

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._bits = size, ((size - 1).bit_length() + 1) // 2
        self._keys = [np.uint64(derive_seed(seed, "round", number)) for number in range(_ROUNDS)]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, places: slice) -> torch.Tensor:
        values = self._permute(np.arange(*places.indices(self._size), dtype=np.uint64))
        while (is_outside := values >= self._size).any():
            values[is_outside] = self._permute(values[is_outside])
        return torch.from_numpy(values.astype(np.int64))

    def _permute(self, values: np.ndarray) -> np.ndarray:
        bits, mask = np.uint64(self._bits), np.uint64((1 << self._bits) - 1)
        left, right = values >> bits, values & mask
        for key in self._keys:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)  # SplitMix64's multipliers.
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> np.uint64(32) & mask)
        permuted: np.ndarray = left << bits | right
        return permuted


def balance(lengths: Sequence[int], sizes: Sequence[int]) -> list[list[int]]:
    """Deals the indices of `lengths` to groups of at most these sizes, with about equal totals.

    The longest that is left goes to the group with the least. Each group is in ascending order.
    """
    groups: list[list[int]] = [[] for _ in sizes]
    totals = [(0, number) for number in range(len(sizes))]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        total, number = heapq.heappop(totals)
        groups[number].append(index)
        if len(groups[number]) < sizes[number]:
            heapq.heappush(totals, (total + lengths[index], number))
    return [sorted(group) for group in groups]
