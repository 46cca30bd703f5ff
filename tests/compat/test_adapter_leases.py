"""Under the adapters, a job holds a lease on the folder that holds its tags."""

import os
import warnings
from contextlib import contextmanager

import pytest

from shoal import CheckpointError
from shoal.compat import hf
from tests.compat.test_deepspeed_engine import ADAM, layers, start, take_steps
from tests.support import ranks
from tests.support.ranks import wait_until
from tests.support.trainers import make_trainer, run

REFUSAL = "Another running job"


@contextmanager
def running(begin, flag):
    def work(rank):
        os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", CUDA_VISIBLE_DEVICES="")
        warnings.simplefilter("ignore")
        kept = begin()
        flag.touch()
        wait_until(lambda: not kept, 120)

    with ranks.Job(work, 1):
        wait_until(flag.exists, 60)
        yield


def test_a_second_deepspeed_job_may_read_a_tag_and_neither_resume_nor_save(tmp_path):
    folder = tmp_path / "run"

    def first():
        take_steps(engine := start(layers(), **ADAM), 1)
        engine.save_checkpoint(folder)
        return engine

    def second(rank):
        engine = start(layers(), **ADAM)
        for call in (engine.load_checkpoint, engine.save_checkpoint):
            with pytest.raises(CheckpointError, match=REFUSAL):
                call(folder)
        assert engine.load_checkpoint(folder, load_module_only=True)[0]
        assert engine.load_checkpoint(folder, "global_step1")[0] and engine.global_steps == 1

    with running(first, tmp_path / "saved"):
        ranks.run(second, 2)
        assert [path.name for path in folder.glob("global_step*")] == ["global_step1"]
        assert not list(folder.glob("*/.claim-*"))


@pytest.mark.slow
def test_a_second_trainer_is_refused_before_its_first_step_and_may_fork_the_run(tmp_path):
    folder = tmp_path / "run"

    def first():
        (trainer := make_trainer(hf, folder, max_steps=4)).train()
        return trainer

    def second(rank):
        trainer = make_trainer(hf, folder)
        with pytest.raises(CheckpointError, match=REFUSAL):
            trainer.train()
        assert trainer.state.global_step == 0
        branch = make_trainer(hf, tmp_path / "branch")
        assert branch.train(str(folder / "checkpoint-4")).global_step == 7

    with running(first, tmp_path / "saved"):
        run(second, 2)
