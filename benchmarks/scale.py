"""Simulates one rank of a job that trains a 70B model on 8, 64 and 1,024 GPUs.

    python benchmarks/scale.py [--ranks 8 64 1024] [--layers 80] [--partition 8]

It reports the rank's memory, traffic, control rounds and host time. `fake_cluster.py` says what is
fake. The sizes take turns step by step, so that a noisy machine slows all alike.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings

import fake_cluster
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import shoal
from shoal._utils.formatting import describe_bytes

WARM_UP = 4  # Steps. By then the schedule is replayed.


def build(layers):
    """Llama 3's 70B, at 80 layers."""
    config = LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=layers,
        num_attention_heads=64,
        num_key_value_heads=8,
        use_cache=False,
    )
    with torch.device("meta"):
        model = LlamaForCausalLM(config).to(torch.bfloat16)
    model.activation_checkpointing_enable()
    return model.train()


def write_empty_weights(model, folder):
    """Safetensors files that are all holes, and so take no space."""
    for name, weight in model.named_parameters():
        entry = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [0, weight.nbytes]}
        header = json.dumps({name: entry}).encode()
        with open(os.path.join(folder, f"{name}.safetensors"), "wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + weight.nbytes)


def run_rank(pipe, model, folder, options, rank, size, of_rank_0):
    """Sends what it counted at the start, and then takes a step whenever it is asked to."""
    warnings.filterwarnings("ignore", "Torch has no collective library|All ranks have had the same")
    cluster, device = fake_cluster.Cluster(rank, size, of_rank_0), fake_cluster.FakeDevice(rank)
    optimizer = torch.optim.AdamW(model.parameters())
    replicas = size // (options.partition or size)
    config = shoal.Config(precision="bf16", clip_norm=1.0, kernels="torch", replicas=replicas)
    with device:
        engine = shoal.Engine(model, optimizer, config, init=folder)
        pipe.send((cluster.compared, cluster.counts))
        tokens = torch.zeros(1, options.tokens, dtype=torch.int64, device=engine.device)
        while pipe.recv():
            cluster.counts.clear()
            device.peak, device.seconds, start = 0, 0.0, time.process_time()
            for _ in range(options.micro_batches):
                engine.backward(model(tokens, labels=tokens).loss)
            assert not engine.step().skipped
            seconds = time.process_time() - start
            own = {"peak": device.peak, "host": seconds, "python": seconds - device.seconds}
            pipe.send(dict(cluster.counts) | own)
    os._exit(0)


def simulate(options):
    """By size, the figures of its start and the medians of its steady steps."""
    model, context, pipes, starts = (
        build(options.layers),
        multiprocessing.get_context("fork"),
        {},
        {},
    )
    with tempfile.TemporaryDirectory() as folder:
        write_empty_weights(model, folder)

        def start(*arguments):
            ours, theirs = context.Pipe()
            arguments = theirs, model, folder, options, *arguments
            context.Process(target=run_rank, args=arguments, daemon=True).start()
            theirs.close()
            return ours, *ours.recv()

        for size in options.ranks:
            first, compared, _ = start(0, size, ())
            first.send(False)
            last = size - fake_cluster.ranks_per_host(size)
            pipes[size], _, starts[size] = start(last, size, compared)
    steps = {size: [] for size in pipes}
    for _ in range(WARM_UP + options.steps):
        for size, pipe in pipes.items():
            pipe.send(True)
            steps[size].append(pipe.recv())
    for pipe in pipes.values():
        pipe.send(False)
    return {
        size: {
            name: statistics.median(step[name] for step in taken[WARM_UP:]) for name in taken[-1]
        }
        | {"start": starts[size]["store"] + starts[size]["control"]}
        for size, taken in steps.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 64, 1024])
    parser.add_argument("--layers", type=int, default=80)
    parser.add_argument("--tokens", type=int, default=2048, help="in a micro-batch")
    parser.add_argument("--micro-batches", type=int, default=2, help="on each rank")
    parser.add_argument("--partition", type=int, help="for hybrid sharding, a copy's ranks")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    results = simulate(options)
    if options.json:
        print(json.dumps(results))
        return
    least = results[options.ranks[0]]
    rows = {
        "Peak memory": lambda each: describe_bytes(each["peak"]),
        "Weights and gradients sent in a step": lambda each: describe_bytes(each["device"]),
        "Control rounds in a step": lambda each: f"{each['rounds']:g}",
        "Their traffic": lambda each: describe_bytes(each["control"]),
        "Traffic at the start": lambda each: describe_bytes(each["start"]),
        "Host time of a step": lambda e: f"{e['host']:.2f} s ({e['host'] / least['host']:.2f})",
        "Outside operators": lambda e: f"{e['python']:.2f} s ({e['python'] / least['python']:.2f})",
    }
    print(f"| Ranks | {' | '.join(f'{size:,}' for size in results)} |")
    print("|---" * (len(results) + 1) + "|")
    for name, describe in rows.items():
        print(f"| {name} | {' | '.join(map(describe, results.values()))} |")


if __name__ == "__main__":
    main()
