"""The state that a lossy method keeps beside the optimizer's, and how checkpoints see it.

It is flat arrays that belong to parameters, so it does not depend on the layout. An array has one
*copy*, or one for each of several ranks or workers. If their number has changed at a load, each
gets the mean of the saved ones.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from torch import Tensor


class ArrayPart(NamedTuple):
    """Together, the ranks' parts must cover each copy exactly once."""

    name: str
    parameter: int  # Its index.
    size: int  # Of a copy.
    start: int
    values: Tensor
    copy: int = 0
    copies: int = 1


class SavedState(Protocol):
    count: int  # As `Method.count`.

    def size(self, name: str, index: int) -> int | None:
        """That of a copy, or None if there is no such array."""

    def copies(self, name: str, index: int) -> int: ...

    def read(
        self, name: str, index: int, start: int, out: Tensor, copy: int = 0, copies: int = 1
    ) -> None: ...


class Method(ABC):
    name: str
    count = 0  # Of its steps, if it counts them.

    @abstractmethod
    def parts(self) -> Iterator[ArrayPart]:
        """What this rank saves. It needs no other rank."""

    @abstractmethod
    def restore(self, saved: SavedState) -> None:
        """Replaces all of its state, after the weights have been loaded. It is not collective."""

    def drop_pending(self) -> None:  # noqa: B027
        """Only the weights have been loaded, so an update of the old ones must not reach them."""

    def finish_restore(self) -> None:  # noqa: B027
        """All ranks call it, once all have restored."""
