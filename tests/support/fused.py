"""Small models of the families that are fused, batches for them, and their results."""

import copy
from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shoal.hf.fusion.fusion import Fusion
from tests.support import architectures, small_models

WINDOW = {"sliding_window": 5}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": WINDOW,
    "gemma": {},
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
    "gemma3_text": WINDOW,
    "phi": {},
    "phi3": WINDOW,
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5},
    "mixtral": {},
    "qwen2_moe": {},
    "qwen3_moe": {},
    "phimoe": {},
    "llama+lora": {},
}
LENGTHS = torch.tensor([[19], [7], [12]])


def build(family, **options):
    kind, _, lora = family.partition("+")
    model = architectures.build(kind, **FAMILIES.get(family, {}) | options)
    model = small_models.with_lora(model).eval() if lora else model
    for name, parameter in model.named_parameters():
        if (
            "lora_B" in name
        ):  # Or the adapters would outweigh the weights, and magnify any rounding.
            parameter.data *= 0.1
    return model


def fuse(model):
    fusion = Fusion(model)
    fusion.apply(torch.device("cpu"), None)
    return fusion


def twins(family, **options):
    """A model, a fused copy of it, and that copy's fusion."""
    plain = build(family, **options)
    return plain, (fused := copy.deepcopy(plain)), fuse(fused)


def reasons(fusion):
    return {reason for each in fusion.report()[1].values() for reason in each}


def batch(layout="right"):
    """The first third of each row has no labels, as a prompt has none."""
    ids = torch.randint(2, 250, (3, 19), generator=torch.Generator().manual_seed(1))
    places = torch.arange(19).expand(3, -1)
    if layout == "full":
        return {"input_ids": ids, "labels": ids}
    if layout == "packed":
        positions = torch.cat([torch.arange(int(length)) for length in LENGTHS])[None]
        ids = ids[places < LENGTHS][None]
        labels = ids.masked_fill(positions < 2, -100)
        return {"input_ids": ids, "position_ids": positions, "labels": labels, "use_cache": False}
    positions = places if layout == "right" else places - (19 - LENGTHS)
    mask = (positions >= 0) & (positions < LENGTHS)
    labels = ids.masked_fill(~mask | (positions < LENGTHS // 3), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def gradient(model):
    grads = [each.grad for each in model.parameters() if each.grad is not None]
    return torch.cat([each.flatten() for each in grads])


def loss_and_gradient(model, inputs, context=nullcontext):
    model.zero_grad()
    with context():
        loss = model(**inputs).loss
    loss.backward()
    return loss.detach(), gradient(model)


class InFloat64(TorchFunctionMode):
    """Transformers computes norms, softmaxes and losses in fp32, even for a model in fp64."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = [torch.float64 if each is torch.float32 else each for each in args]
        kwargs = {k: torch.float64 if v is torch.float32 else v for k, v in (kwargs or {}).items()}
        return (torch.Tensor.double if function is torch.Tensor.float else function)(
            *args, **kwargs
        )


def exact_loss_and_gradient(model, inputs):
    model = copy.deepcopy(model).double()
    model.config._experts_implementation = "eager"  # Torch's grouped product has no fp64.
    with InFloat64():
        return loss_and_gradient(model, inputs)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def assert_same(found, expected, tolerance=1e-5):
    assert all(error(a, b) < tolerance for a, b in zip(found, expected, strict=True))


def assert_same_second_derivatives(family, **options):
    plain, model, _ = twins(family)
    plain.set_attn_implementation("eager")  # Torch's own kernel has none.
    plain.config._experts_implementation = "eager"
    for each in (plain, model):
        trained = [parameter for parameter in each.parameters() if parameter.requires_grad]
        grads = torch.autograd.grad(each(**batch(), **options).loss, trained, create_graph=True)
        sum(grad.square().sum() for grad in grads).backward()
    assert error(gradient(model), gradient(plain)) < 1e-5


class Calls(TorchDispatchMode):
    """The shapes of the tensors that each operator was called with."""

    def __init__(self):
        super().__init__()
        self.shapes = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        shapes = [tuple(each.shape) for each in args if isinstance(each, torch.Tensor)]
        self.shapes.setdefault(str(op.overloadpacket), []).append(shapes)
        return op(*args, **kwargs or {})
