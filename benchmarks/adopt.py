"""Times nanoGPT's train.py, unedited, under torchrun and under `shoal run --adopt`.

Give it a clone of github.com/karpathy/nanoGPT. docs/benchmarks.md has the method and the figures.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from pydoc_data.topics import topics

import numpy
import psutil
from train import TUNED, in_rounds, proportional_memory

TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]
CONTESTANTS = {
    "torchrun": (TORCHRUN, {}),
    "torchrun, tuned": (TORCHRUN, TUNED),
    "shoal run --adopt": (["-m", "shoal", "run", "-n", "2", "--adopt"], {}),
}
WARM_UP = 3
# Under any launcher, the script takes its device to be a GPU. All contestants get this first.
ON_THE_CPU = """
import os
if "RANK" in os.environ:
    import torch
    torch.cuda.set_device = lambda device: None
    torch.Tensor.pin_memory = lambda tensor: tensor
    for kind in (torch.Tensor, torch.nn.Module):
        kind.to = lambda self, *args, to=kind.to, **options: (
            self if args and str(args[0]).startswith("cuda") else to(self, *args, **options)
        )
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp.__init__ = lambda self, module, device_ids, init=ddp.__init__: init(self, module)
"""


def prepare(folder, clone):
    (folder / "sitecustomize.py").write_text(ON_THE_CPU)
    (folder / "configurator.py").symlink_to(clone / "configurator.py")
    (data := folder / "data/text").mkdir(parents=True)
    tokens = numpy.frombuffer("".join(topics.values()).encode(), numpy.uint8).astype(numpy.uint16)
    for name in ("train.bin", "val.bin"):
        tokens.tofile(data / name)


def run_once(key, folder, options):
    """The steps' seconds, the peak memory of the ranks, and the last loss."""
    launcher, variables = CONTESTANTS[key]
    settings = {"dataset": "text", "backend": "gloo", "dtype": "float32", "compile": False}
    settings |= {"block_size": options.length, "batch_size": 1, "gradient_accumulation_steps": 2}
    settings |= {"eval_iters": 1, "warmup_iters": 10, "max_iters": WARM_UP + options.steps - 1}
    command = [sys.executable, *launcher, options.clone / "train.py"]
    command += [f"--{name}={value}" for name, value in settings.items()]
    variables = variables | {"PYTHONPATH": str(folder), "PYTHONUNBUFFERED": "1"}
    variables |= {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) // 2)}
    variables |= {"GLOO_SOCKET_IFNAME": "lo"}
    log, peak = folder / "log", 0
    with log.open("w") as file:
        streams = {"stdout": file, "stderr": subprocess.STDOUT}
        job = psutil.Popen(command, cwd=folder, env=os.environ | variables, **streams)
        # Reading a process's memory slows it down, so that is not done in the timed steps.
        while job.poll() is None and f"iter {WARM_UP - 1}:" not in log.read_text():
            peak = max(peak, sum(proportional_memory(each.pid) for each in job.children(True)))
            time.sleep(0.05)
        if job.wait():
            sys.exit(f"{key} failed:\n{log.read_text()[-4000:]}")
    lines = re.findall(r"iter \d+: loss (\S+), time (\S+)ms", log.read_text())[WARM_UP:]
    return [float(ms) / 1e3 for _, ms in lines], peak, lines[-1][0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clone", type=lambda path: Path(path).resolve())
    parser.add_argument("--length", type=int, default=256, help="tokens for each rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per round")
    options, runs = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        prepare(Path(name), options.clone)
        for number, key in in_rounds(list(CONTESTANTS), options.rounds):
            print(f"round {number} of {options.rounds}: {key}", file=sys.stderr)
            runs[key].append(run_once(key, Path(name), options))
    times = {key: statistics.median(s for run in runs[key] for s in run[0]) for key in runs}
    peaks = {key: statistics.median(run[1] for run in runs[key]) for key in runs}
    print("\n| | s/step | rounds | torchrun ÷ this | GB | ÷ torchrun | loss |\n" + "|---" * 7 + "|")
    for key, seconds in times.items():
        medians = [statistics.median(run[0]) for run in runs[key]]
        cells = [key, f"{seconds:.2f}", f"{min(medians):.2f} to {max(medians):.2f}"]
        cells += [f"{times['torchrun'] / seconds:.2f}", f"{peaks[key] / 1e9:.2f}"]
        cells += [f"{peaks[key] / peaks['torchrun']:.2f}", runs[key][-1][2]]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
