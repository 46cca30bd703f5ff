"""DeepSpeed's checkpoint layout: a folder for each tag, holding Shoal's format, and `latest`."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign.deepspeed import find_latest
from shoal.checkpoint.format.commit import list_committed, sync_folder
from shoal.checkpoint.format.model_folder import write_file
from shoal.checkpoint.load.loader import Loaded
from shoal.checkpoint.load.model_match import LoadOptions
from shoal.checkpoint.readers import as_folder, list_checkpoints
from shoal.compat.driver import Driver, Folder
from shoal.errors import CheckpointError
from shoal.system import platform


def save_tag(
    driver: Driver, root: Folder, tag: str, extra: Any, as_latest: bool, with_frozen: bool
) -> None:
    if as_latest:  # Jobs may share a folder if each uses only its own tags.
        driver.lease(root, "save_checkpoint()")
    driver.save(as_folder(root) / tag, extra, with_frozen)
    if as_latest:
        write = partial(_replace, as_folder(root) / "latest", lambda path: path.write_text(tag))
        driver.run_on_rank_0("save_checkpoint()", write)


def load_tag(
    driver: Driver, root: Folder, tag: str | None, options: LoadOptions, universal: bool
) -> Loaded | None:
    folder = as_folder(root) / (tag or "")
    if not tag:  # A run that resumes from `latest` will save there too.
        driver.lease_to_resume(root, options, "load_checkpoint()")
        # What Shoal has saved since is newer than the checkpoint that was converted.
        if universal and not ((latest := find_latest(folder)) and list_committed(latest)):
            folder = find_latest(folder, prefers_universal=True) or folder
    loaded = driver.load(folder, options)
    if tag and not loaded and as_folder(root).is_dir() and any(list_checkpoints(as_folder(root))):
        raise CheckpointError(f"{root} has checkpoints, and none with the tag {tag!r}.")
    if driver.engine.rank == 0 and not loaded:
        warnings.warn(f"Nothing was loaded, as {folder} holds no checkpoint.", stacklevel=3)
    if driver.engine.rank == 0 and loaded and loaded.missing:
        warnings.warn(f"{loaded.path} lacks {describe_names(loaded.missing)}.", stacklevel=3)
    return loaded


def save_weights(driver: Driver, path: Path, with_frozen: bool) -> None:
    full = driver.unsliced_weights(with_frozen)

    def write(temporary: Path) -> None:
        weights = full or driver.weights(with_frozen)
        if path.suffix == ".safetensors":
            write_file(temporary, weights)
        else:
            torch.save(weights, temporary)

    if driver.shards_weights:
        driver.run_on_rank_0("save_16bit_model()", partial(_replace, path, write))
    elif driver.engine.rank == 0:  # Then scripts may call it on that rank alone.
        _replace(path, write)


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    """Replaces the file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.unfinished")
    try:
        write(temporary)
        with open(temporary, "rb") as file:
            platform.sync(file.fileno())
        temporary.replace(path)
        sync_folder(path.parent)
    finally:
        temporary.unlink(missing_ok=True)
