"""Times Hugging Face's Trainer on Shoal, beside the stock one on as many DDP ranks.

docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers
from train import SAMPLE_SECONDS, proportional_memory

WARM_UP, WATCHED = 2, 2  # Steps. Memory is sampled in the last, which are not timed.
CONTESTANTS = {"shoal": "Shoal's Trainer", "ddp": "The stock Trainer on DDP"}


class Stopwatch(transformers.TrainerCallback):
    def __init__(self, folder, steps):
        self.folder, self.steps, self.ends = folder, steps, []

    def on_step_end(self, args, state, control, **_):
        self.ends.append(time.perf_counter())
        if state.global_step == WARM_UP + self.steps and state.is_world_process_zero:
            seconds = torch.tensor(self.ends[WARM_UP - 1 :], dtype=torch.float64).diff().tolist()
            (self.folder / "seconds").write_text(json.dumps(seconds))

    def on_train_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            (self.folder / "loss").write_text(str(state.log_history[-1]["train_loss"]))


def train(options):
    if options.contestant == "shoal":
        from shoal.compat import hf as package
    else:
        package = transformers
    steps = WARM_UP + options.steps + WATCHED
    args = package.TrainingArguments(
        options.folder,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=1,
        max_steps=steps,
        save_strategy="no",
        ddp_find_unused_parameters=False,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    shape, generator = (steps * options.ranks, options.length), torch.Generator().manual_seed(0)
    rows = torch.randint(model.config.vocab_size, shape, generator=generator)
    data = [{"input_ids": row, "labels": row} for row in rows]
    callbacks = [Stopwatch(options.folder, options.steps)]
    package.Trainer(model, args, train_dataset=data, callbacks=callbacks).train()


def run_once(contestant, options):
    """The seconds of each step, the peak memory, and the mean loss."""
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as log:
        folder, peak = Path(name), 0
        command = [sys.executable, "-m", "shoal", "run", "-n", str(options.ranks), __file__]
        command += [*sys.argv[1:], "--contestant", contestant, "--folder", name]
        # Accelerate imports DeepSpeed if it is installed, which looks for ninja.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        job = psutil.Popen(
            command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | {"PATH": path}
        )
        while job.poll() is None and not (folder / "loss").exists():
            is_watched = (folder / "seconds").exists()
            if is_watched:
                peak = max(peak, sum(proportional_memory(rank.pid) for rank in job.children()))
            time.sleep(SAMPLE_SECONDS if is_watched else 0.2)
        if job.wait():
            log.seek(0)
            sys.exit(f"{contestant} failed:\n{log.read()[-4000:]}")
        seconds, loss = (json.loads((folder / each).read_text()) for each in ("seconds", "loss"))
    return seconds, peak / 1e9, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=128, help="tokens per rank")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=5, help="timed steps per round")
    parser.add_argument("--contestant", choices=CONTESTANTS, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contestant:
        return train(options)
    runs = {key: [] for key in CONTESTANTS}
    for number in range(options.rounds):
        for key in list(runs)[:: -1 if number % 2 else 1]:
            print(f"round {number + 1} of {options.rounds}: {key}", file=sys.stderr)
            runs[key].append(run_once(key, options))
    times = {key: statistics.median(s for run in runs[key] for s in run[0]) for key in runs}
    peaks = {key: statistics.median(run[1] for run in runs[key]) for key in runs}
    print("\n| | s/step | rounds | ÷ DDP | GB | ÷ DDP | loss |\n" + "|---" * 7 + "|")
    for key, name in CONTESTANTS.items():
        medians = [statistics.median(run[0]) for run in runs[key]]
        print(
            f"| {name} | {times[key]:.2f} | {min(medians):.2f} to {max(medians):.2f} "
            f"| {times[key] / times['ddp']:.2f} | {peaks[key]:.2f} "
            f"| {peaks[key] / peaks['ddp']:.2f} | {runs[key][-1][2]:.4f} |"
        )
    return None


if __name__ == "__main__":
    main()
