"""`shoal run --adopt`: scripts that know nothing of Shoal."""

import logging
import re
import sys
from logging.handlers import BufferingHandler
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn

import shoal
from shoal.compat import adopt
from shoal.sharding.sharded_model import is_in_engine
from tests.support import commands, loops, ranks, toys, trainers

SCRIPT = """
import os, sys
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP

def main(path, **place):
    dist.init_process_group("gloo", **place)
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
OWN_RANKS = SCRIPT.replace(
    "main(sys.argv[1])",
    """
def start(rank, path):
    main(path, rank=int(os.environ.get("LOCAL_RANK", rank)), world_size=2)

if __name__ == "__main__":
""",
)
SPAWNING = f"{OWN_RANKS}    torch.multiprocessing.spawn(start, (sys.argv[1],), 2)"
FORKING = f"""{OWN_RANKS}
    child = torch.multiprocessing.get_context("fork").Process(target=start, args=(1, ""))
    child.start()
    start(0, sys.argv[1])
    child.join()
"""


@pytest.mark.slow
def test_a_ddp_script_gives_its_own_result_and_what_was_taken_over_is_said_once(tmp_path):
    def run(name, text, *options):
        (script := tmp_path / f"{name}.py").write_text(text)
        result = commands.shoal("run", *options, script, tmp_path / name)
        assert result.returncode == 0, result.stderr
        return re.findall(r"--adopt (.*)\.", result.stderr), torch.load(tmp_path / name)

    def run_stock(rank):
        sys.argv[1:] = [tmp_path / "stock"]
        # Freeing a Gloo group under torch's DDP sometimes deadlocks.
        exec(SCRIPT.replace("dist.destroy_process_group()", ""), {})

    ranks.run(run_stock, 2)
    expected = torch.load(tmp_path / "stock")
    for said, result in (
        run("launched", SCRIPT, "-n", 2, "--adopt"),
        run("spawning", SPAWNING, "-n", 1, "--adopt"),
        run("forking", FORKING, "-n", 1, "--adopt"),
    ):
        assert said == ["has taken over the Gloo backend", "has taken over DistributedDataParallel"]
        torch.testing.assert_close(result, expected)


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


@pytest.mark.medium
def test_the_stock_trainer_and_accelerator(tmp_path):
    def train(rank):
        import accelerate

        trainer = trainers.make_trainer(transformers, tmp_path, max_steps=3)
        trainer.train()
        model, _optimizer = accelerate.Accelerator().prepare(net := toys.Net(), toys.sgd(net))
        model(toys.sentences(2))
        are_ours = all(map(is_in_engine, [*trainer.model.parameters(), *model.parameters()]))
        return are_ours, loops.through_a_file(trainer.model.state_dict())

    *_, expected = trainers.train(transformers, tmp_path, 1, max_steps=3)
    (are_ours, weights), said = adopting(train)[0]
    assert are_ours and "the Trainer" in said
    trainers.assert_alike({name: weights[name] for name in expected}, expected)


def test_an_accelerators_script_gives_its_own_result(tmp_path):
    def train(rank):
        import accelerate

        torch.manual_seed(0)
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        net = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
        model, *optimizers = accelerator.prepare(net, toys.sgd(net[0]), toys.sgd(net[1]))
        unprepared = toys.sgd(net[2])
        torch.manual_seed(rank)
        for step in range(6):
            with accelerator.accumulate(model):
                accelerator.backward(model(torch.randn(4, 8)).square().mean())
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 0.1)
                for each in optimizers + [unprepared] * accelerator.sync_gradients:
                    each.step()
                    each.zero_grad()
            if step == 1 and accelerator.is_main_process:
                accelerator.save_state(tmp_path)
            accelerator.wait_for_everyone()
            if step == 3:
                accelerator.load_state(tmp_path)
        return is_in_engine(net[0].weight), loops.through_a_file(model.module.state_dict())

    for ours, stock in zip(adopting(train), trainers.run(train, 2), strict=True):
        assert ours[0][0] and not stock[0]
        torch.testing.assert_close(ours[0][1], stock[1])


def test_an_accelerator_with_a_deepspeed_plugin_follows_its_config():
    def train(rank):
        import accelerate

        config = {
            "train_batch_size": 4,
            "zero_optimization": {"stage": 2},
            "gradient_clipping": 0.1,
        }
        plugin = SimpleNamespace(deepspeed_config=config)
        accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
        model, optimizer = accelerator.prepare(net := toys.Net(), toys.sgd(net))
        (other := accelerator.prepare(toys.Net()))(toys.sentences(2)).backward()
        with pytest.raises(shoal.ShoalError, match="no averaged gradients"):
            toys.sgd(other).step()
        return is_in_engine(model.head.weight), optimizer.clip_norm

    assert adopting(train)[0][0] == (True, 0.1)
