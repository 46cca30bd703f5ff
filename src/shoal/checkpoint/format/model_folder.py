"""Writes weights as Hugging Face lays them out: safetensors files, and an index if several."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from shoal.checkpoint.format.tensor_files import CODES, Part, write_tensors
from shoal.errors import CheckpointError

T = TypeVar("T")

FILE_BYTES = 2 << 30
PATTERN = "model*.safetensors*"


def untied(tensors: Mapping[str, T]) -> dict[str, T]:
    """A tied weight goes by its first name alone."""
    firsts: dict[int, str] = {}
    return {name: t for name, t in tensors.items() if firsts.setdefault(id(t), name) == name}


def write_model(folder: Path, parts: Sequence[Part]) -> None:
    files: list[list[Part]] = [[]]
    size = 0
    for part in parts:
        if part.dtype not in CODES:
            raise CheckpointError(f"{part.key!r} is {part.dtype}, which safetensors cannot hold.")
        if size and size + part.nbytes > FILE_BYTES:
            files.append([])
            size = 0
        files[-1].append(part)
        size += part.nbytes
    index: dict[str, str] = {}
    for number, members in enumerate(files, 1):
        numbering = f"-{number:05d}-of-{len(files):05d}" if len(files) > 1 else ""
        with open(folder / (name := f"model{numbering}.safetensors"), "wb", buffering=0) as file:
            write_tensors(file.fileno(), members)
        index |= {part.key: name for part in members}
    if len(files) > 1:
        contents = {"metadata": {"total_size": sum(p.nbytes for p in parts)}, "weight_map": index}
        (folder / "model.safetensors.index.json").write_text(json.dumps(contents, indent=2))
