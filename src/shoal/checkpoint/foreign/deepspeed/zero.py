"""Reads the optimizer's state and the master weights, as ZeRO's stages 0 to 3 save them."""

from collections.abc import Callable, Iterable
from typing import Any

from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import StoredTensor, as_count, as_shape
from shoal.checkpoint.format.values import State

# Takes a flat buffer's number and rank 0's names for its parameters. Yields the global names in
# each distinct buffer of that number, with the ranks that it is split among.
Holders = Callable[[int, list[str]], Iterable[tuple[list[str], range]]]


def model_file_name(model_rank: int, data_rank: int | None) -> str:
    """Only stage 3 has one for each data-parallel rank."""
    prefix = "" if data_rank is None else f"zero_pp_rank_{data_rank}_"
    return f"{prefix}mp_rank_{model_rank:02}_model_states.pt"


def read_ranks(files: Files, prefix: str, model_rank: int) -> list[State]:
    def of_rank(rank: int) -> Any:
        name = f"{prefix}zero_pp_rank_{rank}_mp_rank_{model_rank:02}_optim_states.pt"
        return read_archive(files, name)["optimizer_state_dict"]

    first = of_rank(0)
    count = first["partition_count"]
    return [first, *map(of_rank, range(1, max(count) if isinstance(count, list) else count))]


def read_shards(
    checkpoint: Checkpoint, model_file: State, ranks: list[State], in_stage_3: bool, find: Holders
) -> None:
    """There is a flat buffer for each group or, in stage 3, for each part of a group."""
    masters_key = "fp32_flat_groups" if in_stage_3 else "single_partition_of_fp32_groups"
    inner = [r["optimizer_state_dict" if in_stage_3 else "base_optimizer_state"] for r in ranks]
    if isinstance(inner[0], list):  # An elastic checkpoint keeps the states, and no settings.
        rates = (model_file.get("lr_scheduler") or {}).get("_last_lr")
        inner = [_as_state_dict(states, rates) for states in inner]
    split = flat.split_sharded if in_stage_3 else flat.split_concatenated
    contents = model_file.get("param_shapes") or _flat_shapes(ranks)
    groups = []
    for group in inner[0]["param_groups"]:
        groups.append(SavedGroup(flat.settings_of(group), []))
        for number in group["params"]:
            shapes = [as_shape(shape) for shape in contents[number].values()]
            for names, holders in find(number, list(contents[number])):
                masters = split([ranks[rank][masters_key][number] for rank in holders], shapes)
                for name, master in zip(names, masters, strict=True):
                    take_master(checkpoint, name, master)
                states = [inner[rank]["state"].get(number, {}) for rank in holders]
                # All buffers step together, so one that alone has no state stored it elsewhere.
                if states[0] or not any(inner[0]["state"].values()):
                    groups[-1].names += names
                    split_states = flat.split_state(states, shapes, split)
                    checkpoint.optimizer_state |= dict(zip(names, split_states, strict=True))
    checkpoint.optimizers = [SavedOptimizer(None, groups)]
    read_loss_scale(checkpoint, ranks[0].get("loss_scaler"), ranks[0].get("dynamic_loss_scale"))


def _flat_shapes(ranks: list[State]) -> list[dict[str, tuple[int]]]:
    """Without ZeRO, `BF16_Optimizer` saves no shapes, but each rank names its fragments."""
    groups = []
    for by_rank in zip(*(rank["param_slice_mappings"] for rank in ranks), strict=True):
        sizes: dict[str, int] = {}
        for name, fragment in (item for fragments in by_rank for item in fragments.items()):
            sizes[name] = sizes.get(name, 0) + fragment["numel"]
        groups.append({name: (size,) for name, size in sizes.items()})
    return groups


def _as_state_dict(states: list[State], rates: list[float] | None) -> State:
    groups = [{"params": [n], **({"lr": rates[n]} if rates else {})} for n in range(len(states))]
    return {"state": dict(enumerate(states)), "param_groups": groups}


def take_master(checkpoint: Checkpoint, name: str, master: StoredTensor) -> None:
    weight = checkpoint.model.get(name)
    if isinstance(weight, StoredTensor) and weight.dtype != master.dtype:
        checkpoint.compute_dtypes[name] = weight.dtype
    checkpoint.model[name] = master


def read_frozen(checkpoint: Checkpoint, model_file: State) -> None:
    """In stage 3, the model's file has an empty tensor in place of each parameter."""
    for name, value in model_file["module"].items():
        is_empty = isinstance(value, StoredTensor) and not value.size
        if is_empty and checkpoint.model[name] is value and name not in checkpoint.buffers:
            del checkpoint.model[name]
    others = range(1, as_count(model_file["dp_world_size"]))
    for rank in others:
        checkpoint.files.size(model_file_name(0, rank))
    if shapes := model_file.get("frozen_param_shapes"):
        rest = [read_archive(checkpoint.files, model_file_name(0, rank)) for rank in others]
        for name, shape in shapes.items():
            fragments = [each["frozen_param_fragments"][name] for each in (model_file, *rest)]
            (checkpoint.model[name],) = flat.split_sharded(fragments, [as_shape(shape)])


def read_unsharded(checkpoint: Checkpoint, saved: State) -> None:
    """Stage 0 has torch's own state dict. In 16 bits, a wrapper adds the master weights."""
    inner = saved.get("optimizer_state_dict", saved)
    masters = saved.get("fp32_groups_flat") or saved.get("fp32_groups")
    groups = []
    for number, group in enumerate(inner["param_groups"]):
        states = [inner["state"].get(index, {}) for index in group["params"]]
        groups.append(SavedGroup(flat.settings_of(group), [], states, masters and masters[number]))
    checkpoint.optimizers = [SavedOptimizer(None, groups)]
    read_loss_scale(checkpoint, saved, saved.get("dynamic_loss_scale"))


def read_loss_scale(checkpoint: Checkpoint, scaler: Any, is_dynamic: bool | None) -> None:
    if is_dynamic:
        good_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        checkpoint.loss_scale = {"value": scaler["cur_scale"], "good_steps": good_steps}
