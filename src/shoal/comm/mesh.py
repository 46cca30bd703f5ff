"""Where each rank stands when a model is split.

Ranks form a grid of data × sequence × tensor, with the last running fastest.

- A *replica* is the ranks that get the same samples: one place along data.
- An *expert group* is ranks in a row along data and sequence. Each has other experts.
- A *team* is the ranks that have the same slice of the model. ZeRO shards within it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shoal._utils.phases import phase
from shoal.comm.backend import process_group
from shoal.comm.control import bootstrap
from shoal.comm.control.channel import Channel
from shoal.comm.control.group import ControlGroup
from shoal.config import Config
from shoal.errors import ConfigError, RankFailure

BACKEND = process_group.NAME


@dataclass(frozen=True)
class Axis:
    """A group of ranks, and this one's place in it."""

    size: int
    rank: int
    group: Any
    job: ControlGroup

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps collectives. A partner may have left only because it heard of another's failure."""
        try:
            with phase("communication"):
                yield
        except RankFailure as failure:
            self.job.check()
            self.job.abort(failure)
            raise

    def divide(self, count: int) -> list[range]:
        """Each rank's run of `count` things. The low ranks take the extras."""
        least, extras = divmod(count, self.size)
        edges = [least * rank + min(rank, extras) for rank in range(self.size + 1)]
        return [range(edges[rank], edges[rank + 1]) for rank in range(self.size)]


class Mesh:
    def __init__(self, config: Config, device: torch.device, channel: Channel) -> None:
        """All ranks call it, once `check_degrees` has passed."""
        self._channel, self._device = channel, device
        tensor, sequence, expert = config.degrees
        grid = torch.arange(channel.size, device="cpu").view(-1, sequence, tensor)
        rows = grid.view(-1, expert, tensor)
        identity = (
            str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
        )
        self._shares_gpus = len(set(channel.all_gather(identity))) < channel.size
        self.data, self.sequence, self.tensor = (self._make_axis(grid, d) for d in range(3))
        self.expert = self._make_axis(rows, 1)
        self.replica = self._make_axis(grid.flatten(1), 1)  # The replica.
        self.torch = DeviceMesh.from_group(
            [self.data.group, self.sequence.group, self.tensor.group],
            device.type,
            mesh=grid,
            mesh_dim_names=("data", "sequence", "tensor"),
        )
        self.shard_channel = channel
        if tensor * expert > 1:
            members = self._line_through(rows, 0)
            self.shard_channel = Channel(
                bootstrap.form_subgroup(channel.control, members, channel.timeout), channel.timeout
            )

    def _line_through(self, grid: torch.Tensor, dimension: int) -> list[int]:
        lines: list[list[int]] = (
            grid.movedim(dimension, -1).reshape(-1, grid.shape[dimension]).tolist()
        )
        return next(line for line in lines if self._channel.rank in line)

    def _make_axis(self, grid: torch.Tensor, dimension: int) -> Axis:
        members, control = self._line_through(grid, dimension), self._channel.control
        key = tuple(members), BACKEND, self._device, self._channel.timeout
        if key not in control.axes:
            limit = timedelta(seconds=self._channel.timeout)
            group = dist.new_group(members, limit, BACKEND, use_local_synchronization=True)
            if isinstance(group, process_group.Group) and self._shares_gpus:
                group.endpoint.nccl = False
            control.axes[key] = group
        return Axis(len(members), members.index(self._channel.rank), control.axes[key], control)


def check_degrees(config: Config, ranks: int) -> None:
    tensor, sequence, expert = config.degrees

    def refuse(what: str, degree: int, whole: int, of: str) -> None:
        if whole % degree:
            fitting = ", ".join(str(each) for each in range(1, whole + 1) if whole % each == 0)
            raise ConfigError(
                f"{what} is {degree}, which does not divide the {whole} {of}. Start a multiple of "
                f"that with `shoal run -n`, or choose among {fitting}."
            )

    refuse("tensor_parallel", tensor, ranks, "ranks")
    left = "ranks" if tensor == 1 else "groups that tensor_parallel leaves"
    refuse("sequence_parallel", sequence, ranks // tensor, left)
    refuse("expert_parallel", expert, ranks // tensor, left)
    if expert % sequence and sequence % expert:
        raise ConfigError("One of sequence_parallel and expert_parallel must divide the other.")
