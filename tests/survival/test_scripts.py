"""Scripts with state and habits of their own, which a loss or a join must not falsify."""

import subprocess
import sys

import pytest

from shoal.checkpoint.readers import find_checkpoint, open_checkpoint
from tests.support.commands import ENVIRONMENT, SHOAL

pytestmark = [pytest.mark.linux, pytest.mark.slow]
START = """
import itertools, os, sys, time, psutil, torch, shoal
from pathlib import Path
IS_HURT = "RANK" in os.environ
def once():
    try: Path("once").touch(exist_ok=False)
    except FileExistsError: return False
    return True
def die():
    if IS_HURT and once(): os.kill(os.getpid(), 9)
def preempt():  # As a scheduler does.
    if IS_HURT and once():
        job = [top := psutil.Process().parent(), *top.children(True)]
        if not os.fork():
            for each in job: each.terminate()
            os._exit(0)
        time.sleep(0.5)
def step(micro_batches, target=0):
    for batch in micro_batches:
        engine.backward((model(batch) - target).square().mean())
    return engine.step().step
def wait_for_rank(until):
    if IS_HURT and engine.world_size == 1 and engine.step_count < until: time.sleep(0.5)
torch.set_num_threads(1), torch.manual_seed(0)
model, data = torch.nn.Linear(8, 8), list(torch.randn(4800, 8))
engine = shoal.Engine(model, torch.optim.AdamW(model.parameters()))
"""
END = """
weights = tuple(engine.state_dict()["weight"].flatten().tolist())
if engine.rank == 0: print(engine.world_size, engine.step_count, hash(weights))
"""


def run(folder, code, restarts=1, is_hurt=True):
    folder.mkdir(exist_ok=True)
    (folder / "script.py").write_text(START + code + END)
    command = [*SHOAL, "run", "-n", "2", "--survive", "--max-restarts", str(restarts)]
    command = [*(command if is_hurt else [sys.executable]), "script.py"]
    options = {"capture_output": True, "text": True, "timeout": 150, "env": ENVIRONMENT}
    return subprocess.run(command, cwd=folder, **options)


def run_exactly(folder, code, **options):
    """Returns the ranks at the end, and the log."""
    result, expected = run(folder, code, **options), run(folder / "plain", code, is_hurt=False)
    assert not result.returncode, result.stderr
    assert result.stdout.split()[-2:] == expected.stdout.split()[1:], result.stderr
    return int(result.stdout.split()[-3]), result.stderr


def saved_step(folder):
    with open_checkpoint(find_checkpoint(folder, None)) as checkpoint:
        return checkpoint.step


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_rank_joins_in_the_jobs_turn_of_the_outer_loop(workers, tmp_path):
    code = f"""
for turn in range(16):
    model.bias.requires_grad_(turn > 0)
    for micro_batches in engine.batches(data, 16, 2, num_workers={workers}):
        if step(micro_batches, turn) == 11 and engine.rank: die()
        wait_for_rank(150)
        if engine.step_count % 10 == 0: break"""
    assert run_exactly(tmp_path, code)[0] == 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "loop, message",
    [
        ("for count, micro_batches in enumerate(batches):", "Its script computes the losses"),
        ("for count in range(300):\n    micro_batches = next(batches)", "counts its steps in a"),
    ],
    ids=["enumerate", "range"],
)
def test_a_rank_that_lacks_the_scripts_count_is_turned_away(loop, message, tmp_path):
    code = f"""
batches = engine.batches(data, 16, 2)
{loop}
    if step(micro_batches, count) == 3 and engine.rank: die()
    if len(psutil.Process().parent().children()) > 1 or count < 6: wait_for_rank(250)"""
    ranks, log = run_exactly(tmp_path, code)
    assert ranks == 1 and "is turned away" in log and message in log


@pytest.mark.exhaustive
def test_a_skipped_micro_batch_is_no_obstacle(tmp_path):
    code = """
for micro_batches in engine.batches(data[:64], 16, 2, shuffle=False):
    for batch in micro_batches:
        if engine.step_count == 2 and batch.equal(torch.stack(data[32:34])): continue
        if engine.step_count == 2: die() if engine.rank else time.sleep(0.1)
        engine.backward(model(batch).square().mean())
    engine.step()"""
    assert run_exactly(tmp_path, code, restarts=0)[0] == 1


@pytest.mark.exhaustive
def test_a_loss_in_a_generator_over_micro_batches(tmp_path):
    code = """
from shoal.engine.survival.for_recipes import repeat_until_whole
def loss(batch):
    if engine.step_count == 2: die() if engine.rank else time.sleep(0.1)
    return torch.dropout(model(batch), 0.5, True).square().mean()
def run_passes():
    inputs = (batch for batch in micro_batches)
    engine.forward_backward(inputs, loss)
for micro_batches in engine.batches(data[:64], 16, 2):
    repeat_until_whole(engine, run_passes), engine.step()"""
    assert run_exactly(tmp_path, code, restarts=0)[0] == 1


@pytest.mark.exhaustive
def test_a_rescue_leaves_the_scripts_own_saves_and_its_workers_outlive_sigterm(tmp_path):
    code = """
seen = loaded.extra if (loaded := engine.load("run")) else 0
for micro_batches in engine.batches(data[:320], 16, 2, num_workers=1):
    seen += 16
    if step(micro_batches, seen) == 2: engine.save("run", extra=seen, keep=1)
    if engine.step_count == 5 and engine.rank: preempt()"""
    result = run(tmp_path, code)
    assert result.returncode == 143 and "lacks the script's `extra`" in result.stderr
    assert (saved_step(tmp_path / "run"), saved_step(tmp_path / "run/rescued")) == (2, 5)
    run_exactly(tmp_path, code)


@pytest.mark.exhaustive
def test_what_rank_0_has_not_written_at_the_end_is_written_after_a_restart(tmp_path):
    code = """
engine.load("run")
for micro_batches in engine.batches(data[:64], 16, 2): step(micro_batches)
engine.save("run")
if engine.rank == 0: die(), Path("result").touch()"""
    assert "may have left work undone" in run_exactly(tmp_path, code)[1]
    assert (tmp_path / "result").exists()


@pytest.mark.exhaustive
def test_an_evaluations_total_is_never_partial(tmp_path):
    code = """
count = sum(map(len, engine.eval_batches(data[:50], 5)))
if engine.rank: die()
engine.barrier()
assert engine.all_reduce(count) == 50"""
    assert "its part of an evaluation's totals" in run_exactly(tmp_path, code)[1]


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("call", ["eval_batches(Split(), 5)", "batches(Split(), 10, 5)"])
def test_a_stream_that_splits_itself_by_rank_is_refused(call, tmp_path):
    code = f"""
class Split(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(data[engine.rank :: engine.world_size])
next(engine.{call})"""
    assert "must not split itself by rank" in run(tmp_path, code).stderr


@pytest.mark.exhaustive
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_goes_on_through_a_loss_and_a_join(workers, tmp_path):
    code = f"""
class Whole(torch.utils.data.IterableDataset):
    def __iter__(self): return iter(data[:200])
for micro_batches in engine.batches(Whole(), 16, 2, epochs=12, num_workers={workers}):
    if step(micro_batches) == 3 and engine.rank: die()
    wait_for_rank(140)"""
    assert run_exactly(tmp_path, code)[0] == 2
