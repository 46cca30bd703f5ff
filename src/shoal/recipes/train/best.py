"""`--keep-best`: a checkpoint of the step with the lowest held-out loss so far."""

import math
from pathlib import Path

from shoal.checkpoint.format.folders import is_folder
from shoal.checkpoint.readers import find_checkpoint, open_checkpoint
from shoal.engine import Engine
from shoal.engine.survival.for_recipes import share
from shoal.errors import CheckpointError
from shoal.recipes.train.checkpoints import Checkpointer


class Best:
    def __init__(
        self, engine: Engine, folder: Path, checkpointer: Checkpointer, steps: int, rewards: str
    ) -> None:
        """It may be from a later step than the run resumes at, which the run then reaches again.

        Losses from another run, or by another digest of the `rewards`, do not count.
        """
        self._engine, self.folder, self._checkpointer = engine, folder, checkpointer
        self._last_step, self._rewards = steps, rewards
        self._best = share(engine, "best", self._read)
        engine.barrier()  # No rank may still be reading it when the first save removes it.
        if last := checkpointer.extra.get("last evaluation"):
            step, loss, scale = last
            if (step, scale) == (engine.step_count, self._scale):  # Its save may have failed.
                self.offer(loss)

    @property
    def step(self) -> int:
        return int(self._best["step"])

    @property
    def is_earlier(self) -> bool:
        return 0 < self.step < self._engine.step_count

    def offer(self, loss: float) -> None:
        """Collective."""
        step, extra = self._engine.step_count, self._checkpointer.extra
        extra["last evaluation"] = step, loss, self._scale
        if not loss < self._best["loss"]:
            return
        try:
            if step < self._last_step:
                self._engine.save(self.folder, extra=extra, keep=1)
        except CheckpointError as error:
            self._checkpointer.save_somewhere()
            raise CheckpointError(
                f"{error} The run has stopped, as it cannot keep its best step. Fix the cause, and "
                f"the same command resumes from {self._checkpointer.latest}."
            ) from None
        self._best.update(step=step, loss=loss)

    @property
    def _scale(self) -> str:
        return f"{self._checkpointer.extra['began']} {self._rewards}"

    def _read(self) -> dict[str, float]:
        if is_folder(self.folder) and (path := find_checkpoint(self.folder.absolute(), None)):
            with open_checkpoint(path) as saved:
                step, loss, scale = saved.extra["last evaluation"]
            if scale == self._scale:
                return {"step": step, "loss": loss}
        return {"step": 0, "loss": math.inf}
