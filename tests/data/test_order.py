"""The shuffle of large datasets, and micro-batches of equal length."""

import itertools
import tracemalloc

import pytest
import torch

import shoal
from shoal.data import loader
from shoal.data.order import Permutation
from tests.support import ranks, toys


@pytest.mark.parametrize("size", [1, 2, 17, 1000, 4097])
def test_a_computed_shuffle_has_each_sample_once(size):
    order = Permutation(size, seed=3)
    assert sorted(order[:].tolist()) == list(range(size))
    assert order[size // 2 : size + 5].equal(order[:][size // 2 :])


def test_a_computed_shuffle_is_even_and_never_changes():
    """Checkpoints depend on its order."""
    assert Permutation(10**8, seed=1)[:3].tolist() == [89699104, 2620899, 76592495]
    size = 1 << 16
    order, other = (Permutation(size, seed)[:].double() for seed in (1, 2))
    table = torch.stack([torch.arange(size), order, order.roll(1), order.roll(256), other])
    assert (torch.corrcoef(table) - torch.eye(5)).abs().max() < 0.02


def test_a_hundred_billion_samples_need_no_table():
    def work(rank):
        _, engine = toys.start()
        tracemalloc.start()
        (batch,) = next(engine.batches(range(10**11), 8, 8))
        assert len(set(batch.tolist())) == 8 and batch.max() > 10**10
        return tracemalloc.get_traced_memory()[1]

    assert ranks.run(work, 1)[0] < 10**7


@pytest.mark.parametrize("saved_limit", [10**6, 10], ids=["table", "computed"])
def test_an_epoch_resumes_in_the_order_that_it_began_with(tmp_path, saved_limit):
    """Earlier releases made a table of any size."""

    def work(limit, steps, resumes):
        loader.TABLE_LIMIT, seen = limit, []
        model, engine = toys.start()
        if resumes:
            engine.load(tmp_path)
        for (batch,) in itertools.islice(engine.batches(range(40), 4, 4), steps):
            seen += batch.tolist()
            toys.take_step(model, engine)
        engine.save(tmp_path)
        return seen

    (before,) = ranks.run(lambda _: work(saved_limit, 3, False), 1)
    (after,) = ranks.run(lambda _: work(10, None, True), 1)
    assert len(before) == 12 and sorted(before + after) == list(range(40))


def test_lengths_even_out_micro_batches_and_leave_the_steps_as_they_are():
    lengths = [50, 49, 48, 1, 2, 3, 7, 8, 9]

    def work(rank):
        _, engine = toys.start()
        with pytest.raises(shoal.ConfigError, match="a number for each sample"):
            engine.batches(range(9), 6, 2, lengths=lengths[1:])
        batches = engine.batches(range(9), 6, 2, shuffle=False, lengths=lengths, collate_fn=list)
        return [list(micro_batches) for micro_batches in batches]

    assert ranks.run(work, 2) == [[[[0, 3], [2, 5]], [[6, 8]]], [[[1, 4]], [[7]]]]
