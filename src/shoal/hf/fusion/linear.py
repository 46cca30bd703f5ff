"""Linear layers: torch's, GPT-2's `Conv1D`, and PEFT's LoRA around either."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import is_parametrized

from shoal.hf.fusion import probes
from shoal.hf.fusion.forward import (
    UNSUPPORTED,
    FusedForward,
    NotFusable,
    autocast,
    fused_as,
    is_defined_in,
    values_of,
)
from shoal.hf.quantized import QuantizedLayer
from shoal.kernels.autograd import supports
from shoal.kernels.linear import Projection, linear, linears
from shoal.kernels.recomputation import Recomputation


class FusedProjection(FusedForward):
    def projection(self, x: Tensor) -> Projection | None:
        """What the kernel needs for the layer, if it can take it. Autocast has cast `x`."""
        raise NotImplementedError


def project_together(x: Any, modules: Sequence[Any]) -> Sequence[Callable[[Any], Any]]:
    """Each module is about to be called with `x`. Returns what to call in their places."""
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return modules
    (cast,), layers = autocast(x), []
    for module in modules:
        fused = fused_as(module, FusedProjection)
        if not (layer := fused and fused.projection(cast)):
            return modules
        layers.append(layer)
    return [lambda _, result=result: result for result in linears(cast, layers)]


class FusedLinear(FusedProjection):
    kind = "linear"
    # The fewest multiply-adds for which the kernel is used. Below that, its call costs more than
    # it saves, unless it is a part of a fused block.
    least_work = 1 << 23

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        forward = type(module).forward
        if isinstance(module, QuantizedLayer):
            return cls(module)
        if forward is nn.Linear.forward and is_defined_in(forward, "torch.nn."):
            return cls(module)
        if isinstance(module, nn.Linear):
            raise NotFusable("its class has its own forward")
        is_conv = forward.__qualname__ == "Conv1D.forward" and is_defined_in(
            forward, "transformers."
        )
        return cls(module) if is_conv else None

    def parameters(self) -> tuple[Tensor, Tensor | None]:
        weight, bias = values_of(self.module.weight), values_of(self.module.bias)
        return weight if isinstance(self.module, nn.Linear) else weight.T, bias

    def projection(self, x: Tensor) -> Projection | None:
        if is_parametrized(self.module):  # Its weight must be computed only once.
            return None
        if isinstance(self.module, QuantizedLayer):
            return self._dequantized(x)
        weight, bias = autocast(*self.parameters())
        return Projection(weight, bias) if can_multiply(x, weight, bias) else None

    def _dequantized(self, x: Tensor) -> Projection | None:
        """Backward dequantises the weight again."""
        module, form = self.module, self.module.quantization
        dtype = autocast(x.new_empty(0, dtype=form.dtype))[0].dtype
        if torch.compiler.is_compiling() or dtype != x.dtype or not supports(x):
            return None

        def unpack(packed: Tensor) -> Tensor:
            weight: Tensor = form.unpack(packed).to(dtype)
            return weight if isinstance(module, nn.Linear) else weight.T

        packed = values_of(module.weight)
        weight, bias = autocast(unpack(packed), values_of(module.bias))
        source = Recomputation(unpack, (packed,))
        return (
            Projection(weight, bias, weight_source=source)
            if can_multiply(x, weight, bias)
            else None
        )

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return self.decline("it was not called with one tensor")
        if isinstance(self.module, QuantizedLayer):
            (x,) = autocast(args[0])
            layer = self._dequantized(x)
            return linears(x, [layer])[0] if layer else self.decline(UNSUPPORTED)
        # From here it never returns None, as a parametrized weight would then be computed again.
        x, weight, bias = autocast(args[0], *self.parameters())
        if not can_multiply(x, weight, bias):
            self.decline(UNSUPPORTED)
        elif _count_work(x, weight) < self.least_work:
            self.decline("its product is too small to gain")
        else:
            return linear(x, weight, bias)
        return functional.linear(x, weight, bias)


def _count_work(x: Tensor, weight: Tensor) -> int:
    """A compiled graph serves inputs of any length, so there a usual number of rows is assumed."""
    return 256 * weight.numel() if torch.compiler.is_compiling() else x.numel() * len(weight)


def can_multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Wrong shapes are left to torch, for its error."""
    return (
        supports(x, weight, bias)
        and x.shape[-1:] == weight.shape[1:]
        and x.ndim > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )


class FusedLora(FusedProjection):
    """Adds the low-rank product into the base layer's result, with no tensor of its own."""

    kind = "LoRA"

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        forward = type(module).forward
        if forward.__qualname__ != "Linear.forward" or not is_defined_in(
            forward, "peft.tuners.lora."
        ):
            return None
        if not _is_plain_lora(module):
            raise NotFusable("it does not compute plain LoRA")
        return cls(module)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return self.decline("it was not called with one tensor")
        (x,) = autocast(args[0])
        return linears(x, [layer])[0] if (layer := self.projection(x)) else None

    def projection(self, x: Tensor) -> Any:
        module = self.module
        names = [name for name in module.active_adapters if name in module.lora_A]
        if module.disable_adapters or module.merged or not names:
            return None  # Only the base layer runs.
        if len(names) > 1 or names[0] in module.lora_variant:
            return self.decline("it has several adapters, or a variant such as DoRA")
        parts = module.base_layer, module.lora_A[names[0]], module.lora_B[names[0]]
        base, down, up = (fused_as(part, FusedLinear) for part in parts)
        if base is None or down is None or up is None:
            return self.decline("one of its linear layers is not fused, or has hooks")
        if is_parametrized(base.module):
            return self.decline("its base layer's weight is parametrized")
        (a, a_bias), (b, b_bias) = down.parameters(), up.parameters()
        # PEFT keeps the adapters of a 16-bit model in fp32. Only bf16 has the range to round them.
        fits = a.dtype == x.dtype or (a.dtype, x.dtype) == (torch.float32, torch.bfloat16)
        if a_bias is not None or b_bias is not None:
            return self.decline("its adapter has a bias")
        if not (supports(a, b) and fits and (layer := base.projection(x))):
            return self.decline(UNSUPPORTED)
        dropout, scale = module.lora_dropout[names[0]], float(module.scaling[names[0]])
        return layer._replace(a=a, b=b, dropout=dropout, scale=scale)


def _is_plain_lora(module: Any) -> bool:
    def theirs(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Any:
        def layer(values: Tensor) -> Any:
            made = partial(functional.linear, weight=values)
            vars(made)["weight"] = values
            return made

        state = {
            "base_layer": layer(weight),
            "lora_A": {"probe": layer(a)},
            "lora_B": {"probe": layer(b)},
            "lora_dropout": {"probe": torch.tanh},
            "scaling": {"probe": 0.7},
            "lora_variant": {},
            "merged_adapters": [],
            "_active_adapter": "probe",
            "_disable_adapters": False,
        }
        return probes.call_with(module, state, x)

    def ours(x: Tensor, weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return x @ weight.T + 0.7 * x.tanh() @ a.T @ b.T

    return probes.agrees(theirs, ours, [(3, 5), (4, 5), (2, 5), (4, 2)], scales=[1.0])
