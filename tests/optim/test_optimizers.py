"""Optimizers, schedulers and precision."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim

import shoal
from shoal.optim import loss_scale, registry
from shoal.optim.wrapper import Needs
from tests.support import ranks, toys
from tests.support.cases import OPTIMIZERS
from tests.support.toys import Net, Training

pytestmark = pytest.mark.usefixtures("placement")


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    "kind", OPTIMIZERS, ids=lambda kind: f"{kind.func.__name__}{kind.keywords}"
)
def test_torch_optimizers(kind):
    training = Training(optimizer=lambda model: kind(model.parameters()), config={"clip_norm": 0.5})
    result = training.with_shoal(3)
    toys.assert_close(result, training.with_torch())
    toys.assert_identical(result, training.with_shoal(2))


@pytest.mark.sweep
def test_muon_beside_adamw():
    def optimizers(model):
        matrices = [p for p in model.blocks.parameters() if p.ndim == 2]
        rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
        return [optim.Muon(matrices, lr=1e-3), optim.AdamW(rest, eps=1e-4)]

    training = Training(optimizer=optimizers)
    # Muon orthogonalises in bf16, which magnifies the rounding of the gradient.
    toys.assert_close(training.assert_same_bits_on_any_ranks(), training.with_torch(), 2e-4)


class Normalised(optim.Optimizer):
    """Divides by the norm over all its parameters, and assigns to `.data`, as old code does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    def step(self):
        (group,) = self.param_groups
        norm = torch.cat([p.grad.flatten() for p in group["params"]]).norm()
        for parameter in group["params"]:
            parameter.data = parameter.data - group["lr"] * parameter.grad / norm


def test_an_unknown_optimizer_sees_all_parameters():
    def quietly(model):
        warnings.filterwarnings("ignore", "Normalised may keep statistics")
        return Normalised(model.parameters())

    Training(optimizer=quietly).assert_matches_torch()

    def start(rank):
        with warnings.catch_warnings(record=True, action="always") as caught:
            warnings.filterwarnings("ignore", "Torch has no collective library")
            toys.start(optimizer=lambda model: Normalised(model.parameters()))
        assert all(warning.filename == toys.__file__ for warning in caught), "the Engine's caller"
        return [str(warning.message)[:30] for warning in caught]

    assert ranks.run(start, 2) == [["Normalised may keep statistics"], []]


def test_the_registry_has_every_exported_optimizer_and_subclasses_with_its_step():
    exported = [getattr(shoal.optim, name) for name in shoal.optim.__all__]
    assert {kind for kind in exported if issubclass(kind, optim.Optimizer)} < {*registry.OPTIMIZERS}
    for members, needs in [
        ({}, Needs.ELEMENTS),
        ({"step": lambda self: None}, Needs.EVERYTHING),
        ({"_init_group": lambda self: None}, Needs.EVERYTHING),
        ({"step": lambda self: None, "shoal_sharding": "per_element"}, Needs.WHOLE_SLICES),
        ({"step": lambda self: None, "shoal_sharding": "per_parameter"}, Needs.WHOLE_PARAMETERS),
    ]:
        traits = registry.traits_of(type("AdamW", (optim.AdamW,), members)([torch.ones(1)]))
        assert (traits.needs, bool(traits.fused)) == (needs, not members)


@pytest.mark.sweep
@pytest.mark.parametrize(
    "scheduler",
    [
        partial(optim.lr_scheduler.OneCycleLR, max_lr=[0.02, 0.005], total_steps=6),
        partial(optim.lr_scheduler.CosineAnnealingLR, T_max=5),
    ],
    ids=["one cycle", "cosine"],
)
@pytest.mark.parametrize("kind", [partial(optim.AdamW, eps=1e-4), partial(optim.SGD, momentum=0.5)])
def test_groups_and_schedulers(kind, scheduler):
    def grouped(model):
        named = list(model.named_parameters())
        decayed = {"params": [(n, p) for n, p in named if p.ndim > 1], "weight_decay": 0.3}
        return kind([decayed, {"params": [(n, p) for n, p in named if p.ndim == 1]}], lr=0.01)

    Training(optimizer=grouped, scheduler=scheduler).assert_matches_torch()


@pytest.mark.parametrize(("kind", "expected"), [(optim.AdamW, 0.99), (optim.Adam, 0.9)])
def test_weight_decay_by_hand(kind, expected):
    def train(rank):
        model = nn.ParameterList([torch.ones(1)])
        engine = shoal.Engine(model, kind(model.parameters(), lr=0.1, weight_decay=0.1))
        engine.backward(model[0].sum() * 0)
        engine.step()
        return model[0].item()

    assert ranks.run(train, 1) == [pytest.approx(expected)]


@pytest.mark.parametrize("optimizer", [toys.sgd, toys.adamw, lambda m: optim.RAdam(m.parameters())])
def test_state_from_before_the_engine_is_kept(optimizer):
    def warmed_up(model):
        made = optimizer(model)
        torch.manual_seed(5)
        for parameter in model.parameters():
            parameter.data = torch.randn(parameter.shape) / 4
            parameter.grad = torch.randn(parameter.shape) / 10
        made.step()
        made.zero_grad()
        return made

    Training(optimizer=warmed_up).assert_matches_torch()


def train_mixed_by_hand(training, dtype, scale):
    """Mixed precision in plain PyTorch: a 16-bit copy computes, and fp32 masters are stepped."""
    torch.manual_seed(0)
    masters, (optimizer,), _ = training.build()
    frozen = [parameter for parameter in masters.parameters() if not parameter.requires_grad]
    for parameter in frozen:
        parameter.data = parameter.data.to(dtype).float()
    for step, batch in enumerate(training.data.split(training.batch_size)):
        training.before_step(masters, step)
        micro_batches = batch.split(training.micro_batch_size)
        for micro_batch in micro_batches:
            model = copy.deepcopy(masters).to(dtype)
            (model(micro_batch) * scale).backward()
            for master, weight in zip(masters.parameters(), model.parameters(), strict=True):
                if weight.grad is not None:
                    share = weight.grad.float() / scale / len(micro_batches)
                    master.grad = share if master.grad is None else master.grad + share
        optimizer.step()
        optimizer.zero_grad()
    return masters.state_dict()


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("optimizer", [toys.sgd, toys.adamw, lambda m: optim.RAdam(m.parameters())])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_steps_fp32_master_weights(precision, optimizer):
    dtype, scale = {"bf16": (torch.bfloat16, 1), "fp16": (torch.float16, 1024)}[precision]

    def model():
        loss_scale.DEFAULT_CONFIG = loss_scale.LossScaleConfig(initial=1024.0)
        made = Net()
        made.blocks[0].requires_grad_(False)
        return made

    def unfreeze(model, step):
        model.blocks[0].requires_grad_(step > 0)

    data = toys.sentences(24)
    training = Training(
        model,
        optimizer,
        before_step=unfreeze,
        data=data,
        batch_size=8,
        config={"precision": precision},
    )
    result = training.assert_same_bits_on_any_ranks()
    assert {weight.dtype for weight in result.weights.values()} == {torch.float32}
    torch.manual_seed(0)
    first, expected = model().state_dict(), train_mixed_by_hand(training, dtype, scale)
    for name, weight in result.weights.items():
        start = first[name].to(dtype).float() if name.startswith("blocks.0") else first[name]
        assert (weight - expected[name]).norm() < 0.03 * (expected[name] - start).norm(), name


def test_bf16_keeps_updates_too_small_for_the_weight():
    def train(rank):
        model = nn.ParameterList([torch.ones(3000)])
        optimizer = optim.SGD(model.parameters(), lr=1e-4)
        engine = shoal.Engine(model, optimizer, shoal.Config(precision="bf16"))
        for _ in range(100):
            engine.backward(model[0].sum())
            engine.step()
        master = engine.state_dict()["0"]
        torch.testing.assert_close(master, torch.full((3000,), 0.99), atol=1e-5, rtol=0)
        assert torch.equal(model[0], master.bfloat16())

    ranks.run(train, 2)


def test_fp16_scales_the_loss_as_torchs_scaler_does():
    slopes = [1e-8, 1.5, 1e-8, 1e-8, 0.4, 0.3, 3.0, 1e-8, 1e-8]

    def loss_of(weight, slope):
        return weight.float().sum() * slope

    def train(rank):
        loss_scale.DEFAULT_CONFIG = loss_scale.LossScaleConfig(window=2)
        model = nn.ParameterList([torch.zeros(3000)])
        optimizer = optim.SGD(model.parameters(), lr=1)
        engine = shoal.Engine(model, optimizer, shoal.Config(precision="fp16", reduce="sum"))
        history = []
        for slope in slopes:
            if rank == 1:
                engine.backward(loss_of(model[0], slope))
            stats = engine.step()
            history.append((stats.loss_scale, engine.state_dict()["0"][-1].item()))
            assert stats.skipped == (slope * stats.loss_scale > 65504)
        return history

    master, expected = nn.Parameter(torch.zeros(3000)), []
    optimizer, scaler = optim.SGD([master], lr=1), torch.amp.GradScaler("cpu", growth_interval=2)
    for slope in slopes:
        scale = scaler.get_scale()
        scaler.scale(loss_of(master.half(), slope)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        expected.append((scale, master[-1].item()))
    assert expected[0][1] == pytest.approx(-1e-8, rel=1e-3), "unscaled, fp16 would round it to 0"
    assert ranks.run(train, 2) == [expected] * 2


def test_bf16_leaves_buffers_alone_and_takes_fp32_inputs():
    def train(rank):
        model = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, 2))
        frequencies = torch.tensor([1 / 3, 1e-5 + 1])
        model.register_buffer("frequencies", frequencies.clone())
        model[3].bias.requires_grad_(False)
        engine = shoal.Engine(model, toys.sgd(model), shoal.Config(precision="bf16"))
        engine.backward((model(torch.randn(6, 2, 5)) * model.frequencies).square().mean())
        assert engine.step().grad_norm > 0
        assert torch.equal(model.frequencies, frequencies)
        assert model[0].weight.dtype == engine.state_dict()["3.bias"].dtype == torch.bfloat16
        assert model[1].weight.dtype == model[1].running_mean.dtype == torch.float32

    ranks.run(train, 2)
