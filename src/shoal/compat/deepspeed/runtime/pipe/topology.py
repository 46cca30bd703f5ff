"""Ranks as a grid with named axes, and this rank's place in a pipeline's."""

import itertools
from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shoal.compat.deepspeed import comm
from shoal.compat.deepspeed.config.settings import SEE_DOCS
from shoal.errors import ConfigError


class ProcessTopology:
    """The last axis varies fastest."""

    def __init__(self, axes: Sequence[str], dims: Sequence[int]) -> None:
        self.axes, self.dims = list(axes), list(dims)
        kind: Any = namedtuple("ProcessCoord", self.axes)  # type: ignore[misc]
        self._coordinates = list(itertools.starmap(kind, itertools.product(*map(range, dims))))

    def world_size(self) -> int:
        return len(self._coordinates)

    def get_axis_names(self) -> list[str]:
        return self.axes

    def get_dim(self, axis: str) -> int:
        return self.dims[self.axes.index(axis)] if axis in self.axes else 0

    def get_coord(self, rank: int) -> Any:
        return self._coordinates[rank]

    def get_rank(self, **coordinate: int) -> int:
        if len(ranks := self.filter_match(**coordinate)) != 1:
            raise ValueError(f"{coordinate} is not one place in a grid of {self}.")
        return ranks[0]

    def filter_match(self, **wanted: int) -> list[int]:
        places = enumerate(self._coordinates)
        return [rank for rank, place in places if wanted.items() <= place._asdict().items()]

    def get_axis_list(self, axis: str, idx: int) -> list[int]:
        return self.filter_match(**{axis: idx})

    def get_axis_comm_lists(self, axis: str) -> list[list[int]]:
        """The groups of ranks that differ only along the axis."""
        lines: dict[object, list[int]] = {}
        for rank, place in enumerate(self._coordinates) if axis in self.axes else ():
            lines.setdefault(place._replace(**{axis: 0}), []).append(rank)
        return list(lines.values())

    def __str__(self) -> str:
        return " × ".join(f"{size} {axis}" for axis, size in zip(self.axes, self.dims, strict=True))


class PipeDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data"], [num_pp, num_dp])


class PipeModelDataParallelTopology(ProcessTopology):
    def __init__(self, num_pp: int, num_mp: int, num_dp: int) -> None:
        super().__init__(["pipe", "data", "model"], [num_pp, num_dp, num_mp])


class PipelineParallelGrid:
    """As in DeepSpeed, a "model-parallel" group is all the stages of one pipeline."""

    def __init__(self, topology: ProcessTopology, process_group: Any = None) -> None:
        """All ranks call it."""
        comm.init_distributed()
        self._topo, self.global_rank, self.world_size = (
            topology,
            dist.get_rank(),
            dist.get_world_size(),
        )
        used = [axis for axis in topology.axes if topology.get_dim(axis) > 1]
        if used != [axis for axis in ("pipe", "data") if axis in used]:
            raise ConfigError(
                f'The topology is {topology}, and Shoal takes only "pipe" and then "data". Layers '
                f"cannot be sliced by the script. {SEE_DOCS}"
            )
        if topology.world_size() != self.world_size:
            raise ConfigError(
                f"The topology is {topology}, and the job has {self.world_size} ranks."
            )
        self.pipe_parallel_size = stages = topology.get_dim("pipe") or 1
        self.data_parallel_size = replicas = self.world_size // stages
        self.model_parallel_size = self.slice_parallel_size = 1
        self.stage_id, self.data_parallel_id = divmod(self.global_rank, replicas)
        self.is_first_stage, self.is_last_stage = self.stage_id == 0, self.stage_id == stages - 1
        lines = PipeDataParallelTopology(stages, replicas).get_axis_comm_lists
        self.pp_group, self.dp_group = (
            lines("pipe")[self.data_parallel_id],
            lines("data")[self.stage_id],
        )
        self.pp_proc_group, self.dp_proc_group = (
            dist.new_subgroups_by_enumeration(lines(axis))[0] for axis in ("pipe", "data")
        )

    def topology(self) -> ProcessTopology:
        return self._topo

    def stage_to_global(self, stage_id: int, data: int | None = None) -> int:
        return stage_id * self.data_parallel_size + (
            self.data_parallel_id if data is None else data
        )

    def get_global_rank(self) -> int:
        return self.global_rank

    def get_stage_id(self) -> int:
        return self.stage_id

    def get_pipe_parallel_world_size(self) -> int:
        return self.pipe_parallel_size

    def get_pipe_parallel_group(self) -> Any:
        return self.pp_proc_group

    def get_data_parallel_rank(self) -> int:
        return self.data_parallel_id

    def get_data_parallel_world_size(self) -> int:
        return self.data_parallel_size

    def get_data_parallel_group(self) -> Any:
        return self.dp_proc_group

    def get_slice_parallel_rank(self) -> int:
        return 0

    def get_slice_parallel_world_size(self) -> int:
        return 1

    get_data_parallel_id = get_data_parallel_rank
    get_pipe_parallel_rank = get_pipeline_model_parallel_rank = get_stage_id
    get_pipeline_model_parallel_world_size = get_pipe_parallel_world_size
    get_model_parallel_rank, get_model_parallel_group = get_stage_id, get_pipe_parallel_group
    get_model_parallel_world_size = get_pipe_parallel_world_size
    get_tensor_model_parallel_rank = get_slice_parallel_rank
    get_tensor_model_parallel_world_size = get_slice_parallel_world_size
