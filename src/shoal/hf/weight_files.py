"""The file names of a Hugging Face model's safetensors weights, and the one reader of them."""

import json
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError

SINGLE_FILE = "model.safetensors"
NUMBERED_FILE = "model-{:05d}-of-{:05d}.safetensors"
INDEX = "model.safetensors.index.json"  # Maps each tensor's name to a numbered file.
PATTERN = "model*.safetensors*"  # Matches all three.


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is read only when it is needed, and is not kept."""

    meta: Tensor  # Its shape and dtype, on the meta device.
    read: Callable[[], Tensor]
    keys: tuple[str, ...]  # The names of the stored tensors that it is made from.
    windows: Callable[[], Iterable[Tensor]] | None = None  # Reads it flat, a part at a time.


def file_names(folder: Path) -> list[str]:
    """The weight files of a folder that has `SINGLE_FILE` or `INDEX`."""
    if (folder / SINGLE_FILE).is_file():
        return [SINGLE_FILE]
    try:
        weight_map = json.loads((folder / INDEX).read_bytes())["weight_map"]
        return sorted(set(map(os.fspath, weight_map.values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise ConfigError(f"{folder / INDEX} is damaged. Copy or download it again.") from None


def list_tensors(path: Path, extra_files: Iterable[str] = ()) -> dict[str, LazyTensor]:
    """The tensors in a file or a folder. `extra_files` are read too, if the folder has them."""
    tensors: dict[str, LazyTensor] = {}
    files: dict[str, Path] = {}
    extras = [path / name for name in extra_files if (path / name).is_file()]
    for file in dict.fromkeys([*_list_files(path), *extras]):
        try:
            with safe_open(file, "pt") as contents:  # It maps the file, and reads only the header.
                metas = {key: contents.get_tensor(key).to("meta") for key in contents.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{file} is not a readable safetensors file ({error}). Copy or download it "
                "again, or convert it: pickled weights are never loaded."
            ) from None
        for key, meta in metas.items():
            if files.setdefault(key, file) != file:
                raise ConfigError(
                    f"{key!r} is in both {files[key]} and {file}. Give init the one file that you "
                    "mean, or a folder with one model in it."
                )
            tensors[key] = LazyTensor(meta, partial(_read, file, key), (key,))
    return tensors


def _read(file: Path, key: str) -> Tensor:
    # Opened for each tensor, so that the file's pages do not stay mapped.
    with safe_open(file, "pt") as contents:
        tensor: Tensor = contents.get_tensor(key)
    return tensor


def _list_files(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise ConfigError(f"init={str(path)!r} does not exist. Give a safetensors file or folder.")
    if (path / SINGLE_FILE).is_file() or (path / INDEX).is_file():
        return [path / Path(name).name for name in file_names(path)]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise ConfigError(f"{path} has no .safetensors file. Pickled weights are never loaded.")
