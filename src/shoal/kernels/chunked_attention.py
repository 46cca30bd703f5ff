"""Attention of some queries to keys that come in chunks, of which it holds one at a time.

Each chunk gives a result and a log-sum-exp, which are merged as in FlashAttention. Given the merged
ones, a chunk's gradients are exact without the other chunks.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from shoal.kernels import ops, reference
from shoal.kernels.autograd import supports


class ChunkedAttention(NamedTuple):
    """Tensors are batch × tokens × heads × features. `start` is a chunk's first key."""

    ranges: Tensor  # As `reference.attention` takes them.
    scale: float
    softcap: float
    may_fuse: bool

    def forward(
        self, query: Tensor, chunks: Iterable[tuple[int, Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Returns the result and the log-sum-exp. A chunk is its start, keys and values."""
        parts = (self._attend(query, *chunk) for chunk in chunks)
        result, logsumexp = next(parts)
        for part, own in parts:
            total = torch.logaddexp(logsumexp, own)
            result = result.to(total.dtype).mul_(_shares(logsumexp, total))
            result.addcmul_(part, _shares(own, total))
            logsumexp = total
        return result.to(query.dtype), logsumexp

    def backward(
        self,
        grad: Tensor,
        result: Tensor,
        logsumexp: Tensor,
        query: Tensor,
        start: int,
        key: Tensor,
        value: Tensor,
    ) -> tuple[Tensor, ...]:
        """One chunk's share of the query's gradient, and the gradients of its keys and values."""
        if self._fuses(query, key, value):
            settings = self.ranges - start, self.scale, self.softcap
            return ops.attention_backward(grad, result, logsumexp, query, key, value, *settings)
        with torch.enable_grad():
            inputs = [each.detach().requires_grad_() for each in (query, key, value)]
            part, own = self._formula(inputs[0], start, *inputs[1:])
            # The merged result moves towards this chunk's by the chunk's share of the weights.
            part = _shares(own, logsumexp) * (part - result)
        return torch.autograd.grad(part, inputs, grad.to(part.dtype))

    def _attend(
        self, query: Tensor, start: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self._fuses(query, key, value):
            return ops.attention(query, key, value, self.ranges - start, self.scale, self.softcap)
        return self._formula(query, start, key, value)

    def _fuses(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        fits = query.is_cpu or max(key.shape[3], value.shape[3]) <= ops.LARGEST_GPU_HEAD
        return self.may_fuse and fits and supports(query, key, value)

    def _formula(
        self, query: Tensor, start: int, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Tensor]:
        dtype, group = (
            torch.promote_types(query.dtype, torch.float32),
            query.shape[2] // key.shape[2],
        )
        key, value = (each.to(dtype).repeat_interleave(group, 2) for each in (key, value))
        positions = torch.arange(start, start + key.shape[1], device=key.device)
        begin, end = self.ranges[:, None, :, :1], self.ranges[:, None, :, 1:]
        visible = (begin <= positions) & (positions < end)
        sees_any = visible.any(-1, keepdim=True)
        with torch.autocast(query.device.type, enabled=False):
            scores = torch.einsum("bqhf,bkhf->bhqk", query.to(dtype), key) * self.scale
            scores = reference.capped(scores, self.softcap).where(visible | ~sees_any, -torch.inf)
            result = torch.einsum("bhqk,bkhf->bqhf", scores.softmax(-1) * sees_any, value)
        return result, scores.logsumexp(-1).where(sees_any[..., 0], -torch.inf)


def _shares(own: Tensor, total: Tensor) -> Tensor:
    """For each query and head, the share of the weights that some keys have. It may see none."""
    return (own - total.where(total != -torch.inf, 0)).exp().transpose(1, 2)[..., None]
