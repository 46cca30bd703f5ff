"""The stages of the partitioned placement: the same results, in the memory that ZeRO promises."""

import time
import weakref
from collections import Counter
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

import shoal
from shoal.comm.control import exchange
from shoal.comm.flat_collectives import FlatCollectives
from shoal.optim import flat_ops
from shoal.sharding.partitioned import coordinator, requests, schedule, watchdog
from shoal.sharding.partitioned.negotiation import Negotiation
from shoal.sharding.partitioned.ordered_reducer import OrderedReducer
from tests.support import ranks, small_models, toys
from tests.support.cases import (
    CASES,
    OPTIMIZERS,
    Oddities,
    case,
    freeze_and_thaw,
    partly_frozen,
    skip_or_repeat,
)
from tests.support.toys import Net, Training, adamw

STAGES = [0, 1, 2, 3]


@pytest.fixture(autouse=True)
def _partitioned(monkeypatch):
    monkeypatch.setitem(ranks.AUTOMATIC, "placement", "partitioned")


def with_muon(model):
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    return [optim.Muon(matrices, lr=1e-3), optim.AdamW(rest, eps=1e-4)]


def hard(name, **config):
    return case(name, 0.2, optimizer=adamw, shuffle=True, config={"clip_norm": 0.1, **config})


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_bit_identical_in_every_placement_and_stage_on_any_ranks(precision):
    training = hard("skipped blocks", precision=precision)
    expected = training.but(placement="shared").with_shoal(1)
    for stage in STAGES:
        for size in (1, 2, 3, 4) if precision == "fp32" else (3,):
            actual = training.but(stage=stage).with_shoal(size)
            toys.assert_same_tensors(actual.weights, expected.weights)
            assert repr((actual.losses, actual.norms)) == repr((expected.losses, expected.norms))


MORE = {
    "oddities": Training(Oddities, adamw),
    "unfreezing": Training(partly_frozen, adamw, before_step=freeze_and_thaw).but(precision="bf16"),
    "muon": Training(optimizer=with_muon),
    "mixtral": Training(small_models.mixtral, losses=small_models.next_token_loss),
}
TRAININGS = {name: hard(name) for name in CASES} | MORE


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(("number", "name"), list(enumerate(TRAININGS)))
def test_bit_identical_to_the_shared_placement(number, name):
    expected = TRAININGS[name].but(placement="shared").with_shoal(2)
    for stage in (number % 3, 3):
        toys.assert_identical(TRAININGS[name].but(stage=stage).with_shoal(3), expected)


@pytest.mark.sweep
@pytest.mark.parametrize(("layout", "stage"), [("0011", 3), ("001", 1), ("012", 3)])
def test_bit_identical_across_hosts(layout, stage, monkeypatch):
    monkeypatch.delitem(ranks.AUTOMATIC, "placement")
    training = hard("skipped blocks", stage=stage)
    toys.assert_identical(training.with_shoal(layout), training.with_shoal(1))


@pytest.mark.sweep(ci_stride=5)
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "name", ["micro-batches with no call", "reentrant checkpoints and two calls", "skipped blocks"]
)
def test_unordered_sums_match_torch(name, stage):
    config = {"clip_norm": 0.8, "stage": stage, "reproducible": False}
    case(name, 0.0, config=config).assert_matches_torch(2 + stage % 2)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", [0, 1, 3])
@pytest.mark.parametrize("name", ["oddities", "muon"])
def test_unordered_sums_take_uneven_shards(name, stage):
    training = MORE[name].but(stage=stage, reproducible=False)
    toys.assert_close(training.with_shoal(3), training.with_torch(), 2e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("kind", OPTIMIZERS[:7], ids=lambda kind: str(kind.keywords))
@pytest.mark.float64
def test_the_kernels_that_a_gpu_runs(kind):
    def model():
        flat_ops.NATIVE_DEVICES.clear()
        return Oddities()

    config = {"clip_norm": 0.5, "reproducible": "momentum" in kind.keywords}
    options = {"optimizer": lambda model: kind(model.parameters()), "config": config}
    expected = Training(Oddities, **options).with_torch()
    toys.assert_close(Training(model, **options).with_shoal(2), expected)


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(toys.Block(), toys.Block())
        self.net = Net(route=lambda blocks, hidden, tokens: blocks[0](hidden))

    def forward(self, tokens):
        has_picture = tokens[0, 0] % 4 == 0
        extra = self.encoder(torch.ones(toys.WIDTH)).square().mean() if has_picture else 0
        return self.net(tokens) + extra


@pytest.mark.medium
def test_an_encoder_that_few_micro_batches_use():
    toys.assert_close(
        Training(Captioner).assert_same_bits_on_any_ranks(), Training(Captioner).with_torch()
    )


def test_uneven_evaluation_and_a_teacher_that_one_rank_calls():
    data = toys.sentences(7)

    def evaluate(rank):
        (teacher, _teaching), (model, engine) = toys.start(optimizer=lambda _: None), toys.start()
        with torch.inference_mode():
            total = sum(model(batch).item() for batch in engine.eval_batches(data, 1))
        total = engine.all_reduce(total)
        engine.backward(model(data) * (teacher(data).detach() if rank == 0 else 1), rank == 0)
        return total, engine.step().grad_norm

    assert ranks.run(evaluate, 3) == [pytest.approx(ranks.run(evaluate, 1)[0])] * 3


@pytest.mark.parametrize("stage", [2, 3])
def test_the_users_collectives_may_follow_passes_that_ran_different_blocks(stage):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(partial(Net, route=skip_or_repeat), stage=stage, timeout=10)
        for step in range(6):
            loss = model(toys.sentences(2, seed=3 * step + rank))
            dist.all_reduce(count := torch.ones(1))
            engine.backward(loss, weight=(step + rank) % 3)
            dist.all_reduce(count)
            assert count == 9 and engine.step().grad_norm > 0

    ranks.run(train, 3)


def test_a_rank_in_the_users_collective_is_named_with_a_remedy():
    def train(rank):
        watchdog.WARN_AFTER = 0.2
        model, _engine = toys.start(timeout=1)
        if rank == 1:
            dist.group.WORLD.set_timeout(timedelta(seconds=60))  # Or it may give up first.
            return dist.barrier()
        with (
            pytest.warns(match="has waited 0.2 s"),
            pytest.raises(shoal.RankFailure, match=r"(?s)Rank 1 .*call engine.barrier\(\) before"),
        ):
            model(toys.sentences(1))
        return "explained"

    assert ranks.outcomes(train, 2)[0] == "explained"


def deep(blocks=12, width=64):
    return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(blocks)))


def treat_blocks_as_large():
    toys.shrink_thresholds()
    requests.BATCH_BYTES = 0


def test_ranks_that_are_ahead_wait_for_earlier_micro_steps():
    def train(rank):
        treat_blocks_as_large()
        model, engine = toys.start(deep)
        start, most = OrderedReducer.start_reduction, [0]

        def recording(reducer, *arguments):
            most.append(reducer._deferred_bytes)
            return start(reducer, *arguments)

        OrderedReducer.start_reduction = recording
        with torch.no_grad():
            for _ in range(5 * (rank == 0)):
                model(torch.ones(64))
        for _ in range(3):
            engine.backward(model(torch.ones(64)).sum())
        engine.step()
        return max(most) / model[0].weight.nbytes

    assert max(ranks.run(train, 3)) <= 4


def test_small_blocks_share_rounds_and_are_gathered_once_a_step():
    def train(rank):
        model, engine = toys.start(lambda: deep(blocks=48))
        calls = Counter()
        for owner, name in ((FlatCollectives, "all_gather"), (coordinator.Coordinator, "_post")):

            def counting(*arguments, name=name, call=getattr(owner, name)):  # noqa: B008
                calls[name] += 1
                return call(*arguments)

            setattr(owner, name, counting)
        for _ in range(2):
            engine.backward(model(torch.ones(64, device=engine.device, requires_grad=True)).sum())
        engine.step()
        return calls

    calls = ranks.run(train, 2)[0]
    assert calls["all_gather"] == 48 and calls["_post"] < 24


def test_a_kept_block_is_refilled_only_if_nobody_holds_its_weights():
    def train(rank):
        model, engine = toys.start(lambda: deep(blocks=2))
        seen = []
        model[0].register_forward_pre_hook(lambda block, _: seen.append(block.weight.detach()))

        def step():
            engine.backward(
                model(torch.full((64,), rank + 1.0, device=engine.device, requires_grad=True)).sum()
            )
            engine.step()
            return seen.pop()

        held = step()
        values, second = held.clone(), step()
        assert torch.equal(held, values) and not torch.equal(second, values)
        storage = weakref.ref(second.untyped_storage())
        del second
        assert step().untyped_storage() is storage()

    ranks.run(train, 2)


@pytest.mark.medium
@pytest.mark.parametrize(("stage", "reproducible"), [(3, True), (3, False), (2, True), (1, False)])
def test_collectives_overlap_with_computation(stage, reproducible):
    def train(rank):
        treat_blocks_as_large()
        model, engine = toys.start(deep, stage=stage, reproducible=reproducible)
        events = []
        for name in ("all_gather", "scatter_parts", "reduce_scatter"):

            def recording(*arguments, name=name, call=getattr(FlatCollectives, name)):  # noqa: B008
                events.append("gather" if name == "all_gather" else "reduce")
                return call(*arguments)

            setattr(FlatCollectives, name, recording)
        for number, block in enumerate(model):
            block.register_forward_pre_hook(lambda *_, n=number: events.append(f"forward {n}"))
            block.weight.register_hook(lambda _, n=number: events.append(f"backward {n}"))
        for _ in range(2):
            events.clear()
            for _ in range(2):
                engine.backward(
                    model(torch.ones(64, device=engine.device, requires_grad=True)).sum()
                )
            events.append("step")
            engine.step()
        return events

    events = ranks.run(train, 2)[0]

    def before(event, kind, last=False):
        at = len(events) - events[::-1].index(event) if last else events.index(event)
        return events[:at].count(kind)

    micro_batches = 1 if stage == 1 else 2
    assert events.count("reduce") == before("step", "reduce") == 12 * micro_batches
    assert before("backward 0", "reduce", last=True) >= 12 * micro_batches - 3
    if stage == 3:
        assert [before(f"forward {n}", "gather") for n in range(1, 11)] == list(range(3, 13))
        assert events.count("gather") <= 2 * 23


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize(("stage", "reproducible"), [*((s, False) for s in STAGES), (3, True)])
@pytest.mark.cpu_only
@pytest.mark.linux  # It relies on the tuning of glibc's heap.
def test_memory_follows_the_formulas_of_zero(stage, reproducible, size):
    blocks, weights = 48, 4 * 4 * 384**2  # A unit's gradient and each moment take as many bytes.

    def train(rank):
        def start(model):
            with torch.device("meta"):
                model = model()
            config = shoal.Config(stage=stage, reproducible=reproducible)
            return model, shoal.Engine(model, adamw(model), config, init=initialise)

        def initialise(module):
            if isinstance(module, nn.Linear):
                module.weight.normal_(std=0.05)

        def run(model, engine):
            for _ in range(2):
                for _ in range(2):
                    engine.backward(model(torch.ones(2, 384)).square().mean())
                engine.step()

        def model(blocks):
            return nn.Sequential(*(deep(4, 384) for _ in range(blocks)))

        run(*start(partial(model, 2)))
        shoal._native.release_freed_memory()
        time.sleep(0.05)
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")  # Resets the peak.
        before = psutil.Process().memory_info().rss
        run(*start(partial(model, blocks)))
        with open("/proc/self/status") as file:
            return int(file.read().split("VmHWM:")[1].split()[0]) * 1024 - before

    replicated, sharded = [(4, 0), (2, 2), (1, 3), (0, 4)][stage]
    expected = blocks * weights * (replicated + sharded / size)
    expected += schedule.KEPT * (stage == 3 and size > 1)
    for peak in ranks.run(train, size):
        assert abs(peak - expected) <= 0.15 * expected + 2 * (4 * weights), peak / expected


def test_a_request_for_a_bucket_of_many_parameters_takes_one_collective():
    def train(rank):
        model = nn.ParameterList(torch.ones(1) for _ in range(1000))
        engine = shoal.Engine(
            model, toys.sgd(model), shoal.Config(placement="partitioned", stage=2)
        )
        sizes, post = [], Negotiation.post

        def measuring(negotiation, *posted):
            sizes.append((len(exchange.encode(requests.encode(*posted))), negotiation.width))
            return post(negotiation, *posted)

        Negotiation.post = measuring
        engine.backward(sum(model).sum(), weight=1)
        engine.step()
        return max(sizes)

    for size, width in ranks.run(train, 2):
        assert 250 < size <= width
