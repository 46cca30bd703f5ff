"""Raises if an optimizer that no engine manages steps on a gradient from `engine.backward`.

Such a gradient is one rank's, and unweighted. It is recognised by its signs, which clipping keeps.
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
from shoal.engine.optimizer_state import GatheredState
from shoal.errors import ShoalError
from shoal.job import job
from shoal.optim.optimizers import parameters_of
from shoal.sharding.sharded_model import is_in_engine


class _Unmanaged:
    def __init__(self) -> None:
        # The tensors of such optimizers, each with the digest of its gradient from the engine.
        self.tensors = WeakIdKeyDictionary()
        register_optimizer_step_pre_hook(_check_step)


@contextmanager
def tracking_unmanaged(loss: Tensor | None) -> Iterator[None]:
    """Wraps a backward call whose gradient is only a part of the step's.

    Before the first step no optimizer's tensors are known, so the leaves of `loss` are tracked.
    """
    unmanaged = job.state(_Unmanaged).tensors
    for node in walk(loss.grad_fn) if loss is not None else ():
        if (leaf := getattr(node, "variable", None)) is not None and not is_in_engine(leaf):
            unmanaged.setdefault(leaf, None)
    before = [(tensor, _version_of(tensor.grad)) for tensor in unmanaged if tensor.requires_grad]
    yield
    for tensor, earlier in before:
        if _version_of(tensor.grad) != earlier:
            unmanaged[tensor] = digest(tensor.grad.sgn())


def _check_step(optimizer: Optimizer, *_: object) -> None:
    if isinstance(optimizer.state, GatheredState):  # An engine manages it.
        return
    unmanaged = job.state(_Unmanaged).tensors
    params = parameters_of([optimizer])
    tracked = [(tensor.grad, signs) for tensor in params if (signs := unmanaged.get(tensor))]
    for tensor in (each for each in params if not is_in_engine(each)):
        unmanaged[tensor] = None
    if tracked and all(grad is not None and digest(grad.sgn()) == signs for grad, signs in tracked):
        raise ShoalError(
            f"This {type(optimizer).__name__} is about to use a gradient from engine.backward(), "
            "which is not the whole batch's. Give it to the Engine too, as in "
            "Engine(model, [optimizer, other]). Its tensors need not be in the model."
        )


def _version_of(gradient: Tensor | None) -> tuple[int, int] | None:
    return (id(gradient), version(gradient)) if type(gradient) is Tensor else None
