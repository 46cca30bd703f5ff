"""Reads what `ds_to_universal` writes: a folder under `zero` for each trained parameter."""

import os
import re
import warnings
from contextlib import closing
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.deepspeed import zero
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import StoredTensor, as_shape
from shoal.checkpoint.format.values import State

_NESTED = re.compile(r"(zero(?:/(?!\.\./)[^/\0]+)?)/(\w+\.pt)")


class UniversalFiles(Files):
    """Also opens the files under `zero`, and no others outside the folder itself."""

    def _open_file(self, name: str) -> int:
        if not (match := _NESTED.fullmatch(name)):
            return super()._open_file(name)
        with closing(Files(self.folder / match[1], self.advice)) as files:
            return files._open_file(match[2])


def is_universal(folder: Path) -> bool:
    return os.path.isdir(folder / "zero")


def read_optimizer(part: Checkpoint, model_file: State, is_later_stage: bool) -> None:
    common, contents = (
        read_archive(part.files, "zero/optimizer_state.pt"),
        model_file["param_shapes"],
    )
    masters = {name: shape for shapes in contents for name, shape in shapes.items()}
    for name, shape in masters.items():
        zero.take_master(part, name, _read_array(part.files, name, "fp32", shape))
    # These are the first pipeline stage's groups. They may not be this one's.
    if sum(len(group["params"]) for group in common["param_groups"]) != len(contents):
        return
    groups = []
    for group in common["param_groups"]:
        groups.append(SavedGroup(flat.settings_of(group), []))
        for number, name in ((n, name) for n in group["params"] for name in contents[n]):
            state = {
                moment: _read_array(part.files, name, moment, masters[name])
                for moment in ("exp_avg", "exp_avg_sq")
            }
            groups[-1].names.append(name)
            part.optimizer_state[name] = state | _read_step(part.files, name, common, group, number)
        groups[-1].assumed = frozenset(groups[-1].names if is_later_stage else ())
    part.optimizers = [SavedOptimizer(None, groups)]
    zero.read_loss_scale(part, common.get("loss_scaler"), common.get("dynamic_loss_scale"))


def drop_slices(part: Checkpoint, model_file: State) -> None:
    """The converter joins only the trained weights. Any other may be one rank's slice."""
    trained = {name for shapes in model_file["param_shapes"] for name in shapes}
    trained |= {
        n for n, owner in (model_file.get("shared_params") or {}).items() if owner in trained
    }
    dropped = [name for name in part.tensors if name not in trained]
    if dropped:
        warnings.warn(
            f"{part.files.folder} has {describe_names(dropped)} only as each tensor-parallel rank "
            "held them, with no rule to join them by, so they are left out.",
            stacklevel=1,
        )
    part.model = {name: value for name, value in part.model.items() if name not in dropped}


def _read_array(files: Files, name: str, kind: str, shape: Any) -> StoredTensor:
    with files.parsing(file := f"zero/{name}/{kind}.pt"):
        saved = read_archive(files, file)
        # Stage 3 saves it flat. In a dict it has its shape, of which `shape` may be a slice.
        array = saved["param"] if isinstance(saved, dict) else saved
        return flat.reshape(array, array.shape if isinstance(saved, dict) else as_shape(shape))


def _read_step(files: Files, name: str, common: State, group: State, number: int) -> State:
    if "optimizer_state_dict" in common:  # Stage 3 keeps its first rank's whole optimizer.
        state = common["optimizer_state_dict"]["state"][number]
        return {"step": state["step"]} if "step" in state else {}
    return {} if "step" in group else {"step": read_archive(files, f"zero/{name}/step.pt")}
