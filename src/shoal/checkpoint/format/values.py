"""Encodes plain Python values as JSON without loss. A type that JSON lacks is {"$tag": ...}."""

import argparse
import base64
import enum
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.checkpoint.format.stored import StoredTensor
from shoal.errors import CheckpointError

State = dict[str, Any]  # A state dict, whose tensors may be `StoredTensor`s.

MAX_DEPTH = 64
NUMPY_KINDS = "biufcSU"

_SEQUENCES = {"$size": torch.Size, "$tuple": tuple, "$set": set, "$frozenset": frozenset}
_MAPPINGS = {"$counter": Counter, "$ordered": OrderedDict, "$dict": dict}
_DTYPES = {str(v)[len("torch.") :]: v for v in vars(torch).values() if isinstance(v, torch.dtype)}


def name_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def find_dtype(name: str) -> torch.dtype:
    if name not in _DTYPES or name.startswith(("qint", "quint")):
        raise ValueError(f"this torch cannot read the dtype {name!r}")
    return _DTYPES[name]


def refer_to(key: str) -> dict[str, str]:
    return {"$tensor": key}


def encode(value: Any, path: str, store: Callable[[Tensor, str], str], depth: int = 0) -> Any:
    """`store` is called with each tensor and its path, and returns the key that it is stored by."""
    if depth > MAX_DEPTH:
        raise CheckpointError(
            f"{path[:80]}… cannot be saved: it nests more than {MAX_DEPTH} deep, or holds itself."
        )

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{path}/{key}", store, depth + 1)

    if isinstance(value, str) and not isinstance(value, enum.Enum):
        return str.__str__(value)
    is_numpy = type(value) in (np.ndarray, np.memmap) or isinstance(value, np.generic)
    if is_numpy and value.dtype.kind in NUMPY_KINDS and not isinstance(value, bytes):
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$numpy": [value.dtype.str, shape, base64.b64encode(value.tobytes()).decode()]}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Tensor) and _is_plain(value):
        return refer_to(store(value, path))
    if isinstance(value, list):
        return [inner(item, number) for number, item in enumerate(value)]
    if isinstance(value, Mapping):
        tag = next((tag for tag, kind in _MAPPINGS.items() if isinstance(value, kind)), "$dict")
        if tag == "$dict" and all(type(key) is str and key[:1] != "$" for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        if any(isinstance(key, Tensor) for key in value):
            raise CheckpointError(f"{path} cannot be saved, as a key is a tensor. Use its name.")
        return {tag: [[inner(key, "key"), inner(item, key)] for key, item in value.items()]}
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {tag: [inner(item, number) for number, item in enumerate(value)]}
    if type(value) is argparse.Namespace:
        return {"$namespace": inner(vars(value), "")}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, Path):
        return {"$path": str(value)}
    if isinstance(value, torch.dtype):
        return {"$dtype": name_dtype(value)}
    if isinstance(value, torch.device):
        return {"$device": str(value)}
    is_tensor = isinstance(value, Tensor)
    found = "tensor that is not plain and dense" if is_tensor else type(value).__name__
    raise CheckpointError(
        f"{path} cannot be saved, as it is a {found} and checkpoints hold no pickles. Make it of "
        "numbers, strings, lists, dicts, tensors and NumPy arrays."
    )


def decode(value: Any, tensors: Mapping[str, StoredTensor], depth: int = 0) -> Any:
    """The tensors stay on disk."""
    if depth > 4 * MAX_DEPTH:  # A level of the value takes up to three of JSON.
        raise ValueError(f"a value nests more than {MAX_DEPTH} deep")

    def inner(item: Any) -> Any:
        return decode(item, tensors, depth + 1)

    if isinstance(value, list):
        return list(map(inner, value))
    if not isinstance(value, dict):
        return value
    if not any(key[:1] == "$" for key in value):
        return {key: inner(item) for key, item in value.items()}
    ((tag, body),) = value.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](inner(body))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(inner(body)))
    if tag == "$namespace":
        return argparse.Namespace(**inner(body))
    if tag == "$tensor":
        return tensors[body]
    if tag == "$numpy":
        return make_numpy(body[0], body[1], base64.b64decode(body[2]))
    readers: dict[str, Callable[[str], object]] = {
        "$float": float,
        "$bytes": base64.b64decode,
        "$path": Path,
        "$dtype": find_dtype,
        "$device": torch.device,
    }
    return readers[tag](body)


def make_numpy(dtype: str, shape: Any, data: bytes) -> Any:
    """A scalar if `shape` is None."""
    if np.dtype(dtype).kind not in NUMPY_KINDS:
        raise ValueError(f"a NumPy array has the dtype {dtype!r}")
    flat = np.frombuffer(data, dtype) if data else np.empty(0, dtype)
    return flat[0] if shape is None else flat.reshape(shape).copy()


def map_stored(value: Any, function: Callable[[StoredTensor], Any]) -> Any:
    """A copy of `value` in which `function` has been applied to each stored tensor."""
    done: dict[int, Any] = {}  # An object that occurs many times is converted only once.

    def visit(item: Any) -> Any:
        if id(item) not in done:
            if isinstance(item, StoredTensor):
                done[id(item)] = function(item)
            elif isinstance(item, dict):
                done[id(item)] = type(item)({key: visit(each) for key, each in item.items()})
            elif isinstance(item, argparse.Namespace):
                done[id(item)] = argparse.Namespace(**{k: visit(v) for k, v in vars(item).items()})
            elif isinstance(item, list | tuple | set | frozenset):
                done[id(item)] = type(item)(map(visit, item))
            else:
                return item
        return done[id(item)]

    return visit(value)


def read_all(value: Any) -> Any:
    return map_stored(value, StoredTensor.read)


def find_stored(value: Any) -> list[StoredTensor]:
    found: list[StoredTensor] = []
    map_stored(value, found.append)
    return found


def _is_plain(tensor: Tensor) -> bool:
    odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return type(tensor.detach()) is Tensor and tensor.layout == torch.strided and not odd
