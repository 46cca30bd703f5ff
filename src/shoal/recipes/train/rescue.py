"""Where `shoal train` keeps a run whose output folder cannot be written to."""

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


def list_rescue_folders(recipe: Recipe) -> list[Path]:
    """Those likeliest to outlast the job come first.

    They are named after the run's settings, so the same command finds them with any --output.
    """
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    digest = xxhash.xxh3_64_hexdigest(json.dumps(recipe.identity, sort_keys=True).encode())
    places = [state, ".", "/var/tmp", tempfile.gettempdir(), "/dev/shm"]
    return [Path(place, f"shoal-rescue-{os.getuid()}-{digest}").absolute() for place in places]


def is_ours(folder: Path) -> bool:
    """Anyone can make a folder of that name in /tmp."""
    with suppress(OSError):
        return folder.lstat().st_uid == os.getuid()
    return False


def make_private(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    return is_ours(folder)


def remove_empty_folders(recipe: Recipe) -> None:
    """For when the ranks have ended. Until then their claims are in those that they tried."""
    for folder in filter(is_ours, list_rescue_folders(recipe)):
        with suppress(OSError):
            folder.rmdir()


def keep_model(recipe: Recipe, name: str, write: Callable[[Path], None]) -> Path | None:
    """In the first place on this host that has room. No other host need see it."""
    for place in filter(make_private, list_rescue_folders(recipe)):
        draft = place / f".{name}.unfinished"
        try:
            write(draft)
            shutil.rmtree(place / name, ignore_errors=True)
            return draft.rename(place / name)
        except (OSError, SafetensorError, CheckpointError):
            shutil.rmtree(draft, ignore_errors=True)
    return None


def warn_if_in_memory(folder: Path) -> str:
    """A sentence to follow the one that names the folder, or nothing."""
    with suppress(OSError):
        device = folder.stat().st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if mount.split()[2] == number and (" - tmpfs " in mount or " - ramfs " in mount):
                return " That folder is in memory, and a reboot loses it, so move it to a disk."
    return ""
