"""Attention recomputes its inputs: from a norm always, and from a product in long rows."""

import math
from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import shoal
from shoal.kernels import layers, linear, recomputation
from tests.support import fused, ranks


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


@pytest.mark.medium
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
    kept = [getattr(b.self_attn, f"{name}_proj") for b in model.model.layers for name in spared]
    tokens = fused.batch("full")["input_ids"].numel()
    assert sizes[0] - sizes[1] == 4 * tokens * sum(layer.out_features for layer in kept)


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


def test_a_hook_may_be_removed_before_a_checkpointed_backward():
    plain, model, _ = fused.twins("qwen3")
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    with model.model.layers[1].register_forward_hook(lambda *_: None):
        loss = model(**fused.batch("full")).loss
    loss.backward()
    expected = fused.loss_and_gradient(plain, fused.batch("full"))
    fused.assert_same((loss.detach(), fused.gradient(model)), expected)


def norm_in_stage_3(kind):
    model, inputs = fused.build("qwen3").train(), fused.batch("full")
    config = shoal.Config(placement="partitioned", stage=3)
    engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), 0.1), config)
    if kind == "selective":
        contexts = partial(create_selective_checkpoint_contexts, [torch.ops.shoal.matmul.default])
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    if kind == "mlp":  # Torch's wrapper, so the block has no code of the script's.
        for block in model.model.layers:
            block.mlp = checkpoint_wrapper(block.mlp)
    engine.backward(model(**inputs).loss)
    norm = engine.step().grad_norm
    engine.close()
    return norm


def checkpoint_each_way(rank):
    return [norm_in_stage_3(kind) for kind in (None, "selective", "mlp")]


def test_checkpointing_in_stage_3():
    plain, *others = ranks.run(checkpoint_each_way, 2)[0]
    assert others == [plain, plain] and plain > 0


def round_data(x):
    x.data = x.data.round()


@pytest.mark.parametrize("edit", [lambda x: x.mul_(3), lambda x: x.data.mul_(3), round_data])
@pytest.mark.parametrize("place", ["input_layernorm", "self_attn.q_norm", "mlp", "mlp.down_proj"])
def test_an_edit_by_a_hook_is_kept(place, edit, long_rows):
    def hook(_, inputs, *output):
        edit(*output or inputs)

    plain, model, _ = fused.twins("qwen3")
    long_rows(True)
    for module in (each.model.layers[1].get_submodule(place) for each in (plain, model)):
        (module.register_forward_hook if "norm" in place else module.register_forward_pre_hook)(
            hook
        )
    inputs = fused.batch("full") | {"use_cache": False}
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))


def test_a_custom_functions_view_is_saved():
    class Reversal(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.view_as(x))
        backward = staticmethod(lambda _, grad: -grad)

    y = layers.rms_norm(torch.randn(2, 3, 4, requires_grad=True), torch.ones(4), 1e-6, 0.0, True)
    assert recomputation.find(y.transpose(0, 1))
    assert not recomputation.find(Reversal.apply(y).transpose(0, 1))


@pytest.mark.medium
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "llama+lora"])
def test_second_derivatives(family, long_rows):
    long_rows(True)
    fused.assert_same_second_derivatives(family, use_cache=False)
