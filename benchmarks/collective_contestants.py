"""One rank of benchmarks/collectives.py."""

import json
import os
import statistics
import sys
import time
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

import shoal.symmetric

CONTESTANTS = ["Shoal", "Shoal, symmetric", "no communication", "Gloo", "Open MPI", "DeepSpeed"]
COLLECTIVES = ["all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather"]
COLLECTIVES += ["scatter", "all_to_all", "send_recv"]
TURN_SECONDS = 0.005  # Short, so that a change in the machine's load meets all alike.


def torch_call(collective, group, whole, other, part, rank, size):
    """`whole` and `other` have the stated size, and `part` one rank's share of it."""
    parts = list(whole.chunk(size)) if rank == 0 else None
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def there_and_back():
        if rank ^ 1 < size:
            for call in (dist.recv, dist.send) if rank % 2 else (dist.send, dist.recv):
                call(whole, rank ^ 1, group)

    return {
        "all_reduce": partial(dist.all_reduce, whole, group=group),
        "reduce": partial(dist.reduce, whole, 0, group=group),
        "reduce_scatter": partial(scatter, part, whole, group=group),
        "broadcast": partial(dist.broadcast, whole, 0, group=group),
        "all_gather": partial(gather, whole, part, group=group),
        "gather": partial(dist.gather, part, parts, 0, group=group),
        "scatter": partial(dist.scatter, part, parts, 0, group=group),
        "all_to_all": partial(dist.all_to_all_single, other, whole, group=group),
        "send_recv": there_and_back,
    }[collective]


def mpi_call(collective, mpi, whole, other, part, rank, size):
    """Straight to mpi4py on the same memory, with none of torch's overhead."""
    world = mpi.COMM_WORLD
    whole, other, part = ([tensor.numpy(), mpi.FLOAT] for tensor in (whole, other, part))

    def there_and_back():
        if rank ^ 1 < size:
            for call in (world.Recv, world.Send) if rank % 2 else (world.Send, world.Recv):
                call(whole, rank ^ 1)

    return {
        "all_reduce": partial(world.Allreduce, mpi.IN_PLACE, whole),
        "reduce": partial(world.Reduce, *((whole, None) if rank else (mpi.IN_PLACE, whole))),
        "reduce_scatter": partial(world.Reduce_scatter_block, whole, part),
        "broadcast": partial(world.Bcast, whole),
        "all_gather": partial(world.Allgather, part, whole),
        "gather": partial(world.Gather, part, None if rank else whole),
        "scatter": partial(world.Scatter, None if rank else whole, part),
        "all_to_all": partial(world.Alltoall, whole, other),
        "send_recv": there_and_back,
    }[collective]


def start_deepspeed(rank, size):
    os.environ |= {
        "LOCAL_SIZE": str(size),
        "MASTER_ADDR": "local",
        "MASTER_PORT": str(os.getppid()),
    }
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    ShareMemCommBuilder().load(verbose=False).initialize(size, rank)
    return torch.ops.deepspeed.inference_all_reduce_


def remove_deepspeeds_files():
    for path in Path("/dev/shm").glob(f"deepspeed_*_local_{os.getppid()}_*"):
        path.unlink(missing_ok=True)


class Race:
    def __init__(self, task):
        from mpi4py import MPI
        from torch.testing._internal.distributed import fake_pg  # noqa: F401

        self.mpi, self.task = MPI, task
        self.rank, self.size = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
        store = dist.FileStore(os.path.join(task["folder"], "store"), self.size)
        dist.init_process_group("shoal", store=store, rank=self.rank, world_size=self.size)
        backends = {"Shoal": "shoal", "no communication": "fake", "Gloo": "gloo"}
        self.groups = {name: dist.new_group(backend=backend) for name, backend in backends.items()}
        if "DeepSpeed" not in task["without"]:
            self.deepspeed = start_deepspeed(self.rank, self.size)

    def calls(self, collective, tensors, symmetric):
        shared = (self.rank, self.size)
        calls = {
            "Shoal": torch_call(collective, self.groups["Shoal"], *tensors, *shared),
            "Gloo": torch_call(collective, self.groups["Gloo"], *tensors, *shared),
            "Open MPI": mpi_call(collective, self.mpi, *tensors, *shared),
        }
        if collective == "all_reduce":
            calls["Shoal, symmetric"] = partial(
                dist.all_reduce, symmetric, group=self.groups["Shoal"]
            )
            calls["DeepSpeed"] = lambda: self.deepspeed(tensors[0])
            calls["no communication"] = partial(
                dist.all_reduce, tensors[0], group=self.groups["no communication"]
            )
        return {name: call for name, call in calls.items() if name not in self.task["without"]}

    def time(self, call, repeats):
        """Seconds per call, on the slowest rank."""
        call()  # Warms the caches, and brings the ranks into step.
        dist.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = torch.tensor((time.perf_counter() - start) / repeats)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item()

    def check(self, collective, calls, tensors, symmetric):
        """Stops the race unless all contestants compute the same."""
        outcomes = {}
        for name in [name for name in calls if name != "no communication"]:
            for tensor in (*tensors, symmetric):
                torch.arange(len(tensor), out=tensor).remainder_(1021).add_(self.rank)
            dist.barrier()
            calls[name]()
            whole = symmetric if "symmetric" in name else tensors[0]
            outcomes[name] = torch.cat([tensor[::97] for tensor in (whole, *tensors[1:])])
            defined = collective != "reduce" or self.rank == 0
            if defined and not torch.equal(outcomes[name], outcomes["Shoal"]):
                sys.exit(f"{name} and Shoal disagree on {collective}")

    def run(self, collective, size):
        count = size // 4 // self.size * self.size
        tensors = [torch.empty(count), torch.empty(count), torch.empty(count // self.size)]
        symmetric = shoal.symmetric.empty(count, group=self.groups["Shoal"]).local
        calls = self.calls(collective, tensors, symmetric)
        self.check(collective, calls, tensors, symmetric)

        for tensor in (*tensors, symmetric):
            tensor.zero_()  # So that repeated sums stay finite.
        if self.task["rewrite"] and (self.rank == 0 or collective not in ("broadcast", "scatter")):
            given = tensors[2 if "gather" in collective else 0]
            for name, call in calls.items():
                rewrite = (symmetric if "symmetric" in name else given).zero_
                calls[name] = lambda rewrite=rewrite, call=call: (rewrite(), call())
        repeats = {n: int(TURN_SECONDS / self.time(call, 3)) + 1 for n, call in calls.items()}
        names, times = list(calls), {name: [] for name in calls}
        for number in range(self.task["rounds"]):
            for name in names[number % len(names) :] + names[: number % len(names)]:
                times[name].append(self.time(calls[name], repeats[name]))
        return {name: 1e6 * statistics.median(each) for name, each in times.items()}


def main():
    task = json.loads(sys.argv[1])
    warnings.simplefilter("ignore", FutureWarning)
    try:
        race = Race(task)
        results = {
            collective: {size: race.run(collective, size) for size in task["sizes"]}
            for collective in task["collectives"]
        }
    finally:
        remove_deepspeeds_files()
    if race.rank == 0:
        Path(task["folder"], "results.json").write_text(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
