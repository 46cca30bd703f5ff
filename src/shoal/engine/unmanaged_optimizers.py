"""Refuses the step of an optimizer that no engine has, on a gradient from `engine.backward`.

Such a gradient is one rank's, and unweighted. It is known by its signs, which clipping leaves.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.autograd_graph import walk
from shoal._utils.tensors import digest
from shoal._utils.torch_internals import version
from shoal.errors import ShoalError
from shoal.optim.optimizers import is_taken_over
from shoal.sharding.sharded_model import is_taken

# What such optimizers have stepped, each with the digest of a gradient from the engine.
_strays = WeakIdKeyDictionary()


@contextmanager
def noting_unmanaged(loss: Tensor | None) -> Iterator[None]:
    """Wraps a backward call whose gradient is only a part of the step's.

    Before a run's first step no optimizer has shown its tensors, so those of `loss` are taken.
    """
    _watch_optimizers()
    for node in walk(loss.grad_fn) if loss is not None else ():
        if (leaf := getattr(node, "variable", None)) is not None and not is_taken(leaf):
            _strays.setdefault(leaf, None)
    before = [(tensor, _state_of(tensor.grad)) for tensor in _strays if tensor.requires_grad]
    yield
    for tensor, state in before:
        if _state_of(tensor.grad) != state:
            _strays[tensor] = digest(tensor.grad.sgn())


@cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check)


def _check(optimizer: Optimizer, *_: object) -> None:
    if is_taken_over(optimizer):
        return
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    noted = [(tensor.grad, signs) for tensor in held if (signs := _strays.get(tensor))]
    for tensor in held:
        _strays[tensor] = None
    if noted and all(grad is not None and digest(grad.sgn()) == signs for grad, signs in noted):
        raise ShoalError(
            f"This {type(optimizer).__name__} is about to use a gradient from engine.backward(), "
            "which is not the whole batch's. Give it to the Engine too, as in "
            "Engine(model, [optimizer, other]). Its tensors need not be in the model."
        )


def _state_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return (id(gradient), version(gradient)) if type(gradient) is Tensor else None
