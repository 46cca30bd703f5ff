"""Writes a checkpoint with torch.distributed.checkpoint (DCP), in `get_state_dict`'s layout."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from shoal.checkpoint.format.contents import Checkpoint
from shoal.checkpoint.format.model_folder import cast
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.format.values import State, map_stored, read_all
from shoal.hf.models import plain_name

# DCP's loader needs every key of a parameter group, and a checkpoint does not store these.
_DEFAULTS = {"foreach": None, "fused": None, "capturable": False, "differentiable": False}


class _Planner(dcp.DefaultSavePlanner):
    """Plans with meta tensors, and reads each real tensor only when it is written."""

    def __init__(self) -> None:
        super().__init__()
        self._readers: dict[int, tuple[Tensor, Callable[[], Tensor]]] = {}

    def placeholder(self, shape: Any, dtype: torch.dtype, read: Callable[[], Tensor]) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        self._readers[id(tensor)] = tensor, read
        return tensor

    def lookup_object(self, index: Any) -> Any:
        value = self.state_dict[index.fqn]
        return self._readers[id(value)][1]() if id(value) in self._readers else value


def write_dcp(checkpoint: Checkpoint, folder: Path, dtype_of: Callable[[str], torch.dtype]) -> None:
    planner = _Planner()

    def weight(name: str, value: Any) -> Any:
        if not isinstance(value, StoredTensor):
            return read_all(value)
        dtype = dtype_of(name)
        return planner.placeholder(value.shape, dtype, lambda: cast(name, value.read(), dtype))

    def lazily(value: Any) -> Any:
        return map_stored(
            value, lambda each: planner.placeholder(each.shape, each.dtype, each.read)
        )

    model = {plain_name(name): weight(name, value) for name, value in checkpoint.model.items()}
    contents: State = {"model": model, "step": checkpoint.step}
    if checkpoint.optimizers and not any(group.unnamed for group in checkpoint.groups):
        contents["optimizer"] = lazily(_describe_optimizers(checkpoint))
    if checkpoint.outside:
        contents["outside"] = lazily(checkpoint.outside)
    for number, scheduler in enumerate(checkpoint.schedulers):
        contents[f"scheduler{number or ''}"] = read_all(scheduler.state)
    # With a single file, DCP would keep every tensor in memory until the last is written.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")
            dcp.save(contents, storage_writer=writer, planner=planner, no_dist=True)
    except dcp.CheckpointException as failure:
        raise failure.failures[0][0] from None


def _describe_optimizers(checkpoint: Checkpoint) -> State:
    states, groups = {}, []
    for optimizer in checkpoint.optimizers:
        decay = {"decoupled_weight_decay": optimizer.kind == "AdamW"}
        for group in optimizer.groups:
            groups.append(_DEFAULTS | decay | group.settings)
            groups[-1]["params"] = list(map(plain_name, group.names))
    for name, state in checkpoint.optimizer_state.items():
        states[plain_name(name)] = dict(state)
        if isinstance(state.get("step"), int):  # Torch's optimizers store it as a tensor.
            states[plain_name(name)]["step"] = torch.tensor(float(state["step"]))
    return {"state": states, "param_groups": groups}
