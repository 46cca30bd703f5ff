"""Ranks that share a GPU are lost, and join. One that is left alone uses NCCL."""

import pytest

from tests.support import commands, survival

pytestmark = [pytest.mark.gpu, pytest.mark.linux]
CONFIG = {"device": "cuda", "reproducible": True}


@pytest.fixture(autouse=True)
def _visible(monkeypatch):
    monkeypatch.delitem(commands.ENVIRONMENT, "CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    "config",
    [{"stage": 3}, {"stage": 1, "precision": "bf16"}, {"offload": {"optimizer": "host"}}],
    ids=str,
)
def test_the_ranks_that_are_left_go_on(config, tmp_path):
    deaths = [["backward", 1, 0], ["committed", 3, 1]]
    assert survival.run(tmp_path, 3, deaths=deaths, config=CONFIG | config).sizes == [3, 2, 1]


def test_a_restarted_rank_joins(tmp_path):
    options = {"deaths": [["forward", 2, 0]], "config": CONFIG, "pause": 0.2}
    with survival.Job(tmp_path, 2, restarts=1, **options) as job:
        job.wait_until(lambda: job.sizes == [2, 1, 2])
        assert job.finish() == [0], job.log
    job.check()
