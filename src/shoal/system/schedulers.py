"""A process's rank and job, read from the variables that Slurm and MPI's launchers set."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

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
# A command line that waits for what the user types: such a program, with no script to run.
_INTERACTIVE = re.compile(
    r"(\S*/)?-?((ba|da|z|k|c|tc|fi)?sh|tmux|screen|python[\d.]*)"
    r"( -[il]+| --(rcfile|init-file) \S+| --(login|norc|noprofile))*"
)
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
            port = str(20000 + (int(job) * 16 + self._launch_number) % 10000)
        if not (port := port or str(DEFAULT_PORT)).isdigit():
            raise ConfigError(f"MASTER_PORT must be a port number, not {port!r}.")
        address = self._lookup("MASTER_ADDR")
        nodes = self._lookup("SLURM_STEP_NUM_NODES")
        if is_loopback(address) and self._is_by_srun and nodes not in ("", "1"):
            raise ConfigError(
                f"MASTER_ADDR is {address}, and Slurm started this job on {nodes} hosts, which "
                "cannot meet there. Unset it, or give the first host's name."
            )
        if self.has_one_host or is_loopback(address):
            return LOOPBACK, int(port)
        if address:
            return address, int(port)
        if hosts := self._lookup(f"SLURM_{'STEP' if self._is_by_srun else 'JOB'}_NODELIST"):
            return first_host(hosts), int(port)
        raise ConfigError(
            f"{self.scheduler} started this job on several hosts, and does not say where its first "
            "rank is. Give every rank MASTER_ADDR, as in: mpirun -x MASTER_ADDR=host1"
        )

    def torchrun_variables(self) -> dict[str, str]:
        """Those that this process lacks. A batch script often exports some of them itself."""
        rank, size = self._lookup("RANK"), self._lookup("WORLD_SIZE")
        if size == "1" or (size and "TORCHELASTIC_RUN_ID" in self.environment):
            return {}  # Each task is a job of its own, or a launcher.
        if size and size != str(self.size):
            if rank:
                return {}  # The task has started ranks of its own.
            raise ConfigError(
                f"WORLD_SIZE is {size}, but {self.scheduler} started {self.size} tasks, and each "
                "is one rank. Unset WORLD_SIZE, and start a task for each rank, or let each task "
                "start several with `shoal run`."
            )
        if size and rank == "0" and self.rank and not is_loopback(self._lookup("MASTER_ADDR")):
            raise ConfigError(
                f"RANK is 0 in task {self.rank}, as when a batch script exports one value for all "
                f"tasks. Unset RANK and LOCAL_RANK, and they come from {self.scheduler}."
            )
        variables = {} if size and rank else {"RANK": str(self.rank), "WORLD_SIZE": str(self.size)}
        if variables or not (self._lookup("MASTER_ADDR") and self._lookup("MASTER_PORT")):
            address, port = self.rendezvous_address()
            variables |= {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
        if "RANK" in variables and self.local_rank is not None and not self._lookup("LOCAL_RANK"):
            variables["LOCAL_RANK"] = str(self.local_rank)
        return variables

    @property
    def _is_by_srun(self) -> bool:
        """Under mpirun the hosts have different steps: that of MPI's daemons, and mpirun's own."""
        is_by_mpirun = self._lookup("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID")
        return not is_by_mpirun and self._lookup("SLURM_STEP_NUM_TASKS") == str(self.size)

    @property
    def _launch_number(self) -> int:
        """The same for all tasks of one srun or mpirun, and if possible for no others."""
        if not self._is_by_srun:
            return zlib.crc32(self._lookup("PMIX_NAMESPACE").encode())
        return int(step) if (step := self._lookup("SLURM_STEP_ID")).isdigit() else 0

    def _lookup(self, *names: str) -> str:
        return next(filter(None, map(self.environment.get, names)), "")


def find_task(environment: Mapping[str, str] = os.environ) -> Task | None:
    """None unless a scheduler has started this process as one of several."""
    for scheduler, names in _VARIABLES.items():
        rank, size, local_rank = (environment.get(name, "") for name in names)
        if rank.isdigit() and size.isdigit():
            is_slurms = environment.get("SLURM_STEP_NUM_TASKS") == size
            if is_slurms and not local_rank:
                local_rank = environment.get("SLURM_LOCALID", "")
            local = int(local_rank) if local_rank.isdigit() else None
            task = Task(scheduler, int(rank), int(size), local, environment)
            is_alone = task.size == 1 or (task._is_by_srun and _was_typed(environment))
            return None if is_alone else task
    return None


def find_attempt(environment: Mapping[str, str] = os.environ) -> tuple[str, int] | None:
    """The name of the Slurm job that this process is in, and how often it has been requeued."""
    if not (job := environment.get("SLURM_JOB_ID")):
        return None
    count = environment.get("SLURM_RESTART_COUNT", "")
    return f"{environment.get('SLURM_CLUSTER_NAME')} {job}", int(count) if count.isdigit() else 0


def is_on_one_host(size: int, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether the launcher or the scheduler says that the job's `size` ranks are all here."""
    if "TORCHELASTIC_RUN_ID" in environment and environment.get("LOCAL_WORLD_SIZE") == str(size):
        return True
    task = find_task(environment)
    return bool(task and task.size == size and task.has_one_host)


def first_host(hosts: str) -> str:
    """The first host of a Slurm node list, such as "rack[1-2]-gpu[07,09-12],login"."""
    return re.sub(r"\[([^],-]*)[^]]*\]", r"\1", hosts).partition(",")[0]


def _was_typed(environment: Mapping[str, str]) -> bool:
    """Whether this command comes from the shell of `srun --pty bash`, which only task 0 has.

    The variables cannot tell: `srun --pty train.sh`, and an srun in that shell, have the same.
    Slurm's nodes run Linux, so they have /proc.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID") != "0":
        return False
    task = environment.get("SLURM_TASK_PID", "")
    with suppress(OSError):
        if not os.readlink(f"/proc/{task}/fd/0").startswith("/dev/pts/"):
            return False
        # The task may have started the shell, as a container's runtime does.
        line, pid = [], str(os.getpid())
        while pid not in (task, "0"):
            line.append(pid)
            pid = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1].decode()
        return any(map(_is_interactive, [task, *line] if pid == task else [task]))
    return False


def _is_interactive(pid: str) -> bool:
    words = os.fsdecode(Path(f"/proc/{pid}/cmdline").read_bytes()).rstrip("\0").split("\0")
    return bool(_INTERACTIVE.fullmatch(" ".join(words)))
