"""`init_distributed`. Names that this module does not define come from `torch.distributed`."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal.comm import stores
from shoal.comm.backend import process_group
from shoal.comm.control import bootstrap
from shoal.comm.hosts import unique_store
from shoal.compat.deepspeed._unsupported import unsupported_message
from shoal.compat.deepspeed.config.translation import default_timeout
from shoal.errors import ConfigError
from shoal.job import job

_RENAMED = {"all_gather_base": "all_gather_into_tensor"}


class _Timeout:
    seconds: float | None = None  # What `init_distributed` was given.


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """`dist_backend` is ignored, as Shoal's backend takes the tensors of every device."""
    if timeout is not None:
        job.state(_Timeout).seconds = timeout.total_seconds()
    if not dist.is_initialized():
        if dist_init_required is False:
            raise ConfigError("dist_init_required is False, and there is no process group yet.")
        if distributed_port != 29500:
            os.environ.setdefault("MASTER_PORT", str(distributed_port))
        if init_method or max(rank, world_size) >= 0:
            limit = timedelta(seconds=timeout_seconds())
            store, rank, world_size = stores.rendezvous(
                timeout_seconds(), init_method or "env://", rank, world_size
            )
            store = unique_store(store, "deepspeed", rank, world_size)
            dist.init_process_group(process_group.NAME, None, limit, world_size, rank, store)
    control = bootstrap.join(timeout_seconds())
    os.environ.setdefault("RANK", str(control.rank))
    os.environ.setdefault("WORLD_SIZE", str(control.size))
    os.environ.setdefault("LOCAL_RANK", str(control.host.local_rank))


def timeout_seconds() -> float:
    return job.state(_Timeout).seconds or default_timeout()


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def get_world_group() -> Any:
    return dist.group.WORLD


def __getattr__(name: str) -> Any:
    for module in (dist, dist.distributed_c10d):
        if not name.startswith("_") and hasattr(module, _RENAMED.get(name, name)):
            return getattr(module, _RENAMED.get(name, name))
    raise AttributeError(unsupported_message(f"{__name__}.{name}"))
