"""When the heap is moved to huge pages."""

import torch

from shoal.system import heap
from tests.support import ranks


def test_only_training_that_takes_much_memory_pays_for_huge_pages():
    def run(rank):
        moves, tuner, counts, kept = [], heap.HeapTuner(), [], []
        heap._use_huge_pages, heap._TUNED_BY_USER = lambda: moves.append(1), False
        for elements in (0, 1000, 32 << 20, 0):
            kept.append(torch.ones(elements))
            tuner.prepare_for_step()
            counts.append(len(moves))
        return counts

    assert ranks.run(run, 1) == [[0, 0, 1, 2]]
