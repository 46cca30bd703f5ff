"""Converts between a Transformers model's tensors and its files', with Transformers' own mapping.

The files may name a tensor differently, or hold it in parts, such as one for each expert. Each
conversion runs first on the meta device, which gives names and shapes, and again when it is read.
Transformers is imported only if the model is a Transformers model.
"""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError
from shoal.hf.models import bare_name, persistent_tensors
from shoal.hf.weight_files import LazyTensor


def from_stored(model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """What `from_pretrained` would make of the files' tensors, by the model's bare names."""
    # Some conversions ask for a parameter's shape. They need the full shape, not that of a slice.
    metas = _meta_tensors(model)
    unsliced = SimpleNamespace(config=model.config, get_parameter=metas.__getitem__)
    converted: dict[str, LazyTensor] = {}
    for group in _group(model, metas, stored):
        if group.converter is None:
            converted[group.name] = stored[next(iter(group.patterns))]
            continue
        keys = tuple(each for key in group.patterns for each in stored[key].keys)
        inputs = {key: stored[key].meta for key in group.patterns}
        for name, meta in group.convert(unsliced, inputs).items():
            converted[name] = LazyTensor(meta, partial(group.read, unsliced, stored, name), keys)
    return converted


def to_stored(model: Any, tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """What `save_pretrained` would write for the tensors of `model`, which may be on `meta`.

    Tensors from one conversion are adjacent, and it runs only once if they are read in order.
    """
    from transformers.core_model_loading import revert_weight_conversion

    @lru_cache(maxsize=1)
    def revert(names: tuple[str, ...]) -> Any:
        return revert_weight_conversion(model, {name: tensors[name].read() for name in names})

    def read(names: tuple[str, ...], key: str) -> Any:
        return revert(names)[key]

    stored_metas = revert_weight_conversion(model, {n: each.meta for n, each in tensors.items()})
    stored, left = {}, dict(tensors)
    for group in _group(model, _meta_tensors(model), stored_metas):
        names = tuple(group.convert(model, stored_metas)) if group.converter else (group.name,)
        for key in group.patterns:
            lazy = LazyTensor(stored_metas[key], partial(read, names, key), names)
            stored[key] = lazy if group.converter else tensors[group.name]
        for name in names:
            del left[name]
    # Transformers would not find these again under the names that it gives them.
    return stored | left


@dataclass
class _Group:
    """Stored tensors that become one or more of the model's together."""

    name: str  # Of the first resulting tensor.
    converter: Any  # None if the tensor is only renamed.
    patterns: dict[str, str]  # By key, the converter's pattern that it matched.

    def convert(self, model: Any, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.patterns.items():
            converter.add_tensor(self.name, key, pattern, tensors[key])
        try:
            results = converter.convert(self.name, model=model, config=model.config)
        except (RuntimeError, ValueError, LookupError) as error:
            raise ConfigError(
                f"Transformers cannot make {self.name!r} from {describe_names(self.patterns)} "
                f"({error}). Check that the files are complete, and that the model has the "
                "configuration that they were saved with."
            ) from None
        if isinstance(results, tuple):  # The first releases of Transformers 5 add their errors.
            results = results[0]
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def read(self, model: Any, stored: Mapping[str, LazyTensor], name: str) -> Tensor:
        return self.convert(model, {key: stored[key].read() for key in self.patterns})[name]


def _group(model: Any, metas: dict[str, Tensor], keys: Mapping[str, Any]) -> Sequence[_Group]:
    """Groups the keys by the conversion that they feed. Keys that the model lacks are dropped."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(model)
    for transform in transforms:
        if scope := getattr(transform, "scope_prefix", None):
            transform.scope_prefix = bare_name(scope)
    renamings = [each for each in transforms if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    groups: dict[str, _Group] = {}
    prefix = model.base_model_prefix
    for key in sorted(keys, key=loading.dot_natural_key):  # Experts are stacked in this order.
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, metas)
        if name not in metas and key in metas:
            name, pattern = key, None
        if name in metas:
            group = groups.setdefault(name, _Group(name, by_pattern.get(pattern), {}))
            group.patterns[key] = pattern
    return list(groups.values())


def _meta_tensors(model: nn.Module) -> dict[str, Tensor]:
    return {
        bare_name(name): torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        for name, tensor in persistent_tensors(model).items()
    }
