"""The optimizers and schedules that torch lacks."""

import copy

import pytest
import torch
from torch import nn

import shoal
from shoal import ConfigError, optim
from shoal.compat.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from tests.support import ranks, toys

OPTIMIZERS = {
    "Lion": lambda model: optim.Lion(model.parameters(), 1e-3, weight_decay=0.1),
    "Lamb": lambda model: optim.Lamb(model.parameters(), 1e-2, eps=1e-4, weight_decay=0.1),
    "Muon": lambda model: optim.MuonWithAdam(model.named_parameters(), eps=1e-4, weight_decay=0.1),
    "Adam": lambda model: FusedAdam(model.parameters(), eps=1e-4, bias_correction=False),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_they_step_under_an_engine_as_they_do_alone(name, placement):
    training = toys.Training(optimizer=OPTIMIZERS[name])
    toys.assert_identical(training.with_shoal(3), alone := training.with_shoal(1))
    toys.assert_close(alone, training.with_torch(), 1e-4)


def after_steps(make, weight, *gradients):
    parameter = nn.Parameter(torch.tensor(weight))
    optimizer = make([parameter])
    for gradient in gradients:
        parameter.grad = torch.tensor(gradient)
        optimizer.step()
    return parameter.tolist(), optimizer


@pytest.mark.parametrize(("decoupled", "expected"), [(True, 0.99), (False, 0.9)])
def test_both_adams_follow_their_decay_mode(decoupled, expected):
    for kind, flag in ((FusedAdam, "adam_w_mode"), (DeepSpeedCPUAdam, "adamw_mode")):
        options = {"lr": 0.1, "weight_decay": 0.1, flag: decoupled}
        weights, _ = after_steps(lambda p: kind(p, **options), [1.0], [0.0])  # noqa: B023
        assert weights == [pytest.approx(expected)]


def test_lion_steps_by_the_sign_of_the_blend():
    # The momentum is then 0.01 × 10, and 0.9 of that outweighs 0.1 × 0.5 but not 0.1 × 2.
    lion = lambda p: optim.Lion(p, 0.1, weight_decay=0.5)  # noqa: E731
    weights, _ = after_steps(lion, [1.0, 1.0], [10.0, 10.0], [-0.5, -2.0])
    assert weights == pytest.approx([0.85 * 0.95 - 0.1, 0.85 * 0.95 + 0.1])


def test_lamb_scales_by_a_bounded_ratio_and_reports_it():
    def lamb(**options):
        return lambda p: optim.Lamb(p, 0.1, betas=(0.0, 0.0), eps=0, **options)

    weights, optimizer = after_steps(lamb(), [3.0, 4.0], [7.0, -0.1])
    step = 0.1 * 5 / 2**0.5
    assert weights == pytest.approx([3 - step, 4 + step])
    ratios = optimizer.get_lamb_coeffs()
    optimizer.step()
    assert ratios == [pytest.approx(10 * step)] != optimizer.get_lamb_coeffs()
    assert after_steps(lamb(max_coeff=0.5), [3.0], [1.0])[0] == pytest.approx([2.95])
    assert after_steps(lamb(max_coeff=0.5), [0.0], [1.0])[0] == pytest.approx([-0.1])


def test_muon_is_torchs_and_its_adam_follows_a_rate_that_changes_after_a_load(tmp_path):
    def work(rank):
        torch.manual_seed(0)
        model, inputs = (
            nn.ModuleDict({"a": nn.Linear(6, 9), "embed": nn.Linear(6, 2)}),
            torch.randn(8, 6),
        )
        plain = copy.deepcopy(model)
        muon = torch.optim.Muon([plain.a.weight], 0.02, weight_decay=0)
        rest = [plain.a.bias, *plain.embed.parameters()]
        adam = torch.optim.AdamW(rest, 3e-4, (0.9, 0.95), 1e-10, weight_decay=0)
        for rate in (3e-4, 3e-4, 3e-4, 0.01):
            optimizer = optim.MuonWithAdam(model.named_parameters())
            engine = shoal.Engine(model, optimizer)
            engine.load(tmp_path)
            optimizer.param_groups[1]["lr"] = adam.param_groups[0]["lr"] = rate
            losses = [
                sum((f(inputs) * inputs[:, :1]).sum() for f in m.values()) for m in (model, plain)
            ]
            engine.backward(losses[0]), engine.step(), engine.save(tmp_path), engine.close()
            plain.zero_grad(), losses[1].backward(), muon.step(), adam.step()
        torch.testing.assert_close(model.embed.state_dict(), plain.embed.state_dict())
        torch.testing.assert_close(model.a.bias, plain.a.bias)
        torch.testing.assert_close(model.a.weight, plain.a.weight, rtol=0, atol=0.02)

    ranks.run(work, 2)


def two_groups():
    return torch.optim.Adam([{"params": [nn.Parameter(torch.ones(1))]} for _ in "ab"], lr=1.0)


@pytest.mark.parametrize(
    ("kind", "options", "rates"),
    [
        (optim.WarmupLR, {}, [0, 0, 0.5, 0.7925, 1, 1, 1]),
        (optim.WarmupLR, {"warmup_type": "linear"}, [0, 0, 0.25, 0.5, 0.75, 1, 1]),
        (
            optim.WarmupDecayLR,
            {"total_num_steps": 8, "warmup_max_lr": 1},
            [0, 0, 0.5, 0.7925, 1, 1, 0.75, 0.5, 0.25, 0, 0],
        ),
        (
            optim.WarmupCosineLR,
            {"total_num_steps": 8},
            [0, 0, 0.5, 0.7925, 1, 0.8536, 0.5, 0.1465, 0.0001, 0.0001],
        ),
    ],
)
def test_the_rates_of_the_first_updates(kind, options, rates):
    schedule, seen = kind(two_groups(), warmup_num_steps=4, **options), []
    for _ in rates:
        seen.append(schedule.get_last_lr())
        schedule.step()
    assert [first for first, _ in seen] == pytest.approx(rates, abs=6e-5)


def test_one_cycle_has_bounds_for_each_group():
    optimizer, rates = two_groups(), ([0.001, 0.002], [0.01, 0.02])
    betas = {"cycle_min_mom": [0.8, 0.85], "cycle_max_mom": [0.9, 0.95]}
    schedule = optim.OneCycle(optimizer, *rates, cycle_first_step_size=2, **betas)
    for rate, beta in [(0.001, 0.8), (0.0055, 0.85), (0.01, 0.8), (0.0055, 0.85), (0.001, 0.9)]:
        assert schedule.get_lr() == pytest.approx([rate, 2 * rate])
        found = [each for group in optimizer.param_groups for each in group["betas"]]
        assert found == pytest.approx([beta, 0.99, beta + 0.05, 0.99])
        schedule.step()
    with pytest.raises(ConfigError, match="one for each of the 2 parameter groups"):
        optim.OneCycle(optimizer, [0.1] * 3, 0.2)
