"""The step's Triton kernels give the bits of the CPU's: on a GPU, and under the interpreter."""

import math

import pytest
import torch

from shoal import _native
from shoal.kernels import self_check
from shoal.optim import flat_ops, state_formats
from shoal.optim.wrapper import NATIVE_DTYPES, master_dtype
from tests.kernels import compiler, interpreter

LENGTHS = [1, 0, 1025, 20_001, 7]
SETTINGS = {"lr": 0.01, "beta1": 0.9, "beta2": 0.99, "eps": 1e-8, "weight_decay": 0.1, "step": 3}
GUARD = 5  # Elements on both sides of each tensor, which no kernel may write.


def same_as_the_cpus(device, dtype, checks=True):
    from shoal.optim import gpu_kernels

    gpu_kernels._ROWS, wide, pairs = 4, master_dtype(dtype), []
    torch.manual_seed(0)

    def draw(length, dtype=wide):
        """Views of equal values, on the CPU and on the device."""
        first = torch.rand(length + 2 * GUARD).to(dtype)
        pairs.append((first, first.to(device, copy=True)))
        return [each[GUARD:-GUARD] for each in pairs[-1]]

    for length in LENGTHS:
        (total, our_total), (values, our_values) = draw(length), draw(length, dtype)
        for scale, fresh in [(0.3, True), (7.0, False)]:
            flat_ops.accumulate(total, values, scale, fresh)
            gpu_kernels.accumulate(our_total, our_values, scale, None, fresh)
        flat_ops.accumulate(total, values, 0.75, False)
        three, zero = torch.tensor([3, 0], device=device)
        gpu_kernels.accumulate(our_total, our_values, 0.25, three, False)
        gpu_kernels.accumulate(our_total, our_values * torch.nan, 1.0, zero, False)

    for states, decoupled in [(2, True), (3, False)]:
        rows, our_rows = [], []
        for length in LENGTHS:
            master = draw(length)
            weight = master if dtype == wide else draw(length, dtype)
            row, our_row = zip(
                master, weight, *(draw(length) for _ in range(1 + states)), strict=True
            )
            rows.append(row)
            our_rows.append(our_row)
            arrays = [each.data_ptr() for each in row]
            update = _native.Update(NATIVE_DTYPES[dtype], *arrays[:3], 0.5, arrays[3:])
            _native.adam(update, _native.AdamSettings(**SETTINGS, decoupled=decoupled), length, 1)
        gpu_kernels.adam(our_rows, 0.5, decoupled=decoupled, **SETTINGS)

    for name, states in [("bf16", 2), ("8bit", 2), ("8bit", 3)] if wide == torch.float32 else ():
        form, table, seeds = (
            state_formats.FORMATS[name],
            [],
            [2**32 - 9 * n for n in range(1, 6)],
        )
        for length, seed in zip(LENGTHS, seeds, strict=True):
            master, gradient = draw(length), draw(length)
            gradient[0].sub_(0.5), gradient[1].sub_(0.5)
            codes = [draw(length, state_formats.CODE_DTYPES[form]) for _ in range(states)]
            blocks = math.ceil(length / _native.STATE_BLOCK)
            tops = [draw(blocks, torch.int16) for _ in range(states * (name == "8bit"))]
            weight = master if dtype == wide else draw(length, dtype)
            row, our_row = zip(master, weight, gradient, *codes, *tops, strict=True)
            table.append(our_row)
            arrays = [each.data_ptr() for each in row]
            update = _native.Update(NATIVE_DTYPES[dtype], *arrays[:3], 0.5, arrays[3 : 3 + states])
            update.round_state(form, arrays[3 + states :], seed)
            for _ in range(2):
                _native.adam(update, _native.AdamSettings(**SETTINGS, decoupled=True), length, 1)
        for _ in range(2):
            gpu_kernels.adam(table, 0.5, seeds, decoupled=True, **SETTINGS)

    squares = [draw(math.ceil(length / _native.NORM_BLOCK), torch.float64) for length in LENGTHS]
    flat_ops.square_blocks([(row[0], each) for row, (each, _) in zip(rows, squares, strict=True)])
    gpu_kernels.square_blocks(
        [(row[0], each) for row, (_, each) in zip(our_rows, squares, strict=True)]
    )
    for number, (expected, actual) in enumerate(pairs if checks else ()):
        is_sum = number >= len(pairs) - len(squares)  # Their order of summation differs.
        torch.testing.assert_close(actual.cpu(), expected, atol=0, rtol=1e-13 * is_sum)


def compile_for_hopper():
    work = lambda: same_as_the_cpus("cpu", torch.bfloat16, checks=False)  # noqa: E731
    return sorted({each.name for each in compiler.compile_launches(90, work)})


@pytest.mark.medium
def test_under_the_interpreter():
    with interpreter.start(watches_memory=False) as process:
        for dtype in NATIVE_DTYPES:
            process.submit(same_as_the_cpus, "cpu", dtype).result()
        assert process.submit(self_check.check_step, torch.device("cpu")).result() is None


@pytest.mark.exhaustive
@pytest.mark.slow
def test_they_compile(tmp_path):
    with compiler.start(tmp_path) as process:
        names = process.submit(compile_for_hopper).result()
    assert names == ["_accumulate", "_adam", "_square_blocks"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", NATIVE_DTYPES, ids=str)
def test_on_a_gpu(dtype, monkeypatch):
    monkeypatch.setattr("shoal.optim.gpu_kernels._ROWS", 4)
    same_as_the_cpus("cuda", dtype)
