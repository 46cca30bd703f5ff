"""The interfaces of torch's DDP and FSDP2, over Shoal's engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shoal.compat.torch._ddp import DistributedDataParallel

if TYPE_CHECKING:
    from shoal.compat.torch._fsdp import fully_shard

__all__ = ["DistributedDataParallel", "fully_shard"]


def __getattr__(name: str) -> Any:
    # Torch takes a second to import FSDP.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}._fsdp"), name)
