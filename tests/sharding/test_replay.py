"""The static schedule: steps that repeat need few control rounds, and ranks may still diverge."""

import random
import time
from collections import Counter
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoal
from shoal.comm.control.group import ControlGroup
from shoal.sharding.partitioned import replay
from shoal.sharding.partitioned.negotiation import Negotiation
from tests.support import groups, ranks, toys


def count_rounds():
    """Counts every exchange between the ranks' hosts that is not of weights or gradients."""
    counts = Counter()
    for owner, name in [
        (Negotiation, "post"),
        (Negotiation, "_start_gather"),
        (ControlGroup, "all_gather"),
        (ControlGroup, "sum"),
    ]:

        def counting(*arguments, name=name, call=getattr(owner, name)):  # noqa: B008
            counts[name] += 1
            return call(*arguments)

        setattr(owner, name, counting)
    return counts


class Chain(nn.Module):
    def __init__(self, blocks=4):
        super().__init__()
        self.embedding = nn.Embedding(toys.VOCABULARY, 40)
        self.blocks = nn.ModuleList(nn.Linear(40, 40) for _ in range(blocks))
        self.head = nn.Linear(40, toys.VOCABULARY)
        self.register_buffer("shift", torch.rand(40))

    def forward(self, tokens, route=None):
        hidden = self.embedding(tokens) + self.shift
        for number in range(len(self.blocks)) if route is None else route:
            hidden = hidden + self.blocks[number](hidden).tanh()
        targets = tokens.flip(1).where(tokens.flip(1) % 5 > 0, -100)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())


@pytest.mark.medium
@pytest.mark.parametrize(
    ("layout", "blocks", "micro_batches", "settings"),
    [
        (2, 24, 4, {"placement": "partitioned"}),
        (3, 3, 1, {"placement": "partitioned", "reproducible": False}),
        (2, 8, 2, {"placement": "partitioned", "stage": 1, "reproducible": False}),
        (4, 8, 2, {"placement": "partitioned", "replicas": 2, "reproducible": False}),
        ("01", 8, 2, {"stage": 2}),
    ],
    ids=str,
)
def test_a_steady_step_takes_three_control_rounds(layout, blocks, micro_batches, settings):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(partial(Chain, blocks), **settings)
        counts, size, by_step = count_rounds(), engine.world_size * micro_batches, []
        for batch in engine.batches(toys.sentences(12 * size), 2 * size, 2):
            for tokens in batch:
                engine.backward(model(tokens))
            engine.step()
            by_step.append(counts.total())
            counts.clear()
        return by_step

    for by_step in groups.run(train, layout):
        assert by_step[1] > blocks // 2 and by_step[4:] == [3, 3]


def usual(model, engine, tokens):
    engine.backward(model(tokens))


def generate_first(model, engine, tokens):
    with torch.no_grad():
        for _ in range(3):
            model(tokens)
    usual(model, engine, tokens)


def twice(model, engine, tokens):
    loss = model(tokens)
    engine.backward(loss, retain_graph=True)
    engine.backward(loss / 2)


def with_a_penalty(model, engine, tokens):
    engine.backward(model(tokens) + model.blocks[1].weight.square().sum() / 100, weight=9)


def take_route(route):
    return lambda model, engine, tokens: engine.backward(model(tokens, route))


DEPARTURES = {
    "skips a block": take_route([0, 1, 3]),
    "repeats the first block at the end": take_route([0, 1, 2, 3, 0]),
    "reverses the blocks": take_route([3, 2, 1, 0]),
    "drops a micro-batch": lambda model, engine, tokens: None,
    "generates first": generate_first,
    "calls backward twice": twice,
}


def train_with(work_of, steps, rank, **settings):
    """`work_of(step, micro-batch)` is what to do with each of six micro-batches a step."""
    toys.shrink_thresholds()
    model, engine = toys.start(Chain, timeout=20, clip_norm=1.0, **settings)
    data = list(enumerate(toys.sentences(12 * steps)))
    counts, result, by_step = count_rounds(), toys.Result({}, [], []), []
    for batch in engine.batches(data, 12, 2, shuffle=False):
        for numbers, tokens in batch:
            work_of(engine.step_count, int(numbers[0]) % 12 // 2)(model, engine, tokens)
        stats = engine.step()
        result.losses.append(stats.loss)
        result.norms.append(stats.grad_norm)
        by_step.append(counts.total())
        counts.clear()
    result.weights = engine.state_dict()
    return result, by_step


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_rank_departs_after_a_hundred_equal_steps():
    ways = list(DEPARTURES.values())

    def work_of(step, micro_batch):
        number, is_between = divmod(step - 100, 12)
        departs = 0 <= number < len(ways) and not is_between and micro_batch == number
        return ways[number] if departs else usual

    train = partial(train_with, work_of, 100 + 12 * len(ways))
    ((expected, _),) = ranks.run(train, 1)
    for result, rounds in ranks.run(partial(train, placement="partitioned"), 2):
        toys.assert_identical(result, expected)
        assert set(rounds[4:100]) == set(rounds[111::12]) == {3} and min(rounds[100::12]) > 3


SETTINGS = [
    {},
    {"reproducible": False},
    {"stage": 2},
    {"stage": 1, "reproducible": False},
    {"stage": 0, "reproducible": False, "replicas": 3},
    {"replicas": 2},
    {"replicas": 2, "reproducible": False},
]


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("seed", range(14))
def test_random_departures_change_nothing(seed):
    settings = SETTINGS[seed % len(SETTINGS)] | {"placement": "partitioned"}
    size = 6 if settings.get("replicas") == 2 else 3

    def work_of(step, micro_batch):
        draw = random.Random(f"{seed} {step} {micro_batch}")
        departs = step % 4 == 3 and draw.random() < 0.35
        return draw.choice([*DEPARTURES.values()]) if departs else usual

    def train(rank):
        replay.REPEATS = replay._MOST_REPEATS = 1
        return train_with(work_of, 20, rank, **settings)

    ((expected, _),) = ranks.run(partial(train_with, work_of, 20), 1)
    for result, rounds in ranks.run(train, size):
        is_exact = settings.get("reproducible", True)
        (toys.assert_identical if is_exact else toys.assert_close)(result, expected)
        assert rounds.count(3) >= 2


@pytest.mark.medium
@pytest.mark.parametrize("backend", ["shoal", "gloo"])
@pytest.mark.parametrize("reproducible", [True, False])
@pytest.mark.sweep(ci_stride=3)
def test_the_users_first_collective_may_follow_a_departure(backend, reproducible):
    """After which of four passes it comes, and in which of two forward passes rank 1 departs."""
    surprises = {4: (0, 0), 9: (1, 0), 14: (3, 0), 19: (2, 1), 24: (3, 1), 29: (2, 0)}

    def train(rank, placement):
        toys.shrink_thresholds()
        replay.REPEATS = replay._MOST_REPEATS = 1
        dist.init_process_group(backend, timeout=timedelta(seconds=20))
        model, engine = toys.start(
            Chain, placement=placement, reproducible=reproducible, timeout=20
        )
        counts = count_rounds()
        for step in range(30):
            after, departs_in = surprises.get(step, (None, None))
            if placement == "partitioned" and step % 5 == 0:  # So that each is a surprise.
                engine._model.placement._coordinator._replay.forget()
            for number in range(4):
                if number % 2 == 0:
                    route = [0, 1, 2, 3, 0] if (rank, number // 2) == (1, departs_in) else None
                    loss = model(toys.sentences(2, seed=100 * step + 10 * number + rank), route)
                else:
                    engine.backward(loss)
                if number == after:
                    dist.all_reduce(count := torch.ones(1))
                    assert count == 3
            engine.step()
            assert step % 5 != 3 or placement == "shared" or counts["post"] == 2
            counts.clear()
        return engine.state_dict()

    actual, expected = (
        ranks.run(partial(train, placement=p), 3)[0] for p in ("partitioned", "shared")
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0 if reproducible else 1e-5)


def test_a_collective_in_every_step_costs_one_round_and_those_between_steps_none():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(Chain, placement="partitioned")
        counts, by_step = count_rounds(), []
        for step in range(12):
            loss = model(tokens := toys.sentences(2, seed=rank))
            dist.all_reduce(torch.ones(1))
            engine.backward(loss)
            engine.step()
            by_step.append(counts.total())
            if step % 3 == 0:
                dist.barrier()
            if step == 8:
                with torch.no_grad():
                    model(tokens)
                engine.barrier()
            counts.clear()
        return by_step

    by_step = ranks.run(train, 2)[0]
    assert by_step[4:9] + by_step[10:] == [4] * 7, by_step


def test_a_gradient_with_the_bits_of_the_marker_is_an_ordinary_nan():
    def train(rank):
        model, engine = toys.start(Chain, placement="partitioned")
        marker = torch.tensor(-1, dtype=torch.int32).view(torch.float32)
        model.blocks[1].weight.register_hook(
            lambda grad: marker.expand_as(grad) if (rank, engine.step_count) == (1, 5) else grad
        )
        with pytest.warns(match="skipped") if rank == 0 else torch.enable_grad():
            return [toys.take_step(model, engine).skipped for _ in range(7)]

    assert ranks.run(train, 2) == [[step == 5 for step in range(7)]] * 2


def test_a_rank_that_stalls_in_a_replay_is_named():
    def train(rank):
        model, engine = toys.start(Chain, placement="partitioned", timeout=1)
        for _ in range(5):
            toys.take_step(model, engine)
        loss = model(toys.sentences(2))
        time.sleep(2.5 * rank)
        engine.backward(loss)

    error = ranks.outcomes(train, 2)[0].error
    assert isinstance(error, shoal.RankFailure) and list(error.ranks) == [1]


@pytest.mark.medium
def test_a_replica_departs_under_tensor_parallelism():
    plan = {"blocks.*": "colwise_gather_output"}

    def work_of(step, micro_batch):
        return {(5, 1): take_route([2, 0]), (11, 4): DEPARTURES["drops a micro-batch"]}.get(
            (step, micro_batch), usual
        )

    train = partial(train_with, work_of, 13, tensor_parallel=2, tp_plan=plan)
    result, rounds = ranks.run(partial(train, placement="partitioned"), 4)[0]
    toys.assert_identical(result, ranks.run(train, 2)[0][0])
    assert rounds[4] < rounds[1] / 4


class Communicating(Chain):
    """It all-reduces at the start of its forward or backward pass, when that is due."""

    where, is_due = "", False

    def forward(self, tokens, route=None):
        if self.is_due and self.where == "forward":
            dist.all_reduce(torch.ones(1))
        loss = super().forward(tokens, route)
        if self.is_due and self.where == "backward":
            loss.register_hook(lambda _: dist.all_reduce(torch.ones(1)))
        return loss


def run_both_ways(train):
    """`train(rank, model, engine)` gives the same weights with a replay as in shared memory."""

    def run(rank, **settings):
        toys.shrink_thresholds()
        dist.init_process_group("gloo", timeout=timedelta(seconds=20))
        model, engine = toys.start(Communicating, timeout=20, **settings)
        train(rank, model, engine)
        return engine.state_dict()

    expected = ranks.run(run, 2)[0]
    for stage, reproducible in [(3, True), (3, False), (2, True)]:
        settings = {"placement": "partitioned", "stage": stage, "reproducible": reproducible}
        actual = ranks.run(partial(run, **settings), 2)[0]
        torch.testing.assert_close(actual, expected, rtol=0, atol=0 if reproducible else 1e-5)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("where", ["backward", "forward"])
@pytest.mark.parametrize("always", [False, True])
def test_a_collective_inside_a_pass_may_follow_a_departure(where, always):
    def train(rank, model, engine):
        for step in range(8):
            for number in range(2):
                model.where, model.is_due = where, always or (step, number) == (6, 1)
                route = [0, 1, 3, 0, 1] if (step, number, rank) == (6, 0, 1) else None
                engine.backward(model(toys.sentences(2, seed=rank + 2 * step), route))
            engine.step()

    run_both_ways(train)


@pytest.mark.medium
def test_a_collective_may_follow_late_gradients_that_differ():
    def train(rank, model, engine):
        for step, batch in enumerate(engine.batches(toys.sentences(32), 4, 2)):
            for tokens in batch:
                engine.backward(model(tokens), weight=1)
                engine.backward(model(tokens, [0] if (rank, step) == (0, 6) else None), weight=1)
            if step == 6:
                dist.all_reduce(torch.ones(1))
            engine.step()

    run_both_ways(train)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["message", "all-reduce"])
def test_a_rank_may_wait_for_a_call_that_it_started_earlier(kind):
    def start(rank):
        if kind == "all-reduce":
            return dist.all_reduce(torch.ones(1), async_op=True)
        return dist.isend(torch.ones(1), 0) if rank else dist.irecv(torch.ones(1), 1)

    def train(rank, model, engine):
        for step in range(8):
            work = start(rank) if (step, rank) == (6, 0) else None
            loss = model(toys.sentences(2, seed=rank))
            if step == 6:
                (work or start(rank)).wait()
            engine.backward(loss)
            engine.step()

    run_both_ways(train)


def test_a_script_may_end_in_the_step_in_which_a_rank_departs():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(Chain, placement="partitioned", stage=2, reproducible=False)
        for step in range(7):
            route = [0, 1, 3] if (step, rank) == (6, 1) else None
            engine.backward(model(toys.sentences(2, seed=rank), route))
            if step < 6:
                engine.backward(model(toys.sentences(2, seed=rank)))
                engine.step()
        engine.close()

    ranks.run(train, 2)
