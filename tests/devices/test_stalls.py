"""A steady step waits for the accelerator once, and its loss weights are right all the same."""

import math
import time
import warnings

import pytest
import torch
import transformers
from torch import nn

import shoal
from shoal import Offload
from shoal.compat import hf
from tests.support import accelerator, ranks, toys
from tests.support.device_cases import EVERYTHING


class Tagger(nn.Module):
    """Token 0 has no label, and token 1 has none and makes the activations NaN."""

    def __init__(self, has_norm=False):
        super().__init__()
        self.embedding = nn.Embedding(toys.VOCABULARY, toys.WIDTH)
        self.norm = nn.BatchNorm1d(toys.WIDTH) if has_norm else nn.Identity()
        self.blocks = nn.Sequential(*(toys.Block() for _ in range(4)))
        self.head = nn.Linear(toys.WIDTH, toys.VOCABULARY)
        self.register_buffer("shift", torch.rand(toys.WIDTH))

    def forward(self, tokens):
        hidden = self.embedding(tokens := tokens.flatten()) / (tokens != 1)[:, None] + self.shift
        logits = self.head(self.blocks(self.norm(hidden))).float()
        return nn.functional.cross_entropy(logits, tokens.masked_fill(tokens < 2, -100))


def tagged(count):
    tokens = toys.sentences(count).clamp(min=2)
    return tokens * (toys.sentences(count, seed=2) % 3 > 0)


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (2, {"precision": "bf16", "clip_norm": 1.0}),
        (1, {}),
        (2, {"stage": 0}),
        (2, {"stage": 1, "precision": "fp16"}),
        (2, {"stage": 2, "reduce": "sum"}),
        (2, {"reproducible": True}),
        (4, {"replicas": 2, "reduce_dtype": "bf16"}),
        (2, {"offload": Offload(activations=True)}),
        (2, {"offload": Offload(optimizer="host"), "stage": 2}),
        (2, {"offload": EVERYTHING}),
    ],
    ids=str,
)
def test_a_steady_step_waits_once(simulated, size, settings):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(lambda: Tagger(has_norm=True), toys.adamw, **settings)
        batches, by_step = engine.batches(tagged(36 * size), 6 * size, 2), []
        for step in range(6):
            with accelerator.synchronizations() as waits:
                for tokens in next(batches):
                    engine.backward(model(tokens), (tokens > 1).sum() if step % 2 else None)
                assert math.isfinite(engine.step().loss)
            by_step.append(list(waits))
        return by_step

    for by_step in ranks.run(train, size):
        assert all(len(waits) == 1 for waits in by_step[2:]), by_step[-2:]


@pytest.mark.medium
@pytest.mark.parametrize("is_given", [False, True])
def test_weights_that_stay_on_the_device_give_the_whole_batchs_gradient(simulated, is_given):
    data = tagged(30)
    data[2:4] = data[10:20] = 1  # A micro-batch with no label, and a whole batch.

    def train(rank):
        model, engine = toys.start(Tagger)
        losses = []
        for micro_batches in engine.batches(data, 10, 2, shuffle=False):
            for tokens in micro_batches:
                engine.backward(model(tokens), (tokens > 1).sum() if is_given else None)
            losses.append(engine.step().loss)
        return engine.state_dict(), losses

    torch.manual_seed(0)
    model, losses = Tagger(), []
    optimizer = toys.sgd(model)
    for batch in (data[:10], data[20:]):
        losses.append((loss := model(batch[batch != 1])).item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = model.state_dict(), [losses[0], math.nan, losses[1]]
    torch.testing.assert_close(ranks.run(train, 2)[0], expected, atol=1e-5, rtol=0, equal_nan=True)


def test_a_negative_weight_on_the_device_is_refused_by_the_step(simulated):
    def train(rank):
        model, engine = toys.start(Tagger)
        before, tokens = engine.state_dict(), tagged(2).to(engine.device)
        engine.backward(model(tokens), torch.tensor(1 - 2 * rank, device=engine.device))
        with pytest.raises(shoal.ShoalError, match="not negative, but it is -1"):
            engine.step()
        toys.assert_same_tensors(engine.state_dict(), before)

    ranks.run(train, 2)


@pytest.mark.slow
def test_a_late_rank_is_named_while_the_host_waits_for_the_device(simulated):
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(Tagger, timeout=2)
        tokens = tagged(4)[rank::2].to(engine.device)
        for step in range(6):
            loss = model(tokens)
            time.sleep(7 * (step == 5 and rank == 1))
            engine.backward(loss)
            torch.accelerator.synchronize()
            engine.step()

    with ranks.Job(train, 2) as job:
        error = job.result(0).error
    assert isinstance(error, shoal.RankFailure) and list(error.ranks) == [1], error


def test_a_parameter_that_only_a_loss_without_labels_reached_is_not_stepped(simulated):
    def train(rank):
        model, engine = toys.start(
            lambda: nn.ModuleDict({"a": Tagger(), "b": Tagger()}), toys.adamw
        )
        before, tokens = engine.state_dict(), tagged(4)[rank::2].to(engine.device)
        engine.backward(model["a"](tokens * rank))
        engine.backward(model["b"](tokens * 0))
        engine.step()
        after = engine.state_dict()
        return {name[0] for name in before if not torch.equal(before[name], after[name])}

    assert ranks.run(train, 2) == [{"a"}] * 2


def test_the_trainer_weighs_a_mean_by_its_labels_on_the_device_too(simulated, tmp_path):
    class Trainer(hf.Trainer):
        def _prepare_inputs(self, inputs):  # Transformers does not know this device.
            return {name: value.to(self.model.device) for name, value in inputs.items()}

    def make():
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        drops = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(vocab_size=53, num_hidden_layers=1, **sizes, **drops)
        return transformers.BertForTokenClassification(config)

    tokens = toys.sentences(2)
    labels = (tokens % 2).masked_fill(torch.arange(7) >= torch.tensor([[1], [7]]), -100)

    def train(rank):
        warnings.simplefilter("ignore")
        options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
        options |= {"max_steps": 1, "logging_steps": 1, "save_strategy": "no"}
        arguments = hf.TrainingArguments(tmp_path, dataloader_pin_memory=False, **options)
        rows = [{"input_ids": a, "labels": b} for a, b in zip(tokens, labels, strict=True)]
        (trainer := Trainer(make(), arguments, train_dataset=rows)).train()
        return trainer.model.device.type, trainer.state.log_history[0]["loss"]

    simulated["lenient"] = True
    expected = make()(tokens, labels=labels).loss.item()
    assert ranks.run(train, 1) == [("sim", pytest.approx(expected, abs=2e-4))]
