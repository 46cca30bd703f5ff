"""The variables that Slurm and MPI's launchers give a task."""

from tests.support.namespaces import FIRST


def srun(rank, size, local_rank, hosts):
    return {
        "SLURM_PROCID": str(rank),
        "SLURM_STEP_NUM_TASKS": str(size),
        "SLURM_LOCALID": str(local_rank),
        "SLURM_STEP_NUM_NODES": str(hosts),
        "SLURM_STEP_NODELIST": "192.0.2.[1-2]",
        "SLURM_JOB_ID": "4711",
    }


def mpirun(rank, size, local_rank, hosts):
    names = [f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK")]
    return dict(zip(names, map(str, (rank, size, local_rank)), strict=True), MASTER_ADDR=FIRST)
