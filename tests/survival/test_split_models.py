"""A split model goes on if a twin has the lost rank's slices, and else restarts."""

import pytest

from tests.support import survival

pytestmark = [pytest.mark.linux, pytest.mark.slow]
TENSOR = {"tensor_parallel": 2, "tp_plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}}


@pytest.mark.sweep(ci_stride=4)
@pytest.mark.parametrize("phase", ["forward", "committed"])
@pytest.mark.parametrize("config", [TENSOR, {"pipeline_parallel": 2}], ids=["tensor", "pipeline"])
def test_the_other_replica_goes_on(config, phase, tmp_path):
    job = survival.run(tmp_path, 4, config=config, deaths=[[phase, 2, 1]], batch_norm=False)
    assert job.sizes == [4, 2] and "Restarting" not in job.log


def test_the_last_replica_saves_and_restarts(tmp_path):
    options = {"config": TENSOR, "deaths": [["backward", 2, 1]], "batch_norm": False}
    job = survival.run(tmp_path, 2, restarts=1, **options)
    assert "too few are left for one copy of the split model. Step 2 is saved" in job.log
    assert [each[0] for each in job.steps] == [1, 2, 3, 4, 5, 6]
