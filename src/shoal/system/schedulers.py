"""A process's rank and job, read from the variables that Slurm and MPI's launchers set."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from shoal.errors import ConfigError
from shoal.system.interfaces import LOOPBACK, is_loopback

# The variables for the rank, the size and the rank within its host. MPI comes first, as mpirun
# may run inside a Slurm job. Slurm's count is that of a step: a batch script is one process.
_VARIABLES = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MVAPICH": ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"),
    "MPI": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
_LOCAL_SIZES = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
DEFAULT_PORT = 29500


@dataclass(frozen=True)
class Task:
    scheduler: str
    rank: int
    size: int
    local_rank: int | None
    environment: Mapping[str, str]

    @property
    def is_alone_on_host(self) -> bool:
        """Whether this is its host's only task, as far as the scheduler says."""
        if local_size := self._lookup(*_LOCAL_SIZES):
            return local_size == "1"
        return self.environment.get("SLURM_STEP_NUM_NODES", str(self.size)) == str(self.size)

    @property
    def has_one_host(self) -> bool:
        """Whether the scheduler says that all tasks share a host."""
        if local_size := self._lookup(*_LOCAL_SIZES):
            return local_size == str(self.size)
        return self._is_by_srun and self._lookup("SLURM_STEP_NUM_NODES") == "1"

    def rendezvous_address(self) -> tuple[str, int]:
        """The address of the first task's host, and a port that differs between Slurm's jobs."""
        port = self._lookup("MASTER_PORT")
        if not port and (job := self._lookup("SLURM_JOB_ID")).isdigit():
            step = self._lookup("SLURM_STEP_ID")
            port = str(20000 + (int(job) * 16 + int(step if step.isdigit() else 0)) % 10000)
        if not (port := port or str(DEFAULT_PORT)).isdigit():
            raise ConfigError(f"MASTER_PORT must be a port number, not {port!r}.")
        address = self._lookup("MASTER_ADDR")
        if self.has_one_host or is_loopback(address):
            return LOOPBACK, int(port)
        if address:
            return address, int(port)
        nodes = "SLURM_STEP_NODELIST" if self._is_by_srun else "SLURM_JOB_NODELIST"
        if hosts := self._lookup(nodes):
            return first_host(hosts), int(port)
        raise ConfigError(
            f"{self.scheduler} started this job on several hosts, and does not say where its first "
            "rank is. Give every rank MASTER_ADDR, as in: mpirun -x MASTER_ADDR=host1"
        )

    @property
    def _is_by_srun(self) -> bool:
        """Under mpirun, Slurm's step is that of MPI's daemons, and it omits the first host."""
        return self._lookup("SLURM_STEP_NUM_TASKS") == str(self.size)

    def _lookup(self, *names: str) -> str:
        return next(filter(None, map(self.environment.get, names)), "")


def find_task(environment: Mapping[str, str] = os.environ) -> Task | None:
    """None unless a scheduler has started this process as one of several."""
    for scheduler, names in _VARIABLES.items():
        rank, size, local_rank = (environment.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit():
            local_rank = local_rank or environment.get("SLURM_LOCALID", "")
            local = int(local_rank) if local_rank.isdigit() else None
            task = Task(scheduler, int(rank), int(size), local, environment)
            return task if task.size > 1 else None
    return None


def is_on_one_host(size: int, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher or the scheduler says that the job's `size` ranks are all here."""
    if "TORCHELASTIC_RUN_ID" in environment and environment.get("LOCAL_WORLD_SIZE") == str(size):
        return True
    task = find_task(environment)
    return bool(task and task.size == size and task.has_one_host)


def first_host(hosts: str) -> str:
    """The first host of a Slurm node list, such as "rack[1-2]-gpu[07,09-12],login"."""
    return re.sub(r"\[([^],-]*)[^]]*\]", r"\1", hosts).partition(",")[0]
