"""Estimates a loss's divisor from its labels and saved tensors, if its graph does not show it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from shoal._utils.autograd_graph import inputs_of, operation_of
from shoal._utils.torch_internals import gradient_metadata, saved_packed
from shoal.sharding.params import saved_tensors

_LARGEST_COUNT = 1 << 31  # A larger saved scalar is a random seed, not a count.


def count_labels(batch: Any) -> list[int]:
    """The number of labels in each label tensor of the batch. Negative integers are padding."""
    return [_count(name, tensor) for name, tensor in _find_labels(batch)]


def count_saved(node: Any, batch: Any) -> list[float]:
    """The possible divisors of a compiled or custom function, from the tensors that it saved."""
    tensors = [
        each for each in map(saved_tensors.peek, saved_packed(node, "tensors")) if each is not None
    ]
    labels = [tensor for _, tensor in _find_labels(batch) if tensor.dtype == torch.int64]
    scalars = [each.item() for each in tensors if not each.ndim and each.dtype != torch.bool]
    counts = [value for value in scalars if _is_count(value, labels, tensors)]
    counts += [int(each.sum()) for each in tensors if _is_padding_mask(each, labels)]
    # Torch does not compile a selection by a mask, so the function gets the selected values.
    selections = (each for each in inputs_of(node) if operation_of(each) == "Index")
    return counts + [math.prod(gradient_metadata(each)[0].shape) for each in selections]


def _find_labels(batch: Any) -> list[tuple[str, Tensor]]:
    """The batch's label tensors, by name. If no name suggests labels, all of its tensors."""
    tensors = list(_named_tensors(batch, ""))
    labels = [entry for entry in tensors if "label" in entry[0] or "target" in entry[0]]
    if any(tensor.ndim > 1 for _, tensor in labels):
        labels += [entry for entry in tensors if "mask" in entry[0]]
    return [entry for entry in labels or tensors if entry[1].ndim and entry[1].numel()]


def _named_tensors(value: Any, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield from _named_tensors(part, str(key))
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _named_tensors(part, name)


def _count(name: str, tensor: Tensor) -> int:
    if tensor.ndim > 1 and ("mask" in name or tensor.dtype == torch.bool):
        return int(tensor.count_nonzero())
    return int((tensor >= 0).sum()) if tensor.dtype == torch.int64 else tensor.numel()


def _is_count(value: Any, labels: list[Tensor], tensors: list[Tensor]) -> bool:
    """Whether `value` is an integer, or the sum of the labels' class weights."""
    if isinstance(value, complex) or not 0 < value < _LARGEST_COUNT:
        return False
    tables = [each for each in tensors if each.ndim == 1 and not each.requires_grad]
    return value == int(value) or any(
        math.isclose(value, table[ids[ids >= 0].to(table.device)].sum().item(), rel_tol=1e-4)
        for ids in labels
        for table in tables
        if table.is_floating_point() and len(table) > ids.max()
    )


def _is_padding_mask(mask: Tensor, labels: list[Tensor]) -> bool:
    """Whether `mask` excludes just one id from the last label tensor, which may be shifted."""
    if mask.dtype != torch.bool or not labels or labels[-1].ndim < 2:
        return False
    return any(
        len(ids.flatten()[~mask.flatten().to(ids.device)].unique()) < 2
        for ids in (labels[-1], labels[-1][:, 1:])
        if ids.numel() == mask.numel()
    )
