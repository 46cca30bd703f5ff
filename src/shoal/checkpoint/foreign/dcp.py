"""Reads the checkpoints of torch.distributed.checkpoint (DCP).

DCP saves any nested dict, so what is what must be told from its shape. An optimizer is a part with
`param_groups`, a scheduler has `last_epoch`, and the model is the part with the most weights.
"""

import math
import re
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shoal._utils.formatting import describe_names
from shoal.checkpoint.foreign import flat
from shoal.checkpoint.foreign.archives import read_archive
from shoal.checkpoint.foreign.pickles import unpickle
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.snapshot import (
    SavedGroup,
    SavedOptimizer,
    SavedScheduler,
    Snapshot,
    State,
)
from shoal.checkpoint.format.stored import Piece, Stored, as_count, as_shape
from shoal.checkpoint.format.values import read_all
from shoal.errors import CheckpointError
from shoal.sharding.layout.slices import Box

METADATA = ".metadata"

Route = tuple[str | int, ...]  # The keys that lead to a value.
Leaves = dict[Route, Any]


class _Chunk:
    """A box of a tensor, which is an archive of its own. That is opened only if it is needed."""

    def __init__(self, files: Files, place: State, dtype: torch.dtype, box: Box) -> None:
        self._files, self._place, self._kind = files, place, (dtype, box.shape)

    def verify(self, span: range) -> None:
        self._tensor.verify(span)

    def read(self, start: int, out: Tensor) -> None:
        self._tensor.read_into(range(start, start + len(out)), out)

    @cached_property
    def _tensor(self) -> Stored:
        tensor = _read_item(self._files, self._place)
        if not isinstance(tensor, Stored) or (tensor.dtype, tensor.shape) != self._kind:
            name = self._place["relative_path"]
            raise self._files.damaged(name, f"does not hold what {METADATA} says it does")
        return tensor


def read(files: Files) -> Snapshot:
    with files.parsing(METADATA):
        metadata = unpickle(files.read_whole(METADATA))
        leaves = _read_leaves(files, metadata)
    snapshot = Snapshot(files=files, origin="torch.distributed.checkpoint", step=0, model={})
    for route in _routes_to(leaves, lambda key: re.match(r"param_groups(\.|$)", str(key))):
        _read_optimizer(snapshot, _take(leaves, route, ("state", "param_groups")))
    # A scheduler that is made of others comes first, and takes theirs with it.
    for route in sorted(_routes_to(leaves, ("last_epoch", "_schedulers").__contains__), key=len):
        if route and (state := _nest(_take(leaves, route))):
            snapshot.schedulers.append(SavedScheduler(None, _mend_scheduler(state)))
    _read_model(snapshot, leaves)
    snapshot.step = _find_step(snapshot, leaves)
    snapshot.extra = _nest(leaves) or None
    return snapshot


def _read_leaves(files: Files, metadata: State) -> Leaves:
    places, ends = {}, Counter[str]()
    for index, place in metadata["storage_data"].items():
        if place.get("transform_descriptors"):
            raise CheckpointError(
                f"{files.folder} was saved through the extensions {place['transform_descriptors']}"
                ", which Shoal cannot undo. Save it again with DCP's plain writer."
            )
        places[dict(index)["fqn"], dict(index).get("offset")] = place
        name = place["relative_path"]
        ends[name] = max(ends[name], as_count(place["offset"]) + as_count(place["length"]))
    for name, end in ends.items():
        if files.size(name) < end:
            raise files.damaged(name, "has been cut short")

    routes, leaves = metadata.get("planner_data") or {}, {}
    for key, entry in metadata["state_dict_metadata"].items():
        route = tuple(routes.get(key, [key]))
        if not entry:
            leaves[route] = _read_item(files, places[key, None])
            continue
        dtype, pieces = entry["properties"][0], []
        for chunk in entry["chunks"]:
            box = Box(as_shape(chunk["offsets"]), as_shape(chunk["sizes"]))
            if size := math.prod(box.shape):
                place = places[key, box.offset]
                pieces.append(Piece(box, range(size), _Chunk(files, place, dtype, box)))
        leaves[route] = Stored(dtype, as_shape(entry["size"]), pieces)
    return leaves


def _read_item(files: Files, place: State) -> Any:
    extent = range(place["offset"], place["offset"] + place["length"])
    return read_archive(files, place["relative_path"], extent)


def _routes_to(leaves: Leaves, is_wanted: Callable[[Any], object]) -> list[Route]:
    """To the dicts that have such a key."""
    found = (r[:at] for r in leaves for at, key in enumerate(r) if is_wanted(str(key)))
    return list(dict.fromkeys(found))


def _take(leaves: Leaves, route: Route, only: tuple[str, ...] = ()) -> Leaves:
    """Removes what lies under `route`, and returns it with the rest of each route."""
    under = [r for r in leaves if r[: len(route)] == route and len(r) > len(route)]
    chosen = (r for r in under if not only or str(r[len(route)]).partition(".")[0] in only)
    return {r[len(route) :]: leaves.pop(r) for r in chosen}


def _nest(leaves: Leaves) -> Any:
    """DCP turns the keys of dicts into strings, so a number is a place in a list."""
    if () in leaves:
        return leaves[()]
    branches: dict[str | int, Leaves] = {}
    for (key, *rest), value in leaves.items():
        branches.setdefault(key, {})[tuple(rest)] = value
    if branches and all(isinstance(key, int) for key in branches):
        return [_nest(branches[key]) for key in sorted(branches)]
    return {key: _nest(branch) for key, branch in branches.items()}


def _mend_scheduler(state: Any) -> Any:
    """Makes numbers of `MultiStepLR`'s milestones again, or it would never meet one."""
    if isinstance(state.get("milestones"), dict):
        state["milestones"] = Counter({int(step): n for step, n in state["milestones"].items()})
    for inner in state.get("_schedulers", ()):
        _mend_scheduler(inner)
    return state


def _read_optimizer(snapshot: Snapshot, leaves: Leaves) -> None:
    saved = _nest({_unflatten(route): value for route, value in leaves.items()})
    states, groups = saved.get("state", {}), saved["param_groups"]
    if isinstance(groups, dict):  # Flattened, with each parameter's settings under its name.
        groups = _regroup(groups)
    optimizer = SavedOptimizer(None, [])
    for group in groups:
        members = group["params"]
        ours = [states.get(str(member), {}) for member in members]
        if all(isinstance(member, str) for member in members):
            optimizer.groups.append(SavedGroup(flat.settings_of(group), members))
            snapshot.optimizer_state |= dict(zip(members, ours, strict=True))
        else:
            optimizer.groups.append(SavedGroup(flat.settings_of(group), [], ours))
    snapshot.optimizers.append(optimizer)


def _unflatten(route: Route) -> Route:
    """From keys such as "state.layers.0.weight.exp_avg"."""
    match = re.fullmatch(r"(state|param_groups)\.(.+)\.([^.]+)", str(route[0]))
    return (*match.groups(), *route[1:]) if match else route


def _regroup(by_name: dict[str, State]) -> list[State]:
    groups: dict[str, State] = {}
    for name, settings in by_name.items():
        key = repr(sorted(read_all(settings).items()))
        groups.setdefault(key, settings | {"params": []})["params"].append(name)
    return list(groups.values())


def _read_model(snapshot: Snapshot, leaves: Leaves) -> None:
    scores: dict[Route, tuple[int, int]] = {}
    for route, value in leaves.items():
        if isinstance(value, Stored):
            trained, size = scores.get(route[:-1], (0, 0))
            is_trained = route[-1] in snapshot.optimizer_state
            scores[route[:-1]] = trained + is_trained, size + value.size
    if scores:
        # An average of the weights has their names and size too.
        ranking = {route: (*score, *_sounds_like_model(route)) for route, score in scores.items()}
        home, *rivals = (route for route in ranking if ranking[route] == max(ranking.values()))
        if rivals:
            names = describe_names(".".join(map(str, route)) for route in (home, *rivals))
            raise CheckpointError(
                f"{snapshot.files.folder} holds several models alike ({names}), and nothing says "
                'which is meant. Save it again with that one under the key "model".'
            )
        for route in [route for route in leaves if route[:-1] == home]:
            if home or (isinstance(leaves[route], Stored) and route != ("step",)):
                snapshot.model[str(route[-1])] = leaves.pop(route)


def _sounds_like_model(route: Route) -> tuple[bool, ...]:
    words = set(re.findall("[a-z]+", " ".join(map(str, route)).lower()))
    is_copy = words & {"ema", "swa", "avg", "average", "averaged", "best", "teacher", "ref"}
    return not is_copy, route[-1:] == ("model",), "model" in words


def _find_step(snapshot: Snapshot, leaves: Leaves) -> int:
    named = sorted((route for route in leaves if route[-1] in ("step", "global_step")), key=len)
    # A step within some other part, such as a loader, may count anything.
    own = [r for r in named if len(r) == 1 or r[-1] == "global_step" or "train" in str(r[-2])]
    unnamed = [s for each in snapshot.optimizers for group in each.groups for s in group.unnamed]
    counts = [leaves[route] for route in own]
    counts += [scheduler.state.get("last_epoch") for scheduler in snapshot.schedulers]
    counts += [state.get("step") for state in (*snapshot.optimizer_state.values(), *unnamed)]
    for count in (*counts, *(leaves[route] for route in named)):
        is_number = isinstance(count, int) or (isinstance(count, Stored) and count.size == 1)
        if is_number and (step := int(read_all(count))) >= 0:
            return as_count(step)
    return 0
