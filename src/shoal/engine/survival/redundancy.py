"""The interface of what keeps an engine's shards safe from the loss of a rank."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from shoal.checkpoint.engine_state import EngineState
from shoal.checkpoint.save.holding import Holding, find_holding
from shoal.engine.final_gradient import FinalGradient
from shoal.engine.survival.progress import Progress
from shoal.optim.wrapper import OptimizerWrapper
from shoal.sharding.context import EngineContext


class Redundancy:
    """This one adds nothing. It is for a lone rank, and for replicas that each have everything."""

    def __init__(self, state: EngineState, context: EngineContext) -> None:
        """All ranks call it, and then `refresh`."""
        self._state, self._placement = state, state.model.placement
        self.progress: Progress | None = None  # Unless a loss repeats the whole step.
        self.is_stale = True  # Whether anything but an update has changed the shards since then.
        self._placement.before_overwrite.append(self._note_overwrite)

    def refresh(self) -> None:
        """All ranks call it."""
        self.is_stale = False

    def commit(self, final: FinalGradient) -> None:
        """Makes a reduced gradient safe. All ranks call it."""

    def before_update(
        self, wrappers: Sequence[OptimizerWrapper], indices: list[int], scale: float
    ) -> None:
        """It needs no other rank."""

    def has_unknown_update(self) -> bool:
        """Whether a lost rank has begun an update that this one has not."""
        return False

    def finish_update(self) -> None:
        """On one rank, once the others have stopped: does what lost ranks have left undone."""

    def list_holdings(self, final: FinalGradient | None) -> list[Holding]:
        """`final` is the gradient, if that is committed."""
        own, placement, partition = (
            find_holding(self._state),
            self._placement,
            self._state.mesh.partition,
        )
        if placement.shares_weights and self._state.mesh.replicate.size > 1:
            spans = placement.stored_spans
            wholes = {index: placement.whole_weight(index) for index in spans}
            weights = {
                i: w[spans[i].start : spans[i].stop] for i, w in wholes.items() if w is not None
            }
            # The replicas of a pipeline or a tensor group each have ranks for all of its slices.
            slices, own_slice = self._state.mesh.replica.size, self._state.mesh.replica.rank
            place = {"rank": partition.rank * slices + own_slice, "ranks": partition.size * slices}
            own = replace(own, spans=spans, weights=weights, **place)  # type: ignore[arg-type]
        shards = final.shards if final else {}
        gradients = {
            index: shard.gradient[own.spans[index].start - shard.start :][: len(own.spans[index])]
            for index, shard in shards.items()
            if own.spans[index]
        }
        return [replace(own, gradients=gradients)]

    def _note_overwrite(self, indices: Collection[int]) -> None:
        self.is_stale = True
