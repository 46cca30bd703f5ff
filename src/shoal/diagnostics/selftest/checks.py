"""The checks. All ranks call each, and it raises if what it sees is not what it knows is right."""

import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal.config import Config
from shoal.engine import Engine

TIMEOUT = 30.0
_LARGE = 1 << 20  # Elements, over all ranks. It is enough for the paths of large messages.
_STEPS, _BATCH = 4, 24


class Skip(Exception):
    pass


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Setting:
    rank: int
    size: int
    device: torch.device
    folder: Path  # It does not exist yet.


Check = Callable[[Setting], str | None]
Values = Callable[..., Tensor]  # A rank's known values, or those that it has for another.


def choose_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(index := int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    return torch.device("cuda", index)


def _collective(
    run: Callable[[int, int, Values], Iterator[tuple[Tensor, Tensor]]], here: Setting
) -> None:
    """`run` yields what it got, and what it should have. All sums are exact."""
    for count in (1, 1001, _LARGE // here.size + 3):
        for dtype in (torch.float32, torch.int64):
            ramp = torch.arange(count, device=here.device)

            def values(
                giver: int, taker: int = 0, ramp: Tensor = ramp, dtype: Any = dtype
            ) -> Tensor:
                return ((ramp * (giver + 3) + 17 * taker + giver) % 1009).to(dtype)

            for found, known in list(run(here.rank, here.size, values)):
                if wrong := int((found != known).sum()):
                    raise WrongResult(f"{wrong} of {known.numel()} values of {dtype} are wrong.")


def _all_reduce(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    everyones = torch.stack([values(giver) for giver in range(size)])
    dist.all_reduce(total := values(rank))
    yield total, everyones.sum(0)
    dist.all_reduce(most := values(rank), dist.ReduceOp.MAX, async_op=True).wait()
    yield most, everyones.amax(0)


def _broadcast(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    for root in (0, size - 1):
        dist.broadcast(found := values(rank), root)
        yield found, values(root)


def _all_gather(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    dist.all_gather(found := [values(size) for _ in range(size)], values(rank))
    yield torch.cat(found), torch.cat([values(giver) for giver in range(size)])


def _reduce_scatter(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    dist.reduce_scatter(found := values(size), [values(rank, taker) for taker in range(size)])
    yield found, torch.stack([values(giver, rank) for giver in range(size)]).sum(0)


def _all_to_all(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    ours = torch.cat([values(rank, taker) for taker in range(size)])
    dist.all_to_all_single(found := torch.zeros_like(ours), ours)
    yield found, torch.cat([values(giver, rank) for giver in range(size)])


def _ring(rank: int, size: int, values: Values) -> Iterator[tuple[Tensor, Tensor]]:
    if size == 1:
        raise Skip("There is only one rank.")
    found, before, after = values(size), (rank - 1) % size, (rank + 1) % size
    calls = [dist.P2POp(dist.isend, values(rank), after), dist.P2POp(dist.irecv, found, before)]
    for work in dist.batch_isend_irecv(calls):
        work.wait()
    yield found, values(before)


def _bandwidth(here: Setting) -> str:
    """Bus bandwidth, as nccl-tests define it, can be compared between numbers of ranks."""
    if here.size == 1:
        raise Skip("There is only one rank.")

    def time_all_reduce(size: int, repeats: int) -> float:
        zeros, times = torch.zeros(size // 4, device=here.device), []
        for _ in range(repeats + 1):
            started = time.perf_counter()
            dist.all_reduce(zeros)
            zeros[0].item()  # It waits for a GPU.
            times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    large = (256 if here.device.type == "cuda" else 16) << 20
    rate = large / time_all_reduce(large, 5) * 2 * (here.size - 1) / here.size
    return (
        f"all-reduce on {here.device.type}: {time_all_reduce(4, 50) * 1e6:.0f} us for 4 bytes, "
        f"{rate / 1e9:.2f} GB/s (bus) for {large >> 20} MiB"
    )


def _make(seed: int = 0) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.Tanh()) for _ in range(3)))
    # Adam would hide an error of scale.
    return model, torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def _samples() -> Tensor:
    return torch.randn(_STEPS * _BATCH, 96, generator=torch.Generator().manual_seed(1))


def _loss(model: nn.Module, batch: Tensor) -> Tensor:
    return nn.functional.mse_loss(model(batch), batch.roll(1, 1))


def _start(
    placement: Literal["auto", "partitioned"], stage: Any, seed: int = 0
) -> tuple[nn.Module, Engine]:
    model, optimizer = _make(seed)
    return model, Engine(
        model, optimizer, Config(placement=placement, stage=stage, timeout=TIMEOUT)
    )


def _train(model: nn.Module, engine: Engine, until: int) -> dict[str, Tensor]:
    batches = engine.batches(_samples(), _BATCH, 2, shuffle=False)
    while engine.step_count < until:
        for batch in next(batches):
            engine.backward(_loss(model, batch))
        engine.step()
    return engine.state_dict()


def _compare_with_torch(weights: dict[str, Tensor]) -> str:
    model, optimizer = _make()
    for batch in _samples().split(_BATCH):
        _loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    gaps = [(weights[name] - known).abs().max() for name, known in model.state_dict().items()]
    if not (gap := float(torch.stack(gaps).max())) <= 1e-4:
        raise WrongResult(f"The weights are {gap:.2g} away from those of plain PyTorch.")
    return f"within {gap:.0e} of plain PyTorch"


def _training(here: Setting) -> str:
    runs = []
    for model, engine in (_start("auto", 1), _start("partitioned", 3)):
        runs.append(_train(model, engine, _STEPS))
        engine.close()
    if here.device.type == "cpu" and not all(map(torch.equal, *(run.values() for run in runs))):
        raise WrongResult("Two layouts gave different bits.")
    _compare_with_torch(runs[0])
    return f"{_STEPS} steps in two layouts, {_compare_with_torch(runs[1])}"


def _checkpoint(here: Setting) -> str:
    model, first = _start("partitioned", 3)
    if here.rank == 0:
        here.folder.mkdir(parents=True)
    first.barrier()
    if not first.all_reduce(here.folder.is_dir(), "min"):
        first.close()
        raise Skip("Some hosts do not see the --output folder. Give one that they all share.")
    saved = _train(model, first, _STEPS // 2)
    first.save(here.folder)
    first.close()
    # At stage 0 every rank reads what all the others wrote.
    model, second = _start("partitioned", 0, seed=1)
    second.load(here.folder)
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
    "send and receive": partial(_collective, _ring),
    "bandwidth": _bandwidth,
    "training": _training,
    "checkpoint": _checkpoint,
}
