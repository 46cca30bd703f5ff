"""Lets an adopted script start its own ranks, as with `torch.multiprocessing.spawn`.

It is launched as a job of one rank, whose variables and store its processes must not inherit.
"""

import functools
import os
from collections.abc import Callable
from multiprocessing import spawn
from multiprocessing.process import BaseProcess
from typing import Any

import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessContext

from shoal.comm import stores
from shoal.comm.hosts import unique_store
from shoal.job import job
from shoal.system.interfaces import LOOPBACK, listen

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


class _Children:
    may_be_ranks = False


def leave_launcher() -> None:
    """If this is a job's only rank, any store will be the script's, at a port that is free."""
    if os.environ.get("WORLD_SIZE") == "1" and os.environ.pop(_AGENT_STORE, ""):
        with listen(LOOPBACK, 0) as listener:
            os.environ["MASTER_PORT"] = str(listener.getsockname()[1])
        os.register_at_fork(before=_note_child, after_in_child=_forget_rank)
        for kind in (BaseProcess, ProcessContext):
            kind.join = _before_join(kind.join)  # type: ignore[method-assign]


def install_in_spawned(install: Callable[[], None]) -> None:
    """A spawned process unpickles its preparation data before it imports the script."""

    class Adoption:
        def __reduce__(self) -> tuple[Any, ...]:
            return _start_spawned, (install, _note_child())

    stock = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: stock(name) | {"shoal": Adoption()}


def has_own_ranks() -> bool:
    return job.state(_Children).may_be_ranks


def add_store(arguments: dict[str, Any]) -> None:
    """Completes those of `init_process_group`. Torch's own store would be open to the network."""
    if _AGENT_STORE not in os.environ and arguments.get("store") is None:
        timeout = (arguments.get("timeout") or dist.default_pg_timeout).total_seconds()
        place = arguments.get("rank", -1), arguments.get("world_size", -1)
        url = arguments.pop("init_method", None) or "env://"
        store, rank, size = stores.rendezvous(timeout, url, *place)
        arguments.update(
            store=unique_store(store, "script", rank, size), rank=rank, world_size=size
        )


def _before_join(join: Callable[..., Any]) -> Callable[..., Any]:
    """The script's own process may be a rank too, for which the others would wait as they exit."""
    launched = os.getpid()

    @functools.wraps(join)
    def joining(child: Any, *args: Any, **kwargs: Any) -> Any:
        rpc = job.control.rpc if job.control and os.getpid() == launched else None
        if rpc and not getattr(child, "daemon", False):
            rpc.let_others_exit()
        return join(child, *args, **kwargs)

    return joining


def _may_start_ranks() -> bool:
    return _AGENT_STORE not in os.environ and not dist.is_initialized()


def _note_child() -> bool:
    job.state(_Children).may_be_ranks |= _may_start_ranks()
    return _may_start_ranks()


def _start_spawned(install: Callable[[], None], may_be_rank: bool) -> None:
    if may_be_rank:
        _forget_rank()
    install()


def _forget_rank() -> None:
    if _may_start_ranks() and os.environ.get("WORLD_SIZE") == "1":
        for name, value in _ONLY_RANK.items():
            if os.environ.get(name) == value:
                del os.environ[name]
