"""`shoal checkpoint export`. It needs no model or job, and reads one tensor at a time."""

import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from shoal._utils.formatting import describe_names
from shoal.checkpoint.export import hugging_face
from shoal.checkpoint.format import model_folder
from shoal.checkpoint.format.commit import sync_folder
from shoal.checkpoint.format.contents import Checkpoint
from shoal.checkpoint.readers import open_checkpoint, require_checkpoint
from shoal.errors import CheckpointError
from shoal.hf import weight_files
from shoal.hf.description import CONFIG
from shoal.sharding.params.precision import DTYPES


def export(
    source: Path,
    target: Path,
    step: int | None,
    dtype: str | None,
    as_dcp: bool,
    allows_partial: bool = False,
) -> int:
    """Returns the step of the checkpoint that it exported."""
    with open_checkpoint(require_checkpoint(source, step), step) as checkpoint:
        taken = ("*.distcp", ".metadata") if as_dcp else (weight_files.PATTERN,)
        with _staging_directory(target, taken) as folder, checkpoint.files.parsing(""):
            checkpoint.check_files(0, 1)
            for omission, remedy in _find_omissions(checkpoint, as_dcp):
                if not allows_partial:
                    raise CheckpointError(
                        f"{omission} {remedy}, or export the rest with --partial."
                    )
                warnings.warn(omission, stacklevel=1)
            dtype_of = partial(_choose_dtype, checkpoint, DTYPES[dtype] if dtype else None)
            if as_dcp:
                from shoal.checkpoint.export.dcp_writer import write_dcp  # It is slow to import.

                write_dcp(checkpoint, folder, dtype_of)
            else:
                _write_hugging_face(checkpoint, folder, dtype_of, target)
        return checkpoint.step


def _find_omissions(checkpoint: Checkpoint, as_dcp: bool) -> Iterator[tuple[str, str]]:
    """Yields each part that the export would lack, with a remedy."""
    again = "Load the checkpoint into an engine and save it again"
    if frozen := describe_names(checkpoint.left_out):
        yield f"The checkpoint lacks the frozen weights {frozen}.", again
    for doubt in checkpoint.doubts:
        yield doubt, "Put any such file back"
    if as_dcp and any(group.unnamed for group in checkpoint.groups):
        yield "DCP cannot hold the optimizer's state, which does not name its weights.", again
    others = sorted(checkpoint.model.keys() - checkpoint.tensors.keys())
    if others and not as_dcp:
        yield f"Safetensors holds only tensors, not {describe_names(others)}.", "Use --format dcp"


def _choose_dtype(checkpoint: Checkpoint, requested: torch.dtype | None, name: str) -> torch.dtype:
    """Buffers keep their dtype, as they do in mixed-precision training."""
    own: torch.dtype = checkpoint.model[name].dtype
    is_cast = own.is_floating_point and own.itemsize > 1 and name not in checkpoint.buffers
    return requested if requested and is_cast else own


def _write_hugging_face(
    checkpoint: Checkpoint, folder: Path, dtype_of: Callable[[str], torch.dtype], target: Path
) -> None:
    if not (tensors := checkpoint.tensors):
        raise CheckpointError(f"{checkpoint.files.folder} holds no weights.")
    configs, lora = checkpoint.hugging_face.get("files", {}), checkpoint.hugging_face.get("lora")
    if lora is not None and not hugging_face.can_merge(tensors, lora):
        configs, lora = {}, None
        if (target / CONFIG).exists():  # With it, from_pretrained would load no weight.
            raise _conflict(target / CONFIG)
        warnings.warn(
            "The adapter is not plain LoRA, so it is not merged, and the names are PEFT's. "
            "Build the PEFT model, and give this folder to Engine(init=...).",
            stacklevel=1,
        )
    elif lora is None and not configs and not (target / CONFIG).exists():
        warnings.warn(
            "The checkpoint has no config.json. For from_pretrained, copy the model's beside the "
            "weights.",
            stacklevel=1,
        )
    weights = hugging_face.merged_weights(tensors, lora or {}, dtype_of)
    tokenizer = hugging_face.unpack_tokenizer(checkpoint.extra)
    files = hugging_face.config_files(configs, weights) | tokenizer
    for name, contents in files.items():
        if (target / name).exists() and (target / name).read_bytes() != contents:
            raise _conflict(target / name)
    model_folder.write_folder(folder, weights, files)
    if configs and not tokenizer and not any(target.glob("tokenizer*")):
        warnings.warn(
            "The checkpoint has no tokenizer. If the model has one, save it beside the weights.",
            stacklevel=1,
        )


def _conflict(path: Path) -> CheckpointError:
    return CheckpointError(
        f"{path} is not the checkpoint's, and would be read with its weights. Remove it, or "
        "export to another folder."
    )


@contextmanager
def _staging_directory(target: Path, taken: Iterable[str]) -> Iterator[Path]:
    """Yields a staging directory, whose files move to `target` once all are written."""
    if found := next((path for pattern in taken for path in target.glob(pattern)), None):
        raise CheckpointError(f"{found} would be replaced. Remove it, or export to another folder.")
    is_new = not target.exists()
    try:
        target.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".unfinished-", dir=target))
        try:
            yield folder
            # The files that a reader opens first are moved last.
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
