"""The native kernels: correct, and bit-identical on every instruction set and thread count."""

import math

import pytest
import torch

from shoal import _native
from shoal.comm import compression
from shoal.optim.wrapper import NATIVE_DTYPES, master_dtype

LENGTHS = [1, 7, 1025, 70_001]


@pytest.fixture(autouse=True)
def _best_instruction_set():
    yield
    _native.use_instruction_set(_native.instruction_sets()[0])


def on_every_instruction_set(compute):
    """The result, which must not depend on the instruction set or the threads."""
    results = []
    for name in _native.instruction_sets():
        _native.use_instruction_set(name)
        results += [compute(threads) for threads in (1, 3)]
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], atol=0, rtol=0)
    return results[0]


def draw(length, dtype, seed):
    return torch.randn(length, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", NATIVE_DTYPES, ids=str)
def test_accumulate_and_norm(dtype, length):
    first, second, wide = draw(length, dtype, 0), draw(length, dtype, 1), master_dtype(dtype)

    def compute(threads):
        total = torch.full((length,), torch.nan, dtype=wide)
        for gradient, scale, fresh in [(first, 0.3, True), (second, 7.0, False)]:
            arrays = total.data_ptr(), gradient.data_ptr()
            _native.accumulate(NATIVE_DTYPES[dtype], *arrays, scale, fresh, length, threads)
        squares = torch.empty(-(-length // _native.NORM_BLOCK), dtype=torch.float64)
        arrays = total.data_ptr(), squares.data_ptr()
        _native.square_blocks(NATIVE_DTYPES[dtype], *arrays, length, threads)
        return total, math.fsum(squares.tolist())

    total, square = on_every_instruction_set(compute)
    assert torch.equal(total, first.to(wide) * 0.3 + second.to(wide) * 7)
    assert square == pytest.approx(total.double().square().sum().item(), rel=1e-12)


def adam(update, step, length, threads):
    _native.adam(
        update, _native.AdamSettings(0.01, 0.9, 0.99, 1e-8, 0.1, True, step), length, threads
    )


def sgd(update, step, length, threads):
    _native.sgd(update, _native.SgdSettings(0.01, 0.9, 0, 0.1, True, step == 1), length, threads)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", NATIVE_DTYPES, ids=str)
@pytest.mark.parametrize("kernel", [adam, sgd])
def test_updates(kernel, dtype, length):
    wide = master_dtype(dtype)
    gradients = [draw(length, wide, seed) for seed in range(1, 11)]

    def compute(threads, cut=0):
        master, weight = draw(length, wide, 0), torch.zeros(length, dtype=dtype)
        state = torch.zeros(3, length, dtype=wide)
        for step, gradient in enumerate(gradients, start=1):
            for part in (slice(0, cut), slice(cut, length)):
                if count := part.stop - part.start:
                    arrays = [
                        array[part].data_ptr() for array in (master, weight, gradient, *state)
                    ]
                    update = _native.Update(NATIVE_DTYPES[dtype], *arrays[:3], 0.5, arrays[3:])
                    kernel(update, step, count, threads)
        return master, weight

    master, weight = on_every_instruction_set(compute)
    assert torch.equal(compute(1, cut=length // 3)[0], master), "a tail differs from a vector"
    assert dtype == wide or torch.equal(weight, master.to(dtype))

    expected = draw(length, wide, 0)
    if kernel is adam:
        optimizer = torch.optim.AdamW([expected], 0.01, (0.9, 0.99), weight_decay=0.1, amsgrad=True)
    else:
        optimizer = torch.optim.SGD([expected], 0.01, 0.9, weight_decay=0.1, nesterov=True)
    for gradient in gradients:
        expected.grad = gradient * 0.5
        optimizer.step()
    torch.testing.assert_close(
        master, expected, atol=1e-12 if wide == torch.float64 else 3e-6, rtol=0
    )


@pytest.mark.parametrize("bits", [1, 4, 8])
def test_quantised_rows_are_those_of_an_accelerator(bits):
    values = draw(40 * 1024, torch.float32, 0) * torch.logspace(-10, 10, 40 * 1024)
    values[1000:3000] = 0
    expected, old = (
        compression._quantize_in_torch(values, bits),
        draw(len(values), torch.float32, 1),
    )

    def compute(threads):
        data, total = torch.empty_like(expected), old.clone()
        _native.quantize(bits, values.data_ptr(), data.data_ptr(), len(values), threads)
        _native.add_quantized(bits, data.data_ptr(), total.data_ptr(), -1, False, len(old), threads)
        return data, total

    data, total = on_every_instruction_set(compute)
    rounded = compression._dequantize_in_torch(data, bits)
    assert torch.equal(total, old - rounded)
    theirs = compression._dequantize_in_torch(expected, bits)
    torch.testing.assert_close(rounded, theirs, atol=0, rtol=1e-6 * (bits == 1))
