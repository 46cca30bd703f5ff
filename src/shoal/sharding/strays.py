"""Refuses the step of an optimizer that no engine has, on a gradient from `engine.backward`.

Such a gradient is one rank's, and unweighted. One that the script has changed since, as by an
all-reduce of its own, is the script's business.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shoal.errors import ShoalError
from shoal.optim.optimizers import is_taken_over
from shoal.sharding.tensors import digest

# What such optimizers have stepped, each with the digest of a gradient from the engine.
_strays = WeakIdKeyDictionary()


@contextmanager
def noting_strays() -> Iterator[None]:
    """Wraps a backward call whose gradient is only a part of the step's."""
    _watch_optimizers()
    before = [(tensor, _state_of(tensor.grad)) for tensor in _strays if tensor.requires_grad]
    yield
    for tensor, state in before:
        if _state_of(tensor.grad) != state:
            _strays[tensor] = digest(tensor.grad)


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: object) -> None:
    held = (tensor for group in optimizer.param_groups for tensor in group["params"])
    for tensor in () if is_taken_over(optimizer) else held:
        noted, _strays[tensor] = _strays.get(tensor), None
        if noted and tensor.grad is not None and noted == digest(tensor.grad):
            raise ShoalError(
                f"This {type(optimizer).__name__} is about to use a gradient from "
                "engine.backward(), which is not the whole batch's. Give it to the Engine too, as "
                "in Engine(model, [optimizer, other]). Its tensors need not be in the model."
            )


def _state_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return (id(gradient), gradient._version) if type(gradient) is Tensor else None
