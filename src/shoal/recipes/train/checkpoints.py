"""How `shoal train` saves as it goes, and knows a run that it can go on with."""

import signal
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import xxhash

from shoal.checkpoint.export import tokenizer_files
from shoal.checkpoint.format.commit import list_saves
from shoal.checkpoint.readers import find_save, open_save
from shoal.engine import Engine
from shoal.errors import CheckpointError, ConfigError
from shoal.recipes.datasets.samples import Sample
from shoal.recipes.train import rescue
from shoal.recipes.train.recipe import Recipe

SAVE_SECONDS = 600
RETRY_SECONDS = 30
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEEP = 2


class NowhereToSave(CheckpointError):
    """All ranks raise it, with the engine intact."""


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
    saved = {"weights": recipe.initial_weights} | saved  # Earlier releases did not note them.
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
    if option == "weights":
        return "other weights at --model"
    return f"no {option}" if value is None else f"{option} {value}"


class Saves:
    """One rank's. Making it loads the latest save. From then on, `STOP_SIGNALS` ask for one."""

    def __init__(self, engine: Engine, folder: Path, recipe: Recipe, tokenizer: Path) -> None:
        self._engine, self._folder, self._every = engine, folder, recipe.save_every
        self._rescue_folders = rescue.list_rescue_folders(recipe)
        self.latest = self._find_furthest()  # The folder with the latest save.
        loaded = engine.load(self.latest)
        fresh = {"identity": recipe.identity, "began": time.time(), "skipped in a row": 0}
        self.memo: dict[str, Any] = loaded.extra if loaded else fresh
        self.memo |= tokenizer_files.pack(tokenizer)
        self.stop_signal = 0
        self._saved_step, self._tried_at = engine.step_count, time.monotonic()
        self._has_failed = False
        for number in STOP_SIGNALS:
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN
            if not is_under_nohup:
                signal.signal(number, self._note_signal)

    def after_step(self) -> bool:
        """Saves if any rank finds it due. Returns whether the run is to stop here."""
        waited = time.monotonic() - self._tried_at
        if self._every is None:
            is_due = waited > SAVE_SECONDS
        else:
            is_due = self._every > 0 and self._engine.step_count % self._every == 0
        is_due |= self._has_failed and waited > RETRY_SECONDS
        # A signal outranks a save that is merely due.
        wish = 128 + self.stop_signal if self.stop_signal else int(is_due)
        agreed = int(self._engine.all_reduce(wish, "max"))
        if agreed > 1:
            self.stop_signal = agreed - 128
            self.save_somewhere()
        elif agreed:
            self._save_and_go_on()
        return agreed > 1

    def save_somewhere(self) -> None:
        """For a run that ends here, and so cannot try again later."""
        if self._try(self._folder) and (failure := self._try(self._folder)):
            self._rescue(failure)
            self._warn(f"{failure} {self._describe_rescue()}")

    def _save_and_go_on(self) -> None:
        failure = self._try(self._folder)
        if failure and self._has_failed:
            self._rescue(failure)
            raise CheckpointError(
                f"{failure} That was the second failure in a row, so the run has stopped. "
                f"{self._describe_rescue()} Mend the cause or give another --output, and the same "
                "command goes on from there."
            )
        if failure:
            self._warn(f"{failure} It is tried again within {RETRY_SECONDS} seconds.")
        self._has_failed, self._tried_at = bool(failure), time.monotonic()

    def _rescue(self, failure: CheckpointError) -> None:
        for folder in self._rescue_folders:
            is_made = self._engine.all_reduce(int(rescue.make_private(folder)), "min")
            if is_made and not self._try(folder):
                return
        places = ", ".join(dict.fromkeys(str(folder.parent) for folder in self._rescue_folders))
        raise NowhereToSave(
            f"{failure} None of {places} could take the save from all ranks either, so the run has "
            f"stopped. Mend the cause, and the same command goes on from step {self._saved_step}."
        )

    def _describe_rescue(self) -> str:
        if warning := rescue.warn_if_in_memory(self.latest):
            warning += " The command also looks for it in the working directory."
        return f"Step {self._saved_step} is saved in {self.latest} instead.{warning}"

    def _try(self, folder: Path) -> CheckpointError | None:
        try:
            self._engine.save(folder, extra=self.memo, keep=_KEEP)
        except CheckpointError as error:
            return error
        self.latest, self._saved_step = folder, self._engine.step_count
        return None

    def _find_furthest(self) -> Path:
        """A rescued save counts if every rank sees it, and it is beyond those in the output."""
        steps = [_latest_step(self._folder)]
        steps += [_latest_step(f) if rescue.is_ours(f) else 0 for f in self._rescue_folders]
        seen = self._engine.all_reduce(torch.tensor(steps), "min")
        return [self._folder, *self._rescue_folders][int(seen.argmax())]

    def _warn(self, text: str) -> None:
        if self._engine.rank == 0:
            with suppress(OSError):  # The log may be on the same full disk.
                warnings.warn(text, stacklevel=1)

    def _note_signal(self, number: int, _: object) -> None:
        self.stop_signal = self.stop_signal or number


def _latest_step(folder: Path) -> int:
    saves = list_saves(folder) if folder.is_dir() else []
    return saves[-1].step if saves else 0
