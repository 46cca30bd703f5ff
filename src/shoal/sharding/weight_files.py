"""Finds a model's tensors in safetensors files."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from shoal.errors import ConfigError

# What torch.compile, checkpoint wrappers and PEFT add to a parameter's name.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "base_layer", "original_module")
_PEFT_PREFIX = "base_model.model."


class WeightFiles:
    def __init__(self, path: str | os.PathLike[str], base_prefix: str) -> None:
        """`base_prefix` is what a Hugging Face model with a head adds to the names of its base."""
        self.path, self._base_prefix = Path(path).expanduser(), base_prefix
        self._entries: dict[str, tuple[Path, tuple[int, ...]]] = {}
        self.unused: set[str] = set()
        for file in _list_files(self.path):
            try:
                with safe_open(file, "pt") as contents:
                    shapes = {key: contents.get_slice(key).get_shape() for key in contents.keys()}  # noqa: SIM118
            except (OSError, SafetensorError) as error:
                raise ConfigError(
                    f"{file} is not a readable safetensors file ({error}). Copy or download it "
                    "again, or convert it: pickled weights are never loaded."
                ) from None
            for key, shape in shapes.items():
                if key in self._entries:
                    raise ConfigError(
                        f"{key!r} is in both {self._entries[key][0]} and {file}. Give init the "
                        "one file that you mean, or a folder with one model in it."
                    )
                self._entries[key] = (file, tuple(shape))
        self.unused = set(self._entries)

    def find(self, names: Iterable[str], shape: tuple[int, ...]) -> str | None:
        """The key of the tensor that goes by any of `names` in the model."""
        keys = [key for name in names for key in self._spellings(name) if key in self._entries]
        if not keys:
            return None
        file, stored = self._entries[keys[0]]
        if stored != shape:
            raise ConfigError(
                f"{keys[0]!r} has shape {stored} in {file} and {shape} in the model. Build the "
                "model with the configuration that these weights were saved with."
            )
        self.unused -= set(keys)
        return keys[0]

    def read(self, key: str) -> Tensor:
        # Opened for each tensor, so that the file's pages do not stay mapped.
        with safe_open(self._entries[key][0], "pt") as contents:
            tensor: Tensor = contents.get_tensor(key)
        return tensor

    def _spellings(self, name: str) -> list[str]:
        bare, prefix = bare_name(name), f"{self._base_prefix}."
        return [name, bare, bare.removeprefix(prefix), prefix + bare]


def bare_name(name: str) -> str:
    bare = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return bare.removeprefix(_PEFT_PREFIX)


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
