"""How much more memory this process may take."""

from pathlib import Path

from shoal._utils.formatting import describe_bytes, describe_needs
from shoal.errors import ConfigError
from shoal.system.cgroups import limiting_folders, read

_CGROUP_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the least of what the host and each control group have left."""
    host = _fields(root / "proc/meminfo")
    room = [(host["MemAvailable"] + host.get("SwapFree", 0)) * 1024]
    for folder in limiting_folders("memory", root):
        for limit_file, usage_file, prefix in _CGROUP_FILES:
            limit, usage = read(folder / limit_file), read(folder / usage_file)
            if limit.isdigit() and usage.isdigit():
                counts = _fields(folder / "memory.stat")
                cache = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                room.append(int(limit) - int(usage) + cache)
    return max(min(room), 0)


def require_memory(needs: dict[str, int], advice: str, freed: int = 0) -> None:
    """Refuses `needs`, bytes by purpose, if they exceed what is available and will be `freed`."""
    total, available = sum(needs.values()), available_memory() + freed
    if total > available:
        raise ConfigError(
            f"The model is too large for this host. {describe_needs(needs)}, and "
            f"{describe_bytes(available)} is available. {advice}"
        )


def _fields(path: Path) -> dict[str, int]:
    lines = (line.split() for line in read(path).splitlines())
    return {words[0].rstrip(":"): int(words[1]) for words in lines}
