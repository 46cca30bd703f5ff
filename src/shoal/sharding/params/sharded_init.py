"""Runs the user's `init` function on a rank that has memory for only its shard of the model.

Every rank runs the whole function, from the same seed. A parameter has full values until `init`
moves on to another unit, and then the rank keeps only its span. If `init` returns to it, the other
elements are *blank* (NaN), so elementwise edits are still right. An edit that reads other elements
either spreads the blanks, which are found afterwards, or branches on them, which raises.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.tensors import has_sentinel, replace_data, sentinel
from shoal._utils.torch_internals import TorchDispatchMode, has_other_references, tree_leaves
from shoal.errors import ConfigError
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.params.resharded import ValueSource, placeholder

INIT_ADVICE = "With sharded weights, init can only overwrite or scale a block that it has finished."


class _BlankGuard(TorchDispatchMode):
    """Rejects operations that would hide a blank, as a comparison does. Arithmetic keeps NaNs."""

    suspect = ""  # The name of the last parameter that was unsharded with blanks.

    def __torch_dispatch__(
        self, function: Any, types: object, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result, name = function(*args, **(kwargs or {})), function.__name__
        if self.suspect and not name.startswith("new_") and "_like" not in name:
            hides = any(word in name for word in ("nan", "fmax", "fmin"))
            hides |= not all(map(_is_floating, tree_leaves(result)))
            if hides and any(_is_floating(x) and has_sentinel(x) for x in tree_leaves(args)):
                raise ConfigError(f"init reads the values of {self.suspect!r}. {INIT_ADVICE}")
        return result


def _is_floating(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class ShardedInit(ValueSource):
    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        specs: Sequence[ParameterSpec],
        spans: Mapping[int, range],
    ) -> None:
        """`spans` are the elements to keep of each meta parameter, by index."""
        super().__init__([parameters[i] for i in spans], [specs[i] for i in spans])
        self._spans = {parameters[index]: span for index, span in spans.items()}
        self._guard = _BlankGuard()  # type: ignore[no-untyped-call]
        self._finished: set[nn.Parameter] = set()
        self._full: dict[nn.Parameter, Tensor] = {}
        self.shards: dict[Tensor, Tensor] = {
            parameter: sentinel((len(s),), parameter.dtype) for parameter, s in self._spans.items()
        }

    @contextmanager
    def active(self) -> Iterator[None]:
        """In this context, the parameters are resharded and not on the meta device."""
        for index, each in enumerate(self._parameters):
            self._reshard(index, placeholder(each.shape, each.dtype, torch.device("cpu")))
        try:
            with self._guard:
                yield
        finally:
            for parameter in list(self._full):
                self._keep_shard(parameter)
            for parameter, kind in zip(self._parameters, self._classes, strict=True):
                parameter.__class__ = kind._ordinary
                replace_data(parameter, torch.empty_like(parameter, device="meta"))

    def unshard(self, parameter: nn.Parameter) -> Tensor:
        spec = self.spec_of(parameter)
        for other, full in list(self._full.items()):
            if self._block_of(other) != self._block_of(parameter) and not has_other_references(
                full
            ):
                self._keep_shard(other)
        if parameter not in self._full:
            if parameter in self._finished:
                self._guard.suspect = spec.name
            span = self._spans[parameter]
            self._full[parameter] = full = sentinel(tuple(parameter.shape), parameter.dtype)
            full.view(-1)[span.start : span.stop] = self.shards[parameter]
        return self._full[parameter].data

    def assign(self, parameter: nn.Parameter, values: Tensor) -> None:
        self.unshard(parameter).copy_(values)

    def _block_of(self, parameter: nn.Parameter) -> str:
        spec = self.spec_of(parameter)
        return spec.name.rpartition(".")[0] if spec.is_absent else spec.block

    def _keep_shard(self, parameter: nn.Parameter) -> None:
        span = self._spans[parameter]
        self._finished.add(parameter)
        self.shards[parameter].copy_(self._full.pop(parameter).view(-1)[span.start : span.stop])
