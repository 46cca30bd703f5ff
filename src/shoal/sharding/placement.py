"""The interface between the engine and a *placement*, which stores a layout's buckets.

A step makes any number of calls to `reducer`, then calls `drain_and_all_gather`, and then either
`discard`, or `finish_reduction` and `end_step`. A parameter is known by its index in the layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shoal.comm.control.channel import Channel
from shoal.kernels.linear import AddGradient
from shoal.optim import flat_ops
from shoal.optim.wrapper import Shard
from shoal.sharding.layout.buckets import Layout
from shoal.system.heap import HeapTuner

# fill(index, span, out) writes a span of a parameter into the flat tensor `out`, in its dtype.
Fill = Callable[[int, range, Tensor], None]


@dataclass(frozen=True)
class Gradient:
    """Contiguous `dense` values, or zeros if None, with `rows` replaced by `row_values`."""

    dense: Tensor | None
    rows: Tensor | None = None  # Ascending, without repeats.
    row_values: Tensor | None = None

    def add_to(self, total: Tensor, weight: float, overwrite: bool) -> None:
        """Adds `weight` times this gradient to `total`, which has the parameter's shape."""
        replaced = None
        if self.rows is not None and self.row_values is not None:
            replaced = total.index_select(0, self.rows)
            flat_ops.accumulate(replaced, self.row_values.contiguous(), weight, overwrite)
        if self.dense is not None:
            flat_ops.accumulate(total, self.dense, weight, overwrite)
        elif overwrite:
            total.zero_()
        if self.rows is not None and replaced is not None:
            total.index_copy_(0, self.rows, replaced)


class GradientReducer(Protocol):
    """Sums the ranks' gradients. `grads/order.py` defines micro-steps and late sums."""

    def add(self, index: int, gradient: Gradient, weight: float, late: bool) -> None:
        """Adds `weight` times a gradient to a parameter's sum, or to its late sum."""

    def add_in_place(self, index: int, add: AddGradient, weight: float) -> bool:
        """Like `add`, for a gradient still to be computed. False if that is not possible now."""

    def advance(self, micro_step: int) -> None:
        """Promises that this rank has no more gradients for micro-steps before this one."""


class Placement(ABC):
    reducer: GradientReducer
    updated_spans: dict[int, range]  # The elements that this rank updates.
    owned_spans: dict[int, range]  # Those in its shards, even if frozen. No other rank owns them.
    stored_spans: dict[int, range]  # The elements that it stores, and so reads in `overwrite`.
    shares_weights = False  # Whether a rank's update changes the other ranks' models at once.
    needs_late_sums = True  # Whether a sum takes only one gradient from each micro-step.

    def __init__(self, channel: Channel, layout: Layout, device: torch.device) -> None:
        self._channel, self.layout = channel, layout
        self.owned_spans = self.stored_spans = layout.owned_spans(channel.rank)
        self._stepped: list[int] = []  # The parameters that got a gradient on any rank.
        self._shards: dict[int, Shard] = {}
        trains = any(spec.role.is_updatable for spec in layout.specs)
        self._trains_on_cpu = trains and device.type == "cpu"
        self._heap = HeapTuner()

    def backward(self) -> AbstractContextManager[None]:
        """The context of each backward call."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[None]:
        """The context in which the optimizers update the shards that `finish_reduction` gave."""
        return nullcontext()

    @abstractmethod
    def drain_and_all_gather(self, report: Any) -> list[Any]:
        """Sends this rank's remaining gradients, and all-gathers a small value. Collective."""

    @abstractmethod
    def discard(self) -> None:
        """Drops the step's gradients. All ranks call it."""

    @abstractmethod
    def finish_reduction(self) -> tuple[dict[int, Shard], float]:
        """Finishes the reduction. All ranks call it.

        Returns our shards of the parameters that got a gradient on any rank, and the full norm.
        """

    @abstractmethod
    def end_step(self) -> None:
        """Publishes the new weights, and drops the gradients. All ranks call it."""

    @abstractmethod
    def check_intact(self) -> None:
        """Raises if the user has edited a parameter on this rank, and undoes that if it can."""

    @abstractmethod
    def read_all(self) -> list[Tensor]:
        """CPU copies of the parameters, or of their master weights. All ranks call it."""

    @abstractmethod
    def read_shard(self, index: int) -> Tensor:
        """A view of this rank's shard of a parameter, or of its master weights if it has any."""

    @abstractmethod
    def overwrite(self, indices: Collection[int], mastered: Collection[int], fill: Fill) -> None:
        """Sets parameters, with no collective. All ranks call it, between control all-gathers.

        The frozen parameters in `mastered` get master weights first, if they have none yet.
        """

    @abstractmethod
    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        """A context in which the model has full weights. `call` names its exit in errors.

        If it is `writable`, parameters hold their master weights, so that edits are not rounded.
        """

    @abstractmethod
    def memory_held(self) -> dict[str, int]:
        """This rank's bytes by purpose. Shared memory is divided equally among the ranks."""

    def has_torn_weights(self) -> bool:
        """After a failure, whether the last step's weights will never arrive on the device."""
        return False

    def unshard_permanently(self) -> None:  # noqa: B027
        """Gives the model its full weights permanently. It may need the other ranks' shards."""

    @abstractmethod
    def close(self) -> None:
        """Frees everything but the weights. It needs no other rank."""

    @abstractmethod
    def _make_shard(self, index: int) -> Shard:
        """Views of the weights, master weights and gradient that the optimizer works on."""

    def _stepped_shards(self) -> dict[int, Shard]:
        ours = [index for index in self._stepped if index in self.updated_spans]
        self._shards |= {i: self._make_shard(i) for i in ours if i not in self._shards}
        return {index: self._shards[index] for index in ours}

    def _prepare_heap(self) -> None:
        """Tunes malloc for the next step."""
        if self._trains_on_cpu:
            self._heap.prepare_for_step()
