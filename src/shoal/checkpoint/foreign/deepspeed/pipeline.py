"""Joins the stages of a pipeline, under the names of a `PipelineModule` that has a single stage.

A layer's file has only its number. The key of a tied layer is found from the optimizer's names,
and where the optimizer has none, the layer keeps its number.
"""

import re
import warnings
from collections import Counter
from dataclasses import replace

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.deepspeed import zero
from shoal.checkpoint.foreign.deepspeed.positions import TIED, StagesGroup
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State, map_stored, read_all


def read_layers(files: Files, names: list[str]) -> dict[str, State]:
    found = (re.fullmatch(r"layer_([0-9]{1,9})-(.*-)?model_states\.pt", name) for name in names)
    layers = {}
    for number, name in sorted((int(match[1]), match[0]) for match in found if match):
        with files.parsing(name):
            layers[str(number)] = dict(read_archive(files, name))
    return layers


def join(stages: list[Checkpoint], layers: dict[str, State], may_lack_layers: bool) -> Checkpoint:
    """The stages have the master weights, and `layers` the weights that they were rounded to."""
    whole = replace(stages[0], model={}, optimizer_state={}, compute_dtypes={})
    whole.buffers = list(dict.fromkeys(name for stage in stages for name in stage.buffers))
    named = {n.partition(".")[0] for stage in stages for n in (*stage.model, *stage.buffers)}
    for number, layer in layers.items():
        prefix = number if number in named else _find_tie(layer, stages) or number
        for name, value in layer.items():
            whole.model.setdefault(f"{prefix}.{name}", value)
    # With MoE layers, a stage's own file has its weights.
    if not may_lack_layers and not any(".deepspeed_moe." in n for s in stages for n in s.model):
        for number in sorted(filter(str.isdecimal, named - layers.keys())):
            raise whole.files.damaged(f"layer_{int(number):02}-model_states.pt", "is missing")
    firsts: State = {}
    for stage in stages:
        whole.compute_dtypes |= stage.compute_dtypes
        for name in (name for name in stage.model if name not in firsts):
            firsts[name] = stage.model[name]
            _take_parameter(whole, stage, name)
    _warn_of_drift(stages, firsts)
    _join_optimizers(whole, stages)
    return whole


def _find_tie(layer: State, stages: list[Checkpoint]) -> str | None:
    """The tied module whose master weights round to this layer's weights."""
    for stage in stages:
        fits: dict[str, bool] = {}
        for match in filter(None, map(TIED.fullmatch, stage.tensors)):
            weight, master = layer.get(match[2]), stage.tensors[match[0]]
            fits[match[1]] = fits.get(match[1], True) and (
                isinstance(weight, StoredTensor)
                and master.shape in (weight.shape, (weight.size,))
                and flat.rounds_to(flat.reshape(master, weight.shape), weight)
            )
        if prefix := next((prefix for prefix in fits if fits[prefix]), None):
            return prefix
    return None


def _take_parameter(whole: Checkpoint, stage: Checkpoint, name: str) -> None:
    master, weight = stage.model[name], whole.model.get(name)
    state = stage.optimizer_state.get(name)
    if isinstance(weight, StoredTensor) and master.shape != weight.shape:
        master = flat.reshape(master, shape := weight.shape)
        state = map_stored(state, lambda each: flat.reshape(each, shape) if each.shape else each)
    zero.take_master(whole, name, master)
    if state is not None:
        whole.optimizer_state[name] = state


def _warn_of_drift(stages: list[Checkpoint], firsts: State) -> None:
    drifted = {
        name
        for stage in stages[1:]
        for name, copy in stage.tensors.items()
        if TIED.fullmatch(name) and copy is not firsts[name]
        if not flat.rounds_to(copy, firsts[name])
    }
    if drifted:
        warnings.warn(
            f"The stages in {stages[0].files.folder} differ in {describe_names(sorted(drifted))}, "
            "as DeepSpeed ties only what tied_weight_attr names. The first stage's are used.",
            stacklevel=1,
        )


def _join_optimizers(whole: Checkpoint, stages: list[Checkpoint]) -> None:
    """A stage may have left out its empty groups, so groups are matched by their settings."""
    parts: dict[tuple[str, int], list[SavedGroup]] = {}
    for stage in stages:
        seen = Counter[str]()
        for group in stage.groups:
            # Apex counts steps in the group, and not in an empty one.
            settings = repr(sorted(read_all(group.settings | {"step": None}).items()))
            parts.setdefault((settings, seen[settings]), []).append(group)
            seen[settings] += 1
    fullest = max(stages, key=lambda stage: len(stage.groups))
    places = {id(group): place for place, group in enumerate(fullest.groups)}
    groups = []
    for found in sorted(parts.values(), key=lambda f: min(places.get(id(g), 1 << 30) for g in f)):
        names = list(dict.fromkeys(name for group in found for name in group.names))
        settings_of_all = {key: value for group in found for key, value in group.settings.items()}
        is_unnamed = any(group.unnamed for group in found)
        groups.append(StagesGroup.of(found) if is_unnamed else SavedGroup(settings_of_all, names))
    whole.optimizers = [SavedOptimizer(None, groups)] if groups else []
    whole.schedulers = fullest.schedulers
