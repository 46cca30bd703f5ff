"""A number for each token from its logits, without fp32 copies of all the logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shoal.recipes.datasets.encoder import Tokens
from shoal.recipes.datasets.packing import targets_of

_CHUNK_ELEMENTS = {True: 1 << 20, False: 1 << 26}  # By whether they are on the CPU.

Function = Callable[[Tensor, Tensor], Tensor]


def log_probabilities(
    logits: Tensor, sequences: Sequence[Tokens], temperature: float = 1
) -> Tensor:
    """Of the sequences' trained tokens, from `Packer.logits`."""

    def pick(logits: Tensor, targets: Tensor) -> Tensor:
        return -cross_entropy(logits.float() / temperature, targets, reduction="none")

    return map_rows(pick, logits, targets_of(sequences, logits.device))


def map_rows(function: Function, logits: Tensor, others: Tensor) -> Tensor:
    """`function(logits, others)`, which makes a number of each row. `others` get no gradient."""
    return _MapRows.apply(function, logits, others)  # type: ignore[no-any-return, no-untyped-call]


class _MapRows(torch.autograd.Function):
    """A chunk at a time. Forward keeps each row's gradient in place of the logits."""

    @staticmethod
    def forward(ctx: Any, function: Function, logits: Tensor, others: Tensor) -> Tensor:
        slopes = torch.empty_like(logits) if logits.requires_grad else None
        size, values = max(_CHUNK_ELEMENTS[logits.is_cpu] // logits.shape[1], 1), []
        for start in range(0, len(logits), size):
            rows = slice(start, start + size)
            with torch.set_grad_enabled(slopes is not None):
                chunk = logits[rows].detach().requires_grad_(slopes is not None)
                value = function(chunk, others[rows])
                if slopes is not None:
                    (slopes[rows],) = torch.autograd.grad(value.sum(), chunk)
            values.append(value.detach())
        ctx.save_for_backward(slopes)
        return torch.cat(values)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (slopes,) = ctx.saved_tensors
        return None, slopes.mul_(grad[:, None]), None
