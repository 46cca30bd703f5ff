"""The commit protocol: a save appears under its name whole and on the disk, or not at all.

Rank 0 makes a draft. Each rank writes its file there, syncs it, and leaves a receipt. The rank that
then finds all receipts writes the manifest and renames the draft. No rank waits for another, so a
background thread can do all this with no collective, whatever the rest of the job does meanwhile.

A receipt can be removed only once, which settles a race between a commit and a rank that gives up:
the commit removes all receipts before the rename, and a rank its own before it spoils its file.
"""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint import manifest
from shoal.checkpoint.tensor_files import Part, write_fully, write_tensors

SAVE = re.compile(r"step-([0-9]{1,18})\.([0-9]{1,18})")
_LEFTOVER = re.compile(rf"\.{SAVE.pattern}\.(draft|trash)-[0-9a-f]{{16}}")
_LONGEST_REASON = 4096


class Save(NamedTuple):
    generation: int  # It counts the saves to one folder, so the latest need not be the last step.
    step: int
    path: Path


def list_saves(root: Path) -> list[Save]:
    """Oldest first."""
    matches = filter(None, map(SAVE.fullmatch, os.listdir(root)))
    return sorted(Save(int(match[2]), int(match[1]), root / match[0]) for match in matches)


def make_root(root: Path) -> None:
    if not root.is_dir():
        make_root(root.parent)
        root.mkdir(exist_ok=True)
        sync_folder(root.parent)


def begin_draft(root: Path, step: int) -> str:
    """Clears away what earlier saves left unfinished, and returns the name of a new draft."""
    _remove_leftovers(root)
    generation = max((save.generation for save in list_saves(root)), default=0) + 1
    name = f".step-{step:08d}.{generation}.draft-{secrets.token_hex(8)}"
    (root / name).mkdir()
    return name


def remove_saves(root: Path) -> None:
    """And the folder too, if it holds nothing else."""
    with suppress(OSError):
        _remove_leftovers(root)
        for save in list_saves(root):
            _remove(save.path)
        root.rmdir()


class Draft:
    """One rank's part in a save."""

    def __init__(self, path: Path, rank: int, ranks: int, keep: int | None) -> None:
        self.path, self._rank, self._ranks, self._keep = path, rank, ranks, keep
        self.final = path.with_name(_save_name(path))
        self.file = path / manifest.file_of(rank)
        self.is_unsynced = False  # This rank has renamed the draft, and a crash might undo that.
        self._unfinished = path / f"{rank}.unfinished"
        self._others_may_commit = self._was_committed = False

    def join(self) -> None:
        self.file.touch(exist_ok=False)

    def write(self, parts: Sequence[Part], state: manifest.Json) -> None:
        with open(self.file, "r+b", buffering=0) as file:
            written = write_tensors(file.fileno(), parts)
        self._unfinished.write_bytes(manifest.make_receipt(self._rank, parts, written, state))
        self._others_may_commit = True  # On NFS, a rename that reports an error may have happened.
        self._unfinished.rename(self._receipt(self._rank))

    def commit_if_complete(self) -> None:
        receipts = [self._receipt(rank) for rank in range(self._ranks)]
        try:
            # Unlike a look for one name, a listing makes NFS ask the server.
            if not {receipt.name for receipt in receipts} <= set(os.listdir(self.path)):
                return
            file = open(self.path / manifest.NAME, "xb", buffering=0)  # noqa: SIM115
        except (FileExistsError, FileNotFoundError):
            return  # Another rank was first.
        self._others_may_commit = False
        try:
            with file:
                write_fully(file.fileno(), manifest.merge([path.read_bytes() for path in receipts]))
                os.fsync(file.fileno())
            for receipt in receipts:
                receipt.unlink()
        except FileNotFoundError:
            raise OSError(errno.ENOENT, self.find_failure() or "another rank gave up") from None
        sync_folder(self.path)
        self.is_unsynced = True
        self.path.rename(self.final)
        sync_folder(self.final.parent)
        self.is_unsynced = False
        self._prune()

    def is_committed(self) -> bool:
        """Once it is, it stays so, even if a later save replaces it."""
        with suppress(FileNotFoundError):
            self._was_committed |= self.final.name in os.listdir(self.final.parent)
        return self._was_committed

    def give_up(self, reason: str) -> bool:
        """Frees this rank's share of the disk, and tells the ranks that ask `find_failure`.

        It does neither, and returns False, if it cannot keep another rank from committing.
        """
        if self._others_may_commit and not self._take_back_receipt():
            return False
        self.free_share()
        with suppress(OSError):  # A full disk may have no room for a new file, or for the reason.
            self.file.write_text(reason)
        with suppress(OSError):
            self.file.rename(self.path / f"{self._rank}.failed")
        return True

    def free_share(self) -> None:
        """Only once a rank has given up."""
        with suppress(OSError):
            os.truncate(self.file, 0)

    def find_failure(self) -> str | None:
        try:
            for name in sorted(os.listdir(self.path)):
                if name.endswith(".failed"):
                    with open(self.path / name, errors="replace") as file:
                        reason = file.read(_LONGEST_REASON)
                    if not reason or "\0" in reason:  # It may still hold the tensors.
                        reason = "it could not write"
                    return f"on rank {name.removesuffix('.failed')}, {reason}"
        except FileNotFoundError:
            return None if self.is_committed() else "something else has removed its draft"
        return None

    def discard(self) -> None:
        _remove(self.path)

    def _take_back_receipt(self) -> bool:
        for path in (self._unfinished, self._receipt(self._rank)):
            with suppress(OSError):
                path.unlink()
                return True
        return False

    def _receipt(self, rank: int) -> Path:
        return self.path / f"{rank}.receipt"

    def _prune(self) -> None:
        saves = list_saves(self.final.parent)
        latest_of_step = {save.step: save for save in saves}
        kept = sorted(latest_of_step.values())[-(self._keep or len(saves)) :]
        for save in saves:
            if save not in kept and save.path != self.final:
                _remove(save.path, must=True)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no need.
            raise
    finally:
        os.close(descriptor)


def _save_name(path: Path) -> str:
    match = SAVE.search(path.name)
    assert match
    return match[0]


def _remove_leftovers(root: Path) -> None:
    for name in filter(_LEFTOVER.fullmatch, os.listdir(root)):
        _remove(root / name)


def _remove(path: Path, must: bool = False) -> None:
    """Takes away the name first, so that a half-removed folder is never read or committed."""
    trash = path.with_name(f".{_save_name(path)}.trash-{secrets.token_hex(8)}")
    with suppress(FileNotFoundError if must else OSError):
        shutil.rmtree(path.rename(trash), ignore_errors=True)
