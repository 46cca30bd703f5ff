"""The changes that split a model. They are listed first, so that a refusal leaves it as it was."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shoal.errors import ConfigError
from shoal.sharding.layout.slices import Slicing

_ABSENT = object()


class Overlay:
    """An object with some attributes replaced."""

    def __init__(self, base: Any, **changes: Any) -> None:
        vars(self).update(changes, _base=base)

    def __getattr__(self, name: str) -> Any:
        if name == "_base":
            raise AttributeError(name)
        return getattr(self._base, name)


@dataclass
class Division:
    """How one parameter is split. By axis, a dimension and each rank's runs of it."""

    cuts: dict[str, tuple[int, list[tuple[range, ...]]]] = field(default_factory=dict)
    is_partial: bool = False  # It is whole, and each tensor rank has a part of its gradient.

    def slicing(self, shape: tuple[int, ...], **ranks: int) -> Slicing:
        slicing = Slicing.whole(shape)
        for axis, (dimension, runs) in self.cuts.items():
            slicing = slicing.cut(dimension, runs[ranks[axis]])
        return slicing


class ModelPatch:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.divisions: dict[nn.Parameter, Division] = {}
        self._changes: list[tuple[Any, str, Callable[[Any], Any]]] = []
        self._undo: list[tuple[Any, str, Any]] = []
        self._names: dict[nn.Parameter, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self._names.setdefault(parameter, []).append(name)

    def is_tied(self, parameter: nn.Parameter) -> bool:
        return len(self._names[parameter]) > 1

    def name_of(self, parameter: Any) -> str:
        return self._names.get(parameter, [""])[0]

    def is_in_tensor_plan(self, parameter: Any) -> bool:
        division = self.divisions.get(parameter, Division())
        return division.is_partial or "tensor" in division.cuts

    def cut(self, parameter: Any, axis: str, dimension: int, runs: list[tuple[range, ...]]) -> None:
        if self.is_tied(parameter):
            raise ConfigError(
                f"{' and '.join(map(repr, self._names[parameter][:2]))} are one weight, so it "
                'cannot be split. Untie them, or give their modules the style "replicate".'
            )
        self.divisions.setdefault(parameter, Division()).cuts[axis] = dimension, runs

    def mark_partial(self, parameter: Any) -> None:
        self.divisions.setdefault(parameter, Division()).is_partial = True

    def set(self, module: nn.Module | nn.Parameter, name: str, value: Any) -> None:
        self._changes.append((module, name, lambda _: value))

    def overlay_config(self, module: nn.Module, **changes: Any) -> None:
        self._changes.append((module, "config", lambda config: Overlay(config, **changes)))

    def wrap(self, module: nn.Module, wrapper: Callable[..., Any], method: str = "forward") -> None:
        """`wrapper` gets the forward so far, and then its arguments. PEFT bypasses hooks."""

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
