"""The self-test's checks. All ranks call each one, and it raises if its result is wrong."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.config import Config
from shoal.engine import Engine
from shoal.system import devices

TIMEOUT = 30.0
_LARGE = 1 << 20  # Elements over all ranks: enough to use the algorithms for large messages.
_STEPS, _BATCH = 4, 24


class Skip(Exception):
    """The check does not apply to this job."""


class WrongResult(Exception):
    """The check has run, and its result is not the expected one."""


@dataclass(frozen=True)
class Context:
    rank: int
    size: int
    device: torch.device
    folder: Path  # It does not exist yet.


Check = Callable[[Context], str | None]
Values = Callable[..., Tensor]  # Gives the fixed input of a source rank, for a destination rank.
Pairs = Iterator[tuple[Tensor, Tensor]]  # Actual and expected results.


def choose_device() -> torch.device:
    return devices.select("auto", int(os.environ.get("LOCAL_RANK", 0)))


def _values(count: int, dtype: Any, device: torch.device, src: int, dst: int = 0) -> Tensor:
    """Small integers, so that every sum of them is exact."""
    return ((torch.arange(count, device=device) * (src + 3) + 17 * dst + src) % 1009).to(dtype)


def _collective(run: Callable[[int, int, Values], Pairs], context: Context) -> None:
    for count in (1, 1001, _LARGE // context.size + 3):
        for dtype in (torch.float32, torch.int64):
            values = partial(_values, count, dtype, context.device)
            for actual, expected in list(run(context.rank, context.size, values)):
                if wrong := int((actual != expected).sum()):
                    raise WrongResult(f"{wrong} of {len(expected)} values of {dtype} are wrong.")


def _all_reduce(rank: int, size: int, values: Values) -> Pairs:
    inputs = torch.stack([values(src) for src in range(size)])
    dist.all_reduce(total := values(rank))
    yield total, inputs.sum(0)
    dist.all_reduce(maximum := values(rank), dist.ReduceOp.MAX, async_op=True).wait()
    yield maximum, inputs.amax(0)


def _broadcast(rank: int, size: int, values: Values) -> Pairs:
    for root in (0, size - 1):
        dist.broadcast(actual := values(rank), root)
        yield actual, values(root)


def _all_gather(rank: int, size: int, values: Values) -> Pairs:
    dist.all_gather(actual := [values(size) for _ in range(size)], values(rank))
    yield torch.cat(actual), torch.cat([values(src) for src in range(size)])


def _reduce_scatter(rank: int, size: int, values: Values) -> Pairs:
    dist.reduce_scatter(actual := values(size), [values(rank, dst) for dst in range(size)])
    yield actual, torch.stack([values(src, rank) for src in range(size)]).sum(0)


def _all_to_all(rank: int, size: int, values: Values) -> Pairs:
    sent = torch.cat([values(rank, dst) for dst in range(size)])
    dist.all_to_all_single(actual := torch.zeros_like(sent), sent)
    yield actual, torch.cat([values(src, rank) for src in range(size)])


def _send_recv(rank: int, size: int, values: Values) -> Pairs:
    if size == 1:
        raise Skip("There is only one rank.")
    actual, before, after = values(size), (rank - 1) % size, (rank + 1) % size
    calls = [dist.P2POp(dist.isend, values(rank), after), dist.P2POp(dist.irecv, actual, before)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    yield actual, values(before)


def _bandwidth(context: Context) -> str:
    """Reports bus bandwidth, as nccl-tests does, which is comparable across world sizes."""
    if context.size == 1:
        raise Skip("There is only one rank.")

    def time_all_reduce(size: int, repeats: int) -> float:
        zeros, times = torch.zeros(size // 4, device=context.device), []
        for _ in range(repeats + 1):
            started = time.perf_counter()
            dist.all_reduce(zeros)
            zeros[0].item()  # Synchronizes with the GPU.
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    large = (256 if context.device.type != "cpu" else 16) << 20
    rate = large / time_all_reduce(large, 5) * 2 * (context.size - 1) / context.size
    return (
        f"all-reduce on {context.device.type}: {time_all_reduce(4, 50) * 1e6:.0f} us for 4 bytes, "
        f"{rate / 1e9:.2f} GB/s (bus) for {large >> 20} MiB"
    )


def _make_model(seed: int = 0) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.Tanh()) for _ in range(3)))
    # SGD, since Adam would hide gradients that are scaled wrongly.
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def _samples() -> Tensor:
    return torch.randn(_STEPS * _BATCH, 96, generator=torch.Generator().manual_seed(1))


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch), batch.roll(1, 1))


def _make_engine(seed: int = 0, **options: Any) -> tuple[nn.Module, Engine]:
    model, optimizer = _make_model(seed)
    return model, Engine(model, optimizer, Config(timeout=TIMEOUT, **options))


def _train(model: nn.Module, engine: Engine, until: int) -> dict[str, Tensor]:
    batches = engine.batches(_samples(), _BATCH, 2, shuffle=False)
    while engine.step_count < until:
        for batch in next(batches):
            engine.backward(_loss(model, batch))
        engine.step()
    return engine.state_dict()


def _compare_with_torch(weights: dict[str, Tensor]) -> str:
    model, optimizer = _make_model()
    for batch in _samples().split(_BATCH):
        _loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    gaps = [(weights[name] - value).abs().max() for name, value in model.state_dict().items()]
    if not (gap := float(torch.stack(gaps).max())) <= 1e-4:  # A NaN fails too.
        raise WrongResult(f"The weights are {gap:.2g} away from those of plain PyTorch.")
    return f"within {gap:.0e} of plain PyTorch"


def _training(context: Context) -> str:
    runs = []
    for model, engine in (_make_engine(stage=1), _make_engine(placement="partitioned", stage=3)):
        runs.append(_train(model, engine, _STEPS))
        engine.close()
    if context.device.type == "cpu" and not all(map(torch.equal, *(run.values() for run in runs))):
        raise WrongResult("The weights of the two layouts are not bit-identical.")
    _compare_with_torch(runs[0])
    return f"{_STEPS} steps in two layouts, {_compare_with_torch(runs[1])}"


def _checkpoint(context: Context) -> str:
    model, first = _make_engine(placement="partitioned", stage=3)
    if context.rank == 0:
        context.folder.mkdir(parents=True)
    first.barrier()
    if not first.all_reduce(context.folder.is_dir(), "min"):
        first.close()
        raise Skip("Some hosts do not see the --output folder. Use a shared file system.")
    saved = _train(model, first, _STEPS // 2)
    first.save(context.folder)
    first.close()
    # At stage 0 every rank reads what all the others wrote.
    model, second = _make_engine(seed=1, placement="partitioned", stage=0)
    second.load(context.folder)
    if not all(map(torch.equal, second.state_dict().values(), saved.values())):
        raise WrongResult("The weights that were loaded are not those that were saved.")
    weights = _train(model, second, _STEPS)
    second.close()
    return f"saved at stage 3 and resumed at stage 0, {_compare_with_torch(weights)}"


CHECKS: dict[str, Check] = {
    "all-reduce": partial(_collective, _all_reduce),
    "broadcast": partial(_collective, _broadcast),
    "all-gather": partial(_collective, _all_gather),
    "reduce-scatter": partial(_collective, _reduce_scatter),
    "all-to-all": partial(_collective, _all_to_all),
    "send and receive": partial(_collective, _send_recv),
    "bandwidth": _bandwidth,
    "training": _training,
    "checkpoint": _checkpoint,
}
