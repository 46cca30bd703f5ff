"""Optimizer state in tensor subclasses, such as torchao's 8-bit moments, as plain values.

Checkpoints and messages hold no pickles. So a subclass travels as its name, its inner tensors and
its context, and comes back only if the script has imported its class.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shoal._utils.torch_internals import tree_map, tree_map_only
from shoal.errors import CheckpointError
from shoal.optim.wrapper import State

_CLASS, _DTYPE = "tensor subclass", "dtype "


def pack(state: State) -> State:
    return {name: _pack(value) if _is_wrapper(value) else value for name, value in state.items()}


def unpack(state: State) -> State:
    return {
        name: _unpack(value) if isinstance(value, dict) and _CLASS in value else value
        for name, value in state.items()
    }


def _is_wrapper(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__")


def _pack(value: Any) -> State:
    names, context = value.__tensor_flatten__()
    return {
        _CLASS: _name_of(type(value)),
        "tensors": {name: getattr(value, name) for name in names},
        "context": tree_map_only(torch.dtype, lambda dtype: f"{_DTYPE}{dtype}", context),
        "shape": list(value.shape),
    }


def _unpack(packed: State) -> Any:
    found = (kind for kind in _subclasses(Tensor) if _name_of(kind) == packed[_CLASS])
    if not (rebuild := getattr(next(found, None), "__tensor_unflatten__", None)):
        raise CheckpointError(f"The optimizer's state is a {packed[_CLASS]!r}. Import that first.")
    dtypes = {f"{_DTYPE}{v}": v for v in vars(torch).values() if isinstance(v, torch.dtype)}
    context = tree_map(lambda v: dtypes.get(v, v) if type(v) is str else v, packed["context"])
    like = torch.empty(packed["shape"], device="meta")
    return rebuild(packed["tensors"], context, like.shape, like.stride())


def _name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _subclasses(kind: type) -> Iterator[type]:
    children: list[type] = kind.__subclasses__()
    for each in children:
        yield each
        yield from _subclasses(each)
