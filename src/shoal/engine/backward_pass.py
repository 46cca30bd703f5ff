"""One backward call: checks the loss, runs autograd, and records the loss and its weight."""

import math
from collections.abc import Sequence

from torch import Tensor

from shoal.engine.loss_terms import has_samples
from shoal.engine.loss_weights import Weight, infer_weight
from shoal.errors import ShoalError
from shoal.sharding.grads.capture import GradientCapture, capture_backward
from shoal.sharding.grads.order import MicroBatch, current_micro_batch


class Losses:
    """The losses that one engine has received on this rank since its last step."""

    def __init__(self, gradients: GradientCapture) -> None:
        self.gradients, gradients.on_clear = gradients, self.clear
        self._divisors: set[float] = set()
        self.clear()

    def clear(self) -> None:
        self.terms: list[tuple[Weight, Tensor]] = []  # Each call's weight and loss.
        self.has_samples = False  # Whether any of them depends on samples from the user's loader.
        self._inferred: tuple[MicroBatch, Weight] | None = None  # The latest under `batches`.

    def infer_weight(self, loss: Tensor) -> Weight:
        micro_batch, (latest, previous) = current_micro_batch(), self._inferred or (None, None)
        weight = infer_weight(loss, micro_batch, previous if micro_batch is latest else None)
        if not weight.is_count:  # A divisor that has ever changed is no constant.
            self._divisors |= {weight.value} if len(self._divisors) < 2 else set()
            weight = weight._replace(is_count=len(self._divisors) > 1)
        if micro_batch and weight.sizes and weight.value:
            self._inferred = micro_batch, weight
        return weight

    def add(self, weight: Weight, loss: Tensor) -> None:
        if not (self.has_samples or current_micro_batch()):
            self.has_samples = has_samples(loss.grad_fn)
        self.terms.append((weight, loss.detach().clone()))  # Reading it would wait for a GPU.
        self.gradients.has_loss = True


def check_loss(loss: object, weight: float | None) -> None:
    if weight is not None and not 0 <= weight < math.inf:
        raise ShoalError(f"weight must be finite and not negative, but it is {weight}.")
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ShoalError(f"loss must be a tensor of one element, not {found}. Take its mean.")


def run_backward(
    loss: Tensor, receivers: Sequence[Losses], weight: Weight, scale: float, retain_graph: bool
) -> None:
    captures = [each.gradients for each in receivers]
    with capture_backward(loss, captures, weight.value, scale) as factor:
        if factor is not None:
            (loss if factor == 1 else loss.float() * factor).backward(retain_graph=retain_graph)
    for receiver in receivers if weight.value or weight.sizes else ():
        receiver.add(weight, loss)
