"""A placement says where a layout's buffers live. The engine knows no more of it than this.

Parameters are named by their index in the layout. A step goes: any number of `add` and `advance`
calls, `gather_reports`, then either `discard` or `reduce` and `end_step`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shoal.optim import kernels
from shoal.optim.rule import Shard

# Writes a span of a parameter's elements into a flat tensor, in that tensor's dtype.
Fill = Callable[[int, range, Tensor], None]


@dataclass(frozen=True)
class Gradient:
    """Contiguous `dense` values, or zeros if None, with `rows` replaced by `row_values`."""

    dense: Tensor | None
    rows: Tensor | None = None  # Ascending, without repeats.
    row_values: Tensor | None = None

    def add_to(self, total: Tensor, weight: float, fresh: bool) -> None:
        """Adds it, times `weight`, to a sum of the parameter's shape, or to zeros if `fresh`."""
        replaced = None
        if self.rows is not None and self.row_values is not None:
            replaced = total.index_select(0, self.rows)
            kernels.accumulate(replaced, self.row_values.contiguous(), weight, fresh)
        if self.dense is not None:
            kernels.accumulate(total, self.dense, weight, fresh)
        elif fresh:
            total.zero_()
        if self.rows is not None and replaced is not None:
            total.index_copy_(0, self.rows, replaced)


@dataclass(frozen=True)
class Reduced:
    """A step's gradient, summed over all ranks."""

    shards: dict[int, Shard]  # This rank's, of the parameters that got a gradient on any rank.
    norm: float  # Of the whole sum.


class Placement(ABC):
    spans: dict[int, range]  # The elements that this rank updates.
    parts: dict[int, range]  # Those in its shards, frozen ones too. No two ranks have the same.
    kept: dict[int, range]  # Those that it must be given in `overwrite`.
    shares_weights = False  # Whether a rank's update changes the other ranks' models at once.
    takes_repeats = False  # Whether `add` takes all of a turn's gradients as it does the first.

    def backward(self) -> AbstractContextManager[None]:
        """Wraps each backward call."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[None]:
        """Wraps the optimizers' work on what `reduce` returned."""
        return nullcontext()

    @abstractmethod
    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        """Takes this turn's first gradient of a parameter or, if `late`, the sum of its others."""

    @abstractmethod
    def advance(self, micro_step: int) -> None:
        """Gives up this rank's turns before `micro_step`."""

    @abstractmethod
    def gather_reports(self, report: Any) -> list[Any]:
        """Gives up its remaining turns, and returns every rank's report. All ranks call it."""

    @abstractmethod
    def discard(self) -> None:
        """Forgets the step's gradients. All ranks call it."""

    @abstractmethod
    def reduce(self) -> Reduced:
        """Completes the sums. All ranks call it."""

    @abstractmethod
    def end_step(self) -> None:
        """Makes the new weights everyone's, and forgets the gradients. All ranks call it."""

    @abstractmethod
    def check_intact(self) -> None:
        """Raises if the user has changed a parameter on this rank, and undoes that if it can."""

    @abstractmethod
    def read_all(self) -> list[Tensor]:
        """CPU copies of the parameters, from their masters if they have any. All ranks call it."""

    @abstractmethod
    def read_part(self, index: int) -> Tensor:
        """A view of this rank's part of a parameter, or of its master if it has one."""

    @abstractmethod
    def overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        """Gives parameters new values, with no collective. All ranks call it, between meetings.

        Those in `mastered` get their masters now, if they are dormant and have none yet.
        """

    @abstractmethod
    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        """While all ranks are in it, the model has its full weights. `call` names its end.

        If it is `writable`, those that have masters are shown as these, so that no bit is lost.
        """

    @abstractmethod
    def memory_held(self) -> dict[str, int]:
        """This rank's bytes by purpose. Of what ranks share, each has an equal part."""

    def make_whole(self) -> None:  # noqa: B027
        """Leaves the model with its full weights for good. Other ranks may have to serve them."""

    @abstractmethod
    def close(self) -> None:
        """Frees all but the weights. It needs no other rank."""
