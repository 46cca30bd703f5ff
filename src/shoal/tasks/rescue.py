"""Where `shoal train` keeps a run whose output folder cannot be written to."""

import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import xxhash

from shoal.tasks.recipe import Recipe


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
