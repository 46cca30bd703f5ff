"""Runs DeepSpeed users' scripts with the real DeepSpeed and with Shoal, and compares.

It also compares elastic batch sizes, loss scales, a pipeline's cuts and Muon. With --record it
saves DeepSpeed's results, against which the usual tests run.
"""

import argparse
import importlib
import json
import logging
import os
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from tests.support import SAVED, deepspeed_parallel_script, deepspeed_script

PACKAGES = ("deepspeed", "shoal.compat.deepspeed")
# By the name of their record: the script, and its ranks.
SCRIPTS = {
    "deepspeed-runs": (deepspeed_script, 2),
    "deepspeed-parallel-runs": (deepspeed_parallel_script, deepspeed_parallel_script.RANKS),
}


def run_case(deepspeed, script, case):
    if script is deepspeed_script:
        return script.train(deepspeed, case)
    if deepspeed.__name__ == "deepspeed":  # It keeps the last model's process groups in globals.
        deepspeed.utils.groups.mpu = None
        for name, value in vars(deepspeed.utils.groups).items():
            if name.startswith("_EXPERT") and isinstance(value, dict):
                value.clear()
    ours, by_rank = script.train(deepspeed, case), [None] * script.RANKS
    dist.all_gather_object(by_rank, ours)
    return by_rank


def run_cases(name, package, path):
    warnings.simplefilter("ignore")
    deepspeed, script = importlib.import_module(package), SCRIPTS[name][0]
    results = {case: run_case(deepspeed, script, case) for case in script.CASES}
    if os.environ["RANK"] == "0":
        lines = (f"{json.dumps(case)}: {json.dumps(run)}" for case, run in results.items())
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for leftover in Path("/dev/shm").glob(f"deepspeed_*_{os.environ['MASTER_PORT']}_*"):
        leftover.unlink(missing_ok=True)


def on_ranks(name, package, path):
    command = [sys.executable, "-m", "shoal", "run", "-n", str(SCRIPTS[name][1])]
    command += ["-m", __spec__.name, "--run", name, package, path]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, timeout=1200)
    return json.loads(path.read_text())


def compare_script(name, records):
    """Returns whether all its cases agree."""
    with tempfile.TemporaryDirectory() as folder:
        theirs = on_ranks(name, PACKAGES[0], (SAVED if records else Path(folder)) / f"{name}.json")
        ours = on_ranks(name, PACKAGES[1], Path(folder, "ours"))
    agree = True
    for case in theirs:
        try:
            print(
                f"weights within {SCRIPTS[name][0].compare(ours[case], theirs[case]):.1e}: {case}"
            )
        except AssertionError as error:
            print(f"FAILED: {case}: {error}")
            agree = False
    return agree


def compare_cuts():
    draw = random.Random(0)
    theirs, ours = (importlib.import_module(f"{package}.runtime.utils") for package in PACKAGES)
    for _ in range(2000):
        sizes = [0, 1, draw.randint(1, 1000)]
        weights, parts = draw.choices(sizes, k=draw.randint(1, 20)), draw.randint(1, 6)
        assert ours.partition_balanced(weights, parts) == theirs.partition_balanced(weights, parts)
        count = len(weights)
        assert ours.partition_uniform(count, parts) == theirs.partition_uniform(count, parts)
    print("the same cuts for 2000 random pipelines")


def compare_elastic_batches():
    draw = random.Random(0)

    def outcome(package, config, ranks):
        try:
            module = importlib.import_module(f"{package}.elasticity")
            result = module.compute_elastic_config(config, "0.19.6", world_size=ranks)
            return result if result[0] else "refused"  # DeepSpeed may choose a batch of 0.
        except Exception:
            return "refused"

    solved = 0
    for _ in range(2000):
        section = {
            "enabled": True,
            "version": draw.choice([0.1, 0.2]),
            "max_train_batch_size": int(10 ** draw.uniform(1.3, 4.5)),
            "micro_batch_sizes": draw.sample(range(1, 18), draw.randint(1, 4)),
            "min_gpus": draw.choice([1, 1, 2, 4]),
            "max_gpus": draw.choice([8, 100, 1500]),
            "num_gpus_per_node": draw.choice([1, 1, 2]),
            "prefer_larger_batch": draw.random() < 0.7,
        }
        ranks = draw.choice([2, 4, 6, 8, 14])
        theirs, ours = (outcome(package, {"elasticity": section}, ranks) for package in PACKAGES)
        assert theirs in (ours, "refused"), (section, ranks, theirs, ours)
        solved += theirs != "refused"
    print(f"the same elastic batch for all {solved} of 2000 random sections that DeepSpeed solves")


def compare_loss_scales():
    from deepspeed.runtime.fp16 import loss_scaler

    from shoal.compat.deepspeed.config.settings import Settings
    from shoal.compat.deepspeed.config.translation import scale_config
    from shoal.optim.loss_scale import LossScale

    loss_scaler.dist.get_rank, draw = lambda: 1, random.Random(0)  # It logs on rank 0.
    for _ in range(200):
        window, hysteresis, in_a_row = draw.randint(1, 5), draw.randint(1, 3), draw.random() < 0.5
        section = {"initial_scale_power": 4, "loss_scale_window": window, "hysteresis": hysteresis}
        section["consecutive_hysteresis"] = in_a_row
        ours = LossScale(True)
        ours.configure(scale_config(Settings({"fp16": section})), True)
        theirs = loss_scaler.DynamicLossScaler(16, window, 1, hysteresis, in_a_row, False)
        for overflowed in (draw.random() < 0.3 for _ in range(50)):
            ours.update(overflowed), theirs.update_scale(overflowed)
            assert ours.value == theirs.cur_scale, section
    print("the same loss scales in 200 random runs")


def compare_muon():
    from deepspeed.runtime.zero.muon.original_muon import muon_update

    from shoal.optim import MuonWithAdam

    torch.manual_seed(0)
    worst = 0
    for shape in [(16, 40), (40, 16), (24, 24), (3, 8, 20), (8, 4, 3, 3)]:
        weight, momentum = torch.nn.Parameter(torch.zeros(shape)), torch.zeros(shape)
        optimizer, expected = MuonWithAdam([("weight", weight)], lr=1), torch.zeros(shape)
        for _ in range(3):
            weight.grad = torch.randn(shape)
            expected -= muon_update(weight.grad.clone(), momentum).reshape(shape)
            optimizer.step()
        worst = max(worst, ((weight - expected).norm() / expected.norm()).item())
    assert worst < 0.05
    print(f"Muon's updates are within {worst:.1%} of DeepSpeed's, which it makes in 16 bits")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--only", choices=SCRIPTS, action="append", help="a script to run")
    parser.add_argument("--run", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        return run_cases(*options.run)
    # DeepSpeed compiles its kernels with the ninja beside this Python.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", TORCHDYNAMO_DISABLE="1")
    agreed = [compare_script(name, options.record) for name in options.only or SCRIPTS]
    logging.disable(logging.WARNING)
    compare_elastic_batches()
    compare_loss_scales()
    compare_cuts()
    compare_muon()
    return sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
