"""The backend and the adapters with an accelerator's tensors."""

import os
import signal
import time
from contextlib import suppress
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shoal
from shoal.compat import deepspeed
from shoal.sharding.optimizer_shards import OptimizerShards
from shoal.system import devices
from tests.support import groups, ranks, toys
from tests.support.accelerator import library


@pytest.mark.parametrize("basic", [False, True])
def test_ranks_that_both_send_first_can_batch_their_messages(simulated, basic):
    def swap(rank):
        device = devices.select("sim", rank)
        for value in (rank, rank + 10):
            ours, theirs = torch.full((2, 3), value, device=device)
            batch = [
                dist.P2POp(dist.isend, ours, 1 - rank),
                dist.P2POp(dist.irecv, theirs, 1 - rank),
            ]
            for work in dist.batch_isend_irecv(batch):
                work.wait()
        first = theirs.tolist()
        (dist.recv if rank else dist.send)(theirs, 1 - rank)
        return first, theirs.tolist()

    simulated["basic"] = basic
    assert groups.run(swap, 2, timeout=10) == [([11] * 3, [11] * 3), ([10] * 3, [11] * 3)]


def test_zero_init_works_in_a_group_that_takes_no_cpu_tensors(simulated, tmp_path):
    def build(rank):
        devices.select("sim", rank)
        store, limit = dist.FileStore(str(tmp_path / "store"), 2), timedelta(seconds=20)
        dist.init_process_group("simccl", store=store, rank=rank, world_size=2, timeout=limit)
        with pytest.raises(RuntimeError, match="device type cpu"):
            dist.broadcast(torch.ones(1), 0)
        torch.manual_seed(0)
        with deepspeed.zero.Init():
            model = nn.Linear(3, 2)
            if rank == 0:
                torch.rand(1, device="sim")
        with deepspeed.zero.GatheredParameters(model.parameters()):
            seen = model.weight.tolist()
        draws = [torch.rand(1, device=device).item() for device in ("cpu", "sim")]
        return seen, shoal.Engine(model).state_dict()["weight"].tolist(), draws

    torch.manual_seed(0)
    weight, draw = nn.Linear(3, 2).weight.tolist(), torch.rand(1).item()
    first, second = ranks.run(build, 2)
    assert first == second and first[:2] == (weight, weight) and first[2][0] == draw


def test_weights_that_a_dead_rank_never_sent_are_refused(simulated):
    def train(rank):
        model, engine = toys.start(stage=2)
        toys.take_step(model, engine)
        if rank == 1:
            OptimizerShards.update = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        with suppress(shoal.RankFailure):  # The step need not notice.
            toys.take_step(model, engine)
        torch.accelerator.synchronize()
        model.state_dict()

    outcome, _ = ranks.outcomes(train, 2, limit=20)
    assert "partially updated" in str(outcome.error)


@pytest.mark.parametrize("axis", ["data", "tensor"])
def test_a_rank_that_dies_does_not_leave_its_peer_in_a_collective(simulated, axis):
    def train(rank):
        plan = {"tensor_parallel": 2, "tp_plan": {"blocks.*.up": "colwise_gather_output"}}
        model, engine = toys.start(**plan if axis == "tensor" else {})
        batch = toys.sentences(2).to(engine.device)
        engine.backward(model(batch))
        engine.step()
        if rank == 1:
            library.Group._launch = lambda *_: (
                time.sleep(0.2) or os.kill(os.getpid(), signal.SIGKILL)
            )
        if axis == "tensor":
            engine.backward(model(batch))
            return engine.step()
        stored = engine._model.placement._stored[0]
        return stored.read_full()

    outcome, _ = ranks.outcomes(train, 2, limit=20)
    assert isinstance(outcome.error, shoal.RankFailure) and "Rank 1" in str(outcome.error)
