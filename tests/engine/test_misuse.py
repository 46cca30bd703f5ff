"""Mistakes that would otherwise give a wrong result silently."""

import re
from functools import partial

import pytest
import torch
from torch import nn, optim

import shoal
from tests.support import ranks, toys
from tests.support.toys import Net

pytestmark = pytest.mark.usefixtures("placement")


@pytest.mark.parametrize(
    "setting",
    [
        {"stage": 4},
        {"stage": True},
        {"placement": "sharded"},
        {"device": "gpu"},
        {"offload": "cpu"},
        {"precision": "bfloat16"},
        {"reproducible": 1},
        {"clip_norm": 0},
        {"clip_norm": "auto"},
        {"clip_norm": float("nan")},
        {"reduce": "max"},
        {"seed": 1.5},
        {"timeout": 0},
        {"timeout": float("inf")},
    ],
    ids=str,
)
def test_wrong_settings(setting):
    ((name, value),) = setting.items()
    with pytest.raises(shoal.ConfigError, match=f"{name} must be .*, not {value!r}"):
        shoal.Config(**setting)


def aliased(model):
    model.blocks[1].up.weight.data = model.blocks[0].up.weight.data
    return {}


def scheduled(model, kind, given=True):
    optimizer = toys.sgd(model)
    return {"optimizer": optimizer if given else toys.sgd(model), "scheduler": kind(optimizer)}


REFUSED = {
    "LBFGS cannot be sharded": lambda m: {"optimizer": optim.LBFGS(m.parameters())},
    "SparseAdam cannot": lambda m: {"optimizer": optim.SparseAdam(m.parameters())},
    "differentiable": lambda m: {"optimizer": optim.SGD(m.parameters(), differentiable=True)},
    "not a parameter of the model": lambda m: {"optimizer": toys.sgd(Net())},
    "in the optimizers twice": lambda m: {"optimizer": [toys.sgd(m), toys.sgd(m)]},
    "not a Config": lambda m: {"optimizer": shoal.Config()},
    "must be a shoal.Config": lambda m: {"config": {"stage": 3}},
    "needs a metric": partial(scheduled, kind=optim.lr_scheduler.ReduceLROnPlateau),
    "was not given": partial(scheduled, kind=optim.lr_scheduler.LinearLR, given=False),
    "torch.float8_e5m2": lambda m: {"optimizer": toys.sgd(m.to(torch.float8_e5m2))},
    "over the same memory": aliased,
    "has no shape yet": lambda m: setattr(m, "lazy", nn.LazyLinear(3)) or {},
    "init must be": lambda m: {"init": m.state_dict()},
}


@pytest.mark.sweep
@pytest.mark.parametrize("words", REFUSED)
def test_refused_at_the_start_with_the_model_untouched(words):
    def start(rank):
        model = Net()
        arguments = REFUSED[words](model)
        address = model.head.weight.data_ptr()
        with pytest.raises(shoal.ConfigError, match=words):
            shoal.Engine(model, **arguments)
        assert model.head.weight.data_ptr() == address
        toys.take_step(*toys.start())

    ranks.run(start, 2)


@pytest.mark.cpu_only
def test_a_model_too_large_for_memory():
    def start(rank):
        model = nn.Linear(10**6, 10**6, bias=False, device="meta")
        shoal.Engine(model, toys.adamw(model), init=lambda module: None)

    for error in ranks.errors(start, 2):
        assert isinstance(error, shoal.ConfigError)
        assert re.search(r"needs 16,000.0 GB .*optimizer state 8,000.0 GB.* available", str(error))


@torch.no_grad()
def edit(model, _):
    model.blocks[0].up.bias.add_(1)


RAISES_AT_THE_STEP = {
    "'blocks.0.up.bias' changed outside": edit,
    "changed outside the engine": lambda m, _: setattr(m.head.weight, "data", m.head.weight + 1),
    "added to the model, removed or replaced": lambda m, _: setattr(m, "head", nn.Linear(2, 2)),
    "has no place for it": lambda _, o: o.add_param_group({"params": torch.ones(1)}),
    "in different calls": lambda _, optimizer: optimizer.zero_grad(),
    "have different edits": lambda m, _: setattr(m.head.weight, "grad", m.head.weight.detach() * 0),
}


@pytest.mark.medium
@pytest.mark.parametrize("words", RAISES_AT_THE_STEP)
def test_one_ranks_mistake_stops_the_step_on_all(words):
    def train(rank):
        model = Net()
        optimizer, weight = toys.sgd(model), model.blocks[2].up.weight
        engine = shoal.Engine(model, optimizer)
        before = weight.clone()
        engine.backward(model(toys.sentences(2)))
        engine.barrier()
        if rank == 1:
            RAISES_AT_THE_STEP[words](model, optimizer)
        is_relayed = rank == 0 and "different" not in words
        with pytest.raises(shoal.ShoalError, match="On rank 1: .*" * is_relayed + words):
            engine.step()
        assert torch.equal(weight.float(), before) and engine.step_count == 0
        if words != "in different calls":  # That ends the job.
            engine.barrier()

    ranks.run(train, 2)


RAISES_AT_ONCE = {
    r"not of shape \(53, 48\)": lambda m, o, e: e.backward(m.head.weight * 2),
    "not negative": lambda m, o, e: e.backward(m(toys.sentences(1)), -1),
    "must be finite": lambda m, o, e: e.backward(m(toys.sentences(1)), float("nan")),
    "must be one number": lambda m, o, e: e.backward(m(toys.sentences(1)), torch.ones(2)),
    "needs the engines": lambda m, o, e: shoal.backward(m(toys.sentences(1)), []),
    "op must be": lambda m, o, e: e.all_reduce(1, "avg"),
    "takes a number or a tensor": lambda m, o, e: e.all_reduce([1]),
    "belongs to another Engine": lambda m, o, e: shoal.Engine(m),
}


@pytest.mark.sweep
@pytest.mark.parametrize("words", RAISES_AT_ONCE)
def test_raises_at_once_and_the_step_can_continue(words):
    def train(rank):
        model = Net()
        optimizer = toys.sgd(model)
        engine = shoal.Engine(model, optimizer)
        optimizer.zero_grad()  # A harmless habit.
        engine.backward(model(toys.sentences(2)))
        with pytest.raises(shoal.ShoalError, match=words):
            RAISES_AT_ONCE[words](model, optimizer, engine)
        assert engine.step().grad_norm > 0

    ranks.run(train, 1)


def test_a_graph_from_before_the_step_is_refused():
    def train(rank):
        model, engine = toys.start()
        stale = model(toys.sentences(2))
        toys.take_step(model, engine)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            engine.backward(stale)

    ranks.run(train, 2)


@pytest.mark.parametrize("recover", [False, True])
def test_a_backward_that_fails_midway(recover):
    def train(rank):
        model, engine = toys.start()
        if rank == 1:
            hook = model.blocks[0].up.weight.register_hook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                engine.backward(model(toys.sentences(2)))
            hook.remove()
        if recover:
            engine.zero_grad()
        else:
            with pytest.raises(shoal.ShoalError, match="failed midway"):
                engine.step()
        return toys.take_step(model, engine)

    assert ranks.run(train, 2) == ranks.run(lambda rank: toys.take_step(*toys.start()), 2)


def test_a_trainable_parameter_in_no_optimizer_warns():
    def train(rank):
        model, engine = toys.start(optimizer=lambda model: toys.sgd(model.blocks))
        with pytest.warns(match="'embedding.weight' requires a gradient"):
            toys.take_step(model, engine)

    ranks.run(train, 1)


def test_unfreezing_a_dtype_that_cannot_be_trained():
    def train(rank):
        model, engine = toys.start(
            lambda: nn.Linear(2, 2, dtype=torch.cfloat).requires_grad_(False)
        )
        engine.backward(model.requires_grad_()(torch.ones(2).cfloat()).abs().sum())

    assert "torch.complex64" in str(ranks.errors(train, 1)[0])
