"""The cores and memory that Linux gives this process. `root` holds /proc and /sys."""

from pathlib import Path

from shoal._utils.kernel_files import read
from shoal.system.platform.cgroups import limiting_folders

_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def cores_by_node(cpus: set[int], root: Path) -> list[list[tuple[int, ...]]]:
    """Groups logical CPUs by physical core, and those by NUMA node."""
    system = root / "sys/devices/system"
    node_of = {
        cpu: int(folder.name.removeprefix("node"))
        for folder in system.glob("node/node[0-9]*")
        for cpu in _parse_list(read(folder / "cpulist"))
    }
    nodes: dict[int, set[tuple[int, ...]]] = {}
    for cpu in cpus:
        siblings = _parse_list(read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        nodes.setdefault(node_of.get(cpu, 0), set()).add(tuple(sorted({cpu} | siblings & cpus)))
    return [sorted(nodes[node]) for node in sorted(nodes)]


def cpu_quota(root: Path) -> float | None:
    """In cores."""
    quotas = []
    for folder in limiting_folders("cpu", root):
        allowed, period = read(folder / "cpu.max").split() or (
            read(folder / "cpu.cfs_quota_us"),
            read(folder / "cpu.cfs_period_us"),
        )
        if allowed.isdigit():
            quotas.append(int(allowed) / int(period))
    return min(quotas, default=None)


def available_memory(root: Path) -> int:
    """In bytes."""
    host = _fields(root / "proc/meminfo")
    free = [(host["MemAvailable"] + host.get("SwapFree", 0)) * 1024]
    for folder in limiting_folders("memory", root):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit, usage = read(folder / limit_file), read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                counts = _fields(folder / "memory.stat")
                cache = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                free.append(int(limit) - int(usage) + cache)
    return max(min(free), 0)


def _parse_list(text: str) -> set[int]:
    """Parses the kernel's CPU lists, such as "0-3,8"."""
    spans = [part.split("-") for part in text.split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines}
