"""The memory that this process can still allocate."""

from pathlib import Path

from shoal._utils.formatting import describe_bytes, describe_needs
from shoal.errors import ConfigError
from shoal.system import platform


def available_memory(root: Path = Path("/")) -> int:
    """In bytes: the minimum of what the host and each cgroup have left."""
    return platform.available_memory(root)


def require_memory(needs: dict[str, int], advice: str, freed: int = 0) -> None:
    """Raises if `needs`, in bytes by purpose, exceed the available memory plus `freed`."""
    total, available = sum(needs.values()), available_memory() + freed
    if total > available:
        raise ConfigError(
            f"The model is too large for this host. {describe_needs(needs)}, and "
            f"{describe_bytes(available)} is available. {advice}"
        )
