"""`shoal run --adopt`: scripts that know nothing of Shoal."""

import logging
import re
from logging.handlers import BufferingHandler

import pytest
import torch
import transformers

import shoal
from shoal.compat import adopt
from shoal.sharding.sharded_model import is_in_engine
from tests.support import commands, loops, toys, trainers

SCRIPT = """
import sys
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

def main(path):
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DDP(torch.nn.Sequential(torch.nn.Linear(50, 60), torch.nn.Linear(60, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4)
    for _ in range(3):
        model(torch.randn(4, 50)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    if dist.get_rank() == 0:
        torch.save([model.state_dict(), optimizer.state_dict()["state"]], path)
    dist.destroy_process_group()

main(sys.argv[1])
"""


@pytest.mark.slow
def test_a_ddp_script_gives_its_own_result_and_what_was_taken_over_is_said_once(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    stock = commands.shoal("run", "-n", 2, script, tmp_path / "stock.pt")
    ours = commands.shoal("run", "-n", 2, "--adopt", script, tmp_path / "ours.pt")
    assert stock.returncode == ours.returncode == 0, ours.stderr
    said = re.findall(r"--adopt has taken over (.*)\.", ours.stderr)
    assert said == ["the Gloo backend", "DistributedDataParallel"]
    torch.testing.assert_close(*(torch.load(tmp_path / name) for name in ("ours.pt", "stock.pt")))


def adopting(function):
    """Each rank's result, and what it has said that it took over."""

    def work(rank):
        logging.getLogger("shoal").addHandler(handler := BufferingHandler(100))
        adopt.install()
        return function(rank), [record.args[0] for record in handler.buffer]

    return trainers.run(work, 2)


def test_import_deepspeed_and_fully_shard():
    def train(rank):
        import deepspeed
        from deepspeed.ops.adam import FusedAdam
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        assert FusedAdam.__module__.startswith("shoal")
        config = {"train_batch_size": 4, "optimizer": {"type": "Adam"}}
        engine = deepspeed.initialize(model=toys.Net(), config=config)[0]
        engine.backward(engine(toys.sentences(2)))
        engine.step()
        optimizer = toys.sgd(model := fully_shard(toys.Net()))
        model(toys.sentences(2)).backward()
        optimizer.step()
        with pytest.raises(shoal.ConfigError, match="the first FSDP"):
            FullyShardedDataParallel(toys.Net())
        return all(map(is_in_engine, [*model.parameters(), *engine.parameters()]))

    first, second = adopting(train)
    assert first[0] and {"DeepSpeed", "fully_shard"} <= set(first[1]) and second == (True, [])


def test_the_stock_trainer_and_accelerator(tmp_path):
    def train(rank):
        import accelerate

        trainer = trainers.make_trainer(transformers, tmp_path, max_steps=3)
        trainer.train()
        model, _optimizer = accelerate.Accelerator().prepare(net := toys.Net(), toys.sgd(net))
        are_ours = all(map(is_in_engine, [*trainer.model.parameters(), *model.parameters()]))
        return are_ours, loops.through_a_file(trainer.model.state_dict())

    *_, expected = trainers.train(transformers, tmp_path, 1, max_steps=3)
    (are_ours, weights), said = adopting(train)[0]
    assert are_ours and "the Trainer" in said
    trainers.assert_alike({name: weights[name] for name in expected}, expected)


def test_an_accelerators_script_saves_from_rank_0_and_sets_gradients_itself(tmp_path):
    def train(rank):
        import accelerate

        accelerator = accelerate.Accelerator()
        model, optimizer = accelerator.prepare(net := toys.Net(), toys.sgd(net))
        before = model.head.weight.detach().clone()
        model.head.weight.grad = torch.ones_like(before)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(model.head.weight, before - 0.1 * (1 + 0.01 * before))
        if accelerator.is_main_process:
            accelerator.save_state(tmp_path)
        accelerator.wait_for_everyone()
        results = []
        for _ in range(2):
            accelerator.backward(model(toys.sentences(2, seed=rank)), inputs=[model.head.weight])
            optimizer.step()
            optimizer.zero_grad()
            results.append(loops.through_a_file(model.state_dict()))
            accelerator.load_state(tmp_path)
        toys.assert_same_tensors(*results)

        (other := accelerator.prepare(toys.Net()))(toys.sentences(2)).backward()
        with pytest.raises(shoal.ShoalError, match="no averaged gradients"):
            toys.sgd(other).step()

    adopting(train)
