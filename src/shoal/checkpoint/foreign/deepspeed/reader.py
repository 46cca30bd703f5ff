"""Tells which kind a checkpoint is, and reads what each model-parallel rank saved."""

import re

from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.deepspeed import experts, pipeline, universal, zero
from shoal.checkpoint.format.contents import Checkpoint, SavedScheduler
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.folders import list_folder
from shoal.checkpoint.format.stored import as_count
from shoal.checkpoint.format.values import State
from shoal.errors import CheckpointError

_CONVERT = (
    "Convert it with DeepSpeed's ds_to_universal, and give the folder that this writes, or its tag."
)
# The rest of the model's file is the user's client state, and two counts that a script may need.
_OWN_KEYS = re.compile(
    r"module|buffer_names|optimizer|(frozen_)?param_shapes|shared_params|frozen_param_fragments"
    r"|lr_scheduler|data_sampler|random_ltd|(sparse|csr)_tensor_module_names|global_steps"
    r"|[dm]p_world_size|checkpoint_parallel_dimensions|ds_(config|version|autoep_layers)"
    r"|universal_checkpoint_info"
)


def matches(names: list[str]) -> bool:
    return any(name.endswith("_states.pt") for name in names)


def read(files: Files) -> Checkpoint:
    names = list_folder(files.folder)
    if "offloaded_tensors" in names:
        remedy = "Save it again without that offload."
        raise _refusal(files, "a job that offloads to NVMe", "'offloaded_tensors'", remedy)
    in_stage_3 = any(re.fullmatch(r"zero_pp_rank_.*_model_states\.pt", name) for name in names)
    first = read_archive(files, zero.model_file_name(0, 0 if in_stage_3 else None))
    count = _count_model_ranks(first, names)
    is_pipeline = first["module"] is None or _degree(first, "pp") > 1
    sliced_by = _find_slicing(first, names, 1 if is_pipeline else count)
    if not (is_universal := universal.is_universal(files.folder)):
        if sliced_by:
            raise _refusal(files, "a tensor-parallel job", sliced_by, _CONVERT)
        if first.get("ds_autoep_layers") or first.get("autoep_layers"):
            raise _refusal(files, "AutoEP", "'ds_autoep_layers'", _CONVERT)
    parts = []
    for rank in range(count):
        name = zero.model_file_name(rank, 0 if in_stage_3 else None)
        model_file = read_archive(files, name) if rank else first
        with files.parsing(name):
            parts.append(part := _start_part(files, model_file))
        if sliced_by:
            universal.drop_slices(part, model_file)
        if is_universal:
            universal.read_optimizer(part, model_file, is_later_stage=is_pipeline and rank > 0)
        else:
            _read_optimizer(part, model_file, names, rank, in_stage_3)
        if in_stage_3 and not sliced_by:
            zero.read_frozen(part, model_file)
        _restore_ties(part, model_file)
    checkpoint = parts[0]
    if is_pipeline or count > 1:
        layers = pipeline.read_layers(files, [] if sliced_by else names)
        checkpoint = pipeline.join(parts, layers, may_lack_layers=is_universal)
    if is_universal:
        checkpoint.left_out = [n for n in checkpoint.buffers if n not in checkpoint.model]
    kinds = [
        "universal" if is_universal else f"stage {_describe_stage(first, in_stage_3)}",
        "pipeline" * is_pipeline,
        "MoE" * experts.has_experts(first),
    ]
    checkpoint.origin = (
        f"DeepSpeed {first.get('ds_version')} ({', '.join(filter(None, kinds))}), "
        f"{first['dp_world_size'] * count}-rank job"
    )
    return checkpoint


def _refusal(files: Files, kind: str, sign: str, remedy: str) -> CheckpointError:
    return CheckpointError(
        f"{files.folder} is a DeepSpeed checkpoint of {kind}, as {sign} shows, and Shoal cannot "
        f"read those. {remedy}"
    )


def _degree(model_file: State, axis: str) -> int:
    """Older versions do not save it."""
    return as_count(model_file.get("checkpoint_parallel_dimensions", {}).get(f"{axis}_degree", 1))


def _count_model_ranks(model_file: State, names: list[str]) -> int:
    found = (re.search(r"mp_rank_([0-9]{1,9})_.*_states\.pt$", name) for name in names)
    declared = as_count(model_file.get("mp_world_size", 1)), _degree(model_file, "pp")
    return max(1, *declared, *(int(match[1]) + 1 for match in found if match))


def _find_slicing(model_file: State, names: list[str], count: int) -> str | None:
    """What shows that weights are sliced, where `count` ranks are no stages of a pipeline."""
    pattern = r"layer_[0-9]+-.*_0*[1-9][0-9]*-.*" + r"|.*mp_rank_(?!00_)[0-9]+_.*" * (count > 1)
    if found := next((name for name in sorted(names) if re.fullmatch(pattern, name)), None):
        return repr(found)
    # Sequence parallelism is saved as a `tp_degree` too, but has one model-parallel rank.
    is_sliced = _degree(model_file, "tp") > 1 and model_file["mp_world_size"] > 1
    return "its first rank's file" if count > 1 or is_sliced else None


def _describe_stage(model_file: State, in_stage_3: bool) -> str:
    return "3" if in_stage_3 else "1 or 2" if model_file.get("param_shapes") else "0"


def _start_part(files: Files, model_file: State) -> Checkpoint:
    schedule = model_file.get("lr_scheduler")
    extra = {key: value for key, value in model_file.items() if not _OWN_KEYS.fullmatch(key)}
    if experts.has_experts(model_file) and isinstance(extra.get("num_experts"), list):
        del extra["num_experts"]
    return Checkpoint(
        files=files,
        origin="",
        step=as_count(model_file["global_steps"]),
        model=dict(model_file["module"] or {}),
        buffers=list(model_file.get("buffer_names") or ()),
        schedulers=[SavedScheduler(None, schedule)] if schedule else [],
        extra=extra or None,
    )


def _read_optimizer(
    part: Checkpoint, model_file: State, names: list[str], rank: int, in_stage_3: bool
) -> None:
    totals = experts.read_weights(part, model_file, names, rank)
    # Users delete the optimizer's files to save space. Before stage 3, the weights remain.
    found = (re.fullmatch(r"(bf16_)?zero_pp_rank_.*_optim_states\.pt", name) for name in names)
    prefixes = [match[1] or "" for match in found if match]
    saved = model_file.get("optimizer") or {}
    is_sharded = model_file.get("param_shapes") or "partition_count" in saved
    if is_sharded and (prefixes or in_stage_3):
        ranks = zero.read_ranks(part.files, max(prefixes, default=""), rank)
        holders = experts.find_holders(totals, model_file, ranks)
        zero.read_shards(part, model_file, ranks, in_stage_3, holders)
    elif totals and not is_sharded:
        experts.read_unsharded(part, names, rank)
    elif saved and not is_sharded:
        zero.read_unsharded(part, saved)


def _restore_ties(part: Checkpoint, model_file: State) -> None:
    order = [*(model_file["module"] or ()), *part.model]
    for alias, owner in (model_file.get("shared_params") or {}).items():
        if owner in part.model:
            part.model[alias] = part.model[owner]
    part.model = {name: part.model[name] for name in order if name in part.model}
