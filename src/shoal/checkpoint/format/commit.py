"""The commit protocol: a save counts once it is whole and on the disk, and not before.

Rank 0 makes a hidden draft, and then the folder of the save. Each rank writes its file in that
folder, syncs it, and leaves a receipt in the draft. A rank that then finds all receipts merges them
into the manifest, and moves that one file into the save, which commits it. No rank waits for
another, so a background thread can do all this with no collective.

A draft, or the trash mark of a save that is being removed, says that the save of its name may lack
its manifest. Any other save without one is damaged.

Mounts of object stores cannot rename a folder atomically, or create a file exclusively, so neither
is relied on. Ranks that commit at once write the same bytes, and a file with a receipt stays as is.
"""

import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from shoal.checkpoint.format import claims, manifest
from shoal.checkpoint.format.tensor_files import Part, write_fully, write_tensors
from shoal.errors import CheckpointError

SAVE = re.compile(r"step-([0-9]{1,18})\.([0-9]{1,18})")
_MARK = re.compile(rf"\.{SAVE.pattern}\.(draft|trash)-[0-9a-f]{{16}}")
_LONGEST_REASON = 4096


class Save(NamedTuple):
    generation: int  # It counts the saves to one folder, so the latest need not be the last step.
    step: int
    path: Path


class Failure(NamedTuple):
    reason: str
    is_final: bool  # Whether no rank can commit the save any more.


def list_saves(root: Path) -> list[Save]:
    """Those that were committed, oldest first."""
    matches = filter(None, map(SAVE.fullmatch, list_finished(root)))
    return sorted(Save(int(match[2]), int(match[1]), root / match[0]) for match in matches)


def list_finished(root: Path) -> set[str]:
    """The names in a folder, without the saves that are being written or removed."""
    names = os.listdir(root)
    marked = {_save_of(root / name) for name in names if _MARK.fullmatch(name)}
    return set(names) - {save.name for save in marked if not _has_manifest(save)}


def make_root(root: Path) -> list[Path]:
    """Returns the folders that it made, innermost first."""
    if root.is_dir():
        return []
    made = make_root(root.parent)
    root.mkdir(exist_ok=True)
    sync_folder(root.parent)
    return [root, *made]


def begin_draft(root: Path, step: int) -> str:
    """Clears away what earlier saves left unfinished, and returns the name of a new draft."""
    # Those count too: a rank of a job that is being killed may yet write under such a name.
    matches = (SAVE.fullmatch(name) or _MARK.fullmatch(name) for name in os.listdir(root))
    generation = max((int(match[2]) for match in matches if match), default=0) + 1
    _clear_leftovers(root)
    save = root / f"step-{step:08d}.{generation}"
    (draft := _new_mark(save, "draft")).mkdir()
    save.mkdir()
    return draft.name


def remove_saves(root: Path) -> None:
    """Of a job that has ended. And the folder too, if it holds nothing else."""
    with suppress(OSError):
        _clear_leftovers(root)
        for save in list_saves(root):
            _remove(save.path)
        claims.remove_all(root)
        root.rmdir()


class Draft:
    """One rank's part in a save."""

    def __init__(self, path: Path, rank: int, ranks: int, keep: int | None) -> None:
        self.path, self._rank, self._ranks, self._keep = path, rank, ranks, keep
        self.final = _save_of(path)
        self.is_unsynced = False  # This rank has committed, and a crash might undo that.
        self._file = self.final / manifest.file_of(rank)
        self._may_have_receipt = self._was_committed = False

    def join(self) -> None:
        self._own("joined").touch(exist_ok=False)

    def write(self, parts: Sequence[Part], state: manifest.Json) -> None:
        if self._rank == 0:
            sync_folder(self.final.parent)
        with open(self._file, "xb", buffering=0) as file:
            written = write_tensors(file.fileno(), parts)
        unfinished = self._own("unfinished")
        unfinished.write_bytes(manifest.make_receipt(self._rank, parts, written, state))
        self._may_have_receipt = True  # On NFS, a rename that reports an error may have happened.
        unfinished.rename(self._own("receipt"))

    def commit_if_complete(self) -> None:
        receipts = [f"{rank}.receipt" for rank in range(self._ranks)]
        try:
            # Unlike a look for one name, a listing makes NFS ask the server.
            names = set(os.listdir(self.path))
            # To leave it to a rank that has begun only saves work.
            if not names.issuperset(receipts) or any(n.endswith(".manifest") for n in names):
                return
            self._commit(receipts)
        except FileNotFoundError:
            if not self.is_committed():  # Or else another rank was first, and is tidying up.
                raise
            shutil.rmtree(self.path, ignore_errors=True)
            return
        shutil.rmtree(self.path, ignore_errors=True)
        self._prune()

    def is_committed(self) -> bool:
        """Once it is, it stays so, even if a later save replaces it."""
        self._was_committed = self._was_committed or _has_manifest(self.final)
        return self._was_committed

    def give_up(self, reason: str) -> Failure:
        """Tells the ranks that ask `find_failure`, and frees this rank's share if that is safe."""
        is_final = not self._may_have_receipt
        if is_final:
            self.free_share()
        with suppress(OSError):
            self._own("manifest").unlink()
        with suppress(OSError):  # A full disk may have no room for a new file, or for the reason.
            self._own("joined").write_text(reason)
        with suppress(OSError):
            self._own("joined").rename(self._own("failed" if is_final else "stopped"))
        return Failure(reason, is_final)

    def free_share(self) -> None:
        """Only after a failure that is final."""
        with suppress(OSError):
            self._file.unlink()

    def find_failure(self) -> Failure | None:
        try:
            for name in sorted(os.listdir(self.path)):
                rank, _, kind = name.partition(".")
                if kind in ("failed", "stopped"):
                    with open(self.path / name, errors="replace") as file:
                        reason = file.read(_LONGEST_REASON) or "it could not write"
                    return Failure(f"on rank {rank}, {reason}", kind == "failed")
        except FileNotFoundError:
            if not self.is_committed():
                return Failure("something else has removed its draft", is_final=False)
        return None

    def discard(self) -> None:
        """Removes the save too, unless it is committed."""
        _clear(self.path)

    def _commit(self, receipts: Sequence[str]) -> None:
        with open(self._own("manifest"), "wb", buffering=0) as file:
            texts = [(self.path / name).read_bytes() for name in receipts]
            write_fully(file.fileno(), manifest.merge(texts))
            os.fsync(file.fileno())
        sync_folder(self.final)
        self.is_unsynced = True
        self._own("manifest").rename(self.final / manifest.NAME)
        sync_folder(self.final)
        self.is_unsynced = False

    def _own(self, kind: str) -> Path:
        return self.path / f"{self._rank}.{kind}"

    def _prune(self) -> None:
        saves = list_saves(self.final.parent)
        latest_of_step = {save.step: save for save in saves}
        kept = sorted(latest_of_step.values())[-(self._keep or len(saves)) :]
        for save in saves:
            if save not in kept and save.path != self.final:
                _remove(save.path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no need.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def explaining(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise CheckpointError(f"Cannot save in {root}: {reason}.") from None


def _has_manifest(save: Path) -> bool:
    try:
        return manifest.NAME in os.listdir(save)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _new_mark(save: Path, kind: str) -> Path:
    return save.with_name(f".{save.name}.{kind}-{secrets.token_hex(8)}")


def _save_of(mark: Path) -> Path:
    return mark.with_name(mark.name[1:].rpartition(".")[0])


def _remove(save: Path) -> None:
    """Takes away the manifest first, so that a half-removed save is never read."""
    if save.is_symlink() or not save.is_dir():
        save.unlink(missing_ok=True)
        return
    (mark := _new_mark(save, "trash")).touch()
    sync_folder(save.parent)
    # Another rank may have been first. A save that is protected from writing stays whole.
    with suppress(FileNotFoundError, PermissionError):
        (save / manifest.NAME).unlink()
    _clear(mark)


def _clear_leftovers(root: Path) -> None:
    for name in filter(_MARK.fullmatch, os.listdir(root)):
        _clear(root / name)


def _clear(mark: Path) -> None:
    """Removes its save, unless that is committed, and then the mark. The next save tries again."""
    save, is_folder = _save_of(mark), mark.is_dir()
    with suppress(OSError):
        # A rank of a job that is ending may still be at work. Once the receipts are gone, and then
        # any manifest that it has made of them meanwhile, it cannot commit.
        for _ in range(2 * is_folder):
            for name in os.listdir(mark):
                (mark / name).unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            sync_folder(save)  # So that no crash brings the manifest back, or takes it away.
        if not _has_manifest(save):
            shutil.rmtree(save, ignore_errors=True)
            if save.exists():  # As on NFS, while another job reads its files.
                return
            sync_folder(save.parent)
        (os.rmdir if is_folder else os.unlink)(mark)
