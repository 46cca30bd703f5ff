"""What the coordinator needs from an engine, to start the collectives of a round."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from shoal.sharding.partitioned.requests import ReadyBucket


@dataclass
class PendingWork:
    """Collectives in flight, and a callback to run once they have finished."""

    works: Sequence[Any]
    callback: Callable[[], object] | None = None

    def wait(self) -> None:
        works, callback, self.works, self.callback = self.works, self.callback, (), None
        for work in works:
            work.wait()
        if callback:
            callback()

    def is_completed(self) -> bool:
        return not self.works or bool(self.works[-1].is_completed())


class WeightServer(Protocol):
    def start_all_gather(self, unit: int, wanted: bool) -> PendingWork: ...
    def clear(self) -> None: ...


class GradientServer(ABC):
    """All ranks call its methods alike."""

    number: int  # Of the micro-step of the next gradients, among those of this rank.
    # Whether a replayed reduction is refused if a rank has departed, rather than counted as zeros.
    may_refuse = False

    @abstractmethod
    def start_reduction(self, ready: Mapping[int, ReadyBucket], ours: Tensor | None) -> PendingWork:
        """Starts to reduce one bucket, which the ranks in `ready` send."""

    def can_replay(self, ready: ReadyBucket) -> bool:
        return True

    def replay_reduction(
        self, ready: Mapping[int, ReadyBucket], ours: Tensor | None, refuse: Callable[[], None]
    ) -> PendingWork:
        """Like `start_reduction`, but a rank in `ready` that has departed passes no bucket."""
        return self.start_reduction(ready, ours)

    def begin_round(self) -> None:  # noqa: B027
        """The collectives of all earlier rounds have finished."""

    def should_wait(self, ready: ReadyBucket, rank: int) -> bool:
        """Whether to hold the bucket back until earlier micro-steps have been reduced."""
        return False

    def set_watermarks(self, watermarks: list[int]) -> PendingWork | None:
        """Takes the lowest `number` that each rank may still send, or one for all."""
        return None

    @abstractmethod
    def summary(self) -> Any:
        """What the ranks must know of one another's step, once it has no more gradients."""

    @abstractmethod
    def set_summaries(self, summaries: list[Any]) -> None: ...
