"""Times saving a model with its Adam state, and loading it on another number of ranks.

All contestants live in the same ranks, and take turns in an order that rotates.
docs/benchmarks.md has the method and the figures.
"""

import argparse
import gc
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import shoal

RAW, COPY, FRESH_COPY = "raw write and fsync", "memory copy", "memory copy to new pages"
NEW, RUNNING = "A new engine", "A running engine"


class Clock:
    def __init__(self):
        self.seconds = defaultdict(list)

    @contextmanager
    def timing(self, name, baseline=None):
        """From a common start until the last rank is done."""
        gc.collect()  # Or the models of earlier rounds pile up.
        dist.barrier()
        started = time.perf_counter()
        yield
        dist.all_reduce(took := torch.tensor(time.perf_counter() - started), dist.ReduceOp.MAX)
        self.seconds[f"{name}|{baseline or name}"].append(took.item())


def build(options):
    return AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()


def loss_of(model):
    tokens = torch.arange(16)[None]
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def start_shoal(options):
    model = build(options)
    config = shoal.Config(device="cpu", placement=options.placement)
    return model, shoal.Engine(model, torch.optim.AdamW(model.parameters()), config)


def start_fsdp2(options):
    """Its state dict, after one step."""
    model, mesh = build(options), dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of(model).backward()
    optimizer.step()
    model.zero_grad()
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


def start_deepspeed(options):
    import deepspeed

    model = build(options)
    # The default bucket takes 2 GB a rank, and has no part in a save.
    zero = {"stage": 3, "reduce_bucket_size": 3e7}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.backward(loss_of(engine))
    engine.step()
    for leftover in Path("/dev/shm").glob(f"deepspeed_*_{os.environ['MASTER_PORT']}_*"):
        leftover.unlink(missing_ok=True)
    return engine


def savers(options, clock):
    model, engine = start_shoal(options)
    engine.backward(loss_of(model))
    engine.step()
    sharded, zero = start_fsdp2(options), start_deepspeed(options)
    share = torch.randn(3 * model.num_parameters() // engine.world_size)
    copy = share.clone()

    def raw(folder):
        folder.mkdir(exist_ok=True)
        with clock.timing(RAW), open(folder / str(engine.rank), "wb") as file:
            file.write(share.numpy().data)
            file.flush()
            os.fsync(file.fileno())

    def durable(folder):
        with clock.timing("Shoal", RAW):
            engine.save(folder)

    def torchs(folder):
        with clock.timing("DCP", RAW):
            dcp.save(sharded, checkpoint_id=folder)

    def deepspeeds(folder):
        with clock.timing("DeepSpeed, which does not sync", RAW):
            zero.save_checkpoint(folder)

    def copies(_):
        with clock.timing(COPY):
            copy.copy_(share)
        with clock.timing(FRESH_COPY):
            fresh = share.clone()
        del fresh

    def background(folder):
        model, newcomer = start_shoal(options)
        newcomer.backward(loss_of(model))
        newcomer.step()
        for name, baseline in [("Shoal's first stall", FRESH_COPY), ("Shoal's later stalls", COPY)]:
            with clock.timing(name, baseline):
                newcomer.save(folder, wait=False)
            newcomer.save(folder, keep=1)  # It waits for the first.
        newcomer.close()

    def torchs_background(folder):
        with clock.timing("DCP's stall", FRESH_COPY):
            written = dcp.async_save(sharded, checkpoint_id=folder)
        written.result()

    return [raw, durable, torchs, deepspeeds, copies, background, torchs_background]


def time_saves(options, clock):
    contestants = savers(options, clock)
    for number in range(options.rounds):
        for save in rotated(contestants, number):
            folder = options.folder / save.__name__
            if dist.get_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
                os.sync()
            dist.barrier()
            save(folder)


def time_loads(options, clock):
    sharded, (_, running) = start_fsdp2(options), start_shoal(options)
    running.load(options.folder / "durable")  # Like DCP's tensors, its state now exists.
    for number in range(options.rounds):
        for is_cached in (False, True):
            where = f"on {dist.get_world_size()}, from {'the page cache' if is_cached else 'disk'}"
            for name in rotated([NEW, RUNNING, "DCP"], number):
                folder = options.folder / ("torchs" if name == "DCP" else "durable")
                engine = start_shoal(options)[1] if name == NEW else {RUNNING: running}.get(name)
                if dist.get_rank() == 0:
                    set_cached(folder, is_cached)
                with clock.timing(f"{name} loads {where}", f"DCP loads {where}"):
                    engine.load(folder) if engine else dcp.load(sharded, checkpoint_id=folder)
                del engine


def set_cached(folder, is_cached):
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while is_cached and file.read(1 << 20):
                pass
            if not is_cached:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rotated(items, number):
    return items[number % len(items) :] + items[: number % len(items)]


def run_ranks(count, part, folder):
    command = [sys.executable, "-m", "shoal", "run", "-n", str(count), __file__, *sys.argv[1:]]
    # DeepSpeed compiles its shared-memory all-reduce with the ninja beside this Python.
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    variables = os.environ | {"PATH": path, "DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(count)}
    print(f"{part} on {count}", file=sys.stderr)
    result = subprocess.run(
        [*command, "--part", part, "--folder", folder],
        env=variables,
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr[-4000:])
    return json.loads(Path(folder, "seconds.json").read_text())


def report(seconds):
    medians = {key.split("|")[0]: statistics.median(times) for key, times in seconds.items()}
    print("\n| | s | rounds | ratio | to |\n|---|---|---|---|---|")
    for key, times in seconds.items():
        name, baseline = key.split("|")
        ratio = f"{medians[name] / medians[baseline]:.2f} | {baseline}" if name != baseline else "|"
        print(
            f"| {name} | {medians[name]:#.3g} | {min(times):#.3g} to {max(times):#.3g} | {ratio} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--ranks", type=int, default=2, help="how many save")
    parser.add_argument("--load-on", type=int, nargs="*", default=[1, 3])
    parser.add_argument("--placement", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", type=Path, help="on the disk to measure", default=Path())
    parser.add_argument("--part", choices=["saves", "loads"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.part:
        dist.init_process_group("gloo")
        (time_saves if options.part == "saves" else time_loads)(options, clock := Clock())
        if dist.get_rank() == 0:
            (options.folder / "seconds.json").write_text(json.dumps(clock.seconds))
        dist.destroy_process_group()
        return
    with tempfile.TemporaryDirectory(prefix="checkpoints-", dir=options.folder) as folder:
        seconds = run_ranks(options.ranks, "saves", folder)
        for count in options.load_on:
            seconds |= run_ranks(count, "loads", folder)
    report(seconds)


if __name__ == "__main__":
    main()
