"""Stored weights that are quantised, or that a quantised layer is to load.

A reader shows a packed weight as the matrix that it stands for, so that whatever reads checkpoints
needs no case for it. Only a quantised layer of the same kind takes the packed bytes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.format.stored import StoredTensor, as_shape
from shoal.checkpoint.format.values import find_dtype, name_dtype
from shoal.kernels.quantized import KINDS, Quantization


@dataclass(frozen=True)
class _Converted:
    """The storage of a tensor that is computed from the whole of another."""

    source: StoredTensor
    convert: Callable[[Tensor], Tensor]

    def verify(self, span: range) -> None:
        self.source.verify()

    def read(self, start: int, out: Tensor) -> None:
        out.copy_(self.convert(self.source.read()).flatten()[start : start + len(out)])


@dataclass(frozen=True, eq=False)
class _ConvertedTensor(StoredTensor):
    """It is never read in windows, as each would convert all of it."""

    packed: tuple[Quantization, StoredTensor] | None = None

    def read_windows(self) -> Iterator[Tensor]:
        yield self.read().flatten()

    def read_into(self, span: range, out: Tensor) -> None:
        if span:
            self.pieces[0].storage.read(span.start, out)


def describe(form: Quantization) -> dict[str, Any]:
    return {"kind": form.kind, "shape": list(form.shape), "dtype": name_dtype(form.dtype)}


def as_dense(packed: StoredTensor, description: dict[str, Any]) -> StoredTensor:
    """Raises `ValueError` unless the tensor is what `describe` has said."""
    shape, dtype = as_shape(description["shape"]), find_dtype(description["dtype"])
    form = Quantization(description["kind"], shape, dtype)
    is_known = form.kind in KINDS and len(shape) == 2 and dtype.is_floating_point
    if not is_known or (packed.dtype, packed.shape) != (torch.int8, (form.size,)):
        raise ValueError("a quantised weight does not fit its description")
    pieces = StoredTensor.in_one_piece(dtype, shape, _Converted(packed, form.unpack)).pieces
    return _ConvertedTensor(dtype, shape, pieces, (form, packed))


def as_packed(dense: StoredTensor, form: Quantization) -> StoredTensor:
    if isinstance(dense, _ConvertedTensor) and dense.packed and dense.packed[0].kind == form.kind:
        return dense.packed[1]
    storage = _Converted(dense, lambda weight: form.pack(weight.to(form.dtype)))
    pieces = StoredTensor.in_one_piece(torch.int8, (form.size,), storage).pieces
    return _ConvertedTensor(torch.int8, (form.size,), pieces)
