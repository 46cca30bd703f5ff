"""Nested values, such as a block's arguments and results, in a form that JSON can hold.

Classes travel by name. Only containers that this process has loaded already are rebuilt.
"""

import copy
import dataclasses
import functools
import numbers
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ShoalError

_SCALARS = (type(None), bool, int, float, str)


class NotSendable(ShoalError):
    """A value is neither a tensor, a number or a string, nor a container of those."""


def flatten(values: Iterable[Any]) -> list[Any]:
    """All that they are or hold, each once, but for scalars. Containers are in it too."""
    found: dict[int, Any] = {}
    pending = list(values)
    for value in pending:
        if type(value) not in _SCALARS and id(value) not in found:
            found[id(value)] = value
            if not isinstance(value, Tensor):
                parts = _parts(value)
                pending += parts.values() if isinstance(parts, Mapping) else parts or ()
    return list(found.values())


def clone(value: Any) -> Any:
    """With containers and tensors of its own. Any other object inside it is shared."""
    if not isinstance(value, Tensor) and _parts(value) is None:
        return copy.copy(value)
    leaves = (each for each in flatten([value]) if _parts(each) is None)
    return copy.deepcopy(value, {id(e): e.clone() if isinstance(e, Tensor) else e for e in leaves})


def encode(value: Any, refer: Callable[[Any], Any] = lambda _: None) -> Any:
    """`refer` may give an object a reference to go in its place. Other tensors stay as they are."""
    if type(value) in _SCALARS:
        return value
    if (reference := refer(value)) is not None:
        return ["reference", reference]
    if isinstance(value, Tensor):
        return value
    if isinstance(value, torch.dtype):
        return ["dtype", str(value).removeprefix("torch.")]
    if isinstance(value, numbers.Real) and hasattr(value, "item"):  # NumPy's.
        return value.item()
    # A model's output may be of a subclass that computes its logits only when they are read.
    kind, parts = getattr(type(value), "eager_class", type(value)), _parts(value)
    if parts is None or _find_class(kind.__module__, kind.__qualname__) is not kind:
        raise NotSendable(
            f"a {kind.__name__} cannot be sent to another stage. Use tensors and numbers, in "
            "tuples, lists, dicts or dataclasses that are defined at the top of a module."
        )
    entries = parts.items() if isinstance(parts, Mapping) else enumerate(parts)
    pairs = [[encode(key, refer), encode(part, refer)] for key, part in entries]
    return [kind.__module__, kind.__qualname__, pairs]


def decode(encoded: Any, resolve: Callable[[Any], Any] = lambda _: None) -> Any:
    match encoded:
        case ["reference", reference]:
            return resolve(reference)
        case ["dtype", name]:
            return getattr(torch, name)
        case [module, name, pairs]:
            parts = {decode(key, resolve): decode(part, resolve) for key, part in pairs}
            kind = _find_class(module, name)
            if hasattr(kind, "__dataclass_fields__"):
                return kind(**parts)
            if issubclass(kind, Mapping):
                return kind(parts)
            assert issubclass(kind, tuple | list)
            return getattr(kind, "_make", kind)(list(parts.values()))
    return encoded


def _parts(value: Any) -> Any:
    return value if isinstance(value, tuple | list | Mapping) else fields_of(value)


def fields_of(value: Any) -> dict[str, Any] | None:
    """Of a dataclass that is no mapping."""
    if isinstance(value, Mapping):
        return None
    if dataclasses.is_dataclass(type(value)) and not type(value).__module__.startswith("shoal."):
        return {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
    return None


def _find_class(module: str, name: str) -> Any:
    path, owner = name.split("."), sys.modules.get(module)
    return functools.reduce(lambda each, part: getattr(each, part, None), path, owner)
