"""Runs the user's `init` function on a rank that has room for only its shard of the model.

Every rank runs all of it, from the same seed. A parameter is whole until the function goes on to
another unit, and then the rank keeps its span. If the function comes back to it, the rest is blank.
So an edit of each element by itself is right. One that reads others leaves blanks, which are found,
or draws a conclusion from them, which is refused.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.tensors import blank, is_blank, replace_data
from shoal._utils.torch_internals import TorchDispatchMode, is_held_elsewhere, tree_leaves
from shoal.errors import ConfigError
from shoal.sharding.params.resharded import placeholder, resharded_classes

FINISHED = "Sharded, init can only overwrite or scale the parameters of a block that it has left."


class _BlankGuard(TorchDispatchMode):
    """Arithmetic passes a NaN on, but a comparison or an index would hide it."""

    suspect = ""

    def __torch_dispatch__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if self.suspect and not name.startswith("new_") and "_like" not in name:
            hides = any(word in name for word in ("nan", "fmax", "fmin"))
            hides |= not all(map(_is_floating, tree_leaves(result)))
            if hides and any(_is_floating(x) and is_blank(x) for x in tree_leaves(args)):
                raise ConfigError(f"init looks at the values of {self.suspect!r}. {FINISHED}")
        return result


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class ShardedInit:
    def __init__(
        self,
        model: nn.Module,
        spans: Mapping[nn.Parameter, range],
        units: Mapping[nn.Parameter, str],
    ) -> None:
        """It stands in for the parameters in `spans`, which are on the meta device."""
        self._model, self._spans = model, spans
        self._units, self._guard = units, _BlankGuard()  # type: ignore[no-untyped-call]
        self._finished: set[nn.Parameter] = set()
        self._wholes: dict[nn.Parameter, Tensor] = {}
        self.kept: dict[Tensor, Tensor] = {
            parameter: blank((len(s),), parameter.dtype) for parameter, s in spans.items()
        }

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        kinds = dict(zip(self._spans, resharded_classes(self, self._spans), strict=True))
        for parameter, kind in kinds.items():
            shape, host = tuple(parameter.shape), torch.device("cpu")
            replace_data(parameter, placeholder(shape, parameter.dtype, host))
            parameter.__class__ = kind
        try:
            with self._guard:
                yield
        finally:
            for parameter in list(self._wholes):
                self._keep(parameter)
            for parameter, kind in kinds.items():
                parameter.__class__ = kind._ordinary
                replace_data(parameter, torch.empty_like(parameter, device="meta"))

    def name_of(self, parameter: nn.Parameter) -> str:
        return next(name for name, each in self._model.named_parameters() if each is parameter)

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        for other, whole in list(self._wholes.items()):
            if self._units[other] != self._units[parameter] and not is_held_elsewhere(whole):
                self._keep(other)
        if parameter not in self._wholes:
            if parameter in self._finished:
                self._guard.suspect = self.name_of(parameter)
            span = self._spans[parameter]
            self._wholes[parameter] = whole = blank(tuple(parameter.shape), parameter.dtype)
            whole.view(-1)[span.start : span.stop] = self.kept[parameter]
        return self._wholes[parameter].data

    def unsharded(self) -> AbstractContextManager[None]:
        return nullcontext()

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.unshard(parameter).copy_(values)

    def _keep(self, parameter: nn.Parameter) -> None:
        span = self._spans[parameter]
        self._finished.add(parameter)
        self.kept[parameter].copy_(self._wholes.pop(parameter).view(-1)[span.start : span.stop])
