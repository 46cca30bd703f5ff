"""Sends a full parameter from the rank that has its values to the shard groups that hold it.

That rank is its *origin*: rank 0, unless a pipeline's stage or an expert's rank has built it.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal.comm.control.channel import Channel
from shoal.comm.mesh import Mesh
from shoal.errors import ConfigError
from shoal.parallel.model_patch import ModelPatch

Origin = Mapping[str, int]  # Its place along the pipeline and expert axes. The default is 0.


class Origins:
    """All ranks call its methods."""

    def __init__(self, patch: ModelPatch, mesh: Mesh, channel: Channel) -> None:
        self._patch, self._mesh, self._channel = patch, mesh, channel

    def find(self) -> dict[nn.Parameter, Origin]:
        """Of the parameters for which the patch names one."""
        pairs = ((p, at) for m, at in self._patch.origins.items() for p in m.parameters(False))
        origins: dict[nn.Parameter, Origin] = {}
        for parameter, origin in sorted(pairs, key=lambda pair: self._rank_at(pair[1])):
            origins.setdefault(parameter, origin)
        ours = (p for p, at in origins.items() if self._rank_at(at) == self._channel.rank)
        with self._channel.sync_errors() if origins else nullcontext():
            if empty := [self._patch.name_of(p) for p in ours if p.is_meta and p.numel()]:
                raise ConfigError(
                    f"{describe_names(empty)} are on the meta device on the rank that holds them. "
                    "Build a stage's layers and a rank's experts on the CPU, outside zero.Init."
                )
        return origins

    def fetch_buffers(self) -> None:
        by_rank: dict[int, list[Tensor]] = {}
        for module, origin in self._patch.origins.items():
            for buffer in module.buffers(recurse=False):
                by_rank.setdefault(self._rank_at(origin), []).append(buffer)
        for source in sorted(by_rank.keys() - {0}):
            built = self._channel.broadcast_tensors(by_rank[source], source)
            for buffer, values in zip(by_rank[source], built, strict=True):
                buffer.detach().copy_(values)

    def send(
        self, full: Tensor, dtype: torch.dtype, stages: Sequence[int], origin: Origin
    ) -> Tensor:
        """The origin's values, on the first rank of each shard group in those `stages`."""
        mesh, source, first = self._mesh, self._rank_at(origin), origin.get("pipeline", 0)
        is_source = self._channel.rank == source
        is_wanted = mesh.shard.rank == 0 and mesh.pipeline.rank in stages
        is_wanted &= origin.get("expert", mesh.expert.rank) == mesh.expert.rank
        values = torch.empty(full.shape if is_source or is_wanted else 0, dtype=dtype, device="cpu")
        if is_source:
            values.copy_(full.detach())
            for stage in (each for each in stages if each != first):
                dist.send(values, group=mesh.pipeline.group, group_dst=stage)
        elif is_wanted and source in mesh.pipeline.ranks:
            dist.recv(values, group=mesh.pipeline.group, group_src=first)
        axes = [mesh.tensor] if "expert" in origin else [mesh.tensor, mesh.expert]
        for axis in axes if is_wanted else ():
            dist.broadcast(values, group=axis.group, group_src=0)
        return values

    def _rank_at(self, origin: Origin) -> int:
        stage = origin.get("pipeline", 0) * self._channel.size // self._mesh.pipeline.size
        return stage + origin.get("expert", 0) * self._mesh.tensor.size
