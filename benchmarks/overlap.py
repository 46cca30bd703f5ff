"""How much of an offloaded optimizer's update runs beside backward, on the simulated accelerator.

    shoal run -n 1 --threads 1 benchmarks/overlap.py

The device computes on one core, and the host on another. docs/benchmarks.md has the figures.
"""

import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shoal
from shoal.optim.fused import FusedWrapper
from shoal.sharding.optimizer_shards import OptimizerShards

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import accelerator

OFFLOADS = {
    "plain": shoal.Offload(optimizer="host"),
    "overlap": shoal.Offload(optimizer="host", overlap=True),
    "ZenFlow": shoal.Offload(optimizer="host", zenflow=shoal.ZenFlow()),
}
STEPS, WARM_UP = 12, 8


def main():
    accelerator.install(devices=1, memory=1 << 33)
    updates, run = [], FusedWrapper.run

    def timed(*arguments):
        started = time.perf_counter()
        run(*arguments)
        updates.append((started, time.perf_counter()))

    def timed_step(*arguments):
        started = time.perf_counter()
        update(*arguments)
        waits.append(time.perf_counter() - started)

    waits, update = [], OptimizerShards.update
    FusedWrapper.run, OptimizerShards.update = timed, timed_step
    runs, figures = {}, defaultdict(list)
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 16}
    for name, offload in OFFLOADS.items():
        torch.manual_seed(0)
        model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_attention_heads=8, **sizes))
        config = shoal.Config(offload=offload, kernels="torch")
        runs[name] = model, shoal.Engine(model, torch.optim.AdamW(model.parameters(), 1e-4), config)
    for step in range(WARM_UP + STEPS):
        tokens = torch.randint(8192, (1, 96 + step))  # The divisor changes in each step.
        for name, (model, engine) in runs.items():
            batch = tokens.to(engine.device)
            loss = model(input_ids=batch, labels=batch).loss
            updates.clear()
            engine.backward(loss)
            torch.accelerator.synchronize()
            ended = time.perf_counter()
            engine.step()
            torch.accelerator.synchronize()
            stall = time.perf_counter() - ended
            beside = sum(max(min(stop, ended) - start, 0) for start, stop in updates)
            share = beside / sum(stop - start for start, stop in updates)
            figures[name] += [(share, stall, waits[-1])] * (step >= WARM_UP)
            time.sleep(1)  # ZenFlow's threads would run beside this engine's next forward pass.
    for name, rows in figures.items():
        share, stall, wait = map(statistics.mean, zip(*rows, strict=True))
        print(
            f"{name}: {share:.0%} of the update beside backward, {1000 * stall:.0f} ms from there "
            f"to the next forward pass, of which {1000 * wait:.0f} ms in the optimizer"
        )
    weights = [runs[name][1].state_dict() for name in ("plain", "overlap")]
    print(
        "The same bits:", all(torch.equal(weights[0][key], weights[1][key]) for key in weights[0])
    )


if __name__ == "__main__":
    main()
