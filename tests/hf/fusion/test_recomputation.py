"""Attention recomputes its inputs: from a norm always, and from a product in long rows."""

import math

import pytest
import torch

from shoal.kernels import linear
from tests.support import fused


@pytest.fixture
def long_rows(monkeypatch):
    return lambda are_long: monkeypatch.setattr(linear, "LONG_ROW", 0 if are_long else math.inf)


def saved_bytes(model):
    sizes = {}

    def pack(tensor):
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(**fused.batch("full"), use_cache=False)
    return sum(sizes.values())


@pytest.mark.parametrize("family", fused.FAMILIES)
def test_it_changes_no_bit(family, long_rows):
    model, results = fused.twins(family)[1], []
    layouts = [fused.batch(name) | {"use_cache": False} for name in ("full", "left")]
    for are_long in (False, True):
        long_rows(are_long)
        results.append([fused.loss_and_gradient(model, each) for each in layouts])
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "spared"), [("llama", "qkv"), ("qwen3", "v"), ("gemma3_text", "v")]
)
def test_what_long_rows_spare(family, spared, long_rows):
    """Where queries and keys have norms, those keep their inputs, and attention never does."""
    model, sizes = fused.twins(family)[1], []
    for are_long in (False, True):
        long_rows(are_long)
        sizes.append(saved_bytes(model))
    layers = [getattr(b.self_attn, f"{name}_proj") for b in model.model.layers for name in spared]
    tokens = fused.batch("full")["input_ids"].numel()
    assert sizes[0] - sizes[1] == 4 * tokens * sum(layer.out_features for layer in layers)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_repeats_no_product_twice(reentrant, long_rows):
    model, counts = fused.twins("llama")[1].train(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for are_long in (False, True):
        long_rows(are_long)
        with fused.Calls() as calls:
            fused.loss_and_gradient(model, fused.batch("full"))
        counts.append(len(calls.shapes["shoal.matmul"]))
    assert counts[0] == counts[1]


def test_an_edit_in_place_is_kept(long_rows):
    plain, model, _ = fused.twins("qwen3")
    long_rows(True)
    for each in (plain, model):
        each.model.layers[1].self_attn.q_norm.register_forward_hook(lambda _, x, y: y.mul_(3))
    inputs = fused.batch("full") | {"use_cache": False}
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "llama+lora"])
def test_second_derivatives(family, long_rows):
    long_rows(True)
    fused.assert_same_second_derivatives(family, use_cache=False)
