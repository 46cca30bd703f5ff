"""What the fused operators compute, in plain PyTorch.

A layer is fused only if it agrees with one of these. They also give second derivatives.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def rms_norm(x: Tensor, weight: Tensor, eps: float, offset: float) -> Tensor:
    """Gemma's `offset` is 1, and Llama's is 0."""
    wide = _upcast(x)
    normalized = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normalized * (_upcast(weight) + offset)).to(x.dtype)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    return ACTIVATIONS[activation](gate) * up


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`x` is batch × tokens × heads × features. `cos` and `sin` lack the heads.

    They may have fewer features than `x`, whose others pass unchanged, and a batch of one.
    """
    rotated, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    first, second = rotated.chunk(2, -1)
    result = rotated * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    return torch.cat([result.to(x.dtype), rest], -1)


def attention(
    query: Tensor, key: Tensor, value: Tensor, ranges: Tensor, scale: float, softcap: float
) -> Tensor:
    """The inputs and the result are batch × tokens × heads × features, with grouped queries.

    `ranges` is batch × queries × 2: each query sees the keys from its first number up to, but not
    including, its second. That expresses causal masks, padding, packing and sliding windows. A
    query that sees no key gives zeros.
    """
    group = query.shape[2] // key.shape[2]
    keys, values = (_upcast(each).repeat_interleave(group, 2) for each in (key, value))
    scores = capped(torch.einsum("bqhd,bkhd->bhqk", _upcast(query), keys) * scale, softcap)
    positions = torch.arange(key.shape[1], device=key.device)
    visible = ((ranges[..., :1] <= positions) & (positions < ranges[..., 1:]))[:, None]
    weights = scores.masked_fill(~visible, torch.finfo(scores.dtype).min).softmax(-1) * visible
    return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(query.dtype)


def grouped_linear(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    """Group *g* is rows `offsets[g]` up to `offsets[g + 1]`. Rows after the last give zeros."""
    edges = offsets.tolist()
    parts = [x[a:b] @ each.T for (a, b), each in zip(pairwise(edges), weights, strict=True)]
    return torch.cat([*parts, x.new_zeros(len(x) - edges[-1], weights.shape[1])])


def log_probabilities(logits: Tensor, targets: Tensor, scale: float, softcap: float) -> Tensor:
    scores = capped(_upcast(logits) * scale, softcap)
    return scores.log_softmax(-1).gather(1, targets[:, None])[:, 0]


def capped(scores: Tensor, softcap: float) -> Tensor:
    """Soft-capping, as in Gemma 2. A cap of 0 is none."""
    return torch.tanh(scores / softcap) * softcap if softcap else scores


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))
