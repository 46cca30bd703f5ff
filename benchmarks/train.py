"""Times a training step, and measures its memory, in Shoal and its peers on this host.

Each round starts every contestant afresh, in an order that rotates, and times a few steps of each.
docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import select
import socket
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

from torch.distributed import TCPStore
from works import AVX2, WORKS, shape_of

from shoal.system.cores import divide_cores, find_cores

sys.path.append(str(Path(__file__).parents[1]))
from tests.support import namespaces

# Shoal keeps freed memory and uses huge pages. Anyone can, so the closest rivals run both ways.
TUNED = {
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_MMAP_MAX_": "0",
    "THP_MEM_ALLOC_ENABLE": "1",
}
CONTESTANTS = {
    "shoal": ("Shoal", "shoal", {}),
    "stage3": ("Shoal, partitioned stage 3", "stage3", {}),
    "stage2": ("Shoal, partitioned stage 2", "stage2", {}),
    "floor": ("floor", "floor", {}),
    "floor-tuned": ("floor, tuned", "floor", TUNED),
    "plain": ("one process", "plain", {}),
    "plain-tuned": ("one process, tuned", "plain", TUNED),
    "ddp": ("DDP", "ddp", {}),
    "fsdp2": ("FSDP2", "fsdp2", {}),
    "fsdp2-shoal": ("FSDP2 over the shoal backend", "fsdp2", {}),
    "zero2": ("DeepSpeed ZeRO-2", "zero2", {}),
    "zero3": ("DeepSpeed ZeRO-3", "zero3", {}),
}
ON_CPUS = {"model": "HuggingFaceTB/SmolLM2-135M", "ranks": 2, "lengths": [128, 512]}
ON_CPUS["only"] = list(CONTESTANTS)
# Those that arithmetic.py adds.
CONTESTANTS |= {
    "ddp-tuned": ("DDP, tuned", "ddp", TUNED),
    "plain-compiled": ("one process, tuned and compiled", "plain-compiled", TUNED),
    "ddp-compiled": ("DDP, tuned and compiled", "ddp-compiled", TUNED),
    "shoal-compiled": ("Shoal, compiled", "shoal-compiled", {}),
    "trl": ("TRL with packing, on tuned DDP", "trl", TUNED),
}
CONTESTANTS |= {
    "ordinary": ("Shoal, the ordinary loop", "ordinary", {}),
    "ordinary3": ("Shoal, the ordinary loop in partitioned stage 3", "ordinary3", {}),
}
# Those for several hosts. The last is what the others' weights are compared with.
CONTESTANTS |= {
    "hybrid": ("Shoal, a replica on each host", "hybrid", {}),
    "hybrid-bf16": ("the same, with gradients in bf16", "hybrid-bf16", {}),
    "hybrid-torch": ("the same, with torch's kernels", "hybrid", {"SHOAL_KERNELS": "torch"}),
    "hsdp": ("FSDP2's HSDP", "hsdp", {}),
    "hsdp-tuned": ("FSDP2's HSDP, tuned", "hsdp-tuned", TUNED),
    "together": ("Shoal, all ranks on one host", "shoal", {}),
}
APART = {"only": ["stage3", "floor", "fsdp2"]}
HYBRID = {"only": ["hybrid", "hybrid-bf16", "hybrid-torch", "hsdp", "hsdp-tuned", "together"]}
SAMPLE_SECONDS = 0.02


@dataclass
class Figures:
    """One contestant's, by sequence length. Each round adds a list of times and a peak."""

    seconds: dict = field(default_factory=lambda: defaultdict(list))
    peaks: dict = field(default_factory=lambda: defaultdict(list))
    losses: dict = field(default_factory=dict)
    digest: str = ""  # Of Shoal's last weights.
    limits: dict = field(default_factory=lambda: defaultdict(list))  # Times, by matrix library.

    def time(self, length):
        return statistics.median(time for times in self.seconds[length] for time in times)

    def memory(self, phase):
        return statistics.median(self.peaks[phase]) / 1e9


def proportional_memory(pid):
    """PSS, which divides each shared page among the processes that map it."""
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except ProcessLookupError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def download(model):
    """Puts a model from the Hub in the cache, as a namespace has no route out."""
    if not (shape_of(model) or Path(model).is_dir()):
        from huggingface_hub import snapshot_download

        snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"])


def start_ranks(key, options, port, pipe, log):
    _, kind, environment = CONTESTANTS[key]
    shares = divide_cores(find_cores(), 1 if kind.startswith("plain") else options.ranks)
    script, processes = Path(__file__).with_name("train_contestants.py"), []
    for rank, share in enumerate(shares):
        task = {"kind": kind, "model": options.model, "lengths": options.lengths, "pipe": pipe}
        task |= {"steps": options.steps, "batch": options.ranks, "cpus": share.cpus}
        backend = "shoal" if key == "fsdp2-shoal" else "gloo"
        task |= {"backend": backend, "work": options.work}
        task["hosts"] = max(len(options.namespaces), 1)
        task["libraries"] = options.libraries if key == "shoal" else []
        job = dict.fromkeys(["RANK", "LOCAL_RANK"], rank)
        job |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], len(shares))
        job |= dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], share.threads)
        job |= AVX2 if WORKS[options.work].is_avx2 else {}
        job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
        job |= {"TORCHELASTIC_USE_AGENT_STORE": True}
        # DeepSpeed compiles its shared-memory all-reduce with the ninja beside this Python.
        job["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        variables = {**os.environ, **environment, **{k: str(v) for k, v in job.items()}}
        command = [sys.executable, script, json.dumps(task)]
        if options.namespaces:
            host = 0 if key == "together" else rank * task["hosts"] // len(shares)
            command = ["ip", "netns", "exec", options.namespaces[host], *command]
            variables |= {"MASTER_ADDR": namespaces.FIRST, "GLOO_SOCKET_IFNAME": "eth0"}
            variables["HF_HUB_OFFLINE"] = "1"
            del variables["TORCHELASTIC_USE_AGENT_STORE"]
        processes.append(
            subprocess.Popen(command, env=variables, pass_fds=[pipe], stdout=log, stderr=log)
        )
    return processes


def follow(processes, news, figures):
    """Reads rank 0's news, and samples memory whenever it asks."""
    watching, peaks = None, defaultdict(int)
    while not any(process.poll() for process in processes):
        if select.select([news], [], [], SAMPLE_SECONDS if watching else 1)[0]:
            if not (line := news.readline()):
                break
            item = json.loads(line)
            watching = item["watch"]
            if "seconds" in item:
                figures.seconds[item["length"]].append(item["seconds"])
                figures.losses[item["length"]] = item["loss"]
                figures.digest = item["digest"]
                for library, seconds in item["limits"].items():
                    figures.limits[library].append(seconds)
        if watching:
            total = sum(proportional_memory(process.pid) for process in processes)
            peaks[watching] = max(peaks[watching], total)
    for phase, peak in peaks.items():
        figures.peaks[phase].append(peak)


def run_once(key, options, figures):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore(
        "127.0.0.1", port, 1, True, timedelta(minutes=10), master_listen_fd=listener.detach()
    )
    reading, writing = os.pipe()
    with tempfile.TemporaryFile("w+") as log, open(reading, "rb", buffering=0) as news:
        processes = start_ranks(key, options, store.port, writing, log)
        os.close(writing)
        try:
            follow(processes, news, figures)
            if any(p.poll() for p in processes) or any(p.wait() for p in processes):
                log.seek(0)
                sys.exit(f"{key} failed:\n{log.read()[-4000:]}")
        finally:
            for process in processes:
                process.kill()
            for leftover in Path("/dev/shm").glob(f"deepspeed_*_127.0.0.1_{port}_*"):
                leftover.unlink()


def in_rounds(keys, rounds):
    """Yields each round's number with each key, in an order that rotates."""
    for number in range(rounds):
        shift = number * len(keys) // rounds
        yield from ((number + 1, key) for key in keys[shift:] + keys[:shift])


def report(results, options):
    for length in options.lengths:
        print(f"\n{length} tokens per rank, {options.ranks} ranks, {options.model}\n")
        print("| | s/step | rounds | ÷ floor | ÷ tuned floor | GB | ÷ FSDP2 | GB loading | loss |")
        print("|---" * 9 + "|")
        for key, figures in results.items():
            time, memory = figures.time(length), figures.memory(length)
            medians = [statistics.median(times) for times in figures.seconds[length]]
            cells = [
                CONTESTANTS[key][0],
                f"{time:#.3g}",
                f"{min(medians):#.3g} to {max(medians):#.3g}",
                *(
                    f"{time / results[floor].time(length):.2f}" if floor in results else ""
                    for floor in ("floor", "floor-tuned")
                ),
                f"{memory:.2f}",
                f"{memory / results['fsdp2'].memory(length):.2f}" if "fsdp2" in results else "",
                f"{figures.memory('loading'):.2f}",
                f"{figures.losses[length]:.4f}",
            ]
            print(f"| {' | '.join(cells)} |")
    if "together" in results:
        digest = results["together"].digest
        same = [CONTESTANTS[key][0] for key, each in results.items() if each.digest == digest]
        print(f"\nThese ended with the same bits: {'; '.join(same)}.")


def plot(results, options):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    length = options.lengths[0]
    keys = [key for key in results if not key.startswith("floor")]  # A floor trains no model.
    keys.sort(key=lambda key: results[key].time(length), reverse=True)
    names = [CONTESTANTS[key][0] for key in keys]
    colours = ["tab:blue" if name.startswith("Shoal") else "silver" for name in names]
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.4), sharey=True, layout="constrained")
    measures = {"seconds per step": Figures.time, "GB, all ranks": Figures.memory}
    for axes, (label, measure) in zip(panels, measures.items(), strict=True):
        bars = axes.barh(names, [measure(results[key], length) for key in keys], color=colours)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set_xlabel(f"{label} (lower is better)")
        axes.spines[["top", "right"]].set_visible(False)
    model = options.model.rpartition("/")[2]
    figure.suptitle(f"{model} in fp32 on {options.ranks} ranks, {length} tokens each")
    figure.savefig(options.plot, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a name on the Hub, or blocks and width, as in 24x2048")
    parser.add_argument("--ranks", type=int)
    parser.add_argument("--lengths", type=int, nargs="+")
    parser.add_argument("--work", choices=WORKS, default="dense")
    parser.add_argument("--hosts", type=int, help="so many network namespaces")
    parser.add_argument("--delay", type=float, default=0, help="between them, in ms each way")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per round and length")
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS)
    parser.add_argument("--plot", help="a PNG file for the shortest length")
    parser.set_defaults(libraries=[])
    options = parser.parse_args()
    usual = ON_CPUS
    if options.hosts:
        usual = usual | (HYBRID if options.hosts < (options.ranks or usual["ranks"]) else APART)
    for name, value in usual.items():
        setattr(options, name, getattr(options, name) or value)
    if options.hosts:
        download(options.model)
    options.namespaces = namespaces.make(options.hosts, options.delay) if options.hosts else []
    options.lengths.sort()  # A heap that has grown for a long sequence would hide a short one's.

    results = {key: Figures() for key in options.only}
    for number, key in in_rounds(options.only, options.rounds):
        print(f"round {number} of {options.rounds}: {key}", file=sys.stderr)
        run_once(key, options, results[key])
    report(results, options)
    if options.plot:
        plot(results, options)


if __name__ == "__main__":
    main()
