"""Shoal trains one PyTorch model on many processes. `Engine` is the place to start."""

from typing import TYPE_CHECKING, Any

from shoal._utils.imports import import_quickly
from shoal.config import Config, DiLoCo, LoCo, Offload, ZenFlow
from shoal.errors import CheckpointError, ConfigError, MismatchError, RankFailure, ShoalError

if TYPE_CHECKING:
    from shoal.engine import Engine, Loaded, Profile, StepStats, backward, dequantize

__version__ = "0.1.0"
__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "DiLoCo",
    "Engine",
    "LoCo",
    "Loaded",
    "MismatchError",
    "Offload",
    "Profile",
    "RankFailure",
    "ShoalError",
    "StepStats",
    "ZenFlow",
    "backward",
    "dequantize",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and the command line must print its help without that wait.
    if name in __all__:
        return getattr(import_quickly("shoal.engine"), name)
    if name in ("optim", "symmetric"):
        return import_quickly(f"shoal.{name}")
    raise AttributeError(f"module 'shoal' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
