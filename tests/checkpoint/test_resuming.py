"""A run that stops and resumes, on any layout, is bit-identical to an uninterrupted one."""

import random
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from torch import nn, optim
from torch.optim import lr_scheduler

import shoal
from tests.support import groups, ranks, saves, toys
from tests.support.toys import Net, Training

SHARED = {"placement": "shared"}


def stage(number, **more):
    return {"placement": "partitioned", "stage": number, **more}


class Numbered:
    """Sentences that say which they are."""

    def __init__(self, count):
        self.sentences = toys.sentences(count)

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        return index, self.sentences[index]


def segment(training, folder, until, wait, rank):
    toys.shrink_thresholds()
    warnings.filterwarnings("ignore", "Offload to the host saves nothing")
    torch.manual_seed(folder.exists())  # A resumed run must not depend on its initial weights.
    model, optimizers, schedulers = training.build()
    engine = shoal.Engine(model, optimizers, shoal.Config(**training.config), scheduler=schedulers)
    engine.load(folder)
    stats, seen = [], []
    for micro_batches in engine.batches(Numbered(31), 10, 2, epochs=2):
        training.before_step(model, engine.step_count)
        for numbers, batch in micro_batches:
            seen += [(engine.step_count // 4, number) for number in numbers.tolist()]
            engine.backward(model(batch), len(batch))
        stats.append(engine.step())
        if engine.step_count == until:
            engine.save(folder, wait=wait)
            break
    weights = engine.state_dict()
    if not wait:
        toys.take_step(model, engine)  # The save must not see it.
    engine.close()
    return weights, stats, seen


def in_segments(training, folder, *segments, wait=True):
    """Each segment is the ranks, their settings, and the step at which they stop."""
    stats, seen = [], []
    for size, settings, until in segments:
        run = groups.run if isinstance(size, str) else ranks.run
        results = run(partial(segment, training.but(**settings), folder, until, wait), size)
        stats += results[0][1]
        seen += [sample for _, _, samples in results for sample in samples]
    assert sorted(seen) == [(epoch, number) for epoch in range(2) for number in range(31)]
    return results[0][0], list(map(repr, stats))


def assert_same_as_uninterrupted(training, folder, *segments, wait=True):
    weights, stats = in_segments(training, folder / "broken", *segments, wait=wait)
    expected, expected_stats = in_segments(training, folder / "unbroken", (1, SHARED, None))
    # A frozen weight may have a master in one placement alone, if its neighbour is unfrozen.
    toys.assert_same_tensors(weights, {k: v.to(weights[k].dtype) for k, v in expected.items()})
    assert stats == expected_stats


USUAL = Training(
    model=partial(Net, dropout=0.2),
    optimizer=toys.adamw,
    scheduler=partial(lr_scheduler.CosineAnnealingLR, T_max=8),
    config={"clip_norm": 0.5},
)
ACROSS = (4, SHARED, 2), (3, stage(2), 5), (1, stage(3), None)


@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("wait", [True, False])
def test_on_4_then_3_then_1_ranks_in_other_stages_and_placements(tmp_path, precision, wait):
    assert_same_as_uninterrupted(USUAL.but(precision=precision), tmp_path, *ACROSS, wait=wait)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_through_every_stage_and_offload(tmp_path, precision):
    disk = shoal.Offload(optimizer="disk", folder=tmp_path / "disk")
    host = shoal.Offload(optimizer="host", weights=True)
    segments = [
        (2, stage(0), 1),
        (4, stage(3), 2),
        (3, stage(0, offload=disk), 3),
        (2, stage(3, offload=host), 4),  # The last step of an epoch.
        (3, stage(1, offload=shoal.Offload(optimizer="host")), 5),
        (2, stage(3, offload=disk), 6),
        (3, SHARED, 8),  # And of the run, after which nothing is left to do.
        (2, stage(2), None),
    ]
    # An accelerator's optimizer rounds differently from the host's.
    usual = USUAL.but(offload=shoal.Offload(optimizer="host")) if ranks.SIMULATED else USUAL
    assert_same_as_uninterrupted(usual.but(precision=precision), tmp_path, *segments)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("wait", [True, False])
def test_on_several_hosts_and_then_on_fewer(tmp_path, wait):
    assert_same_as_uninterrupted(
        USUAL, tmp_path, ("0012", {}, 2), ("01", {}, 5), (2, {}, None), wait=wait
    )


class Counting(optim.Optimizer):
    """It keeps state for all parameters together, in its groups, and in lists."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for group in self.param_groups:
            group["damping"] = group.get("damping", 1.0) * 0.9
            for parameter in group["params"]:
                past = self.state[parameter].setdefault("past", [])
                past[:] = [*past[-1:], parameter.grad.clone()]
                parameter -= group["lr"] * group["damping"] * sum(past) / self.state["calls"]


def muon_and_adam(model):
    matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
    rest = [p for p in model.parameters() if all(p is not matrix for matrix in matrices)]
    return [optim.Muon(matrices, lr=0.02), optim.Adam(rest, lr=0.01, amsgrad=True)]


OPTIMIZERS = {
    "sgd": lambda m: optim.SGD(m.parameters(), lr=0.1, momentum=0.9, dampening=0.3),
    "sgd with no state": lambda m: optim.SGD(m.parameters(), lr=torch.tensor(0.1)),
    "adafactor": lambda m: optim.Adafactor(m.parameters()),
    "its namesake": lambda m: transformers.Adafactor(m.parameters(), 0.01, relative_step=False),
    "adagrad": lambda m: optim.Adagrad(m.parameters(), initial_accumulator_value=0.1),
    "nadam": lambda m: optim.NAdam(m.parameters()),
    "two": muon_and_adam,
    "unknown": lambda m: Counting(m.parameters()),
}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(tmp_path, name, precision):
    def optimizer(model):
        warnings.filterwarnings("ignore", "(Counting|Adafactor) may keep statistics")
        return OPTIMIZERS[name](model)

    assert_same_as_uninterrupted(
        replace(USUAL, optimizer=optimizer).but(precision=precision), tmp_path, *ACROSS
    )


class Halving(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.rule = lambda rate: rate / 2
        super().__init__(optimizer)

    def get_lr(self):
        return [self.rule(group["lr"]) for group in self.optimizer.param_groups]


SCHEDULERS = {
    "lambda": lambda o: lr_scheduler.LambdaLR(o, partial(pow, 0.8)),
    "milestones": lambda o: lr_scheduler.MultiStepLR(o, [1, 3, 6]),
    "one cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.02, total_steps=9),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.LambdaLR(o, lambda s: 1 / (s + 1))], [3]
    ),
    "with a function": Halving,
}


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers(tmp_path, name):
    assert_same_as_uninterrupted(replace(USUAL, scheduler=SCHEDULERS[name]), tmp_path, *ACROSS)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("optimizer", [toys.adamw, OPTIMIZERS["sgd with no state"]])
@pytest.mark.parametrize("resumed", [SHARED, stage(0), stage(3)])
def test_an_unfrozen_weight_keeps_its_master_and_its_own_step_count(tmp_path, optimizer, resumed):
    def half_frozen():
        model = Net()
        model.blocks[1].requires_grad_(False)
        return model

    def unfreeze(model, step):
        model.blocks[1].up.requires_grad_(step in (1, 6))

    training = Training(half_frozen, optimizer, before_step=unfreeze, config={"precision": "bf16"})
    assert_same_as_uninterrupted(
        training, tmp_path, (2, SHARED, 3), (3, resumed, 5), (2, stage(2), None)
    )


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        for number, shape in enumerate([(0, 8), (), (9, 120), (0,), (1,), (33, 65), (4, 0)]):
            self.register_parameter(f"weight{number}", nn.Parameter(torch.randn(shape)))
        self.wide = nn.Parameter(torch.randn(3, dtype=torch.float64))
        self.codes = nn.Parameter(torch.randint(9, (5,), dtype=torch.int8), requires_grad=False)
        self.register_buffer("mask", torch.rand(7) > 0.5)
        self.register_buffer("turns", torch.randn(2, 3, dtype=torch.complex128).T)

    def forward(self, tokens):
        total = sum((p * tokens.float().mean()).sin().sum() for p in self.parameters())
        return total * self.mask.sum() + self.turns.abs().sum()


@pytest.mark.medium
@pytest.mark.parametrize("precision", ["auto", "bf16"])
@pytest.mark.float64
def test_empty_scalar_and_odd_tensors(tmp_path, precision):
    assert_same_as_uninterrupted(
        Training(Odd, toys.adamw).but(precision=precision), tmp_path, *ACROSS
    )


def test_tensors_of_many_blocks_read_by_several_threads(tmp_path):
    def large():
        model = Net()
        model.table = nn.Parameter(torch.randn(1201, 1001))
        return model

    def go(rank, loads):
        warnings.filterwarnings("ignore", "Since the checkpoint was saved, threads")
        _, engine = saves.start(large, seed=loads)
        engine.load(tmp_path) if loads else engine.save(tmp_path)
        return engine.state_dict()

    saved = ranks.run(partial(go, loads=False), 3)[0]
    toys.assert_same_tensors(ranks.run(partial(go, loads=True), 2, threads=3)[1], saved)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize(
    "settings", [SHARED, stage(1), stage(3), {"precision": "fp16"}, {"offload": "disk"}]
)
def test_a_load_inside_the_loop_takes_the_run_back(tmp_path, settings):
    if "offload" in settings:
        settings = {"offload": shoal.Offload(optimizer="disk", folder=tmp_path / "disk")}

    def train(rank, returns):
        toys.shrink_thresholds()
        model, engine = saves.start(partial(Net, dropout=0.2), **settings)
        folder, returns = tmp_path / str(len(returns)), dict(returns)
        engine.save(folder)
        for micro_batches in engine.batches(toys.sentences(31), 10, 2, epochs=2):
            for batch in micro_batches:
                engine.backward(model(batch))
            if engine.step_count in returns:  # With gradients that must be dropped.
                engine.load(folder, step=returns.pop(engine.step_count))
                continue
            engine.step()
            engine.save(folder)
        return engine.step_count, engine.state_dict()

    steps, weights = ranks.run(partial(train, returns={2: 0, 6: 3}), 2)[0]
    assert steps == 8
    toys.assert_same_tensors(weights, ranks.run(partial(train, returns={}), 2)[0][1])


def samples_of_a_resumed_loop(tmp_path, loop):
    """What `loop` trains on in one run, and in two with a stop between."""

    def run(rank, folder, stops):
        model, engine = saves.start()
        seen = []

        def train(micro_batches):
            seen.extend(int(number) for batch in micro_batches for number in batch)
            engine.backward(model(toys.sentences(1)))
            engine.step()

        def save(**extra):
            engine.save(folder, extra=extra)
            return stops

        loop(engine, engine.load(folder), train, save)
        return seen

    whole, first, second = (
        ranks.run(partial(run, folder=tmp_path / name, stops=stops), 1)[0]
        for name, stops in [("whole", False), ("parts", True), ("parts", False)]
    )
    assert first and second
    return whole, first + second


@pytest.mark.medium
@pytest.mark.parametrize("at", [2, 3, 4])
@pytest.mark.parametrize("where", ["before the step", "after it"])
def test_a_loop_over_epochs_that_saves_inside(tmp_path, at, where):
    def loop(engine, loaded, train, save):
        for epoch in range(loaded.extra["epoch"] if loaded else 0, 3):
            for micro_batches in engine.batches(range(9), 3, 1):
                if where == "before the step" and engine.step_count == at and save(epoch=epoch):
                    return
                train(micro_batches)
                if where == "after it" and engine.step_count == at and save(epoch=epoch):
                    return

    whole, resumed = samples_of_a_resumed_loop(tmp_path, loop)
    assert resumed == whole and len(whole) == 27


def test_a_loop_that_saves_between_epochs(tmp_path):
    def loop(engine, loaded, train, save):
        for epoch in range(loaded.extra["done"] if loaded else 0, 3):
            batches = engine.batches(range(9), 3, 1)
            assert len(batches) == 3
            for micro_batches in batches:
                train(micro_batches)
            if save(done=epoch + 1):
                return

    whole, resumed = samples_of_a_resumed_loop(tmp_path, loop)
    assert resumed == whole and len(whole) == 27


def test_a_stream_is_read_up_to_where_it_stopped(tmp_path):
    def loop(engine, loaded, train, save):
        for micro_batches in engine.batches(iter(range(20)), 3, 1):
            train(micro_batches)
            if engine.step_count == 2 and save():
                return

    whole, resumed = samples_of_a_resumed_loop(tmp_path, loop)
    assert resumed == whole and sorted(whole) == list(range(20))


@pytest.mark.cpu_only
def test_other_data_or_conditions_draw_a_warning(tmp_path):
    def work(rank):
        model, engine = saves.start()
        next(engine.batches(range(9), 3, 1))
        saves.step(model, engine)
        engine.save(tmp_path)
        engine.load(tmp_path)
        assert len(engine.batches(range(9), 3, 1)) == 2
        with pytest.warns(UserWarning, match="middle of 9 samples.*given 12 samples.*new epoch"):
            assert len(list(engine.batches(range(12), 3, 1))) == 4
        torch.set_num_threads(2)
        model = Net()
        optimizer = toys.adamw(model)
        other = shoal.Engine(model, optimizer, shoal.Config(seed=5))
        with pytest.warns(UserWarning, match="seed has gone from 0 to 5.*threads.*another order"):
            other.load(tmp_path, strict=False)

    ranks.run(work, 1)


def test_generators_resume_and_a_new_rank_differs_only_if_the_old_ones_did(tmp_path):
    def draw():
        return torch.rand(()).item(), random.gauss(0, 1), np.random.randn()

    def first(rank):
        _, engine = saves.start()
        random.seed(rank)
        np.random.seed(7)
        draw()
        engine.save(tmp_path)
        return draw()

    def second(rank):
        saves.start(seed=rank)[1].load(tmp_path)
        return draw()

    before, after = ranks.run(first, 2), ranks.run(second, 4)
    assert after[:2] == before
    assert [len(set(numbers)) for numbers in zip(*after, strict=True)] == [1, 4, 1]
