"""`Engine.batches` and `Engine.eval_batches`."""

import inspect
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import shoal
from tests.support import ranks, toys

pytestmark = pytest.mark.usefixtures("placement")


class Noisy:
    """Each sample is its index and a draw from each of three generators."""

    def __len__(self):
        return 23

    def __getitem__(self, index):
        return index, random.random(), np.random.rand(), torch.rand(()).item()


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(23))


def global_batches(dataset, size, seed=0, **options):
    """The run's batches, each put together again from the ranks' micro-batches."""

    def collect(rank):
        _, engine = toys.start(seed=seed)
        return [
            [(batch, Noisy()[0]) for batch in micro_batches]
            for micro_batches in engine.batches(dataset, 7, 2, collate_fn=list, **options)
        ]

    return [
        [item for items in itertools.zip_longest(*per_rank) for item in items if item]
        for per_rank in zip(*ranks.run(collect, size), strict=True)
    ]


def indices(batches):
    return [sample[0] for batch in batches for samples, _ in batch for sample in samples]


@pytest.mark.medium
@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["map-style", "stream"])
def test_samples_and_random_numbers_do_not_depend_on_ranks_or_workers(dataset):
    alone = global_batches(dataset, 1, epochs=2)
    assert [[len(samples) for samples, _ in batch] for batch in alone] == 2 * [
        *3 * [[2, 2, 2, 1]],
        [2],
    ]
    first, second = indices(alone[:4]), indices(alone[4:])
    assert sorted(first) == sorted(second) == list(range(23)) != first != second
    draws = [draw for batch in alone for _, draw in batch]
    assert len(set(draws)) == len(draws)
    assert global_batches(dataset, 3, epochs=2) == alone
    assert global_batches(dataset, 5, epochs=2) == alone
    assert (
        global_batches(dataset, 2, epochs=2, num_workers=1 if isinstance(dataset, Stream) else 2)
        == alone
    )
    assert indices(global_batches(dataset, 1, seed=1)) != first
    assert indices(global_batches(dataset, 2, shuffle=False, drop_last=True)) == list(range(21))


@pytest.mark.parametrize("dataset", [Noisy(), Stream()], ids=["map-style", "stream"])
def test_a_call_continues_from_the_previous_one(dataset):
    def collect(rank):
        whole, by_epoch, in_pieces = (toys.start()[1] for _ in range(3))

        def call(engine, epochs):
            return map(list, engine.batches(dataset, 7, 2, epochs=epochs, collate_fn=list))

        expected = list(call(whole, 3))
        assert [*call(by_epoch, 1), *call(by_epoch, 2)] == expected
        pieces = list(itertools.islice(call(in_pieces, 3), 2))
        list(in_pieces.eval_batches(dataset, 4))
        pieces += itertools.islice(call(in_pieces, None), 2)
        assert [*pieces, *call(in_pieces, 3)] == expected

    ranks.run(collect, 2)


def test_length_and_the_users_generator():
    def collect(rank):
        _, engine = toys.start()
        batches, state = engine.batches(range(23), 7, 2, epochs=2), torch.get_rng_state()
        for left in range(8, 0, -1):
            assert len(batches) == left
            micro_batches = next(batches)
            assert len([torch.rand(3) for _ in micro_batches]) == len(micro_batches)
        assert next(batches, None) is None and len(batches) == 8
        assert torch.equal(torch.get_rng_state(), state)

    ranks.run(collect, 2)


@pytest.mark.parametrize("make", [lambda: range(11), lambda: iter(range(11))])
def test_eval_batches_give_each_sample_once(make):
    def collect(rank):
        return [batch.tolist() for batch in toys.start()[1].eval_batches(make(), 3)]

    assert ranks.run(collect, 3) == [[[0, 1, 2], [9, 10]], [[3, 4, 5]], [[6, 7, 8]]]


@pytest.mark.parametrize("dataset", [range(23), Stream()], ids=["map-style", "stream"])
def test_no_loop_pattern_gives_an_empty_epoch(dataset):
    def count(rank):
        _, engine = toys.start()
        for loader in (engine.batches(dataset, 7, 2), engine.eval_batches(dataset, 6)):
            assert [len(list(loader)) for _ in range(3)] == [4, 4, 4]
        for _ in range(3):
            assert len(list(itertools.islice(engine.batches(dataset, 7, 2), 4))) == 4
        list(itertools.islice(engine.batches(dataset, 7, 2, epochs=None), 6))
        assert len(list(engine.batches(dataset, 7, 2))) == 2

    ranks.run(count, 1)


def test_the_warning_about_another_dataset_points_at_the_loop(tmp_path):
    def resume(rank):
        _, engine = toys.start()
        next(engine.batches(range(9), 3, 1)), engine.step()
        engine.save(tmp_path), engine.load(tmp_path)
        with pytest.warns(UserWarning, match="begins a new epoch") as caught:
            next(engine.batches(range(12), 3, 1))
        assert caught[0].lineno == inspect.currentframe().f_lineno - 1

    ranks.run(resume, 1)


def test_zipped_loops_leave_the_generator_alone():
    def loop(rank):
        (_, first), (_, second) = toys.start(), toys.start()
        state = torch.get_rng_state()
        for pair in zip(first.batches(range(6), 3, 1), second.batches(range(6), 3, 1), strict=True):
            for _ in zip(*pair, strict=False):
                torch.rand(())
        assert torch.equal(torch.get_rng_state(), state)

    ranks.run(loop, 2)


def test_ranks_with_different_random_splits():
    def train(rank):
        _, engine = toys.start()
        torch.manual_seed(rank)
        for _ in engine.batches(torch.utils.data.random_split(range(20), [15, 5])[0], 2, 1):
            engine.step()

    assert all("the subset" in str(error) for error in ranks.errors(train, 2))


BAD_CALLS = {
    "batch_size must be": lambda: (range(4), 0, 1),
    "micro_batch_size must be": lambda: (range(4), 2, 0.5),
    "not a DataLoader": lambda: (DataLoader(range(4)), 2, 1),
    "A str is not a dataset": lambda: ("data.txt", 2, 1),
    "no batch in epoch 1": lambda: ([], 2, 1),
    "no batch in epoch 2": lambda: (iter(range(4)), 2, 1),
}


def test_bad_calls():
    def call(rank):
        _, engine = toys.start()
        for words, arguments in BAD_CALLS.items():
            with pytest.raises(shoal.ConfigError, match=words):
                list(engine.batches(*arguments(), epochs=2))

    ranks.run(call, 1)


def test_ranks_with_different_data():
    def train(rank):
        _, engine = toys.start()
        for _ in engine.batches(range(9)[rank::2], 2, 1):
            engine.step()

    for error in ranks.errors(train, 2):
        assert isinstance(error, shoal.MismatchError)
        assert "of 5 samples" in str(error) and "of 4 samples" in str(error)


def test_a_sampler_draws_alike_on_any_ranks_and_after_a_resume_and_epochs_show(tmp_path):
    def read(rank, until=None):
        torch.manual_seed(rank)
        _, engine = toys.start()
        engine.load(tmp_path)
        sampler, seen = WeightedRandomSampler([0, 1, 0, 5, 5, 5], 10), []
        for batch in engine.batches(range(6), 4, 1, epochs=2, sampler=sampler):
            ours = torch.zeros(6)
            for index in batch:
                ours[index] += 1
            seen.append((batch.epoch, batch.ends_epoch, engine.all_reduce(ours, "sum").tolist()))
            if engine.step().step == until:
                engine.save(tmp_path)
                break
        return seen

    (expected,) = ranks.run(read, 1)
    assert [each[:2] for each in expected] == [(e, n == 2) for e in range(2) for n in range(3)]
    assert [sum(counts) for *_, counts in expected] == [4, 4, 2] * 2
    assert not any(counts[0] or counts[2] for *_, counts in expected)
    assert [each[2] for each in expected[:3]] != [each[2] for each in expected[3:]]
    assert ranks.run(lambda rank: read(rank, 2), 2)[1] + ranks.run(read, 3)[2] == expected
