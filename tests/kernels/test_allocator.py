"""The results of the CPU's kernels: where they lie, and which inputs they may be made from."""

import random
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from shoal import _native
from shoal.kernels import ops

LIKE = torch.empty(0)


def test_blocks_are_aligned_and_apart_and_keep_their_values_when_others_are_released():
    generator, live = random.Random(0), {}
    for step in range(300):
        if live and generator.random() < 0.45:
            del live[generator.choice(list(live))]
        else:
            like = LIKE.to(generator.choice(ops.DTYPES))
            live[step] = ops.empty(like, generator.randrange(17, 900), 1001).fill_(step % 200)
        if step % 50 == 0:
            _native.release_free_blocks()
    spans = sorted((each.data_ptr(), each.nbytes) for each in live.values())
    assert all(start + size <= after for (start, size), (after, _) in pairwise(spans))
    assert not any(start % 64 for start, _ in spans)
    assert all(each.is_contiguous() and (each == step % 200).all() for step, each in live.items())


def test_a_block_reuses_the_gap_that_one_of_its_size_has_left():
    blocks = [ops.empty(LIKE, 300, 577) for _ in range(40)]
    gap = blocks.pop(20).data_ptr()
    assert ops.empty(LIKE, 300, 577).data_ptr() == gap


def test_a_block_that_is_too_large_gives_torchs_error():
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator: can't allocate memory"):
        ops.empty(LIKE, 2**30, 2**30)


def test_a_forked_worker_has_the_live_blocks_and_not_the_free_ones():
    live, address = ops.empty(LIKE, 2**20).fill_(3), ops.empty(LIKE, 2**24).data_ptr() + 2**25

    def look(_):
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [[int(edge, 16) for edge in line.split()[0].split("-")] for line in lines]
        return live[-1].item(), any(begin <= address < end for begin, end in spans)

    options = {"collate_fn": look, "multiprocessing_context": "fork", "timeout": 60}
    assert look(None) == (3, True)
    assert list(DataLoader([0], num_workers=1, **options)) == [(3, False)]


@torch.no_grad()
def test_a_lazily_negated_input_counts_as_negated():
    a, b = torch.ones(3, 1, dtype=torch.complex64).mul(2j).conj().imag, torch.ones(1, 2)
    assert a.is_neg() and torch.equal(ops.matmul(a, b, None), a @ b)
