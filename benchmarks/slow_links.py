"""Counts the bytes and times the steps of the methods for slow links, between two namespaces.

It needs root. docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import namespaces

ZERO_PLUS_PLUS = {"replicas": 2, "gather_dtype": "int8", "reduce_dtype": "int4"}
INTERVAL = 25
# Each one's settings, warm-up steps and measured steps. Ratios are to the first of a part.
PARTS = {
    "ZeRO++": {
        "stage 3": ({"precision": "bf16"}, 1, 2),
        "stage 3, gradients in bf16": ({"precision": "bf16", "reduce_dtype": "bf16"}, 1, 2),
        "ZeRO++": ({"precision": "bf16", **ZERO_PLUS_PLUS}, 1, 3),
    },
    "1-bit LAMB": {
        "LAMB in fp32": ({"freeze_step": 100}, 0, 2),
        "1-bit LAMB": ({"freeze_step": 1}, 2, 4),
    },
    "DiLoCo": {
        "unconnected hosts": ({"alone": True}, 3, INTERVAL),
        "DiLoCo": ({"diloco": {"interval": INTERVAL, "dtype": "int4"}}, INTERVAL, INTERVAL),
        "data parallelism": ({"replicas": 2}, 1, 1),
    },
}


def sent_bytes():
    """By this namespace's interface, with all headers."""
    line = next(
        each for each in Path("/proc/self/net/dev").read_text().splitlines() if "eth0" in each
    )
    return int(line.split(":")[1].split()[8])


def train(folder, tokens, settings, warm_up, steps):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import shoal

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.from_pretrained(folder), dtype=torch.float32
        )
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    if freeze_step := settings.pop("freeze_step", None):
        optimizer = shoal.optim.OneBitLamb(model.parameters(), 1e-4, freeze_step)
    if "diloco" in settings:
        settings["diloco"] = shoal.DiLoCo(**settings["diloco"])
    engine = shoal.Engine(model, optimizer, shoal.Config(**settings), init=folder)
    torch.manual_seed(engine.rank)
    for step in range(warm_up + steps):
        if step == warm_up:
            started, before = time.perf_counter(), sent_bytes()
        batch = torch.randint(model.config.vocab_size, (1, tokens))
        engine.backward(model(input_ids=batch, labels=batch).loss)
        engine.step()
    print(json.dumps([(time.perf_counter() - started) / steps, (sent_bytes() - before) / steps]))


def run(hosts, folder, tokens, settings, *steps):
    """The slower host's seconds for a step, and the bytes that both send in one."""
    is_alone, settings = "alone" in settings, {k: v for k, v in settings.items() if k != "alone"}
    join = [] if is_alone else ["--hosts", "2", "--rendezvous", f"{namespaces.FIRST}:29500"]
    command = [sys.executable, "-m", "shoal", "run", "-n", "1", *join, __file__, "--task"]
    command.append(json.dumps([folder, tokens, settings, *steps]))
    launchers = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, "taskset", "-c", str(core), *command],
            stdout=subprocess.PIPE,
        )
        for host, core in zip(hosts, sorted(os.sched_getaffinity(0)), strict=False)
    ]
    seconds, sizes = zip(
        *(json.loads(each.communicate()[0].splitlines()[-1]) for each in launchers), strict=True
    )
    return max(seconds), sum(sizes)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rate", default="100mbit")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        train(*options.task)
        return
    from huggingface_hub import snapshot_download

    folder, hosts = options.model, namespaces.make(2)
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.json", "*.safetensors"])
    for host in hosts:
        limit = f"qdisc add dev eth0 root tbf rate {options.rate} burst 64kb latency 20ms"
        subprocess.run(["tc", "-n", host, *limit.split()], check=True)
    for part in options.only:
        results = defaultdict(list)
        for _ in range(options.rounds):
            for name, task in PARTS[part].items():
                results[name].append(run(hosts, folder, options.tokens, *task))
        medians = {
            name: list(map(statistics.median, zip(*each, strict=True)))
            for name, each in results.items()
        }
        slowest, most = next(iter(medians.values()))[0], max(size for _, size in medians.values())
        for name, (seconds, size) in medians.items():
            less = f", {most / size:.1f}x less" if size > 1e4 else ""
            print(
                f"{name}: {size / 1e6:.1f} MB a step{less}, {seconds:.2f} s, "
                f"{slowest / seconds:.2f}x as fast, "
                f"rounds {[round(each, 2) for each, _ in results[name]]}",
                flush=True,
            )


if __name__ == "__main__":
    main()
