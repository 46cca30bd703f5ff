"""One job at a time saves in a folder. Others may read it, and a dead job holds nothing."""

import gc
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import pytest
import torch

import shoal
from shoal import CheckpointError
from shoal.checkpoint.format import commit, lease
from tests.support import commands, ranks, saves, toys
from tests.support.ranks import wait_until

REFUSAL = "Another running job"


def plain_weights(steps):
    torch.manual_seed(0)
    model = toys.Net()
    optimizer = toys.adamw(model)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    for number in range(steps):
        model(toys.sentences(2, seed=number)).backward()
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    return model.state_dict()


def assert_trained(weights, steps):
    torch.testing.assert_close(dict(weights), dict(plain_weights(steps)), rtol=1e-4, atol=1e-4)


@contextmanager
def first_job(folder, size=1, saves_first=True, meanwhile=lambda: None):
    """It pauses after one step. `finish` lets it take another, save, and end."""
    paused, resumed = folder.with_suffix(".paused"), folder.with_suffix(".resumed")

    def work(rank):
        lease.HEARTBEAT_SECONDS = 0.01
        model, engine = saves.start()
        engine.load(folder)
        saves.step(model, engine)
        if saves_first:
            engine.save(folder)
        if rank == 0:
            meanwhile()
            paused.touch()
        wait_until(resumed.exists, 120)
        saves.step(model, engine)
        engine.save(folder, wait=False)
        engine.close()

    with ranks.Job(work, size) as job:
        wait_until(paused.exists, 60)
        job.finish = lambda: resumed.touch() or [job.result(rank) for rank in range(size)]
        yield job


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
def test_a_second_job_is_refused_before_it_trains_or_writes(tmp_path, placement, size):
    folder = tmp_path / "run"

    def second(rank):
        model, engine = saves.start(seed=1)
        for call in (engine.load, engine.save):
            with pytest.raises(CheckpointError, match=rf"{REFUSAL} \(process {holder} on "):
                call(folder)
        assert engine.step_count == 0
        saves.step(model, engine)
        engine.save(tmp_path / "its own")

    with first_job(folder, size) as job:
        holder, before = job.processes[0].pid, set(folder.rglob("*"))
        ranks.run(second, size)
        assert set(folder.rglob("*")) == before
        assert job.finish() == [None] * size
    assert sorted(os.listdir(folder)) == ["step-00000001.1", "step-00000002.2"]
    assert_trained(saves.weights_in(folder), 2)


@pytest.mark.parametrize("has_checkpoints", [False, True])
def test_a_job_has_its_folder_from_its_load_on(tmp_path, has_checkpoints):
    folder = tmp_path / "run"
    if has_checkpoints:
        saves.write(folder, steps=1, size=1)
    with first_job(folder, saves_first=False):
        (error,) = ranks.errors(lambda rank: saves.start()[1].load(folder), 1)
    assert REFUSAL in str(error)


def test_a_running_jobs_checkpoints_can_be_read(tmp_path):
    folder = tmp_path / "run"

    def read(rank):
        (_, warm), (_, branch), bare = saves.start(), saves.start(), shoal.Engine(toys.Net())
        bare.load(folder)
        warm.load(folder, weights_only=True)
        with pytest.raises(CheckpointError, match=f"such as {folder}/step-00000001.1"):
            branch.load(folder)
        assert branch.load(folder / "step-00000001.1").step == 1
        return [engine.state_dict() for engine in (bare, warm, branch)]

    with first_job(folder) as job:
        for weights in ranks.run(read, 2)[0]:
            assert_trained(weights, 1)
        assert commands.in_process("checkpoint", "verify", folder)[0] == 0
        assert job.finish() == [None]


def test_a_killed_job_restarts_at_once_though_its_forked_worker_lives(tmp_path):
    folder, note = tmp_path / "run", tmp_path / "worker"

    def fork_worker():
        if not (pid := os.fork()):
            time.sleep(120)
            os._exit(0)
        note.write_text(str(pid))

    def restart(rank):
        lease.LEASE_SECONDS = 1000
        model, engine = saves.start(seed=1)
        assert engine.load(folder).step == 1
        saves.step(model, engine)
        engine.save(folder, keep=1)
        engine.close()

    with first_job(folder, 2, meanwhile=fork_worker):
        pass
    try:
        ranks.run(restart, 3)
    finally:
        os.kill(int(note.read_text()), signal.SIGKILL)
    assert os.listdir(folder) == ["step-00000002.2"]
    assert_trained(saves.weights_in(folder), 2)


def test_a_job_on_another_host_is_refused_while_the_first_runs_and_not_after(tmp_path):
    folder = tmp_path / "run"

    def second(rank, seconds):
        lease.socket.gethostname = lambda: "node-7.example"
        lease.HEARTBEAT_SECONDS, lease.LEASE_SECONDS = 0.01, seconds
        return saves.start()[1].load(folder).step

    with first_job(folder):
        for error in ranks.errors(lambda rank: second(rank, seconds=1000), 2):
            assert REFUSAL in str(error)
    assert ranks.run(lambda rank: second(rank, seconds=0.3), 2) == [1, 1]


@pytest.mark.slow
def test_a_job_whose_lease_expired_does_not_save_over_its_successor(tmp_path):
    folder, successor = tmp_path / "run", tmp_path / "alias"

    with first_job(folder) as stalled:
        next(folder.glob(".claim-*")).unlink()
        successor.symlink_to(folder)
        with first_job(successor):
            (outcome,) = stalled.finish()
    assert REFUSAL in str(outcome.error)
    assert saves.names_in(folder) == ["step-00000001.1", "step-00000002.2"]


@pytest.mark.slow
def test_a_copy_of_a_running_jobs_folder_is_free(tmp_path):
    def resume(rank):
        lease.LEASE_SECONDS = lease.HEARTBEAT_SECONDS = 0.01
        return saves.start()[1].load(tmp_path / "copy").step

    with first_job(tmp_path / "run"):
        shutil.copytree(tmp_path / "run", tmp_path / "copy")
        assert ranks.run(resume, 1) == [1]


def test_one_of_the_jobs_that_start_at_the_same_moment_gets_the_folder(tmp_path):
    def work(rank):
        _, engine = saves.start()
        ours, look = lease.Lease(tmp_path, []), lease.Lease._list_others
        looks = iter(range(2))

        def all_at_once(*given):
            """Each finds the folder free, and then finds the leases of all the others."""
            others = look(*given) if (number := next(looks, None)) != 1 else None
            if number is not None:
                engine.barrier()
            return look(*given) if others is None else others

        lease.Lease._list_others = all_at_once
        try:
            list(ours.acquire())
        except lease.LeaseHeld:
            return engine.all_reduce(0)
        return engine.all_reduce(1)

    assert ranks.run(work, 3) == [1, 1, 1]


def test_a_folder_that_cannot_be_written_to_is_loaded_from(small_disk):
    folder = small_disk / "run"
    weights = saves.write(folder, steps=1, size=1)
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    saves.assert_resumes(folder, weights, 1, size=2)

    def work(rank):
        _, engine = saves.start()
        assert engine.load(small_disk / "absent") is None
        engine.save(folder)

    assert "Read-only file system" in str(ranks.errors(work, 1)[0])


def test_an_engine_that_is_closed_or_dropped_leaves_nothing_behind(tmp_path):
    def work(rank):
        for end in (shoal.Engine.close, id):
            engine = saves.start()[1]
            assert engine.load(tmp_path / "runs" / "first") is None
            end(engine)
            del engine
            gc.collect()
            assert not os.listdir(tmp_path)

    ranks.run(work, 1)


def test_the_checkpoints_of_a_killed_job_are_removed_with_its_lease(tmp_path):
    with first_job(tmp_path / "run"):
        pass
    commit.remove_checkpoints(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_two_engines_of_one_shape_share_no_folder_unless_one_follows_the_other(tmp_path):
    def work(rank):
        (_, actor), (_, critic) = saves.start(), saves.start(seed=1)
        assert actor.load(tmp_path) is critic.load(tmp_path) is None
        actor.save(tmp_path, extra="actor")
        with pytest.raises(CheckpointError, match="Another engine"):
            critic.save(tmp_path)
        judge = shoal.Engine(torch.nn.Linear(2, 2))
        assert judge.load(tmp_path, strict=False).extra == "actor"
        actor.save(tmp_path)
        critic.load(tmp_path)
        critic.save(tmp_path)
        with pytest.raises(CheckpointError, match="Another engine"):
            actor.save(tmp_path)
        saves.start()[1].save(tmp_path)  # As when a notebook's cell is run again.

    ranks.run(work, 2)


def test_a_requeued_job_takes_the_lease_of_its_earlier_attempt_only(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.01)

    def acquire(host, job, restarts, cluster="a"):
        monkeypatch.setattr(lease.socket, "gethostname", lambda: host)
        monkeypatch.setenv("SLURM_CLUSTER_NAME", cluster)
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
        ours = lease.Lease(tmp_path, [])
        return ours, len(list(ours.acquire()))

    first, _ = acquire("node1", "7", "")
    for other in [("7", ""), ("8", "1"), ("7", "1", "another cluster")]:
        with pytest.raises(lease.LeaseHeld, match="on node1"):
            acquire("node2", *other)
    second, waits = acquire("node2", "7", "1")
    assert second.is_held() and not waits and not first.is_held()
    with pytest.raises(lease.LeaseHeld, match="on node2"):  # Slurm had only lost sight of it.
        acquire("node1", "7", "")
