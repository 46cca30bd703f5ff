"""Triton's real compiler takes every kernel down to a cubin. That needs no GPU."""

import re
from functools import partial
from pathlib import Path

import pytest
import torch

from shoal.kernels import ops
from tests.kernels import compiler

pytestmark = pytest.mark.slow

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SOURCES = (Path(ops.__file__).parent / "triton").glob("*.py")
KERNELS = {n for path in SOURCES for n in re.findall(r"@kernel\(.*\ndef (\w+)", path.read_text())}
MULTIPLYING = {"_attend", "_grad_queries", "_grad_keys"} | {n for n in KERNELS if "matmul" in n}
# What a program may have on sm_86, sm_89 and sm_120. It is more on sm_80 and sm_90.
SHARED_BYTES = 99 * 1024


def attend(dtype, head=64, tokens=100, batch=2, softcap=0.0):
    """Training, and a step of decoding from a cache that has heads before tokens."""
    query, key, value = (torch.empty(batch, tokens, n, head, dtype=dtype) for n in (6, 2, 2))
    ranges = torch.empty(batch, tokens, 2, dtype=torch.int32)
    saved = ops.attention(query, key, value, ranges, 0.1, softcap)
    ops.attention_backward(saved[0], *saved, query, key, value, ranges, 0.1, softcap)
    cache = torch.empty(batch, 2, tokens, head, dtype=dtype).transpose(1, 2)
    ops.attention(query[:, -1:], cache, cache, ranges[:, -1:], 0.1, softcap)


def multiply_groups(dtype, rows=200, width=576):
    x, experts = torch.empty(rows, width, dtype=dtype), torch.empty(8, 256, width, dtype=dtype)
    offsets = torch.empty(rows + 9, dtype=torch.int32)[rows:]
    y = ops.grouped_matmul(x, experts.mT, offsets)
    ops.grouped_matmul(y, experts, offsets)
    ops.grouped_matmul_transposed(y, x, offsets)


def everything(dtype, other=False, tokens=100, batch=2, width=576, head=64):
    """`other` takes the other side of each option, and an odd vocabulary."""
    x, weight = torch.empty(batch * tokens, width, dtype=dtype), torch.empty(width, dtype=dtype)
    ops.add_rms_norm(x, x, weight, 1e-5, 1.0) if other else ops.rms_norm(x, weight, 1e-5, 0.0)
    ops.rms_norm_backward(x, x if other else None, x, weight, 1e-5, 0.0)
    activation = "gelu_tanh" if other else "silu"
    ops.gated_activation(x, x, activation)
    ops.gated_activation_backward(x, x, x, activation)
    logits = torch.empty(len(x), 50_257 if other else 49_152, dtype=dtype)
    targets = torch.empty(tokens + len(x), dtype=torch.int64)[tokens:]
    ops.cross_entropy_(logits, targets, 1.0, 30.0 * other, not other)
    heads = torch.empty(batch, tokens, 9, head, dtype=dtype)
    angles = torch.empty(batch, tokens, head, dtype=FP32 if other else dtype)
    angles = angles[..., : head // 2] if other else angles
    ops.rotary(heads, angles, angles, other)
    ops.append_(heads.new_empty(batch, 3 * tokens, 9, head), heads, targets[:1])
    multiply_groups(dtype, len(x), width)
    attend(dtype, head, tokens, batch, 50.0 * other)


def with_tf32(work):
    torch.set_float32_matmul_precision("high")
    try:
        work()
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.fixture(scope="module")
def in_compiler(tmp_path_factory):
    with compiler.start(tmp_path_factory.mktemp("cubins")) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.fixture
def compiled(in_compiler):
    def compile_and_check(capability, work):
        binaries = in_compiler(compiler.compile_launches, capability, work)
        assert binaries
        for each in binaries:
            assert each.cubin.startswith(b"\x7fELF") and f".target sm_{capability}" in each.ptx
            assert each.shared <= SHARED_BYTES, each.name
            assert not re.search(r"\s(atom|red)\.", each.ptx), f"{each.name} has atomics"
        return binaries

    return compile_and_check


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize(
    ("capability", "dtype", "other"),
    [(80, BF16, False), (90, BF16, True), (80, FP32, True), (90, FP32, False)],
    ids=str,
)
def test_every_kernel_compiles(compiled, capability, dtype, other):
    binaries = compiled(capability, partial(everything, dtype, other))
    assert {each.name for each in binaries} == KERNELS
    on_tensor_cores = {each.name for each in binaries if re.search(r"mma(_async)?\.sync", each.ptx)}
    assert on_tensor_cores == (set() if dtype == FP32 else MULTIPLYING)
    if not other:
        scalar = [
            x.name for x in binaries if not re.search(r"ld\.global\S*\.v[24]|cp\.async", x.ptx)
        ]
        assert not scalar, "the compiler does not know that their rows are aligned"


@pytest.mark.exhaustive
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("capability", "dtype", "head"),
    [(80, FP16, 128), (90, BF16, 128), (86, BF16, 256), (90, FP16, 256), (86, FP32, 256)],
    ids=str,
)
def test_large_heads_fit_in_shared_memory(compiled, capability, dtype, head):
    binaries = compiled(capability, partial(attend, dtype, head))
    assert max(each.shared for each in binaries) > SHARED_BYTES / 2


@pytest.mark.parametrize(
    ("capability", "work"),
    [(89, partial(attend, FP32, 128)), (90, partial(multiply_groups, FP32))],
    ids=["attention", "groups"],
)
def test_fp32_follows_torchs_setting_for_tf32(compiled, capability, work):
    binaries = compiled(capability, partial(with_tf32, work))
    assert all((".tf32" in each.ptx) == (each.name in MULTIPLYING) for each in binaries)


@pytest.mark.parametrize(("width", "head"), [(576, 64), (100, 24), (37, 20)])
def test_the_size_of_a_batch_causes_no_compilation(in_compiler, width, head):
    def variants(tokens, batch):
        work = partial(everything, BF16, False, tokens, batch, width, head)
        return in_compiler(compiler.variants, work)

    first = variants(7, 3)
    assert {name for name, _ in first} == KERNELS
    for tokens, batch in [(1, 1), (1, 5), (2, 1), (16, 2), (17, 1), (256, 4)]:
        assert variants(tokens, batch) <= first
