"""The experts of a mixture: tokens are sorted by expert, for two grouped matrix products."""

from typing import Any

import torch
from torch import Tensor

from shoal.kernels.layers import gated_activation
from shoal.kernels.linear import grouped_linear


def gated_experts(
    x: Tensor, choices: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor, activation: str
) -> Tensor:
    """`choices` and `scores` are tokens × k. A choice past the last expert stands for none."""
    experts, order = choices.flatten().sort(stable=True)
    edges = torch.arange(len(down) + 1, dtype=experts.dtype, device=experts.device)
    offsets, places = torch.searchsorted(experts, edges).int(), order.argsort()
    rows = _Permutation.apply(x.repeat_interleave(choices.shape[1], 0), order, places)
    gate, up = grouped_linear(rows, gate_up, offsets).chunk(2, -1)
    results = grouped_linear(gated_activation(gate, up, activation, recompute=True), down, offsets)
    by_token: Tensor = _Permutation.apply(results, places, order).view(*choices.shape, x.shape[1])
    return (by_token * scores[..., None]).sum(1)


class _Permutation(torch.autograd.Function):
    """Indexing whose backward is indexing too. Torch's would zero a tensor, and add to it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(order, inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        order, inverse = ctx.saved_tensors
        return _Permutation.apply(grad, inverse, order), None, None
