"""Optimizer state in bf16 and in 8 bits."""

import math
from contextlib import nullcontext

import pytest
import torch

import shoal
from shoal import _native
from shoal.optim import flat_ops, state_formats
from shoal.optim.state_formats import FORMATS, StoredArray
from tests.support import ranks, saves, toys
from tests.support.toys import Training, adamw, sgd

NARROW = pytest.mark.parametrize("name", ["bf16", "8bit"])
SETTINGS = {"lr": 0.01, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "weight_decay": 0.1}


def make_array(name, length, is_signed):
    tops = torch.zeros(math.ceil(length / 256), dtype=torch.int16) if name == "8bit" else None
    codes = torch.zeros(length, dtype=state_formats.CODE_DTYPES[FORMATS[name]])
    return StoredArray(codes, FORMATS[name], is_signed, tops)


def rounded(name, values, is_signed, seed):
    array = make_array(name, len(values), is_signed)
    array.narrow(values, array.codes, 0, seed)
    return array.widen(array.codes, 0)


def native_adam(master, gradient, arrays, step):
    addresses = [each.data_ptr() for each in (master, master, gradient)]
    codes = [getattr(array, "codes", array).data_ptr() for array in arrays]
    update = _native.Update(_native.Dtype.FLOAT32, *addresses, 1.0, codes)
    if isinstance(arrays[0], StoredArray):
        tops = [array.tops.data_ptr() for array in arrays if array.tops is not None]
        update.round_state(arrays[0].format, tops, state_formats.rounding_seed(step, 0))
    settings = _native.AdamSettings(**SETTINGS, decoupled=True, step=step)
    _native.adam(update, settings, len(master), 2)


def wide_range(length, is_signed):
    values = torch.randn(length) * 10 ** torch.empty(length).uniform_(-9, 3)
    values[::7], values[300:600] = 0, 0
    return values if is_signed else values.abs()


@NARROW
@pytest.mark.parametrize("is_signed", [True, False])
def test_rounding_again_changes_nothing(name, is_signed):
    torch.manual_seed(0)
    once = rounded(name, wide_range(5001, is_signed), is_signed, seed=3)
    for seed in (None, 4):
        assert torch.equal(rounded(name, once, is_signed, seed), once)


@NARROW
def test_rounding_is_to_a_neighbour_and_has_no_bias(name):
    torch.manual_seed(0)
    values = torch.rand(1000).add(0.01) * torch.randn(1000).sign()
    draws = torch.stack([rounded(name, values, True, 1000 * seed) for seed in range(400)]) / values
    spacing = 2.0 ** -(7 if name == "bf16" else 3)
    assert (draws - 1).abs().max() < spacing
    assert (draws.mean(0) - 1).abs().max() < spacing / 8


def test_a_small_second_moment_never_becomes_zero():
    values = torch.tensor([1.0, 1e-30, 0.0])
    assert rounded("8bit", values, False, 0).tolist() == pytest.approx([1, 2**-31.75, 0], rel=0.1)
    assert rounded("8bit", values, True, 0).tolist() == [1, 0, 0]


@NARROW
@pytest.mark.parametrize("count", [2, 3], ids=["adam", "amsgrad"])
def test_the_kernel_widens_updates_and_rounds(name, count):
    """The paper's three steps, on every instruction set."""
    for instructions in reversed(_native.instruction_sets()):  # The default is restored last.
        _native.use_instruction_set(instructions)
        torch.manual_seed(0)
        ours, arrays = torch.randn(40_003), [make_array(name, 40_003, not i) for i in range(count)]
        expected, state = ours.clone(), [torch.zeros_like(ours) for _ in arrays]
        for step in range(1, 4):
            native_adam(ours, gradient := wide_range(len(ours), True), arrays, step)
            native_adam(expected, gradient, state, step)
            seed = state_formats.rounding_seed(step, 0)
            state = [rounded(name, each, not i, seed) for i, each in enumerate(state)]
            assert torch.equal(ours, expected)
            assert all(map(torch.equal, (array.widen(array.codes, 0) for array in arrays), state))


@NARROW
def test_a_second_moment_decays_though_each_step_is_below_its_precision(name):
    master, arrays = torch.zeros(4096), [make_array(name, 4096, not i) for i in range(2)]
    arrays[1].narrow(torch.ones(4096), arrays[1].codes, 0, None)
    for step in range(1, 1001):
        native_adam(master, torch.zeros(4096), arrays, step)
    assert arrays[1].widen(arrays[1].codes, 0).mean().item() == pytest.approx(0.999**1000, rel=0.02)


@pytest.mark.sweep
@NARROW
@pytest.mark.parametrize("optimizer", [adamw, sgd])
def test_the_bits_depend_on_neither_the_ranks_nor_the_store(name, optimizer, tmp_path):
    training = Training(optimizer=optimizer).but(optimizer_state=name)
    expected, exact = training.with_shoal(1), Training(optimizer=optimizer).with_torch()
    on_disk = shoal.Offload(optimizer="disk", folder=tmp_path)
    toys.assert_identical(training.with_shoal(3), expected)
    if not ranks.SIMULATED:  # An accelerator's optimizer rounds differently from the host's.
        sharded = training.but(placement="partitioned", stage=1, offload=on_disk)
        toys.assert_identical(sharded.with_shoal(2), expected)
    toys.assert_close(expected, exact, tolerance=5e-3 if name == "8bit" else 5e-4)
    assert expected.losses != exact.losses


@NARROW
def test_torchs_operators_give_an_accelerator_the_same_state(name):
    training = Training(optimizer=sgd).but(optimizer_state=name)

    def train(rank):
        flat_ops.NATIVE_DEVICES.clear()
        state_formats.AT_ONCE = 1024
        return training.on_rank(rank)

    actual, expected = ranks.run(train, 2)[0].weights, training.with_shoal(1).weights
    # A last bit may tip an element's rounding the other way.
    assert all((actual[k] - expected[k]).abs().gt(1e-6).float().mean() < 0.01 for k in actual)


@NARROW
def test_a_checkpoint_resumes_exactly_and_loads_in_any_format(name, tmp_path):
    weights = saves.write(tmp_path, optimizer_state=name)

    def resume(rank):
        for form in (name, "fp32"):
            model, engine = saves.start(seed=1, optimizer_state=form)
            with (
                pytest.warns(match="optimizer_state")
                if form != name and not rank
                else nullcontext()
            ):
                engine.load(tmp_path)
            saves.step(model, engine)
            toys.assert_same_tensors(engine.state_dict(), weights[3])
            engine.close()

    ranks.run(resume, 3)


def test_it_takes_a_quarter_of_the_memory_and_needs_a_fused_optimizer():
    def start(rank):
        held = {}
        for name in ("fp32", "8bit"):
            _, engine = toys.start(optimizer=adamw, optimizer_state=name)
            held[name] = engine._model.placement.memory_held()["optimizer state"]
        assert held["8bit"] / held["fp32"] == pytest.approx(0.252, abs=0.001)
        with pytest.raises(shoal.ConfigError, match="state of Lion cannot be stored in bf16"):
            toys.start(optimizer=lambda m: shoal.optim.Lion(m.parameters()), optimizer_state="bf16")

    ranks.run(start, 1)
