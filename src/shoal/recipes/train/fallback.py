"""The `shoal-rescue-*` folders, which `shoal train` falls back on if it cannot write its output."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash
from safetensors import SafetensorError

from shoal.errors import CheckpointError
from shoal.recipes.train.recipe import Recipe
from shoal.system import platform


def list_folders(recipe: Recipe) -> list[Path]:
    """The folders likeliest to survive the job come first.

    They are named after the run's settings, so the same command finds them with any --output.
    """
    digest = xxhash.xxh3_64_hexdigest(json.dumps(recipe.identity, sort_keys=True).encode())
    return [place / f"shoal-rescue-{os.getuid()}-{digest}" for place in _list_places()]


def list_folders_of_all_runs() -> list[Path]:
    found = (each for place in _list_places() for each in place.glob("shoal-rescue-*"))
    return list(filter(is_owned, found))


def _list_places() -> list[Path]:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    places = state, ".", "/var/tmp", tempfile.gettempdir(), "/dev/shm"
    return [Path(each).absolute() for each in places]


def is_owned(folder: Path) -> bool:
    """Whether this user owns it. Anyone can create a folder of that name in /tmp."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.getuid()
    return False


def make_private(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return is_owned(folder)


def remove_empty_folders(recipe: Recipe) -> None:
    """Call it after the ranks have exited. Until then, their leases are in these folders."""
    for folder in filter(is_owned, list_folders(recipe)):
        with suppress(OSError):
            folder.rmdir()


def keep_model(recipe: Recipe, name: str, write: Callable[[Path], None]) -> Path | None:
    """Writes a model to the first fallback folder with space. Other hosts need not see it."""
    for place in filter(make_private, list_folders(recipe)):
        staging = place / f".{name}.unfinished"
        try:
            write(staging)
            shutil.rmtree(place / name, ignore_errors=True)
            return staging.rename(place / name)
        except (OSError, SafetensorError, CheckpointError):
            shutil.rmtree(staging, ignore_errors=True)
    return None


def warn_if_in_memory(folder: Path) -> str:
    """A sentence that warns if `folder` is on a RAM disk, or else an empty string."""
    with suppress(OSError):
        if platform.is_ram_disk(folder):
            return " That folder is in memory, and a reboot loses it, so move it to a disk."
    return ""
