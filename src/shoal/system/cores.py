"""The cores that this process may use, and their division among ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from shoal.system import platform

T = TypeVar("T")
Core = tuple[int, ...]  # The logical CPUs of one physical core.


@dataclass(frozen=True)
class Cores:
    nodes: list[list[Core]]  # By NUMA node.
    quota: float | None  # The cgroup's CPU quota, in cores.

    @property
    def usable(self) -> int:
        """How many threads can run at once, each on a physical core."""
        count = sum(map(len, self.nodes))
        return count if self.quota is None else max(1, min(count, int(self.quota)))


@dataclass(frozen=True)
class CoreShare:
    """One rank's CPUs and thread count."""

    cpus: list[int]
    threads: int


def find_cores(root: Path = Path("/"), allowed: Iterable[int] | None = None) -> Cores:
    cpus = platform.allowed_cpus() if allowed is None else set(allowed)
    return Cores(platform.cores_by_node(cpus, root), platform.cpu_quota(root))


def divide_cores(cores: Cores, ranks: int, threads: int | None = None) -> list[CoreShare]:
    """Gives each rank its own cores. Thread counts are equal, for bit-identical results."""
    all_cores = [core for node in cores.nodes for core in node]
    if ranks * (threads or 1) > len(all_cores):
        # Ranks must share cores, and the kernel balances them better than pinning does.
        return [CoreShare(_cpus(all_cores), threads or 1)] * ranks
    parts = _divide_by_node(cores.nodes, ranks)
    if min(map(len, parts)) < (threads or 1):
        parts = _split(all_cores, ranks)
    threads = threads or max(1, min(min(map(len, parts)), cores.usable // ranks))
    if cores.usable * 2 <= len(all_cores):
        # So small a quota means that the host is shared, and other jobs would pin the same cores.
        return [CoreShare(_cpus(all_cores), threads)] * ranks
    return [CoreShare(_cpus(part), threads) for part in parts]


def _divide_by_node(nodes: list[list[Core]], ranks: int) -> list[list[Core]]:
    if len(nodes) % ranks == 0:
        return [[core for node in part for core in node] for part in _split(nodes, ranks)]
    if ranks % len(nodes) == 0:
        return [part for node in nodes for part in _split(node, ranks // len(nodes))]
    # Keeping to whole nodes would leave cores idle, which costs more than remote memory does.
    return _split([core for node in nodes for core in node], ranks)


def _split(items: Sequence[T], parts: int) -> list[list[T]]:
    edges = [len(items) * part // parts for part in range(parts + 1)]
    return [list(items[edges[part] : edges[part + 1]]) for part in range(parts)]


def _cpus(cores: list[Core]) -> list[int]:
    return sorted(cpu for core in cores for cpu in core)
