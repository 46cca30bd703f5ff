"""Estimates what modules cost, and cuts a sequence of costs into stages that take equally long."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

from torch import nn

_CHOSEN = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k")


def estimate_cost(module: nn.Module, config: object, needs_backward: bool) -> float:
    """The products for one token, forward and backward. `config` is a Transformers model's."""
    total = 0.0
    for part in module.modules():
        experts = vars(part).get("num_experts")
        for parameter in part.parameters(recurse=False):
            size = 0.0 if isinstance(part, nn.Embedding | nn.EmbeddingBag) else parameter.numel()
            if parameter.ndim == 3 and len(parameter) == experts:
                counts = (getattr(config, name, None) for name in _CHOSEN)
                size *= next((n for n in counts if isinstance(n, int)), experts) / experts
            total += size * (1 + needs_backward + parameter.requires_grad)
    return total


def balance(costs: Sequence[float], stages: int) -> list[int]:
    """Where each stage begins. None is empty, and the slowest is as fast as it can be."""
    sums = [0.0, *accumulate(costs)]

    def cut(limit: float) -> list[int] | None:
        starts = [0]
        for left in reversed(range(stages)):
            start = starts[-1]
            furthest = min(bisect_right(sums, sums[start] + limit) - 1, len(costs) - left)
            if furthest == start:
                return None
            starts.append(furthest)
        return starts[:-1] if starts[-1] == len(costs) else None

    low, high = 0.0, 2 * sums[-1] + 1
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (low, middle) if cut(middle) else (middle, high)
    return _even_out(cut(high) or [], sums)


def _even_out(starts: list[int], sums: list[float]) -> list[int]:
    """Moves cuts back while that brings their two stages closer, which spreads the memory."""
    edges, has_moved = [*starts, len(sums) - 1], True
    while has_moved:
        has_moved = False
        for at in range(1, len(starts)):
            before, cut, after = edges[at - 1 : at + 2]
            if cut - 1 > before and sums[after] - sums[cut - 1] < sums[cut] - sums[before]:
                edges[at], has_moved = cut - 1, True
    return edges[:-1]
