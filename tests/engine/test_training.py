"""Training equals single-process PyTorch, and is bit-identical on any number of ranks."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import shoal
from tests.support import ranks, small_models, toys
from tests.support.cases import CASES, Oddities, case, freeze_and_thaw, partly_frozen, two_calls
from tests.support.toys import Net, Training, adamw, sgd

pytestmark = pytest.mark.usefixtures("placement")


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_matches_torch(size, optimizer):
    Training(optimizer=optimizer, config={"clip_norm": 0.5}).assert_matches_torch(size)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"clip_norm": 1e-3},
        {"clip_norm": 1e3},
        {"reduce": "sum", "clip_norm": 2.0},
        {"reproducible": False},
        {"stage": 0, "device": "cpu", "precision": "fp32"},
    ],
    ids=str,
)
def test_settings(config):
    Training(config=config).assert_matches_torch()


def test_two_losses_from_one_forward_pass():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(reduce="sum")
        loss = model(toys.sentences(2))
        engine.backward(loss, 0.25, retain_graph=True)
        engine.backward(loss, 0.25)
        engine.step()
        return engine.state_dict()

    expected = Training(data=toys.sentences(2)).with_torch().weights
    torch.testing.assert_close(ranks.run(train, 2)[0], expected, atol=1e-6, rtol=0)


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("name", CASES)
def test_case_matches_torch(name):
    case(name, dropout=0.0, config={"clip_norm": 0.8}).assert_matches_torch()


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("name", CASES)
def test_case_is_bit_identical_on_any_ranks(name):
    training = case(name, dropout=0.2, optimizer=adamw, shuffle=True, config={"clip_norm": 0.1})
    assert min(training.assert_same_bits_on_any_ranks().norms) > 0.1, "clipping must take effect"


@pytest.mark.medium
def test_bit_identical_whatever_the_timing():
    def with_delays(blocks, hidden, tokens):
        import random
        import time

        for block in blocks:
            hidden = block(hidden)
            hidden.register_hook(lambda _: time.sleep(random.SystemRandom().choice([0, 0, 0.07])))
        return hidden

    options = {"data": toys.sentences(18), "batch_size": 9, "micro_batch_size": 1}
    undelayed = Training(model=partial(Net, 0.1), **options).with_shoal(1)
    toys.assert_identical(
        Training(model=partial(Net, 0.1, with_delays), **options).with_shoal(4), undelayed
    )


def test_weights_give_the_mean_over_tokens():
    counts = [3, 40, 0, 17]
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(count, 5, generator=generator) for count in counts]

    def train(rank):
        model, engine = toys.start(partial(nn.Linear, 5, 1))
        for tokens in inputs[rank::2]:
            engine.backward(model(tokens).square().mean(), weight=torch.tensor(len(tokens)))
        return engine.step().loss, engine.state_dict()

    torch.manual_seed(0)
    model = nn.Linear(5, 1)
    loss = model(torch.cat(inputs)).square().mean()
    loss.backward()
    sgd(model).step()
    for reported, weights in ranks.run(train, 2):
        assert reported == pytest.approx(loss.item())
        torch.testing.assert_close(weights, model.state_dict(), atol=1e-6, rtol=0)


@pytest.mark.parametrize(("reduce", "expected"), [("mean", -2.0), ("sum", -4.0)])
def test_reduce_by_hand(reduce, expected):
    def train(rank):
        model = nn.ParameterList([torch.zeros(())])
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        engine = shoal.Engine(model, optimizer, shoal.Config(reduce=reduce))
        engine.backward(model[0] * [1, 3][rank])
        return engine.step().grad_norm, model[0].item()

    assert ranks.run(train, 2) == [(-expected, expected)] * 2


@pytest.mark.sweep
@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_empty_scalar_frozen_and_unused_parameters(optimizer):
    Training(model=Oddities, optimizer=optimizer).assert_matches_torch(4)


@pytest.mark.parametrize("optimizer", [sgd, adamw])
def test_freezing_and_unfreezing(optimizer):
    Training(partly_frozen, optimizer, before_step=freeze_and_thaw).assert_matches_torch()


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    "options",
    [
        {"tied": False},
        {"tied": False, "sparse": True},
        {"tied": False, "sparse": True, "padding_idx": 7},
        {"padding_idx": 7},
        {"scale_grad_by_freq": True},
    ],
    ids=str,
)
@pytest.mark.parametrize("losses", [Training.losses, two_calls], ids=["one call", "two calls"])
def test_embeddings(options, losses):
    data = toys.sentences(20) % 11
    training = Training(partial(Net, **options), adamw, losses=losses, data=data)
    toys.assert_close(training.assert_same_bits_on_any_ranks(), training.with_torch())


def test_gradient_hooks_see_and_change_whole_gradients():
    def hooked():
        model = Net()
        model.embedding.weight.register_hook(lambda gradient: gradient.roll(1, 0))
        return model

    Training(model=hooked).assert_matches_torch()


def test_gradient_penalty():
    def penalised(model, batch):
        loss = model(batch)
        gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        return [(loss + sum(gradient.square().sum() for gradient in gradients), 1.0)]

    Training(losses=penalised, config={"clip_norm": 1.0}).assert_matches_torch()


@pytest.mark.medium
def test_own_loader_with_uneven_counts():
    data = toys.sentences(9, seed=5)[:, None]

    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start()
        for batch in data[rank :: engine.world_size]:
            engine.backward(model(batch))
        engine.step()
        return engine.state_dict()

    one, two, four = (ranks.run(train, size)[0] for size in (1, 2, 4))
    toys.assert_same_tensors(two, one)
    toys.assert_same_tensors(four, one)
    expected = Training(data=data[:, 0], micro_batch_size=1).with_torch().weights
    torch.testing.assert_close(one, expected, atol=1e-5, rtol=0)


@pytest.mark.medium
def test_several_batches_and_passes_in_one_step():
    def train(rank):
        toys.shrink_thresholds()
        model, engine = toys.start(partial(Net, 0.1))
        for number, micro_batches in enumerate(engine.batches(toys.sentences(14), 3, 1)):
            for flips in ([], [1]):
                for batch in micro_batches:
                    engine.backward(model(batch.flip(flips)))
            if number % 2 == 0:
                engine.step()
        return engine.state_dict()

    for size in (2, 4):
        toys.assert_same_tensors(ranks.run(train, size)[0], ranks.run(train, 1)[0])


def test_several_threads_on_large_parameters():
    def wide():
        return nn.Sequential(nn.Linear(7, 700), nn.Tanh(), nn.Linear(700, 300))

    def losses(model, batch):
        return [(model(batch / 50).square().mean(), 1.0)]

    training = Training(wide, adamw, losses=losses, config={"clip_norm": 0.1})
    toys.assert_close(training.with_shoal(2, threads=2), training.with_torch())


@pytest.mark.parametrize("bad_value", [math.inf, -math.inf, math.nan])
def test_a_gradient_that_is_not_finite_skips_the_step(bad_value):
    def train(rank):
        model = Net()
        optimizer = adamw(model)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        engine = shoal.Engine(model, optimizer, scheduler=scheduler)
        before = engine.state_dict()
        extra = model.blocks[2].down.bias[3] * bad_value if rank == 1 else 0
        engine.backward(model(toys.sentences(2)) + extra)
        with pytest.warns(match="not finite") if rank == 0 else torch.no_grad():
            stats = engine.step()
        assert stats.skipped and stats.step == 1
        toys.assert_same_tensors(engine.state_dict(), before)
        stats = toys.take_step(model, engine)
        assert not stats.skipped and stats.lr == 0.01 and math.isfinite(stats.grad_norm)

    ranks.run(train, 2)


@pytest.mark.medium
def test_zero_grad_drops_the_step_so_far():
    def train(rank, extra_calls):
        toys.shrink_thresholds()
        model, engine = toys.start()
        for _ in range(rank * extra_calls):
            engine.backward(model(toys.sentences(3, seed=9)), weight=5)
        engine.zero_grad()
        return toys.take_step(model, engine), engine.state_dict()

    (stats, weights), (expected_stats, expected) = (
        ranks.run(partial(train, extra_calls=extra_calls), 3)[0] for extra_calls in (2, 0)
    )
    assert stats == expected_stats
    toys.assert_same_tensors(weights, expected)


def test_a_step_without_gradients_changes_nothing():
    def train(rank):
        model, engine = toys.start(optimizer=adamw)
        toys.take_step(model, engine)
        before, stats = engine.state_dict(), engine.step()
        assert math.isnan(stats.loss) and stats.grad_norm == 0 and not stats.skipped
        toys.assert_same_tensors(engine.state_dict(), before)

    ranks.run(train, 2)


def checkpointed_lora(reentrant):
    model = small_models.llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    return small_models.with_lora(model).train()


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    "model",
    [
        small_models.llama,
        small_models.gpt2,
        small_models.mixtral,
        partial(checkpointed_lora, True),
        partial(checkpointed_lora, False),
        lambda: small_models.with_lora(small_models.mixtral()),
    ],
    ids=["llama", "gpt2", "mixtral", "lora reentrant", "lora", "lora on experts"],
)
def test_hugging_face_models(model):
    training = Training(model, losses=small_models.next_token_loss, config={"clip_norm": 1.0})
    toys.assert_close(training.assert_same_bits_on_any_ranks(), training.with_torch())


def compile_whole(model):
    model.compile(backend="aot_eager", fullgraph=True)


def compile_blocks(model):
    for block in model.blocks:
        compile_whole(block)


@pytest.mark.medium
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    ("how", "stage"), [(compile_whole, 2), (compile_whole, 3), (compile_blocks, 3)]
)
def test_compiled_model(how, stage, placement):
    def compiled():
        warnings.filterwarnings("default", "The .grad attribute")  # Dynamo hides it itself.
        how(model := Net())
        return model

    def counted(model, batch):
        loss = model(batch)
        assert torch._dynamo.utils.counters["aot_autograd"]["ok"] > 0
        return [(loss, 1.0)]

    # The last micro-batch is smaller, so it recompiles in the middle of a step.
    options = {"data": toys.sentences(15), "batch_size": 5}
    training = Training(compiled, losses=counted, config={"stage": stage}, **options)
    toys.assert_close(training.with_shoal(2), Training(**options).with_torch())
