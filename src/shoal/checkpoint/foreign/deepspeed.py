"""Reads DeepSpeed's checkpoints of ZeRO's stages 0 to 3."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from shoal._utils.text import decode_text
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer, SavedScheduler
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.folders import list_folder
from shoal.checkpoint.format.stored import StoredTensor, as_count, as_shape
from shoal.checkpoint.format.values import State
from shoal.errors import CheckpointError

_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_[0-9]+_mp_rank_00_optim_states\.pt")
_CONSOLIDATE = "Turn it into plain weights with DeepSpeed, and give those to Engine(init=...)."
# Unsupported checkpoints, by a file name that reveals them: their kind, and a remedy.
_REFUSED = {
    r".*expert.*_states\.pt": ("a mixture of experts", _CONSOLIDATE),
    r"layer_.*_states\.pt": ("a pipeline", _CONSOLIDATE),
    r".*mp_rank_(?!00_)[0-9]+_.*": ("a model-parallel job", _CONSOLIDATE),
    r"offloaded_tensors": ("a job that offloads to NVMe", "Save it again without that offload."),
    r"zero": ("the universal kind", "Give the checkpoint that it was converted from."),
}
# The rest of the model's file is the user's client state, and two counts that a script may need.
_OWN_KEYS = re.compile(
    r"module|buffer_names|optimizer|(frozen_)?param_shapes|shared_params|frozen_param_fragments"
    r"|lr_scheduler|data_sampler|random_ltd|(sparse|csr)_tensor_module_names|global_steps"
    r"|[dm]p_world_size|checkpoint_parallel_dimensions|ds_(config|version|autoep_layers)"
    r"|universal_checkpoint_info"
)


def matches(names: list[str]) -> bool:
    return any(name.endswith("_states.pt") for name in names)


def list_steps(root: Path) -> dict[int, Path]:
    found = (re.fullmatch(r"global_step([0-9]{1,18})", name) for name in list_folder(root))
    return dict(sorted((int(match[1]), root / match[0]) for match in found if match))


def find_latest(root: Path) -> Path | None:
    name = next((n for n in ("latest", "latest_universal") if (root / n).is_file()), None)
    if not name:
        return None
    with closing(Files(root, "Give the folder of the tag that you mean.")) as files:
        raw = files.read(name, 0, min(files.size(name), 1024))
        tag = decode_text(raw, root / name, CheckpointError).strip().rstrip("/")
        is_inside = root in (root / tag).parents and ".." not in Path(tag).parts
        if not (is_inside and os.path.isdir(root / tag)):
            raise files.damaged(name, f"names the tag {tag[:80]!r}, which is not in that folder")
    return root / tag


def read(files: Files) -> Checkpoint:
    names = list_folder(files.folder)
    for pattern, (kind, remedy) in _REFUSED.items():
        if found := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise CheckpointError(
                f"{files.folder} is a DeepSpeed checkpoint of {kind}, as {found!r} shows, and "
                f"Shoal cannot read those. {remedy}"
            )
    in_stage_3 = any(re.fullmatch(rf"zero_pp_rank_[0-9]+_{_MODEL}", name) for name in names)
    model_file = read_archive(files, _model_file_name(0) if in_stage_3 else _MODEL)
    stage = 3 if in_stage_3 else "1 or 2" if model_file.get("param_shapes") else 0
    job, schedule = f"{model_file['dp_world_size']}-rank job", model_file.get("lr_scheduler")
    checkpoint = Checkpoint(
        files=files,
        origin=f"DeepSpeed {model_file.get('ds_version')} (stage {stage}), {job}",
        step=as_count(model_file["global_steps"]),
        model=dict(model_file["module"]),
        buffers=list(model_file.get("buffer_names") or ()),
        schedulers=[SavedScheduler(None, schedule)] if schedule else [],
        extra={k: v for k, v in model_file.items() if not _OWN_KEYS.fullmatch(k)} or None,
    )
    # Users delete the optimizer's files to save space. Before stage 3, the weights remain.
    prefixes = [match[1] or "" for match in map(_OPTIMIZER.fullmatch, names) if match]
    if model_file.get("param_shapes") and (prefixes or in_stage_3):
        ranks = _read_ranks(files, max(prefixes, default=""))
        _read_shards(checkpoint, model_file, ranks, in_stage_3)
    elif model_file.get("optimizer"):
        _read_unsharded(checkpoint, model_file["optimizer"])
    if in_stage_3:
        _read_frozen(checkpoint, model_file)
    order = [*model_file["module"], *checkpoint.model]
    for alias, owner in (model_file.get("shared_params") or {}).items():
        if owner in checkpoint.model:
            checkpoint.model[alias] = checkpoint.model[owner]
    checkpoint.model = {name: checkpoint.model[name] for name in order if name in checkpoint.model}
    return checkpoint


def _model_file_name(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{_MODEL}"


def _read_ranks(files: Files, prefix: str) -> list[State]:
    def of_rank(rank: int) -> Any:
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        return read_archive(files, name)["optimizer_state_dict"]

    first = of_rank(0)
    count = first["partition_count"]
    return [first, *map(of_rank, range(1, max(count) if isinstance(count, list) else count))]


def _read_shards(
    checkpoint: Checkpoint, model_file: State, ranks: list[State], in_stage_3: bool
) -> None:
    """There is a flat buffer for each group or, in stage 3, for each part of a group."""
    masters_key = "fp32_flat_groups" if in_stage_3 else "single_partition_of_fp32_groups"
    inner = [r["optimizer_state_dict" if in_stage_3 else "base_optimizer_state"] for r in ranks]
    if isinstance(inner[0], list):  # An elastic checkpoint keeps the states, and no settings.
        rates = (model_file.get("lr_scheduler") or {}).get("_last_lr")
        inner = [_as_state_dict(states, rates) for states in inner]
    split = flat.split_sharded if in_stage_3 else flat.split_concatenated
    groups = []
    for group in inner[0]["param_groups"]:
        groups.append(SavedGroup(flat.settings_of(group), []))
        for number in group["params"]:
            names = list(model_file["param_shapes"][number])
            shapes = [as_shape(shape) for shape in model_file["param_shapes"][number].values()]
            masters = split([rank[masters_key][number] for rank in ranks], shapes)
            for name, master in zip(names, masters, strict=True):
                _take_master(checkpoint, name, master)
            states = [each["state"].get(number, {}) for each in inner]
            # All buffers step together, so one that alone has no state stored it somewhere else.
            if states[0] or not any(inner[0]["state"].values()):
                groups[-1].names += names
                split_states = flat.split_state(states, shapes, split)
                checkpoint.optimizer_state |= dict(zip(names, split_states, strict=True))
    checkpoint.optimizers = [SavedOptimizer(None, groups)]
    _read_loss_scale(checkpoint, ranks[0].get("loss_scaler"), ranks[0].get("dynamic_loss_scale"))


def _as_state_dict(states: list[State], rates: list[float] | None) -> State:
    groups = [{"params": [n], **({"lr": rates[n]} if rates else {})} for n in range(len(states))]
    return {"state": dict(enumerate(states)), "param_groups": groups}


def _take_master(checkpoint: Checkpoint, name: str, master: StoredTensor) -> None:
    weight = checkpoint.model.get(name)
    if isinstance(weight, StoredTensor) and weight.dtype != master.dtype:
        checkpoint.compute_dtypes[name] = weight.dtype
    checkpoint.model[name] = master


def _read_frozen(checkpoint: Checkpoint, model_file: State) -> None:
    """In stage 3, the model's file has an empty tensor in place of each parameter."""
    for name, value in model_file["module"].items():
        is_empty = isinstance(value, StoredTensor) and not value.size
        if is_empty and checkpoint.model[name] is value and name not in checkpoint.buffers:
            del checkpoint.model[name]
    others = range(1, as_count(model_file["dp_world_size"]))
    for rank in others:
        checkpoint.files.size(_model_file_name(rank))
    if shapes := model_file.get("frozen_param_shapes"):
        rest = [read_archive(checkpoint.files, _model_file_name(rank)) for rank in others]
        for name, shape in shapes.items():
            fragments = [each["frozen_param_fragments"][name] for each in (model_file, *rest)]
            (checkpoint.model[name],) = flat.split_sharded(fragments, [as_shape(shape)])


def _read_unsharded(checkpoint: Checkpoint, saved: State) -> None:
    """Stage 0 has torch's own state dict. In 16 bits, a wrapper adds the master weights."""
    inner = saved.get("optimizer_state_dict", saved)
    masters = saved.get("fp32_groups_flat") or saved.get("fp32_groups")
    groups = []
    for number, group in enumerate(inner["param_groups"]):
        states = [inner["state"].get(index, {}) for index in group["params"]]
        groups.append(SavedGroup(flat.settings_of(group), [], states, masters and masters[number]))
    checkpoint.optimizers = [SavedOptimizer(None, groups)]
    _read_loss_scale(checkpoint, saved, saved.get("dynamic_loss_scale"))


def _read_loss_scale(checkpoint: Checkpoint, scaler: Any, is_dynamic: bool | None) -> None:
    if is_dynamic:
        good_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        checkpoint.loss_scale = {"value": scaler["cur_scale"], "good_steps": good_steps}
