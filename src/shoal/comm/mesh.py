"""The mesh: which ranks work together in each kind of parallelism.

Ranks form a grid of pipeline × data × sequence × tensor, with the last varying fastest. So the
pipeline, which sends the least, is the axis that crosses hosts. The others are views of that grid:

- A *replica* is the ranks that get the same samples: one index along data.
- An *expert group* is consecutive ranks along data and sequence. Each has different experts.
- A *shard group* is the ranks that have the same slice of the model. ZeRO shards within it.
- Hybrid sharding divides a shard group into *partition groups* of consecutive ranks, each with a
  copy of the weights. A *replication group* is the ranks that have the same part of those copies.
- Under DiLoCo or a 1-bit optimizer, each copy is a shard group of its own instead: a *worker*.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shoal._utils.phases import phase
from shoal.comm.backend import process_group
from shoal.comm.control import bootstrap, exchange
from shoal.comm.control.channel import Channel
from shoal.comm.watch import collective_watch
from shoal.config import Config
from shoal.errors import ConfigError, RankFailure
from shoal.job import job
from shoal.system import devices

T = TypeVar("T")

BACKEND = process_group.NAME
_UNLIMITED = 7 * 24 * 3600.0  # Seconds.


@dataclass
class Axis:
    """A group of ranks, and this rank's index in it."""

    ranks: list[int]
    rank: int
    size: int
    group: Any = None  # Its process group and the job's control group, once the mesh is connected.
    control: Any = None
    name: str = ""  # By which a compiled graph finds it, from then on.

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Wraps collectives. If a peer left because another rank failed, it names that rank."""
        watch = collective_watch()
        watch.in_layer = True
        try:
            with phase("communication"):
                yield
        except RankFailure as failure:
            self.control.check()
            self.control.abort(failure)
            raise
        finally:
            watch.in_layer = False

    def all_gather(self, value: Any, width: int = exchange.WIDTH) -> list[Any]:
        """Every rank's small value. It takes a second collective if one exceeds `width` bytes."""
        with self.guard():
            return exchange.all_gather(self.group, value, width)

    def divide(self, count: int) -> list[range]:
        """Each rank's range of `count` items. The lowest ranks take the remainder."""
        least, extras = divmod(count, self.size)
        edges = [least * rank + min(rank, extras) for rank in range(self.size + 1)]
        return [range(edges[rank], edges[rank + 1]) for rank in range(self.size)]


class _ConnectedAxes(dict[str, Axis]):
    """By name."""


def find_axis(name: str) -> Axis:
    return job.state(_ConnectedAxes)[name]


class Mesh:
    def __init__(self, config: Config, rank: int, ranks: int, has_workers: bool = False) -> None:
        check_degrees(config, ranks)
        tensor, sequence, expert = config.degrees
        self.splits_layers = max(config.degrees) > 1
        self.is_model_parallel = self.splits_layers or config.pipeline_parallel > 1
        stages = config.pipeline_parallel
        self._grid = grid = torch.arange(ranks, device="cpu").view(stages, -1, sequence, tensor)
        self.pipeline, self.data, self.sequence, self.tensor = (
            _axis(grid, dimension, rank) for dimension in range(4)
        )
        # For messages to later stages and to earlier ones. In one group, NCCL could deadlock.
        self.links = _axis(grid, 0, rank), _axis(grid, 0, rank)
        experts = grid.view(stages, -1, expert, tensor)
        self.shard, self.expert = (_axis(experts, dimension, rank) for dimension in (1, 2))
        by_replica = grid.transpose(0, 1).flatten(1)
        self.replica = _axis(by_replica, 1, rank)
        self.replicas: list[list[int]] = by_replica.tolist()  # The ranks of each.
        self.replica_stage = _axis(grid.flatten(2), 2, rank)  # Those that run the same blocks too.
        copies = ranks if has_workers and config.replicas == 1 else config.replicas
        hybrid = grid.view(stages, copies, -1, expert * tensor)
        self.replicate, self.partition = (_axis(hybrid, dimension, rank) for dimension in (1, 2))
        self.workers = Axis([rank], 0, 1)  # The ranks that have the same shard in each.
        if has_workers:
            self.workers, self.replicate, self.shard = self.replicate, self.workers, self.partition
        self._partitions = hybrid.movedim(2, -1).flatten(0, 2)

    def partitions_are_on_one_host(self, hosts: Sequence[Sequence[int]]) -> bool:
        leaders = {rank: ranks[0] for ranks in hosts for rank in ranks}
        return all(len({leaders[r] for r in ranks}) == 1 for ranks in self._partitions.tolist())

    def per_replica(self, by_rank: Sequence[T]) -> list[T]:
        """The entries of each replica's first rank."""
        return [by_rank[ranks[0]] for ranks in self.replicas]

    def connect(self, device: torch.device, channel: Channel) -> DeviceMesh:
        """Creates the process groups of the axes. All ranks call it."""
        shares_gpus = len(set(channel.all_gather(devices.identity(device)))) < channel.size
        groups = channel.control.axis_groups
        named = {"data": self.data, "sequence": self.sequence, "tensor": self.tensor}
        axes = [*named.values(), self.expert, self.replica_stage]
        axes += [self.workers] * (self.workers.size > 1)
        if self.pipeline.size > 1:
            named = {"pipeline": self.pipeline} | named
            axes += [self.pipeline, *self.links]
        for axis in axes:
            # A pipeline finds a late rank itself, as a stage may wait for one that only waits.
            link = [axis is each for each in self.links]
            limit = timedelta(seconds=_UNLIMITED if any(link) else channel.timeout)
            key = tuple(axis.ranks), BACKEND, device, limit, *link
            if key not in groups:
                group = dist.new_group(axis.ranks, limit, BACKEND, use_local_synchronization=True)
                if isinstance(group, process_group.Group) and shares_gpus:
                    group.endpoint.library_device = None
                elif isinstance(group, process_group.Group):
                    group.watch(channel.control.check)
                groups[key] = group
            axis.group, axis.control = groups[key], channel.control
            axis.name = axis.group.group_name
            job.state(_ConnectedAxes)[axis.name] = axis
        if self.shard.size < channel.size:
            subgroup = bootstrap.form_subgroup(channel.control, self.shard.ranks, channel.timeout)
            channel.shard_channel = channel.subchannel(subgroup)
        return DeviceMesh.from_group(
            [axis.group for axis in named.values()],
            device.type,
            mesh=self._grid.squeeze(0),
            mesh_dim_names=tuple(named),
        )


def _axis(grid: torch.Tensor, dimension: int, rank: int) -> Axis:
    lines = grid.movedim(dimension, -1).reshape(-1, grid.shape[dimension])
    ranks = lines[(lines == rank).any(1)][0].tolist()
    return Axis(ranks, ranks.index(rank), len(ranks))


def check_degrees(config: Config, ranks: int) -> None:
    tensor, sequence, expert = config.degrees

    def check_divides(what: str, degree: int, whole: int, of: str) -> None:
        if whole % degree:
            divisors = ", ".join(str(each) for each in range(1, whole + 1) if whole % each == 0)
            raise ConfigError(
                f"{what} is {degree}, which does not divide the {whole} {of}. Start a multiple of "
                f"that with `shoal run -n`, or choose among {divisors}."
            )

    check_divides("pipeline_parallel", config.pipeline_parallel, ranks, "ranks")
    ranks //= config.pipeline_parallel
    everyone = "ranks" if config.pipeline_parallel == 1 else "ranks of a pipeline stage"
    check_divides("tensor_parallel", tensor, ranks, everyone)
    left = everyone if tensor == 1 else "groups that tensor_parallel leaves"
    check_divides("sequence_parallel", sequence, ranks // tensor, left)
    check_divides("expert_parallel", expert, ranks // tensor, left)
    sliced = everyone if tensor * expert == 1 else "ranks that have the same slice of the model"
    check_divides("replicas", config.replicas, ranks // (tensor * expert), sliced)
    if expert % sequence and sequence % expert:
        raise ConfigError("One of sequence_parallel and expert_parallel must divide the other.")
