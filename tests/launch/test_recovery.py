"""Jobs that are stopped, crash or lose a host, and resume."""

import re
import shutil
import signal
import subprocess
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from shoal import CheckpointError
from shoal.hf import pretrained
from shoal.recipes.train import checkpoints, progress
from tests.support import ranks, recipes, saves, small_models, toys
from tests.support.commands import ENVIRONMENT, SHOAL, in_process, on_hosts, running, shoal, write
from tests.support.namespaces import FIRST
from tests.support.ranks import wait_until
from tests.support.recipes import TEXT, chat_model, metrics, reply_of

# Its arguments are the folder, and a line of Python that runs before each step.
SCRIPT = """
import hashlib, os, sys, time, torch, shoal
torch.set_num_threads(1)
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(3)))
engine = shoal.Engine(model, torch.optim.AdamW(model.parameters()), shoal.Config(device="cpu"))
data, attempt = torch.randn(40, 40), int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
engine.load(sys.argv[1])
first = engine.step_count
for micro_batches in engine.batches(data, 8, 2):
    exec(sys.argv[2])
    for batch in micro_batches:
        engine.backward(model(batch).square().mean())
    engine.step()
    engine.save(sys.argv[1], keep=1)
weights = b"".join(value.numpy().tobytes() for value in engine.state_dict().values())
print(attempt, first, engine.world_size, hashlib.md5(weights).hexdigest())
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    return write(tmp_path_factory.mktemp("script"), SCRIPT)


@pytest.fixture(scope="module")
def digest(script):
    command = [sys.executable, script, script.parent / "baseline", ""]
    return subprocess.check_output(command, env=ENVIRONMENT, text=True, timeout=100).split()[-1]


@pytest.mark.slow
def test_ranks_restart_after_an_error_and_after_a_kill(script, digest, tmp_path):
    fault = (
        "if (attempt, engine.step_count, engine.rank) == (0, 1, 0): 1 / 0\n"
        "if (attempt, engine.step_count, engine.rank) == (1, 3, 1): os.kill(os.getpid(), 9)"
    )
    result = shoal("run", "-n", 2, "--max-restarts", 3, script, tmp_path, fault)
    assert (result.returncode, result.stdout) == (0, f"2 3 2 {digest}\n" * 2), result.stderr
    first, second, rest = result.stderr.split("shoal: Restarting")
    assert "ZeroDivisionError" in first and rest == " (2 of 3).\n"
    assert "Rank 1 was killed by SIGKILL" in second and "ZeroDivisionError" not in second


@pytest.mark.medium
def test_restarts_run_out(tmp_path):
    result = shoal("run", "-n", 1, "--max-restarts", 2, write(tmp_path, "exit(7)"))
    assert result.returncode == 7 and result.stderr.count("exited with code 7") == 3


def on_three_hosts(script, folder, fault, *options):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 3, "--rendezvous", FIRST, *options]
    return [*command, "--max-restarts", 1, script, folder, fault]


# The launcher takes its ranks with it.
LOSE_HOST = "if os.environ.get('DOOMED') and engine.step_count == 2: os.kill(os.getppid(), 9)"


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_job_continues_with_fewer_hosts(script, digest, tmp_path):
    command = on_three_hosts(script, tmp_path, f"{LOSE_HOST}; time.sleep(9)")
    results = on_hosts((0, command, {}), (1, command, {"DOOMED": "1"}), (2, command, {}))
    for code, output, said in results[::2]:
        assert (code, output) == (0, f"1 2 2 {digest}\n"), said
        assert "Restarting (1 of 1)" in said and "Continuing with 2 of the 3 hosts" in said


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_host_that_comes_back_takes_part_again(script, digest, tmp_path):
    command = on_three_hosts(script, tmp_path, f"{LOSE_HOST}; time.sleep(9)", "--min-hosts", 3)
    twice = ["sh", "-c", 'DOOMED=1 "$@"; exec "$@"', "sh", *command]
    for code, output, said in on_hosts((0, command, {}), (1, twice, {}), (2, command, {})):
        assert (code, output) == (0, f"1 2 3 {digest}\n"), said


# Rank 1 fails twice. The second time, it begins before the first host goes, and fails after.
ONE_SIDED_FAILURES = """
import os, socket, sys, time
is_restart, begun = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1", __file__ + ".begun"
if os.environ["RANK"] == "0":
    while not os.path.exists(begun):
        time.sleep(0.05)
    os.kill(os.getppid(), 9)
if is_restart:
    open(begun, "w").close()
    while socket.socket().connect_ex((sys.argv[1], 29500)) == 0:
        time.sleep(0.05)
exit(5)
"""


@pytest.mark.slow
def test_a_host_with_healthy_ranks_restarts_too_and_none_can_without_the_first(tmp_path):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", FIRST]
    command += ["--max-restarts", 2, write(tmp_path, ONE_SIDED_FAILURES), FIRST]
    (_, _, first), (code, _, second) = on_hosts((0, command, {}), (1, command, {}))
    assert "A rank on another host has failed" in first
    assert code == 1 and f"The first host, at {FIRST}:29500, has gone" in second


# One host gets Ctrl-C, and the other's rank then ends with the given code.
INTERRUPTED = """
import os, signal, sys, time
if os.environ["RANK"] == sys.argv[1]:
    signal.signal(2, lambda *_: (open(__file__ + ".stopped", "w"), sys.exit(130)))
    os.kill(os.getppid(), 2)
while not os.path.exists(__file__ + ".stopped"):
    time.sleep(0.05)
exit(int(sys.argv[2]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("host", "code"), [(1, 1), (0, 130)])
def test_ctrl_c_on_any_host_ends_a_job_that_may_restart(tmp_path, host, code):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", FIRST, "--max-restarts", 1]
    command += [write(tmp_path, INTERRUPTED), host, code]
    for ending, _, said in on_hosts((0, command, {}), (1, command, {})):
        assert ending == 130 and said.endswith("Stopped by SIGINT.\n") and "Restarting" not in said


# The second host's link to the store stalls for two seconds, as it may under load.
SLOW_TUNNEL = """
import os, psutil, subprocess
if os.environ["RANK"] == "1":
    (tunnel,) = (each for each in psutil.Process().parent().children() if each.pid != os.getpid())
    tunnel.suspend()
    subprocess.Popen(["sh", "-c", f"sleep 2; kill -CONT {tunnel.pid}"], start_new_session=True)
"""


@pytest.mark.slow
def test_the_other_hosts_know_of_a_ctrl_c_before_they_see_a_rank_exit(tmp_path):
    command = [*SHOAL, "run", "-n", 1, "--hosts", 2, "--rendezvous", FIRST, "--max-restarts", 1]
    command += [write(tmp_path, SLOW_TUNNEL + INTERRUPTED), 1, 1]
    for ending, _, said in on_hosts((0, command, {}), (1, command, {})):
        assert ending == 130 and "Restarting" not in said, said


STEPS = 150


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    """The command, without its output folder and its ranks."""
    folder = tmp_path_factory.mktemp("training")
    torch.manual_seed(0)
    small_models.llama(vocabulary=257, attention_dropout=0.1).save_pretrained(folder)
    small_models.byte_tokenizer().save_pretrained(folder)
    (folder / "fox.txt").write_text(TEXT)
    options = ["--seq-len", 32, "--steps", STEPS, "--batch-size", 3, "--threads", 1, "--lr", 0.003]
    return ["train", "--model", folder, "--data", folder / "fox.txt", *options, "--tensorboard"]


@pytest.fixture(scope="module")
def baseline(training):
    output = training[2] / "baseline"
    recipes.train(*training[1:], "--output", output, "-n", 1)
    return output


def await_step(output, step):
    file = output / "metrics.jsonl"
    wait_until(lambda: file.exists() and file.read_text().count("\n") >= step, limit=100)


def assert_same_run(output, baseline):
    toys.assert_same_tensors(*(load_file(f / "model.safetensors") for f in (output, baseline)))
    assert [line["loss"] for line in metrics(output)] == [x["loss"] for x in metrics(baseline)]
    assert saves.names_in(output) == saves.names_in(baseline)
    (board,) = output.glob("tensorboard/*")
    events = EventAccumulator(str(board)).Reload().Scalars("loss")
    assert [event.step for event in events] == list(range(1, STEPS + 1))


@pytest.mark.exhaustive
@pytest.mark.slow
def test_shoal_train_resumes_after_sigterm_and_a_crash_on_other_ranks(training, baseline, tmp_path):
    command = [*training, "--output", tmp_path]
    with running(*command, "-n", 2) as launcher:
        await_step(tmp_path, 5)
        for process in (launcher, *launcher.children()):  # As Slurm does it.
            with suppress(psutil.NoSuchProcess):
                process.terminate()
        output, said = launcher.communicate(timeout=60)
    assert (launcher.returncode, said) == (143, "shoal: Stopped by SIGTERM.\n")
    stopped = len(metrics(tmp_path))
    assert f"Saved step {stopped}. The same command resumes" in output

    code, said = in_process(*command, "--lr", 0.5, "--seq-len", 16)
    assert code == 1 and "had --seq-len 32, --lr 0.003, other samples (from" in said
    original = (weights := training[2] / "model.safetensors").read_bytes()
    weights.write_bytes(original[:-4] + bytes(4))
    try:
        code, said = in_process(*command)
    finally:
        weights.write_bytes(original)
    assert code == 1 and "had other weights at --model." in said

    with running(*command, "-n", 3, "--save-every", 10, "--max-restarts", 1) as launcher:
        await_step(tmp_path, stopped + 25)
        launcher.children()[1].kill()
        output, said = launcher.communicate(timeout=100)
    assert launcher.returncode == 0 and "Restarting (1 of 1)" in said
    resumed = [int(line.split()[3][:-1]) for line in output.splitlines() if "Resuming" in line]
    assert resumed[0] == stopped and resumed[1] > stopped + 10
    assert_same_run(tmp_path, baseline)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_ctrl_c_saves_a_model_that_exports_whole_and_keeps_a_second_run_out(tmp_path):
    command = ["train", *chat_model(tmp_path, "gemma"), "--output", output := tmp_path / "out"]
    command += ["--steps", 10**6, "--warmup-steps", 0, "--batch-size", 2, "-n", 2]
    with running(*command) as launcher:
        await_step(output, 60)
        code, said = in_process(*command, "--lr", 0.5)
        assert code == 1 and f"Another run (process {launcher.pid} " in said
        launcher.send_signal(signal.SIGINT)
        printed, said = launcher.communicate(timeout=60)
    assert launcher.returncode == 130 and said.endswith("shoal: Stopped by SIGINT.\n")
    stopped = len(metrics(output))
    assert f"Saved step {stopped}. The same command resumes" in printed

    assert in_process("checkpoint", "export", output / "checkpoints", tmp_path / "export")[0] == 0
    assert reply_of(tmp_path / "export") == "fox<end_of_turn>"

    with running(*command) as launcher:
        await_step(output, stopped + 1)
        assert any(f"Resuming from step {stopped}," in line for line in launcher.stdout)
        launcher.stdout.close()  # A terminal that closes takes the output with it.
        launcher.send_signal(signal.SIGHUP)
        assert launcher.wait(timeout=60) == 129 and "Traceback" not in launcher.stderr.read()
    assert saves.latest(output / "checkpoints").stem == f"step-{len(metrics(output)):08d}"


@pytest.fixture
def state_home(tmp_path_factory, monkeypatch):
    monkeypatch.setitem(ENVIRONMENT, "XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    return Path(ENVIRONMENT["XDG_STATE_HOME"])


@pytest.mark.exhaustive
@pytest.mark.slow
def test_two_failed_saves_stop_shoal_train_and_it_resumes_from_the_fallback_folder(
    training, baseline, tmp_path, small_disk, state_home
):
    (small_disk / "filler").write_bytes(bytes(1_000_000))
    (tmp_path / "checkpoints").symlink_to(small_disk)
    command = [*training, "--output", tmp_path, "--save-every", 50]
    result = shoal(*command, "-n", 2)
    assert result.returncode == 1 and result.stderr.count("It is tried again") == 1
    kept = re.search(rf"Step \d+ is saved in ({state_home}\S+) instead", result.stderr)
    assert kept[0].startswith(f"Step {len(metrics(tmp_path))} ")

    (tmp_path / "checkpoints").unlink()
    result = shoal(*command, "-n", 3)
    assert result.returncode == 0 and f"which is saved in {kept[1]}" in result.stdout
    assert_same_run(tmp_path, baseline)
    assert not list(state_home.iterdir())


@pytest.mark.slow
def test_a_disk_that_fills_up_does_not_cost_shoal_train_its_model(
    training, baseline, small_disk, state_home
):
    # There is space for the model at the start, and the run's logs then take some of it.
    space = (baseline / "model.safetensors").stat().st_size + 8192
    (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).free - space))
    result = shoal(*training, "--output", small_disk, "-n", 1)
    (kept,) = state_home.glob("*/model")
    assert result.returncode == 1 and f"It is in {kept} instead" in result.stderr
    toys.assert_same_tensors(*(load_file(f / "model.safetensors") for f in (kept, baseline)))
    assert (kept / "tokenizer.json").read_bytes() == (baseline / "tokenizer.json").read_bytes()


# A host's own places for a rescue, which the others cannot see. $0 is in memory.
OWN_DISKS = """
mkdir $0 && mount -t tmpfs own $0 && mount -t tmpfs -o ro own /var/tmp || exit
mount -t tmpfs own /dev/shm && cd $0 || exit
XDG_STATE_HOME=$0/state TMPDIR=$0 "$@"
code=$?; cp -r $0 $0.left; exit $code
"""


@pytest.mark.exhaustive
@pytest.mark.slow
def test_hosts_that_share_no_space_for_a_checkpoint_keep_the_model(training, tmp_path, small_disk):
    command = [*training, "--schedule", "constant", "--warmup-steps", 0, "-n", 1]
    recipes.train(*command[1:], "--steps", 4, "--output", tmp_path / "short")
    (small_disk / "filler").write_bytes(bytes(1_000_000))
    (tmp_path / "checkpoints").symlink_to(small_disk)
    command += ["--output", tmp_path, "--save-every", 2, "--hosts", 2, "--rendezvous", FIRST]
    jobs = [(n, ["sh", "-c", OWN_DISKS, tmp_path / str(n), *SHOAL, *command], {}) for n in (0, 1)]
    (code, _, said), (other_code, _, _) = on_hosts(*jobs)
    assert code == other_code == 1 and "Traceback" not in said, said
    (kept,) = tmp_path.glob("*.left/**/shoal-rescue-*")
    assert f"is in {tmp_path}/0/state/{kept.name}/model-step-4 on" in said and "a reboot" in said
    models = (kept / "model-step-4", tmp_path / "short")
    toys.assert_same_tensors(*(load_file(f / "model.safetensors") for f in models))
    assert pretrained.load_tokenizer(str(models[0])).eos_token == "<end>"


def test_metrics_wait_for_space_on_the_disk(small_disk):
    with progress.open_recorder(0, 2, small_disk / "metrics.jsonl", None) as recorder:
        with suppress(OSError):
            (small_disk / "filler").write_bytes(bytes(2_000_000))
        for step in (1, 2):
            stats = SimpleNamespace(step=step, loss=1.0, grad_norm=1.0, lr=0.1, skipped=False)
            assert not metrics(small_disk)
            recorder.record_step(stats, 10, 1.0, {})
            (small_disk / "filler").unlink(missing_ok=True)
    assert [line["step"] for line in metrics(small_disk)] == [1, 2]


def test_a_failed_save_is_tried_again_soon_and_one_that_succeeds_makes_up_for_it(tmp_path):
    def train(rank):
        model, engine = saves.start()
        recipe = SimpleNamespace(identity={"run": str(tmp_path)}, save_every=3)
        saver = checkpoints.Checkpointer(
            engine, folder := tmp_path / "run", recipe, tmp_path / "none"
        )
        checkpoints.RETRY_SECONDS, real_save, tried = 0, engine.save, []

        def save(*arguments, **options):
            tried.append(engine.step_count)
            if engine.step_count % 3 == 0:
                raise CheckpointError("The disk is away.")
            real_save(*arguments, **options)

        engine.save = save
        warnings.filterwarnings("ignore", "The disk is away")
        for _ in range(8):
            saves.step(model, engine)
            assert not saver.after_step()
        return tried, saves.latest(folder).stem

    assert ranks.run(train, 2) == [([3, 4, 6, 7], "step-00000007")] * 2


def test_a_hangup_asks_for_a_save_unless_under_nohup(tmp_path):
    def train(rank):
        model, engine = saves.start()
        recipe, stops = SimpleNamespace(identity={"run": str(tmp_path)}, save_every=0), []
        for inherited in (signal.SIG_IGN, signal.SIG_DFL):
            signal.signal(signal.SIGHUP, inherited)
            saver = checkpoints.Checkpointer(engine, tmp_path / "run", recipe, tmp_path / "none")
            saves.step(model, engine)
            if rank:
                signal.raise_signal(signal.SIGHUP)
            stops.append(saver.after_step())
        return stops, saver.stop_signal, saves.latest(tmp_path / "run").stem

    assert ranks.run(train, 2) == [([False, True], signal.SIGHUP, "step-00000002")] * 2


def test_shoal_train_leaves_the_checkpoints_of_a_script_alone(training, tmp_path):
    saves.write(tmp_path / "checkpoints", steps=1)
    code, said = in_process(*training, "--output", tmp_path)
    assert code == 1 and "did not write" in said
