"""Trains on a GPU, and compares with plain PyTorch. It needs nothing but torch and Shoal.

    python tests/gpu_checks.py [--device cpu] [CHECK ...]
    python -m tests.gpu_checks --device sim [CHECK ...]  # On the simulated accelerator.

test_gpu.py runs it too, on the CPU where there is no GPU.
"""

import argparse
import copy
import multiprocessing
import sys
import tempfile
import time
import warnings
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import nn

import shoal
import shoal.comm
from shoal import Config, Offload
from shoal.kernels import ops, self_check
from shoal.system import devices

WIDTH, BATCH, MICRO_BATCH, STEPS = 512, 192, 64, 3
SECONDS = 400  # For one job.

# The number of ranks, all on one GPU, and their settings. None means a rank for each GPU.
CHECKS = {
    "kernels": (1, Config()),
    **{f"stage {stage}": (1, Config(stage=stage)) for stage in (0, 3)},
    "reproducible": (1, Config(reproducible=True)),
    "bf16": (1, Config(precision="bf16")),
    "fp16": (1, Config(precision="fp16")),
    "optimizer on the host": (1, Config(precision="bf16", offload=Offload(optimizer="host"))),
    "optimizer on disk": (1, Config(offload=Offload(optimizer="disk", folder="state"))),
    "weights on the host": (1, Config(offload=Offload(optimizer="host", weights=True))),
    "activations on the host": (1, Config(offload=Offload(activations=True))),
    **{f"two ranks, stage {stage}": (2, Config(stage=stage)) for stage in range(4)},
    "two ranks, reproducible": (2, Config(precision="bf16", reproducible=True)),
    "two ranks, all offloaded": (
        2,
        Config(precision="fp16", offload=Offload(optimizer="host", weights=True, activations=True)),
    ),
    "two ranks, tensor parallel": (
        2,
        Config(tensor_parallel=2, tp_plan={"blocks.*.linear": "colwise_gather_output"}),
    ),
    "two ranks, pipeline": (2, Config(pipeline_parallel=2)),
    "every GPU": (None, Config(precision="bf16")),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.linear(self.norm(hidden)).tanh()


class Model(nn.Module):
    def __init__(self, depth=24):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 1)
        self.register_buffer("shift", torch.rand(WIDTH))

    def forward(self, inputs):
        hidden = inputs + self.shift
        # So that two ranks take different routes.
        for block in self.blocks[int(inputs[0, 0] > 0) :]:
            hidden = block(hidden)
        return (self.head(hidden).float() / 10 - inputs[:, :1]).square().mean()


def make_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-3)


def train_with_torch(model, data):
    optimizer = make_optimizer(model)
    for batch in data.split(BATCH):
        for inputs in batch.split(MICRO_BATCH):
            (model(inputs) * MICRO_BATCH / BATCH).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model.cpu().state_dict()


def train_with_shoal(model, data, config):
    """The weights, and the most memory that the GPU held for them."""
    on_gpu, memory = (
        config.device != "cpu" and not config.device.startswith("mps"),
        torch.accelerator,
    )
    before = on_gpu and (memory.reset_peak_memory_stats() or memory.memory_allocated())
    engine = shoal.Engine(model, make_optimizer(model), config)
    assert model.shift.device == model.head.weight.device == engine.device
    for micro_batches in engine.batches(data, BATCH, MICRO_BATCH, shuffle=False):
        for _ in range(16):  # Until fp16's loss scale has come down far enough.
            engine.forward_backward(micro_batches, model)
            if not engine.step().skipped:
                break
    peak = on_gpu and memory.max_memory_allocated() - before
    assert engine.all_reduce(torch.ones(1, device=engine.device)).device == engine.device
    weights = engine.state_dict()
    engine.close()
    for name, value in model.state_dict().items():
        assert torch.equal(value.cpu(), weights[name].to(value.dtype)), name
    return weights, peak


def check_checkpoints(config, folder):
    """The step after a load equals the step after the save, and the CPU can load it too."""

    def start(config):
        model = Model(depth=3)
        return model, shoal.Engine(model, make_optimizer(model), config)

    def step(model, engine):
        inputs = torch.randn(MICRO_BATCH, WIDTH, device=engine.device)
        engine.forward_backward([inputs], lambda each: model(each) / 1024)
        assert not engine.step().skipped
        return engine.state_dict()

    model, engine = start(config)
    saved = step(model, engine)
    engine.save(folder, wait=False, keep=1)
    expected = step(model, engine)
    engine.close()
    model, engine = start(config)
    engine.load(folder)
    torch.testing.assert_close(step(model, engine), expected, rtol=0, atol=1e-6)
    engine.close()
    _, engine = start(Config(device="cpu"))
    engine.load(folder, weights_only=True)
    torch.testing.assert_close(engine.state_dict(), saved, rtol=0, atol=0)
    engine.close()


def check(config, folder):
    torch.manual_seed(0)
    # Stage 3 keeps tens of megabytes gathered, so a small model's weights would stay on the GPU.
    is_alone = config.device != "cpu" and dist.get_world_size() == 1
    depth = 64 if is_alone and config.offload and config.offload.weights else 24
    first, data = Model(depth), torch.randn(STEPS * BATCH, WIDTH)
    actual, peak = train_with_shoal(copy.deepcopy(first), data, config)
    device = config.device.partition(":")[0]
    expected = train_with_torch(copy.deepcopy(first).to(device), data.to(device))
    error, change = (
        torch.cat([(expected[name] - other[name]).flatten() for name in expected]).norm()
        for other in (actual, first.state_dict())
    )
    tolerance = {"auto": 1e-3, "fp16": 0.03, "bf16": 0.15}[config.precision]
    assert error < tolerance * change, f"the weights are off by {error / change:.1%} of the update"
    if peak and config.offload:
        less = replace(config.offload, weights=False) if config.offload.weights else None
        _, usual = train_with_shoal(copy.deepcopy(first), data, replace(config, offload=less))
        assert peak < usual, f"offload took {peak:,} bytes, and {usual:,} are usual"
    check_checkpoints(config, folder)


def check_kernels(device):
    for dtype in ops.DTYPES:
        reason = self_check.check(torch.device(device), dtype)
        assert reason is None, reason


def run_rank(rank, size, folder, names, device):
    warnings.filterwarnings(
        "ignore", "Offload to the host saves nothing|.* travel through the host"
    )
    if device == "sim":
        from tests.support import accelerator

        accelerator.install(devices=3)
    torch.set_num_threads(1)
    store = dist.FileStore(f"{folder}/store", size)
    dist.init_process_group("shoal", store=store, rank=rank, world_size=size)
    for name in names:
        ranks, config = CHECKS[name]
        if config.offload and config.offload.folder:
            config = replace(config, offload=replace(config.offload, folder=folder))
        where = device if device == "cpu" or ranks is None else f"{device}:0"
        config = replace(config, device=where, placement="partitioned", clip_norm=1.0, timeout=60)
        if name == "kernels":
            check_kernels(where)
        else:
            check(config, f"{folder}/saves")
        if rank == 0:
            print(f"passed: {name}", flush=True)


def run(names, device):
    """Whether they all pass. Checks with the same number of ranks share a job."""
    names = [name for name in names if name != "kernels" or device in ops.DEVICES]
    gpus = 3 if device in ("cpu", "sim") else torch.accelerator.device_count()
    passed = True
    for ranks in dict.fromkeys(CHECKS[name][0] for name in names):
        size, chosen = ranks or gpus, [name for name in names if CHECKS[name][0] == ranks]
        with tempfile.TemporaryDirectory() as folder:
            start = multiprocessing.get_context("spawn").Process
            job = [
                start(target=run_rank, args=(r, size, folder, chosen, device)) for r in range(size)
            ]
            deadline = time.monotonic() + SECONDS
            for process in job:
                process.start()
            for process in job:
                process.join(max(deadline - time.monotonic(), 0))
                passed &= process.exitcode == 0
                process.kill()
    return passed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="CHECK", help=", ".join(CHECKS))
    parser.add_argument("--device", default=devices.accelerator(), help="cuda, xpu, mps or cpu")
    options = parser.parse_args()
    if unknown := set(options.names) - set(CHECKS):
        parser.error(f"there is no check called {unknown.pop()!r}")
    if options.device not in ("cpu", "sim", devices.accelerator() or "cpu"):
        sys.exit("There is no such GPU here. --device cpu runs the same checks without one.")
    sys.exit(0 if run(options.names or list(CHECKS), options.device) else "Some checks FAILED.")
