"""Reads DeepSpeed's checkpoints of ZeRO's stages 0 to 3."""

import os
import re
from contextlib import closing
from pathlib import Path
from typing import Any

from shoal._utils.text import decode_text
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.snapshot import (
    SavedGroup,
    SavedOptimizer,
    SavedScheduler,
    Snapshot,
    State,
)
from shoal.checkpoint.format.stored import Stored, as_count, as_shape
from shoal.errors import CheckpointError

_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_[0-9]+_mp_rank_00_optim_states\.pt")
_FLATTEN = "Turn it into plain weights with DeepSpeed, and give those to Engine(init=...)."
# By a name in the folder, what kind of checkpoint it is, and the way out.
_REFUSED = {
    r".*expert.*_states\.pt": ("a mixture of experts", _FLATTEN),
    r"layer_.*_states\.pt": ("a pipeline", _FLATTEN),
    r".*mp_rank_(?!00_)[0-9]+_.*": ("a model-parallel job", _FLATTEN),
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


def list_steps(root: Path) -> dict[int, Path]:
    matches = (re.fullmatch(r"global_step([0-9]{1,18})", name) for name in os.listdir(root))
    return dict(sorted((int(match[1]), root / match[0]) for match in matches if match))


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


def read(files: Files) -> Snapshot:
    names = os.listdir(files.folder)
    for pattern, (kind, way_out) in _REFUSED.items():
        if found := next((name for name in names if re.fullmatch(pattern, name)), None):
            raise CheckpointError(
                f"{files.folder} is a DeepSpeed checkpoint of {kind}, as {found!r} shows, and "
                f"Shoal cannot read those. {way_out}"
            )
    in_stage_3 = any(re.fullmatch(rf"zero_pp_rank_[0-9]+_{_MODEL}", name) for name in names)
    top = read_archive(files, _model_file(0) if in_stage_3 else _MODEL)
    stage = 3 if in_stage_3 else "1 or 2" if top.get("param_shapes") else 0
    job = f"{top['dp_world_size']}-rank job"
    snapshot = Snapshot(
        files=files,
        origin=f"DeepSpeed {top.get('ds_version')} (stage {stage}), {job}",
        step=as_count(top["global_steps"]),
        model=dict(top["module"]),
        buffers=list(top.get("buffer_names") or ()),
        schedulers=[SavedScheduler(None, state)] if (state := top.get("lr_scheduler")) else [],
        extra={key: value for key, value in top.items() if not _OWN_KEYS.fullmatch(key)} or None,
    )
    # People delete the optimizer's files to save room. Before stage 3, the weights are still there.
    prefixes = [match[1] or "" for match in map(_OPTIMIZER.fullmatch, names) if match]
    if top.get("param_shapes") and (prefixes or in_stage_3):
        _read_partitions(snapshot, top, _read_ranks(files, max(prefixes, default="")), in_stage_3)
    elif top.get("optimizer"):
        _read_unpartitioned(snapshot, top["optimizer"])
    if in_stage_3:
        _read_frozen(snapshot, top)
    order = [*top["module"], *snapshot.model]
    for alias, owner in (top.get("shared_params") or {}).items():
        if owner in snapshot.model:
            snapshot.model[alias] = snapshot.model[owner]
    snapshot.model = {name: snapshot.model[name] for name in order if name in snapshot.model}
    return snapshot


def _model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{_MODEL}"


def _read_ranks(files: Files, prefix: str) -> list[State]:
    def of_rank(rank: int) -> Any:
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        return read_archive(files, name)["optimizer_state_dict"]

    first = of_rank(0)
    count = first["partition_count"]
    return [first, *map(of_rank, range(1, max(count) if isinstance(count, list) else count))]


def _read_partitions(snapshot: Snapshot, top: State, ranks: list[State], in_stage_3: bool) -> None:
    """There is a flat buffer for each group or, in stage 3, for each part of a group."""
    masters_key = "fp32_flat_groups" if in_stage_3 else "single_partition_of_fp32_groups"
    inner = [r["optimizer_state_dict" if in_stage_3 else "base_optimizer_state"] for r in ranks]
    if isinstance(inner[0], list):  # An elastic checkpoint keeps the states, and no settings.
        rates = (top.get("lr_scheduler") or {}).get("_last_lr")
        inner = [_as_state_dict(states, rates) for states in inner]
    cut = flat.cut_across if in_stage_3 else flat.cut_in_turn
    groups = []
    for group in inner[0]["param_groups"]:
        groups.append(SavedGroup(flat.settings_of(group), []))
        for number in group["params"]:
            names = list(top["param_shapes"][number])
            shapes = [as_shape(shape) for shape in top["param_shapes"][number].values()]
            masters = cut([rank[masters_key][number] for rank in ranks], shapes)
            for name, master in zip(names, masters, strict=True):
                _take_master(snapshot, name, master)
            states = [theirs["state"].get(number, {}) for theirs in inner]
            # All buffers step together, so one that alone has no state kept it somewhere else.
            if states[0] or not any(inner[0]["state"].values()):
                groups[-1].names += names
                cut_states = flat.cut_state(states, shapes, cut)
                snapshot.optimizer_state |= dict(zip(names, cut_states, strict=True))
    snapshot.optimizers = [SavedOptimizer(None, groups)]
    _read_loss_scale(snapshot, ranks[0].get("loss_scaler"), ranks[0].get("dynamic_loss_scale"))


def _as_state_dict(states: list[State], rates: list[float] | None) -> State:
    groups = [{"params": [n], **({"lr": rates[n]} if rates else {})} for n in range(len(states))]
    return {"state": dict(enumerate(states)), "param_groups": groups}


def _take_master(snapshot: Snapshot, name: str, master: Stored) -> None:
    weight = snapshot.model.get(name)
    if isinstance(weight, Stored) and weight.dtype != master.dtype:
        snapshot.masters[name] = weight.dtype
    snapshot.model[name] = master


def _read_frozen(snapshot: Snapshot, top: State) -> None:
    """In stage 3, the model's file has an empty tensor in the place of each parameter."""
    for name, value in top["module"].items():
        is_empty = isinstance(value, Stored) and not value.size
        if is_empty and snapshot.model[name] is value and name not in snapshot.buffers:
            del snapshot.model[name]
    others = range(1, as_count(top["dp_world_size"]))
    for rank in others:
        snapshot.files.size(_model_file(rank))
    if shapes := top.get("frozen_param_shapes"):
        tops = [top, *(read_archive(snapshot.files, _model_file(rank)) for rank in others)]
        for name, shape in shapes.items():
            fragments = [theirs["frozen_param_fragments"][name] for theirs in tops]
            (snapshot.model[name],) = flat.cut_across(fragments, [as_shape(shape)])


def _read_unpartitioned(snapshot: Snapshot, saved: State) -> None:
    """Stage 0 has torch's own state dict. In 16 bits, a wrapper adds the masters."""
    inner = saved.get("optimizer_state_dict", saved)
    masters = saved.get("fp32_groups_flat") or saved.get("fp32_groups")
    groups = []
    for number, group in enumerate(inner["param_groups"]):
        states = [inner["state"].get(place, {}) for place in group["params"]]
        groups.append(SavedGroup(flat.settings_of(group), [], states, masters and masters[number]))
    snapshot.optimizers = [SavedOptimizer(None, groups)]
    _read_loss_scale(snapshot, saved, saved.get("dynamic_loss_scale"))


def _read_loss_scale(snapshot: Snapshot, scaler: Any, is_dynamic: bool | None) -> None:
    if is_dynamic:
        good_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        snapshot.loss_scale = {"value": scaler["cur_scale"], "good_steps": good_steps}
