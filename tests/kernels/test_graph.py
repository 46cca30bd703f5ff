"""A replay gives what the function would give again."""

import pytest
import torch

from shoal.kernels import cpu, ops
from shoal.kernels.graph import Graph

CPU = torch.device("cpu")


@pytest.mark.parametrize("has_matrix_unit", [False, True])
def test_a_replay_follows_its_inputs(has_matrix_unit, monkeypatch):
    monkeypatch.setattr(cpu, "has_matrix_unit", lambda: has_matrix_unit)
    x, weight = torch.zeros(12, 10, dtype=torch.bfloat16), torch.randn(10, 10).bfloat16()

    def function():
        y = ops.matmul(x + x, weight, None)
        strided = ops.gated_activation(y[:, ::2], y[:, 1::2], "silu")
        total = torch.tensor([1.0]).add_(strided.T.reshape(-1).max(0).values)
        ops.addmm_(y, x, weight, 0.5, False, False)
        return y, total

    graph = Graph(function, CPU)
    for _ in range(2):
        x.normal_()
        graph.replay()
        torch.testing.assert_close(graph.result, function(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "read", [torch.Tensor.tolist, torch.Tensor.nonzero, lambda x: bool(x.sum()), lambda x: x[x > 0]]
)
def test_a_function_that_reads_values_cannot_be_replayed(read):
    assert Graph(lambda: read(torch.ones(3)), CPU).obstacle
    assert not Graph(lambda: torch.ones(3)[torch.tensor([1])], CPU).obstacle
