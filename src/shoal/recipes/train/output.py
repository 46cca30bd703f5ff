"""A run's output folder. What an earlier run left there stays until this one has succeeded."""

import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shoal._utils.formatting import describe_bytes
from shoal.checkpoint.format.commit import make_root
from shoal.checkpoint.format.lease import Lease, LeaseHeld
from shoal.errors import ConfigError
from shoal.hf.weight_files import PATTERN as _WEIGHTS
from shoal.system import platform

PUBLISHED = "published"  # Rank 0 leaves this file in its launcher's folder.


class Output:
    def __init__(self, folder: str | Path) -> None:
        self.folder = Path(folder)
        self.staging = self.folder / ".unfinished"  # The new model, until all of it is written.
        self.checkpoints = self.folder / "checkpoints"  # Of a run that has not finished.
        self.best = self.folder / "best-checkpoint"  # Likewise.
        self.profile = self.folder / "profile"
        self._marker = self.folder / ".shoal-train"
        self._metrics = self.folder / "metrics.jsonl"
        self._pending_metrics = self.folder / "metrics.unfinished.jsonl"

    @property
    def has_model(self) -> bool:
        return any(self.folder.glob(_WEIGHTS))

    def stage(self, prepared: Path) -> None:
        """Begins the new model with the launcher's files. A lost rank may have begun it before."""
        shutil.rmtree(self.staging, ignore_errors=True)
        shutil.copytree(prepared / "tokenizer", self.staging)
        shutil.copy(prepared / "recipe.yaml", self.staging)

    def mark_as_ours(self) -> None:
        self._marker.write_text("`shoal train --output` may replace the model in this folder.\n")

    def tensorboard_folder(self, began: float) -> Path:
        """One for each run, so that their curves stay apart."""
        name = time.strftime("%Y-%m-%d_%H-%M-%S", time.localtime(began))
        return self.folder / "tensorboard" / name

    def metrics_file(self, resumes: bool) -> Path:
        """Where this run writes. It must not overwrite the record of an earlier one."""
        if resumes and not self._pending_metrics.exists() and not self.has_model:
            return self._metrics
        return self._pending_metrics if self._metrics.exists() else self._metrics

    @contextmanager
    def leased(self, model_bytes: int) -> Iterator[None]:
        """Like `check`, and keeps other runs out."""
        try:
            lease = Lease(self.folder.resolve(), make_root(self.folder)).take()
        except LeaseHeld as holder:
            raise ConfigError(
                f"Another run ({holder}) is writing to {self.folder}. Choose another --output."
            ) from None
        except OSError as error:
            raise self._unwritable(error) from None
        try:
            shutil.rmtree(self.staging, ignore_errors=True)
            self.check(model_bytes)
            yield
        finally:
            shutil.rmtree(self.staging, ignore_errors=True)
            lease.release()

    def publish(self, metrics: Path) -> None:
        """Moves the staged model into place. Once the old one is touched, only renames remain."""
        staged = sorted(self.staging.iterdir())
        for file in (path for path in self.staging.rglob("*") if path.is_file()):
            shutil.copymode(metrics, file)  # Safetensors ignores the umask.
            with file.open("rb") as contents:
                platform.sync(contents.fileno())
        names = {path.name for path in staged}
        old = [*self.folder.glob(_WEIGHTS), *self.folder.glob("chat_template.jinja")]
        # A folder cannot be renamed onto another.
        replaced = Path(tempfile.mkdtemp(prefix=".replaced-", dir=self.folder))
        for name in ("adapter", "additional_chat_templates"):
            with suppress(FileNotFoundError):
                (self.folder / name).rename(replaced / name)
        for path in staged:
            path.replace(self.folder / path.name)
        metrics.replace(self._metrics)
        for path in old:
            if path.name not in names:
                path.unlink()
        for each in (replaced, self.staging):
            shutil.rmtree(each, ignore_errors=True)

    def check(self, model_bytes: int) -> None:
        """Raises unless the result can be saved here."""
        names = "config.json", "adapter", "metrics.jsonl", "recipe.yaml", "loss.png"
        others = (self.folder / name for name in names)
        if (self.has_model or any(map(Path.exists, others))) and not self._marker.exists():
            raise ConfigError(
                f"{self.folder} holds files that `shoal train` did not write and would replace. "
                "Choose another --output."
            )
        try:
            make_root(self.folder)
            tempfile.TemporaryFile(dir=self.folder).close()
        except OSError as error:
            raise self._unwritable(error) from None
        if (free := shutil.disk_usage(self.folder).free) < model_bytes:
            raise ConfigError(
                f"The model takes {describe_bytes(model_bytes)}, and the disk of {self.folder} "
                f"has {describe_bytes(free)} free. Free some space, or choose another --output."
            )

    def _unwritable(self, error: OSError) -> ConfigError:
        reason = "it is a file" if self.folder.is_file() else error.strerror
        return ConfigError(f"Cannot write to {self.folder}: {reason}. Choose another --output.")
