"""Training on the simulated accelerator. `make test-accelerator` runs the other suites on it."""

import time
from functools import partial

import pytest
import torch
from torch import nn

import shoal
from shoal import Offload
from tests.support import accelerator, ranks, saves, toys
from tests.support.device_cases import CASES, EVERYTHING, Deep


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * ("hybrid" in name)) for name in CASES]
)
@pytest.mark.sweep
def test_case(simulated, name):
    CASES[name]()


@pytest.mark.parametrize("settings", [{"stage": 1}, {"offload": EVERYTHING}], ids=["1", "offload"])
def test_a_device_like_mps_trains_as_torch_does(simulated, settings):
    simulated["basic"] = True
    toys.Training(optimizer=toys.adamw, config=settings).assert_matches_torch(2)


def test_one_rank_with_no_library_keeps_its_buckets_on_the_device(simulated):
    def train(rank):
        model, engine = toys.start(lambda: nn.Sequential(nn.BatchNorm1d(16), Deep()))
        inputs = torch.randn(4, 16)
        with accelerator.synchronizations() as waits:
            engine.backward(model(inputs.to(engine.device)))
            engine.step()
        assert not [each for each in waits if "comm/backend" in each], waits
        return engine.state_dict()

    simulated["basic"] = True
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(16), Deep())
    model(torch.randn(4, 16)).backward()
    toys.sgd(model).step()
    torch.testing.assert_close(ranks.run(train, 1)[0], model.state_dict())


@pytest.mark.parametrize("stage", [2, 3])
def test_an_optimizer_on_the_host_waits_once_for_all_buckets(simulated, stage):
    def train(rank):
        offload = Offload(optimizer="host", weights=stage == 3)
        model, engine = toys.start(Deep, stage=stage, offload=offload)
        inputs = torch.randn(4, 16, device=engine.device)
        for _ in range(2):
            with accelerator.synchronizations() as waits:
                engine.backward(model(inputs))
                engine.step()
        ours = [each for each in waits if "transfers" in each or "bucket_weights" in each]
        assert len(ours) <= 1, waits

    ranks.run(train, 2)


def test_an_activation_that_is_edited_while_it_is_offloaded_raises_as_in_torch():
    class Editing(Deep):
        def __init__(self):
            super().__init__()
            self.blocks[3].insert(0, nn.ReLU(inplace=True))

    def train(rank):
        with pytest.warns(match="saves nothing"):
            options = {"placement": "partitioned", "offload": Offload(activations=True)}
            model, engine = toys.start(Editing, **options)
        engine.backward(model(torch.randn(2048, 16)))

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        Editing()(torch.randn(2048, 16)).backward()
    assert "modified by an inplace" in str(ranks.errors(train, 1)[0])


def test_a_script_may_train_on_a_stream_of_its_own(simulated):
    training = toys.Training(config={"offload": EVERYTHING})

    def train(rank):
        torch.accelerator.set_stream(torch.Stream(f"sim:{rank}"))
        return training.on_rank(rank)

    toys.assert_close(ranks.run(train, 2)[0], training.with_torch())


def test_a_checkpoint_restores_the_generator_of_the_device_and_loads_on_the_cpu(
    simulated, tmp_path
):
    def train(rank):
        model, engine = saves.start(partial(toys.Net, dropout=0.5))
        toys.take_step(model, engine)
        engine.save(tmp_path, wait=False)
        saved = engine.state_dict()
        toys.take_step(model, engine)
        expected = engine.state_dict()
        engine.close()
        model, engine = saves.start(partial(toys.Net, dropout=0.5), seed=1)
        engine.load(tmp_path)
        toys.take_step(model, engine)
        toys.assert_same_tensors(engine.state_dict(), expected)
        engine = shoal.Engine(toys.Net(), config=shoal.Config(device="cpu"))
        engine.load(tmp_path, weights_only=True)
        toys.assert_same_tensors(engine.state_dict(), saved)

    ranks.run(train, 2)


def test_rank_zero_reads_the_weights_while_the_others_destroy_the_process_group(simulated):
    def train(rank):
        model, engine = toys.start()
        expected = engine.state_dict()
        if rank == 0:
            time.sleep(0.3)
            toys.assert_same_tensors({k: v.cpu() for k, v in model.state_dict().items()}, expected)
        torch.distributed.destroy_process_group()

    ranks.run(train, 2)
