"""What a model may do between its blocks, and still be cut without an edit."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import shoal
from shoal.parallel.pipeline import links, stage_pass
from tests.support import architectures, pipelines, ranks, toys
from tests.support.pipelines import WIDTH, Case, Layer, Stack, assert_close, squared_error


class Pair(NamedTuple):
    hidden: torch.Tensor
    memory: torch.Tensor


class TwoStreams(Layer):
    def forward(self, pair, mask):
        hidden = super().forward(pair.hidden + pair.memory * mask)
        return Pair(hidden, pair.memory + hidden.sin()), mask


def two_streams(self, x):
    pair, mask = Pair(x, x.cos()), torch.arange(WIDTH) % 2
    for block in self.blocks:
        pair, mask = block(pair, mask=mask)
    return pair.hidden * pair.memory


def skips(self, x):
    kept = []
    for block in self.blocks[:2]:
        kept.append(x := block(x))
    for block in self.blocks[2:]:
        x = block(x + kept.pop())
    return x


def in_place(self, x):
    total, columns = torch.zeros_like(x), torch.zeros(4, *x.shape)
    for at, block in enumerate(self.blocks):
        x = block(x).clone()
        x *= 0.9
        total += x
        columns.narrow(0, at, 1).copy_(x)
    return x + total + columns.mean(0)


def by_value(self, x):
    for block in self.blocks:
        x = block(x) if x.sum().item() > 0 else block(-x)
    return x


def skipping(self, x):
    """Some micro-batches never reach the last blocks."""
    for block in self.blocks[: 1 if x[0, 0] > 0 else 4]:
        x = block(x)
    return x


def checkpointed(self, x):
    for block in self.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return x


def repeated(self, x):
    """Only some micro-batches go around twice, and not the first."""
    return self.in_order(self.in_order(x)) if x.sum() > 1 else self.in_order(x)


class Noting(Layer):
    def forward(self, x, losses):
        x = super().forward(x)
        losses.append(x.square().mean())
        self.penalty = x.abs().mean()
        return x


def auxiliary(self, x):
    self.losses = []
    for block in self.blocks:
        x = block(x, self.losses)
    return x


def with_auxiliary(model, batch):
    result = squared_error(model, batch)
    result["loss"] = result["loss"] + sum(model.losses) + sum(b.penalty for b in model.blocks)
    return result


def with_hooks(model, batch):
    features = []
    hooks = [b.register_forward_hook(lambda m, x, y: features.append(y)) for b in model.blocks]
    try:
        result = squared_error(model, batch)
    finally:
        for hook in hooks:
            hook.remove()
    return result | {"loss": result["loss"] + torch.stack(features).square().mean()}


def two_calls(model, batch):
    with torch.no_grad():
        target = model(batch["y"] * 2)
    x, y = model(batch["x"]), model(batch.pop("y"))
    return {"loss": F.mse_loss(x, y) + F.mse_loss(x, target), "weight": len(x)}


class TiedByHand(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(toys.VOCABULARY, WIDTH), nn.Embedding(16, WIDTH)
        self.blocks = nn.Sequential(*(Layer() for _ in range(4)))

    def forward(self, tokens):
        x = self.words(tokens) + self.places.weight[: tokens.shape[1]]
        return self.blocks(x) @ self.words.weight.T


def next_token(model, batch):
    logits, tokens = model(batch["input_ids"][:, :-1]), batch["input_ids"][:, 1:]
    return {"loss": F.cross_entropy(logits.mT, tokens), "weight": tokens.numel()}


def normalized_layer():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, 0.1))


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=toys.VOCABULARY, dropout_rate=0.0, decoder_start_token_id=0, **sizes
    )
    return transformers.T5ForConditionalGeneration(config)


@dataclass
class State:
    hidden: torch.Tensor


class Updating(Layer):
    def __init__(self):
        super().__init__()
        self.notes, self.size = {}, 0.0

    def forward(self, state):
        state.hidden = super().forward(state.hidden)
        self.notes["mean"], self.size = state.hidden.mean(), state.hidden.norm().item()
        return state


def updating(self, x):
    hidden = self.in_order(State(x)).hidden
    return hidden + sum(block.notes["mean"] + block.size / 100 for block in self.blocks)


def editing_the_batch(model, batch):
    batch["y"] -= 1
    return squared_error(model, batch)


def sometimes_twice(model, batch):
    """One replica's micro-batch may then be finished while another's is not."""
    x = model(batch["x"]) if batch["x"][0, 0] > 0 else batch["x"]
    return squared_error(model, batch | {"x": x})


class Remembering(Layer):
    memory, total = torch.zeros(1, WIDTH), 0.0

    def forward(self, x):
        x = super().forward(x + self.memory.mean(0) + self.total)
        self.memory, self.total = x.detach().repeat(300, 1), self.total + x.mean().item() / 10
        return x


def twice_normalized():
    return Stack(lambda self, x: self.in_order(self.in_order(x)), normalized_layer)


def with_statistics():
    return nn.Sequential(nn.BatchNorm1d(WIDTH, 0.1, affine=False), Stack())


CASES = {
    "edits of a dataclass and of attributes": Case(lambda: Stack(updating, Updating)),
    "state from one micro-batch to the next": Case(lambda: Stack(block=Remembering)),
    "edits of the batch": Case(Stack, editing_the_batch),
    "a second call for some": Case(Stack, sometimes_twice),
    "statistics before the blocks": Case(with_statistics, data=pipelines.rows(22)),
    "several tensors": Case(lambda: Stack(two_streams, TwoStreams)),
    "skip connections": Case(lambda: Stack(skips)),
    "edits in place": Case(lambda: Stack(in_place)),
    "branches on values": Case(lambda: Stack(by_value)),
    "skipped stages": Case(lambda: Stack(skipping)),
    "checkpoints": Case(lambda: Stack(checkpointed)),
    "more rounds than scheduled": Case(lambda: Stack(repeated)),
    "auxiliary losses": Case(lambda: Stack(auxiliary, Noting), with_auxiliary),
    "hooks": Case(Stack, with_hooks),
    "several calls": Case(Stack, two_calls),
    "tied by hand": Case(TiedByHand, next_token, pipelines.sentences()),
    "batch norms": Case(lambda: Stack(block=normalized_layer), data=pipelines.rows(22)),
    "encoder and decoder": Case(t5, pipelines.language_loss, pipelines.sentences()),
}


@pytest.mark.medium
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (3, {"pipeline_parallel": 3}),
        (2, {"pipeline_parallel": 2, "pipeline_schedule": "interleaved"}),
        pytest.param(
            4,
            {
                "pipeline_parallel": 2,
                "pipeline_schedule": "zero_bubble",
                "placement": "partitioned",
            },
            marks=pytest.mark.slow,
        ),
    ],
    ids=str,
)
def test_models_match_one_process(size, settings):
    def work(rank):
        toys.shrink_thresholds()
        stage_pass.ALWAYS_SENT = links._INLINE_BYTES = 4
        warnings.filterwarnings("ignore", "The zero-bubble schedule")
        has_replicas = size > settings["pipeline_parallel"]  # Each would have a state of its own.
        names = [name for name in CASES if not (has_replicas and name.startswith("state from"))]
        return {name: CASES[name].with_shoal(**settings) for name in names}

    for name, actual in ranks.run(work, size, 120)[-1].items():
        assert_close(actual, CASES[name].with_torch(), name)


def test_a_pass_that_is_run_again_updates_statistics_once():
    def work(rank):
        case = Case(twice_normalized, data=pipelines.rows(22))
        counts = case.with_shoal(pipeline_parallel=2)[1].items()
        assert {int(value) for name, value in counts if "batches_tracked" in name} == {22}

    ranks.run(work, 2)


class Scoring(Layer):
    def forward(self, x):
        y = super().forward(x)
        self.sum, self.masked = y.square().sum(), y[x > 0].square().mean()
        return y


def added_in_place(self, x):
    self.total = torch.zeros(())
    for block in self.blocks:
        x = block(x)
        self.total += block.sum / len(x)
    return x


def test_a_loss_is_weighed_by_the_terms_of_all_stages():
    """As the unsplit run does, it takes the first three and refuses the others."""
    losses = [
        lambda m, y, target: F.mse_loss(y, target, reduction="sum") + m.blocks[0].sum,
        lambda m, y, target: m.total + F.mse_loss(y, target),
        lambda m, y, target: m.blocks[0].masked,
        lambda m, y, target: F.mse_loss(y, target) + m.blocks[0].sum,
        lambda m, y, target: F.mse_loss(y, target) + m.blocks[0].masked,
    ]

    def work(rank, **settings):
        for loss in losses:
            model, engine = Case(lambda: Stack(added_in_place, Scoring)).start(**settings)
            batches = next(engine.batches(pipelines.rows(), 9, 2))
            engine.forward_backward(batches, lambda b: loss(model, model(b["x"]), b["y"]))  # noqa: B023
            try:
                yield engine.step().grad_norm
            except shoal.ShoalError as error:
                yield str(error)
            engine.close()

    expected = ranks.run(lambda rank: list(work(rank)), 1)[0]
    assert list(map(type, expected)) == [float] * 3 + [str] * 2
    actual = ranks.run(lambda rank: list(work(rank, pipeline_parallel=3)), 3)[0]
    assert actual == pytest.approx(expected)


def test_only_what_later_stages_use_is_sent():
    """The embeddings, which Llama's forward still holds, cross only with the first micro-batch."""

    def work(rank):
        stage_pass.ALWAYS_SENT, send, sent = 0, links.Links.send, []

        def counting(self, peer, key, value):
            sent.append(len(value.get("tensors") or value.get("gradients")))
            send(self, peer, key, value)

        links.Links.send = counting
        case = pipelines.family("qwen2", prepare=lambda m: m.activation_checkpointing_enable())
        case.take_steps(*case.start(pipeline_parallel=2), until=2)
        return sent

    (first, *later), gradients = ranks.run(work, 2)
    assert first > 1 and later == [1] * 9 and gradients == [1] * 10


def compare_architectures(kinds):
    def work(rank):
        warnings.simplefilter("ignore")
        for kind in kinds:
            plain, model = architectures.build(kind), architectures.build(kind)
            optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, model)]
            engine = shoal.Engine(model, optimizers[1], shoal.Config(pipeline_parallel=2))
            batches = [architectures.TOKENS[:, :length] for length in (8, 6, 7)]

            def loss(model, tokens):
                return {"loss": model(input_ids=tokens, labels=tokens).loss, "weight": 1}

            architectures.check_samples(engine, plain)
            engine.forward_backward(batches, lambda tokens, model=model: loss(model, tokens))
            (sum(loss(plain, tokens)["loss"] for tokens in batches) / 3).backward()
            engine.step(), optimizers[0].step()
            torch.testing.assert_close(
                dict(engine.state_dict()), dict(plain.state_dict()), rtol=1e-4, atol=1e-4, msg=kind
            )
            engine.close()

    ranks.run(work, 2, 60 * len(kinds))


@pytest.mark.slow
def test_architectures_that_differ_between_their_blocks():
    compare_architectures(["opt", "gemma3n_text", "qwen3_next", "mamba", "gemma2"])
