"""Which engine may save in a folder: one of one job, so that none replaces another's saves."""

import itertools
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.format import commit
from shoal.checkpoint.format.claims import Claim, Taken
from shoal.checkpoint.readers import find_save
from shoal.errors import CheckpointError

_MOST_CLAIMS = 64  # Each costs a thread. An engine keeps those that it has used last.

_clock = itertools.count()
# Which engine of this process last saved in each folder.
_savers: weakref.WeakValueDictionary[Path, "Ownership"] = weakref.WeakValueDictionary()


class Ownership:
    """One engine's. Rank 0 holds the claims."""

    def __init__(self, run: EngineState) -> None:
        self._run, self._is_closed = run, False
        self._claims: dict[Path, Claim] = {}
        self._trees: set[Path] = set()  # Claimed with all the folders in them.
        self._made_at = next(_clock)
        self._saved_at: dict[Path, int] = {}
        self._loaded_at: dict[Path, int] = {}

    def claim(self, folder: Path, with_subfolders: bool = False) -> None:
        """Before a save. All ranks call it."""
        folder = real(folder)
        if with_subfolders:
            self._trees.add(folder)
        root = next((path for path in folder.parents if path in self._trees), folder)
        self._follow(self._claim_to_save(root))

    def lease_to_resume(self, folder: Path, step: int | None) -> None:
        """Before a load, after which the run is likely to save there. All ranks call it."""
        self._follow(self._claim_to_resume(real(folder), step))

    def refuse_other_engine(self, folder: Path) -> None:
        """An engine may follow one that it has loaded from, or one that came before it."""
        root = real(folder)
        other = _savers.get(root, self)
        if other is self or other._is_closed:
            return
        saved_at, is_alike = other._saved_at[root], other._run.names == self._run.names
        if self._loaded_at.get(root, -1) < saved_at and not (is_alike and self._made_at > saved_at):
            raise CheckpointError(
                f"Another engine, with another model, saves in {folder}, and each would replace "
                "the other's saves. Give each engine a folder of its own, or close the other first."
            )

    def note_save(self, folder: Path) -> None:
        self._saved_at[root := real(folder)] = next(_clock)
        _savers[root] = self

    def note_load(self, folder: Path) -> None:
        self._loaded_at[real(folder)] = next(_clock)

    def close(self) -> None:
        self._is_closed = True
        while self._claims:
            self._claims.popitem()[1].release()

    def _follow(self, steps: Iterator[None]) -> None:
        """The ranks meet after each of rank 0's steps, so that a long wait is no time-out."""
        channel, is_waiting = self._run.channel, True
        while is_waiting:
            with channel.sync_errors():
                is_waiting = channel.rank == 0 and any(True for _ in steps)
            is_waiting = channel.broadcast(is_waiting)

    def _claim_to_save(self, root: Path) -> Iterator[None]:
        with commit.explaining(root):
            try:
                yield from self._acquire(root)
            except Taken as rival:
                raise _refusal(root, rival) from None

    def _claim_to_resume(self, root: Path, step: int | None) -> Iterator[None]:
        # A folder that cannot be written to can still be loaded from. A save will say why not.
        with suppress(OSError):
            latest = find_save(root, step)
            # Not the folder of one save, nor one that another program has written.
            is_run = not latest or (latest != root and commit.SAVE.fullmatch(latest.name))
            if is_run and (os.access(root, os.W_OK) or not root.exists()):
                try:
                    yield from self._acquire(root)
                except Taken as rival:
                    raise _refusal(root, rival, latest) from None

    def _acquire(self, root: Path) -> Iterator[None]:
        claim = self._claims.get(root)
        if not claim or not claim.is_held():
            if claim:
                claim.release()
            claim = Claim(root, commit.make_root(root))
            yield from claim.acquire()
        self._claims.pop(root, None)
        self._claims[root] = claim
        if len(self._claims) > _MOST_CLAIMS:
            self._claims.pop(next(iter(self._claims))).release()


def real(folder: Path) -> Path:
    """One name for each folder."""
    return Path(os.path.realpath(folder))


def _refusal(root: Path, rival: Taken, latest: Path | None = None) -> CheckpointError:
    reading = f" To only read from it, pass weights_only=True, or load one save, such as {latest}."
    return CheckpointError(
        f"Another running job ({rival}) has claimed {root} for its saves, and each would replace "
        f"the other's. Give this job a folder of its own, or end the other.{reading * bool(latest)}"
    )
