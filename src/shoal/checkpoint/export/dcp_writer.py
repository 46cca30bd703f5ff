"""Writes a snapshot through torch.distributed.checkpoint, as its `get_state_dict` lays one out."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shoal.checkpoint.format.snapshot import Snapshot, State
from shoal.checkpoint.format.stored import Stored
from shoal.checkpoint.format.values import read_all, replace_stored
from shoal.hf.models import plain_name

# Torch's loader wants every key of a group, and a checkpoint leaves out those that choose the code.
_DEFAULTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class _Planner(dcp.DefaultSavePlanner):
    """Plans with tensors that have no memory, and reads each only when it is written."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def stand_in(self, like: Stored, dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
        tensor = torch.empty(like.shape, dtype=dtype, device="meta")
        self._readers[id(tensor)] = tensor, read
        return tensor

    def lookup_object(self, index: Any) -> Any:
        value = self.state_dict[index.fqn]
        return self._readers[id(value)][1]() if id(value) in self._readers else value


def write_dcp(
    snapshot: Snapshot,
    folder: Path,
    cast: Callable[[str], torch.dtype],
    convert: Callable[[str, Tensor, torch.dtype], Tensor],
) -> None:
    planner = _Planner()

    def weight(name: str, value: Any) -> Any:
        if not isinstance(value, Stored):
            return read_all(value)
        return planner.stand_in(value, cast(name), lambda: convert(name, value.read(), cast(name)))

    def later(value: Any) -> Any:
        return replace_stored(value, lambda each: planner.stand_in(each, each.dtype, each.read))

    contents: State = {
        "model": {plain_name(name): weight(name, value) for name, value in snapshot.model.items()},
        "step": snapshot.step,
    }
    is_named = not any(group.unnamed for each in snapshot.optimizers for group in each.groups)
    if snapshot.optimizers and is_named:
        contents["optimizer"] = later(_describe_optimizers(snapshot))
    if snapshot.outside:
        contents["outside"] = later(snapshot.outside)
    for number, scheduler in enumerate(snapshot.schedulers):
        contents[f"scheduler{number or ''}"] = read_all(scheduler.state)
    # Into one file, DCP would keep every tensor in memory until the last is written.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(contents, storage_writer=writer, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        raise failure.failures[0][0] from None


def _describe_optimizers(snapshot: Snapshot) -> State:
    states, groups = {}, []
    for optimizer in snapshot.optimizers:
        decay = {"decoupled_weight_decay": optimizer.kind == "AdamW"}
        for group in optimizer.groups:
            groups.append(_DEFAULTS | decay | group.settings)
            groups[-1]["params"] = list(map(plain_name, group.names))
    for name, state in snapshot.optimizer_state.items():
        states[plain_name(name)] = dict(state)
        if isinstance(state.get("step"), int):  # Torch counts in a tensor.
            states[plain_name(name)]["step"] = torch.tensor(float(state["step"]))
    return {"state": states, "param_groups": groups}
