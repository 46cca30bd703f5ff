"""A Hugging Face export's weights, config and tokenizer, from a checkpoint or a live model."""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shoal.checkpoint.format.model_folder import untied
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import name_dtype, read_all
from shoal.hf.description import CONFIG, GENERATION_CONFIG, lora_names
from shoal.hf.models import bare_name, plain_name
from shoal.hf.weight_files import LazyTensor

Source = StoredTensor | Tensor
Lora = Mapping[str, Any]  # The "lora" entry of `hf.description.describe`.
_TOKENIZER = "shoal train's tokenizer"  # Its key in a checkpoint's `extra`.


def can_merge(tensors: Mapping[str, Source], lora: Lora) -> bool:
    uses = Counter(map(id, tensors.values()))
    merged = {name for layer, how in lora.items() for name in lora_names(layer, how)}
    rest = tensors.keys() - merged
    return (
        bool(lora)
        and all(name in tensors and uses[id(tensors[name])] == 1 for name in merged)
        and not any(".lora_" in name or "default" in name.split(".") for name in rest)
    )


def merged_weights(
    tensors: Mapping[str, Source], lora: Lora, dtype_of: Callable[[str], torch.dtype]
) -> dict[str, LazyTensor]:
    """The state dict to write, with LoRA merged in. The writer casts what it reads."""
    readers = {id(tensor): partial(read, tensor) for tensor in tensors.values()}
    windows = {id(t): t.read_windows for t in tensors.values() if isinstance(t, StoredTensor)}
    for layer, how in lora.items():
        base, down, up = (tensors[name] for name in lora_names(layer, how))
        readers[id(base)] = partial(_merge, base, down, up, how)
        windows.pop(id(base), None)
        del readers[id(down)], readers[id(up)]
    rename, weights = bare_name if lora else plain_name, {}
    for name, tensor in untied(tensors).items():
        if (key := id(tensor)) in readers:
            meta = torch.empty(tensor.shape, dtype=dtype_of(name), device="meta")
            weights[rename(name)] = LazyTensor(meta, readers[key], (name,), windows.get(key))
    return weights


def config_files(configs: Mapping[str, str], weights: Mapping[str, LazyTensor]) -> dict[str, bytes]:
    """The config files' contents, with `dtype` set to that of most weights."""
    sizes = Counter[str]()
    for meta in (weight.meta for weight in weights.values()):
        sizes[name_dtype(meta.dtype)] += meta.numel() * meta.is_floating_point()
    files = {n: json.loads(configs[n]) for n in (CONFIG, GENERATION_CONFIG) if n in configs}
    if CONFIG in files:
        files[CONFIG].pop("transformers_weights", None)  # It names the original's weight file.
        files[CONFIG]["dtype"] = sizes.most_common(1)[0][0]
    return {name: json.dumps(contents, indent=2).encode() for name, contents in files.items()}


def pack_tokenizer(folder: Path) -> dict[str, Any]:
    """Its files as entries for `extra`. They are tensors, to keep the manifest small."""
    files = {
        str(path.relative_to(folder)): torch.from_numpy(np.fromfile(path, np.uint8))
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    return {_TOKENIZER: files}


def unpack_tokenizer(extra: Any) -> dict[str, bytes]:
    """The files' contents, by their paths in a model folder. Empty for any other checkpoint."""
    files = read_all(extra.get(_TOKENIZER, {})) if isinstance(extra, dict) else {}
    for name in files:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise ValueError(f"the tokenizer's file {name!r} is outside its folder")
    return {name: contents.numpy().tobytes() for name, contents in files.items()}


def read(tensor: Source) -> Tensor:
    """For a sharded parameter, `detach` fetches the other ranks' shards."""
    return tensor.detach() if isinstance(tensor, Tensor) else tensor.read()


def _merge(base: Source, down: Source, up: Source, how: Mapping[str, Any]) -> Tensor:
    """For stacked experts, `down` has their rows in blocks, and `up` their columns interleaved."""
    experts = how.get("experts", 1)
    # A live model is merged in the dtypes that PEFT would use, and a checkpoint in fp32.
    result_dtype = down.dtype if isinstance(down, Tensor) else torch.float32
    is_upcast = isinstance(down, Tensor) and down.is_cpu and "experts" not in how
    dtype = torch.float32 if is_upcast else result_dtype
    downs = read(down).to(dtype).unflatten(0, (experts, -1))
    ups = read(up).to(dtype).unflatten(1, (-1, experts)).permute(2, 0, 1)
    update: Tensor = (ups @ downs * how["scale"]).to(result_dtype)
    return read(base) + (update.mT if how["transposed"] else update).reshape(base.shape)
