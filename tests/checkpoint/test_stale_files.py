"""Files that another process removes while they are in use. `make nfs-suite` has the real NFS."""

import errno
import os

import pytest

from shoal import CheckpointError
from shoal.checkpoint.format import commit, folders
from shoal.checkpoint.readers import open_checkpoint
from tests.support import ranks, saves


@pytest.mark.parametrize("is_committed", [True, False])
def test_a_stale_manifest_is_a_failure_unless_another_rank_has_committed(tmp_path, is_committed):
    def work(rank):
        commit_now = commit.StagingDirectory._commit

        def overtaken(*given):
            if is_committed:
                commit_now(*given)
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))

        commit.StagingDirectory._commit = overtaken
        saves.start()[1].save(tmp_path)

    (outcome,) = ranks.outcomes(work, 1)
    assert outcome is None if is_committed else os.strerror(errno.ESTALE) in str(outcome.error)
    assert saves.names_in(tmp_path) == ["step-00000000.1"] * is_committed


def test_a_folder_is_found_though_its_name_is_remembered_as_missing(tmp_path, monkeypatch):
    (inner := tmp_path / "runs" / "first").mkdir(parents=True)
    real_open, listdir, listed = os.open, os.listdir, []

    def open_as_remembered(path, *rest):
        if path.is_relative_to(inner.parent) and tmp_path not in listed:
            raise FileNotFoundError
        return real_open(path, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_as_remembered)
        patch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
        assert folders.is_folder(inner) and not folders.is_folder(inner / "absent")


def test_a_checkpoint_that_is_being_removed_is_not_called_damaged(tmp_path):
    save = tmp_path / "step-00000001.1"
    save.mkdir()
    (tmp_path / f".{save.name}.trash-0123456789abcdef").touch()
    with pytest.raises(CheckpointError, match="was removed while"), open_checkpoint(save):
        pass
