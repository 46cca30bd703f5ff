"""Lets only one engine of one job save in a folder, so that none replaces another's checkpoints.

Other jobs are kept out by a lease, and other engines of this process by `_Savers`.
"""

import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format import commit
from shoal.checkpoint.format.lease import Lease, LeaseHeld
from shoal.checkpoint.readers import find_checkpoint
from shoal.errors import CheckpointError
from shoal.job import job

_MAX_LEASES = 64  # Each costs a thread. An engine keeps the most recently used.


class _Savers:
    def __init__(self) -> None:
        self.clock = itertools.count()  # Orders the engines' creations, saves and loads.
        self.latest = weakref.WeakValueDictionary[str, Ownership]()  # In each folder.


class Ownership:
    """The folders that one engine saves in. Rank 0 holds the leases."""

    def __init__(self, engine: EngineState) -> None:
        self._engine, self._is_closed = engine, False
        self._leases: dict[Path, Lease] = {}
        self._trees: set[Path] = set()  # Folders whose lease covers their subfolders.
        self._savers = job.state(_Savers)
        self._created_at = next(self._savers.clock)
        self._saved_at: dict[Path, int] = {}
        self._loaded_at: dict[Path, int] = {}

    def lease_to_save(self, folder: Path, with_subfolders: bool = False) -> None:
        """All ranks call it."""
        folder = real_path(folder)
        if with_subfolders:
            self._trees.add(folder)
        root = next((path for path in folder.parents if path in self._trees), folder)
        self._run_on_rank_0(self._acquire_to_save(root))

    def lease_to_resume(self, folder: Path, step: int | None) -> None:
        """Before a load, after which the run is likely to save there. All ranks call it."""
        self._run_on_rank_0(self._acquire_to_resume(real_path(folder), step))

    def refuse_other_engine(self, folder: Path) -> None:
        """Taking over is allowed after a load, or for a later engine with the same model."""
        root = real_path(folder)
        other = self._savers.latest.get(str(root), self)
        if other is self or other._is_closed:
            return
        saved_at = other._saved_at[root]
        is_successor = self._created_at > saved_at and other._engine.names == self._engine.names
        if self._loaded_at.get(root, -1) < saved_at and not is_successor:
            raise CheckpointError(
                f"Another engine, with another model, saves in {folder}, and each would replace "
                "the other's checkpoints. Give each its own folder, or close the other first."
            )

    def record_save(self, folder: Path) -> None:
        self._saved_at[root := real_path(folder)] = next(self._savers.clock)
        self._savers.latest[str(root)] = self

    def record_load(self, folder: Path) -> None:
        self._loaded_at[real_path(folder)] = next(self._savers.clock)

    def close(self) -> None:
        self._is_closed = True
        while self._leases:
            self._leases.popitem()[1].release()

    def _run_on_rank_0(self, steps: Iterator[None]) -> None:
        """Runs `steps` on rank 0. All ranks sync as it goes, so a long wait is no timeout."""
        channel, is_waiting = self._engine.channel, True
        while is_waiting:
            with channel.sync_errors():
                is_waiting = channel.rank == 0 and any(True for _ in steps)
            is_waiting = channel.broadcast(is_waiting)

    def _acquire_to_save(self, root: Path) -> Iterator[None]:
        with commit.translate_os_errors(root):
            yield from self._acquire(root)

    def _acquire_to_resume(self, root: Path, step: int | None) -> Iterator[None]:
        # A read-only folder can still be loaded from. A later save reports the error.
        with suppress(OSError):
            latest = find_checkpoint(root, step)
            # No lease is needed on a single checkpoint's folder, or on another tool's.
            is_run = not latest or (latest != root and commit.FOLDER_NAME.fullmatch(latest.name))
            if is_run and (os.access(root, os.W_OK) or not root.exists()):
                yield from self._acquire(root, latest)

    def _acquire(self, root: Path, latest: Path | None = None) -> Iterator[None]:
        lease = self._leases.get(root)
        if not lease or not lease.is_held():
            if lease:
                lease.release()
            lease = Lease(root, commit.make_root(root))
            try:
                yield from lease.acquire()
            except LeaseHeld as holder:
                raise _refusal(root, holder, latest) from None
        self._leases.pop(root, None)
        self._leases[root] = lease
        if len(self._leases) > _MAX_LEASES:
            self._leases.pop(next(iter(self._leases))).release()


def real_path(folder: Path) -> Path:
    """Unlike `Path.resolve`, it does not raise on a loop of symbolic links."""
    return Path(os.path.realpath(folder))


def _refusal(root: Path, holder: LeaseHeld, latest: Path | None) -> CheckpointError:
    reading = f" To only read, pass weights_only=True, or load one checkpoint, such as {latest}."
    return CheckpointError(
        f"Another running job ({holder}) has a lease on {root}, and each would replace the other's "
        f"checkpoints. Give this job a folder of its own, or end the other.{reading * bool(latest)}"
    )
