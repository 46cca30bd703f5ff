"""Quantises a model's frozen weights on their way into the shards, one tensor at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from shoal.errors import ConfigError
from shoal.hf import quantized
from shoal.kernels.quantized import Quantization, library
from shoal.optim.wrapper import Needs
from shoal.sharding.layout.blocks import find_blocks
from shoal.sharding.layout.buckets import ParameterSpec, Role
from shoal.sharding.layout.slices import Slicing
from shoal.sharding.params.initial_weights import FindSource, WeightSource


class Quantizer:
    def __init__(
        self,
        model: nn.Module,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        kind: str | None,
    ) -> None:
        """It changes nothing yet. With no `kind`, it never does."""
        blocks, trains = find_blocks(model).values(), any(spec.role.is_updatable for spec in specs)
        layers = quantized.find_quantizable(model, blocks, trains) if kind else []
        indices = {id(parameter): index for index, parameter in enumerate(parameters)}
        self._layers = {indices[id(layer.weight)]: layer for layer in layers}
        self._forms = {
            index: Quantization(str(kind), specs[index].shape, specs[index].dtype)
            for index in self._layers
        }
        others = {form.kind for form in quantized.find_quantized(model).values()} - {kind}
        if kind and others:
            raise ConfigError(
                f"The model is quantised to {min(others)} already. Leave quantize out to keep "
                "that, or call shoal.dequantize(model) first."
            )
        if kind == "nf4":
            library()

    def mark_layers(self) -> None:
        for index, layer in self._layers.items():
            quantized.mark_quantized(layer, self._forms[index])

    def unmark_layers(self) -> None:
        """After a failure. A weight that has been packed by then stays so."""
        for layer in self._layers.values():
            if layer.weight.is_floating_point():
                quantized.mark_dense(layer)

    def packed_specs(self, specs: Sequence[ParameterSpec]) -> list[ParameterSpec]:
        specs = list(specs)
        for index, form in self._forms.items():
            specs[index] = replace(
                specs[index],
                shape=(form.size,),
                slicing=Slicing.whole((form.size,)),
                dtype=torch.int8,
                role=Role.NO_OPTIMIZER,
                needs=Needs.ELEMENTS,
                state_bytes=0,
            )
        return specs

    def packing(self, find_source: FindSource) -> FindSource:
        """A rank reads all of a weight of whose packed form it needs any part."""

        def find(parts: Mapping[int, range] | None) -> WeightSource:
            if parts is not None:
                whole = {i: _all_of(form) for i, form in self._forms.items() if parts[i]}
                parts = {**parts, **whole}
            return _PackedSource(find_source(parts), self._forms)

        return find


class _PackedSource:
    def __init__(self, dense: WeightSource, forms: Mapping[int, Quantization]) -> None:
        self._dense, self._forms = dense, forms

    def is_from_rank_zero(self, index: int) -> bool:
        return self._dense.is_from_rank_zero(index)

    def read(self, index: int, span: range) -> Tensor:
        if not (form := self._forms.get(index)):
            return self._dense.read(index, span)
        weight = self._dense.read(index, _all_of(form)).to(form.dtype)
        return form.pack(weight)[span.start : span.stop]


def _all_of(form: Quantization) -> range:
    return range(form.shape[0] * form.shape[1])
