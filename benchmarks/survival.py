"""Times --survive: its recovery beside a restart, its cost with no failure, and a slow rank.

It needs two cores, and root for two hosts. docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import secrets
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from train import proportional_memory

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import namespaces

WARM_UP = 2
CORES = sorted(os.sched_getaffinity(0))[:2]


def train(model_folder, folder, tokens, micro_batches, saves):
    """Each step waits for its turn, so that jobs can alternate."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    import shoal

    with torch.device("meta"):
        config = AutoConfig.from_pretrained(model_folder)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    engine = shoal.Engine(model, torch.optim.AdamW(model.parameters(), 1e-5), init=model_folder)
    engine.load(run := Path(folder, "run"))
    data = torch.randint(config.vocab_size, (480, tokens), generator=torch.manual_seed(0))
    batches = engine.batches(data, micro_batches, 1, epochs=None)
    while True:
        while not Path(folder, f"go {engine.step_count}").exists():
            time.sleep(0.02)
        engine.barrier()
        started, size, resumed = time.time(), engine.world_size, None
        for batch in next(batches):
            resumed = resumed or (engine.world_size < size and time.time())
            engine.backward(model(input_ids=batch, labels=batch).loss)
        stats, ended = engine.step(), time.time()
        if saves and stats.step == WARM_UP:
            engine.save(run)
        if engine.rank == 0:
            Path(folder, "next").write_text(json.dumps([started, ended, stats.loss, resumed]))
            Path(folder, "next").rename(Path(folder, f"step {stats.step}"))


class Job(ExitStack):
    def __init__(self, options, hosts, flags, micro_batches):
        super().__init__()
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=options.folder)))
        self._count, self.launchers = 0, []
        saves = "--max-restarts" in flags and "--survive" not in flags
        task = [options.model, str(self._folder), options.tokens, micro_batches, saves]
        command = [sys.executable, "-m", "shoal", "run", "-n", "1" if hosts else "2", *flags]
        if hosts:
            port = 29500 + ("--survive" in flags)
            command += ["--hosts", "2", "--rendezvous", f"{namespaces.FIRST}:{port}"]
        starts = [
            ["ip", "netns", "exec", host, "taskset", "-c", str(core)]
            for host, core in zip(hosts, CORES, strict=False)
        ]
        for start in starts or [[]]:
            self.launchers.append(
                psutil.Popen([*start, *command, __file__, "--task", json.dumps(task)])
            )
        self.callback(self._end)
        for _ in range(WARM_UP):
            self.step()

    def begin(self):
        (self._folder / f"go {self._count}").touch()
        self._count += 1

    def wait(self):
        """The step's start, its end, its loss, and when it went on with fewer ranks."""
        while not (path := self._folder / f"step {self._count}").exists():
            if self.launchers[0].poll() is not None:
                sys.exit("The job has ended.")
            time.sleep(0.05)
        return json.loads(path.read_text())

    def step(self):
        self.begin()
        started, ended, *_ = self.wait()
        return ended - started

    def ranks(self):
        return [rank for launcher in self.launchers for rank in launcher.children()]

    def _end(self):
        for launcher in self.launchers:
            with suppress(psutil.NoSuchProcess):
                launcher.kill()
            launcher.wait()


def time_recovery(options, hosts):
    """The second rank, or its whole host, is killed at a moment that moves through the step."""
    results, losses = defaultdict(list), set()
    contestants = {"--survive": ["--survive"], "a restart": ["--max-restarts", "1"]}
    contestants |= {"--survive, a silent host": ["--survive"]} if hosts else {}
    for turn in range(options.rounds):
        for name, flags in contestants.items():
            with Job(options, hosts, flags, 4) as job:
                started, ended, *_ = job.wait()
                seconds = ended - started
                launcher, rank = job.launchers[-1], job.ranks()[1]
                job.begin()
                time.sleep(seconds * (turn + 0.5) / options.rounds * 0.9)
                if "silent" in name:
                    launcher.suspend(), rank.suspend()
                else:
                    (launcher if hosts and name == "--survive" else rank).kill()
                killed = time.time()
                started, ended, loss, resumed = job.wait()
                pause = max(resumed or started, killed) - killed
                results[name].append((ended - killed, pause, seconds))
                losses.add(loss)
    assert len(losses) == 1, losses
    for name, rounds in results.items():
        total, pause, step = (
            f"{statistics.median(each):.2f} s ({min(each):.2f} to {max(each):.2f})"
            for each in zip(*rounds, strict=True)
        )
        print(
            f"{name}: {total} from the kill to the next step, and {pause} to the next micro-batch. "
            f"A step took {step}.",
            flush=True,
        )


def time_overhead(options, hosts):
    with Job(options, hosts, [], 4) as plain, Job(options, hosts, ["--survive"], 4) as surviving:
        jobs, times = {"plain": plain, "--survive": surviving}, defaultdict(list)
        for turn in range(options.steps):
            for name in sorted(jobs, reverse=turn % 2):
                times[name].append(jobs[name].step())
        for name, job in jobs.items():
            seconds = statistics.median(times[name])
            memory = sum(proportional_memory(rank.pid) for rank in job.ranks())
            print(
                f"{name}: {seconds:.2f} s a step ({min(times[name]):.2f} to {max(times[name]):.2f}"
                f"), {seconds / statistics.median(times['plain']):.3f}x, {memory / 1e9:.2f} GB",
                flush=True,
            )


def time_slow_rank(options):
    """A busy process takes half of the second rank's core, so the speeds sum to 3/4."""
    with Job(options, [], [], 12) as plain, Job(options, [], ["--survive"], 12) as surviving:
        times = defaultdict(list)
        for _ in range(options.steps // 3):
            times["unslowed"].append(plain.step())
            with psutil.Popen([sys.executable, "-c", "while True: pass"]) as busy:
                try:
                    busy.cpu_affinity(CORES[1:])
                    times["--survive"].append(surviving.step())
                    times["plain"].append(plain.step())
                finally:
                    busy.kill()
    best = statistics.median(times["unslowed"]) / 0.75
    for name, each in times.items():
        seconds = statistics.median(each)
        print(
            f"{name}: {seconds:.2f} s a step ({min(each):.2f} to {max(each):.2f}), "
            f"{best / seconds:.2f} of the sum of the speeds"
        )


def main():
    parts = ["recovery", "overhead", "slow"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--hosts", nargs="+", type=int, choices=[1, 2], default=[1, 2])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--folder", default=".", help="One on the disk for the checkpoint.")
    parser.add_argument("--task", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.task:
        train(*options.task)
    if not Path(options.model).is_dir():
        options.model = snapshot_download(options.model, allow_patterns=["*.json", "*.safetensors"])
    os.environ["SHOAL_SECRET"] = secrets.token_hex(32)
    for count in options.hosts:
        print("On one host" if count == 1 else "On two hosts", flush=True)
        hosts = namespaces.make(count) if count > 1 else []
        if "recovery" in options.only:
            time_recovery(options, hosts)
        if "overhead" in options.only:
            time_overhead(options, hosts)
        if "slow" in options.only and not hosts:
            time_slow_rank(options)


if __name__ == "__main__":
    main()
