"""Reads a pickle as data. Nothing that it names is imported or called.

A few known classes become plain values. Any other becomes an inert `Opaque`, which only records the
arguments and state that the pickle gives it.
"""

import io
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch

from shoal.checkpoint.format.values import MAX_DEPTH, find_dtype, make_numpy


class Opaque:
    kind = ""  # The module and the name.
    arguments: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]
    elements: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> "Opaque":
        self = super().__new__(cls)
        self.arguments, self.state, self.entries, self.elements = arguments, None, {}, []
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, element: Any) -> None:
        self.elements.append(element)


_PLAIN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": lambda items=(): OrderedDict(items),
    "collections.Counter": lambda counts=(): Counter(dict(counts)),
    "collections.defaultdict": lambda factory=None: {},
    "builtins.set": lambda items=(): set(items),
    "builtins.frozenset": lambda items=(): frozenset(items),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: str.encode(text, "latin1"),
    "torch.Size": lambda sizes: tuple(sizes),
}


class _Unpickler(pickle._Unpickler):
    """The Python unpickler, because the C one allocates whatever a damaged length asks for."""

    dispatch: ClassVar[dict[int, Any]] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, data: bytes, known: Mapping[str, Any], storage: Any) -> None:
        super().__init__(io.BytesIO(data))
        self._known, self._storage = {**_PLAIN, **known}, storage

    def find_class(self, module: str, name: str) -> Any:
        kind = f"{'builtins' if module == '__builtin__' else module}.{name}"
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return find_dtype(name)
        if kind not in self._known:
            self._known[kind] = type("Opaque", (Opaque,), {"kind": kind})
        return self._known[kind]

    def persistent_load(self, reference: Any) -> Any:
        return self._storage(reference)

    def _build(self) -> None:
        """Sets state only on an `Opaque`. That drops the `_metadata` of torch's state dicts."""
        state = self.stack.pop()
        if isinstance(self.stack[-1], Opaque):
            self.stack[-1].state = state

    def _refuse(self) -> None:
        raise ValueError("it has an instruction that no checkpoint uses")

    dispatch[pickle.BUILD[0]] = _build
    dispatch |= dict.fromkeys(pickle.BYTEARRAY8 + pickle.EXT1 + pickle.EXT2 + pickle.EXT4, _refuse)


def unpickle(data: bytes, known: Mapping[str, Any] | None = None, storage: Any = None) -> Any:
    """Returns plain values. An object becomes its attribute dict, or its constructor arguments."""
    try:
        return _simplify(_Unpickler(data, known or {}, storage).load(), {}, 0)
    except (pickle.UnpicklingError, EOFError, struct.error) as error:
        raise ValueError(f"its pickle is broken: {error}") from None


def _simplify(value: Any, done: dict[int, Any], depth: int) -> Any:
    if isinstance(value, type):
        return getattr(value, "kind", None)
    if not isinstance(value, Opaque | dict | list | tuple | set | frozenset):
        return None if callable(value) else value
    if depth > MAX_DEPTH:
        raise ValueError(f"it nests more than {MAX_DEPTH} deep")

    def inner(item: Any) -> Any:
        return _simplify(item, done, depth + 1)

    if id(value) not in done:
        done[id(value)] = None  # For an object that refers to itself.
        if isinstance(value, Opaque):
            done[id(value)] = _simplify_object(value, inner)
        elif isinstance(value, dict):
            done[id(value)] = type(value)({_as_key(k, inner): inner(v) for k, v in value.items()})
        elif isinstance(value, list | tuple):
            done[id(value)] = type(value)(map(inner, value))
        else:
            done[id(value)] = type(value)(_as_key(item, inner) for item in value)
    return done[id(value)]


def _as_key(key: Any, inner: Callable[[Any], Any]) -> Any:
    simple = inner(key)
    return tuple(simple.items()) if isinstance(simple, dict) else simple


def _simplify_object(value: Opaque, inner: Callable[[Any], Any]) -> Any:
    if value.kind.endswith(("multiarray.scalar", "multiarray._reconstruct")):
        _, shape, dtype, is_fortran, data = value.state or (0, None, *value.arguments[:1], 0, None)
        data = value.arguments[1] if shape is None else data
        if not isinstance(data, bytes):
            return inner(data)  # An array of objects.
        code = dtype.state[1] + dtype.arguments[0]
        if is_fortran:
            return make_numpy(code, shape[::-1], data).T
        return make_numpy(code, shape, data)
    if value.kind.startswith("pathlib."):
        return Path(*value.arguments)
    if value.entries or value.elements or value.state is not None:
        return inner(value.entries or value.elements or value.state)
    return inner(value.arguments[0] if len(value.arguments) == 1 else value.arguments)
