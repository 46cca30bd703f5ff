"""Whatever stops a save, the last complete checkpoint still loads."""

import errno
import itertools
import os
import pathlib
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from functools import partial

import pytest

import shoal
from shoal import CheckpointError
from shoal.checkpoint.format import commit, manifest
from shoal.checkpoint.save import saver
from tests.support import commands, ranks, saves, toys
from tests.support.ranks import wait_until

# Every call with which a save changes the disk.
OPERATIONS = [
    *((os, name) for name in ("mkdir", "write", "fsync", "rename", "unlink", "rmdir")),
    *((pathlib.Path, name) for name in ("touch", "write_bytes")),
]


def before_operations(act):
    """Calls `act` with each one's name and arguments. A run of writes counts as its first two."""
    recent = ["", ""]

    def wrap(name, real):
        def wrapped(*given, **named):
            if recent != [name, name] or name != "write":
                act(name, *given)
            recent[:] = recent[1], name
            return real(*given, **named)

        return wrapped

    for owner, name in OPERATIONS:
        setattr(owner, name, wrap(name, getattr(owner, name)))


def rank_manifests_in(staging):
    return len(list(staging.path.glob("*.receipt")))


def leave_the_commit_to(committer, rank):
    """Finishing last is not enough: a waiting or slow rank may also see all rank manifests."""
    if rank != committer:
        commit.StagingDirectory.commit_if_complete = lambda _: None
        return
    write = commit.StagingDirectory.write

    def after_the_others(staging, *given):
        wait_until(lambda: rank_manifests_in(staging) == staging._ranks - 1)
        write(staging, *given)

    commit.StagingDirectory.write = after_the_others


def commit_on_both_ranks(rank):
    """Both begin to commit, and rank 1 goes on only once rank 0's manifest is in place."""
    write, real = commit.StagingDirectory.write, commit.StagingDirectory._commit

    def until_all_have_written(staging, *given):
        write(staging, *given)
        wait_until(lambda: rank_manifests_in(staging) == staging._ranks)

    def in_turn(staging, names):
        (staging.path / f"{rank}.began").touch()
        wait_until(staging.is_committed if rank else (staging.path / "1.began").exists)
        real(staging, names)

    commit.StagingDirectory.write, commit.StagingDirectory._commit = until_all_have_written, in_turn


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_io_error(*_):
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "victim", "wait", "again"),
    [
        (die, 0, True, False),
        (die, 1, False, False),
        (die, 1, True, True),
        (raise_io_error, 0, True, True),
        (raise_io_error, 1, False, False),
    ],
)
def test_a_fault_before_each_operation_of_a_save(tmp_path, fault, victim, wait, again):
    """With `again`, the save replaces one of the same step."""
    weights = saves.write(tmp_path / "before", steps=2)
    shutil.rmtree(tmp_path / "before" / ("step-00000001.1" if again else "step-00000002.2"))

    def save(rank, folder, at):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        if rank == victim:
            count = itertools.count()
            before_operations(lambda *_: next(count) == at and fault())
        leave_the_commit_to(victim, rank)
        engine.save(folder, extra="new", wait=wait, keep=1)
        engine.close()
        return rank == victim and next(count) <= at

    def check(rank, folders):
        found = []
        for folder in folders:
            model, engine = saves.start(seed=1)
            loaded = engine.load(folder)
            found.append(loaded.extra == "new")
            assert loaded.step == (2 if again or found[-1] else 1)
            toys.assert_same_tensors(engine.state_dict(), weights[loaded.step])
            saves.step(model, engine)
            toys.assert_same_tensors(engine.state_dict(), weights[loaded.step + 1])
            engine.save(folder, keep=1)
            assert len(saves.names_in(folder)) == 1, "the next save clears away the remains"
        return found

    folders, reported_saved = [], []
    for at in itertools.count():
        folders.append(shutil.copytree(tmp_path / "before", tmp_path / str(at)))
        outcomes = ranks.outcomes(partial(save, folder=folders[-1], at=at), 2)
        errors = [outcome.error for outcome in outcomes if isinstance(outcome, ranks.Raised)]
        assert all(isinstance(error, shoal.ShoalError) for error in errors), outcomes
        reported_saved.append(outcomes[1 - victim] is False)
        if outcomes[victim] is True:
            break
    is_new = ranks.run(partial(check, folders=folders), 3, limit=120)[0]
    assert is_new == sorted(is_new) and is_new.count(False) > 8 and is_new.count(True) > 3
    assert all(new for new, reported in zip(is_new, reported_saved, strict=True) if reported)


def test_a_rank_that_gives_up_at_any_point_of_anothers_commit_damages_no_checkpoint(tmp_path):
    """Its file is complete, and it fails when it tries to commit, as for want of a descriptor."""
    weights = saves.write(tmp_path / "before", steps=1)
    folders = [shutil.copytree(tmp_path / "before", tmp_path / str(at)) for at in range(8)]

    def save(rank):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        try_to_commit, abort = (
            commit.StagingDirectory.commit_if_complete,
            commit.StagingDirectory.abort,
        )
        countdown = -1

        def flag(name):
            return folder.with_suffix(f".{name}")

        def interrupt(*_):
            nonlocal countdown
            if (countdown := countdown - 1) == -1:
                flag("fail").write_text("")
                wait_until(flag("failed").exists)

        def commit_with_interruption(staging):
            nonlocal countdown
            wait_until(lambda: rank_manifests_in(staging) == 2)
            countdown = int(folder.name)
            try_to_commit(staging)

        def fail(_):
            wait_until(flag("fail").exists)
            raise_io_error()

        def abort_and_signal(*given):
            failure = abort(*given)
            flag("failed").touch()
            return failure

        if rank == 0:
            before_operations(interrupt)
            commit.StagingDirectory.commit_if_complete = commit_with_interruption
        else:
            commit.StagingDirectory.commit_if_complete = fail
            commit.StagingDirectory.abort = abort_and_signal
        steps = []
        for folder in folders:
            with pytest.raises(CheckpointError, match="Input/output error") as raised:
                engine.save(folder, keep=1)
            steps.append(1 if "Earlier checkpoints are unchanged" in str(raised.value) else 2)
        return steps

    def load(rank):
        _, engine = saves.start(seed=1)
        steps = []
        for folder in folders:
            steps.append(engine.load(folder).step)
            toys.assert_same_tensors(engine.state_dict(), weights[steps[-1]])
        return steps

    reported = ranks.run(save, 2)
    loaded = ranks.run(load, 1)[0]
    assert loaded == [2] * len(folders)
    assert reported == [loaded, loaded]


@pytest.mark.parametrize("fails", [False, True])
def test_a_waiting_rank_commits_if_no_writer_saw_all_rank_manifests(tmp_path, fails):
    """As on a file system that is slow to show new files."""
    weights = saves.write(tmp_path, steps=2)
    shutil.rmtree(saves.latest(tmp_path))

    def work(rank):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        try_to_commit = commit.StagingDirectory.commit_if_complete

        def only_while_waiting(staging):
            if rank == 0 and threading.current_thread() is threading.main_thread():
                try_to_commit(staging)

        commit.StagingDirectory.commit_if_complete = only_while_waiting
        if fails:
            manifest.merge = raise_io_error
        engine.save(tmp_path, wait=False, keep=1)
        engine.close()

    if fails:
        for error in ranks.errors(work, 2):
            assert isinstance(error, CheckpointError) and "Input/output error" in str(error)
    else:
        ranks.run(work, 2)
    saves.assert_resumes(tmp_path, weights, 1 if fails else 2)


@pytest.mark.parametrize("happens", [True, False])
def test_a_rename_that_reports_an_error_and_may_yet_happen_damages_no_checkpoint(tmp_path, happens):
    """As on NFS. The other rank comes to commit after this one has given up."""
    folder, failed = tmp_path / "run", tmp_path / "failed"
    weights = saves.write(folder, steps=2)
    shutil.rmtree(saves.latest(folder))

    def work(rank):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        write, rename = commit.StagingDirectory.write, os.rename
        if rank == 0:
            commit.StagingDirectory.write = lambda *given: (
                wait_until(failed.exists),
                write(*given),
            )
        else:
            os.rename = lambda old, new: (
                (happens or new.suffix != ".receipt") and rename(old, new),
                raise_io_error(),
            )
        engine.save(folder, wait=False, keep=1)
        try:
            engine.close()
        finally:
            failed.touch()

    other, victim = ranks.outcomes(work, 2)
    assert "may have failed: Input/output error" in str(victim.error)
    assert other is None if happens else "on rank 1, Input/output error" in str(other.error)
    saves.assert_resumes(folder, weights, 2 if happens else 1)


def test_a_rank_that_cannot_even_write_its_reason_is_named_at_once(tmp_path):
    def work(rank):
        _, engine = saves.start()
        if rank == 1:
            os.fsync = os.unlink = pathlib.Path.write_text = raise_io_error
        engine.save(tmp_path, wait=False)
        engine.close()

    for error in ranks.errors(work, 3)[::2]:
        assert "on rank 1, it could not write" in str(error)


@pytest.mark.parametrize("arrange", [partial(leave_the_commit_to, 0), commit_on_both_ranks])
def test_a_save_whose_name_is_not_synced_says_so_and_replaces_none(tmp_path, arrange):
    saves.write(tmp_path, steps=1)

    def work(rank):
        _, engine = saves.start()
        arrange(rank)
        sync = commit.sync_folder
        commit.sync_folder = lambda path: (raise_io_error if any(path.glob("*.json")) else sync)(
            path
        )
        engine.save(tmp_path, keep=1)

    for error in ranks.errors(work, 2):
        assert "is saved, but may not survive a crash" in str(error)
    assert [save.path.name for save in commit.list_committed(tmp_path)] == [
        "step-00000001.1",
        "step-00000000.2",
    ]


@pytest.mark.parametrize("call", ["save", "load"])
def test_an_engine_waits_for_anothers_background_save_to_its_folder(tmp_path, call):
    def work(rank):
        (_, first), write = saves.start(), commit.StagingDirectory.write
        commit.StagingDirectory.write = lambda *given: (time.sleep(0.5 * rank), write(*given))
        first.save(tmp_path, extra="first", wait=False)
        loaded = getattr(saves.start()[1], call)(tmp_path)
        first.close()
        assert call == "save" or loaded.extra == "first"

    ranks.run(work, 2)
    assert saves.names_in(tmp_path) == [f"step-00000000.{2 if call == 'save' else 1}"]


def test_all_is_synced_before_the_commit_and_that_before_anything_is_removed(tmp_path):
    saves.write(tmp_path, steps=1, size=1)

    def save(rank):
        _, engine = saves.start()
        log = []

        def note(name, subject, *_):
            path = os.readlink(f"/proc/self/fd/{subject}") if name == "fsync" else str(subject)
            if name in ("fsync", "rename") or path.endswith((".json", ".safetensors")):
                log.append(f"{name} {os.path.basename(path)}")

        before_operations(note)
        engine.save(tmp_path, keep=1)
        return log

    assert ranks.run(save, 1)[0] == [
        f"fsync {tmp_path.name}",
        "fsync rank-00000.safetensors",
        "rename 0.unfinished",
        "fsync 0.manifest",
        "fsync step-00000000.2",
        "rename 0.manifest",
        "fsync step-00000000.2",
        f"fsync {tmp_path.name}",  # The older checkpoint has its trash marker.
        "unlink manifest.json",
        "fsync step-00000001.1",
        "unlink rank-00000.safetensors",
        f"fsync {tmp_path.name}",
    ]


@pytest.mark.medium
@pytest.mark.parametrize("wait", [True, False])
@pytest.mark.parametrize("free_bytes", [0, 200_000])
def test_a_full_disk_fails_the_save_on_every_rank_and_the_run_continues(
    small_disk, free_bytes, wait
):
    folder, filler = small_disk / "run", small_disk / "filler"
    weights = saves.write(folder, steps=1)
    filler.write_bytes(bytes(shutil.disk_usage(folder).free - free_bytes))

    def work(rank):
        model, engine = saves.start()
        engine.load(folder)
        saves.step(model, engine)
        with pytest.raises(
            CheckpointError, match=r"No space left.*Earlier checkpoints are unchanged"
        ):
            engine.save(folder, wait=wait, keep=1)
            engine.save(folder, keep=1)
        engine.barrier()
        assert saves.names_in(folder) == ["step-00000001.1"]
        assert saves.start()[1].load(folder).step == 1
        if rank == 0:
            filler.unlink()
        engine.save(folder, keep=1)

    ranks.run(work, 3)
    assert saves.names_in(folder) == ["step-00000002.2"]
    toys.assert_same_tensors(saves.weights_in(folder), weights[2])


@pytest.mark.medium
@pytest.mark.parametrize("call", ["save", "load", "close"])
def test_one_ranks_failure_in_the_background_is_raised_on_all_at_the_next_call(tmp_path, call):
    weights = saves.write(tmp_path, steps=1)

    def work(rank):
        model, engine = saves.start()
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, resource.RLIM_INFINITY))
        engine.save(tmp_path, wait=False, keep=1)
        saves.step(model, engine)
        engine.close() if call == "close" else getattr(engine, call)(tmp_path)

    for error in ranks.errors(work, 3):
        assert isinstance(error, CheckpointError) and "`ulimit -f` limits" in str(error)
    saves.assert_resumes(tmp_path, weights, 1)


def test_training_continues_while_the_disk_is_busy(tmp_path, placement):
    def work(rank):
        model, engine = saves.start()
        saves.step(model, engine)
        weights, may_write, write = (
            engine.state_dict(),
            threading.Event(),
            commit.StagingDirectory.write,
        )
        commit.StagingDirectory.write = lambda *given: may_write.wait(50) and write(*given)
        extra = {"seen": [1], "best": toys.sentences(1)}
        engine.save(tmp_path, extra=extra, wait=False)
        extra["seen"].append(2), extra["best"].zero_()
        saves.step(model, engine)
        assert not commit.list_committed(tmp_path)
        engine.barrier()
        may_write.set()
        loaded = engine.load(tmp_path)
        assert loaded.extra["seen"] == [1] and loaded.extra["best"].equal(toys.sentences(1))
        toys.assert_same_tensors(engine.state_dict(), weights)

    ranks.run(work, 2)


def test_a_background_save_with_no_memory_for_its_copy_is_made_at_once(tmp_path):
    def work(rank):
        model, engine = saves.start()
        saves.step(model, engine)
        if rank == 1:
            saver.available_memory = lambda: 0
        with pytest.warns(match="lacks the memory") if rank == 0 else nullcontext():
            engine.save(tmp_path, wait=False)
        assert commit.list_committed(tmp_path)
        return engine.state_dict()

    weights = ranks.run(work, 2)[0]
    toys.assert_same_tensors(saves.weights_in(tmp_path), weights)


@pytest.mark.slow
def test_a_script_that_ends_at_once_still_completes_its_background_save(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, torch, shoal\n"
        "shoal.Engine(torch.nn.Linear(3000, 3000)).save(sys.argv[1], wait=False)"
    )
    assert commands.shoal("run", "-n", 2, script, tmp_path / "run").returncode == 0
    assert saves.names_in(tmp_path / "run") == ["step-00000000.1"]


@pytest.mark.slow
def test_a_script_that_never_sees_a_failed_save_exits_with_1(small_disk):
    code = "import sys, torch, shoal\nengine = shoal.Engine(torch.nn.Linear(999, 999))\n"
    command = [sys.executable, "-c", f"{code}engine.save(sys.argv[1], wait=False)", small_disk]
    result = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert result.returncode == 1 and "No space left" in result.stderr
    assert result.stderr.endswith("a background save failed.\n")
    with open("/dev/full", "w") as log:
        assert subprocess.run(command, stderr=log, timeout=100).returncode == 1
