"""A job on one host loses ranks, and ends with the bits of one that has lost none."""

import signal

import pytest

from tests.support import chaos, survival

pytestmark = pytest.mark.linux
TWO_DEATHS = [["backward", 1, 0], ["committed", 3, 1]]
COUNT = "if phase == 'forward' and not block: note('passes', engine.step_count, engine.rank)"


def test_the_ranks_that_are_left_go_on(tmp_path):
    job = survival.run(tmp_path, 3, deaths=[["forward", 1, 0], ["update", 3, 1]])
    assert job.sizes == [3, 2, 1] and len(job.steps) == 6
    assert "Rank 0 was killed by SIGKILL. Training goes on with 2 ranks, after step 1." in job.log
    assert "is given up, as it was lost 1 time in a row (--max-restarts 0)" in job.log


@pytest.mark.slow
@pytest.mark.sweep(ci_stride=6)
@pytest.mark.parametrize(
    "options",
    [
        {"config": {"placement": "partitioned", "stage": 3}},
        {"config": {"placement": "partitioned", "stage": 1, "precision": "bf16"}},
        {"config": {"placement": "partitioned", "stage": 0, "optimizer_state": "8bit"}},
        {"config": {"placement": "partitioned", "stage": 2, "clip_norm": 0.5}},
        {"config": {"precision": "bf16", "optimizer_state": "8bit", "clip_norm": 0.5}},
        {"config": {"precision": "fp16"}},
        {"config": {"placement": "partitioned", "offload": {"activations": True}}},
        {"loader": {"num_workers": 1}},
        {"optimizer": "torch.optim.RMSprop"},
        {"optimizer": "torch.optim.Adafactor"},
        {"optimizer": "torch.optim.NAdam", "config": {"placement": "partitioned"}},
    ],
    ids=str,
)
def test_any_settings(options, tmp_path):
    assert survival.run(tmp_path, 3, deaths=TWO_DEATHS, **options).sizes == [3, 2, 1]


@pytest.mark.exhaustive
@pytest.mark.slow
def test_on_an_accelerator(simulated, tmp_path):
    options = {"is_simulated": True, "config": {"reproducible": True}}
    assert survival.run(tmp_path, 3, deaths=TWO_DEATHS, **options).sizes == [3, 2, 1]


@pytest.mark.slow
def test_only_the_lost_micro_batches_are_computed_again(tmp_path):
    last = "if phase == 'backward' and len(noted('passes')) >= 3 * 8 and engine.step_count == 2:"
    code = f"{COUNT}\n{last} time.sleep(0.3); die()"
    job = survival.run(tmp_path, 2, steps=4, code=code, batch_norm=False)
    assert job.sizes == [2, 1] and 4 * 8 < len(job.noted("passes")) <= 4 * 8 + 4


@pytest.mark.slow
def test_a_slow_rank_takes_fewer_micro_batches(tmp_path):
    code = f"{COUNT}\nif phase == 'backward' and engine.rank: time.sleep(0.5)"
    ranks = [rank for step, rank in survival.run(tmp_path, 2, code=code).noted("passes") if step]
    assert ranks.count(1) < ranks.count(0) / 2


@pytest.mark.slow
def test_a_rank_that_is_suspended_or_hangs_is_ended(tmp_path):
    hang = "if phase == 'forward' and engine.step_count == 3 and once(): time.sleep(100)"
    options = {"deaths": [["backward", 1, 1, signal.SIGSTOP]], "config": {"timeout": 10}}
    job = survival.run(tmp_path, 3, code=hang, **options)
    assert job.sizes == [3, 2, 1] and "Rank 1 was suspended" in job.log
    assert "did not arrive within Config(timeout=...)" in job.log


@pytest.mark.slow
@pytest.mark.sweep(ci_stride=2)
@pytest.mark.parametrize("wait", [False, True])
def test_a_save_is_made_although_a_rank_is_lost_in_it(wait, tmp_path):
    deaths = [["save" if wait else "saved", 2, 0]]
    code = "if phase == 'stepped': note('saves', *(p.name for p in folder.glob('run/step*')))"
    job = survival.run(tmp_path, 2, steps=4, deaths=deaths, save_every=2, wait=wait, code=code)
    assert any(name.startswith("step-00000002") for name in job.noted("saves")[-1])


@pytest.mark.slow
def test_an_evaluation_has_each_sample_once(tmp_path):
    code = """if phase == 'stepped' and engine.step_count == 1:
    seen = torch.zeros(SAMPLES)
    for batch in engine.eval_batches(dataset, 3):
        if engine.rank == 0 and seen.sum() > 5: die()
        seen[batch['index']] += 1
    note('seen', *engine.all_reduce(seen).tolist())"""
    assert survival.run(tmp_path, 3, code=code).noted("seen") == [[1] * survival.SAMPLES] * 2


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_chaos(tmp_path):
    assert chaos.run(tmp_path, 3, None, kills=8, seed=0)["restarts"] == 0
