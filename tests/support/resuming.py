"""A run that is saved and resumed, for the methods that keep state of their own."""

import warnings

import torch

import shoal
from tests.support import ranks, toys

DATA = toys.sentences(120)


def micro_batches(step, count=4):
    return DATA[8 * step : 8 * step + 8].chunk(count)


def start(optimizer, model=toys.Net, seed=0, **settings):
    toys.shrink_thresholds()
    warnings.filterwarnings("ignore", "Offload to the host saves nothing")
    torch.manual_seed(seed)
    model = model()
    return model, shoal.Engine(model, optimizer(model), shoal.Config(**settings))


def train(model, engine, until):
    """Rank r takes every `world_size`th of a step's micro-batches, from the rth on."""
    stats = None
    while engine.step_count < until:
        for batch in micro_batches(engine.step_count)[engine.rank :: engine.world_size]:
            engine.backward(model(batch.to(engine.device)))
        stats = engine.step()
    return stats


def trained(size, steps, optimizer, **settings):
    def run(rank):
        model, engine = start(optimizer, seed=rank, **settings)
        train(model, engine, steps)
        return dict(engine.state_dict())

    first, *others = ranks.run(run, size)
    for other in others:
        toys.assert_same_tensors(other, first)
    return first


def assert_resumes_exactly(folder, size, saved_at, steps, optimizer, **settings):
    """Saves in a run, which must not change it. Returns that run's weights."""

    def run(rank):
        model, engine = start(optimizer, **settings)
        train(model, engine, steps)
        expected = engine.state_dict()
        model, engine = start(optimizer, **settings)
        for step in saved_at:
            train(model, engine, step)
            engine.save(folder)
        train(model, engine, steps)
        toys.assert_same_tensors(engine.state_dict(), expected)
        engine.close()
        for step in saved_at:
            model, engine = start(optimizer, seed=1, **settings)
            engine.load(folder, step=step)
            train(model, engine, steps)
            toys.assert_same_tensors(engine.state_dict(), expected)
            engine.close()
        return dict(expected)

    return ranks.run(run, size)[0]


def resumed(folder, size, steps, optimizer, **settings):
    """The weights of a run from the latest checkpoint, and the state that it had loaded."""

    def run(rank):
        warnings.filterwarnings("ignore", "Since the checkpoint")
        model, engine = start(optimizer, seed=1, **settings)
        engine.load(folder)
        engine.save(folder.parent / "again")
        train(model, engine, steps)
        return dict(engine.state_dict())

    return ranks.run(run, size)[0], method_arrays(folder.parent / "again")


def method_arrays(folder):
    from shoal.checkpoint.readers import open_checkpoint, require_checkpoint

    with open_checkpoint(require_checkpoint(folder, None)) as checkpoint:
        (method,) = checkpoint.methods.values()
        return {(n, p): each.read() for p in method.arrays for n, each in method.arrays[p].items()}


def gradients(model, step, worker=0, workers=1):
    """Of the mean loss over a worker's micro-batches, in plain torch."""
    batches = micro_batches(step)[worker::workers]
    return torch.autograd.grad(sum(map(model, batches)) / len(batches), list(model.parameters()))
