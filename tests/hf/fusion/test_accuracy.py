"""Fused models beside the same models unfused, in fp32 and in fp64."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from tests.support import architectures, fused

LAYOUTS = ["full", "right", "left", "packed"]
# Its router is a linear layer with a forward of its own.
EXPECTED = {"phimoe": {"its class has its own forward"}}


def compare_errors(plain, model, context=nullcontext):
    """For the loss and the gradient: our error and torch's, each a mean over the layouts."""
    errors = []
    for inputs in map(fused.batch, LAYOUTS):
        exact = fused.exact_loss_and_gradient(plain, inputs)
        results = (fused.loss_and_gradient(each, inputs, context) for each in (model, plain))
        errors.append([list(map(fused.error, each, exact)) for each in results])
    return torch.tensor(errors).mean(0).T


@pytest.mark.parametrize("family", fused.FAMILIES)
@pytest.mark.sweep(ci_stride=3)
def test_loss_and_gradient_are_as_close_to_fp64_as_torchs(family):
    (plain, model, fusion), errors = fused.twins(family), []
    for _ in range(4):  # With one draw of the weights, the ratio of the errors varies by a quarter.
        for each in plain.parameters():
            each.data = each.data.flatten()[torch.randperm(each.numel())].view_as(each)
        model.load_state_dict(plain.state_dict())
        errors.append(compare_errors(plain, model))
    loss, (ours, theirs) = torch.stack(errors).mean(0)
    assert loss[0] < torch.finfo(torch.float32).eps and ours < 1.2 * theirs
    assert fused.reasons(fusion) == EXPECTED.get(family, set())


@pytest.mark.parametrize(
    ("family", "reentrant"),
    [(name, False) for name in fused.FAMILIES if name != "phimoe"]
    + [(name, True) for name in ("llama", "mixtral", "llama+lora")],
)
@pytest.mark.sweep(ci_stride=3)
def test_activation_checkpointing_changes_no_bit(family, reentrant):
    model = fused.build(family).train()
    fusion, layouts = fused.fuse(model), list(map(fused.batch, LAYOUTS))
    expected = [fused.loss_and_gradient(model, each) for each in layouts]
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    found = [fused.loss_and_gradient(model, each) for each in layouts]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not fused.reasons(fusion)


@pytest.mark.medium
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "gemma2", "llama+lora"])
def test_16_bits_are_as_close_as_torchs(family, dtype):
    plain = fused.build(family).to(dtype)
    for name, parameter in plain.named_parameters():
        if "lora_" in name and dtype == torch.bfloat16:  # As PEFT keeps them.
            parameter.data = parameter.data.float()
    fusion = fused.fuse(model := copy.deepcopy(plain))
    ours, theirs = compare_errors(plain, model)[1]
    assert ours < 1.2 * theirs and not fused.reasons(fusion)


@pytest.mark.parametrize("family", ["llama", "llama+lora"])
def test_autocast(family):
    plain, model, fusion = fused.twins(family)
    ours, theirs = compare_errors(plain, model, in_bf16 := partial(torch.autocast, "cpu"))[1]
    assert 1e-4 < ours < 1.2 * theirs and not fused.reasons(fusion)
    with in_bf16():
        output = model(**fused.batch())
    assert output.logits.dtype == torch.bfloat16


@pytest.mark.parametrize("family", ["gemma2", "mixtral", "llama+lora"])
def test_second_derivatives(family):
    fused.assert_same_second_derivatives(family)


def test_lora_dropout_draws_the_same_numbers():
    plain, model, fusion = fused.twins("llama+lora")
    results = []
    for each in (plain.train(), model.train()):
        for module in each.modules():
            if hasattr(module, "lora_dropout"):
                module.lora_dropout["default"] = torch.nn.Dropout(0.3)
        torch.manual_seed(0)
        results.append(fused.loss_and_gradient(each, fused.batch("full")))
    fused.assert_same(*results)
    assert not fused.reasons(fusion)


@pytest.mark.parametrize("kind", architectures.CAUSAL)
@pytest.mark.sweep(ci_stride=3)
def test_every_architecture(kind):
    inputs = fused.batch("right")
    inputs["attention_mask"][0, :2] = 0
    try:
        expected = fused.loss_and_gradient(plain := architectures.build(kind), inputs)
    except Exception as error:
        pytest.skip(f"it does not run unfused: {type(error).__name__}")
    fused.fuse(plain)
    fused.assert_same(fused.loss_and_gradient(plain, inputs), expected, 2e-4)
