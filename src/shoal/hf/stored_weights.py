"""Finds a model's tensors in safetensors files, and decides which the files may lack."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError
from shoal.hf.conversion import from_stored
from shoal.hf.models import bare_name, persistent_tensors, plain_lora_adapters, pretrained_parts
from shoal.hf.weight_files import LazyTensor, list_tensors

# PEFT trains a copy of such a module, which starts out with the original's values.
_PEFT_COPY = re.compile(r"\.modules_to_save\.[^.]+")
_LORA_FACTOR = re.compile(r"\.lora_(?:embedding_)?[AB]\.([^.]+)")


class StoredWeights:
    def __init__(self, path: str | os.PathLike[str], model: nn.Module) -> None:
        self._path, self._model = Path(path).expanduser(), model
        self._parts = list(pretrained_parts(model))
        configs = [type(part.config) for _, part in self._parts]
        extras = [file for config in configs for file in getattr(config, "extra_files", ())]
        self._stored = list_tensors(self._path, extras)
        available = self._convert()
        self._names: dict[Tensor, list[str]] = {}
        self._by_name: dict[str, LazyTensor] = {}
        self.found: dict[Tensor, LazyTensor] = {}
        for name, tensor in persistent_tensors(model).items():
            self._names.setdefault(tensor, []).append(name)
            spellings = (name, bare_name(name), bare_name(_PEFT_COPY.sub("", name)))
            if stored := next((available[each] for each in spellings if each in available), None):
                self._check_compatible(name, tensor, stored)
                self._by_name[name] = stored
                self.found.setdefault(tensor, stored)

    def absent(self) -> list[str]:
        """The tensors that the files lack, unless the user has initialised them on purpose."""
        is_on_meta = any(parameter.is_meta for parameter in self._model.parameters())
        adapters = plain_lora_adapters(self._model)
        return [
            names[0]
            for tensor, names in self._names.items()
            if tensor not in self.found
            and tensor.numel()
            and not (is_on_meta and self._was_built(tensor, names[0]))
            and not any(map(self._is_optional, names))
            and not ((factor := _LORA_FACTOR.search(names[0])) and factor[1] in adapters)
        ]

    def unequal_ties(self) -> list[list[str]]:
        """The names of each tensor for which the files have different values."""
        unequal = []
        for tensor, first in self.found.items():
            names = self._names[tensor]
            others = {self._by_name.get(name, first) for name in names} - {first}
            copies = (other.read().to(first.meta.dtype) for other in others)
            if not all(torch.equal(first.read(), copy) for copy in copies):
                unequal.append(names)
        return unequal

    def require_complete(self) -> None:
        if absent := self.absent():
            for path, part in self._parts:
                ties = getattr(part, "all_tied_weights_keys", ())
                if untied := [name for name in absent if name.removeprefix(path) in ties]:
                    raise ConfigError(
                        f"The model's config ties {describe_names(untied)} to another weight, and "
                        "the model does not, as after init_empty_weights(). Call its tie_weights() "
                        "before you make the optimizer."
                    )
            used = {key for stored in self._by_name.values() for key in stored.keys}
            raise ConfigError(
                f"{self._path} has no tensor for {describe_names(absent)}. Its unused tensors are "
                f"{describe_names(sorted(self._stored.keys() - used)) or 'none'}. Check that it "
                "holds this model. If a part is meant to be new, as a head may be, build the model "
                "on the meta device and that part on the CPU, or use from_pretrained and no init."
            )

    def require_equal_ties(self) -> None:
        for names in self.unequal_ties():
            raise ConfigError(
                f"{describe_names(names)} are one tensor in the model, and differ in {self._path}. "
                "Build the model without the tie, as with tie_word_embeddings=False."
            )

    def _convert(self) -> dict[str, LazyTensor]:
        """The stored tensors, under the names that Transformers gives them as it loads."""
        available = dict(self._stored)
        for path, part in self._parts:
            prefix = bare_name(path)
            ours = {k.removeprefix(prefix): v for k, v in available.items() if k.startswith(prefix)}
            converted = from_stored(part, ours)
            used = {key for each in converted.values() for key in each.keys}
            available = {key: each for key, each in available.items() if key not in used}
            available |= {prefix + name: each for name, each in converted.items()}
        return available

    def _check_compatible(self, name: str, tensor: Tensor, stored: LazyTensor) -> None:
        meta, source = stored.meta, f"{describe_names(stored.keys)} in {self._path}"
        is_weight = isinstance(tensor, nn.Parameter) and tensor.is_floating_point()
        if is_weight and meta.itemsize == 1 < tensor.itemsize:
            raise ConfigError(
                f"{source} is quantised to {meta.dtype}, and means nothing without its scales. "
                "Load the model with from_pretrained, dequantised, and leave out init."
            )
        if meta.shape != tensor.shape:
            raise ConfigError(
                f"{name!r} has shape {tuple(meta.shape)} as {source}, and {tuple(tensor.shape)} in "
                "the model. Build the model with the configuration that these weights were saved "
                "with."
            )

    def _was_built(self, tensor: Tensor, name: str) -> bool:
        """Whether it has real values. A buffer follows its module, as meta inits may skip it."""
        module = self._model.get_submodule(name.rpartition(".")[0])
        others = () if isinstance(tensor, nn.Parameter) else module.parameters(recurse=False)
        return not any(each.is_meta for each in (tensor, *others))

    def _is_optional(self, name: str) -> bool:
        """Whether torch or the architecture says that files need not have it."""
        return name.endswith("num_batches_tracked") or any(
            re.search(pattern, bare_name(name.removeprefix(path)))
            for path, part in self._parts
            if name.startswith(path)
            for pattern in part._keys_to_ignore_on_load_missing or ()
        )
