"""A layer is fused only if it computes what the kernel does, and the report says why not."""

import copy
import inspect
import io
import types
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama import modeling_llama as llama

import shoal.engine  # noqa: F401 (It registers the formulas of FLOPs.)
from shoal.hf.fusion.linear import FusedLinear
from tests.support import fused


def test_every_layer_of_a_llama_is_fused_and_uses_its_kernel():
    _, model, fusion = fused.twins("llama")
    assert Counter(fusion.report()[0].values()) == {
        "linear": 29,
        "RMSNorm": 9,
        "gated activation": 4,
        "attention with rotary embedding": 4,
        "block": 4,
        "head with cross-entropy": 1,
    }
    with fused.Calls() as calls:
        fused.loss_and_gradient(model, fused.batch("full"))
    counts = {name: len(each) for name, each in calls.shapes.items()}
    assert counts["shoal.add_rms_norm"] == counts["shoal.attention_backward"] == 4
    assert counts["shoal.rotary"] == 16 and counts["shoal.cross_entropy_"] == 1
    assert not counts.keys() & {"aten.mm", "aten.addmm", "aten.silu", "aten.rsqrt", "aten._softmax"}


def test_reverting_and_copying_leave_an_ordinary_model():
    plain, model, fusion = fused.twins("llama")
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    torch.save(model, file := io.BytesIO())
    assert b"shoal." not in file.getvalue()
    copies = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    fusion.revert()
    assert not any("forward" in vars(each) for each in model.modules())
    model.lm_head.weight.data.zero_()  # A copy that still used this model would show it.
    for each in copies:
        assert each(**fused.batch()).loss == plain(**fused.batch()).loss
    assert not fused.reasons(fused.fuse(copies[0]))


def as_transformers(function):
    """The function as if Transformers had defined it, so that only its arithmetic differs."""
    return types.FunctionType(function.__code__, vars(llama), closure=function.__closure__)


NORMS = {
    "a clamp": lambda self, x: self.weight * torch.rms_norm(x, x.shape[-1:], eps=1e-6).clamp(-2, 2),
    "another epsilon": lambda self, x: self.weight * torch.rms_norm(x, x.shape[-1:], eps=1e-5),
    "a detached scale": lambda self, x: (
        self.weight * x * (x.square().mean(-1, True).detach() + 1e-6).rsqrt()
    ),
    "noise in training": lambda self, x: (
        self.weight * torch.rms_norm(x + self.training, x.shape[-1:], eps=1e-6)
    ),
    "an fp32 result": lambda self, x: (
        self.weight.float() * torch.rms_norm(x, x.shape[-1:], eps=1e-6)
    ),
}


@pytest.mark.parametrize("forward", NORMS.values(), ids=NORMS)
def test_a_norm_that_differs_stays(forward):
    model = fused.build("llama")
    kind = type("Norm", (llama.LlamaRMSNorm,), {"forward": as_transformers(forward)})
    model.model.norm.__class__ = kind
    assert fused.fuse(model).report()[1] == {"model.norm": ["it does not compute RMSNorm"]}


def test_experts_that_clamp_stay():
    model = fused.build("mixtral")
    model.model.layers[1].mlp.experts.act_fn = nn.Hardswish()
    kinds, reasons = fused.fuse(model).report()
    assert list(reasons) == ["model.layers.1.mlp.experts"]
    assert kinds["model.layers.0.mlp.experts"] == "grouped experts"


def double(module, inputs, output):
    return (2 * output[0], None) if isinstance(output, tuple) else 2 * output


def hook(module):
    module.register_forward_hook(double)


def wrap(module):
    module.forward = lambda *args, run=module.forward, **kwargs: double(0, 0, run(*args, **kwargs))


def subclass(module):
    base = type(module)

    def forward(self, *args, **kwargs):
        return double(0, 0, base.forward(self, *args, **kwargs))

    module.__class__ = type("Own", (type(module),), {"forward": forward})


PLACES = ["", ".self_attn", ".mlp", ".mlp.act_fn", ".post_attention_layernorm", ".mlp.up_proj"]
PLACES += [".mlp.up_proj.base_layer", ".mlp.up_proj.lora_B.default"]


@pytest.mark.medium
@pytest.mark.parametrize("is_later", [False, True])
@pytest.mark.parametrize("change", [hook, wrap, subclass])
@pytest.mark.sweep(ci_stride=3)
def test_hooks_and_own_forwards_keep_their_effect(change, is_later):
    original = fused.build("llama+lora")
    for place in ["lm_head", *(f"model.layers.1{each}" for each in PLACES)]:
        plain, model = copy.deepcopy(original), copy.deepcopy(original)
        fusion = fused.fuse(model) if is_later else None
        for each in (plain, model):
            change(each.get_submodule(f"base_model.model.{place}"))
        fusion = fusion or fused.fuse(model)
        results = [fused.loss_and_gradient(each, fused.batch()) for each in (model, plain)]
        fused.assert_same(*results)
        assert fused.reasons(fusion), place


def test_a_function_that_is_patched_later_is_called(monkeypatch):
    plain, model, fusion = fused.twins("llama")
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (q, k))
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: x.sin())
    fused.assert_same(*(fused.loss_and_gradient(each, fused.batch()) for each in (model, plain)))
    assert "its class has been patched" in fused.reasons(fusion)


def test_adapters_can_be_disabled_and_merged():
    plain, model, _ = fused.twins("llama+lora")
    with torch.no_grad(), plain.disable_adapter(), model.disable_adapter():
        torch.testing.assert_close(model(**fused.batch()).loss, plain(**fused.batch()).loss)
    model.merge_adapter()
    torch.testing.assert_close(model(**fused.batch()).loss, plain(**fused.batch()).loss)


def window_with_a_sink():
    places = torch.arange(19)
    return (places <= places[:, None]) & ((places > places[:, None] - 3) | (places == 0))


@pytest.mark.parametrize(
    ("mask", "is_fused"),
    [
        (torch.ones(19, 19, dtype=torch.bool).tril(4), True),
        (torch.ones(19, 19).tril().log(), True),
        (window_with_a_sink(), False),
        (torch.rand(19, 19, generator=torch.Generator().manual_seed(0)).tril().log(), False),
    ],
)
def test_a_scripts_own_mask(mask, is_fused):
    plain, model, fusion = fused.twins("llama")
    inputs = fused.batch("full") | {"attention_mask": mask[None, None].clone()}
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))
    assert fused.reasons(fusion) == (set() if is_fused else {"its mask has gaps, or adds a bias"})
    inputs["attention_mask"][..., 5:, :] = inputs["attention_mask"][..., 4, :].clone()[..., None, :]
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))


def test_attention_weights_and_dropout_are_left_to_torch():
    plain, model, fusion = fused.twins("gemma2", attention_dropout=0.2)
    outputs = [each(**fused.batch("left"), output_attentions=True) for each in (model, plain)]
    torch.testing.assert_close(*(each.attentions for each in outputs))
    results = []
    for each in (model.train(), plain.train()):
        torch.manual_seed(0)
        results.append(fused.loss_and_gradient(each, fused.batch("right")))
    fused.assert_same(*results)
    assert {"its attention weights may be read", "its attention has dropout"} < fused.reasons(
        fusion
    )


@pytest.fixture
def every_product(monkeypatch):
    monkeypatch.setattr(FusedLinear, "least_work", 0)


@pytest.mark.parametrize("shape", [(5,), (0, 5), (3, 0, 5), (2, 3, 5), (11, 5)])
def test_linear_layers_of_any_model_take_any_shape(every_product, shape):
    torch.manual_seed(0)
    plain = nn.Sequential(spectral_norm(nn.Linear(5, 7)), nn.ReLU(inplace=True), nn.Linear(7, 3))
    fusion, results = fused.fuse(model := copy.deepcopy(plain)), []
    strided = torch.randn(*shape, 2)[..., 0]
    for each in (model, plain):
        (y := each(x := strided.detach().requires_grad_())).sum().backward()
        results.append([y, x.grad, fused.gradient(each)])
    torch.testing.assert_close(*results)
    assert list(fusion.report()[0]) == ["2", "0"] and not fused.reasons(fusion)


@pytest.mark.parametrize("x", [torch.ones(2, 4), torch.ones(2, 5).double(), torch.ones(()), None])
def test_a_bad_input_gives_torchs_error(every_product, x):
    fused.fuse(model := nn.Linear(5, 3))
    errors = []
    for each in (model, nn.Linear(5, 3)):
        with pytest.raises((RuntimeError, TypeError)) as raised:
            each(x)
        errors.append(str(raised.value))
    assert errors[0] == errors[1]


def test_transforms_and_export_get_torchs_operators(every_product):
    fused.fuse(model := nn.Sequential(nn.Linear(5, 3)))
    x, weight = torch.randn(4, 5), model[0].weight
    torch.testing.assert_close(torch.vmap(torch.func.jacfwd(model))(x), weight.expand(4, 3, 5))
    assert "shoal" not in torch.export.export(model, (x,)).graph_module.code


@pytest.mark.parametrize("family", ["gpt2", "opt", "falcon", "llama"])
def test_eager_attention_gives_its_weights(family):
    models = fused.twins(family)[:2]
    for each in models:
        each.set_attn_implementation("eager")
    ours, theirs = (each(**fused.batch(), output_attentions=True).attentions for each in models)
    assert len(ours) == 4
    torch.testing.assert_close(ours, theirs)


@torch.inference_mode()
def test_a_mask_may_be_edited_in_inference_mode():
    plain, model, _ = fused.twins("llama")
    ids, mask = fused.batch()["input_ids"], torch.ones(1, 1, 19, 19, dtype=torch.bool)
    for _ in range(2):
        torch.testing.assert_close(model(ids, mask).logits, plain(ids, mask).logits)
        mask.tril_()


def test_results_may_be_edited_in_place():
    _, model, _ = fused.twins("llama")
    ids, bias = fused.batch()["input_ids"], torch.ones(1, requires_grad=True)
    with torch.no_grad():
        results = [model.model(ids).last_hidden_state, model(ids).logits]
    assert all(each.add_(bias).requires_grad for each in results)
    assert not model(**fused.batch()).logits.detach_().requires_grad


def test_batched_gradients():
    jacobians = []
    for model in fused.twins("llama+lora")[:2]:
        loss = model(**fused.batch()).loss
        trained = [each for each in model.parameters() if each.requires_grad]
        jacobians.append(
            torch.autograd.grad(loss, trained, torch.arange(3.0), is_grads_batched=True)
        )
    torch.testing.assert_close(*jacobians)


def test_torchs_counter_sees_the_flops():
    counts = []
    for model in fused.twins("llama")[:2]:
        with FlopCounterMode(display=False) as counter:
            model.model.layers[0].mlp(torch.ones(5, 32)).sum().backward()
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1] > 0
