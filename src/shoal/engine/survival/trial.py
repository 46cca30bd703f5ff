"""Checks that the script of a rank that has joined computes the same loss as the others'.

It lacks their variables, such as a count of steps on which the loss depends. So before its first
step, all ranks run the script's loop on one and the same micro-batch, without backward.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.engine.survival.loops import NEWCOMER_ADVICE, Loops
from shoal.engine.survival.survivor import Survivor
from shoal.errors import RankFailure
from shoal.job import job
from shoal.sharding.grads.order import MicroBatch

_TOLERANCE, _HALF_TOLERANCE = 1e-5, 2e-3  # Relative. Hosts may round differently.


class Trial:
    def __init__(self) -> None:
        self._survivor, self._loops = job.state(Survivor), job.state(Loops)
        self._values: list[float] | None = None  # The losses and their weights, while it runs.

    @property
    def is_due(self) -> bool:
        """Never if the script does more with its loops, as it might count this one too."""
        survivor = self._survivor
        return bool(survivor.untried) and self._loops.is_plain and not survivor.is_in_call

    def takes(self, loss: Tensor, weight: float | Tensor | None) -> bool:
        """Whether this call of `backward` is part of the trial, and so must not run."""
        if self._values is not None:
            self._values += [torch.as_tensor(each).item() for each in (loss, weight or 0)]
        return self._values is not None

    def run(
        self, load: Callable[[], MicroBatch], begin: Callable[[MicroBatch], Any]
    ) -> Iterator[Any]:
        """All ranks call it. `load` gives the step's first micro-batch."""
        survivor = self._survivor
        while self.is_due:
            generation, values = survivor.generation, list[float]()
            self._loops.keep_buffers()
            try:
                with self._loops.looping() as set_current:
                    self._values = values
                    set_current(micro_batch := load())
                    yield begin(micro_batch)
            finally:
                self._values = None
            if survivor.call(partial(self._compare, generation, values)):
                survivor.untried, survivor.is_untried = set(), False
            for engine in survivor.engines:
                engine._undo_commit()

    def _compare(self, generation: int, ours: list[float]) -> bool:
        """Returns False if the ranks have changed since the trial began."""
        survivor, engine = self._survivor, self._survivor.engines[0]
        if survivor.generation != generation:
            return False
        with engine._channel.collective("batches()"):
            values = engine._channel.all_gather(ours)
        is_half = any(spec.dtype.itemsize < 4 for each in survivor.engines for spec in each._specs)
        is_near = partial(_are_near, _HALF_TOLERANCE if is_half else _TOLERANCE)
        twins = {rank: values[rank % survivor.replica_size] for rank in survivor.untried}
        dissenters = [rank for rank, theirs in twins.items() if not is_near(values[rank], theirs)]
        if engine.rank in dissenters:
            survivor.turn_away(
                f"Its script computes the losses {ours[::2]} where the job's has "
                f"{twins[engine.rank][::2]}, or gives them other weights. {NEWCOMER_ADVICE}"
            )
        if dissenters:
            raise RankFailure("A rank that has joined differs from the others.")
        return True


def _are_near(tolerance: float, ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and all(
        math.isclose(a, b, rel_tol=tolerance) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(ours, theirs, strict=True)
    )
