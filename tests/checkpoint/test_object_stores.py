"""Saves on mounts of object stores, where a rename is a copy and a removal, if it works at all."""

import errno
import itertools
import os
import shutil

import pytest

from shoal import CheckpointError
from shoal.checkpoint.format import commit
from shoal.checkpoint.readers import find_checkpoint, list_checkpoints
from tests.checkpoint.test_interrupted_saves import before_operations, rank_manifests_in
from tests.support import commands, ranks, saves, toys
from tests.support.ranks import wait_until


def rename_like_s3fs(old, new):
    if os.path.isdir(old):
        os.mkdir(new)
        for name in sorted(os.listdir(old)):
            rename_like_s3fs(os.path.join(old, name), os.path.join(new, name))
        os.rmdir(old)
    else:
        shutil.copyfile(old, new)
        os.unlink(old)


@pytest.mark.sweep
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.slow
def test_a_kill_at_any_point_leaves_the_last_complete_checkpoint(tmp_path, again):
    """A copy of the folder stands for each kill. With `again`, a step is saved a second time."""
    folder = tmp_path / "run"
    weights = saves.write(folder, steps=2)
    shutil.rmtree(folder / ("step-00000001.1" if again else "step-00000002.2"))

    def save(rank):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        copies, is_copying = [], False

        def copy(*_):
            nonlocal is_copying
            if not is_copying:
                is_copying, ignored = True, shutil.ignore_patterns(".claim-*")
                copies.append(shutil.copytree(folder, tmp_path / str(len(copies)), ignore=ignored))
                is_copying = False

        os.rename = rename_like_s3fs
        before_operations(copy)
        engine.save(folder, extra="new", keep=1)
        return [*copies, folder]

    def check(rank):
        (_, engine), found = saves.start(seed=1), []
        for copy in copies:
            assert list(list_checkpoints(copy)) and find_checkpoint(copy, None) in list_checkpoints(
                copy
            )
            loaded = engine.load(copy)
            found.append(loaded.extra == "new")
            assert loaded.step == (2 if again or found[-1] else 1)
            toys.assert_same_tensors(engine.state_dict(), weights[loaded.step])
            for save in list_checkpoints(copy):
                engine.load(save)
            engine.save(copy, keep=1)
            assert len(saves.names_in(copy)) == 1, "the next save clears away the remains"
        return found

    copies = ranks.run(save, 1)[0]
    is_new = ranks.run(check, 1, limit=120)[0]
    assert is_new == sorted(is_new) and is_new.count(False) > 8 and is_new.count(True) > 8


@pytest.mark.sweep
@pytest.mark.parametrize("size", [2, 1, 3])
def test_a_mount_that_cannot_rename_a_folder_saves_and_prunes(tmp_path, placement, size):
    def work(rank):
        def rename(old, new, rename=os.rename):
            if os.path.isdir(old):
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            rename(old, new)

        os.rename = os.replace = rename
        model, engine = saves.start()
        weights = {}
        for number in range(1, 5):
            saves.step(model, engine)
            weights[number] = engine.state_dict()
            if number < 4:
                engine.save(tmp_path, wait=number == 1, keep=2)
        engine.close()
        return weights

    weights = ranks.run(work, size)[0]
    assert sorted(os.listdir(tmp_path)) == ["step-00000002.2", "step-00000003.3"]
    saves.assert_resumes(tmp_path, weights, 3, size=1)


@pytest.mark.slow
def test_a_rank_that_commits_at_any_point_of_anothers_commit_damages_no_checkpoint(tmp_path):
    """As on two hosts, neither of which sees yet that the other has begun."""
    weights = saves.write(tmp_path / "before", steps=1)
    folders = [shutil.copytree(tmp_path / "before", tmp_path / str(at)) for at in range(24)]

    def save(rank):
        model, engine = saves.start()
        for _ in range(2):
            saves.step(model, engine)
        try_to_commit, listdir, count = (
            commit.StagingDirectory.commit_if_complete,
            os.listdir,
            iter(()),
        )

        def interrupt(*_):
            if next(count, None) == int(folder.name):
                folder.with_suffix(".go").mkdir()
                wait_until(folder.with_suffix(".done").exists)

        def first(staging):
            nonlocal count
            wait_until(lambda: rank_manifests_in(staging) == 2)
            count = itertools.count()
            try_to_commit(staging)
            count = iter(())
            folder.with_suffix(".go").mkdir(exist_ok=True)

        def second(staging):
            wait_until(folder.with_suffix(".go").exists)
            try_to_commit(staging)
            folder.with_suffix(".done").touch()

        if rank == 0:
            before_operations(interrupt)
        else:
            os.listdir = lambda path: [name for name in listdir(path) if name != "0.manifest"]
        commit.StagingDirectory.commit_if_complete = second if rank else first
        for folder in folders:
            engine.save(folder, keep=1)

    def load(rank):
        _, engine = saves.start(seed=1)
        for folder in folders:
            assert engine.load(folder).step == 2
            toys.assert_same_tensors(engine.state_dict(), weights[2])
            assert saves.names_in(folder) == ["step-00000002.2"]

    ranks.run(save, 2)
    ranks.run(load, 1)


def test_what_a_kill_left_in_the_first_layout_is_ignored_and_cleared(tmp_path):
    """There, the files were in the staging directory, and a removal began with a rename."""
    weights = saves.write(tmp_path, steps=1)
    save = saves.latest(tmp_path)
    for name in (".step-00000002.2.draft", ".step-00000000.1.trash", f".{save.name}.trash"):
        shutil.copytree(save, tmp_path / f"{name}-0123456789abcdef")
    assert commands.in_process("checkpoint", "verify", tmp_path)[0] == 0

    def work(rank):
        model, engine = saves.start(seed=1)
        assert engine.load(tmp_path).path == save
        saves.step(model, engine)
        engine.save(tmp_path)

    ranks.run(work, 2)
    assert saves.names_in(tmp_path) == [save.name, "step-00000002.3"]
    saves.assert_resumes(tmp_path, weights, 1, size=1, step=1)


def test_a_checkpoint_that_has_lost_all_its_files_is_damaged_and_not_unfinished(tmp_path):
    saves.write(tmp_path, steps=2, size=1)
    for file in saves.latest(tmp_path).iterdir():
        file.unlink()
    (error,) = ranks.errors(lambda rank: saves.start()[1].load(tmp_path), 1)
    assert isinstance(error, CheckpointError) and "manifest.json is missing" in str(error)


def test_removing_a_link_to_a_checkpoint_leaves_its_target_intact(tmp_path):
    weights = saves.write(tmp_path / "base", steps=1, size=1)
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "step-00000001.1").symlink_to(saves.latest(tmp_path / "base"))
    ranks.run(lambda rank: saves.start()[1].save(tmp_path / "run", keep=1), 1)
    assert saves.names_in(tmp_path / "run") == ["step-00000000.2"]
    saves.assert_resumes(tmp_path / "base", weights, 1, size=1)
