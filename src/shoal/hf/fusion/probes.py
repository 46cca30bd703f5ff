"""Checks that a layer computes a formula, on random inputs in fp64."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import without_dispatch_modes

# Small inputs show an epsilon, and large ones a clamp or a cap.
_SCALES = (1e-3, 1.0, 1e3)
_TOLERANCE = 1e-5  # Some layers compute in fp32 whatever they are given.


@contextmanager
def isolated() -> Iterator[None]:
    """Keeps the script's modes from a probe, whose verdict is kept, and the probe from its RNG."""
    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
    ):
        yield


def agrees(
    theirs: Callable[..., Any],
    ours: Callable[..., Any],
    shapes: Sequence[Sequence[int]],
    scales: Sequence[float] = _SCALES,
) -> bool:
    """Whether two functions of tensors with these shapes have equal results and gradients.

    Call it, and make whatever the functions use, inside `isolated`.
    """
    generator = torch.Generator().manual_seed(0)

    def draw(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    for scale in scales:
        inputs = [draw(shapes[0]) * scale, *map(draw, shapes[1:])]
        expected = ours(*(each.requires_grad_() for each in inputs))
        grad = draw(expected.shape)
        try:
            found = theirs(*inputs)
            ours_all, theirs_all = (
                [result, *torch.autograd.grad(result, inputs, grad, materialize_grads=True)]
                for result in (expected, found)
            )
        except Exception:  # Whatever it raised, it is not the layer that we took it for.
            return False
        if found.shape != expected.shape or not all(map(_is_close, ours_all, theirs_all)):
            return False
    return True


def call_with(module: nn.Module, attributes: dict[str, Any], *inputs: Any) -> Any:
    """Runs the class's `forward` with other attributes, and leaves the module as it is.

    It runs in both modes and adds the results, so dropout or any other difference shows.
    """
    clone = copy.copy(module)
    vars(clone).update(attributes)  # These hide parameters and children of the same names.
    results = []
    for clone.training in (False, True):
        results.append(type(module).forward(clone, *inputs))
    return (results[0] + results[1]) / 2


def _is_close(expected: Tensor, found: Tensor) -> bool:
    return bool((found - expected).norm() <= _TOLERANCE * expected.norm())
