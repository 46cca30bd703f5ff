"""Finds the checkpoint that a path and a step refer to, and opens it with its format's reader."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import FORMATS, deepspeed
from shoal.checkpoint.format import manifest
from shoal.checkpoint.format.commit import FOLDER_NAME, list_committed, list_finished
from shoal.checkpoint.format.contents import Checkpoint
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.folders import is_folder, list_folder
from shoal.errors import CheckpointError
from shoal.hf import weight_files

Reader = Callable[[Files], Checkpoint]

_MAX_STEPS_LISTED = 8
_MAX_DEPTH = 4  # Of a checkpoint under its root, as a tag may have slashes.
_RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not str(folder) or "://" in str(folder):
        raise CheckpointError(f"A checkpoint needs the path of a folder, not {folder!r}.")
    return Path(folder).expanduser().absolute()  # The script may chdir during a background save.


def has_checkpoints(folder: object) -> bool:
    return is_folder(as_folder(folder)) and bool(list_committed(as_folder(folder)))


def list_steps(root: Path) -> dict[int, Path]:
    """The checkpoints directly under `root` by step, with the latest last."""
    steps = {step: _inside_tag(tag) for step, tag in deepspeed.list_steps(root).items()}
    for checkpoint in list_committed(root):
        steps.pop(checkpoint.step, None)
        steps[checkpoint.step] = checkpoint.path
    return steps


def list_checkpoints(root: Path, depth: int = _MAX_DEPTH) -> Iterator[Path]:
    """Every checkpoint under `root`, including those under DeepSpeed tags of any name."""
    for path in _list_folders(root):
        if _find_reader(path):
            yield path
        elif depth > 1:
            yield from list_checkpoints(path, depth - 1)


def find_checkpoint(root: Path, step: int | None) -> Path | None:
    """None if nothing has been saved there yet."""
    try:
        return _find_checkpoint(root, step)
    except NotADirectoryError:
        raise CheckpointError(
            f"{root} is not a folder. Give the checkpoint's folder. A safetensors file of weights "
            "alone goes to Engine(init=...)."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or root}: {error.strerror}.") from None


def require_checkpoint(folder: Path, step: int | None) -> Path:
    if not (path := find_checkpoint(as_folder(folder), step)):
        found = "holds no checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{folder} {found}. Give the folder that a run saves in.")
    return path


def list_to_verify(folder: Path, step: int | None) -> list[Path]:
    latest, root = require_checkpoint(folder, step), as_folder(folder)
    others = [*list_steps(root).values(), *list_checkpoints(root)] if step is None else []
    return list(dict.fromkeys([*others, latest]))


@contextmanager
def open_checkpoint(path: Path, step: int | None = None) -> Iterator[Checkpoint]:
    """If `step` is given, the checkpoint must be of that step."""
    kind = deepspeed.UniversalFiles if deepspeed.is_universal(path) else Files
    with closing(kind(path, _advice_on_damage(path))) as files:
        try:
            reader = _find_reader(path)
        except OSError as error:
            raise files.damaged("", f"cannot be read: {error.strerror}") from None
        if not reader:
            raise files.damaged("", "holds none of the files of a checkpoint")
        with files.parsing(""):
            checkpoint = reader(files)
        if step not in (None, checkpoint.step):
            raise CheckpointError(f"{path} is of step {checkpoint.step}, not of step {step}.")
        yield checkpoint


def _find_checkpoint(root: Path, step: int | None) -> Path | None:
    try:
        steps = list_steps(root)
    except FileNotFoundError:
        if step is None:
            return None
        raise
    if not steps and _find_reader(root):
        return root
    if step is not None:
        if step not in steps:
            raise CheckpointError(
                f"{root} has no checkpoint of step {step}. {_describe_steps(steps)}"
            )
        return steps[step]
    if checkpoints := list_committed(root):
        return checkpoints[-1].path
    if latest := deepspeed.find_latest(root):
        return _inside_tag(latest)
    # Returning None here would restart from scratch a run that was meant to resume.
    if inside := [str(path.relative_to(root)) for path in _search(root, depth=2)]:
        if checkpoints := list_committed(root):  # A running job has just saved its first.
            return checkpoints[-1].path
        raise CheckpointError(
            f"{root} does not say which of its checkpoints is the latest. Give one of the folders "
            f"in it: {describe_names(inside)}."
        )
    if weights := next(root.glob(weight_files.PATTERN), None):
        raise CheckpointError(
            f"{root} holds no checkpoint, but it has {weights.name}. Give weights alone to "
            "Engine(init=...), and keep checkpoints in a folder of their own."
        )
    return None


def _search(root: Path, depth: int) -> Iterator[Path]:
    for path in _list_folders(root):
        if _find_reader(path) or (depth > 1 and list_steps(path)):
            yield path
        elif depth > 1:
            yield from _search(path, depth - 1)


def _list_folders(root: Path) -> list[Path]:
    shown = (root / name for name in list_finished(root) if name[0] != ".")
    return sorted(path for path in shown if path.is_dir() and os.access(path, os.R_OK))


def _inside_tag(tag: Path) -> Path:
    """A DeepSpeed tag's folder may hold a Shoal checkpoint."""
    checkpoints = list_committed(tag) if is_folder(tag) else []
    return checkpoints[-1].path if checkpoints else tag


def _find_reader(path: Path) -> Reader | None:
    names = list_folder(path)
    has_our_names = FOLDER_NAME.fullmatch(path.name) or any(map(_RANK_FILE.fullmatch, names))
    if has_our_names or _has_manifest(path):
        return manifest.read
    return next((module.read for module in FORMATS if module.matches(names)), None)


def _has_manifest(path: Path) -> bool:
    """Checks the first bytes, because many other programs write a file of that name."""
    if not (path / manifest.NAME).is_file():
        return False
    with open(path / manifest.NAME, "rb") as file:
        return file.read(len(manifest.OPENING)) == manifest.OPENING


def _advice_on_damage(path: Path) -> str:
    try:
        steps = list_steps(path.parent)
    except OSError:
        steps = {}
    others = [step for step, other in steps.items() if other != path]
    if not others or len(others) == len(steps):
        return "There is no other checkpoint to go back to, so restore this one from a copy."
    return (
        f"No other checkpoint is used unless you ask: pass step={others[-1]} to load(), or --step "
        f"to `shoal checkpoint`, or remove {path}. {_describe_steps(steps)}"
    )


def _describe_steps(steps: dict[int, Path]) -> str:
    listed = ", ".join(map(str, list(steps)[-_MAX_STEPS_LISTED:]))
    more = "…, " * (len(steps) > _MAX_STEPS_LISTED)
    return f"The saved steps are {more}{listed}." if steps else "Nothing is saved there."
