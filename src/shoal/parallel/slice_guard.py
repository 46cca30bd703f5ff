"""Refuses the uses of a split model that would take one rank's slices for the whole weights."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor

from shoal._utils.autograd_graph import operation_of, walk
from shoal._utils.torch_internals import custom_function
from shoal.errors import ShoalError
from shoal.parallel.model_patch import ModelPatch


class Slices:
    def __init__(self, patch: ModelPatch) -> None:
        """For a `patch` that has all its cuts."""
        sliced = [parameter for parameter, division in patch.divisions.items() if division.cuts]
        self._names = {id(parameter): patch.name_of(parameter) for parameter in sliced}
        for parameter in sliced:
            patch.set(parameter, "_shoal_slice", _Unpicklable())
        for module in patch.model.modules():
            if not self._names.keys().isdisjoint(map(id, module.parameters(recurse=False))):
                patch.wrap(module, _without_values, "_save_to_state_dict")

    def check_loss(self, loss: Tensor) -> None:
        """The model's own use of a slice is always behind the collective that completes it."""
        for node in walk(loss.grad_fn, _is_local) if self._names else ():
            if name := self._names.get(id(getattr(node, "variable", None))):
                raise ShoalError(
                    f"The loss uses {name!r} directly, as a penalty over model.parameters() does, "
                    "but this rank has only a slice of it. Use the optimizer's weight_decay, or "
                    "add the penalty's gradient with parameter.register_hook()."
                )


def _is_local(node: Any) -> bool:
    """Any custom function but stage 3's may be a collective."""
    return not custom_function(node) or operation_of(node) == "_Link"


class _Unpicklable:
    """A parameter is pickled with its attributes."""

    def __reduce__(self) -> NoReturn:
        _refuse()


def _without_values(save: Callable[..., None], state: Any, prefix: str, keep_vars: bool) -> None:
    if not keep_vars:
        _refuse()
    save(state, prefix, keep_vars)


def _refuse() -> NoReturn:
    raise ShoalError(
        "This rank has only slices of the weights. Save or read them inside "
        "`with engine.gathered():`, or get them whole with engine.state_dict(). All ranks make "
        "either call."
    )
