"""The tensors in safetensors files, and the names under which a model's tensors are stored."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError


@dataclass(frozen=True, eq=False)
class LazyTensor:
    """A tensor that is read only when it is needed, and is not kept."""

    like: Tensor  # Its shape and dtype, on the meta device.
    read: Callable[[], Tensor]
    keys: tuple[str, ...]  # Of the stored tensors that it is made from.


def list_tensors(path: Path, extra_files: Iterable[str] = ()) -> dict[str, LazyTensor]:
    """Of a file or a folder. `extra_files` are read too, if the folder has them."""
    tensors: dict[str, LazyTensor] = {}
    homes: dict[str, Path] = {}
    extras = [path / name for name in extra_files if (path / name).is_file()]
    for file in dict.fromkeys([*_list_files(path), *extras]):
        try:
            with safe_open(file, "pt") as contents:  # It maps the file, and reads only the header.
                likes = {key: contents.get_tensor(key).to("meta") for key in contents.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise ConfigError(
                f"{file} is not a readable safetensors file ({error}). Copy or download it "
                "again, or convert it: pickled weights are never loaded."
            ) from None
        for key, like in likes.items():
            if homes.setdefault(key, file) != file:
                raise ConfigError(
                    f"{key!r} is in both {homes[key]} and {file}. Give init the one file that you "
                    "mean, or a folder with one model in it."
                )
            tensors[key] = LazyTensor(like, partial(_read, file, key), (key,))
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
    index = path / "model.safetensors.index.json"
    if (path / "model.safetensors").is_file():
        return [path / "model.safetensors"]
    if index.is_file():
        try:
            names = {
                Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()
            }
        except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ConfigError(f"{index} is damaged. Copy or download it again.") from None
        return [path / name for name in sorted(names)]
    if files := sorted(path.glob("*.safetensors")):
        return files
    raise ConfigError(f"{path} has no .safetensors file. Pickled weights are never loaded.")
