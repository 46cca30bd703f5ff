"""Takes each gradient from autograd as soon as it is complete, and passes it to the reducer."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from shoal import _native
from shoal._utils.patching import emptied
from shoal._utils.phases import phase
from shoal._utils.torch_internals import (
    gradient_hooks,
    post_accumulate_hooks,
    without_subclasses,
)
from shoal.comm.control.channel import Channel
from shoal.errors import ShoalError
from shoal.job import job
from shoal.kernels.linear import AddGradient
from shoal.sharding.grads import embedding_rows, weight_products
from shoal.sharding.grads.order import ReductionOrder
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Role
from shoal.sharding.params.edits import lost_edit_error
from shoal.sharding.params.precision import untrainable_error
from shoal.sharding.placement import Gradient, Placement

_LARGE = 1 << 16  # Elements.


@contextmanager
def _plain_parameters() -> Iterator[None]:
    """For loops over parameters. Each attribute of a resharded one would cost a call to Python."""
    with without_subclasses():
        yield


class _BackwardCalls:
    depth = 0  # How many calls of `capture_backward` are under way.
    # Adds an engine to the call under way, if the graph reaches one that it did not show.
    join: "Callable[[GradientCapture], None] | None" = None


@dataclass(frozen=True)
class LossSharing:
    """How ranks share a loss under tensor, sequence or expert parallelism."""

    replicas: int | None = None  # How many data-parallel copies of the model there are.
    copies: int = 1  # How many ranks of the shard group have each loss.
    # If given, gradients cross to ranks with other loss weights, so the loss itself is scaled.
    before_backward: Callable[[], None] | None = None
    check_loss: Callable[[Tensor], None] | None = None


class Deferred(NamedTuple):
    """A gradient that a zero-bubble schedule adds later. A product is also computed only then."""

    parameter: int
    gradient: Gradient | AddGradient
    weight: float
    factor: Tensor | None


class GradientCapture:
    """One engine's gradients on this rank, between two steps."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        placement: Placement,
        channel: Channel,
        sharing: LossSharing,
        on_micro_step_end: Callable[[float], None],
    ) -> None:
        """`on_micro_step_end` gets the `place` of each micro-step that had a backward call."""
        self._sharing, self._on_micro_step_end = sharing, on_micro_step_end
        self._called_in: float | None = None  # The micro-step of the last backward call.
        self._parameters, self._placement = parameters, placement
        self._specs = placement.layout.specs
        self.has_loss = False  # Whether any backward call of this step contributes to it.
        # Returns the parameters that `engine.backward` takes gradients for.
        self.find_optimized: Callable[[], Container[int]] = tuple
        self._optimized: Container[int] | None = None  # None if it takes them for all.
        self._weight: float | None = None  # Set during a backward call for this engine.
        self._factor: Tensor | None = None  # As a `Gradient`'s.
        self.reached = 0  # A bit for each parameter that the last backward call gave a gradient.
        self._arrivals, self._loss_scale = 0, 1.0
        self.is_interrupted = self._warned = False
        self._arrived: set[int] = set()  # The parameters that have a gradient in this micro-step.
        self._late: dict[int, Tensor] = {}  # The sums of their further gradients.
        self._lookups: dict[int, list[embedding_rows.Lookup]] = {}
        self._deferred: list[Deferred] | None = None
        replicas = sharing.replicas or channel.size
        self._order = ReductionOrder(channel.rank, channel.size, replicas, self._advance)
        self._hooks: list[RemovableHandle] = []
        self.attach()
        self._tables = [
            index
            for index, spec in enumerate(self._specs)
            if spec.role.is_updatable and len(spec.shape) == 2
            if spec.size >= embedding_rows.LARGE_TABLE and parameters[index].is_cpu
        ]

    def attach(self) -> None:
        """Hooks each parameter's accumulator. A cast, even one that is undone, makes a new one."""
        self._detach()
        # Autograd keeps an accumulator, with its hooks, only while it has another reference.
        self._accumulators = {
            index: _find_accumulator(parameter)
            for index, parameter in enumerate(self._parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        }
        self.nodes = set(self._accumulators.values())
        self._hooks = [
            node.register_prehook(partial(self._on_gradient, index))
            for index, node in self._accumulators.items()
        ]

    def check_valid(self) -> None:
        if self.is_interrupted:
            raise ShoalError(
                "A backward call failed midway, so the step's gradient is incomplete. After such "
                "a failure, call engine.zero_grad() on all ranks."
            )

    def check_attached(self, indices: Iterable[int]) -> None:
        """For parameters whose `.grad` is not the engine's. Autograd may have put it there."""
        nodes = {i: _find_accumulator(self._parameters[i]) for i in indices}
        if lost := [self._specs[i].name for i, node in nodes.items() if node not in self.nodes]:
            self.attach()
            raise lost_edit_error(lost)

    @_plain_parameters()
    def find_hooked(self) -> dict[int, Any]:
        """The tables of post-accumulate hooks, by index. Only a reduced gradient runs them."""
        tables = enumerate(map(post_accumulate_hooks, self._parameters))
        return {index: table for index, table in tables if table}

    def can_take(self, factor: Tensor) -> bool:
        """Whether a backward call may leave a part of its weight on the device, unread."""
        is_on_device = bool(self._parameters) and self._parameters[0].device == factor.device
        return is_on_device and not factor.is_cpu and not self._sharing.before_backward

    @contextmanager
    def deferring(self, deferred: list[Deferred]) -> Iterator[None]:
        """In the block, the gradients of the model's blocks go to that list."""
        self._deferred = deferred
        try:
            yield
        finally:
            self._deferred = None

    def add_deferred(self, deferred: list[Deferred]) -> None:
        """It counts as a backward call, and frees each gradient as it goes."""
        deferred.reverse()
        with capture_backward(None, [self], 1.0, None, 1.0), torch.no_grad():
            while deferred:
                index, gradient, weight, factor = deferred.pop()
                if not isinstance(gradient, Gradient):
                    if self._add_product(index, gradient, weight):
                        continue
                    like, device = self._specs[index].like, self._placement.device
                    gradient(
                        dense := torch.empty_like(like, dtype=torch.float32, device=device),
                        1.0,
                        True,
                    )
                    gradient = Gradient(dense.to(like.dtype))
                self._add(index, gradient, weight, factor)

    def end_micro_step(self) -> None:
        while self._late:
            index, total = self._late.popitem()
            self._placement.reducer.add(index, Gradient(total), 1.0, late=True)
        self._arrived.clear()
        if self._called_in is not None:
            self._on_micro_step_end(self._called_in)
            self._called_in = None

    def clear(self) -> None:
        """Drops this rank's record of the step. The caller must reset the placement too."""
        self.has_loss = self.is_interrupted = False
        self._arrived.clear()
        self._late.clear()
        self._order.restart()

    def close(self) -> None:
        self.clear()
        self._order.stop()
        self._detach()
        self._accumulators.clear()
        self.nodes.clear()

    def _detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @_plain_parameters()
    def _begin(
        self, weight: float, factor: Tensor | None, loss_scale: float, takes_all: bool
    ) -> dict[Node, embedding_rows.Catcher]:
        self._weight, self._arrivals, self._loss_scale = weight, 0, loss_scale
        self._factor, self._optimized = factor, None if takes_all else self.find_optimized()
        return {
            self._accumulators[index]: partial(self._on_lookup, index)
            for index in self._tables
            if self._may_bypass_autograd(index)
        }

    def _may_bypass_autograd(self, index: int) -> bool:
        """A parameter's hooks must see its whole gradient."""
        parameter = self._parameters[index]
        return parameter.requires_grad and self._takes(index) and not gradient_hooks(parameter)

    def _takes(self, index: int) -> bool:
        is_wanted = self._optimized is None or index in self._optimized
        return is_wanted and self._specs[index].role.is_updatable

    @_plain_parameters()
    def _find_sinks(self) -> dict[Node, weight_products.Sink]:
        """Unless it is deferred, a GPU has none, as it stores a product before it is added."""
        is_cpu = self._placement.device.type == "cpu"
        return {
            node: partial(self._on_product, index)
            for index, node in self._accumulators.items()
            if len((spec := self._specs[index]).shape) > 1 and not spec.is_permuted
            if self._defers(index) or (spec.size >= weight_products.LEAST_SIZE and is_cpu)
            if self._may_bypass_autograd(index)
        }

    def _defers(self, index: int) -> bool:
        """A head has computed its gradient by then, which would only take memory."""
        return self._deferred is not None and self._specs[index].block != ROOT_UNIT

    def _finish(self) -> None:
        assert self._weight is not None
        for index in list(self._lookups):
            self._on_gradient(index, (None,))
        self._weight = None
        self._order.end_backward()

    def _clean_up(self) -> None:
        self.is_interrupted |= self._weight is not None and self._arrivals > 0
        self._weight = None
        self._lookups.clear()

    def _on_lookup(self, index: int, lookup: embedding_rows.Lookup) -> None:
        self._lookups.setdefault(index, []).append(lookup)

    def _on_gradient(self, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        parameter, spec = self._parameters[index], self._specs[index]
        calls = job.state(_BackwardCalls)
        if not calls.depth:
            raise ShoalError(
                f"A backward pass that Python did not start has reached {spec.name!r}, which "
                "belongs to an Engine. Call loss.backward() or engine.backward(loss)."
            )
        if self._weight is None and calls.join:
            calls.join(self)
        lookups = self._lookups.pop(index, [])
        with without_subclasses():
            if self._weight is None or not parameter.requires_grad or not spec.size:
                return (None,)
        if spec.role is Role.UNTRAINABLE:
            raise untrainable_error(spec.name, spec.dtype)
        if not self._takes(index) and gradients[0] is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"{spec.name!r} requires a gradient, but is in none of the Engine's optimizers, so "
                "it is never updated. Freeze it, or give the Engine a list of all optimizers.",
                stacklevel=1,
            )
        if self._takes(index) and (lookups or gradients[0] is not None):
            # Otherwise malloc cannot reuse a freed gradient's memory.
            if spec.size >= _LARGE and self._placement.device.type == "cpu":
                _native.flush_malloc_cache()
            gradient = embedding_rows.combine(gradients[0], lookups, spec.memory_format)
            with phase("communication"):
                self._receive(index, gradient)
        return (None,)

    def _on_product(self, index: int, add: AddGradient) -> bool:
        """Has a layer add its weight's gradient straight to the sum, if that is possible now."""
        if not self._parameters[index].requires_grad:
            return False
        self._arrivals += 1
        is_taken = self._defer(index, add) or self._add_product(index, add, self._gradient_weight)
        self.reached |= is_taken << index
        return is_taken

    def _add_product(self, index: int, add: AddGradient, weight: float) -> bool:
        if index in self._arrived or self._placement.device.type != "cpu":
            return False
        if is_added := self._placement.reducer.add_in_place(index, add, weight):
            self._arrived.add(index)
        return is_added

    def _defer(self, index: int, gradient: Gradient | AddGradient) -> bool:
        if self._deferred is None or not self._defers(index):
            return False
        self._deferred.append(Deferred(index, gradient, self._gradient_weight, self._factor))
        return True

    @property
    def _gradient_weight(self) -> float:
        assert self._weight is not None
        return self._weight / (self._loss_scale * self._sharing.copies)

    def _receive(self, index: int, gradient: Gradient) -> None:
        spec, dense = self._specs[index], gradient.dense
        if dense is not None and (dense.shape, dense.dtype) != (spec.shape, spec.dtype):
            if self._parameters[index].dtype != spec.dtype:
                raise lost_edit_error([spec.name])
            raise ShoalError(
                f"The gradient of {spec.name!r} is {dense.dtype}, and must be {spec.dtype} as "
                "the parameter is. Leave its grad_dtype alone: sums are in fp32 anyway."
            )
        self._arrivals += 1
        self.reached |= 1 << index
        if not self._defer(index, gradient):
            self._add(index, gradient, self._gradient_weight, self._factor)

    def _add(self, index: int, gradient: Gradient, weight: float, factor: Tensor | None) -> None:
        spec = self._specs[index]
        if factor is not None:
            gradient = replace(gradient, factor=factor)
        if index not in self._arrived or not self._placement.needs_late_sums:
            self._arrived.add(index)
            self._placement.reducer.add(index, gradient, weight, late=False)
            return
        # A peer may have added to the sum since the first gradient, so this goes to the late sum.
        if is_first := index not in self._late:
            dtype, device = spec.precise_dtype, self._parameters[index].device
            self._late[index] = torch.empty_like(spec.like, dtype=dtype, device=device)
        gradient.add_to(self._late[index], weight, is_first)

    def _advance(self, micro_step: int) -> None:
        self.end_micro_step()
        self._placement.reducer.advance(micro_step)


def is_capturing() -> bool:
    return bool(job.state(_BackwardCalls).depth)


@contextmanager
def capture_backward(
    loss: Tensor | None,
    receivers: Sequence[GradientCapture],
    weight: float,
    factor: Tensor | None,
    loss_scale: float,
    join: Callable[[GradientCapture], None] | None = None,
) -> Iterator[float | None]:
    """The context of one backward call, whose gradients go to `receivers`.

    Their weight is `weight` times `factor`, if that is given: see `can_take`. `loss` is None unless
    the call computes all gradients of one tensor.

    A call with `join` is the script's own, in which any parameter takes its gradient. In others,
    engines that are not listed drop theirs. Yields the factor to multiply the loss by, or None if
    autograd need not run because the call only keeps pace with other ranks.
    """
    calls = job.state(_BackwardCalls)
    calls.depth, calls.join, outer_join = calls.depth + 1, join, calls.join
    try:
        catchers: dict[Node, embedding_rows.Catcher] = {}
        for receiver in receivers:
            if receiver._sharing.check_loss and loss is not None:
                receiver._sharing.check_loss(loss)
            receiver._order.catch_up()
            receiver._called_in, receiver.reached = receiver._order.place, 0
        callbacks = list(filter(None, (each._sharing.before_backward for each in receivers)))
        for callback in callbacks:
            callback()
        on_loss, on_gradients = (weight, 1.0) if callbacks else (1.0, weight)
        sinks: dict[Node, weight_products.Sink] = {}
        for receiver in receivers if on_gradients else ():
            catchers |= receiver._begin(on_gradients, factor, loss_scale, takes_all=bool(join))
            sinks |= receiver._find_sinks()
        with ExitStack() as stack:
            for receiver in receivers:
                stack.enter_context(emptied(receiver.find_hooked().values()))
                stack.enter_context(receiver._placement.backward(weight, factor))
            if loss is not None:
                stack.enter_context(embedding_rows.catching_lookups(loss, catchers))
                stack.enter_context(weight_products.sinking(loss, sinks))
            yield on_loss * loss_scale if on_gradients else None
            for receiver in receivers if on_gradients else ():
                receiver._finish()
    finally:
        calls.depth, calls.join = calls.depth - 1, outer_join
        for receiver in receivers:
            receiver._clean_up()


def _find_accumulator(parameter: nn.Parameter) -> Node:
    """Frozen parameters get one too, since they may be unfrozen later."""
    trainable = parameter.requires_grad
    try:
        # The parameter may be resharded.
        with torch.inference_mode(False), torch.enable_grad(), without_subclasses():
            return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(trainable)
