"""Choosing the device, and refusing a job whose ranks cannot all have it."""

import re
import time
from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

import shoal
from shoal.compat import deepspeed
from shoal.data.batches import to_device
from shoal.system import devices
from tests.support import accelerator, ranks, toys


def test_each_rank_takes_its_own_device_unless_it_is_told(simulated):
    def choose(rank):
        chosen = [toys.start(device=name)[1].device for name in ("auto", "sim", f"sim:{3 - rank}")]
        theirs = deepspeed.get_accelerator()
        assert (theirs.current_device_name(), theirs.device_count()) == (str(chosen[-1]), 4)
        return list(map(str, [*chosen, toys.start(placement="shared")[1].device]))

    assert ranks.run(choose, 2) == [[f"sim:{r}", f"sim:{r}", f"sim:{3 - r}", "cpu"] for r in (0, 1)]


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cpu:0", "random", "mps:-1"])
def test_a_name_that_is_no_device_is_refused(name):
    with pytest.raises(shoal.ConfigError, match="'cuda', 'xpu' or 'mps', not"):
        shoal.Config(device=name)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["sim", "sim:4"], r"device is 'sim:4', and torch \S+ sees 4 sim devices"),
        (["xpu", "xpu"], r"sees 0 xpu devices .* ZE_AFFINITY_MASK .* device='sim'"),
    ],
)
def test_a_missing_device_is_refused_on_every_rank(simulated, names, message):
    for error in ranks.errors(lambda rank: toys.start(device=names[rank]), 2, limit=20):
        assert isinstance(error, shoal.ConfigError) and re.search(message, str(error))


def test_a_job_of_cpu_and_gpu_ranks_is_refused_on_every_rank(monkeypatch):
    def start(rank):
        if rank < 2:
            accelerator.install()
        started = time.monotonic()
        with pytest.raises(shoal.MismatchError, match="One job cannot mix them") as caught:
            toys.start()
        return str(caught.value), time.monotonic() - started

    accelerator.extension.build()
    monkeypatch.setitem(ranks.AUTOMATIC, "device", "auto")
    for message, seconds in ranks.run(start, 3):
        assert re.search(r"ranks 0\D+1: sim\s+rank 2: cpu", message) and seconds < 10, message


def test_a_batch_moves_without_a_wait_and_an_object_moves_itself(simulated):
    class Encoding(SimpleNamespace):
        def to(self, device, non_blocking=False):
            return Encoding(ids=self.ids.to(device, non_blocking=non_blocking))

    def move(rank):
        device, large = devices.select("sim", 0), torch.randn(300, 300).t()
        expected, packed = large.clone(), pack_sequence([torch.randn(3, 2), torch.randn(1, 2)])
        with accelerator.synchronizations() as waits:
            batch = to_device({"x": [large, "text"], "y": Encoding(ids=torch.ones(2))}, device)
        large.zero_()
        assert not waits and batch["y"].ids.device == batch["x"][0].device == device
        assert torch.equal(batch["x"][0].cpu(), expected) and batch["x"][1] == "text"
        (moved,) = to_device([packed], device)
        assert moved.data.device == device and moved.batch_sizes.is_cpu
        assert torch.equal(moved.data.cpu(), packed.data)

    ranks.run(move, 1)


def test_a_recurrent_layer_can_be_moved_to_a_plugins_device(simulated):
    def start(rank):
        model, engine = toys.start(lambda: torch.nn.RNN(3, 4), stage=1)
        return model(torch.ones(2, 3, device=engine.device))[0].detach()

    torch.manual_seed(0)
    torch.testing.assert_close(ranks.run(start, 1)[0], torch.nn.RNN(3, 4)(torch.ones(2, 3))[0])


def test_float64_is_refused_where_there_is_none(simulated):
    simulated["basic"] = True
    for error in ranks.errors(lambda rank: toys.start(lambda: torch.nn.Linear(2, 2).double()), 2):
        assert isinstance(error, shoal.ConfigError) and "has no float64" in str(error)


def test_what_a_backend_can_do_is_asked_of_it(simulated):
    def ask(rank):
        device = devices.select("auto", 0)
        before, held = devices.free_memory(device), torch.empty(1024, device=device)
        assert before - devices.free_memory(device) == held.nbytes
        library = devices.collective_library(device.type)
        return library, devices.widest_float(device), devices.has_streams(device)

    assert ranks.run(ask, 1) == [("simccl", torch.float64, True)]
    simulated["basic"] = True
    assert ranks.run(ask, 1) == [(None, torch.float32, False)]
    assert devices.collective_library("mps") is devices.collective_library("cpu") is None
