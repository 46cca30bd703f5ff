"""Hosts, which are network namespaces, are lost, cut off, turned away and let in."""

import json

import pytest

from tests.support import chaos, groups, survival

pytestmark = [pytest.mark.linux, pytest.mark.slow]


@pytest.fixture
def hosts():
    return groups.namespaces()


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.parametrize("config", [{"replicas": 2}, {}, {"stage": 2}], ids=str)
def test_the_first_host_is_lost(config, hosts, tmp_path):
    with survival.Job(tmp_path, 2, hosts[:2], config=config, pause=0.05) as job:
        job.wait_for_step()
        job.launchers[0].kill()
        job.wait_for_step(2)
        assert job.finish() == [-9, 0]
    assert job.check()["ranks"] == 2 and "Restarting" not in job.log


def test_the_smaller_side_of_a_partition_neither_trains_nor_saves(hosts, tmp_path):
    code = """if phase == 'loaded' and not engine.step_count: model.is_first = not engine.rank
if phase in ('stepped', 'saved') and getattr(model, 'is_first', False): note('first', phase)"""
    with survival.Job(tmp_path, 1, hosts, code=code, pause=0.05, save_every=1) as job:
        job.wait_for_step()
        job.connect(0, False)
        job.wait_for_step(2)
        before = job.noted("first")
        job.wait_until(lambda: "reaches too few of the others" in job.log)
        job.wait_for_step(2)
        assert before and job.noted("first") == before
        job.connect(0)
        job.wait_for_step(3)
        assert job.finish() == [0, 0, 0]
    job.check()


@pytest.mark.exhaustive
def test_a_host_that_is_cut_off_exits_on_sigterm_without_a_save(hosts, tmp_path):
    with survival.Job(tmp_path, 1, hosts, pause=0.05) as job:
        job.wait_for_step()
        job.connect(2, False)
        job.wait_for_step(2)
        job.launchers[2].terminate()
        assert job.launchers[2].wait(30) == 143 and not list(tmp_path.glob("run/step*"))
        assert job.finish() == [0, 0, 143]
    job.check()


@pytest.mark.exhaustive
def test_a_shard_that_is_lost_with_its_copy_restarts_the_job(hosts, tmp_path):
    deaths = [["stepped", 3, 0], ["stepped", 3, 1]]
    job = survival.run(tmp_path, 1, hosts, deaths=deaths, save_every=2, restarts=1)
    assert "a shard was lost together with its copy" in job.log and "Restarting" in job.log


@pytest.mark.sweep(ci_stride=5)
@pytest.mark.parametrize(
    "variables, message",
    [
        ({"OWN_OPTIONS": json.dumps({"blocks": 3})}, "differs in the model"),
        ({"OWN_OPTIONS": json.dumps({"config": {"clip_norm": 1}})}, "differs in Config.clip_norm"),
        ({"OWN_OPTIONS": json.dumps({"seed": 1})}, "differs in the data"),
        ({"OWN_OPTIONS": json.dumps({"optimizer": "torch.optim.Adam"})}, "in the optimizer"),
        ({"SHOAL_SECRET": "another" * 5}, "192.0.2.3"),
    ],
    ids=["model", "config", "data", "optimizer", "secret"],
)
def test_a_host_that_differs_is_turned_away(variables, message, hosts, tmp_path):
    with survival.Job(tmp_path, 1, hosts[:2], pause=0.1) as job:
        job.wait_for_step()
        job.launch(2, hosts[2], **variables)
        assert job.launchers[2].wait(100) == 1
        job.wait_for_step()
        assert job.finish() == [0, 0, 1]
    assert message in (tmp_path / "0.log").read_text() and job.sizes == [2]
    job.check()


@pytest.mark.exhaustive
def test_a_new_host_joins_and_the_old_ones_hand_over(hosts, tmp_path):
    with survival.Job(tmp_path, 1, hosts[:2], pause=0.1) as job:
        job.wait_for_step()
        job.launch(2, hosts[2])
        job.wait_for_step(3)
        job.launchers[0].terminate()
        job.launchers[1].terminate()
        job.wait_for_step(1)
        assert job.finish() == [143, 143, 0]
    assert job.check()["ranks"] == 1 and "Restarting" not in job.log


@pytest.mark.exhaustive
@pytest.mark.timeout(600)
def test_chaos(hosts, tmp_path):
    assert chaos.run(tmp_path, 1, hosts, kills=9, seed=0)["kills"] >= 9
