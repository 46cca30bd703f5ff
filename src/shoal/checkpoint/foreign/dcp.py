"""Reads the checkpoints of torch.distributed.checkpoint (DCP).

DCP saves any nested dict, so its parts are recognised by their structure. An optimizer has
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
from shoal.checkpoint.format.contents import Checkpoint, SavedGroup, SavedOptimizer, SavedScheduler
from shoal.checkpoint.format.files import Files
from shoal.checkpoint.format.stored import Piece, StoredTensor, as_count, as_shape
from shoal.checkpoint.format.values import State, read_all
from shoal.errors import CheckpointError
from shoal.sharding.layout.slices import Box

METADATA = ".metadata"

KeyPath = tuple[str | int, ...]  # The keys that lead to a value in the nested dict.
Leaves = dict[KeyPath, Any]


class _Chunk:
    """One chunk of a tensor. Each is a `torch.save` archive, which is opened only when needed."""

    def __init__(self, files: Files, location: State, dtype: torch.dtype, box: Box) -> None:
        self._files, self._location, self._kind = files, location, (dtype, box.shape)

    def verify(self, span: range) -> None:
        self._tensor.verify(span)

    def read(self, start: int, out: Tensor) -> None:
        self._tensor.read_into(range(start, start + len(out)), out)

    @cached_property
    def _tensor(self) -> StoredTensor:
        tensor = _read_item(self._files, self._location)
        if not isinstance(tensor, StoredTensor) or (tensor.dtype, tensor.shape) != self._kind:
            name = self._location["relative_path"]
            raise self._files.damaged(name, f"does not hold what {METADATA} says it does")
        return tensor


def matches(names: list[str]) -> bool:
    return any(name == METADATA or name.endswith(".distcp") for name in names)


def read(files: Files) -> Checkpoint:
    with files.parsing(METADATA):
        metadata = unpickle(files.read_whole(METADATA))
        leaves = _read_leaves(files, metadata)
    checkpoint = Checkpoint(files=files, origin="torch.distributed.checkpoint", step=0, model={})
    for key_path in _paths_to(leaves, lambda key: re.match(r"param_groups(\.|$)", str(key))):
        _read_optimizer(checkpoint, _take(leaves, key_path, ("state", "param_groups")))
    # A composite scheduler is taken first, together with the states of its inner schedulers.
    for key_path in sorted(_paths_to(leaves, ("last_epoch", "_schedulers").__contains__), key=len):
        if key_path and (state := _nest(_take(leaves, key_path))):
            checkpoint.schedulers.append(SavedScheduler(None, _fix_scheduler(state)))
    _read_model(checkpoint, leaves)
    checkpoint.step = _find_step(checkpoint, leaves)
    checkpoint.extra = _nest(leaves) or None
    return checkpoint


def _read_leaves(files: Files, metadata: State) -> Leaves:
    locations, ends = {}, Counter[str]()
    for index, location in metadata["storage_data"].items():
        if extensions := location.get("transform_descriptors"):
            raise CheckpointError(
                f"{files.folder} was saved through the extensions {extensions}, which Shoal cannot "
                "undo. Save it again with DCP's plain writer."
            )
        locations[dict(index)["fqn"], dict(index).get("offset")] = location
        name = location["relative_path"]
        ends[name] = max(ends[name], as_count(location["offset"]) + as_count(location["length"]))
    for name, end in ends.items():
        if files.size(name) < end:
            raise files.damaged(name, "has been cut short")

    key_paths, leaves = metadata.get("planner_data") or {}, {}
    for key, entry in metadata["state_dict_metadata"].items():
        key_path = tuple(key_paths.get(key, [key]))
        if not entry:
            leaves[key_path] = _read_item(files, locations[key, None])
            continue
        dtype, pieces = entry["properties"][0], []
        for chunk in entry["chunks"]:
            box = Box(as_shape(chunk["offsets"]), as_shape(chunk["sizes"]))
            if size := math.prod(box.shape):
                location = locations[key, box.offset]
                pieces.append(Piece(box, range(size), _Chunk(files, location, dtype, box)))
        leaves[key_path] = StoredTensor(dtype, as_shape(entry["size"]), pieces)
    return leaves


def _read_item(files: Files, location: State) -> Any:
    extent = range(location["offset"], location["offset"] + location["length"])
    return read_archive(files, location["relative_path"], extent)


def _paths_to(leaves: Leaves, is_wanted: Callable[[Any], object]) -> list[KeyPath]:
    """The paths of the dicts that have a wanted key."""
    found = (r[:at] for r in leaves for at, key in enumerate(r) if is_wanted(str(key)))
    return list(dict.fromkeys(found))


def _take(leaves: Leaves, key_path: KeyPath, only: tuple[str, ...] = ()) -> Leaves:
    """Removes the leaves under `key_path`, and returns them by their relative paths."""
    under = [r for r in leaves if r[: len(key_path)] == key_path and len(r) > len(key_path)]
    chosen = (r for r in under if not only or str(r[len(key_path)]).partition(".")[0] in only)
    return {r[len(key_path) :]: leaves.pop(r) for r in chosen}


def _nest(leaves: Leaves) -> Any:
    """Rebuilds the nested value. DCP makes strings of dict keys, so an integer is a list index."""
    if () in leaves:
        return leaves[()]
    branches: dict[str | int, Leaves] = {}
    for (key, *rest), value in leaves.items():
        branches.setdefault(key, {})[tuple(rest)] = value
    if branches and all(isinstance(key, int) for key in branches):
        return [_nest(branches[key]) for key in sorted(branches)]
    return {key: _nest(branch) for key, branch in branches.items()}


def _fix_scheduler(state: Any) -> Any:
    """Turns `MultiStepLR`'s milestones back into integers, which DCP has made strings."""
    if isinstance(state.get("milestones"), dict):
        state["milestones"] = Counter({int(step): n for step, n in state["milestones"].items()})
    for inner in state.get("_schedulers", ()):
        _fix_scheduler(inner)
    return state


def _read_optimizer(checkpoint: Checkpoint, leaves: Leaves) -> None:
    saved = _nest({_unflatten(key_path): value for key_path, value in leaves.items()})
    states, groups = saved.get("state", {}), saved["param_groups"]
    if isinstance(groups, dict):  # Flattened, with each parameter's settings under its name.
        groups = _regroup(groups)
    optimizer = SavedOptimizer(None, [])
    for group in groups:
        members = group["params"]
        member_states = [states.get(str(member), {}) for member in members]
        if all(isinstance(member, str) for member in members):
            optimizer.groups.append(SavedGroup(flat.settings_of(group), members))
            checkpoint.optimizer_state |= dict(zip(members, member_states, strict=True))
        else:
            optimizer.groups.append(SavedGroup(flat.settings_of(group), [], member_states))
    checkpoint.optimizers.append(optimizer)


def _unflatten(key_path: KeyPath) -> KeyPath:
    """Splits a flattened key such as "state.layers.0.weight.exp_avg"."""
    match = re.fullmatch(r"(state|param_groups)\.(.+)\.([^.]+)", str(key_path[0]))
    return (*match.groups(), *key_path[1:]) if match else key_path


def _regroup(by_name: dict[str, State]) -> list[State]:
    groups: dict[str, State] = {}
    for name, settings in by_name.items():
        key = repr(sorted(read_all(settings).items()))
        groups.setdefault(key, settings | {"params": []})["params"].append(name)
    return list(groups.values())


def _read_model(checkpoint: Checkpoint, leaves: Leaves) -> None:
    scores: dict[KeyPath, tuple[int, int]] = {}
    for key_path, value in leaves.items():
        if isinstance(value, StoredTensor):
            trained, size = scores.get(key_path[:-1], (0, 0))
            is_trained = key_path[-1] in checkpoint.optimizer_state
            scores[key_path[:-1]] = trained + is_trained, size + value.size
    if scores:
        # An EMA of the weights has the same names and size, so the keys' words break ties.
        ranking = {key_path: (*score, *_score_name(key_path)) for key_path, score in scores.items()}
        best, *tied = (each for each in ranking if ranking[each] == max(ranking.values()))
        if tied:
            names = describe_names(".".join(map(str, key_path)) for key_path in (best, *tied))
            raise CheckpointError(
                f"{checkpoint.files.folder} holds several models ({names}), and nothing says "
                'which is meant. Save it again with that one under the key "model".'
            )
        for key_path in [key_path for key_path in leaves if key_path[:-1] == best]:
            if best or (isinstance(leaves[key_path], StoredTensor) and key_path != ("step",)):
                checkpoint.model[str(key_path[-1])] = leaves.pop(key_path)


def _score_name(key_path: KeyPath) -> tuple[bool, ...]:
    words = set(re.findall("[a-z]+", " ".join(map(str, key_path)).lower()))
    is_copy = words & {"ema", "swa", "avg", "average", "averaged", "best", "teacher", "ref"}
    return not is_copy, key_path[-1:] == ("model",), "model" in words


def _find_step(checkpoint: Checkpoint, leaves: Leaves) -> int:
    named = sorted((each for each in leaves if each[-1] in ("step", "global_step")), key=len)
    # A step within some other part, such as a loader, may count anything.
    own = [r for r in named if len(r) == 1 or r[-1] == "global_step" or "train" in str(r[-2])]
    unnamed = [state for group in checkpoint.groups for state in group.unnamed]
    counts = [leaves[key_path] for key_path in own]
    counts += [scheduler.state.get("last_epoch") for scheduler in checkpoint.schedulers]
    counts += [state.get("step") for state in (*checkpoint.optimizer_state.values(), *unnamed)]
    for count in (*counts, *(leaves[key_path] for key_path in named)):
        is_number = isinstance(count, int) or (isinstance(count, StoredTensor) and count.size == 1)
        if is_number and (step := int(read_all(count))) >= 0:
            return as_count(step)
    return 0
