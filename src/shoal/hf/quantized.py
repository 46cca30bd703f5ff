"""Linear layers with quantised weights: which ones get them, and their classes."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import is_conv1d, pretrained_parts
from shoal.kernels.quantized import Quantization, quantized_linear


class QuantizedWeight(nn.Parameter):
    """A packed weight. Torch too would refuse to train it, but without the cause."""

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self.requires_grad = requires_grad
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value:
            raise ShoalError(
                "This weight is quantised, so it cannot be trained. Train an adapter such as LoRA "
                "on it, or unfreeze it before the Engine is made, which leaves it as it is."
            )
        super().__setattr__(name, value)


class QuantizedLayer(nn.Module):
    """It is mixed into a linear layer's class."""

    weight: Tensor
    bias: Tensor | None
    quantization: Quantization
    dense_class: type[nn.Module]

    def forward(self, x: Tensor) -> Tensor:
        if not x.is_floating_point():
            raise ShoalError(
                "The model has cast a layer's input to the dtype of its quantised weight, so it "
                "cannot be quantised. Leave Config.quantize out."
            )
        form, packed = self.quantization, self.weight.detach()
        is_transposed = not isinstance(self, nn.Linear)
        return quantized_linear(x.to(form.dtype), packed, self.bias, form, is_transposed)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_layer, (self.dense_class,), self.__getstate__()  # type: ignore[no-untyped-call]


@functools.cache
def _quantized_class(dense: Any) -> type[QuantizedLayer]:
    return type(f"Quantized{dense.__name__}", (QuantizedLayer, dense), {"dense_class": dense})


def _new_layer(dense: Any) -> QuantizedLayer:
    return object.__new__(_quantized_class(dense))


def find_quantizable(model: nn.Module, blocks: Iterable[nn.Module], trains: bool) -> list[Any]:
    """The blocks' frozen linear layers, or all if nothing `trains`. Raises if there are none."""
    inside = {each for block in blocks for each in block.modules()}
    weights = [id(p) for _, p in model.named_parameters(remove_duplicate=False)]
    precise = {n for _, part in pretrained_parts(model) for n in part._keep_in_fp32_modules or ()}
    linears = {
        name: module
        for name, module in model.named_modules()
        if module in inside and (type(module) is nn.Linear or is_conv1d(module))
        if ".lora_" not in name and precise.isdisjoint(name.split("."))
    }
    frozen = {
        name: layer
        for name, layer in linears.items()
        if (weight := layer.weight).is_floating_point() and not (trains and weight.requires_grad)
        if weights.count(id(weight)) == 1 and weight.numel() and weight.dtype != torch.float64
    }
    if not frozen and not find_quantized(model):
        found = "all of this model's are trained or tied" if linears else "this model has none"
        raise ConfigError(
            f"quantize is for the frozen linear layers of repeated blocks, and {found}. A "
            "quantised weight cannot be trained, so freeze them, and add an adapter such as LoRA."
        )
    adapters = {n: vars(m).get("lora_variant") for n, m in model.named_modules()}
    if variants := [name for name in adapters if adapters[name] and f"{name}.base_layer" in frozen]:
        raise ConfigError(
            f"{describe_names(variants)} have a variant of LoRA, such as DoRA, which reads the "
            "weight that would be quantised. Use plain LoRA, or leave quantize out."
        )
    return list(frozen.values())


def find_quantized(model: nn.Module) -> dict[int, Quantization]:
    """By the `id` of each packed weight."""
    layers = (module for module in model.modules() if isinstance(module, QuantizedLayer))
    return {id(layer.weight): layer.quantization for layer in layers}


def mark_quantized(layer: Any, form: Quantization) -> None:
    """The caller then packs its weight."""
    layer.__class__, layer.quantization = _quantized_class(layer.__class__), form
    layer.weight.requires_grad_(False).__class__ = QuantizedWeight


def mark_dense(layer: Any) -> None:
    layer.__class__, layer.weight.__class__ = layer.dense_class, nn.Parameter
    del layer.quantization
