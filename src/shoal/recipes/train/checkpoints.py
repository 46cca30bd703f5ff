"""When and where `shoal train` saves checkpoints, and which ones it may resume from."""

import signal
import time
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shoal.checkpoint.export.hugging_face import pack_tokenizer
from shoal.checkpoint.format.commit import list_committed
from shoal.checkpoint.format.folders import is_folder
from shoal.checkpoint.readers import find_checkpoint, open_checkpoint
from shoal.engine import Engine
from shoal.engine.survival.for_recipes import rescue_to, share, survives
from shoal.errors import CheckpointError, ConfigError
from shoal.recipes.train import fallback
from shoal.recipes.train.recipe import Recipe

SAVE_SECONDS = 600
RETRY_SECONDS = 30
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KEEP = 2


class NowhereToSave(CheckpointError):
    """No folder could take a checkpoint. All ranks raise it, and the engine is intact."""


def saved_identity(folder: Path) -> dict[str, Any] | None:
    """`Recipe.identity` of the unfinished run in this folder of checkpoints, if there is one."""
    if not is_folder(folder) or not (path := find_checkpoint(folder.absolute(), None)):
        return None
    with open_checkpoint(path) as checkpoint:
        saved = checkpoint.extra.get("identity") if isinstance(checkpoint.extra, dict) else None
    if not isinstance(saved, dict):
        raise ConfigError(f"`shoal train` did not write {path}. Choose another --output.")
    return saved


def rescued_identity(recipe: Recipe) -> dict[str, Any] | None:
    """That of such a run in a fallback folder, whose name depends on what it has yet to plan."""
    known = {k: v for k, v in recipe.identity.items() if k not in ("weights", "teacher")}
    for folder in fallback.list_folders_of_all_runs():
        with suppress(CheckpointError, ConfigError, OSError):
            if (saved := saved_identity(folder)) and saved | known == saved:
                return saved
    return None


def refuse_other_run(folder: Path, recipe: Recipe) -> None:
    if folder.is_file():
        raise ConfigError(f"{folder} is in the way of the checkpoints. Choose another --output.")
    if (saved := saved_identity(folder)) is None:
        return
    # Earlier releases did not store these.
    saved = {"weights": recipe.initial_weights, "--objective": "sft"} | saved
    changes = [
        _describe(name, saved.get(name))
        for name, value in recipe.identity.items()
        if saved.get(name) != value
    ]
    if changes:
        raise ConfigError(
            f"{folder} holds step {_latest_step(folder)} of an unfinished run, which had "
            f"{', '.join(changes)}. Repeat its command to resume it. To start over, remove "
            "that folder or choose another --output."
        )


def _describe(option: str, value: object) -> str:
    if option == "data":
        return "other samples (from --data and --eval-samples)"
    if option == "weights":
        return "other weights at --model"
    if option == "teacher":
        return "another --teacher"
    if value is True:
        return option
    return f"no {option}" if value is None else f"{option} {value}"


class Checkpointer:
    """Loads the latest checkpoint, and from then on saves periodically and on `STOP_SIGNALS`."""

    def __init__(self, engine: Engine, folder: Path, recipe: Recipe, tokenizer: Path) -> None:
        self._engine, self._folder, self._every = engine, folder, recipe.save_every
        self._fallback_folders = fallback.list_folders(recipe)
        self.latest = self._find_furthest()  # The folder with the latest checkpoint.
        loaded = engine.load(self.latest)
        fresh = {"identity": recipe.identity, "began": time.time(), "skipped in a row": 0}
        extra = (loaded.extra if loaded else fresh) | pack_tokenizer(tokenizer)
        self.extra = share(engine, "extra", lambda: extra)
        rescue_to(engine, folder, self.extra)
        self.stop_signal = 0
        self._saved_step, self._tried_at = engine.step_count, time.monotonic()
        self._has_failed = False
        # Under --survive, the others take only this host out of the job.
        for number in [signal.SIGINT] if survives(engine) else STOP_SIGNALS:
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
        # Under max, a signal on any rank takes precedence over a periodic save.
        request = 128 + self.stop_signal if self.stop_signal else int(is_due)
        agreed = int(self._engine.all_reduce(request, "max"))
        if agreed > 1:
            self.stop_signal = agreed - 128
            self.save_somewhere()
        elif agreed:
            self._save_periodically()
        return agreed > 1

    def save_somewhere(self) -> None:
        """Saves a run that ends here, so it retries at once, and then uses a fallback folder."""
        if self._try_save(self._folder) and (failure := self._try_save(self._folder)):
            self._save_to_fallback(failure)
            self._warn(f"{failure} {self._describe_fallback()}")

    def _save_periodically(self) -> None:
        failure = self._try_save(self._folder)
        if failure and self._has_failed:
            self._save_to_fallback(failure)
            raise CheckpointError(
                f"{failure} That was the second failure in a row, so the run has stopped. "
                f"{self._describe_fallback()} Fix the cause or give another --output, and the same "
                "command resumes from there."
            )
        if failure:
            self._warn(f"{failure} It is tried again within {RETRY_SECONDS} seconds.")
        self._has_failed, self._tried_at = bool(failure), time.monotonic()

    def _save_to_fallback(self, failure: CheckpointError) -> None:
        for folder in self._fallback_folders:
            is_made = self._engine.all_reduce(int(fallback.make_private(folder)), "min")
            if is_made and not self._try_save(folder):
                return
        places = ", ".join(dict.fromkeys(str(folder.parent) for folder in self._fallback_folders))
        raise NowhereToSave(
            f"{failure} None of {places} could take the checkpoint from all ranks either, so the "
            "run has stopped. Fix the cause, and the same command resumes from step "
            f"{self._saved_step}."
        )

    def _describe_fallback(self) -> str:
        if warning := fallback.warn_if_in_memory(self.latest):
            warning += " The command also looks for it in the working directory."
        return f"Step {self._saved_step} is saved in {self.latest} instead.{warning}"

    def _try_save(self, folder: Path) -> CheckpointError | None:
        try:
            self._engine.save(folder, extra=self.extra, keep=_KEEP)
        except CheckpointError as error:
            return error
        self.latest, self._saved_step = folder, self._engine.step_count
        return None

    def _find_furthest(self) -> Path:
        """The folder with the highest step. A fallback folder counts only if all ranks see it."""
        steps = [_latest_step(self._folder)]
        steps += [_latest_step(f) if fallback.is_owned(f) else 0 for f in self._fallback_folders]
        seen = self._engine.all_reduce(torch.tensor(steps), "min")
        return [self._folder, *self._fallback_folders][int(seen.argmax())]

    def _warn(self, text: str) -> None:
        if self._engine.rank == 0:
            with suppress(OSError):  # The log may be on the same full disk.
                warnings.warn(text, stacklevel=1)

    def _note_signal(self, number: int, _: object) -> None:
        self.stop_signal = self.stop_signal or number


def _latest_step(folder: Path) -> int:
    committed = list_committed(folder) if is_folder(folder) else []
    return committed[-1].step if committed else 0
