"""What a process makes of its scheduler's variables, as Slurm 22.05 and Open MPI 4.1 set them."""

import os
import pty
import subprocess
import sys

import pytest

import shoal
from shoal.system.schedulers import find_task
from tests.support import ranks, toys

JOB = {"SLURM_JOB_ID": "3", "SLURM_JOB_NODELIST": "node[1-2]", "SLURM_NTASKS": "2"}
BATCH = JOB | {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
EXPORTED = {"WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "29400"}


def step(rank, tasks=2, nodes=2, names="node[1-2]", number=0):
    values = {"ID": number, "NUM_TASKS": tasks, "NUM_NODES": nodes, "NODELIST": names}
    own = {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(rank // nodes)}
    return JOB | own | {f"SLURM_STEP_{name}": str(value) for name, value in values.items()}


def open_mpi(rank, namespace):
    values = {"RANK": rank, "SIZE": 2, "LOCAL_RANK": 0, "LOCAL_SIZE": 1}
    variables = {f"OMPI_COMM_WORLD_{name}": str(value) for name, value in values.items()}
    return variables | {"PMIX_NAMESPACE": namespace}


def test_the_rank_comes_from_slurm_if_a_batch_script_exports_the_rest():
    def work(rank):
        del os.environ["RANK"]
        os.environ.update(step(rank, nodes=1, names="node1"))
        _, engine = toys.start()
        return engine.rank, engine.world_size, os.environ["LOCAL_RANK"]

    assert ranks.run(work, 2) == [(0, 2, "0"), (1, 2, "1")]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (EXPORTED, EXPORTED | {"RANK": "1", "LOCAL_RANK": "0"}),
        ({"WORLD_SIZE": ""}, EXPORTED | {"RANK": "1", "LOCAL_RANK": "0", "MASTER_PORT": "20048"}),
        ({"RANK": "1", "WORLD_SIZE": "2"}, {"MASTER_ADDR": "node1", "MASTER_PORT": "20048"}),
        (EXPORTED | {"RANK": "1"}, {}),
        (EXPORTED | {"RANK": "5", "WORLD_SIZE": "8"}, {}),
        (EXPORTED | {"RANK": "0", "TORCHELASTIC_RUN_ID": "x"}, {}),
        (EXPORTED | {"RANK": "0", "MASTER_ADDR": "localhost"}, {}),
        ({"WORLD_SIZE": "1"}, {}),
    ],
)
def test_slurm_fills_in_what_is_not_exported(given, expected):
    assert find_task(step(1) | given).torchrun_variables() == expected


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"WORLD_SIZE": "16"}, "WORLD_SIZE is 16, but Slurm started 2 tasks"),
        (EXPORTED | {"RANK": "0"}, "RANK is 0 in task 1"),
        ({"MASTER_ADDR": "localhost"}, "MASTER_ADDR is localhost, .* on 2 hosts"),
    ],
)
def test_exported_variables_that_contradict_slurm(given, words):
    with pytest.raises(shoal.ConfigError, match=words):
        find_task(step(1) | given).torchrun_variables()


@pytest.mark.parametrize("around", [BATCH, step(0, number=4)], ids=["sbatch", "srun --pty bash"])
def test_the_hosts_of_each_mpirun_meet_at_a_port_of_their_own(around):
    addresses = []
    for number, namespace in enumerate(["1263796225", "1260650497"]):
        daemon = step(0, tasks=1, nodes=1, names="node2", number=number)
        first, second = around | open_mpi(0, namespace), daemon | open_mpi(1, namespace)
        addresses.append(find_task(first).rendezvous_address())
        assert find_task(second).rendezvous_address() == addresses[-1]
    assert addresses[0][0] == "node1" and addresses[0] != addresses[1]


SHOW = f'{sys.executable} -c "import shoal.system.schedulers as s; print(s.find_task() is None)"'


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm's nodes run Linux")
@pytest.mark.parametrize(
    ("task", "has_terminal", "is_alone"),
    [
        ("exec bash --norc", True, True),
        ("sh; true", True, True),
        (f"timeout 60 {SHOW}; true", True, False),
        ("exec bash --norc", False, False),  # Srun gives its input to every task.
    ],
    ids=["a shell", "a shell in a wrapper", "a script", "no terminal"],
)
def test_only_a_command_typed_under_srun_pty_is_alone(task, has_terminal, is_alone):
    variables = os.environ | step(0, tasks=4) | {"SLURM_PTY_PORT": "45737", "HISTFILE": ""}
    ours, theirs = pty.openpty() if has_terminal else os.pipe()[::-1]
    with open(ours, "wb", buffering=0) as keyboard, open(theirs) as stdin:
        keyboard.write(f"{SHOW}; exit\n".encode())
        command = ["bash", "-c", f"export SLURM_TASK_PID=$$; {task}"]
        options = {"capture_output": True, "text": True, "timeout": 60, "start_new_session": True}
        result = subprocess.run(command, stdin=stdin, env=variables, **options)
    assert result.stdout == f"{is_alone}\n", result.stderr
