"""A language model's head and its cross-entropy, without the matrix of all logits.

Only labelled tokens are computed, a chunk at a time. Keeping the logits for backward would cost
their memory, and making them again a third more arithmetic. So forward computes the gradients too,
as Liger Kernel does (Hsu et al., 2024), and backward only scales them.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shoal.kernels import ops, reference
from shoal.kernels.autograd import differentiate, needs_formula
from shoal.system.transfers import upload

# The fewest with which its products run at full speed. A chunk has less than twice as many.
CHUNK_ROWS = {"cpu": 256, "cuda": 2048}


class Head(NamedTuple):
    """Its logits are `capped(scale * linear(hidden, weight, bias), softcap)`."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    softcap: float = 0.0


def linear_cross_entropy(
    hidden: Tensor, head: Head, targets: Tensor, ignore_index: int, divisor: Any = None
) -> Tensor:
    """The mean loss over the rows of `hidden` with a label, or their sum divided by `divisor`.

    The targets may be on the CPU, and it then does not wait for an accelerator.
    """
    is_labelled = targets != ignore_index
    expected = expect_gradient(is_labelled, divisor)
    log_probs = target_log_probabilities(hidden, head, targets, is_labelled, expected)
    return labelled_loss(log_probs, upload(is_labelled, hidden.device), divisor)


def expect_gradient(is_labelled: Tensor, divisor: Any) -> float:
    """That which `labelled_loss` gives each labelled row."""
    # An accelerator rescales the gradients anyway, and to read its divisor would stall it.
    is_known = divisor is not None and getattr(divisor, "is_cpu", True)
    return (-1 / torch.tensor(float((divisor if is_known else is_labelled.sum()) or 1))).item()


def target_log_probabilities(
    hidden: Tensor, head: Head, targets: Tensor, is_labelled: Tensor, expected: float
) -> Tensor:
    """0 for a row with no label. The others must all get one gradient, at best `expected`."""
    rows = is_labelled.nonzero()[:, 0]
    labels, classes = targets[rows], len(head.weight)
    if len(invalid := labels[(labels < 0) | (labels >= classes)]):
        raise IndexError(f"Target {int(invalid[0])} is out of bounds.")  # In torch's words.
    wanted = [
        torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, *head[:2])
    ]
    rows, labels = (upload(x, hidden.device) for x in (rows, labels))
    log_probs: Tensor = _LogProbabilities.apply(hidden[rows], *head, labels, expected, wanted)
    return log_probs.new_zeros(len(targets)).index_copy(0, rows, log_probs)


def labelled_loss(log_probs: Tensor, is_labelled: Tensor, divisor: Any) -> Tensor:
    """Its graph ends in torch's own loss, from which the engine reads the count of labels."""
    targets, reduction = is_labelled.long() - 1, "mean" if divisor is None else "sum"
    loss = functional.nll_loss(log_probs[:, None], targets, ignore_index=-1, reduction=reduction)
    return loss if divisor is None else loss / divisor


class _LogProbabilities(torch.autograd.Function):
    """All of its results must get the same gradient. If that is `expected`, backward is free."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        softcap: float,
        labels: Tensor,
        expected: float,
        wanted: list[bool],
    ) -> Tensor:
        grads = grad_hidden, grad_weight, grad_bias = [
            ops.empty(x.new_empty(0, dtype=torch.float32), *x.shape) if is_wanted else None
            for x, is_wanted in zip((hidden, weight, weight[:, 0]), wanted, strict=True)
        ]
        count, parts = max(1, len(hidden) // CHUNK_ROWS[hidden.device.type]), []
        for chunk in range(count):
            rows = slice(chunk * len(hidden) // count, (chunk + 1) * len(hidden) // count)
            logits = ops.matmul(hidden[rows], weight.T, bias)
            parts.append(ops.cross_entropy_(logits, labels[rows], scale, softcap, any(wanted)))
            if grad_hidden is not None:
                ops.addmm_(grad_hidden[rows], logits, weight, expected, True, False)
            if grad_weight is not None:
                ops.addmm_(grad_weight, logits.T, hidden[rows], expected, chunk == 0, False)
            if grad_bias is not None:
                sums = logits.sum(0, dtype=torch.float32) * expected
                grad_bias.add_(sums) if chunk else grad_bias.copy_(sums)
            del logits
        ctx.save_for_backward(hidden, weight, bias, labels, *grads)
        ctx.settings, ctx.expected = (scale, softcap), expected
        return torch.cat(parts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, bias, labels, *grads = ctx.saved_tensors
        if needs_formula(grad):
            inputs = hidden, weight, bias, *ctx.settings, labels
            return differentiate(_formula, inputs, ctx.needs_input_grad, grad)
        factor = grad[:1].sum() / ctx.expected
        is_one = factor.is_cpu and factor == 1  # To read it from a GPU would mean waiting.

        def scaled(x: Tensor) -> Tensor:
            if is_one:
                return x.to(hidden.dtype)
            return torch.mul(x, factor, out=torch.empty_like(x, dtype=hidden.dtype))

        return *(x if x is None else scaled(x) for x in grads), *[None] * 5


def _formula(
    hidden: Tensor, weight: Tensor, bias: Tensor, scale: float, softcap: float, labels: Tensor
) -> Tensor:
    logits = functional.linear(hidden, weight, bias)
    return reference.log_probabilities(logits, labels, scale, softcap)
