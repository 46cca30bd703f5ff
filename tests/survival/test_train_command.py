"""`shoal train --survive`."""

import time

import pytest
from safetensors.torch import load_file

from tests.support import recipes, toys
from tests.support.commands import running
from tests.support.ranks import wait_until

pytestmark = [pytest.mark.linux, pytest.mark.slow]


@pytest.mark.timeout(400)
def test_it_loses_rank_0_which_joins_again_and_gives_the_same_model_and_metrics(tmp_path):
    (tmp_path / "fox.txt").write_text(recipes.TEXT)
    model, lost, plain = recipes.save_model(tmp_path / "model"), tmp_path / "a", tmp_path / "b"
    options = ["--model", model, "--data", tmp_path / "fox.txt", "--seq-len", 32, "--steps", 60]
    options += ["--threads", 1, "--micro-batch-size", 2, "--eval-every", 10, "--keep-best"]
    recipes.train(*options, "--output", plain, "-n", 1)
    with running("train", *options, "--output", lost, "-n", 2, "--survive") as launcher:
        path = lost / "metrics.jsonl"
        wait_until(lambda: path.exists() and path.read_text().count("\n") > 2, 120)
        first, second = sorted(launcher.children(), key=lambda each: each.environ()["RANK"])
        first.kill()
        wait_until(lambda: len(set(launcher.children()) - {first}) == 2)
        (third,) = set(launcher.children()) - {first, second}
        # The run is too short for the new rank's imports, so the other works only now and then.
        while not any("shoal" in each.path for each in third.memory_maps() if "memfd" in each.path):
            second.suspend(), time.sleep(0.7), second.resume(), time.sleep(0.01)
        _, errors = launcher.communicate(timeout=120)
    assert launcher.returncode == 0 and "goes on with 1 rank" in errors, errors
    assert "The job gains 1 rank" in errors, errors
    toys.assert_same_tensors(*(load_file(each / "model.safetensors") for each in (lost, plain)))
    losses = ([(m["step"], m["loss"]) for m in recipes.metrics(each)] for each in (lost, plain))
    assert next(losses) == next(losses)
