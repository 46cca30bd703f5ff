"""What `--survive` does not go on from, and what it refuses."""

import signal

import pytest

from shoal.checkpoint.readers import find_checkpoint, open_checkpoint
from tests.support import survival
from tests.support.commands import in_process

pytestmark = pytest.mark.linux


def saved_step(folder):
    with open_checkpoint(find_checkpoint(folder / "run", None)) as checkpoint:
        return checkpoint.step


@pytest.mark.slow
def test_an_exception_in_the_script_ends_the_job(tmp_path):
    code = "if phase == 'backward' and engine.step_count == 2 and engine.rank: 1 / 0"
    job = survival.fail(tmp_path, 2, code=code, restarts=3)
    assert job.log.count("ZeroDivisionError") == 1 and len(job.steps) == 2
    assert "goes on" not in job.log and "Restarting" not in job.log


@pytest.mark.slow
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_micro_batch_that_kills_every_rank_stops_the_job_with_a_save(ranks, tmp_path):
    code = """if phase == 'forward' and engine.step_count == 2:
    note('first', int(index[0]))
    if noted('first')[0] == [index[0]]: os.kill(os.getpid(), 9)"""
    job = survival.fail(tmp_path, ranks, code=code, restarts=3)
    assert "The job stops, as micro-batch" in job.log and "of step 3 has ended all" in job.log
    assert "Step 2 is saved" in job.log and saved_step(tmp_path) == 2
    survival.run(tmp_path, 1)


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("check", ["sharding.memory_check", "engine.survival.mirrors"])
def test_ranks_that_are_left_with_too_little_memory_save(check, tmp_path):
    code = f"if phase == 'recovery': sys.modules['shoal.{check}'].available_memory = lambda: 9"
    options = {"config": {"placement": "partitioned"}, "deaths": [["backward", 2, 1]]}
    job = survival.fail(tmp_path, 3, code=code, **options)
    assert "cannot be sharded anew" in job.log and "is available" in job.log, job.log
    survival.run(tmp_path, 1)
    assert "Step 2 is saved" in job.log and len(job.steps) == 6


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_rank_that_keeps_dying_is_given_up(tmp_path):
    code = "if phase == 'start' and (folder / 'death 0').exists(): die(str(os.getpid()))"
    options = {"deaths": [["forward", 1, 1]], "code": code, "pause": 0.1}
    with survival.Job(tmp_path, 2, restarts=1, **options) as job:
        job.wait_until(lambda: "given up, as it was lost 2 times in a row" in job.log)
        job.wait_for_step(1)
        assert job.finish() == [0]
    job.check()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_ctrl_c_ends_the_job(tmp_path):
    with survival.Job(tmp_path, 2, restarts=3, pause=0.05) as job:
        job.wait_for_step()
        job.launchers[0].send_signal(signal.SIGINT)
        assert job.launchers[0].wait(60) == 130
    assert "goes on" not in job.log and "Restarting" not in job.log and "was lost" not in job.log


@pytest.mark.exhaustive
@pytest.mark.slow
def test_sigterm_to_the_only_host_saves(tmp_path):
    with survival.Job(tmp_path, 2, pause=0.05) as job:
        job.wait_for_step()
        job.launchers[0].terminate()
        assert job.launchers[0].wait(60) == 143
    assert saved_step(tmp_path) == len(job.steps) and "is saved in" in job.log
    survival.run(tmp_path, 1, steps=len(job.steps) + 2)


@pytest.mark.parametrize(
    "options, message",
    [(["--adopt"], "With --adopt, use --max-restarts"), (["--min-hosts", 1], "any quorum")],
)
def test_options_that_do_not_go_with_it(options, message):
    code, said = in_process("run", "-n", 2, "--survive", *options, survival.SCRIPT)
    assert code and message in said


@pytest.mark.slow
@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize(
    "options, message",
    [
        (
            {"code": "if phase == 'edge': model(**next(iter(micro_batches))).backward()"},
            "own calls",
        ),
        ({"code": "if phase == 'backward': engine.step()"}, "after the loop"),
        ({"config": {"offload": {"optimizer": "disk", "folder": "."}}}, "offload to disk"),
    ],
)
def test_what_could_not_be_repeated_is_refused(options, message, tmp_path):
    assert message in survival.fail(tmp_path, 1, **options).log
