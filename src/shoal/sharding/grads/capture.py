"""Takes each gradient from autograd as it is finished, and hands it to the placement."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
from shoal.errors import ShoalError
from shoal.job import job
from shoal.optim.rule import master_dtype
from shoal.sharding.grads import embedding_rows
from shoal.sharding.grads.order import ReductionOrder
from shoal.sharding.layout.buckets import Role, Spec
from shoal.sharding.params.precision import untrainable
from shoal.sharding.placement import Gradient, Placement

_LARGE = 1 << 16  # Elements.


class _Backward:
    depth = 0  # How many calls of `capturing` are under way.


@dataclass(frozen=True)
class LossSharing:
    """How the ranks of a split model share their losses."""

    replicas: int | None = None
    copies: int = 1  # How many ranks of the team have each loss.
    # If given, gradients cross to ranks with other weights, and so must be weighted from the start.
    before_backward: Callable[[], None] | None = None
    check_loss: Callable[[Tensor], None] | None = None


class GradientCapture:
    """One engine's gradients on this rank, between two steps."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[Spec],
        placement: Placement,
        rank: int,
        ranks: int,
        sharing: LossSharing,
        on_micro_step_end: Callable[[int], None],
    ) -> None:
        """`on_micro_step_end` gets the local number of each micro-step that had a backward call."""
        self._sharing, self._on_micro_step_end = sharing, on_micro_step_end
        self._called_in: int | None = None
        self._parameters, self._specs, self._placement = parameters, specs, placement
        self.has_loss = False  # Whether a backward call of this step counts for anything.
        self.on_clear: Callable[[], None] = lambda: None
        self.final: Any = None  # The step's whole gradient, if it has been asked for early.
        self._weight: float | None = None  # Set during a backward call that names this engine.
        self._arrivals, self._loss_scale = 0, 1.0
        self._interrupted = self._warned = False
        self._arrived: set[int] = set()
        self._late: dict[int, Tensor] = {}
        self._lookups: dict[int, list[embedding_rows.Lookup]] = {}
        self._placeholders: dict[int, Tensor] = {}
        self._shown: set[int] = set()
        self._order = ReductionOrder(rank, ranks, sharing.replicas or ranks, self._advance)
        self._hooks: list[RemovableHandle] = []
        self.attach()
        self._tables = [
            index
            for index, spec in enumerate(specs)
            if spec.role.updated and len(spec.shape) == 2
            if spec.size >= embedding_rows.LARGE_TABLE and parameters[index].is_cpu
        ]

    def attach(self) -> None:
        """Hooks each parameter's accumulator. A cast, even one that is undone, makes a new one."""
        self._detach()
        # Autograd keeps an accumulator, with its hooks, only while someone else holds it.
        self._accumulators = {
            index: _find_accumulator(parameter)
            for index, parameter in enumerate(self._parameters)
            if parameter.is_floating_point() or parameter.is_complex()
        }
        self._hooks = [
            node.register_prehook(partial(self._on_gradient, index))
            for index, node in self._accumulators.items()
        ]

    def check_sound(self) -> None:
        """Raises if the step's gradient is not what the user's code takes it to be."""
        if self._interrupted:
            raise ShoalError(
                "A backward call failed midway, so the step's gradient is incomplete. After such "
                "a failure, call engine.zero_grad() on all ranks."
            )
        self._check_placeholders()
        for index, (parameter, spec) in enumerate(zip(self._parameters, self._specs, strict=True)):
            if index not in self._shown and parameter.grad is not None:
                raise _grad_was_set(spec)
            if post_accumulate_hooks(parameter):
                raise ShoalError(
                    f"Parameter {spec.name!r} has a post-accumulate hook, which cannot run as "
                    "gradients are not kept in `.grad`. Use register_hook() instead."
                )

    @property
    def were_cleared(self) -> bool:
        """Whether the user's code has called zero_grad() on the model or its optimizer."""
        return bool(self._shown) and all(self._parameters[i].grad is None for i in self._shown)

    def hide_placeholders(self) -> None:
        while self._shown:
            self._parameters[self._shown.pop()].grad = None

    def end_micro_step(self) -> None:
        while self._late:
            index, total = self._late.popitem()
            self._placement.add(index, Gradient(total), 1.0, late=True)
        self._arrived.clear()
        if self._called_in is not None:
            self._on_micro_step_end(self._called_in)
            self._called_in = None

    def clear(self) -> None:
        """Forgets the step on this rank. The placement must do so too."""
        for parameter in self._parameters:
            parameter.grad = None
        self.final, self.has_loss, self._interrupted = None, False, False
        self.on_clear()
        for record in (self._shown, self._arrived, self._late):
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

    def _begin(self, weight: float, loss_scale: float) -> dict[Node, embedding_rows.Catcher]:
        if self.final:
            raise ShoalError(
                "The gradient has been read or clipped, so no more can be added to it. Take the "
                "step first, or call the optimizer's zero_grad()."
            )
        self._check_placeholders()
        self._weight, self._arrivals, self._loss_scale = weight, 0, loss_scale
        return {
            self._accumulators[index]: partial(self._on_lookup, index)
            for index in self._tables
            if not gradient_hooks(self._parameters[index])  # These must see the whole gradient.
        }

    def _finish(self) -> None:
        assert self._weight is not None
        for index in list(self._lookups):
            self._on_gradient(index, (None,))
        self._weight = None
        for index in self._arrived - self._shown:
            parameter = self._parameters[index]
            if parameter.grad is not None:
                continue  # `check_sound` reports it.
            if index not in self._placeholders:
                self._placeholders[index] = GradPlaceholder(parameter)
            parameter.grad = self._placeholders[index]
            self._shown.add(index)
        self._order.end_backward()

    def _abandon(self) -> None:
        self._interrupted |= self._weight is not None and self._arrivals > 0
        self._weight = None
        self._lookups.clear()

    def _on_lookup(self, index: int, lookup: embedding_rows.Lookup) -> None:
        self._lookups.setdefault(index, []).append(lookup)

    def _on_gradient(self, index: int, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        parameter, spec = self._parameters[index], self._specs[index]
        if not job.state(_Backward).depth:
            raise ShoalError(
                f"loss.backward() reached {spec.name!r}, which belongs to an Engine. Call "
                "engine.backward(loss), or shoal.backward(loss, engines) for several."
            )
        lookups = self._lookups.pop(index, [])
        wanted = self._weight is not None and parameter.requires_grad and spec.size > 0
        if wanted and spec.role is Role.UNTRAINABLE:
            raise untrainable(spec.name, spec.dtype)
        if wanted and spec.role is Role.FIXED and gradients[0] is not None and not self._warned:
            self._warned = True
            warnings.warn(
                f"{spec.name!r} requires a gradient, but is in none of the Engine's optimizers, so "
                "it is never updated. Freeze it, or give the Engine a list of all optimizers.",
                stacklevel=1,
            )
        if wanted and spec.role.updated and (lookups or gradients[0] is not None):
            if spec.size >= _LARGE:  # Or each would leave a gap that the next cannot use.
                _native.merge_slivers()
            gradient = embedding_rows.combine(gradients[0], lookups)
            with phase("communication"):
                self._receive(index, gradient)
        return (None,)

    def _receive(self, index: int, gradient: Gradient) -> None:
        assert self._weight is not None
        spec, sample = self._specs[index], gradient.dense
        if sample is not None and (sample.shape, sample.dtype) != (spec.shape, spec.dtype):
            self._placement.check_intact()
            raise ShoalError(
                f"The gradient of {spec.name!r} is {sample.dtype}, and must be {spec.dtype} as "
                "the parameter is. Leave its grad_dtype alone: sums are in fp32 anyway."
            )
        self._arrivals += 1
        weight = self._weight / (self._loss_scale * self._sharing.copies)
        if index not in self._arrived or self._placement.takes_repeats:
            self._arrived.add(index)
            self._placement.add(index, gradient, weight, late=False)
            return
        # A peer may have added to the sum since, so these go in after everyone's first.
        if fresh := index not in self._late:
            wide, device = master_dtype(spec.dtype), self._parameters[index].device
            self._late[index] = torch.empty(spec.shape, dtype=wide, device=device)
        gradient.add_to(self._late[index], weight, fresh)

    def _advance(self, micro_step: int) -> None:
        self.end_micro_step()
        self._placement.advance(micro_step)

    def _check_placeholders(self) -> None:
        for index in self._shown:
            if (grad := self._parameters[index].grad) is None:
                raise ShoalError(
                    f"The `.grad` of {self._specs[index].name!r} was cleared in the middle of a "
                    "step, but the engine still has that gradient. engine.step() clears "
                    "gradients, and engine.zero_grad() drops them: remove other zero_grad() calls."
                )
            if grad is not self._placeholders[index]:
                raise _grad_was_set(self._specs[index])


@contextmanager
def capturing(
    loss: Tensor, receivers: Sequence[GradientCapture], weight: float, loss_scale: float
) -> Iterator[float | None]:
    """Begins and ends one backward call, whose gradients go to `receivers`.

    Any other engine that the graph reaches drops its part. It gives the factor by which to multiply
    the loss, or None if autograd need not run, as the call only keeps pace with the other ranks.
    """
    job.state(_Backward).depth += 1
    try:
        catchers: dict[Node, embedding_rows.Catcher] = {}
        for receiver in receivers:
            if receiver._sharing.check_loss:
                receiver._sharing.check_loss(loss)
            receiver._order.follow()
            receiver._called_in = receiver._order.number
        announcements = list(filter(None, (each._sharing.before_backward for each in receivers)))
        for announce in announcements:
            announce()
        on_loss, on_gradients = (weight, 1.0) if announcements else (1.0, weight)
        for receiver in receivers if on_gradients else ():
            catchers |= receiver._begin(on_gradients, loss_scale)
        with ExitStack() as passes:
            for receiver in receivers:
                passes.enter_context(receiver._placement.backward())
            with embedding_rows.catching_lookups(loss, catchers):
                yield on_loss * loss_scale if on_gradients else None
            for receiver in receivers if on_gradients else ():
                receiver._finish()
    finally:
        job.state(_Backward).depth -= 1
        for receiver in receivers:
            receiver._abandon()


class GradPlaceholder(Tensor):
    """Stands in `.grad`, so that code which reads or clips gradients there fails and says why."""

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
    """Frozen parameters get one too, since they may thaw."""
    trainable = parameter.requires_grad
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            without_subclasses(),  # It may be released.
        ):
            return get_gradient_edge(parameter.requires_grad_()).node
    finally:
        parameter.requires_grad_(trainable)


def _grad_was_set(spec: Spec) -> ShoalError:
    return ShoalError(
        f"The `.grad` of {spec.name!r} was set by hand, and the engine does not read it. To give "
        "a parameter the gradient g, call engine.backward((parameter * g).sum())."
    )
