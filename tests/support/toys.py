"""Small models and data, and two ways to train them: with Shoal, and with plain PyTorch."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

import shoal
from shoal.checkpoint.format import stored
from shoal.optim import stores
from shoal.sharding.grads import embedding_rows
from shoal.sharding.layout import blocks
from shoal.sharding.params import saved_tensors
from shoal.sharding.partitioned import disk_buffers, ordered_reducer, requests, schedule
from shoal.sharding.shared import reducer as shared_sums
from shoal.system import scratch_files
from tests.support import groups, ranks

VOCABULARY, WIDTH = 53, 48


def shrink_thresholds():
    """So that tiny models are chunked, deferred and waited for as large ones are."""
    shared_sums.CHUNK = 1024
    shared_sums.DEFERRED_BYTES = 8192
    shared_sums.FIRST_WAIT_SECONDS = 0.05
    embedding_rows.LARGE_TABLE = 1
    ordered_reducer.DEFERRED_BYTES = 8192
    schedule.PREFETCHED = schedule.KEPT = blocks.LEAST_OUTER_BYTES = 0
    requests.BATCH_BYTES = 40_000  # Some buckets travel alone, and some together.
    stores.WINDOW = scratch_files.PAGE
    saved_tensors.SMALLEST_OFFLOADED = 1
    stored.WINDOW, disk_buffers.WINDOW = 700, 1024


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 70), nn.Linear(70, WIDTH)
        self.dropout = nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.dropout(self.down(self.up(self.norm(hidden)).tanh()))


class Net(nn.Module):
    """A language model with a tied head. `route` may change the path through its blocks."""

    def __init__(self, dropout=0.0, route=None, tied=True, **embedding_options):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, **embedding_options)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.head.weight = self.embedding.weight
        self.route = route

    def forward(self, tokens):
        hidden = self.embedding(tokens[:, :-1]) / 4
        if self.route:
            hidden = self.route(self.blocks, hidden, tokens)
        else:
            for block in self.blocks:
                hidden = block(hidden)
        logits = self.head(hidden).flatten(0, 1)
        return functional.cross_entropy(logits.float() / 4, tokens[:, 1:].flatten())


def sentences(count, length=7, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (count, length), generator=generator)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(model):
    # With a smaller eps, Adam turns rounding noise in a zero gradient into a whole step.
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)


def start(model=Net, optimizer=sgd, **settings):
    torch.manual_seed(0)
    model = model()
    return model, shoal.Engine(model, optimizer(model), shoal.Config(**settings))


def take_step(model, engine):
    engine.backward(model(sentences(2, seed=engine.rank).to(engine.device)))
    return engine.step()


@dataclass
class Result:
    weights: dict
    losses: list
    norms: list


@dataclass
class Training:
    """A training run, described once for both implementations."""

    model: Callable = Net
    optimizer: Callable = sgd
    scheduler: Callable | None = None
    # Yields (loss, weight) for each backward call of one micro-batch.
    losses: Callable = lambda model, batch: [(model(batch), 1.0)]
    before_step: Callable = lambda model, step: None
    data: object = field(default_factory=lambda: sentences(31))
    batch_size: int = 10
    micro_batch_size: int = 2
    shuffle: bool = False
    config: dict = field(default_factory=dict)

    def but(self, **settings):
        return replace(self, config=self.config | settings)

    def build(self):
        model = self.model()
        optimizers = self.optimizer(model)
        optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
        return model, optimizers, [self.scheduler(o) for o in optimizers if self.scheduler]

    def with_shoal(self, size, threads=1):
        """`size` may also be a layout of hosts."""
        if isinstance(size, str):
            results = groups.run(self.on_rank, size)
        else:
            results = ranks.run(self.on_rank, size, threads=threads)
        for other in results[1:]:
            assert_identical(other, results[0])
        return results[0]

    def on_rank(self, rank):
        shrink_thresholds()
        warnings.filterwarnings("ignore", "Offload to the host saves nothing")
        torch.manual_seed(rank)  # All must start from rank 0's weights.
        model, optimizers, schedulers = self.build()
        engine = shoal.Engine(model, optimizers, shoal.Config(**self.config), scheduler=schedulers)
        losses, norms = [], []
        for micro_batches in engine.batches(
            self.data, self.batch_size, self.micro_batch_size, shuffle=self.shuffle
        ):
            self.before_step(model, engine.step_count)
            for batch in micro_batches:
                for loss, weight in self.losses(model, batch):
                    engine.backward(loss, weight)
            stats = engine.step()
            losses.append(stats.loss)
            norms.append(stats.grad_norm)
        return Result(engine.state_dict(), losses, norms)

    def with_torch(self):
        torch.manual_seed(0)
        model, optimizers, schedulers = self.build()
        losses, norms = [], []
        for step, first in enumerate(range(0, len(self.data), self.batch_size)):
            self.before_step(model, step)
            samples = list(self.data[first : first + self.batch_size])
            total_loss = total_weight = 0.0
            for at in range(0, len(samples), self.micro_batch_size):
                batch = default_collate(samples[at : at + self.micro_batch_size])
                for loss, weight in self.losses(model, batch):
                    if weight:
                        (loss * weight).backward()
                        total_loss += loss.item() * float(weight)
                        total_weight += float(weight)
            divisor = 1.0 if self.config.get("reduce") == "sum" else total_weight
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to_dense() / divisor
            limit = self.config.get("clip_norm", math.inf)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), limit).item())
            losses.append(total_loss / divisor)
            for stepper in [*optimizers, *schedulers]:
                stepper.step()
            model.zero_grad()
        return Result(model.state_dict(), losses, norms)

    def assert_matches_torch(self, size=3):
        assert_close(self.with_shoal(size), self.with_torch())

    def assert_same_bits_on_any_ranks(self):
        first = self.with_shoal(1)
        for size in (2, 3, 4):
            assert_identical(self.with_shoal(size), first)
        return first


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual.weights, expected.weights, atol=tolerance, rtol=0)
    torch.testing.assert_close(actual.losses, expected.losses, atol=0, rtol=10 * tolerance)
    torch.testing.assert_close(actual.norms, expected.norms, atol=0, rtol=10 * tolerance)


def assert_identical(actual, expected):
    assert_same_tensors(actual.weights, expected.weights)
    assert (actual.losses, actual.norms) == (expected.losses, expected.norms)


def assert_same_tensors(actual, expected):
    assert list(actual) == list(expected)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
