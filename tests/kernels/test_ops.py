"""Every backend of `ops.py` against the cases of cases.py."""

import pytest
import torch

from shoal import _native
from shoal.kernels import ops
from tests.kernels import cases, interpreter

EVERY_CASE = [*cases.CASES, *cases.LARGE_CASES]
# Each dtype has one layout, since all the pairs would take too long.
each_dtype = pytest.mark.parametrize(
    ("dtype", "layout"), list(zip(ops.DTYPES, cases.LAYOUTS, strict=True)), ids=str
)
each_far_case = pytest.mark.parametrize(("name", "layout"), cases.FAR_CASES)


def assert_same_bits(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


@pytest.fixture(scope="module")
def interpreted():
    with interpreter.start() as process:
        yield lambda *arguments: process.submit(interpreter.run_case, *arguments).result()


@pytest.mark.medium
@pytest.mark.sweep
@each_dtype
@pytest.mark.parametrize("name", cases.CASES)
def test_triton(interpreted, name, dtype, layout):
    interpreted(name, dtype, layout)


@pytest.mark.sweep
@each_far_case
def test_triton_beyond_32_bits(interpreted, name, layout):
    interpreted(name, torch.bfloat16, layout)


@pytest.fixture
def _restore_cpu():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
    _native.use_instruction_set(_native.instruction_sets()[0])


@pytest.mark.sweep
@pytest.mark.usefixtures("_restore_cpu")
@each_dtype
@pytest.mark.parametrize("name", EVERY_CASE)
def test_cpu(name, dtype, layout):
    torch.set_num_threads(1)
    for instruction_set in reversed(_native.instruction_sets()):
        _native.use_instruction_set(instruction_set)
        results = cases.run(name, "cpu", dtype, layout)
    if dtype == torch.float32:  # In which another order of summation shows best.
        torch.set_num_threads(3)
        assert_same_bits(cases.run(name, "cpu", dtype, "padded"), results)


@each_far_case
def test_cpu_beyond_32_bits(name, layout):
    cases.run(name, "cpu", torch.bfloat16, layout)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ops.DTYPES, ids=str)
@pytest.mark.parametrize("name", EVERY_CASE)
def test_cuda(name, dtype):
    for layout in cases.LAYOUTS:
        assert_same_bits(*(cases.run(name, "cuda", dtype, layout) for _ in range(2)))


@pytest.mark.gpu
@each_far_case
def test_cuda_beyond_32_bits(name, layout):
    cases.run(name, "cuda", torch.bfloat16, layout)
