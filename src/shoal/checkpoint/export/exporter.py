"""Exports a checkpoint as a Hugging Face folder or for DCP, a tensor at a time."""

import json
import shutil
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_names
from shoal.checkpoint.export import tokenizer_files
from shoal.checkpoint.format import model_folder
from shoal.checkpoint.format.commit import sync_folder
from shoal.checkpoint.format.snapshot import Snapshot
from shoal.checkpoint.format.stored import Stored
from shoal.checkpoint.format.tensor_files import Part
from shoal.checkpoint.format.values import name_dtype
from shoal.checkpoint.inspection import require_save
from shoal.checkpoint.readers import open_save
from shoal.errors import CheckpointError
from shoal.hf.description import lora_names
from shoal.hf.models import bare_name, plain_name

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_CONFIGS = ("config.json", "generation_config.json")


def export(
    source: Path,
    target: Path,
    step: int | None,
    dtype: str | None,
    as_dcp: bool,
    allows_partial: bool = False,
) -> int:
    """Returns the step."""
    with open_save(require_save(source, step), step) as snapshot:
        taken = ("*.distcp", ".metadata") if as_dcp else (model_folder.PATTERN,)
        with _staged(target, taken) as folder, snapshot.files.parsing(""):
            snapshot.check_files(0, 1)
            for gap, way_out in _find_gaps(snapshot, as_dcp):
                if not allows_partial:
                    raise CheckpointError(f"{gap} {way_out}, or export the rest with --partial.")
                warnings.warn(gap, stacklevel=1)
            cast = partial(_choose_dtype, snapshot, DTYPES[dtype] if dtype else None)
            if as_dcp:
                from shoal.checkpoint.export.dcp_writer import write_dcp  # It is slow to import.

                write_dcp(snapshot, folder, cast, convert)
            else:
                _write_hugging_face(snapshot, folder, cast, target)
        return snapshot.step


def _find_gaps(snapshot: Snapshot, as_dcp: bool) -> Iterator[tuple[str, str]]:
    """What the export would lack, and how to get a whole one."""
    again = "Load the save into an engine and save it again"
    if snapshot.left_out:
        yield f"The save lacks the frozen weights {describe_names(snapshot.left_out)}.", again
    if as_dcp and any(group.unnamed for each in snapshot.optimizers for group in each.groups):
        yield "DCP cannot hold the optimizer's state, which does not name its weights.", again
    others = [name for name, value in snapshot.model.items() if not isinstance(value, Stored)]
    if others and not as_dcp:
        yield f"Safetensors holds only tensors, not {describe_names(others)}.", "Use --format dcp"


def convert(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    converted = values.to(dtype)
    if converted is not values and (converted.isinf() & values.isfinite()).any():
        raise CheckpointError(f"{name!r} has values too large for {dtype}. Choose another --dtype.")
    return converted


def _choose_dtype(snapshot: Snapshot, asked: torch.dtype | None, name: str) -> torch.dtype:
    """Buffers keep theirs, as they do in training."""
    own: torch.dtype = snapshot.model[name].dtype
    is_cast = own.is_floating_point and own.itemsize > 1 and name not in snapshot.buffers
    return asked if asked and is_cast else own


def _write_hugging_face(
    snapshot: Snapshot, folder: Path, cast: Callable[[str], torch.dtype], target: Path
) -> None:
    tensors = {name: value for name, value in snapshot.model.items() if isinstance(value, Stored)}
    if not tensors:
        raise CheckpointError(f"{snapshot.files.folder} holds no weights.")
    readers: dict[str, Callable[[], Iterable[Tensor]]] = {
        name: tensor.windows for name, tensor in model_folder.untied(tensors).items()
    }
    configs, rename = snapshot.hugging_face.get("files", {}), plain_name
    if (layers := snapshot.hugging_face.get("lora")) is not None:
        if _can_merge(layers, tensors):
            rename = bare_name
            for layer, how in layers.items():
                base, down, up = lora_names(layer, how)
                readers[base] = partial(_merge, tensors[base], tensors[down], tensors[up], how)
                del readers[down], readers[up]
        else:
            configs = {}
            if (target / _CONFIGS[0]).exists():  # With it, from_pretrained would load no weight.
                raise _in_the_way(target / _CONFIGS[0])
            warnings.warn(
                "The adapter is not plain LoRA, so it is not merged, and the names are PEFT's. "
                "Build the PEFT model, and give this folder to Engine(init=...).",
                stacklevel=1,
            )
    elif not configs and not (target / _CONFIGS[0]).exists():
        warnings.warn(
            "The checkpoint has no config.json. For from_pretrained, copy the model's beside the "
            "weights.",
            stacklevel=1,
        )

    def chunks(name: str) -> Iterator[Tensor]:
        return (convert(name, values, cast(name)) for values in readers[name]())

    parts = [
        Part(rename(n), cast(n), tensors[n].shape, range(tensors[n].size), partial(chunks, n))
        for n in readers
    ]
    files = _model_files(configs, parts)
    tokenizer = tokenizer_files.unpack(snapshot.extra)
    for name, contents in (files | tokenizer).items():
        if (target / name).exists() and (target / name).read_bytes() != contents:
            raise _in_the_way(target / name)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)
    model_folder.write_model(folder, parts)
    if files and not tokenizer and not any(target.glob("tokenizer*")):
        warnings.warn(
            "The checkpoint has no tokenizer. If the model has one, save it beside the weights.",
            stacklevel=1,
        )


def _model_files(configs: dict[str, str], parts: list[Part]) -> dict[str, bytes]:
    sizes = Counter[str]()
    for part in parts:
        sizes[name_dtype(part.dtype)] += len(part.run) * part.dtype.is_floating_point
    files = {name: json.loads(configs[name]) for name in _CONFIGS if name in configs}
    if _CONFIGS[0] in files:
        files[_CONFIGS[0]]["dtype"] = sizes.most_common(1)[0][0]
    return {name: json.dumps(contents, indent=2).encode() for name, contents in files.items()}


def _in_the_way(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is not the checkpoint's, and would be read with its weights. Remove it, or "
        "export to another folder."
    )


def _can_merge(layers: dict[str, Any], tensors: dict[str, Stored]) -> bool:
    uses = Counter(map(id, tensors.values()))
    merged = {name for layer, how in layers.items() for name in lora_names(layer, how)}
    rest = tensors.keys() - merged
    return (
        bool(layers)
        and all(name in tensors and uses[id(tensors[name])] == 1 for name in merged)
        and not any(".lora_" in name or "default" in name.split(".") for name in rest)
    )


def _merge(base: Stored, down: Stored, up: Stored, how: dict[str, Any]) -> list[Tensor]:
    """For a stack of experts, `down` has their rows in blocks, and `up` their columns in turn."""
    experts = how.get("experts", 1)
    downs = down.read().float().unflatten(0, (experts, -1))
    ups = up.read().float().unflatten(1, (-1, experts)).permute(2, 0, 1)
    change = ups @ downs * how["scale"]
    return [base.read().view(-1) + (change.mT if how["transposed"] else change).reshape(-1)]


@contextmanager
def _staged(target: Path, taken: Iterable[str]) -> Iterator[Path]:
    """A folder whose files go to `target` once all are written."""
    if found := next((path for pattern in taken for path in target.glob(pattern)), None):
        raise CheckpointError(f"{found} would be replaced. Remove it, or export to another folder.")
    is_new = not target.exists()
    try:
        target.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=target))
        try:
            yield folder
            # What a reader opens first comes last.
            names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
            for name in sorted(names, key=lambda n: n.name.endswith(("json", "metadata"))):
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).rename(target / name)
            sync_folder(target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                if is_new:
                    target.rmdir()  # If it is still empty.
    except OSError as error:
        reason = "it is a file" if target.is_file() else error.strerror
        raise CheckpointError(f"Cannot write to {target}: {reason}.") from None
