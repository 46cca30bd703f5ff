"""Shoal under a real Slurm, as the manual says to run it: pytest tests/suites/slurm_suite.py

Every job must end with the bits of one process that was never stopped.
"""

import os
import pty
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import ROOT, manual, small_models, toys
from tests.support.commands import SHOAL as SHOAL_WORDS
from tests.support.recipes import TEXT, metrics
from tests.support.slurm import cluster

pytestmark = pytest.mark.timeout(600)

PYTHON, SHOAL = shlex.quote(sys.executable), shlex.join(SHOAL_WORDS)
TWO_NODES = ["--nodes=2", "--ntasks-per-node=1"]
TRAIN_STEPS = 300

# With "stall", its first run stops making progress after a few saves. It handles no signal.
SCRIPT = """
import hashlib, os, socket, sys, time, torch, shoal

torch.manual_seed(0)
layers = [torch.nn.Linear(40, 40), torch.nn.Dropout(0.1), torch.nn.Linear(40, 40)]
model = torch.nn.Sequential(*layers)
data = torch.randn(96, 40)
engine = shoal.Engine(model, torch.optim.AdamW(model.parameters()), shoal.Config(timeout=90))
loaded = engine.load("run") if "stall" in sys.argv else None
for micro_batches in engine.batches(data, batch_size=8, micro_batch_size=2):
    for batch in micro_batches:
        engine.backward(model(batch).square().mean())
    step = engine.step().step
    if "stall" in sys.argv and step % 2 == 0:
        engine.save("run", wait=False, keep=2)
    if "stall" in sys.argv and step == 7 and not loaded:
        print("stalled", flush=True)
        time.sleep(500)
weights = b"".join(value.numpy().tobytes() for value in engine.state_dict().values())
engine.close()
place = f"{engine.rank}/{engine.world_size} {socket.gethostname()} {os.environ.get('LOCAL_RANK')}"
start = loaded.step if loaded else 0
sys.stdout.write(f"result {place} from {start} {hashlib.md5(weights).hexdigest()}\\n")
"""
# The rank, the host and the local rank.
ONE_EACH = ["0/2 node1 0", "1/2 node2 0"]
TWO_EACH = ["0/4 node1 0", "1/4 node1 1", "2/4 node2 0", "3/4 node2 1"]


@pytest.fixture(scope="module")
def whole_cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, cluster(Path(folder)) as slurm:
        (slurm.folder / "train.py").write_text(SCRIPT)
        yield slurm


@pytest.fixture
def slurm(whole_cluster, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    yield whole_cluster
    whole_cluster.cancel_all()


@pytest.fixture(scope="module")
def results(whole_cluster):
    """The places and first steps of the ranks in a job's output, whose weights must be right."""
    digest = whole_cluster.run(sys.executable, "train.py").split()[-1]

    def parse(output, with_start=False):
        found = sorted(re.findall(r"result (.*) from (\d+) (\w+)", output))
        assert {each[2] for each in found} == {digest}, output
        return [(place, int(start)) if with_start else place for place, start, _ in found]

    return parse


@pytest.fixture(scope="module")
def train(whole_cluster):
    """The command of `shoal train`, and the output of a run of it in one process."""
    folder = whole_cluster.folder
    torch.manual_seed(0)
    small_models.llama(vocabulary=257, attention_dropout=0.1).save_pretrained(folder / "model")
    small_models.byte_tokenizer().save_pretrained(folder / "model")
    (folder / "fox.txt").write_text(TEXT)
    command = (
        f"{SHOAL} train --model {folder}/model --data {folder}/fox.txt --output out --seq-len 32 "
        f"--steps {TRAIN_STEPS} --batch-size 2 --lr 0.01 --threads 1 -n 1"
    )
    whole_cluster.run("bash", "-c", command)
    return command, folder / "out"


@pytest.mark.parametrize(
    ("command", "places"),
    [
        (f"--ntasks-per-node=2 {PYTHON} train.py", TWO_EACH),
        (f"--ntasks-per-node=1 --mpi=pmi2 {PYTHON} train.py", ONE_EACH),
        (f"--ntasks-per-node=1 {SHOAL} run -n 2 train.py", TWO_EACH),
    ],
    ids=["python", "python with PMI", "shoal run"],
)
def test_srun(slurm, results, command, places):
    assert results(slurm.run("srun", "--nodes=2", *shlex.split(command))) == places


def test_srun_of_the_commands_that_check_a_cluster(slurm, tmp_path):
    commands = f"srun {SHOAL} doctor && srun {SHOAL} selftest -n 1 --output selftest"
    output = slurm.submit(tmp_path, commands, *TWO_NODES).finish()
    assert "node1" in output and "node2" in output


def test_a_batch_script_is_one_rank_and_its_steps_may_run_at_once(slurm, results, tmp_path):
    step = f"srun --overlap {PYTHON} train.py"
    commands = f"{PYTHON} train.py\n{step} & first=$!\n{step}\nwait $first"
    output = slurm.submit(tmp_path, commands, *TWO_NODES).finish()
    assert results(output) == ["0/1 node1 None", *sorted(ONE_EACH * 2)]


def test_a_batch_script_exports_torchruns_variables_but_for_the_rank(slurm, results, tmp_path):
    commands = f"""
        export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
        export MASTER_PORT=29400 WORLD_SIZE=$SLURM_NTASKS
        srun {PYTHON} train.py
    """
    assert results(slurm.submit(tmp_path, commands, *TWO_NODES).finish()) == ONE_EACH


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ("WORLD_SIZE=16", "WORLD_SIZE is 16, but Slurm started 2 tasks"),
        ("WORLD_SIZE=2 RANK=$SLURM_PROCID", "RANK is 0 in task 1"),
        ("MASTER_ADDR=localhost", "MASTER_ADDR is localhost"),
    ],
)
def test_a_batch_script_exports_wrong_variables(slurm, tmp_path, variables, words):
    commands = f"export {variables}\nsrun --kill-on-bad-exit {PYTHON} train.py"
    assert words in slurm.submit(tmp_path, commands, *TWO_NODES).finish("FAILED", limit=60)


def test_a_second_mpirun_in_a_batch_script(slurm, results, tmp_path):
    mpirun = f"mpirun -n 2 --map-by node {PYTHON} train.py"
    output = slurm.submit(tmp_path, f"{mpirun}\n{mpirun}", *TWO_NODES).finish()
    assert results(output) == sorted(ONE_EACH * 2)


@pytest.mark.parametrize(
    ("command", "typed", "places"),
    [
        ("bash", f"{PYTHON} train.py", ["0/1 node1 None"]),
        ("bash -l", f"{SHOAL} run -n 2 train.py", ["0/2 node1 0", "1/2 node1 1"]),
        ("bash", f"srun --overlap {PYTHON} train.py", ONE_EACH),
        ("bash", f"SLURM_OVERLAP=1 mpirun -n 2 --map-by node {PYTHON} train.py", ONE_EACH),
        (f"bash -c '{PYTHON} train.py; true'", "", ONE_EACH[:1]),  # Only task 0 is shown.
    ],
    ids=["python", "shoal run", "srun", "mpirun", "no shell to type in"],
)
def test_srun_with_a_terminal(slurm, results, command, typed, places):
    srun = slurm.on_head("srun", *TWO_NODES, "--pty", *shlex.split(command))
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs) as _:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
        process = subprocess.Popen(srun, env=slurm.environment, start_new_session=True, **streams)
        try:
            terminal.write(f"{typed}; exit\n".encode())
            code = process.wait(80)
        finally:
            process.kill()
        os.set_blocking(ours, False)
        output = terminal.readall().decode()
    assert code == 0 and results(output) == places, output


def as_in_the_manual(command):
    """Its batch script, with another command."""
    (script,) = (
        b for b in manual.blocks(ROOT / "docs/how-to/multi-node.md", "sh") if "#SBATCH" in b
    )
    return re.sub("#SBATCH.*", "", re.sub("shoal train [^&]*", f"{command} ", script))


def requeue(slurm, job, folder):
    slurm.run("scontrol", "requeue", job.number)


def requeue_on_the_other_node(slurm, job, folder):
    node = job.field("BatchHost")
    slurm.run("scontrol", "requeuehold", job.number)
    job.wait_until(lambda: job.field("JobState") == "PENDING")
    slurm.run("scontrol", "update", f"JobId={job.number}", f"ExcNodeList={node}")
    slurm.run("scontrol", "release", job.number)
    job.wait_until(lambda: job.field("JobState") == "RUNNING")
    assert job.field("BatchHost") != node


def preempt(slurm, job, folder):
    slurm.submit(folder, "true", "--partition=urgent", "--nodes=2", "--exclusive").finish()


def assert_restarted_once_with_no_wait(job):
    assert job.field("Restarts") == "1"
    assert job.field("PreemptTime") == "None", "or the manual's script would requeue any failure"
    assert "has a lease" not in job.output and "Traceback" not in job.output, job.output


@pytest.mark.parametrize(
    ("stop", "nodes", "start"),
    [
        (requeue, TWO_NODES, PYTHON),
        (preempt, TWO_NODES, PYTHON),
        (preempt, [*TWO_NODES, "--partition=graceless"], PYTHON),
        (preempt, TWO_NODES, f"{SHOAL} run -n 1 --max-restarts 2"),
        (requeue_on_the_other_node, ["--nodes=1", "--ntasks=2"], PYTHON),
    ],
    ids=["requeue", "preempt", "preempt at once", "preempt shoal run", "requeue on the other node"],
)
def test_a_script_resumes(slurm, results, tmp_path, stop, nodes, start):
    job = slurm.submit(tmp_path, as_in_the_manual(f"{start} train.py stall"), "--requeue", *nodes)
    job.wait_until(lambda: job.output.count("stalled") == 2)
    stop(slurm, job, tmp_path)
    starts = [start for _, start in results(job.finish(), with_start=True)]
    assert starts in ([4, 4], [6, 6])  # The save of step 6 is in the background.
    assert_restarted_once_with_no_wait(job)
    assert sorted(path.stem for path in (tmp_path / "run").iterdir()) == [
        "step-00000010",
        "step-00000012",
    ]


def start_training(slurm, folder, script, *options):
    job, log = slurm.submit(folder, script, *options), folder / "out/metrics.jsonl"
    job.wait_until(lambda: log.exists() and log.read_text().count("\n") > 3)
    return job


def assert_same_run(output, expected):
    toys.assert_same_tensors(
        *(load_file(each / "model.safetensors") for each in (output, expected))
    )
    ours, theirs = ([(x["step"], x["loss"]) for x in metrics(each)] for each in (output, expected))
    assert ours == theirs
    assert not (output / "checkpoints").exists() and not list(output.glob(".claim-*"))


@pytest.mark.parametrize("stop", [requeue, preempt])
def test_shoal_train_saves_when_it_is_stopped_and_resumes(slurm, train, tmp_path, stop):
    command, expected = train
    job = start_training(slurm, tmp_path, as_in_the_manual(command), "--requeue", *TWO_NODES)
    stop(slurm, job, tmp_path)
    output = job.finish()
    (saved,) = set(re.findall(r"Saved step (\d+)", output))
    assert f"Resuming from step {saved}," in output
    assert_restarted_once_with_no_wait(job)
    assert_same_run(tmp_path / "out", expected)


def test_shoal_train_resumes_on_the_other_node_after_it_was_killed(slurm, train, tmp_path):
    """As when a node fails: it saves nothing more, and leaves its leases behind."""
    command, expected = train
    script = f"srun {command} --save-every 2 || {{ echo killed; sleep 500; }}"
    job = start_training(slurm, tmp_path, script, "--requeue", "--ntasks=1")
    slurm.run("scancel", "--signal=KILL", f"{job.number}.0")
    job.wait_until(lambda: "killed\n" in job.output)
    assert list(tmp_path.glob("out/.claim-*")) and list(tmp_path.glob("out/checkpoints/.claim-*"))
    requeue_on_the_other_node(slurm, job, tmp_path)
    assert "Resuming from step" in job.finish()
    assert_restarted_once_with_no_wait(job)
    assert_same_run(tmp_path / "out", expected)


def test_the_manuals_script_does_not_requeue_a_job_that_fails(slurm, tmp_path):
    job = slurm.submit(tmp_path, as_in_the_manual("false"), "--requeue")
    job.finish("FAILED")
    assert job.field("Restarts") == "0"


def test_another_job_is_still_refused_the_folder_of_a_requeued_one(slurm, tmp_path):
    command = f"srun {PYTHON} train.py stall"
    first = slurm.submit(tmp_path, command, "--nodelist=node1")
    first.wait_until(lambda: "stalled" in first.output)
    again = '[ -n "$SLURM_RESTART_COUNT" ] || { scontrol requeue $SLURM_JOB_ID; sleep 500; }'
    second = slurm.submit(tmp_path, f"{again}\n{command}", "--requeue", "--nodelist=node2")
    assert "Another running job" in second.finish("FAILED")
    assert second.field("Restarts") == "1" and first.field("JobState") == "RUNNING"
