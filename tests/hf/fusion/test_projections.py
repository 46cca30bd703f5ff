"""Linear layers with one input run as one, and nothing shows that but the time."""

import ast

import pytest
import torch

from shoal.hf.fusion.projections import ProjectionRewriter
from shoal.kernels.linear import Projection, linears
from tests.support import fused


@pytest.mark.parametrize(
    ("body", "groups"),
    [
        ("q = self.a(x).T; k = self.n(self.b(x)); return self.c(x)", ["x, self.a, self.b, self.c"]),
        ("return self.c(f(self.a(x)) * self.b(x))", ["x, self.a, self.b"]),
        ("q = self.a(x); x.add_(1); k = self.b(x)", []),
        ("x = self.a(x); k = self.b(x)", []),
        ("q = self.a(x); k = f(x.zero_(), self.b(x))", []),
        ("q = self.a(x); k = self.b(x) if y else None", []),
        ("q = self.a(x); k = y and self.b(x)", []),
        ("q = self.a(x); k = self.b(y)", []),
    ],
)
def test_only_calls_that_are_sure_to_get_the_same_values_are_joined(body, groups):
    source = ast.unparse(ProjectionRewriter().visit(ast.parse(f"def forward(self, x, y): {body}")))
    found = [line.partition(".project(")[2][:-1] for line in source.splitlines()]
    assert list(filter(None, found)) == groups


@pytest.mark.parametrize("family", ["llama", "qwen3", "llama+lora"])
def test_they_share_the_recomputation_of_their_input(family):
    _, model, _ = fused.twins(family)
    loss = model(**fused.batch("full")).loss
    with fused.Calls() as calls:
        loss.backward()
    widths = [x[1] for x, _ in calls.shapes["shoal.rms_norm"]]
    assert widths.count(model.config.hidden_size) <= 2 * model.config.num_hidden_layers


def test_a_hook_on_one_of_them_runs():
    plain, model, _ = fused.twins("llama")
    for each in (plain, model):
        each.model.layers[1].self_attn.k_proj.register_forward_hook(lambda _, x, y: y * 3)
    fused.assert_same(*(fused.loss_and_gradient(each, fused.batch()) for each in (model, plain)))


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_frozen_or_unused_one_gets_no_gradient(create_graph):
    x, weights = torch.randn(2, 5, 4), [torch.randn(3, 4, requires_grad=i > 0) for i in range(3)]
    frozen, _, used = linears(x, [Projection(each, None) for each in weights])
    grads = torch.autograd.grad(
        used.sum(), weights[1:], None, None, create_graph, allow_unused=True
    )
    assert not frozen.requires_grad and grads[0] is None
    torch.testing.assert_close(grads[1], x.sum((0, 1)).expand(3, 4))
