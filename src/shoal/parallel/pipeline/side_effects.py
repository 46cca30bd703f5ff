"""What a module does besides returning a result, so that a stage that skips it can do the same.

That is how auxiliary losses usually leave a block: in a container that it was given, in one of
its attributes, or in the outputs that Transformers collects. `escapes.py` finds any other way.
"""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from shoal.errors import ShoalError
from shoal.parallel.pipeline import structure

Convert = Callable[[Any], Any]

_REGISTRIES = "_parameters", "_buffers", "_modules"


def collected_outputs() -> list[Any]:
    """The lists to which Transformers' hooks add hidden states and router logits."""
    library = sys.modules.get("transformers.utils.output_capturing")
    collected = library and library._active_collector.get()
    return list(collected.values()) if collected else []


class Snapshot:
    """Made before the call. `operands` are all that the call can reach, in one order everywhere."""

    def __init__(self, module: nn.Module, operands: list[Any]) -> None:
        self._modules, self._operands = list(module.modules()), operands
        self._attributes = [dict(vars(each)) for each in self._modules]
        self._items = {
            at: _items(each)
            for at, each in enumerate(operands)
            if isinstance(each, list | MutableMapping)
        }
        self._fields = {
            at: dict(fields)
            for at, each in enumerate(operands)
            if (fields := structure.fields_of(each)) and at not in self._items
        }
        self._contents = {
            id(value): _items(value)
            for attributes in self._attributes
            for name, value in attributes.items()
            if type(value) in (list, dict) and name not in _REGISTRIES
        }
        self._cached = self._read_caches()

    def changes(self, encode: Convert) -> Iterator[list[Any]]:
        for at, before in self._items.items():
            if _has_changed(container := self._operands[at], before):
                kind = list if isinstance(container, list) else dict
                yield ["items", at, encode(kind(container))]
        for at, fields in self._fields.items():
            for name, field in fields.items():
                if (value := getattr(self._operands[at], name)) is not field:
                    yield ["field", at, name, encode(value)]
        for at, (module, old) in enumerate(zip(self._modules, self._attributes, strict=True)):
            for name, value in vars(module).items():
                held = self._contents.get(id(value))
                is_new = value is not old.get(name) or (
                    held is not None and _has_changed(value, held)
                )
                if is_new and (type(value) is float or _has_tensor(value)):
                    yield ["attribute", at, name, encode(value)]
        for place, (length, rows, has_state) in self._read_caches().items():
            if (added := length - self._cached.get(place, [0])[0]) or has_state:
                yield ["cache", *place, added, rows, has_state]

    def _read_caches(self) -> dict[tuple[int, int], tuple[int, int, bool]]:
        """The length, the rows and whether there is recurrent state, of this module's layers."""
        found = {}
        for at, operand in enumerate(self._operands):
            if (cache := as_cache(operand)) is None:
                continue
            known = {each.get("layer_idx") for each in self._attributes} - {None}
            for index, layer in enumerate(cache.layers):
                if index in known or not known:
                    keys, state = getattr(layer, "keys", None), _recurrent_flags(layer)
                    length = int(layer.get_seq_length()) if keys is not None or state else 0
                    rows = 0 if keys is None else len(keys)
                    found[at, index] = length, rows, any(state.values())
        return found


class Replay:
    """Repeats the changes of one pass's modules."""

    def __init__(self) -> None:
        self._replaced: list[tuple[dict[str, Any], str, Any, Any]] = []
        self._hollow: list[tuple[nn.Module, Any]] = []  # Caches that lack a module's keys.

    def apply(
        self, change: list[Any], module: nn.Module, operands: list[Any], decode: Convert, ours: bool
    ) -> None:
        """If the module is `ours`, this rank has run it, and perhaps later micro-batches since."""
        match change:
            case ["items", at, encoded]:
                container, contents = operands[at], decode(encoded)
                container.clear()
                (container.extend if isinstance(container, list) else container.update)(contents)
            case ["field", at, name, encoded]:
                setattr(operands[at], name, decode(encoded))
            case ["attribute", at, name, encoded]:
                attributes, value = vars(list(module.modules())[at]), decode(encoded)
                self._replaced += [(attributes, name, attributes.get(name), value)] * ours
                attributes[name] = value
            case ["cache", at, *growth]:
                _grow(cache := as_cache(operands[at]), next(module.parameters()).device, *growth)
                self._hollow += [(module, cache)] * ours

    def check_caches(self, module: nn.Module, name: str, operands: list[Any]) -> None:
        """Before the module computes."""
        for cache in (cache for owner, cache in self._hollow if owner is module):
            if any(as_cache(each) is cache for each in operands):
                raise ShoalError(
                    f"{name!r} is given the cache of an earlier call, which a pipeline's loss_fn "
                    "cannot keep. Generate before forward_backward(), and give the model whole "
                    "sequences in it."
                )

    def restore_attributes(self) -> None:
        """Those of this rank's modules, which their next micro-batch may read."""
        while self._replaced:
            attributes, name, before, replayed = self._replaced.pop()
            if attributes.get(name) is replayed:
                attributes[name] = before


def _grow(
    cache: Any, device: torch.device, index: int, added: int, rows: int, has_state: bool
) -> None:
    """Outer code makes positions and masks from the lengths of other stages' layers too."""
    if rows:
        narrow = torch.zeros(rows, 1, added, 1, device=device)
        cache.update(narrow, narrow, index)
    flags = _recurrent_flags(layer := cache.layers[index])
    flags.update(dict.fromkeys(flags, has_state))
    if not rows and hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear += added


def as_cache(value: Any) -> Any:
    """Transformers' cache of self-attention, if the value has one."""
    library = sys.modules.get("transformers.cache_utils")
    if library and isinstance(value, library.Cache):
        return getattr(value, "self_attention_cache", value)
    return None


def _recurrent_flags(layer: Any) -> dict[int, bool]:
    flags = getattr(layer, "has_previous_state", None)
    return flags if isinstance(flags, dict) else {}


def _items(container: Any) -> list[Any]:
    return list(container) if isinstance(container, list) else [*container, *container.values()]


def _has_changed(container: Any, before: list[Any]) -> bool:
    return list(map(id, before)) != list(map(id, _items(container)))


def _has_tensor(value: Any) -> bool:
    if type(value) in (tuple, list, dict):
        return any(map(_has_tensor, value.values() if type(value) is dict else value))
    return isinstance(value, Tensor)
