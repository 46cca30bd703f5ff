"""Finds the save that a path and a step stand for, and opens it, whoever wrote it."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import dcp, deepspeed
from shoal.checkpoint.format import manifest, model_folder
from shoal.checkpoint.format.commit import SAVE, list_finished, list_saves
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.snapshot import Snapshot
from shoal.errors import CheckpointError

Reader = Callable[[Files], Snapshot]

_MOST_STEPS_LISTED = 8
_MOST_DEPTH = 4  # Of a save under its root, as a tag may have slashes.
_RANK_FILE = re.compile(r"rank-[0-9]{5,}\.safetensors")


def as_folder(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike) or not str(folder) or "://" in str(folder):
        raise CheckpointError(f"A checkpoint needs the path of a folder, not {folder!r}.")
    return Path(folder).expanduser().absolute()  # A background save outlasts a chdir.


def has_saves(folder: object) -> bool:
    return as_folder(folder).is_dir() and bool(list_saves(as_folder(folder)))


def list_steps(root: Path) -> dict[int, Path]:
    """The saves in a folder, with the latest last."""
    steps = {step: _within(tag) for step, tag in deepspeed.list_steps(root).items()}
    for save in list_saves(root):
        steps.pop(save.step, None)
        steps[save.step] = save.path
    return steps


def list_every_save(root: Path, depth: int = _MOST_DEPTH) -> Iterator[Path]:
    """Those under a tag of any name too."""
    for path in _list_folders(root):
        if _recognise(path):
            yield path
        elif depth > 1:
            yield from list_every_save(path, depth - 1)


def find_save(root: Path, step: int | None) -> Path | None:
    """None if nothing has been saved there yet."""
    try:
        return _find_save(root, step)
    except NotADirectoryError:
        raise CheckpointError(
            f"{root} is not a folder. Give the checkpoint's folder. A safetensors file of weights "
            "alone goes to Engine(init=...)."
        ) from None
    except OSError as error:
        raise CheckpointError(f"Cannot read {error.filename or root}: {error.strerror}.") from None


@contextmanager
def open_save(path: Path, step: int | None = None) -> Iterator[Snapshot]:
    """`step` is the one that it must be of, if any."""
    with closing(Files(path, _advise(path))) as files:
        try:
            reader = _recognise(path)
        except OSError as error:
            raise files.damaged("", f"cannot be read: {error.strerror}") from None
        if not reader:
            raise files.damaged("", "holds none of the files of a checkpoint")
        with files.parsing(""):
            snapshot = reader(files)
        if step not in (None, snapshot.step):
            raise CheckpointError(f"{path} is a save of step {snapshot.step}, not of step {step}.")
        yield snapshot


def _find_save(root: Path, step: int | None) -> Path | None:
    try:
        steps = list_steps(root)
    except FileNotFoundError:
        if step is None:
            return None
        raise
    if not steps and _recognise(root):
        return root
    if step is not None:
        if step not in steps:
            raise CheckpointError(f"{root} has no save of step {step}. {_list(steps)}")
        return steps[step]
    if saves := list_saves(root):
        return saves[-1].path
    if latest := deepspeed.find_latest(root):
        return _within(latest)
    # To return None here would start from scratch a run that was meant to go on.
    if inside := [str(path.relative_to(root)) for path in _search(root, depth=2)]:
        raise CheckpointError(
            f"{root} does not say which of its checkpoints is the latest. Give one of the folders "
            f"in it: {describe_names(inside)}."
        )
    if weights := next(root.glob(model_folder.PATTERN), None):
        raise CheckpointError(
            f"{root} holds no checkpoint, but it has {weights.name}. Give weights alone to "
            "Engine(init=...), and keep checkpoints in a folder of their own."
        )
    return None


def _search(root: Path, depth: int) -> Iterator[Path]:
    for path in _list_folders(root):
        if _recognise(path) or (depth > 1 and list_steps(path)):
            yield path
        elif depth > 1:
            yield from _search(path, depth - 1)


def _list_folders(root: Path) -> list[Path]:
    shown = (root / name for name in list_finished(root) if name[0] != ".")
    return sorted(path for path in shown if path.is_dir() and os.access(path, os.R_OK))


def _within(tag: Path) -> Path:
    """The folder of one of DeepSpeed's tags may hold a save of ours."""
    saves = list_saves(tag) if tag.is_dir() else []
    return saves[-1].path if saves else tag


def _recognise(path: Path) -> Reader | None:
    names = os.listdir(path)
    if SAVE.fullmatch(path.name) or any(map(_RANK_FILE.fullmatch, names)) or _has_manifest(path):
        return manifest.read
    if any(name == dcp.METADATA or name.endswith(".distcp") for name in names):
        return dcp.read
    return deepspeed.read if any(name.endswith("_states.pt") for name in names) else None


def _has_manifest(path: Path) -> bool:
    """Many other programs write a file of that name."""
    if not (path / manifest.NAME).is_file():
        return False
    with open(path / manifest.NAME, "rb") as file:
        return file.read(len(manifest.OPENING)) == manifest.OPENING


def _advise(path: Path) -> str:
    try:
        steps = list_steps(path.parent)
    except OSError:
        steps = {}
    others = [step for step, other in steps.items() if other != path]
    if not others or len(others) == len(steps):
        return "There is no other save to go back to, so restore this one from a copy."
    return (
        f"No other save is used unless you ask: pass step={others[-1]} to load(), or --step to "
        f"`shoal checkpoint`, or remove {path}. {_list(steps)}"
    )


def _list(steps: dict[int, Path]) -> str:
    listed = ", ".join(map(str, list(steps)[-_MOST_STEPS_LISTED:]))
    more = "…, " * (len(steps) > _MOST_STEPS_LISTED)
    return f"The saved steps are {more}{listed}." if steps else "Nothing is saved there."
