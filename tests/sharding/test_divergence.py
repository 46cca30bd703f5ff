"""Ranks that do different things, and several engines in one process."""

import copy
import time
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import softplus

import shoal
from shoal.sharding.shared import reducer as shared_sums
from tests.support import ranks, small_models, toys
from tests.support.toys import Net, Training

pytestmark = pytest.mark.usefixtures("placement")


@pytest.mark.medium
def test_generating_for_different_lengths():
    def rollout(model, batch):
        with torch.no_grad():
            length = int(batch[0, 0]) % 6 + 1
            tokens = model.generate(batch, max_new_tokens=length, min_new_tokens=length)
        return [(model(input_ids=tokens, labels=tokens).loss, length)]

    model = partial(small_models.llama, pad_token_id=0)
    Training(model, losses=rollout, data=toys.sentences(14) % 50 + 3).assert_matches_torch()


@pytest.mark.sweep
@pytest.mark.parametrize("busy", [0, 2])
def test_an_idle_rank_in_the_users_collective_blocks_no_backward(busy, placement):
    data = toys.sentences(8)

    def train(rank):
        toys.shrink_thresholds()
        warnings.filterwarnings("ignore", ".*call engine.barrier.. first")
        model, engine = toys.start(timeout=20)
        for batch in data.split(2) if rank == busy else ():
            engine.backward(model(batch))
        if placement == "partitioned":  # There, idle ranks must be in a call to the engine.
            engine.barrier()
        count = torch.ones(1)
        dist.all_reduce(count)
        assert count == 3
        engine.step()
        return engine.state_dict()

    expected = Training(data=data).with_torch().weights
    torch.testing.assert_close(ranks.run(train, 3)[0], expected, atol=1e-5, rtol=0)


def test_an_idle_rank_in_another_engines_step_blocks_no_backward():
    data = toys.sentences(8)

    def train(rank):
        toys.shrink_thresholds()
        (_, other), (model, engine) = toys.start(timeout=20), toys.start(timeout=20)
        for batch in data.split(2) if rank == 1 else ():
            engine.backward(model(batch))
        other.step()
        engine.step()
        return engine.state_dict()

    expected = Training(data=data).with_torch().weights
    torch.testing.assert_close(ranks.run(train, 2)[0], expected, atol=1e-5, rtol=0)


@pytest.mark.medium
@pytest.mark.parametrize("idling", ["asleep", "in barrier"])
def test_gradients_do_not_pile_up_behind_an_idle_rank(idling):
    def train(rank):
        toys.shrink_thresholds()
        shared_sums.FIRST_WAIT_SECONDS = 0.2 if idling == "asleep" else 100
        model, engine = toys.start(partial(nn.Linear, 100, 100, bias=False))
        alive, most = [], 0
        model.weight.register_hook(lambda g: alive.append(StorageWeakRef(g.untyped_storage())))
        time.sleep(1.5 * (rank == 0 and idling == "asleep"))
        for _ in range(20 * (rank == 1 or idling == "asleep")):
            engine.backward(model(torch.ones(1, 100)).sum())
            most = max(most, sum(not storage.expired() for storage in alive))
        engine.barrier()
        engine.step()
        return most

    assert ranks.run(train, 2, limit=30)[1] <= 2


def test_a_rank_without_batches_has_the_batch_norm_statistics():
    def train(rank):
        model, engine = toys.start(lambda: nn.Sequential(nn.Linear(7, 3), nn.BatchNorm1d(3)))
        for micro_batches in engine.batches(toys.sentences(16).float(), 8, 8):
            for batch in micro_batches:
                engine.backward(model(batch).sin().mean())
            engine.step()
        return model.eval()(torch.ones(1, 7)).tolist()

    assert ranks.run(train, 2) == 2 * ranks.run(train, 1)


def make_gan():
    torch.manual_seed(0)
    return [
        nn.Sequential(nn.Linear(inputs, 40), nn.Tanh(), nn.Linear(40, outputs))
        for inputs, outputs in [(30, 30), (30, 1)]
    ]


@pytest.mark.medium
def test_gan():
    data = torch.randn(12, 30, generator=torch.Generator().manual_seed(0))

    def losses(generator, critic, real):
        fake = generator(real.flip(1))
        return (
            softplus(-critic(real)).mean(),
            softplus(critic(fake)).mean(),
            softplus(-critic(fake)).mean(),
        )

    def train(rank):
        toys.shrink_thresholds()
        models = make_gan()
        generator_engine, critic_engine = (shoal.Engine(model, toys.sgd(model)) for model in models)
        for micro_batches in critic_engine.batches(data, 6, 2, shuffle=False):
            for real in micro_batches:
                on_real, on_fake, _ = losses(*models, real)
                critic_engine.backward(on_real)
                critic_engine.backward(on_fake)  # It reaches the generator, which must get nothing.
            critic_engine.step()
            for real in micro_batches:
                generator_engine.backward(losses(*models, real)[2])
            generator_engine.step()
        return {"generator": generator_engine.state_dict(), "critic": critic_engine.state_dict()}

    generator, critic = make_gan()
    generator_sgd, critic_sgd = toys.sgd(generator), toys.sgd(critic)
    for real in data.split(6):
        critic_sgd.zero_grad()
        (sum(losses(generator, critic, real)[:2]) / 2).backward()
        critic_sgd.step()
        generator_sgd.zero_grad()
        losses(generator, critic, real)[2].backward()
        generator_sgd.step()
    alone = ranks.run(train, 1)[0]
    expected = {"generator": generator.state_dict(), "critic": critic.state_dict()}
    torch.testing.assert_close(alone, expected, atol=1e-5, rtol=0)
    for size in (2, 4):
        toys.assert_same_tensors(ranks.run(train, size)[0], alone)


def test_one_loss_for_two_engines():
    data = torch.randn(6, 30, generator=torch.Generator().manual_seed(0))

    def train(rank):
        first, second = make_gan()
        engines = [shoal.Engine(model, toys.sgd(model)) for model in (first, second)]
        shoal.backward(second(first(data[rank::2])).square().mean(), engines)
        for engine in engines:
            engine.step()
        return [engine.state_dict() for engine in engines]

    models = make_gan()
    whole = nn.Sequential(*models)
    whole(data).square().mean().backward()
    toys.sgd(whole).step()
    expected = [model.state_dict() for model in models]
    torch.testing.assert_close(ranks.run(train, 2)[0], expected, atol=1e-6, rtol=0)


def test_a_teacher_is_shared_and_never_changes():
    def train(rank):
        torch.manual_seed(rank)
        teacher = Net()
        original = copy.deepcopy(teacher.state_dict())
        teaching = shoal.Engine(teacher)
        student, engine = toys.start()
        batch = toys.sentences(2)
        engine.backward((student(batch) - 2 * teacher(batch)).square())
        assert engine.step().grad_norm > 0
        with pytest.raises(shoal.ShoalError, match="needs an optimizer"):
            teaching.step()
        return original, teaching.state_dict()

    (original, first), (_, second) = ranks.run(train, 2)
    toys.assert_same_tensors(first, original)
    toys.assert_same_tensors(second, original)


def test_all_reduce():
    def reduce(rank):
        _, engine = toys.start()
        assert engine.all_reduce(2**70 + rank) == 3 * 2**70 + 3
        assert engine.all_reduce([1e100, 1.0, -1e100][rank]) == 1.0
        assert [engine.all_reduce(rank + 1, op) for op in ("mean", "max", "min")] == [2, 3, 1]
        assert str(engine.all_reduce([0, float("nan"), 1][rank], "max")) == "nan"

        by_rank = torch.randn(3, 300, 101, generator=torch.Generator().manual_seed(0))
        strided = by_rank[rank].t()
        assert torch.equal(engine.all_reduce(strided), (by_rank[0] + by_rank[1] + by_rank[2]).t())
        assert torch.equal(engine.all_reduce(strided, "min"), by_rank.amin(0).t())
        halves = engine.all_reduce(torch.tensor([256.0, 1, 1][rank], dtype=torch.bfloat16))
        assert (halves.item(), halves.dtype) == (258, torch.bfloat16)
        assert engine.all_reduce(torch.tensor([True, rank == 0])).tolist() == [3, 1]
        assert engine.all_reduce(torch.ones(0, 2)).shape == (0, 2)
        assert engine.all_reduce(torch.tensor([1.5, 2]) if rank else 0).tolist() == [3, 4]

        with pytest.raises(shoal.MismatchError, match=r"rank 1: float32 of shape \(3,\)"):
            engine.all_reduce(torch.ones(2 + rank % 2))
        assert engine.all_reduce(1) == 3

    ranks.run(reduce, 3)


def test_the_users_own_process_group(tmp_path):
    def train(rank):
        for attempt in range(2):
            # Gloo would find the addresses of its last group in a store that lives on.
            store = dist.FileStore(str(tmp_path / str(attempt)), 2)
            dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
            model, engine = toys.start()
            assert (engine.rank, engine.world_size) == (rank, 2)
            toys.take_step(model, engine)
            dist.barrier()
            dist.destroy_process_group()

    ranks.run(train, 2)
