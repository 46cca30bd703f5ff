"""Hybrid sharding, and gradients that travel in bf16."""

import os
import signal
import time
from collections import Counter
from functools import partial

import pytest
import torch

import shoal
from shoal.comm.flat_collectives import FlatCollectives
from shoal.comm.network.wire import Wire
from shoal.sharding.shared import relay
from tests.support import groups, ranks, saves, toys
from tests.support.cases import CASES, case
from tests.support.toys import Net, Training

ADAM = Training(optimizer=toys.adamw, config={"clip_norm": 0.5})


@pytest.mark.medium
@pytest.mark.parametrize(("layout", "replicas"), [("0011", 2), ("012", 3), (4, 2)], ids=str)
def test_hosts_that_share_memory_give_the_bits_of_one_host(layout, replicas):
    training = ADAM.but(precision="bf16")
    hybrid = training.but(replicas=replicas, placement="shared")
    toys.assert_identical(hybrid.with_shoal(layout), training.with_shoal(1))


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("name", CASES)
def test_unusual_training_keeps_its_bits(name, placement):
    training = case(name, 0.1)
    toys.assert_identical(training.but(replicas=2).with_shoal(4), training.with_shoal(1))


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=5)
@pytest.mark.parametrize(
    "settings",
    [
        {"replicas": 2},
        {"replicas": 4},
        {"replicas": 2, "stage": 2},
        {"replicas": 2, "stage": 1},
        {"replicas": 2, "stage": 0},
        {"replicas": 2, "offload": shoal.Offload(optimizer="host", weights=True)},
    ],
    ids=str,
)
@pytest.mark.parametrize("reproducible", [False, True])
def test_every_stage_trains_as_torch_does(settings, reproducible):
    ADAM.but(placement="partitioned", reproducible=reproducible, **settings).assert_matches_torch(4)


def test_unordered_sums_across_hosts_match_torch():
    training = Training(lambda: Net(route=lambda blocks, hidden, t: blocks[t[0, 0] % 3](hidden)))
    toys.assert_close(
        training.but(replicas=2, reproducible=False).with_shoal("0011"), training.with_torch()
    )


@pytest.mark.parametrize(
    ("settings", "micro_batches", "copies"),
    [({}, 1, 1), ({}, 3, 3), ({"reproducible": False}, 3, 1), ({"reduce_dtype": "bf16"}, 3, 0.5)],
    ids=str,
)
def test_one_copy_of_the_gradient_leaves_each_host(settings, micro_batches, copies):
    def train(rank):
        model, engine = toys.start(
            lambda: torch.nn.Linear(1024, 1024, bias=False), replicas=2, **settings
        )
        relay.MESSAGE_BYTES, sent, send = 1, [], Wire.send
        Wire.send = lambda self, tensor, *rest: (
            sent.append(tensor.nbytes),
            send(self, tensor, *rest),
        )[1]
        engine.barrier()
        for _ in range(micro_batches):
            engine.backward(model(torch.randn(1024)).square().mean())
        engine.step()
        return sum(sent) / model.weight.nbytes

    sent = groups.run(train, "0011")
    assert [sent[0] + sent[1], sent[2] + sent[3]] == [pytest.approx(copies, abs=0.02)] * 2


def test_only_gradients_and_updates_cross_between_partitioned_replicas_once_a_step():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(placement="partitioned", replicas=2, reproducible=False)
        across, calls = engine._model.placement._levels.by_axis["replicate"], Counter()
        for name in ("all_gather", "reduce_scatter"):

            def counting(group, *rest, name=name, call=getattr(FlatCollectives, name)):  # noqa: B008
                calls[name] += group is across
                return call(group, *rest)

            setattr(FlatCollectives, name, counting)
        for _ in range(2):
            calls.clear()
            for _ in range(3):
                engine.backward(model(toys.sentences(2, seed=rank)))
            overlapped = calls["reduce_scatter"]
            engine.step()
        held = engine._model.placement.memory_held()
        return len(engine._model.placement.layout.buckets), overlapped, dict(calls), held

    for buckets, overlapped, calls, held in ranks.run(train, 4):
        assert calls == {"all_gather": buckets, "reduce_scatter": buckets} and overlapped == buckets
        assert held["optimizer state"] <= held["weights"] / 2 == held["gradients"] / 2


@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", [{"replicas": 2}, {}, {"stage": 1}, {"replicas": 2, "placement": "shared"}], ids=str
)
def test_gradients_in_bf16_are_rounded_and_no_more(settings):
    training = Training(config={"placement": "partitioned", "reduce_dtype": "bf16"} | settings)
    actual, expected = training.with_shoal(4), training.with_torch()
    toys.assert_close(actual, expected, tolerance=1e-3)
    assert max((actual.weights[k] - v).abs().max() for k, v in expected.weights.items()) > 1e-6


def test_ranks_that_send_no_gradients_keep_their_bits_with_bf16():
    actual = Training(config={"placement": "shared", "reduce_dtype": "bf16"}).with_shoal(3)
    toys.assert_identical(actual, Training().with_shoal(1))


@pytest.mark.medium
def test_edits_checkpoints_and_dropped_gradients_reach_every_replica(placement, tmp_path):
    def train(rank, **settings):
        model, engine = saves.start(seed=rank, precision="bf16", **settings)

        def step(keep=True):
            for batch in engine.batches(toys.sentences(8, seed=engine.step_count), 8, 2):
                for tokens in batch:
                    engine.backward(model(tokens))
                engine.step() if keep else engine.zero_grad()

        step()
        with engine.gathered(writable=True), torch.no_grad():
            model.blocks[0].up.weight[3] += 1 + rank
        step()
        engine.save(folder := tmp_path / str(engine.world_size))
        saved = engine.state_dict()
        engine.backward(model(toys.sentences(2)))
        engine.zero_grad()
        toys.take_step(model, engine)
        engine.load(folder)
        toys.assert_same_tensors(engine.state_dict(), saved)
        for number in range(rank, 4, engine.world_size):
            engine.backward(model(toys.sentences(2, seed=number)))
        engine.step()
        weights = engine.state_dict()
        engine.close()
        return weights, model.state_dict()

    (expected,) = ranks.run(train, 1)
    for actual in ranks.run(partial(train, replicas=2), 4):
        torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.medium
def test_it_combines_with_tensor_parallelism(placement):
    training = ADAM.but(tensor_parallel=2, tp_plan={"blocks.*.up": "colwise_gather_output"})
    toys.assert_identical(training.but(replicas=2).with_shoal(4), training.with_shoal(2))


@pytest.mark.parametrize("victim", [0, 3])
def test_a_rank_that_dies_on_another_host_is_named_everywhere(victim):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(replicas=2)
        toys.take_step(model, engine)
        if rank == victim:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(3):
            engine.backward(model(toys.sentences(2)))
        engine.step()

    outcomes = groups.outcomes(train, "0011", limit=30)
    for rank in set(range(4)) - {victim}:
        error = outcomes[rank].error
        assert isinstance(error, shoal.RankFailure) and victim in error.ranks, outcomes[rank].trace


def test_ranks_in_different_calls_on_different_hosts_find_out():
    def train(rank):
        model, engine = toys.start(replicas=2)
        engine.backward(model(toys.sentences(2)))
        engine.step() if rank < 2 else engine.barrier()

    assert all("in different calls" in str(error) for error in groups.errors(train, "0011"))


def test_replicas_that_do_not_divide_the_job_are_refused_on_every_rank():
    for error in ranks.errors(lambda rank: toys.start(replicas=2), 3, limit=20):
        assert "replicas is 2, which does not divide the 3 ranks" in str(error)
    for error in groups.errors(lambda _: toys.start(replicas=2, placement="shared"), "0001"):
        assert "cannot all share memory" in str(error) and "rank 3" in str(error)
    with pytest.raises(shoal.ConfigError, match="Leave out reproducible=True"):
        shoal.Config(reduce_dtype="bf16", reproducible=True)
