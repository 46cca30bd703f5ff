"""Raises on uses of a model that would mistake one rank's slices for the full weights."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from shoal._utils.autograd_graph import walk
from shoal._utils.torch_internals import SAVE_TO_STATE_DICT, custom_function, own_parameters
from shoal.errors import ShoalError
from shoal.parallel.model_patch import ModelPatch
from shoal.sharding.params.resharded import LinkToParameter


class SliceGuard:
    def __init__(self, patch: ModelPatch) -> None:
        """All slices must be in `patch` already."""
        # Once the engine is made, it returns a parameter's full values, by the parameter's id.
        self.read_full: Callable[[int], Tensor] | None = None
        specs = patch.slice_specs.items()
        self._names = {id(p): patch.name_of(p) for p, spec in specs if spec.by_axis}
        partial_here = [p for p, spec in specs if spec.by_axis or spec.holders]
        self._partial = set(map(id, partial_here))
        for parameter in partial_here:
            patch.set(parameter, "_shoal_slice", _Unpicklable())
        for module in patch.model.modules():
            if not self._partial.isdisjoint(map(id, module.parameters(recurse=False))):
                patch.wrap(module, partial(self._save_full, module), SAVE_TO_STATE_DICT)

    def check_loss(self, loss: Tensor) -> None:
        """In the model's own graph, a collective always lies between a slice and the loss."""
        for node in walk(loss.grad_fn, _is_local) if self._names else ():
            if name := self._names.get(id(getattr(node, "variable", None))):
                raise ShoalError(
                    f"The loss uses {name!r} directly, as a penalty over model.parameters() does, "
                    "but this rank has only a slice of it. Use the optimizer's weight_decay, or "
                    "add the penalty's gradient with parameter.register_hook()."
                )

    def _save_full(
        self, module: nn.Module, save: Callable[..., None], state: Any, prefix: str, keep_vars: bool
    ) -> None:
        save(state, prefix, keep_vars)
        for name, parameter in own_parameters(module).items() if not keep_vars else ():
            if id(parameter) in self._partial:
                full = self.read_full(id(parameter)) if self.read_full else refuse_copy()
                state[prefix + name] = full.to(parameter.device, parameter.dtype)


def _is_local(node: Any) -> bool:
    """Any custom function may be a collective, except the one for stage 3's gathered copies."""
    return custom_function(node) in (None, LinkToParameter)


class _Unpicklable:
    """As an attribute of a parameter, it makes pickling the parameter raise."""

    def __reduce__(self) -> NoReturn:
        refuse_copy()


def refuse_copy() -> NoReturn:
    raise ShoalError(
        "This rank has only slices of the weights. While the engine is open, save "
        "model.state_dict(), or the model itself inside `with engine.gathered():` on all ranks."
    )
