"""One backward call: checks the loss, runs autograd, and records the loss and its weight."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.comm.control.values import as_number
from shoal.engine.loss_terms import has_samples
from shoal.engine.loss_weights import Weight, infer_weight
from shoal.errors import ShoalError
from shoal.sharding.grads.capture import GradientCapture, capture_backward
from shoal.sharding.grads.order import MicroBatch, current_micro_batch
from shoal.system.transfers import Download


class ReadLosses(NamedTuple):
    terms: list[tuple[Weight, float]]  # Each backward call's weight and loss.
    weighted: int = 0  # A bit for each parameter that a call with some weight has reached.
    # Whether others were reached too, by calls that ran before their weight was known to be 0.
    has_unweighted: bool = False


class Losses:
    """The losses that one engine has received on this rank since its last step."""

    def __init__(self, gradients: GradientCapture) -> None:
        self.gradients = gradients
        self._divisors: set[float] = set()
        self.clear()

    def clear(self) -> None:
        self.calls: list[tuple[Weight, Tensor, int]] = []  # With the parameters that each reached.
        self.plain_calls = 0  # How many of them came from `loss.backward()`.
        self.has_samples = False  # Whether any of them depends on samples from the user's loader.
        self._inferred: tuple[MicroBatch, Weight] | None = None  # The latest under `batches`.

    def infer_weight(self, loss: Tensor, micro_batch: MicroBatch | None) -> Weight:
        latest, previous = self._inferred or (None, None)
        weight = infer_weight(loss, micro_batch, previous if micro_batch is latest else None)
        if not weight.is_count:  # A divisor that has ever changed is no constant.
            self._divisors |= {weight.value} if len(self._divisors) < 2 else set()
            weight = weight._replace(is_count=len(self._divisors) > 1)
        if micro_batch and weight.sizes and weight.value:
            self._inferred = micro_batch, weight
        return weight

    def start_reading(self) -> Callable[[], ReadLosses]:
        """The result raises if a weight turns out to be invalid."""
        started = [
            (each, Download(loss), None if each.unread is None else Download(each.unread), reached)
            for each, loss, reached in self.calls
        ]

        def finish() -> ReadLosses:
            terms, masks = [], [0, 0]
            for given, loss, count, reached in started:
                weight = given.times(count.get().item()) if count else given
                masks[bool(check_weight(weight.value))] |= reached
                if weight.counts:
                    terms.append((weight, loss.get().item()))
            return ReadLosses(terms, masks[True], bool(masks[False] & ~masks[True]))

        return finish

    def add(
        self, weight: Weight, loss: Tensor, is_plain: bool = False, reached: int | None = None
    ) -> None:
        """`reached` is by default that of the last backward call."""
        self.plain_calls += is_plain
        if not (self.has_samples or current_micro_batch()):
            self.has_samples = has_samples(loss.grad_fn)
        # Reading the loss would wait for a GPU.
        reached = self.gradients.reached if reached is None else reached
        self.calls.append((weight, loss.detach().clone(), reached))
        self.gradients.has_loss = True


def given_weight(weight: float | Tensor) -> Weight:
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return Weight(1.0, unread=weight.detach().reshape(()).clone())
    return Weight(check_weight(as_number("weight must be one number", weight)))


def check_weight(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise ShoalError(f"weight must be finite and not negative, but it is {weight}.")
    return weight


def choose_weight(
    losses: Losses, loss: Tensor, micro_batch: MicroBatch | None, takes_mean: bool
) -> Weight:
    """For a sum it is 1, or 0 if the loss is a mean over nothing."""
    inferred = losses.infer_weight(loss, micro_batch)
    if takes_mean:
        return inferred
    return Weight(
        float(inferred.value > 0), unread=None if inferred.unread is None else inferred.unread > 0
    )


def check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ShoalError(f"loss must be a tensor of one element, not {found}. Take its mean.")


def run_backward(
    loss: Tensor, receivers: Sequence[Losses], weight: Weight, scale: float, retain_graph: bool
) -> None:
    captures = [each.gradients for each in receivers]
    weight = readable_weight(weight, captures)
    propagate(loss, captures, weight, scale, retain_graph)
    for receiver in receivers if weight.counts else ():
        receiver.add(weight, loss)


def readable_weight(weight: Weight, captures: Sequence[GradientCapture]) -> Weight:
    """Reads its count from the device, unless all can leave it there."""
    if weight.unread is not None and not all(each.can_take(weight.unread) for each in captures):
        weight = weight.read()
        check_weight(weight.value)
    return weight


def propagate(
    loss: Tensor | None,
    captures: Sequence[GradientCapture],
    weight: Weight,
    scale: float,
    retain_graph: bool,
    around_autograd: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> None:
    """With no loss, it only keeps pace with other ranks."""
    unread = weight.unread
    if unread is not None:
        unread = unread.to(torch.promote_types(unread.dtype, torch.float32))
    with capture_backward(loss, captures, weight.value, unread, scale) as factor, around_autograd():
        if factor is not None and loss is not None:
            (loss if factor == 1 else loss.float() * factor).backward(retain_graph=retain_graph)
