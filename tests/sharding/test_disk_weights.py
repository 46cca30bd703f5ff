"""Weights, master weights and gradient sums on disk."""

import errno
import os

import pytest
import torch
from torch import nn

import shoal
from shoal import Offload
from shoal.sharding.partitioned import schedule
from shoal.system import platform
from tests.support import ranks, saves, toys
from tests.support.cases import freeze_and_thaw, partly_frozen
from tests.support.toys import Training, adamw

pytestmark = pytest.mark.cpu_only


def on_disk(folder, optimizer="disk"):
    return Offload(optimizer=optimizer, weights="disk", folder=folder)


@pytest.mark.sweep
@pytest.mark.parametrize(("optimizer", "replicas"), [("disk", 1), (None, 1), ("disk", 2)])
def test_weights_may_be_frozen_and_unfrozen(optimizer, replicas, tmp_path):
    training = Training(partly_frozen, adamw, before_step=freeze_and_thaw).but(precision="bf16")
    offloaded = training.but(offload=on_disk(tmp_path, optimizer), replicas=replicas)
    toys.assert_identical(offloaded.with_shoal(2), training.with_shoal(1))


def test_a_checkpoint_moves_between_disk_and_memory(tmp_path):
    weights = saves.write(tmp_path / "run", offload=on_disk(tmp_path))
    saves.assert_resumes(tmp_path / "run", weights, at=2)

    def resume(rank):
        schedule.KEPT = 0  # So `close` gathers each unit anew.
        model, engine = saves.start(seed=1, offload=on_disk(tmp_path))
        engine.load(tmp_path / "run", step=1)
        saves.step(model, engine)
        engine.close()
        toys.assert_same_tensors(dict(model.state_dict()), dict(weights[2]))

    ranks.run(resume, 3)


@pytest.mark.linux
def test_no_page_of_the_file_stays_mapped_after_a_step(tmp_path):
    def mapped():
        entries = open("/proc/self/smaps").read().split(str(tmp_path))[1:]  # noqa: SIM115
        return sum(int(entry.split("\nRss:")[1].split()[0]) for entry in entries), len(entries)

    def run(rank):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
        config = shoal.Config(precision="bf16", offload=on_disk(tmp_path))
        engine = shoal.Engine(model, adamw(model), config)
        for _ in range(2):
            engine.backward(model(torch.randn(4, 512)).float().square().mean())
            engine.step()
        assert sum(engine._model.placement.memory_held().values()) == 0
        # In kB, of 20,000. A fault also maps its neighbours, if those have yet to leave the cache.
        ranks.wait_until(lambda: mapped()[0] < 5000)
        assert mapped()[1] == 1

    ranks.run(run, 1)


def test_a_disk_that_is_too_small_is_refused_at_the_start(small_disk):
    def run(rank):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(2)))
        shoal.Engine(model, None, shoal.Config(offload=on_disk(small_disk, None)))

    for error in ranks.errors(run, 2):
        assert isinstance(error, shoal.ConfigError)
        assert f"weights and gradients in {small_disk}: No space left" in str(error)


@pytest.mark.parametrize("when", ["unfreezing", "backward", "update"])
def test_a_disk_that_fills_in_a_step_is_named_and_the_checkpoint_stays(when, small_disk, tmp_path):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def frozen_blocks():
        model = toys.Net()
        model.blocks.requires_grad_(False)
        return model

    def run(rank):
        model, engine = saves.start(frozen_blocks, offload=on_disk(small_disk))
        saves.step(model, engine)
        engine.save(tmp_path)
        torch.save(engine.state_dict(), tmp_path / f"expected-{rank}.pt")
        if when == "unfreezing":
            model.requires_grad_()
            if rank == 0:
                with pytest.raises(OSError, match="No space"):
                    (small_disk / "other").write_bytes(bytes(1 << 20))
            engine.barrier()
        # A file system that copies on write refuses to map a reserved page.
        platform.map_for_writing = fill if when == "backward" else platform.map_for_writing
        engine.backward(model(toys.sentences(2)))
        if when == "update":
            assert model.head.weight.grad is not None and model.head.weight.grad.norm() > 0
            platform.map_for_writing = fill
        engine.step()

    errors = ranks.errors(run, 2)
    assert all(f"in {small_disk}: No space left on device" in str(each) for each in errors)

    def resume(rank):
        _, engine = saves.start(frozen_blocks, seed=1)
        assert engine.load(tmp_path).step == 1
        toys.assert_same_tensors(engine.state_dict(), torch.load(tmp_path / "expected-0.pt"))

    ranks.run(resume, 1)
