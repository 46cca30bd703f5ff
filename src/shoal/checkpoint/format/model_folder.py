"""Writes a model's weights as Hugging Face lays them out, reading one tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from shoal.checkpoint.format.stored import WINDOW
from shoal.checkpoint.format.tensor_files import CODES, WriteItem, write_tensors
from shoal.errors import CheckpointError
from shoal.hf.weight_files import INDEX, NUMBERED_FILE, SINGLE_FILE, LazyTensor

T = TypeVar("T")

FILE_BYTES = 2 << 30


def untied(tensors: Mapping[str, T]) -> dict[str, T]:
    """Keeps only the first name of each tied weight."""
    firsts: dict[int, str] = {}
    return {name: t for name, t in tensors.items() if firsts.setdefault(id(t), name) == name}


def cast(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    converted = values.to(dtype)
    if converted is not values and (converted.isinf() & values.isfinite()).any():
        raise CheckpointError(f"{name!r} has values too large for {dtype}. Choose another --dtype.")
    return converted


def write_folder(
    folder: Path, weights: Mapping[str, LazyTensor], other_files: Mapping[str, bytes]
) -> None:
    items = [_write_item(name, weight) for name, weight in weights.items()]
    for name, contents in other_files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    files: list[list[WriteItem]] = [[]]
    size = 0
    for item in items:
        if size and size + item.nbytes > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(item)
        size += item.nbytes
    index: dict[str, str] = {}
    for number, members in enumerate(files, 1):
        name = NUMBERED_FILE.format(number, len(files)) if len(files) > 1 else SINGLE_FILE
        with open(folder / name, "wb", buffering=0) as file:
            write_tensors(file.fileno(), members)
        index |= {item.key: name for item in members}
    if len(files) > 1:
        listing = {"metadata": {"total_size": sum(i.nbytes for i in items)}, "weight_map": index}
        (folder / INDEX).write_text(json.dumps(listing, indent=2))


def write_file(path: Path, state: Mapping[str, Tensor]) -> None:
    """Writes a state dict as one file, whatever its size."""
    weights = {n: LazyTensor(t.to("meta"), t.detach, (n,)) for n, t in untied(state).items()}
    with open(path, "wb", buffering=0) as file:
        write_tensors(file.fileno(), map(_write_item, weights, weights.values()))


def _write_item(name: str, weight: LazyTensor) -> WriteItem:
    dtype, shape = weight.meta.dtype, weight.meta.shape
    if dtype not in CODES:
        raise CheckpointError(f"{name!r} is {dtype}, which safetensors cannot hold.")

    def chunks() -> Iterator[Tensor]:
        parts = weight.windows() if weight.windows else weight.read().reshape(-1).split(WINDOW)
        return (cast(name, part.contiguous(), dtype) for part in parts)

    return WriteItem(name, dtype, tuple(shape), range(shape.numel()), chunks)
