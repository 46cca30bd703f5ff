"""What the Triton backend promises beyond its results, and the self-check."""

import subprocess
import sys
from unittest import mock

import pytest
import torch

from shoal.kernels import ops, self_check
from tests.kernels import cases, interpreter

CPU = torch.device("cpu")
OPERATORS = [name for name, each in vars(ops).items() if hasattr(each, "overloadpacket")]


@pytest.fixture(scope="module")
def interpreted():
    with interpreter.start() as process:
        yield lambda *call: process.submit(*call).result()


def check_in_any_mode(dtype):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        reason = self_check.check(CPU, dtype)
    return reason, torch.equal(torch.get_rng_state(), state)


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ops.DTYPES[::-1], ids=str)
def test_the_self_check_passes_and_leaves_the_random_state(interpreted, dtype):
    assert interpreted(check_in_any_mode, dtype) == (None, True)


@pytest.mark.parametrize("factor", [1.2, torch.nan])
@pytest.mark.parametrize("name", OPERATORS)
def test_the_self_check_names_a_wrong_kernel(monkeypatch, name, factor):
    kernel = getattr(ops.backend("CPU"), name)

    def wrong(result, *arguments):
        kernel(result, *arguments)
        result.mul_(factor)

    backend = mock.Mock(wraps=ops.backend("CPU"), **{name: wrong})
    monkeypatch.setattr(ops, "backend", lambda _: backend)
    assert self_check.check(CPU, torch.bfloat16).startswith(f"the {name} kernel is off by")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("sys.modules['triton'] = None", "ModuleNotFoundError: "),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = ''", "RuntimeError: "),
    ],
    ids=["missing", "no driver"],
)
def test_the_self_check_reports_a_triton_that_cannot_run(fault, cause):
    script = f"""
import os, sys
{fault}
import torch
from shoal.kernels import ops, self_check
ops.BACKENDS["CPU"] = ops.BACKENDS["CUDA"]
print(self_check.check(torch.device("cpu"), torch.float32))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.startswith(f"the kernels do not run here: {cause}")


def test_the_self_check_refuses_an_old_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert "capability 8.0" in self_check.check(torch.device("cuda"), torch.float16)


def attend_with_a_large_head():
    x = torch.zeros(1, 2, 1, 257)
    ops.attention(x, x, x, torch.zeros(1, 2, 2, dtype=torch.int32), 1.0, 0.0)


def activate_with_relu():
    ops.gated_activation(torch.zeros(1, 1), torch.zeros(1, 1), "relu")


def test_what_no_kernel_computes_is_an_error(interpreted):
    with pytest.raises(RuntimeError, match="up to 256 features, not 257"):
        interpreted(attend_with_a_large_head)
    with pytest.raises(RuntimeError, match="not 'relu'"):
        interpreted(activate_with_relu)


def count_products(window):
    """Of tiles, in attention's forward and backward passes over 256 tokens."""
    from triton.runtime.interpreter import interpreter_builder as builder

    x, ends = torch.zeros(1, 256, 1, 8, dtype=torch.float16), torch.arange(1, 257)
    ranges = torch.stack([ends - window, ends], -1)[None].int()
    with mock.patch.object(builder, "create_dot", wraps=builder.create_dot) as dot:
        saved = ops.attention(x, x, x, ranges, 1.0, 0.0)
        ops.attention_backward(x, *saved, x, x, x, ranges, 1.0, 0.0)
    return dot.call_count


def test_attention_skips_the_tiles_that_no_query_sees(interpreted):
    none, diagonal, causal = (interpreted(count_products, window) for window in (0, 1, 256))
    # Of 4 × 4 tiles, 4 are on the diagonal and 10 are on or below it.
    assert none == 0 and causal * 4 == diagonal * 10 > 0


def take_several_turns_of_the_long_loops():
    with mock.patch.object(ops.backend("CPU").norm, "PARTIAL_SUMS", 2):
        cases.norm(cases.Trial("cpu", torch.float32, "dense"), 11, 600)
    trial = cases.Trial("cpu", torch.float16, "dense")
    cases.attention(trial, 1, 600, 150, (1, 1), 8, mask="window")


@pytest.mark.slow
def test_loops_that_small_inputs_pass_through_once(interpreted):
    interpreted(take_several_turns_of_the_long_loops)


def normalize_beyond_the_end():
    result, x = torch.zeros(3, 8), torch.zeros(3, 8)
    ops.backend("CPU").rms_norm(result, x, torch.zeros(8)[:7], 1e-5, 0.0)


def test_the_interpreter_notices_a_read_out_of_bounds(interpreted):
    with pytest.raises(Exception, match="out of bounds"):
        interpreted(normalize_beyond_the_end)


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_kernels_with_new_indices():
    trial = cases.Trial("cuda", torch.bfloat16, "dense")
    x, weight, experts = trial.draw(4, 128), trial.draw(128), trial.draw(3, 128, 128)
    cache, angles = trial.draw(4, 99, 2, 64), trial.draw(4, 1, 64, dtype=torch.float32)
    position = trial.place(torch.tensor([5]))
    offsets = trial.place(torch.tensor([0, 1, 1, 4], dtype=torch.int32))

    def step():
        y = ops.grouped_matmul(ops.rms_norm(x, weight, 1e-5, 0.0), experts, offsets)
        y = ops.rotary(ops.gated_activation(y, y, "silu").view(4, 1, 2, 64), angles, angles, False)
        ops.append_(cache, y, position)
        ranges = torch.cat([position * 0, position + 1]).int().expand(4, 1, 2)
        y = ops.attention(y, cache, cache, ranges, 0.01, 0.0)[0].view(4, 128)
        logits = ops.matmul(y, experts[0], None)
        return ops.cross_entropy_(logits, position.repeat(4), 1.0, 0.0, True)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    position.fill_(70)
    offsets[2] = 3
    graph.replay()
    trial.expect_equal(replayed, step())
