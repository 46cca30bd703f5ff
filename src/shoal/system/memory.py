"""The memory that this process can still allocate."""

from pathlib import Path

from shoal.system import platform


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the minimum of what the host and each cgroup have left."""
    return platform.available_memory(root)
