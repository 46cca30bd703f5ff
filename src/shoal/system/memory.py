"""The memory that this process can still allocate."""

from pathlib import Path

from shoal._utils.formatting import describe_bytes, describe_needs
from shoal.errors import ConfigError
from shoal.system.cgroups import limiting_folders, read

_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the minimum of what the host and each cgroup have left."""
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


def require_memory(needs: dict[str, int], advice: str, freed: int = 0) -> None:
    """Raises if `needs`, in bytes by purpose, exceed the available memory plus `freed`."""
    total, available = sum(needs.values()), available_memory() + freed
    if total > available:
        raise ConfigError(
            f"The model is too large for this host. {describe_needs(needs)}, and "
            f"{describe_bytes(available)} is available. {advice}"
        )


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines}
