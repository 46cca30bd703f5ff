"""Finds a run's checkpoints by their tags."""

import os
import re
from contextlib import closing
from pathlib import Path

from shoal._utils.text import decode_text
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.folders import list_folder
from shoal.errors import CheckpointError


def list_steps(root: Path) -> dict[int, Path]:
    found = (re.fullmatch(r"global_step([0-9]{1,18})", name) for name in list_folder(root))
    return dict(sorted((int(match[1]), root / match[0]) for match in found if match))


def find_latest(root: Path, prefers_universal: bool = False) -> Path | None:
    names = sorted(["latest", "latest_universal"], reverse=prefers_universal)
    name = next((each for each in names if (root / each).is_file()), None)
    if not name:
        return None
    with closing(Files(root, "Give the folder of the tag that you mean.")) as files:
        raw = files.read(name, 0, min(files.size(name), 1024))
        tag = decode_text(raw, root / name, CheckpointError).strip().rstrip("/")
        is_inside = root in (root / tag).parents and ".." not in Path(tag).parts
        if not (is_inside and os.path.isdir(root / tag)):
            raise files.damaged(name, f"names the tag {tag[:80]!r}, which is not in that folder")
    return root / tag
