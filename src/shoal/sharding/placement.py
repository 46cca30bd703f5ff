"""The interface between the engine and a *placement*, which stores a layout's buckets.

A step makes any number of calls to `reducer`, and ends them with `reducer.end`. In the collective
calls that follow come `finish_reduction`, and `end_step` for each update. `discard` may take the
place of either. The sums stay as they are until the next gradient arrives. A parameter is known by
its index in the layout.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from shoal.kernels.linear import AddGradient
from shoal.optim import flat_ops
from shoal.optim.wrapper import Shard
from shoal.sharding.layout.buckets import Layout, count_norm_blocks
from shoal.sharding.method_state import Method
from shoal.system import devices
from shoal.system.heap import HeapTuner

# fill(index, span, out) writes a span of a parameter into the flat tensor `out`, in its dtype.
Fill = Callable[[int, range, Tensor], None]


@dataclass(frozen=True)
class Gradient:
    """`dense` has the parameter's strides, or is None for zeros. `row_values` replace `rows`."""

    dense: Tensor | None
    rows: Tensor | None = None  # Ascending, without repeats.
    row_values: Tensor | None = None
    factor: Tensor | None = None  # A part of its weight that only an accelerator knows yet.

    def add_to(self, total: Tensor, weight: float, overwrite: bool) -> None:
        """Adds `weight` times this gradient to `total`, which has the parameter's shape."""
        replaced, rest = None, (weight, overwrite, self.factor)
        if self.rows is not None and self.row_values is not None:
            replaced = total.index_select(0, self.rows)
            flat_ops.accumulate(replaced, self.row_values.contiguous(), *rest)
        if self.dense is not None:
            flat_ops.accumulate(total, self.dense, *rest)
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

    def end(self) -> None:
        """Promises that it has no more in this step."""


class Placement(ABC):
    reducer: GradientReducer
    updated_spans: dict[int, range]  # The elements that this rank updates.
    owned_spans: dict[int, range]  # Those in its shards, even if frozen. No other rank owns them.
    stored_spans: dict[int, range]  # The elements that it stores, and so reads in `overwrite`.
    shares_weights = False  # Whether a rank's update changes the other ranks' models at once.
    # Whether a rank's sums stay as they are until all ranks have begun their next backward call.
    waits_to_overwrite = False
    needs_late_sums = True  # Whether a sum takes only one gradient from each micro-step.

    def __init__(
        self,
        channel: Channel,
        mesh: Mesh,
        layout: Layout,
        device: torch.device,
        owned_spans: dict[int, range],
    ) -> None:
        """`channel` is the shard group's."""
        self._channel, self._mesh, self.layout = channel, mesh, layout
        self.owned_spans, self.device = owned_spans, device
        self._square_views: dict[int, tuple[Tensor, Tensor]] = {}  # Of the sums and their squares.
        self._squares = torch.zeros(0, dtype=torch.float64, device="cpu")
        self.reduced: list[int] = []  # The parameters that got a gradient on any rank.
        self._shards: dict[int, Shard] = {}
        trains = any(spec.role.is_updatable for spec in layout.specs)
        self._trains_on_cpu = trains and device.type == "cpu"
        self._heap = HeapTuner()
        self.methods: list[Method] = []  # The lossy ones that it applies itself.
        # Called with the parameters that are about to be set by anything but an update.
        self.before_overwrite: list[Callable[[Collection[int]], None]] = []

    def forward(self) -> AbstractContextManager[None]:
        """The context of a pipeline's forward pass, in which a rank may run any modules or none."""
        return nullcontext()

    def leave_modules(self) -> None:  # noqa: B027
        """For modules that a `BaseException` has left, for which torch calls no hook."""

    def pause_forward(self) -> None:  # noqa: B027
        """Serves the other ranks' forward passes, before this one waits inside its own."""

    def backward(self, weight: float, factor: Tensor | None) -> AbstractContextManager[None]:
        """The context of each backward call. Its loss weighs `weight`, times any `factor`."""
        return nullcontext()

    def updating(self) -> AbstractContextManager[None]:
        """The context in which the optimizers update the shards that `finish_reduction` gave."""
        return nullcontext()

    @abstractmethod
    def discard(self) -> None:
        """Drops the step's gradients. All ranks call it."""

    @abstractmethod
    def finish_reduction(self, kept: int) -> dict[int, Shard]:
        """Returns our shards of the parameters that got a gradient on any rank. All ranks call it.

        By then the ranks have found that they are all in the same call. The parameters with a bit
        in `kept` count as having one, of zeros.
        """

    def square_blocks(self, shards: Mapping[int, Shard]) -> Tensor:
        """The sum of squares of each norm block of the gradient that this rank owns."""
        counted = [
            index
            for index in shards
            if self.owned_spans[index] and self.layout.specs[index].is_first_copy
        ]
        if counted != list(self._square_views):
            self._plan_squares({index: shards[index] for index in counted})
        self._sum_squares(list(self._square_views.values()))
        return self._squares

    def squares_by_parameter(self) -> dict[int, Tensor]:
        """The latest result of `square_blocks`, divided by index."""
        return {index: squares for index, (_, squares) in self._square_views.items()}

    def owned_gradient(self, index: int, shard: Shard) -> Tensor:
        span = self.owned_spans[index]
        return shard.gradient[span.start - shard.start :][: len(span)]

    def whole_gradient(self, index: int) -> Tensor | None:
        """A view of all of a reduced sum, if this rank can see that."""
        return None

    @abstractmethod
    def end_step(self, updated: list[int]) -> None:
        """Publishes these parameters' new weights, and begins a step. All ranks call it."""

    @abstractmethod
    def shards_to_write(self, indices: Collection[int]) -> dict[int, Shard]:
        """Our shards of parameters that an optimizer may update, between control all-gathers."""

    @abstractmethod
    def publish(self, updated: Collection[int]) -> None:
        """Gives the model what has been written to those shards. All ranks call it."""

    @abstractmethod
    def find_edits(self) -> Callable[[], dict[int, bool]]:
        """Starts to look for the parameters that the script has edited on this rank.

        What would wait for a device is left to the function that it returns. That tells for each
        whether its values have surely changed. It raises for an edit that cannot be kept.
        """

    @abstractmethod
    def edited_values(self, index: int) -> Tensor:
        """They are valid until `end_edits`, even if `overwrite` is called."""

    @abstractmethod
    def end_edits(self) -> None:
        """Shows the stored weights again. Raises if it has neither the old nor overwritten ones."""

    @abstractmethod
    def read_all(self) -> list[Tensor]:
        """CPU copies of the parameters, or of their master weights. All ranks call it."""

    @abstractmethod
    def read_shard(self, index: int) -> Tensor:
        """A view of this rank's shard of a parameter, or of its master weights if it has any."""

    def whole_weight(self, index: int) -> Tensor | None:
        """Like `read_shard` for all elements, if this rank can see them."""
        return None

    def overwrite(
        self,
        indices: Collection[int],
        mastered: Collection[int],
        fill: Fill,
        local: Collection[int] = (),
    ) -> None:
        """Sets parameters, with no collective. All ranks call it, between control all-gathers.

        The frozen parameters in `mastered` get master weights first, if they have none yet. Those
        in `local` get other values in each of DiLoCo's workers, as they do from an update.
        """
        self.announce_overwrite([index for index in indices if index not in local])
        self._overwrite(indices, mastered, fill)

    def announce_overwrite(self, indices: Collection[int]) -> None:
        for listener in self.before_overwrite:
            listener(indices)

    @abstractmethod
    def _overwrite(
        self, indices: Collection[int], mastered: Collection[int], fill: Fill
    ) -> None: ...

    @abstractmethod
    def gathered(self, writable: bool, call: str) -> AbstractContextManager[None]:
        """A context in which the model has full weights. `call` names its exit in errors.

        If it is `writable`, parameters hold their master weights, so that edits are not rounded.
        """

    @abstractmethod
    def memory_held(self) -> dict[str, int]:
        """This rank's bytes by purpose. Shared memory is divided equally among the ranks."""

    def read_alone_with(self, read: Callable[[int], Tensor] | None) -> None:  # noqa: B027
        """Sets how a state dict gets a resharded parameter, while the other ranks are elsewhere."""

    def has_torn_weights(self) -> bool:
        """After a failure, whether the last step's weights will never arrive on the device."""
        return False

    def unshard_permanently(self) -> None:  # noqa: B027
        """Gives the model its full weights permanently. It may need the other ranks' shards."""

    def abandon(self) -> None:  # noqa: B027
        """Takes its hooks off a model that will get its weights from elsewhere."""

    def close(self) -> None:
        """Frees everything but the weights. It needs no other rank."""
        self._shards.clear()
        self._square_views.clear()
        self.methods.clear()
        self.before_overwrite.clear()

    @abstractmethod
    def _make_shard(self, index: int) -> Shard:
        """Views of the weights, master weights and gradient that the optimizer works on."""

    def _add_other_groups(self, summed: int) -> list[int]:
        """The parameters in the mask, and those that other experts or workers have summed."""
        for axis in (self._mesh.expert, self._mesh.workers):
            width = 32 + len(self.layout.specs) // 4
            for theirs in axis.all_gather(hex(summed), width) if axis.size > 1 else ():
                summed |= int(theirs, 16) & self._without_experts
        return [index for index, bit in enumerate(bin(summed)[:1:-1]) if bit == "1"]

    @cached_property
    def _without_experts(self) -> int:
        """Absent experts count too, so that all ranks give the same parameters a `.grad`."""
        specs = enumerate(self.layout.specs)
        return sum(1 << i for i, spec in specs if "expert" not in spec.axes or spec.is_absent)

    def _sum_squares(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        flat_ops.square_blocks(pairs)

    def _plan_squares(self, shards: Mapping[int, Shard]) -> None:
        counts = [count_norm_blocks(len(self.owned_spans[index])) for index in shards]
        device = next((shard.gradient.device for shard in shards.values()), torch.device("cpu"))
        self._squares = torch.empty(sum(counts), dtype=devices.widest_float(device), device=device)
        parts = self._squares.split(counts) if counts else ()
        self._square_views = {
            index: (self.owned_gradient(index, shard), part)
            for (index, shard), part in zip(shards.items(), parts, strict=True)
        }

    def _find_shards(self, indices: Collection[int]) -> dict[int, Shard]:
        ours = [index for index in indices if index in self.updated_spans]
        self._shards |= {i: self._make_shard(i) for i in ours if i not in self._shards}
        return {index: self._shards[index] for index in ours}

    def _prepare_heap(self) -> None:
        """Tunes malloc for the next step."""
        if self._trains_on_cpu:
            self._heap.prepare_for_step()
