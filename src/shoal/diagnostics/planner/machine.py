"""Describes this host as a cluster."""

import time
from collections.abc import Callable
from dataclasses import replace

import torch

from shoal.diagnostics.planner.cluster import Cluster
from shoal.kernels import ops
from shoal.system import devices
from shoal.system.memory import available_memory

_REPEATS = 7


def describe_machine(ranks: int) -> Cluster:
    """With this host's memory and typical speeds, so that no choice depends on a timing."""
    host = Cluster(
        on_gpu=False,
        devices_per_host=ranks,
        host_memory=available_memory(),
        compute=200e9,
        memory_bandwidth=20e9,
        network=1e9,
    )
    if not (kind := devices.accelerator()):
        return host
    sharing = -(-ranks // devices.count())
    memory = min(_capacity(torch.device(kind, n)) for n in range(min(ranks, devices.count())))
    speeds = {"compute": 400e12, "memory_bandwidth": 2e12, "link": 100e9, "network": 12e9}
    return replace(host, on_gpu=True, memory=memory / sharing, **speeds)  # type: ignore[arg-type]


def measure_machine(ranks: int, dtype: torch.dtype) -> Cluster:
    """On the CPU it times all cores together, and gives each rank its share."""
    cluster = describe_machine(ranks)
    device = devices.select("auto", 0)
    is_large = device.type == "cuda"  # Smaller work would not fill such a device.
    rows, width = (8192, 8192) if is_large else (512, 1536)
    x, weight = (torch.ones(n, width, dtype=dtype, device=device) for n in (rows, width))
    words, others = (torch.ones(1 << (26 if is_large else 24), device=device) for _ in range(2))

    def seconds(function: Callable[[], torch.Tensor]) -> float:
        times = []
        for _ in range(_REPEATS):
            started = time.perf_counter()
            with torch.no_grad():
                function().view(-1)[0].item()
            times.append(time.perf_counter() - started)
        return min(times)

    sharing = -(-ranks // devices.count()) if cluster.on_gpu else ranks
    product = seconds(lambda: x @ weight.T if cluster.on_gpu else ops.matmul(x, weight.T, None))
    cluster = replace(
        cluster,
        compute=2 * rows * width * width / product / sharing,
        memory_bandwidth=3 * words.nbytes / seconds(lambda: words.add_(others)) / sharing,
    )
    if not cluster.on_gpu:
        return cluster
    on_host = devices.host_buffer(words.shape, words.dtype, device)
    cluster = replace(cluster, host_link=words.nbytes / seconds(lambda: words.copy_(on_host)))
    if min(ranks, devices.count()) == 1:
        return cluster
    remote = words.to(torch.device(device.type, 1))
    return replace(cluster, link=words.nbytes / seconds(lambda: words.copy_(remote)))


def _capacity(device: torch.device) -> int:
    """Its properties need no context, which would take the memory of a rank."""
    describe = getattr(torch.get_device_module(device), "get_device_properties", None)
    total = describe and getattr(describe(device), "total_memory", None)
    return total or devices.free_memory(device) or available_memory()
