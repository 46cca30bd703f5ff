"""The script's other tensors over a model's memory, as in a state dict, which an engine moves.

Under torch's wrappers they follow the training, and a moving average may be computed from them.
"""

import gc
import traceback
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import has_other_references, storage_address, view_base
from shoal.errors import ConfigError
from shoal.kernels.ops import PLAIN
from shoal.sharding.params.resharded import Resharded, ValueSource, link_to_parameter, placeholder
from shoal.sharding.sharded_model import is_in_engine


class View(NamedTuple):
    tensor: Tensor
    owner: str  # The name of the parameter or buffer.
    strides: tuple[int, ...]
    offset: int

    def of(self, values: Tensor) -> Tensor:
        offset = values.storage_offset() + self.offset
        return values.as_strided(self.tensor.shape, self.strides, offset)


def find_views(model: nn.Module) -> list[View]:
    """Raises for one that could not follow."""
    tensors, owners = _tensors_of(model), defaultdict[object, dict[str, range]](dict)
    for name, each in tensors.items():
        if _is_plain(each) and _is_dense(each) and has_other_references(each):
            owners[storage_address(each), each.dtype][name] = _extent(each)
    objects, own = gc.get_objects() if owners else [], set(map(id, tensors.values()))
    found = [
        each
        for each in objects
        if type(each) in PLAIN and id(each) not in own and _is_plain(each) and each.is_leaf
        if (storage_address(each), each.dtype) in owners and not is_in_engine(each)
    ]
    bases, views = {id(view_base(each)) for each in (*found, *tensors.values())}, []
    find_held = cache(partial(_find_held, found, objects))
    for each in found:
        ours = _extent(each)
        for name, theirs in owners[storage_address(each), each.dtype].items():
            if ours.stop <= theirs.start or theirs.stop <= ours.start:
                continue
            # `numpy()` fixes the storage's size, and makes a tensor that only the array holds.
            is_fixed = not each.untyped_storage().resizable()
            if is_fixed and id(each) not in bases and id(each) not in find_held():
                _refuse("A NumPy array", name, "copy()")
            if ours.start in theirs and ours[-1] in theirs:
                views.append(View(each, name, each.stride(), ours.start - theirs.start))
            elif id(each) not in bases or id(each) in find_held():
                _refuse(f"A larger tensor, of shape {tuple(each.shape)},", name, "clone()")
            break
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
        return link_to_parameter(parameter, self.unshard_alone(parameter))

    def unshard_alone(self, parameter: nn.Parameter) -> Tensor:
        view, owner = self._pairs[self._indices[id(parameter)]]
        is_sharded = isinstance(owner, Resharded)  # It is not once its engine is closed.
        return view.of(owner._source.unshard_alone(owner) if is_sharded else owner.detach())

    def address_of(self, parameter: nn.Parameter) -> int:
        view, owner = self._pairs[self._indices[id(parameter)]]
        return owner.data_ptr() + view.offset * owner.itemsize

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        parameter.__class__ = self._classes[self._indices[id(parameter)]]._ordinary
        parameter.data = values


def _find_held(tensors: list[Tensor], objects: list[Any]) -> set[int]:
    """By `id`, those that Python's objects or running functions refer to."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is not globals())
    variables = [value for frame in frames for value in frame.f_locals.values()]
    return set(map(id, tensors)).intersection(map(id, [*variables, *gc.get_referents(*objects)]))


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict([*model.named_parameters(), *model.named_buffers()])


def _is_plain(tensor: Tensor) -> bool:
    is_strided = type(tensor) in PLAIN and tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and bool(tensor.numel()) and not tensor.is_meta


def _extent(tensor: Tensor) -> range:
    """From its first element in the storage to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    start = int(tensor.storage_offset())
    return range(start, start + 1 + sum((size - 1) * stride for size, stride in steps))


def _refuse(what: str, name: str, copy: str) -> NoReturn:
    raise ConfigError(
        f"{what} shares the memory of {name!r}, which Shoal is about to move, so it would not "
        f"follow the training. Delete it before the first forward pass, or keep a {copy} of it."
    )


def _is_dense(tensor: Tensor) -> bool:
    """The engine keeps such strides."""
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)
