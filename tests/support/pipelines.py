"""Models for pipelines, and one run of each: under an engine, or in plain PyTorch."""

from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional as F

import shoal
from tests.support import families, toys

WIDTH = 16


def sentences(count=21):
    """Each micro-batch of two has a length of its own, and padding."""
    return [families.samples(count, 7 + at // 2 % 4)[at] for at in range(count)]


def rows(count=21):
    generator = torch.Generator().manual_seed(1)
    pairs = torch.randn(count, 2, WIDTH, generator=generator)
    return [{"x": x, "y": y} for x, y in pairs]


def images(count=21):
    generator = torch.Generator().manual_seed(1)
    return [(torch.randn(3, 8, 8, generator=generator), at % 5) for at in range(count)]


def language_loss(model, batch):
    return {"loss": model(**batch).loss, "weight": families.count_targets(batch)}


def squared_error(model, batch):
    return {"loss": F.mse_loss(model(batch["x"]), batch["y"]), "weight": len(batch["x"])}


class VisionTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.norm = nn.Linear(WIDTH, 5), nn.LayerNorm(WIDTH)  # Not in the order of use.
        self.token, self.positions = (nn.Parameter(torch.randn(1, n, WIDTH)) for n in (1, 5))
        self.patches = nn.Conv2d(3, WIDTH, 4, 4)
        layer = lambda: nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, batch_first=True)  # noqa: E731
        self.blocks = nn.Sequential(*(layer() for _ in range(4)))

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x + self.gain * self.linear(x).tanh()


class Stack(nn.Module):
    """`run(self, x)` is its forward."""

    def __init__(self, run=None, block=Layer, count=4):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(count))
        self.last, self.run = nn.Linear(WIDTH, WIDTH), run or Stack.in_order

    def forward(self, x):
        return self.last(self.run(self, self.first(x)))

    def in_order(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@dataclass
class Case:
    make: object
    loss: object = squared_error
    data: list = field(default_factory=rows)
    optimizer: object = families.sgd

    def build(self):
        torch.manual_seed(0)
        return self.make()

    def start(self, init=None, **settings):
        model = self.build()
        config = shoal.Config(**{"clip_norm": 1.0, "timeout": 30} | settings)
        return model, shoal.Engine(model, self.optimizer(model), config, init=init)

    def take_steps(self, model, engine, until=3):
        """Five micro-batches a step, and then one. Returns the figures and the weights."""
        figures, batches = [], engine.batches(self.data, 10, 2, shuffle=False)
        while engine.step_count < until:
            engine.forward_backward(next(batches), lambda batch: self.loss(model, batch))
            stats = engine.step()
            figures.append([stats.loss, stats.grad_norm])
        return torch.tensor(figures), dict(engine.state_dict())

    def with_shoal(self, **settings):
        model, engine = self.start(**settings)
        result = self.take_steps(model, engine)
        engine.close()
        return result

    def with_torch(self):
        model, figures = self.build(), []
        optimizer = self.optimizer(model)
        for start in range(0, len(self.data), 10):
            batches = torch.utils.data.DataLoader(self.data[start : start + 10], 2)
            results = [self.loss(model, batch) for batch in batches]
            total = sum(each["weight"] for each in results)
            (loss := sum(each["loss"] * each["weight"] for each in results) / total).backward()
            figures.append([loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()])
            optimizer.step(), optimizer.zero_grad()
        return torch.tensor(figures), dict(model.state_dict())


def family(name, optimizer=families.sgd, prepare=lambda model: None, **options):
    def make():
        prepare(model := families.build(name, num_hidden_layers=4, **options))
        return model

    return Case(make, language_loss, sentences(), optimizer)


def classify(model, batch):
    return {"loss": F.cross_entropy(model(batch[0]), batch[1]), "weight": len(batch[1])}


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=2e-5, msg=lambda m: f"{name}: {m}")


def assert_identical(actual, expected):
    assert torch.equal(actual[0], expected[0])
    toys.assert_same_tensors(actual[1], expected[1])
