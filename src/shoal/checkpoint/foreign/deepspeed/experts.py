"""Reads the experts of `MoE` layers. A rank numbers its own from 0, and here all are numbered."""

import re
from collections.abc import Iterator
from dataclasses import replace

from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.deepspeed import zero
from shoal.checkpoint.foreign.deepspeed.positions import EXPERT, ExpertsGroup
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup
from shoal.checkpoint.format.stored import as_count
from shoal.checkpoint.format.values import State


def has_experts(model_file: State) -> bool:
    return any(".deepspeed_moe.gate." in f".{name}" for name in model_file["module"] or ())


def read_weights(
    part: Checkpoint, model_file: State, names: list[str], model_rank: int
) -> dict[str, int]:
    """Returns the number of experts in each layer, by the prefix of their names."""
    counts, totals = model_file.get("num_experts") or [], {}
    if not has_experts(model_file) and not any(
        re.match("layer_[0-9]+_expert_", name) for name in names
    ):
        return {}
    if not isinstance(counts, list):  # The client state has replaced it.
        counts = _count_files(names, model_rank)
    buffers = {(match[1], match[3]) for match in map(EXPERT.fullmatch, part.buffers) if match}
    part.buffers = [name for name in part.buffers if not EXPERT.fullmatch(name)]
    for layer, count in enumerate(counts):
        for expert in range(as_count(count)):
            file = f"layer_{layer}_expert_{expert}_mp_rank_{model_rank:02}_model_states.pt"
            with part.files.parsing(file):
                for name, value in read_archive(part.files, file).items():
                    if not (match := EXPERT.fullmatch(name)) or int(match[2]) != expert:
                        raise ValueError(f"{name!r} does not belong to this expert")
                    part.model[name], totals[match[1]] = value, count
                    part.buffers += [name] * ((match[1], match[3]) in buffers)
    return totals


def find_holders(totals: dict[str, int], model_file: State, ranks: list[State]) -> zero.Holders:
    """A group of experts is split only among the ranks that have the same experts."""

    def find(number: int, names: list[str]) -> Iterator[tuple[list[str], range]]:
        counts, world = ranks[0]["partition_count"], len(ranks)
        count = counts[number] if isinstance(counts, list) else counts
        if (size := world // count) == 1:
            yield names, range(world)
            return
        is_blocked = _is_data_first(model_file, ranks, number)
        for rank in range(size):
            holders = range(world)[rank * count :][:count]
            renamed = [_global_name(name, totals, rank, size) for name in names]
            yield renamed, holders if is_blocked else range(rank, world, size)

    return find


def read_unsharded(part: Checkpoint, names: list[str], model_rank: int) -> None:
    """In stage 0, each expert-parallel rank saves a whole optimizer, with its own experts."""
    suffix = f"_mp_rank_{model_rank:02}_optim_states.pt"
    found = (re.fullmatch(f"expp_rank_([0-9]{{1,9}}){suffix}", name) for name in names)
    count = max((int(match[1]) + 1 for match in found if match), default=0)
    ranks: list[list[SavedGroup]] = []
    while len(ranks) < count:
        saved = read_archive(part.files, f"expp_rank_{len(ranks)}{suffix}")["optimizer"]
        if not saved:
            return
        zero.read_unsharded(part, saved)
        ranks.append(part.groups)
        labels = (re.fullmatch("ep_size_([0-9]+)", str(g.settings.get("name"))) for g in ranks[0])
        count = max([count, *(int(match[1]) for match in labels if match)])
    if ranks:
        groups = [ExpertsGroup.of(parts) for parts in zip(*ranks, strict=True)]
        part.optimizers = [replace(part.optimizers[0], groups=[*groups])]


def _count_files(names: list[str], model_rank: int) -> list[int]:
    pattern = rf"layer_([0-9]{{1,4}})_expert_([0-9]{{1,9}})_mp_rank_{model_rank:02}_.*"
    found = sorted((int(m[1]), int(m[2]) + 1) for n in names if (m := re.fullmatch(pattern, n)))
    counts = dict(found)
    return [counts.get(layer, 1) for layer in range(max(counts, default=0) + 1)]


def _global_name(name: str, totals: dict[str, int], rank: int, size: int) -> str:
    if not (match := EXPERT.fullmatch(name)):
        raise ValueError(f"{name!r} is in a group of experts, and is in no MoE layer")
    return f"{match[1]}{rank * totals[match[1]] // size + int(match[2])}{match[3]}"


def _is_data_first(model_file: State, ranks: list[State], number: int) -> bool:
    """Whether neighbouring ranks have the same experts."""
    if isinstance(config := model_file.get("ds_config"), dict):
        return bool(config.get("use_data_before_expert_parallelism"))
    # Only the config's path was saved. Ranks with other experts start with the same fragments.
    first, second = (rank.get("param_slice_mappings") for rank in ranks[:2])
    return bool(first and second and first[number] != second[number])
