"""The tokenizer's files in a checkpoint of `shoal train`, which make its export complete."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from shoal.checkpoint.format.values import read_all

_KEY = "shoal train's tokenizer"


def pack(folder: Path) -> dict[str, Any]:
    """Returns entries for `extra`. They are tensors, to keep the manifest small."""
    files = {
        str(path.relative_to(folder)): torch.from_numpy(np.fromfile(path, np.uint8))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    return {_KEY: files}


def unpack(extra: Any) -> dict[str, bytes]:
    """The files' contents, by their paths in a model folder. Empty for any other checkpoint."""
    files = read_all(extra.get(_KEY, {})) if isinstance(extra, dict) else {}
    for name in files:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"the tokenizer's file {name!r} is outside its folder")
    return {name: contents.numpy().tobytes() for name, contents in files.items()}
