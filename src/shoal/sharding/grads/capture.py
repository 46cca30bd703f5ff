"""Takes each gradient from autograd as soon as it is complete, and passes it to the reducer."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from shoal import _native
from shoal._utils.phases import phase
from shoal._utils.torch_internals import (
    disabled_torch_function,
    gradient_hooks,
    make_wrapper_subclass,
    post_accumulate_hooks,
    without_subclasses,
)
from shoal.comm.control.channel import Channel
from shoal.errors import ShoalError
from shoal.job import job
from shoal.kernels.linear import AddGradient
from shoal.sharding.grads import embedding_rows, weight_products
from shoal.sharding.grads.order import ReductionOrder
from shoal.sharding.layout.buckets import ParameterSpec, Role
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


@dataclass(frozen=True)
class LossSharing:
    """How ranks share a loss under tensor, sequence or expert parallelism."""

    replicas: int | None = None  # How many data-parallel copies of the model there are.
    copies: int = 1  # How many ranks of the shard group have each loss.
    # If given, gradients cross to ranks with other loss weights, so the loss itself is scaled.
    before_backward: Callable[[], None] | None = None
    check_loss: Callable[[Tensor], None] | None = None


class GradientCapture:
    """One engine's gradients on this rank, between two steps."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        placement: Placement,
        channel: Channel,
        sharing: LossSharing,
        on_micro_step_end: Callable[[int], None],
    ) -> None:
        """`on_micro_step_end` gets the local number of each micro-step that had a backward call."""
        self._sharing, self._on_micro_step_end = sharing, on_micro_step_end
        self._called_in: int | None = None  # The micro-step of the last backward call.
        self._parameters, self._placement = parameters, placement
        self._specs = placement.layout.specs
        self.has_loss = False  # Whether any backward call of this step contributes to it.
        self.on_clear: Callable[[], None] = lambda: None
        self.final: Any = None  # The step's reduced gradient, once the reduction has finished.
        self._weight: float | None = None  # Set during a backward call for this engine.
        self._factor: Tensor | None = None  # As a `Gradient`'s.
        self.reached = 0  # A bit for each parameter that the last backward call gave a gradient.
        self._arrivals, self._loss_scale = 0, 1.0
        self._interrupted = self._warned = False
        self._arrived: set[int] = set()  # The parameters that have a gradient in this micro-step.
        self._late: dict[int, Tensor] = {}  # The sums of their further gradients.
        self._lookups: dict[int, list[embedding_rows.Lookup]] = {}
        self._placeholders: dict[int, Tensor] = {}
        self._exposed: set[int] = set()  # The parameters that have a placeholder in `.grad`.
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
        self._hooks = [
            node.register_prehook(partial(self._on_gradient, index))
            for index, node in self._accumulators.items()
        ]

    @_plain_parameters()
    def check_valid(self) -> None:
        """Raises if the step's gradient is incomplete, or if the user's code relies on `.grad`."""
        if self._interrupted:
            raise ShoalError(
                "A backward call failed midway, so the step's gradient is incomplete. After such "
                "a failure, call engine.zero_grad() on all ranks."
            )
        self._check_placeholders()
        for index, (parameter, spec) in enumerate(zip(self._parameters, self._specs, strict=True)):
            if index not in self._exposed and parameter.grad is not None:
                raise _grad_was_set(spec)
            if post_accumulate_hooks(parameter):
                raise ShoalError(
                    f"Parameter {spec.name!r} has a post-accumulate hook, which cannot run as "
                    "gradients are not kept in `.grad`. Use register_hook() instead."
                )

    @property
    def were_cleared(self) -> bool:
        """Whether the user's code has called zero_grad() on the model or its optimizer."""
        return bool(self._exposed) and all(self._parameters[i].grad is None for i in self._exposed)

    def can_take(self, factor: Tensor) -> bool:
        """Whether a backward call may leave a part of its weight on the device, unread."""
        is_on_device = bool(self._parameters) and self._parameters[0].device == factor.device
        return is_on_device and not factor.is_cpu and not self._sharing.before_backward

    def hide_placeholders(self) -> None:
        while self._exposed:
            self._parameters[self._exposed.pop()].grad = None

    def end_micro_step(self) -> None:
        while self._late:
            index, total = self._late.popitem()
            self._placement.reducer.add(index, Gradient(total), 1.0, late=True)
        self._arrived.clear()
        if self._called_in is not None:
            self._on_micro_step_end(self._called_in)
            self._called_in = None

    @_plain_parameters()
    def clear(self) -> None:
        """Drops this rank's record of the step. The caller must reset the placement too."""
        for parameter in self._parameters:
            parameter.grad = None
        self.final, self.has_loss, self._interrupted = None, False, False
        self.on_clear()
        for record in (self._exposed, self._arrived, self._late):
            record.clear()
        self._order.restart()

    def close(self) -> None:
        self.clear()
        self._order.stop()
        self._detach()
        self._accumulators.clear()

    def _detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _begin(
        self, weight: float, factor: Tensor | None, loss_scale: float
    ) -> dict[Node, embedding_rows.Catcher]:
        if self.final:
            raise ShoalError(
                "The gradient has been read or clipped, so no more can be added to it. Take the "
                "step first, or call the optimizer's zero_grad()."
            )
        self._check_placeholders()
        self._weight, self._arrivals, self._loss_scale = weight, 0, loss_scale
        self._factor = factor
        return {
            self._accumulators[index]: partial(self._on_lookup, index)
            for index in self._tables
            if not gradient_hooks(self._parameters[index])  # These must see the whole gradient.
        }

    @_plain_parameters()
    def _find_sinks(self) -> dict[Node, weight_products.Sink]:
        """There are none on a GPU, where a product is stored before it is added."""
        return {
            node: partial(self._on_product, index)
            for index, node in self._accumulators.items()
            if (spec := self._specs[index]).size >= weight_products.LEAST_SIZE
            if spec.role.is_updatable and len(spec.shape) > 1
            if self._parameters[index].is_cpu and not gradient_hooks(self._parameters[index])
        }

    @_plain_parameters()
    def _finish(self) -> None:
        assert self._weight is not None
        for index in list(self._lookups):
            self._on_gradient(index, (None,))
        self._weight = None
        for index in self._arrived - self._exposed:
            parameter = self._parameters[index]
            if parameter.grad is not None:
                continue  # `check_valid` reports it.
            if index not in self._placeholders:
                self._placeholders[index] = GradPlaceholder(parameter)
            parameter.grad = self._placeholders[index]
            self._exposed.add(index)
        self._order.end_backward()

    def _clean_up(self) -> None:
        self._interrupted |= self._weight is not None and self._arrivals > 0
        self._weight = None
        self._lookups.clear()

    def _on_lookup(self, index: int, lookup: embedding_rows.Lookup) -> None:
        self._lookups.setdefault(index, []).append(lookup)

    def _on_gradient(self, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        parameter, spec = self._parameters[index], self._specs[index]
        if not job.state(_BackwardCalls).depth:
            raise ShoalError(
                f"loss.backward() reached {spec.name!r}, which belongs to an Engine. Call "
                "engine.backward(loss), or shoal.backward(loss, engines) for several."
            )
        lookups = self._lookups.pop(index, [])
        with without_subclasses():
            if self._weight is None or not parameter.requires_grad or not spec.size:
                return (None,)
        if spec.role is Role.UNTRAINABLE:
            raise untrainable_error(spec.name, spec.dtype)
        if spec.role is Role.NO_OPTIMIZER and gradients[0] is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"{spec.name!r} requires a gradient, but is in none of the Engine's optimizers, so "
                "it is never updated. Freeze it, or give the Engine a list of all optimizers.",
                stacklevel=1,
            )
        if spec.role.is_updatable and (lookups or gradients[0] is not None):
            if spec.size >= _LARGE:  # Otherwise malloc cannot reuse a freed gradient's memory.
                _native.flush_malloc_cache()
            gradient = embedding_rows.combine(gradients[0], lookups)
            with phase("communication"):
                self._receive(index, gradient)
        return (None,)

    def _on_product(self, index: int, add: AddGradient) -> bool:
        """Has a layer add its weight's gradient straight to the sum, if that is possible now."""
        if index in self._arrived or not self._parameters[index].requires_grad:
            return False
        self._arrivals += 1
        if is_added := self._placement.reducer.add_in_place(index, add, self._gradient_weight):
            self._arrived.add(index)
            self.reached |= 1 << index
        return is_added

    @property
    def _gradient_weight(self) -> float:
        assert self._weight is not None
        return self._weight / (self._loss_scale * self._sharing.copies)

    def _receive(self, index: int, gradient: Gradient) -> None:
        spec, dense = self._specs[index], gradient.dense
        if dense is not None and (dense.shape, dense.dtype) != (spec.shape, spec.dtype):
            self._placement.start_check()()
            raise ShoalError(
                f"The gradient of {spec.name!r} is {dense.dtype}, and must be {spec.dtype} as "
                "the parameter is. Leave its grad_dtype alone: sums are in fp32 anyway."
            )
        self._arrivals += 1
        self.reached |= 1 << index
        weight = self._gradient_weight
        if self._factor is not None:
            gradient = replace(gradient, factor=self._factor)
        if index not in self._arrived or not self._placement.needs_late_sums:
            self._arrived.add(index)
            self._placement.reducer.add(index, gradient, weight, late=False)
            return
        # A peer may have added to the sum since the first gradient, so this goes to the late sum.
        if is_first := index not in self._late:
            dtype, device = spec.precise_dtype, self._parameters[index].device
            self._late[index] = torch.empty(spec.shape, dtype=dtype, device=device)
        gradient.add_to(self._late[index], weight, is_first)

    def _advance(self, micro_step: int) -> None:
        self.end_micro_step()
        self._placement.reducer.advance(micro_step)

    @_plain_parameters()
    def _check_placeholders(self) -> None:
        for index in self._exposed:
            if (grad := self._parameters[index].grad) is None:
                raise ShoalError(
                    f"The `.grad` of {self._specs[index].name!r} was cleared in the middle of a "
                    "step, but the engine still has that gradient. engine.step() clears "
                    "gradients, and engine.zero_grad() drops them: remove other zero_grad() calls."
                )
            if grad is not self._placeholders[index]:
                raise _grad_was_set(self._specs[index])


@contextmanager
def capture_backward(
    loss: Tensor,
    receivers: Sequence[GradientCapture],
    weight: float,
    factor: Tensor | None,
    loss_scale: float,
) -> Iterator[float | None]:
    """The context of one backward call, whose gradients go to `receivers`.

    Their weight is `weight` times `factor`, if that is given: see `can_take`.

    Any other engine that the graph reaches drops its gradients. Yields the factor to multiply the
    loss by, or None if autograd need not run because the call only keeps pace with other ranks.
    """
    job.state(_BackwardCalls).depth += 1
    try:
        catchers: dict[Node, embedding_rows.Catcher] = {}
        for receiver in receivers:
            if receiver._sharing.check_loss:
                receiver._sharing.check_loss(loss)
            receiver._order.catch_up()
            receiver._called_in, receiver.reached = receiver._order.number, 0
        callbacks = list(filter(None, (each._sharing.before_backward for each in receivers)))
        for callback in callbacks:
            callback()
        on_loss, on_gradients = (weight, 1.0) if callbacks else (1.0, weight)
        sinks: dict[Node, weight_products.Sink] = {}
        for receiver in receivers if on_gradients else ():
            catchers |= receiver._begin(on_gradients, factor, loss_scale)
            sinks |= receiver._find_sinks()
        with ExitStack() as passes:
            for receiver in receivers:
                passes.enter_context(receiver._placement.backward())
            with (
                embedding_rows.catching_lookups(loss, catchers),
                weight_products.sinking(loss, sinks),
            ):
                yield on_loss * loss_scale if on_gradients else None
            for receiver in receivers if on_gradients else ():
                receiver._finish()
    finally:
        job.state(_BackwardCalls).depth -= 1
        for receiver in receivers:
            receiver._clean_up()


class GradPlaceholder(Tensor):
    """A `.grad` without values, so that code which reads or clips it raises a clear error."""

    __torch_function__ = disabled_torch_function

    def __new__(cls, parameter: Tensor) -> "GradPlaceholder":
        return make_wrapper_subclass(
            cls, parameter.shape, dtype=parameter.dtype, device=parameter.device
        )

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        raise ShoalError(
            "`.grad` has no values: the Engine sums gradients over the ranks in its own memory. "
            "Clip with Config(clip_norm=...), read the norm from engine.step().grad_norm, and see "
            "or change a single gradient with parameter.register_hook()."
        )

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "<a gradient that the Engine holds>"


def _find_accumulator(parameter: nn.Parameter) -> Node:
    """Frozen parameters get one too, since they may be unfrozen later."""
    trainable = parameter.requires_grad
    try:
        # The parameter may be resharded.
        with torch.inference_mode(False), torch.enable_grad(), without_subclasses():
            return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(trainable)


def _grad_was_set(spec: ParameterSpec) -> ShoalError:
    return ShoalError(
        f"The `.grad` of {spec.name!r} was set by hand, and the engine does not read it. To give "
        "a parameter the gradient g, call engine.backward((parameter * g).sum())."
    )
