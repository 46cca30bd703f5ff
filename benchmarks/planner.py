"""Compares the planner's estimates with runs on this host, and with runs that others published.

    python benchmarks/planner.py memory|time [--work smol|experts|long]
    python benchmarks/planner.py published [--compute FLOP/s]

docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, MixtralConfig, Qwen3Config

import shoal
from shoal.diagnostics.planner.candidate import Candidate, Workload
from shoal.diagnostics.planner.cluster import Cluster
from shoal.diagnostics.planner.machine import measure_machine
from shoal.diagnostics.planner.model import Model
from shoal.diagnostics.planner.search import Planner
from shoal.sharding.params.precision import DTYPES

RANKS = 2
_SMALL = {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 16384}
# Each has a config, a precision, the samples of a step and their tokens.
WORKS = {
    "smol": (lambda: AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M"), "fp32", 8, 128),
    "experts": (
        lambda: MixtralConfig(
            hidden_size=512, intermediate_size=1024, num_hidden_layers=6, **_SMALL
        ),
        "fp32",
        8,
        128,
    ),
    "long": (
        lambda: Qwen3Config(hidden_size=768, intermediate_size=2048, num_hidden_layers=8, **_SMALL),
        "bf16",
        4,
        1024,
    ),
}


def list_layouts(work):
    batch = WORKS[work][2]
    shared, half = Candidate(is_shared=True), batch // RANKS
    piped = shared._replace(pipeline_parallel=RANKS)
    layouts = [
        *(shared._replace(micro_batch_size=size) for size in (half, half // 2, 1)),
        shared._replace(micro_batch_size=half, activation_checkpointing=True),
        shared._replace(micro_batch_size=half, offload="disk"),
        Candidate(stage=2, micro_batch_size=half),
        Candidate(stage=3, micro_batch_size=half),
        Candidate(stage=3, activation_checkpointing=True),
        shared._replace(tensor_parallel=RANKS, micro_batch_size=half),
        shared._replace(sequence_parallel=RANKS, micro_batch_size=batch),
        *[shared._replace(expert_parallel=RANKS, micro_batch_size=half)] * (work == "experts"),
        piped,
        piped._replace(micro_batch_size=2),
        piped._replace(pipeline_schedule="interleaved"),
        piped._replace(pipeline_schedule="zero_bubble"),
    ]
    return list(dict.fromkeys(layouts))


def describe(layout):
    usual = Candidate()._asdict() | {"is_shared": layout.is_shared, "micro_batch_size": None}
    own = [f"{k}={v}" for k, v in layout._asdict().items() if v != usual[k] and k != "stage"]
    return ", ".join(["shared" if layout.is_shared else f"stage {layout.stage}", *own])


def build(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32).train()


def make_planner(config, precision, batch, length, cluster, ranks):
    module, workload = build(config), Workload(batch_size=batch, length=length)
    optimizer = torch.optim.AdamW(module.parameters())
    return Planner(Model(module, optimizer, precision, workload, cluster.on_gpu), cluster, ranks)


# A rank


def make_step(work, layout):
    make_config, precision, batch, length = WORKS[work]
    model, settings = build(make_config()), layout.settings(on_gpu=False)
    if layout.activation_checkpointing:
        model.activation_checkpointing_enable()
    if layout.offload == "disk":
        settings["offload"] = shoal.Offload(optimizer="disk", folder=tempfile.gettempdir())
    config = shoal.Config(precision=precision, clip_norm=1.0, **settings)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    engine = shoal.Engine(model, optimizer, config, init=model._init_weights)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (batch, length), generator=generator)
    batches = engine.batches(list(tokens), batch, layout.micro_batch_size, epochs=None)

    def step():
        engine.barrier()
        started = time.perf_counter()
        engine.forward_backward(next(batches), lambda x: model(x, labels=x, use_cache=False).loss)
        engine.step()
        engine.barrier()
        return time.perf_counter() - started

    step.engine = engine
    return step


def run_rank(task):
    work, folder, rank = task["work"], Path(task["folder"]), os.environ["RANK"]
    first, *others = (Candidate(*each) for each in task["layouts"])
    step, results = make_step(work, first), []
    (folder / f"{os.getpid()}.pid").touch()
    for _ in range(1 if others else task["steps"]):
        step()
    for layout in others:  # The host's speed drifts, so each takes turns with the first.
        theirs = make_step(work, layout)
        theirs()
        results.append([(step(), theirs()) for _ in range(task["steps"])])
        theirs.engine.close()
        if rank == "0":
            pairs = ", ".join(f"{b:.2f} beside {a:.2f}" for a, b in results[-1])
            print(f"{describe(layout)}: {pairs}", file=sys.stderr)
    (folder / f"{rank}.json").write_text(json.dumps(results))


# The comparisons


def run_ranks(work, layouts, steps, watches):
    """Returns rank 0's times, and if it `watches`, the peak of the ranks' summed PSS."""
    from train import proportional_memory

    from shoal.launch.launcher import launch
    from shoal.launch.rendezvous import Rendezvous

    peaks, has_ended = [0], threading.Event()
    with tempfile.TemporaryDirectory() as folder:

        def watch():
            while watches and not has_ended.wait(0.05) and not [*Path(folder).glob("*.json")]:
                pids = [path.stem for path in Path(folder).glob("*.pid")]
                peaks.append(sum(map(proportional_memory, pids)))

        task = {"work": work, "layouts": layouts, "steps": steps, "folder": folder}
        (watcher := threading.Thread(target=watch)).start()
        outcome = launch(__file__, ["--rank", json.dumps(task)], RANKS, Rendezvous())
        has_ended.set()
        watcher.join()
        if outcome.exit_code:
            sys.exit(outcome.explanation)
        return json.loads((Path(folder) / "0.json").read_text()), max(peaks)


def show(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def compare_here(options):
    make_config, precision, batch, length = WORKS[options.work]
    cluster = measure_machine(RANKS, DTYPES[precision])
    planner = make_planner(make_config(), precision, batch, length, cluster, RANKS)
    pick = next(planner.rank())
    layouts = list(dict.fromkeys([pick.layout, *list_layouts(options.work)]))
    print(f"{cluster}\nThe first is the planner's pick.\n")
    if options.what == "memory":
        show("Layout", "Estimated, GB", "Measured, GB", "Error")
        for layout in layouts:
            estimate = sum(planner.estimate(layout).memory.host.values())
            _, peak = run_ranks(options.work, [layout], options.steps, watches=True)
            error = f"{estimate / peak - 1:+.1%}"
            show(describe(layout), f"{estimate / 1e9:.2f}", f"{peak / 1e9:.2f}", error)
        return
    results, _ = run_ranks(options.work, layouts, options.steps, watches=False)
    show("Layout", "Estimated, s", "Measured, s", "Estimated ÷ pick", "Measured ÷ pick")
    own = [(first, first) for pairs in results for first, _ in pairs]
    for layout, pairs in zip(layouts, [own, *results], strict=True):
        estimate = planner.estimate(layout).times.step
        seconds = statistics.median(theirs for _, theirs in pairs)
        ratio = statistics.median(theirs / first for first, theirs in pairs)
        figures = estimate, seconds, estimate / pick.times.step, ratio
        show(describe(layout), *(f"{each:.2f}" for each in figures))


def llama(hidden, inner, layers, heads, **others):
    shape = {"hidden_size": hidden, "intermediate_size": inner, "num_hidden_layers": layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": 8, "vocab_size": 128256}
    return LlamaConfig(**shape, **others)


LLAMAS = {
    "1B": llama(2048, 8192, 16, 32, tie_word_embeddings=True),
    "8B": llama(4096, 14336, 32, 32),
    "70B": llama(8192, 28672, 80, 64),
    "405B": llama(16384, 53248, 126, 128),
}
# The torchtitan team's hosts. The rate is what benchmarks/gpu.py measured on an H100 of 700 W, and
# theirs had 500 W.
GRAND_TETON = Cluster(
    on_gpu=True,
    devices_per_host=8,
    memory=96e9,
    host_memory=2e12,
    compute=708e12,
    memory_bandwidth=2.4e12,
    link=450e9,
    network=50e9,
)
FSDP = Candidate(micro_batch_size=2)
SPLIT = Candidate(tensor_parallel=8, micro_batch_size=16, activation_checkpointing=True)
PIPED = SPLIT._replace(pipeline_parallel=8, micro_batch_size=4)
INTERLEAVED = PIPED._replace(pipeline_schedule="interleaved")
# From benchmarks/llama3_h100_202412_torchtitan.md and asyncTP_llama3_h100_2025-06_torchtitan.md in
# github.com/pytorch/torchtitan, by the PyTorch team. Each has its model, GPUs, samples in a step,
# layout, tokens per second and GPU, and GiB. Samples have 8,192 tokens, which was its default.
# Their selective checkpointing counts as none, since fused layers recompute cheap results too.
TORCHTITAN = [
    ("FSDP", "8B", 8, 16, FSDP, 5762, 82.4),
    ("FSDP, compiled", "8B", 8, 16, FSDP, 6667, 77.0),
    ("FSDP", "8B", 128, 256, FSDP, 5605, 67.0),
    ("FSDP, compiled", "8B", 128, 256, FSDP, 6514, 62.0),
    ("TP 8, compiled", "8B", 64, 96, Candidate(8, micro_batch_size=12), 4378, None),
    ("TP 8, compiled", "70B", 256, 512, SPLIT, 597.3, None),
    ("TP 8, float8", "70B", 256, 512, SPLIT, 829, 71.9),
    ("TP 8, PP 8, 1F1B, float8", "405B", 512, 256, PIPED, 100, 82.5),
    ("TP 8, PP 8, interleaved, float8", "405B", 512, 256, INTERLEAVED, 128, 72.7),
]
# Shoal's own, from benchmarks/gpu.py: the samples of 2,048 tokens, seconds, and the allocator's GB.
ONE_H100 = [(8, 0.261, 37.8), (1, 0.130, 25.6)]
# From benchmarks/scale.py, whose GPUs are simulated and whose layers are not fused: ranks and GB.
SIMULATED = [(8, 180.9), (64, 41.9), (1024, 23.4)]


def compare_published(compute):
    theirs = replace(GRAND_TETON, compute=compute)

    def on_device(estimate):
        return sum(size for name, size in estimate.memory.device.items() if name != "context")

    def beside(ours, theirs, digits):
        if theirs is None:
            return f"{ours:,.{digits}f}", "", ""
        return f"{ours:,.{digits}f}", f"{theirs:,.{digits}f}", f"{ours / theirs - 1:+.0%}"

    show("torchtitan's run", "Estimated tokens/s/GPU", "Theirs", "Error", "GiB", "Theirs", "Error")
    for name, size, ranks, batch, layout, rate, memory in TORCHTITAN:
        ours = make_planner(LLAMAS[size], "bf16", batch, 8192, theirs, ranks).estimate(layout)
        show(
            f"{size} on {ranks}, {name}",
            *beside(batch * 8192 / ranks / ours.times.step, rate, 0),
            *beside(on_device(ours) / 2**30, memory, 1),
        )
    show("Shoal on one H100", "Estimated ms", "Measured", "Error", "GB", "Measured", "Error")
    cluster = replace(GRAND_TETON, devices_per_host=1, memory_bandwidth=3e12)
    for batch, seconds, memory in ONE_H100:
        planner = make_planner(LLAMAS["1B"], "bf16", batch, 2048, cluster, 1)
        ours = planner.estimate(Candidate(micro_batch_size=batch))
        times = beside(1e3 * ours.times.step, 1e3 * seconds, 0)
        show(f"{batch} × 2,048 tokens", *times, *beside(on_device(ours) / 1e9, memory, 1))
    show("Shoal on simulated GPUs", "Estimated GB", "Counted", "Error")
    for ranks, memory in SIMULATED:
        planner = make_planner(LLAMAS["70B"], "bf16", 2 * ranks, 2048, GRAND_TETON, ranks)
        ours = planner.estimate(Candidate(activation_checkpointing=True))
        show(f"70B on {ranks:,}", *beside(on_device(ours) / 1e9, memory, 1))


def main():
    if sys.argv[1:2] == ["--rank"]:
        return run_rank(json.loads(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("what", choices=["memory", "time", "published"])
    parser.add_argument("--work", choices=WORKS, default="smol")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--compute", type=float, default=GRAND_TETON.compute, help="of their GPUs")
    options = parser.parse_args()
    return (
        compare_published(options.compute) if options.what == "published" else compare_here(options)
    )


if __name__ == "__main__":
    main()
