"""The commit protocol: a checkpoint exists only once it is complete and synced to the disk.

Rank 0 creates a hidden *staging directory*, and then the checkpoint's folder. Each rank writes and
syncs its tensor file in that folder, and puts a *rank manifest* in the staging directory. A rank
that then finds all rank manifests merges them, and moves the merged manifest into the checkpoint,
which commits it. No rank waits for another, so a background thread can do this with no collective.

A *marker* says that the checkpoint of its name may lack a manifest. It is the staging directory
(`.draft-*`) during a save, and a `.trash-*` file during a removal. A checkpoint with neither a
manifest nor a marker is damaged.

Mounts of object stores cannot rename a folder atomically or create a file exclusively, so neither
is used. Ranks that commit at once write the same bytes, and a tensor file never changes once its
rank manifest (`<rank>.receipt`) may exist.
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

from shoal.checkpoint.format import lease, manifest
from shoal.checkpoint.format.folders import is_folder, list_folder, stale_as_missing
from shoal.checkpoint.format.tensor_files import WriteItem, write_fully, write_tensors
from shoal.errors import CheckpointError
from shoal.system import platform

FOLDER_NAME = re.compile(r"step-([0-9]{1,18})\.([0-9]{1,18})")
_MARKER = re.compile(rf"\.{FOLDER_NAME.pattern}\.(draft|trash)-[0-9a-f]{{16}}")
_MAX_REASON_LENGTH = 4096


class Committed(NamedTuple):
    generation: int  # Counts the saves to one root. The latest need not have the highest step.
    step: int
    path: Path


class Failure(NamedTuple):
    reason: str
    is_final: bool  # Whether no rank can commit the checkpoint any more.


def list_committed(root: Path) -> list[Committed]:
    """The committed checkpoints, oldest first."""
    matches = filter(None, map(FOLDER_NAME.fullmatch, list_finished(root)))
    return sorted(Committed(int(match[2]), int(match[1]), root / match[0]) for match in matches)


def list_finished(root: Path) -> set[str]:
    """The names in a folder, without the checkpoints that are being written or removed."""
    names = list_folder(root)
    marked = {_checkpoint_of(root / name) for name in names if _MARKER.fullmatch(name)}
    return set(names) - {checkpoint.name for checkpoint in marked if not _has_manifest(checkpoint)}


def make_root(root: Path) -> list[Path]:
    """Returns the folders that it made, innermost first."""
    if is_folder(root):
        return []
    made = make_root(root.parent)
    root.mkdir(exist_ok=True)
    sync_folder(root.parent)
    return [root, *made]


def create_staging_directory(root: Path, step: int) -> str:
    """Removes what unfinished saves left behind, and returns the new staging directory's name."""
    # Markers count too: a rank of a job that is being killed may still write under such a name.
    matches = (FOLDER_NAME.fullmatch(name) or _MARKER.fullmatch(name) for name in list_folder(root))
    generation = max((int(match[2]) for match in matches if match), default=0) + 1
    _clear_leftovers(root)
    checkpoint = root / f"step-{step:08d}.{generation}"
    (staging := _new_marker(checkpoint, "draft")).mkdir()
    checkpoint.mkdir()
    return staging.name


def remove_checkpoints(root: Path) -> None:
    """Removes a finished job's checkpoints and leases, and then `root` if it is empty."""
    with suppress(OSError):
        _clear_leftovers(root)
        for checkpoint in list_committed(root):
            _remove(checkpoint.path)
        lease.remove_all(root)
        root.rmdir()


class StagingDirectory:
    """One rank's handle on the staging directory of a checkpoint that is being written."""

    def __init__(self, path: Path, rank: int, ranks: int, keep: int | None) -> None:
        self.path, self._rank, self._ranks, self._keep = path, rank, ranks, keep
        self.final = _checkpoint_of(path)
        self.is_unsynced = False  # This rank has begun to commit, and has not synced the result.
        self._file = self.final / manifest.file_of(rank)
        self._may_have_rank_manifest = self._was_committed = False

    def join(self) -> None:
        self._own_file("joined").touch(exist_ok=False)

    def write(self, parts: Sequence[WriteItem], state: manifest.Json) -> None:
        if self._rank == 0:
            sync_folder(self.final.parent)
        with open(self._file, "xb", buffering=0) as file:
            written = write_tensors(file.fileno(), parts)
        unfinished = self._own_file("unfinished")
        unfinished.write_bytes(manifest.make_rank_manifest(self._rank, parts, written, state))
        self._may_have_rank_manifest = True  # On NFS, a failed rename may still have happened.
        unfinished.rename(self._own_file("receipt"))

    def commit_if_complete(self) -> None:
        rank_manifests = [f"{rank}.receipt" for rank in range(self._ranks)]
        try:
            names = set(list_folder(self.path))
            # Another rank may have begun to commit. Leaving it to that rank only saves work.
            if not names.issuperset(rank_manifests) or any(n.endswith(".manifest") for n in names):
                return
            with stale_as_missing():
                self._commit(rank_manifests)
        except FileNotFoundError:
            if not self.is_committed():  # Otherwise another rank has committed, and is cleaning up.
                raise
            shutil.rmtree(self.path, ignore_errors=True)
            return
        shutil.rmtree(self.path, ignore_errors=True)
        self._prune()

    def is_committed(self) -> bool:
        """Once true, it stays true, even if a later checkpoint replaces this one."""
        self._was_committed = self._was_committed or _has_manifest(self.final)
        return self._was_committed

    def abort(self, reason: str) -> Failure:
        """Records the failure for `find_failure`, and removes this rank's file if that is safe."""
        is_final = not self._may_have_rank_manifest
        if is_final:
            self.remove_own_file()
        with suppress(OSError):
            self._own_file("manifest").unlink()
        with suppress(OSError):  # A full disk may have no space for a new file, or for the reason.
            self._own_file("joined").write_text(reason)
        with suppress(OSError):
            self._own_file("joined").rename(self._own_file("failed" if is_final else "stopped"))
        return Failure(reason, is_final)

    def remove_own_file(self) -> None:
        """Call it only after a final failure."""
        with suppress(OSError):
            self._file.unlink()

    def find_failure(self) -> Failure | None:
        try:
            for name in sorted(list_folder(self.path)):
                rank, _, kind = name.partition(".")
                if kind in ("failed", "stopped"):
                    with stale_as_missing(), open(self.path / name, errors="replace") as file:
                        reason = file.read(_MAX_REASON_LENGTH) or "it could not write"
                    return Failure(f"on rank {rank}, {reason}", kind == "failed")
        except FileNotFoundError:
            if not self.is_committed():
                return Failure("its staging directory was removed", is_final=False)
        return None

    def discard(self) -> None:
        """Removes the staging directory, and the checkpoint unless it is committed."""
        _clear(self.path)

    def _commit(self, rank_manifests: Sequence[str]) -> None:
        self.is_unsynced = True  # From the start, as another rank's manifest may be there first.
        with open(self._own_file("manifest"), "wb", buffering=0) as file:
            texts = [(self.path / name).read_bytes() for name in rank_manifests]
            write_fully(file.fileno(), manifest.merge(texts))
            platform.sync(file.fileno())
        sync_folder(self.final)
        self._own_file("manifest").rename(self.final / manifest.NAME)
        sync_folder(self.final)
        self.is_unsynced = False

    def _own_file(self, kind: str) -> Path:
        return self.path / f"{self._rank}.{kind}"

    def _prune(self) -> None:
        checkpoints = list_committed(self.final.parent)
        latest_of_step = {checkpoint.step: checkpoint for checkpoint in checkpoints}
        kept = sorted(latest_of_step.values())[-(self._keep or len(checkpoints)) :]
        for checkpoint in checkpoints:
            if checkpoint not in kept and checkpoint.path != self.final:
                _remove(checkpoint.path)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        platform.sync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems have no need.
            raise
    finally:
        os.close(descriptor)


@contextmanager
def translate_os_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
        raise CheckpointError(f"Cannot save in {root}: {reason}.") from None


def _has_manifest(checkpoint: Path) -> bool:
    try:
        return manifest.NAME in list_folder(checkpoint)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _new_marker(checkpoint: Path, kind: str) -> Path:
    return checkpoint.with_name(f".{checkpoint.name}.{kind}-{secrets.token_hex(8)}")


def _checkpoint_of(marker: Path) -> Path:
    return marker.with_name(marker.name[1:].rpartition(".")[0])


def _remove(checkpoint: Path) -> None:
    """Removes the manifest first, so that a half-removed checkpoint is never read."""
    if checkpoint.is_symlink() or not is_folder(checkpoint):
        checkpoint.unlink(missing_ok=True)
        return
    (marker := _new_marker(checkpoint, "trash")).touch()
    sync_folder(checkpoint.parent)
    # Another rank may have been first. A write-protected checkpoint stays intact.
    with suppress(FileNotFoundError, PermissionError), stale_as_missing():
        (checkpoint / manifest.NAME).unlink()
    _clear(marker)


def _clear_leftovers(root: Path) -> None:
    for name in filter(_MARKER.fullmatch, list_folder(root)):
        _clear(root / name)


def _clear(marker: Path) -> None:
    """Removes an uncommitted checkpoint and then its marker. On failure, the next save retries."""
    checkpoint, is_staging = _checkpoint_of(marker), marker.is_dir()
    with suppress(OSError):
        # A rank of a dying job may still be writing. The first pass removes the rank manifests, and
        # the second any manifest that it has merged meanwhile. After that it cannot commit.
        for _ in range(2 * is_staging):
            for name in list_folder(marker):
                (marker / name).unlink(missing_ok=True)
        with suppress(FileNotFoundError), stale_as_missing():
            sync_folder(checkpoint)  # So that no crash brings the manifest back, or takes it away.
        if not _has_manifest(checkpoint):
            shutil.rmtree(checkpoint, ignore_errors=True)
            if is_folder(checkpoint):  # As on NFS, while another job reads its files.
                return
            sync_folder(checkpoint.parent)
        (os.rmdir if is_staging else os.unlink)(marker)
