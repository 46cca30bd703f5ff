"""Joins the stages of a pipeline, under the names of a `PipelineModule` that has a single stage.

A layer's file has only its number. The key of a tied layer is found from the optimizer's names,
and where the optimizer has none, the layer keeps its number.
"""

import re
import warnings
from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import or_

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.deepspeed import zero
from shoal.checkpoint.foreign.deepspeed.positions import TIED, StagesGroup, elementwise
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer, SavedScheduler
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State, find_stored, map_stored, read_all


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
        # Every stage has the loss function's parameters, and only the last trains them.
        for name in (n for n in stage.model if n not in firsts or n.startswith("loss_fn.")):
            firsts[name] = stage.model[name]
            _take_parameter(whole, stage, name)
    _warn_of_drift(stages, firsts)
    _join_optimizers(whole, stages)
    whole.doubts = _find_unsaved(stages, layers)
    for doubt in whole.doubts:
        warnings.warn(doubt, stacklevel=1)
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


def _find_unsaved(stages: list[Checkpoint], layers: dict[str, State]) -> list[str]:
    """Where the optimizer has no names, only its shapes can show that a layer's file is missing."""
    by_layer = [Counter(each.shape for each in find_stored(layer)) for layer in layers.values()]
    saved = sum(by_layer, Counter(t.shape for stage in stages for t in stage.tensors.values()))
    moments: list[StoredTensor] = []
    for stage in stages:
        groups = (group for group in stage.groups if not isinstance(group.masters, StoredTensor))
        own = [a for group in groups for state in group.unnamed for a in elementwise(state)[:1]]
        for moment in own:
            if any(flat.rounds_to(moment, earlier) for earlier in moments):
                # It is tied, and with a `forward_fn` this stage saves none of its module.
                saved += reduce(or_, (c for c in by_layer if c[moment.shape]), Counter())
        moments += own
    return [
        f"A layer's file may be missing from {stages[0].files.folder}, as the optimizer has state "
        f"for a weight of shape {shape} that none holds."
        for shape in list(Counter(moment.shape for moment in moments) - saved)[:1]
    ]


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
    homes = {id(g): (stage, at) for stage in stages for at, g in enumerate(stage.groups)}
    groups, origins = [], []
    for found in sorted(parts.values(), key=lambda f: min(places.get(id(g), 1 << 30) for g in f)):
        names = list(dict.fromkeys(name for group in found for name in group.names))
        known = {name for group in found for name in group.names if name not in group.assumed}
        settings_of_all = {key: value for group in found for key, value in group.settings.items()}
        named = SavedGroup(settings_of_all, names, assumed=frozenset(names) - known)
        groups.append(StagesGroup.of(found) if any(group.unnamed for group in found) else named)
        origins.append(homes[id(found[0])])
    whole.optimizers = [SavedOptimizer(None, groups)] if groups else []
    if groups and all(stage.schedulers for stage, _ in origins):
        sources = [(stage.schedulers[0].state, len(stage.groups), at) for stage, at in origins]
        whole.schedulers = [SavedScheduler(None, flat.join_schedules(sources))]
