"""The script's other tensors over a model's memory, as in a state dict, which an engine moves.

Under torch's wrappers they follow the training, and a moving average may be computed from them.
"""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import has_other_references, storage_address
from shoal.sharding.params.resharded import Resharded, ValueSource, placeholder


class View(NamedTuple):
    tensor: Tensor
    owner: str  # The name of the parameter or buffer.
    strides: tuple[int, ...]
    offset: int

    def of(self, values: Tensor) -> Tensor:
        offset = values.storage_offset() + self.offset
        return values.as_strided(self.tensor.shape, self.strides, offset)


def find_views(model: nn.Module) -> list[View]:
    tensors = _tensors_of(model)
    owners = {
        (storage_address(each), each.dtype): (name, each.storage_offset())
        for name, each in tensors.items()
        if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided
        if each.numel() and not each.is_meta and _is_dense(each) and has_other_references(each)
    }
    own, views = set(map(id, tensors.values())), []
    for each in gc.get_objects() if owners else ():
        if type(each) is not Tensor or id(each) in own or each.layout != torch.strided:
            continue
        if not each.requires_grad and (owner := owners.get((storage_address(each), each.dtype))):
            name, start = owner
            views.append(View(each, name, each.stride(), int(each.storage_offset() - start)))
    return views


def follow(views: list[View], model: nn.Module) -> None:
    """Points the views at what the engine has made of their owners, in its dtype."""
    tensors: dict[str, Any] = _tensors_of(model)
    sharded = [view for view in views if isinstance(tensors[view.owner], Resharded)]
    _ShardedViews(sharded, [tensors[view.owner] for view in sharded])
    for view in views:
        if not isinstance(view.tensor, Resharded):
            view.tensor.data = view.of(tensors[view.owner].data)


class _ShardedViews(ValueSource):
    """Each use of such a view is one of its parameter."""

    def __init__(self, views: Sequence[View], owners: Sequence[Resharded]) -> None:
        tensors: list[Any] = [view.tensor for view in views]
        super().__init__(tensors, [owner._source.spec_of(owner) for owner in owners])
        self._pairs = list(zip(views, owners, strict=True))
        for index, (view, owner) in enumerate(self._pairs):
            self._reshard(index, placeholder(view.tensor.shape, owner.dtype, owner.device))

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        view, owner = self._pairs[self._indices[id(parameter)]]
        return view.of(owner.detach())

    def unshard_alone(self, parameter: nn.Parameter) -> Tensor:
        view, owner = self._pairs[self._indices[id(parameter)]]
        is_sharded = isinstance(owner, Resharded)  # It is not once its engine is closed.
        return view.of(owner._source.unshard_alone(owner) if is_sharded else owner.detach())

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        parameter.__class__ = Tensor  # type: ignore[assignment]
        parameter.data = values


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _is_dense(tensor: Tensor) -> bool:
    """The engine keeps such strides."""
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
