"""With no weight, a step is that of one process on the whole batch, whatever the micro-batches."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, default_collate

import shoal
from tests.support import ranks, small_models, toys

CLASSES = 11


def padded(count=7):
    """Each sample has another number of labels, and two in a row have none."""
    tokens = toys.sentences(count, length=6) % CLASSES
    kept = torch.tensor([5, 2, 0, 0, 6, 1, 3] * count)[:count, None] > torch.arange(6)
    return [
        {"input_ids": row, "labels": row.roll(1).where(mask, -100)}
        for row, mask in zip(tokens, kept, strict=True)
    ]


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(CLASSES, 8), nn.Tanh(), nn.Linear(8, CLASSES))


def by_token(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def masked(logits, labels):
    return (
        by_token(logits, labels.abs() % CLASSES, reduction="none") * (labels >= 0).flatten()
    ).sum()


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda context, loss: context.save_for_backward(loss) or loss.clone())
    backward = staticmethod(lambda context, gradient: gradient)


def penalty(model):
    return sum(p.square().mean() + p.abs().sum() / 100 for p in model.parameters())


LOSSES = {
    "tokens": lambda x, y, m: by_token(x, y),
    "tokens, in two dimensions": lambda x, y, m: F.cross_entropy(x.mT, y),
    "smoothed": lambda x, y, m: by_token(x, y, label_smoothing=0.2),
    "class weights": lambda x, y, m: by_token(x, y, weight=torch.arange(1.0, CLASSES + 1)),
    "scaled and cast": lambda x, y, m: (by_token(x, y).double() * 3 / 4).mean().reshape(1),
    "with a penalty": lambda x, y, m: by_token(x, y) + 0.1 * penalty(m),
    "two heads": lambda x, y, m: torch.stack([by_token(x, y), by_token(2 * x, y)]).mean(),
    "masked": lambda x, y, m: masked(x, y) / (y >= 0).sum(),
    "masked and clamped": lambda x, y, m: masked(x, y) / (y >= 0).sum().clamp(min=1),
    "scaled mask": lambda x, y, m: (x[..., 0] * ((y != 3) / (y != 3).float().mean())).mean(),
    "selected": lambda x, y, m: x[y >= 0].square().mean(),
    "squares": lambda x, y, m: F.mse_loss(x, torch.ones_like(x)),
    "two over samples": lambda x, y, m: F.huber_loss(x, x.detach() * 0) - x[:, 0].mean(),
    "soft targets": lambda x, y, m: F.cross_entropy(x[:, 0], x[:, 1].detach().softmax(1)),
    "margins": lambda x, y, m: F.multi_margin_loss(x[:, 0], y[:, 0].abs() % CLASSES),
    "guarded": lambda x, y, m: torch.where((y >= 0).any(), by_token(x, y).nan_to_num(), 0.0),
    "or zero": lambda x, y, m: by_token(x, y) if (y >= 0).any() else x.sum() * 0,
    "with all weights in the graph": lambda x, y, m: by_token(x, y) + 0 * x.sum(),
    "orthogonal": lambda x, y, m: by_token(x, y) + (m[2].weight @ m[2].weight.T).square().sum(),
    "over all positions": lambda x, y, m: by_token(x, y, reduction="sum") / y.numel(),
    "over class weights": lambda x, y, m: (
        by_token(x, y, weight=torch.arange(1.0, CLASSES + 1), reduction="sum")
        / (y + 1).relu().sum()
    ),
    "over a constant": lambda x, y, m: by_token(x, y, reduction="sum") / 100,
    "by position": lambda x, y, m: x.square().mean(0).mean(),
    "a sum by position": lambda x, y, m: x.square().sum(0).mean(),
    "sample by sample": lambda x, y, m: sum(row.square().mean() for row in x) / len(x),
    "head by head": lambda x, y, m: sum(by_token(x * head, y) for head in (1, 2)),
    "view by view": lambda x, y, m: sum(m((y + view) % 5).square().mean() for view in (1, 2)),
    "stacked heads": lambda x, y, m: torch.stack([x.flatten(), x.flatten() ** 2]).sum(0).mean(),
    "a running total": lambda x, y, m: 0 + by_token(x, y),
    "a sum": lambda x, y, m: by_token(x, y, reduction="sum"),
    "two sums": lambda x, y, m: masked(x, y) - 0.5 * x.square().sum(),
}


def one_step(loss_of, data, micro_batch_size, build=tagger, **settings):
    model = build()
    engine = shoal.Engine(model, toys.sgd(model), shoal.Config(**settings))
    for batch in next(engine.batches(data, len(data), micro_batch_size, shuffle=False)):
        losses = loss_of(model, batch)
        for loss in losses if isinstance(losses, list) else [losses]:
            engine.backward(loss)
    stats = engine.step()
    return engine.state_dict(), stats.loss


def whole_batch(loss_of, data, build=tagger):
    model = build()
    loss = loss_of(model, default_collate(data))
    loss.backward()
    toys.sgd(model).step()
    return model.state_dict(), loss.item()


def of_logits(loss_of):
    return lambda model, batch: loss_of(model(batch["input_ids"]), batch["labels"], model)


def assert_close(actual, expected, name=""):
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5, msg=lambda m: f"{name}: {m}")


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=2)
def test_every_kind_of_loss_on_any_micro_batches_and_ranks(placement):
    def train(rank):
        return {
            (name, size): one_step(of_logits(loss_of), padded(), size)
            for name, loss_of in LOSSES.items()
            for size in (1, 2, 7)
        }

    alone, *others = (ranks.run(train, size, limit=120)[0] for size in (1, 2, 3))
    for (name, size), result in alone.items():
        assert_close(result, whole_batch(of_logits(LOSSES[name]), padded()), f"{name} by {size}")
    for other in others:
        torch.testing.assert_close(other, alone, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("size", "settings"), [(1, {}), (3, {}), (2, {"sequence_parallel": 2, "stage": 2})]
)
def test_a_hugging_face_model_on_padded_labels(placement, size, settings):
    def build():
        torch.manual_seed(0)
        return small_models.llama()

    def loss_of(model, batch):
        return model(**batch).loss

    actual = ranks.run(lambda rank: one_step(loss_of, padded(), 2, build, **settings), size)[0]
    assert_close(actual, whole_batch(loss_of, padded(), build))


def test_a_custom_loader(placement):
    loss_of = of_logits(LOSSES["tokens"])

    def train(rank):
        model = tagger()
        engine = shoal.Engine(model, toys.sgd(model))
        for batch in DataLoader(padded()[rank::2], 2):
            engine.backward(loss_of(model, batch))
        loss = engine.step().loss
        return engine.state_dict(), loss

    assert_close(ranks.run(train, 2)[0], whole_batch(loss_of, padded()))


def over(count):
    return of_logits(lambda x, y, m: by_token(x, y, reduction="sum") / count)


def test_one_micro_batch_may_have_all_the_labels_that_the_losses_are_divided_by():
    data = padded()[1:4]
    actual = ranks.run(lambda rank: one_step(over(2), data, 1), 2)[0]
    assert_close(actual, whole_batch(over(2), data))


def test_a_divisor_that_is_both_the_batchs_labels_and_each_micro_batchs_positions_is_refused():
    def run(rank):
        with pytest.raises(shoal.ShoalError, match=r"whole batch's labels.*weight="):
            one_step(over(6), padded()[::5], 1)

    ranks.run(run, 2)


def test_losses_that_are_already_divided_by_a_batchs_labels_are_not_divided_again():
    def train(rank, counts, **settings):
        model = tagger()
        engine = shoal.Engine(model, toys.sgd(model), shoal.Config(**settings))
        for count in counts:
            for batch in DataLoader(padded()[rank::2], 1):
                engine.backward(over(count)(model, batch))
            loss = engine.step().loss
        return engine.state_dict(), loss

    def run(rank):
        with pytest.raises(shoal.ShoalError, match=r"whole batch's labels.*reduce='sum'"):
            train(rank, [17])
        with pytest.raises(shoal.ShoalError, match="own rank's labels"):
            train(rank, [(14, 3)[rank]])
        train(rank, [40, 17])  # A divisor that is no count may equal one by chance.
        return train(rank, [17], reduce="sum")

    assert_close(ranks.run(run, 2)[0], whole_batch(over(17), padded()))


def test_an_opaque_loss_is_weighted_by_samples_if_their_label_counts_are_equal():
    data = [{"input_ids": row, "labels": row} for row in toys.sentences(7) % CLASSES]
    hidden = of_logits(lambda x, y, m: Opaque.apply(by_token(x, y)))
    actual = ranks.run(lambda rank: one_step(hidden, data, 3), 2)[0]
    assert_close(actual, whole_batch(hidden, data))


def test_the_calls_of_one_micro_batch_share_a_weight():
    data = [{"input_ids": row, "labels": row} for row in toys.sentences(7) % CLASSES]
    both = of_logits(lambda x, y, m: [by_token(x, y), m(y)[:, 0].square().mean()])
    actual = ranks.run(lambda rank: one_step(both, data, 3), 2)[0]
    assert_close(actual, whole_batch(lambda model, batch: sum(both(model, batch)) / 2, data))


@pytest.mark.parametrize("has_mask", [False, True])
def test_a_routers_loss_takes_the_weight_of_the_tokens(has_mask):
    def build():
        torch.manual_seed(0)
        model = small_models.mixtral()
        model.config.output_router_logits = True
        return model

    def loss_of(model, batch):
        mask = (batch["labels"] >= 0).long() if has_mask else None
        return model(batch["input_ids"], mask, labels=batch["labels"]).loss

    def run(rank):
        return one_step(loss_of, padded(), 4, build)[1]

    model, batches = build(), list(torch.utils.data.DataLoader(padded(), 4))
    weights = [(each["labels"][:, 1:] >= 0).sum() for each in batches]
    total = sum(w * loss_of(model, b) for w, b in zip(weights, batches, strict=True))
    expected = total / sum(weights)
    assert ranks.run(run, 1)[0] == pytest.approx(expected.item(), rel=1e-5)


REFUSED = {
    "cannot be read from the autograd graph": lambda x, y, m: Opaque.apply(by_token(x, y)),
    "means over different counts": lambda x, y, m: by_token(x, y) + x[:, 0].square().mean(),
    "plus a mean": lambda x, y, m: by_token(x, y) + x.square().sum(),
    "or a penalty": lambda x, y, m: x.square().sum() + penalty(m),
    "a sum with a factor": lambda x, y, m: x.square().sum() / 5,
    "with a factor that": lambda x, y, m: (x[..., 0] * ((y >= 0) / (y >= 0).sum())).sum(),
    "a factor that may": lambda x, y, m: (x[..., 0].sum(0) / len(x)).sum(),
    "may make it a mean": lambda x, y, m: x.square().sum() * (1 / len(x)),
    "a mean for each sample": lambda x, y, m: sum(row.square().mean() for row in x),
    "for each sample, so": lambda x, y, m: sum(
        F.mse_loss(x[i], x.detach().sin()[i]) for i in range(len(x))
    ),
    "labels per sample": lambda x, y, m: (x[..., 0].sum(0) / (1 + (y >= 0).sum(0))).mean(),
    "different kinds": lambda x, y, m: by_token(x, y) if len(x) == 4 else x.square().mean(),
}


def test_a_loss_with_no_correct_weight_raises_and_changes_nothing(placement):
    def train(rank):
        for words, loss_of in REFUSED.items():
            model = tagger()
            before, engine = copy.deepcopy(model.state_dict()), shoal.Engine(model, toys.sgd(model))
            micro_batches = next(engine.batches(padded(), 7, 4, shuffle=False))
            for batch in micro_batches:
                engine.backward(of_logits(loss_of)(model, batch))
            with pytest.raises(shoal.ShoalError, match=f"{words}.*weight="):
                engine.step()
            toys.assert_same_tensors(engine.state_dict(), before)
            for batch in micro_batches:
                engine.backward(of_logits(loss_of)(model, batch), weight=1)
            assert engine.step().step == 1

    ranks.run(train, 2)


def test_a_mean_of_each_samples_mean_is_not_weighted_by_its_labels():
    def loss_of(model, batch):
        pairs = zip(batch["input_ids"], batch["labels"], strict=True)
        return sum(F.cross_entropy(model(x), y) for x, y in pairs) / len(batch["labels"])

    def train(rank):
        with pytest.raises(shoal.ShoalError, match=r"weight=len\(samples\)"):
            one_step(loss_of, padded(2), 1)

    ranks.run(train, 2)


@pytest.mark.slow
def test_a_compiled_loss_is_refused_if_it_has_saved_an_uneven_divisor(placement):
    """No label is negative, so the batch does not show the padding."""
    data = [sample | {"labels": sample["labels"].relu()} for sample in padded()]

    class Compiled(nn.Sequential):
        def forward(self, batch, loss_of):
            logits = super().forward(batch["input_ids"])
            return torch.compile(loss_of, backend="aot_eager")(logits, batch["labels"])

    def step(loss_of):
        call = partial(Compiled.__call__, loss_of=loss_of)
        return one_step(call, data, 4, lambda: Compiled(*tagger()))

    def each(logits, labels):
        return F.cross_entropy(logits.mT, labels, reduction="none")

    class_weights = torch.arange(CLASSES) + 0.3
    uneven = [
        lambda x, y: by_token(x, y, ignore_index=0),
        lambda x, y: by_token(x, y, weight=class_weights),
        lambda x, y: (each(x, y) * (y != 0)).sum() / (y != 0).sum(),
        lambda x, y: each(x, y)[y != 0].mean(),
    ]

    def train(rank):
        warnings.filterwarnings("ignore", "The .grad attribute")  # Dynamo's own.
        for loss_of in uneven:
            with pytest.raises(shoal.ShoalError, match=r"cannot be read.*weight="):
                step(loss_of)
        return step(by_token)

    assert_close(ranks.run(train, 2, limit=120)[0], whole_batch(of_logits(LOSSES["tokens"]), data))


def test_reduce_sum_adds_the_means_and_drops_an_empty_one():
    loss_of = of_logits(LOSSES["tokens"])

    def in_parts(model, batch):
        parts = ({k: v[at : at + 2] for k, v in batch.items()} for at in (0, 4, 6))
        return sum(loss_of(model, part) for part in parts)

    actual = ranks.run(lambda rank: one_step(loss_of, padded(), 2, reduce="sum"), 2)[0]
    assert_close(actual, whole_batch(in_parts, padded()))


@pytest.mark.parametrize("has_sampler", [False, True])
def test_ranks_that_train_on_the_same_batches_get_a_warning(has_sampler):
    def train(rank):
        model, engine = toys.start()
        data = toys.sentences(16)
        sampler = DistributedSampler(data) if has_sampler else None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for batch in DataLoader(data, 2, shuffle=not has_sampler, sampler=sampler):
                engine.backward(model(batch))
                engine.step()
        return [str(warning.message) for warning in caught]

    messages = ranks.run(train, 2)[0]
    assert len(messages) == (not has_sampler) and all(
        "DistributedSampler" in text for text in messages
    )
