"""Every sample of an iterable dataset is used once, however the dataset splits itself."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

import shoal
from tests.support import ranks, toys

DATA = toys.sentences(41)


@dataclass
class Stream(IterableDataset):
    by_rank: bool = False
    by_worker: bool = False
    samples: object = range(len(DATA))

    def __iter__(self):
        samples, worker = iter(self.samples), get_worker_info()
        if self.by_rank:
            samples = itertools.islice(samples, self.rank, None, self.ranks)
        if self.by_worker and worker:
            samples = itertools.islice(samples, worker.id, None, worker.num_workers)
        return samples

    def on(self, engine):
        self.rank, self.ranks = engine.rank, engine.world_size
        return self


SPLITS = [(False, False, 0), (False, False, 2), (True, False, 0), (True, False, 2)]
SPLITS += [(False, True, 2), (True, True, 2)]


def numbers(micro_batches):
    return [number for batch in micro_batches for number in batch.tolist()]


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("size", [2, 1, 3])
def test_training_is_that_of_one_process(placement, size):
    def train(rank):
        results = []
        for by_rank, by_worker, workers in SPLITS:
            model, engine = toys.start()
            stream = Stream(by_rank, by_worker, DATA).on(engine)
            for micro_batches in engine.batches(stream, 10, 3, shuffle=False, num_workers=workers):
                for batch in micro_batches:
                    engine.backward(model(batch))
                engine.step()
            results.append(engine.state_dict())
        return results

    expected = toys.Training(data=DATA, micro_batch_size=10).with_torch().weights
    for weights in ranks.run(train, size, 120)[0]:
        torch.testing.assert_close(weights, expected, atol=1e-5, rtol=0)


@pytest.mark.medium
def test_shuffled_epochs_and_evaluation_have_each_sample_once():
    def collect(rank):
        epochs = []
        for by_rank, by_worker, workers in SPLITS:
            engine = toys.start()[1]
            stream = Stream(by_rank, by_worker).on(engine)
            batches = engine.batches(stream, 8, 3, epochs=2, num_workers=workers)
            steps = list(map(numbers, batches))
            epochs += [list(itertools.chain(*part)) for part in (steps[:6], steps[6:])]
            epochs.append(numbers(engine.eval_batches(stream, 4, num_workers=workers)))
        return epochs

    for per_rank in zip(*ranks.run(collect, 3, 120), strict=True):
        assert sorted(itertools.chain(*per_rank)) == list(range(len(DATA)))


def test_streams_of_very_different_lengths_fill_their_batches_and_resume(tmp_path):
    def collect(rank):
        def steps(engine):
            ours = iter([range(3), range(0), range(100, 140)][rank])
            return (numbers(each) for each in engine.batches(ours, 8, 2) if engine.step())

        whole, stopped, resumed = (toys.start()[1] for _ in range(3))
        first = list(itertools.islice(steps(stopped), 2))
        stopped.save(tmp_path)
        resumed.load(tmp_path)
        expected = list(steps(whole))
        assert [*first, *steps(resumed)] == expected
        return expected

    steps = [list(itertools.chain(*each)) for each in zip(*ranks.run(collect, 3), strict=True)]
    assert list(map(len, steps)) == [8, 8, 8, 8, 8, 3]
    assert sorted(itertools.chain(*steps)) == [*range(3), *range(100, 140)]

    def on_fewer(rank):
        engine = toys.start()[1]
        engine.load(tmp_path)
        with pytest.raises(shoal.ConfigError, match=r"among 3 ranks.*now split among 2 ranks"):
            next(engine.batches(iter(range(rank, 43, 2)), 8, 2))

    ranks.run(on_fewer, 2)


class Overlapping(IterableDataset):
    def __iter__(self):
        return iter(range(5 * get_worker_info().id, 5 * get_worker_info().id + 8))


def test_streams_that_overlap_are_refused_and_duplicates_in_the_data_are_not():
    def read(rank):
        def count(samples, **options):
            batches = toys.start()[1].batches(samples, 512, 256, **options)
            return sum(len(numbers(each)) for each in batches)

        engine = toys.start()[1]
        with pytest.raises(shoal.ConfigError, match=r"ranks read different streams.*overlap"):
            next(engine.batches(iter(range(4 * rank, 4 * rank + 6)), 2, 1))
        with pytest.raises(shoal.ConfigError, match="ranks read different streams"):
            count(iter(range(4000 * rank, 4000 * rank + 6000)))
        with pytest.raises(shoal.ConfigError, match="workers read different streams"):
            count(Overlapping(), num_workers=2)
        drawn = torch.randint(3000, (6000,), generator=torch.Generator().manual_seed(0)).tolist()
        return count(iter(drawn[rank::2]))

    assert sum(ranks.run(read, 2)) == 6000


@pytest.mark.parametrize("kind", ["map-style", "stream"])
def test_ranks_with_other_samples_in_what_should_be_the_whole_dataset(kind):
    def train(rank):
        engine = toys.start()[1]
        samples = [*range(40), *range(100 + rank, 140, 2)]
        for _ in engine.batches(
            samples if kind == "map-style" else iter(samples), 8, 2, shuffle=False
        ):
            engine.step()

    for error in ranks.errors(train, 2):
        assert isinstance(error, shoal.MismatchError) and "different samples" in str(error)


def test_the_ranks_of_a_replica_need_one_stream():
    def read(rank):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2))
        config = shoal.Config(tensor_parallel=2, tp_plan={"0": "colwise_gather_output"})
        engine = shoal.Engine(model, config=config)
        with pytest.raises(shoal.ConfigError, match=r"mesh"):
            next(engine.batches(iter(range(dist.get_rank(), 20, 4)), 4, 2))
        return [
            n for each in engine.batches(iter(range(rank // 2, 20, 2)), 4, 2) for n in numbers(each)
        ]

    first, partner, second, _ = ranks.run(read, 4)
    assert first == partner and sorted(first + second) == list(range(20))


@dataclass
class Augmented(IterableDataset):
    """With a generator of its own, so that no two readers get the same samples."""

    labels: list

    def __iter__(self):
        generator = np.random.default_rng()
        return ({"image": generator.random(3), "label": label} for label in self.labels)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_whole_stream_with_random_changes_of_its_own(workers):
    labels = torch.randperm(40, generator=torch.Generator().manual_seed(0)).tolist()

    def read(rank):
        engine, seen = toys.start()[1], []
        for micro_batches in engine.batches(Augmented(labels), 8, 2, num_workers=workers):
            seen += numbers(batch["label"] for batch in micro_batches)
            engine.step()
        with pytest.raises(shoal.ConfigError, match="unclear whether the dataset splits itself"):
            next(engine.batches(Augmented(sorted(labels)), 8, 2, num_workers=workers))
        # Its seeded draws are the same on both ranks, and must not pass for labels.
        split = ((number, torch.randint(99, ())) for number in range(rank, 40, 2))
        batches = engine.batches(split, 8, 2, num_workers=workers)
        return seen, [n for each in batches for n in numbers(batch[0] for batch in each)]

    for per_rank in zip(*ranks.run(read, 2), strict=True):
        assert sorted(itertools.chain(*per_rank)) == sorted(labels)
