"""Refuses the step of an optimizer that no engine has, on a gradient from `engine.backward`.

Such a gradient is one rank's, and unweighted. It is known by its signs, which clipping leaves.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shoal._utils.autograd_graph import walk
from shoal._utils.tensors import digest
from shoal._utils.torch_internals import version
from shoal.errors import ShoalError
from shoal.job import job
from shoal.optim.optimizers import is_taken_over
from shoal.sharding.sharded_model import is_taken


class _Unmanaged:
    def __init__(self) -> None:
        # What such optimizers have stepped, each with the digest of a gradient from the engine.
        self.tensors = WeakIdKeyDictionary()
        register_optimizer_step_pre_hook(_check)


@contextmanager
def noting_unmanaged(loss: Tensor | None) -> Iterator[None]:
    """Wraps a backward call whose gradient is only a part of the step's.

    Before a run's first step no optimizer has shown its tensors, so those of `loss` are taken.
    """
    unmanaged = job.state(_Unmanaged).tensors
    for node in walk(loss.grad_fn) if loss is not None else ():
        if (leaf := getattr(node, "variable", None)) is not None and not is_taken(leaf):
            unmanaged.setdefault(leaf, None)
    before = [(tensor, _state_of(tensor.grad)) for tensor in unmanaged if tensor.requires_grad]
    yield
    for tensor, state in before:
        if _state_of(tensor.grad) != state:
            unmanaged[tensor] = digest(tensor.grad.sgn())


def _check(optimizer: Optimizer, *_: object) -> None:
    if is_taken_over(optimizer):
        return
    unmanaged = job.state(_Unmanaged).tensors
    held = [tensor for group in optimizer.param_groups for tensor in group["params"]]
    noted = [(tensor.grad, signs) for tensor in held if (signs := unmanaged.get(tensor))]
    for tensor in held:
        unmanaged[tensor] = None
    if noted and all(grad is not None and digest(grad.sgn()) == signs for grad, signs in noted):
        raise ShoalError(
            f"This {type(optimizer).__name__} is about to use a gradient from engine.backward(), "
            "which is not the whole batch's. Give it to the Engine too, as in "
            "Engine(model, [optimizer, other]). Its tensors need not be in the model."
        )


def _state_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return (id(gradient), version(gradient)) if type(gradient) is Tensor else None
