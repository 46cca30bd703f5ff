"""How `shoal train` saves as it goes, and knows a run that it can go on with."""

import signal
import time
import warnings
from pathlib import Path
from typing import Any

import xxhash

from shoal.checkpoint.finding import find_save, open_save
from shoal.engine import Engine
from shoal.errors import CheckpointError, ConfigError
from shoal.tasks.recipe import Recipe
from shoal.tasks.samples import Sample

SAVE_SECONDS = 600
_KEEP = 2
_NOTHING, _SAVE, _STOP = range(3)


def digest_samples(samples: list[Sample]) -> str:
    digest = xxhash.xxh3_64()
    for sample in samples:
        digest.update(sample.tobytes() + b"end")
    return digest.hexdigest()


def refuse_other_run(folder: Path, recipe: Recipe) -> None:
    if folder.is_file():
        raise ConfigError(f"{folder} is in the way of the checkpoints. Choose another --output.")
    if not folder.is_dir() or not (path := find_save(folder.absolute(), None)):
        return
    with open_save(path) as snapshot:
        saved = snapshot.extra.get("identity") if isinstance(snapshot.extra, dict) else None
    if not isinstance(saved, dict):
        raise ConfigError(f"`shoal train` did not write {path}. Choose another --output.")
    changes = [
        _describe(name, saved.get(name))
        for name, value in recipe.identity.items()
        if saved.get(name) != value
    ]
    if changes:
        raise ConfigError(
            f"{folder} holds step {snapshot.step} of an unfinished run, which had "
            f"{', '.join(changes)}. Repeat its command to go on with it. To start over, remove "
            "that folder or choose another --output."
        )


def _describe(option: str, value: object) -> str:
    if option == "data":
        return "other samples (from --data and --eval-samples)"
    return f"no {option}" if value is None else f"{option} {value}"


class Saves:
    """One rank's. Making it loads the latest save, and from then on SIGTERM only asks for one."""

    def __init__(self, engine: Engine, folder: Path, recipe: Recipe) -> None:
        self._engine, self._folder, self._every = engine, folder, recipe.save_every
        loaded = engine.load(folder)
        fresh = {"identity": recipe.identity, "began": time.time(), "skipped in a row": 0}
        self.memo: dict[str, Any] = loaded.extra if loaded else fresh
        self._latest, self._is_stopping = time.monotonic(), False
        signal.signal(signal.SIGTERM, self._note_signal)

    def after_step(self) -> bool:
        """Saves if any rank finds it due. Returns whether the run is to stop here."""
        if self._every is None:
            is_due = time.monotonic() - self._latest > SAVE_SECONDS
        else:
            is_due = self._every > 0 and self._engine.step_count % self._every == 0
        wish = _STOP if self._is_stopping else _SAVE if is_due else _NOTHING
        if (agreed := self._engine.all_reduce(wish, "max")) == _NOTHING:
            return False
        try:
            self.save()
        except CheckpointError as error:
            if agreed == _STOP:
                raise
            if self._engine.rank == 0:  # To stop would lose the very work that a save is to keep.
                warnings.warn(f"{error} Training goes on.", stacklevel=1)
        self._latest = time.monotonic()
        return agreed == _STOP

    def save(self) -> None:
        self._engine.save(self._folder, extra=self.memo, keep=_KEEP)

    def _note_signal(self, *_: object) -> None:
        self._is_stopping = True
