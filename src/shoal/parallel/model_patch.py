"""The edits that parallelise a model. They are recorded first, so a refusal changes nothing."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shoal.errors import ConfigError
from shoal.optim.wrapper import OptimizerWrapper
from shoal.sharding.model_scan import name_parameters

_ABSENT = object()


class AttributeProxy:
    """Forwards attribute reads to `base`, except for the given overrides."""

    def __init__(self, base: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _base=base)

    def __getattr__(self, name: str) -> Any:
        if name == "_base":
            raise AttributeError(name)
        return getattr(self._base, name)


@dataclass
class SliceSpec:
    """How a parameter is sliced: for each mesh axis, a dim and each rank's ranges of it."""

    by_axis: dict[str, tuple[int, list[tuple[range, ...]]]] = field(default_factory=dict)
    has_partial_grad: bool = False  # It is replicated, and its gradient needs an all-reduce.
    # Along the pipeline and expert axes, the ranks that have it. The others have nothing.
    holders: dict[str, Sequence[int]] = field(default_factory=dict)


class ModelPatch:
    def __init__(
        self,
        model: nn.Module,
        wrappers: Sequence[OptimizerWrapper] = (),
        is_pipelined: bool = False,
    ) -> None:
        self.model, self.is_pipelined = model, is_pipelined
        self.slice_specs: dict[nn.Parameter, SliceSpec] = {}
        self.origins: dict[nn.Module, dict[str, int]] = {}  # See `start_from`.
        self._changes: list[tuple[Any, str, Callable[[Any], Any]]] = []
        self._undo: list[tuple[Any, str, Any]] = []
        self._names = name_parameters(model, wrappers)
        self.parameters = list(self._names)

    def is_tied(self, parameter: nn.Parameter) -> bool:
        return len(self._names[parameter]) > 1

    def name_of(self, parameter: Any) -> str:
        return self._names.get(parameter, [""])[0]

    def is_in_tensor_plan(self, parameter: Any) -> bool:
        slice_spec = self.slice_specs.get(parameter, SliceSpec())
        return slice_spec.has_partial_grad or "tensor" in slice_spec.by_axis

    def slice(self, parameter: Any, axis: str, dim: int, ranges: list[tuple[range, ...]]) -> None:
        if self.is_tied(parameter):
            raise ConfigError(
                f"{' and '.join(map(repr, self._names[parameter][:2]))} are a tied weight, which "
                'cannot be sliced. Untie them, or give their modules the style "replicate".'
            )
        self.slice_specs.setdefault(parameter, SliceSpec()).by_axis[axis] = dim, ranges

    def place(self, parameter: Any, holders: Sequence[int], axis: str = "pipeline") -> None:
        self.slice_specs.setdefault(parameter, SliceSpec()).holders[axis] = holders

    def start_from(self, modules: Iterable[nn.Module], axis: str, rank: int) -> None:
        """Their tensors start from the values that this holder has built, and not from rank 0's."""
        for module in modules:
            self.origins.setdefault(module, {}).setdefault(axis, rank)

    def mark_partial_grad(self, parameter: Any) -> None:
        self.slice_specs.setdefault(parameter, SliceSpec()).has_partial_grad = True

    def set(self, module: nn.Module | nn.Parameter, name: str, value: Any) -> None:
        self._changes.append((module, name, lambda _: value))

    def override_config(self, module: nn.Module, **overrides: Any) -> None:
        self._changes.append((module, "config", lambda config: AttributeProxy(config, **overrides)))

    def wrap(self, module: nn.Module, wrapper: Callable[..., Any], method: str = "forward") -> None:
        """`wrapper` gets the method and then its arguments. A hook would not do: PEFT skips it."""

        def make(forward: Any) -> Any:
            return functools.update_wrapper(functools.partial(wrapper, forward), forward)

        self._changes.append((module, method, make))

    def apply(self) -> None:
        for module, name, make in self._changes:
            self._undo.append((module, name, vars(module).get(name, _ABSENT)))
            vars(module)[name] = make(getattr(module, name, None))

    def revert(self) -> None:
        while self._undo:
            module, name, value = self._undo.pop()
            vars(module)[name] = value
            if value is _ABSENT:
                del vars(module)[name]
