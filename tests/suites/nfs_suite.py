"""Checkpoints on a real NFS: python -m tests.support.nfs tests/suites/nfs_suite.py

Each rank is on a host of its own, with that host's caches. The tests check what the server has.
"""

import errno
import itertools
import os
import shutil
import sys
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

import shoal
from shoal import CheckpointError
from shoal.checkpoint import readers
from shoal.checkpoint.format import commit, lease
from shoal.system.secret import find_secret
from tests.support import nfs, ranks, saves, toys
from tests.support.ranks import wait_until

pytestmark = pytest.mark.timeout(900)

LIMIT = 300


@dataclass
class Share:
    """A new folder on the server."""

    version: str
    name: str

    @property
    def path(self):
        return nfs.SHARED / self.name

    @property
    def on_server(self):
        return nfs.EXPORT / self.name

    def on(self, host):
        return nfs.view(self.version, host) / self.name

    def placed(self, function, hosts):
        def work(rank):
            nfs.enter(self.version, hosts[rank])
            return function(rank)

        return work, len(hosts)

    def run(self, function, hosts):
        return ranks.run(*self.placed(function, hosts), limit=LIMIT)


@pytest.fixture(params=nfs.VERSIONS)
def share(request):
    nfs.serve()
    share = Share(request.param, uuid.uuid4().hex)
    share.on(0).mkdir()
    return share


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """By step, from one process on a local disk."""

    def train(rank):
        model, engine = saves.start()
        return {saves.step(model, engine).step: engine.state_dict() for _ in range(12)}

    return ranks.run(train, 1, limit=LIMIT)[0]


def train(folder, steps, **options):
    """A job that resumes, and saves after each step. Returns its first step and last weights."""

    def work(rank):
        model, engine = saves.start()
        engine.load(folder)
        first = engine.step_count
        while engine.step_count < steps:
            saves.step(model, engine)
            engine.save(folder, **options)
        weights = engine.state_dict()
        engine.close()
        return first, weights

    return work


def steps_in(folder):
    """Fails if there is anything else."""
    return [int(commit.FOLDER_NAME.fullmatch(name)[1]) for name in sorted(os.listdir(folder))]


def test_the_hosts_have_the_faults_of_nfs(share):
    """Or the other tests would show nothing."""
    ours, theirs = share.on(0), share.on(1)
    assert not (theirs / "file").exists()
    (ours / "file").write_text("one")
    assert not (theirs / "file").exists(), "a host remembers that a name was missing"
    (ours / "other").write_text("one")
    for _ in range(2):  # The first look also finds that the folder has changed.
        assert (theirs / "other").stat().st_size == 3
    (ours / "other").write_text("three")
    assert (theirs / "other").stat().st_size == 3, "and a file's attributes"
    assert (theirs / "other").read_text() == "three", "but not once it opens the file"
    with open(ours / "file"):
        (ours / "file").unlink()
        assert list(share.on_server.glob(".nfs*")), "an open file is renamed, not removed"
    (ours / "folder").mkdir()
    assert "folder" in os.listdir(ours)
    descriptor = os.open(theirs / "folder", os.O_RDONLY)
    (ours / "folder").rmdir()
    with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
        os.mkdir("inner", dir_fd=descriptor)
    os.close(descriptor)


@pytest.mark.parametrize("wait", [True, False])
def test_a_run_saves_prunes_and_resumes_on_other_hosts(share, weights, wait):
    folder, first = share.path / "runs" / "first", 0
    for hosts, steps in [([0, 1, 2], 6), ([2, 0], 10), ([1], 12)]:
        for start, result in share.run(train(folder, steps, wait=wait, keep=2), hosts):
            assert start == first
            toys.assert_same_tensors(result, weights[steps])
        assert steps_in(share.on_server / "runs" / "first") == [steps - 1, steps]
        first = steps


def test_whichever_rank_is_last_commits_and_all_can_load_at_once(share, weights):
    def work(rank):
        (model, engine), reader = saves.start(), shoal.Engine(toys.Net())
        write, commit_now = commit.StagingDirectory.write, commit.StagingDirectory._commit
        committed = []

        def write_late(staging, *given):
            if rank == last:
                found = share.on_server / staging.path.name
                wait_until(lambda: len(list(found.glob("*.receipt"))) == 2, 60)
                time.sleep(0.3)  # The others have looked, and remember what they saw.
            write(staging, *given)

        commit.StagingDirectory.write = write_late
        commit.StagingDirectory._commit = lambda *given: (
            commit_now(*given),
            committed.append(last),
        )
        for last in range(3):  # noqa: B007
            step = saves.step(model, engine).step
            engine.save(share.path, keep=1)
            assert reader.load(share.path).step == step
            toys.assert_same_tensors(reader.state_dict(), weights[step])
        engine.close()
        return committed

    assert share.run(work, [0, 1, 2]) == [[0], [1], [2]]
    assert steps_in(share.on_server) == [3]


def test_a_host_that_is_watching_finds_each_checkpoint_at_once(share, weights):
    """As an evaluation job does. It looks before the folder exists, and before each save."""

    def work(rank):
        (model, engine), reader = saves.start(), shoal.Engine(toys.Net())
        watched = share.on(1) / "runs" / "first"
        assert reader.load(watched) is None and not readers.has_checkpoints(watched)
        for step in range(1, 9):
            saves.step(model, engine)
            engine.save(share.path / "runs" / "first", keep=2)
            assert reader.load(watched).step == step
            toys.assert_same_tensors(reader.state_dict(), weights[step])

    share.run(work, [0])


def test_a_host_loads_a_checkpoint_that_it_had_found_missing(share, weights):
    def work(rank):
        (model, engine), reader = saves.start(), shoal.Engine(toys.Net())
        watched = share.on(1) / "step-00000001.1"
        assert not watched.exists()
        saves.step(model, engine)
        engine.save(share.path)
        assert reader.load(watched).step == 1
        toys.assert_same_tensors(reader.state_dict(), weights[1])

    share.run(work, [0])


def test_a_run_starts_afresh_in_a_folder_that_another_host_has_removed(share, weights):
    folder = share.path / "run"
    share.run(train(folder, 2, keep=1), [0, 1])
    shutil.rmtree(share.on(2) / "run")
    for start, result in share.run(train(folder, 3, keep=1), [1, 0]):
        assert start == 0
        toys.assert_same_tensors(result, weights[3])
    assert steps_in(share.on_server / "run") == [3]


def test_a_rank_commits_and_cleans_up_at_any_point_of_anothers_commit(share, weights, tmp_path):
    """Both have found all rank manifests. What one removes goes stale under the other."""

    def work(rank):
        model, engine = saves.start()
        saves.step(model, engine)
        engine.save(share.path)
        try_to_commit, write = (
            commit.StagingDirectory.commit_if_complete,
            commit.StagingDirectory.write,
        )
        commit_now, calls = commit.StagingDirectory._commit, 0

        def flag(name):
            return tmp_path / f"{point}.{name}"

        def interrupt(frame, event, function):
            nonlocal calls
            owner = type(getattr(function, "__self__", None)).__module__
            is_io = event == "c_call" and {function.__module__, owner} & {"posix", "io", "_io"}
            if is_io and function.__name__ != "fspath":
                if calls == point:
                    flag("go").touch()
                    wait_until(flag("done").exists, 60)
                calls += 1

        def first(staging):
            wait_until(flag("listed").exists, 60)
            sys.setprofile(interrupt)
            try:
                try_to_commit(staging)
            finally:
                sys.setprofile(None)
                flag("go").touch()

        def second(staging):
            try:
                try_to_commit(staging)
            finally:
                flag("done").touch()

        def write_in_order(staging, *given):
            wait_until(lambda: rank == 0 or flag("written").exists(), 60)
            write(staging, *given)
            flag("written").touch()

        def commit_on_cue(*given):
            flag("listed").touch()
            wait_until(flag("go").exists, 60)
            commit_now(*given)

        commit.StagingDirectory.write = write_in_order
        commit.StagingDirectory.commit_if_complete = second if rank else first
        if rank:
            commit.StagingDirectory._commit = commit_on_cue
        for point in itertools.count():
            calls = 0
            engine.save(share.path, extra=point, keep=1)
            assert engine.load(share.path).extra == point
            toys.assert_same_tensors(engine.state_dict(), weights[1])
            if engine.all_reduce(calls) <= point:
                break
        engine.close()
        return point

    assert share.run(work, [0, 1])[0] > 30
    assert steps_in(share.on_server) == [1]


@pytest.mark.parametrize("host", [0, 1], ids=["on the same host", "on another"])
def test_a_checkpoint_is_pruned_while_it_is_read(share, host):
    def work(rank):
        model, engine = saves.start()
        engine.save(share.path)
        path, name = readers.find_checkpoint(share.on(host), None), "rank-00000.safetensors"
        with readers.open_checkpoint(path) as checkpoint, open(path / name, "rb") as file:
            before = checkpoint.files.read_whole(name)

            def read_again():
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                assert checkpoint.files.read(name, 0, len(before)) == before

            saves.step(model, engine)
            engine.save(share.path, keep=1)
            assert list(readers.list_steps(share.on(2))) == [1]
            if host and share.version == "3":  # The server keeps the file for a few seconds only.
                with pytest.raises(CheckpointError, match="was removed while it was being read"):
                    wait_until(read_again)
            else:
                read_again()
        saves.step(model, engine)
        engine.save(share.path, keep=1)
        engine.close()

    share.run(work, [0])
    assert steps_in(share.on_server) == [2]


def test_a_reader_sees_only_whole_checkpoints_while_a_job_saves_and_prunes(
    share, weights, tmp_path
):
    def read(rank):
        reader, steps = shoal.Engine(toys.Net()), []
        (tmp_path / "reading").touch()
        while steps[-1:] != [12]:
            try:
                loaded = reader.load(share.path / "run")
            except CheckpointError as error:
                assert "was removed while it was being read" in str(error)
                continue
            assert loaded or not steps
            if loaded:
                toys.assert_same_tensors(reader.state_dict(), weights[loaded.step])
                steps.append(loaded.step)
        return steps

    with ranks.Job(*share.placed(read, [2])) as job:
        wait_until(lambda: (tmp_path / "reading").exists() or job.pipes[0].poll(), LIMIT)
        share.run(train(share.path / "run", 12, wait=False, keep=1), [0, 1])
        steps = job.result(0, 60)
    assert isinstance(steps, list) and steps == sorted(steps), steps


def test_a_lease_keeps_other_hosts_out_until_its_job_has_died(share, weights, tmp_path):
    folder = share.path / "run"

    def hold(rank):
        model, engine = saves.start()
        saves.step(model, engine)
        engine.save(folder)
        (tmp_path / "saved").touch()
        time.sleep(LIMIT)

    def resume(rank):
        lease.LEASE_SECONDS = 10
        with suppress(CheckpointError):
            return train(folder, 2)(rank)

    assert not (share.on(1) / "run").exists()
    with ranks.Job(*share.placed(hold, [0])):
        wait_until((tmp_path / "saved").exists, LIMIT)
        work, size = share.placed(train(folder, 2), [1, 2])
        for error in ranks.errors(work, size, LIMIT):
            assert "Another running job" in str(error) and "on host0" in str(error)
    ((start, result),) = share.run(resume, [1])
    assert start == 1 and steps_in(share.on_server / "run") == [1, 2]
    toys.assert_same_tensors(result, weights[2])


def test_one_of_the_hosts_that_ask_at_the_same_moment_gets_the_lease(share):
    def work(rank):
        _, engine = saves.start()
        holders = []
        for number in range(4):
            engine.barrier()
            ours = lease.Lease(folder := share.path / str(number), commit.make_root(folder))
            with suppress(lease.LeaseHeld):
                list(ours.acquire())
            holders.append(engine.all_reduce(int(ours.is_held())))
        return holders

    assert share.run(work, [0, 1, 2]) == [[1] * 4] * 3


def test_hosts_that_share_a_home_agree_on_a_new_secret(share):
    def work(rank):
        _, engine = saves.start()
        del os.environ["SHOAL_SECRET"]
        os.environ["HOME"] = str(share.path)
        assert not Path("~/.shoal").expanduser().exists()
        engine.barrier()
        return find_secret().key

    keys = share.run(work, [0, 1, 2])
    assert keys == [(share.on_server / ".shoal" / "secret").read_bytes().strip()] * 3
