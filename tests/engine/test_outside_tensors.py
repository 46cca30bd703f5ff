"""Tensors that an optimizer holds outside the model, such as a loss's temperature."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import shoal
from tests.support import ranks, toys

DATA = toys.sentences(12)


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(toys.VOCABULARY, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    temperature, head = torch.tensor(0.7, requires_grad=True), nn.Linear(8, toys.VOCABULARY)
    optimizers = [
        torch.optim.SGD([*model.parameters(), temperature], lr=0.1, momentum=0.9),
        torch.optim.Adagrad(head.parameters(), lr=0.1, eps=1e-3),
    ]

    def loss_of(batch):
        return cross_entropy((head(model(batch[:, :-1])) / temperature).mT, batch[:, 1:])

    return model, optimizers, loss_of, [temperature, *head.parameters(), *model.parameters()]


def move(tensors, device):
    for tensor in tensors:
        tensor.data = tensor.data.to(device)


def test_they_are_summed_clipped_saved_and_resumed(tmp_path, placement):
    def train(rank, folder, until):
        model, optimizers, loss_of, tensors = build()
        with torch.no_grad():
            tensors[0] += rank
        engine = shoal.Engine(model, optimizers, shoal.Config(clip_norm=0.1))
        engine.load(folder)
        for micro_batches in engine.batches(DATA, 4, 1, shuffle=False):
            for batch in micro_batches:
                engine.backward(loss_of(batch))
            if engine.step().step == until:
                break
        engine.save(folder)
        assert engine.state_dict().keys() == model.state_dict().keys()
        assert not shoal.Engine(build()[0]).load(folder).unexpected
        engine.close()
        return [tensor.detach().clone() for tensor in tensors]

    _, optimizers, loss_of, expected = build()
    for batch in DATA.split(4):
        loss_of(batch).backward()
        assert nn.utils.clip_grad_norm_(expected, 0.1) > 0.1
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    (alone,) = ranks.run(lambda rank: train(rank, tmp_path / "alone", None), 1)
    torch.testing.assert_close(alone, expected, atol=1e-5, rtol=0)
    ranks.run(lambda rank: train(rank, tmp_path / "parts", 2), 2)
    for result in ranks.run(lambda rank: train(rank, tmp_path / "parts", None), 3):
        torch.testing.assert_close(result, alone, atol=0, rtol=0)


def test_with_tensor_parallelism(placement):
    def train(rank, **settings):
        model, (optimizer, _), loss_of, tensors = build()
        engine = shoal.Engine(model, optimizer, shoal.Config(**settings))
        move(tensors[1:3], engine.device)
        for batch in next(engine.batches(DATA, 4, 2)):
            engine.backward(loss_of(batch))
        engine.step()
        return tensors[0].item()

    split = {"tensor_parallel": 2, "tp_plan": {"1": "colwise", "2": "rowwise"}}
    (expected,) = ranks.run(train, 1)
    assert ranks.run(lambda rank: train(rank, **split), 4) == pytest.approx([expected] * 4)


def test_an_optimizer_that_the_engine_was_not_given_is_refused():
    def train(rank):
        model, (optimizer, other), loss_of, tensors = build()
        engine = shoal.Engine(model, optimizer)
        move(tensors[1:3], engine.device)
        for step in range(2):
            engine.backward(loss_of(DATA[rank::2][step:]))
            engine.step()
            nn.utils.clip_grad_norm_(tensors[1:3], 0.01)
            with pytest.raises(shoal.ShoalError, match="Give it to the Engine too"):
                other.step()
        engine.backward(loss_of(DATA[rank::2]))
        other.zero_grad(set_to_none=False)  # As for a discriminator, which has a loss of its own.
        sum(tensor.sum() for tensor in tensors[1:3]).backward()
        other.step()

    ranks.run(train, 2)
