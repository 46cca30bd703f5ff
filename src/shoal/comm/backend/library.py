"""Creates and watches the groups of an accelerator's own collective library, such as NCCL."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from shoal._utils.torch_internals import backend_plugin, set_backend_timeout
from shoal.comm.network.wire import spawn
from shoal.errors import RankFailure

_WATCH_SECONDS = 0.5


def create_backend(
    name: str, info: Any, store: dist.Store, timeout: timedelta, options: Any
) -> tuple[Any, Any]:
    """Its type for torch, and the backend. A plugin may return a whole `ProcessGroup` instead.

    `info` is what torch gave for the group. None of these connects before its first call.
    """
    kind, store = dist.Backend.backend_type_map[name], dist.PrefixStore(name, store)
    rank, size = info.group_rank, info.group_size
    if built_in := getattr(dist.distributed_c10d, f"ProcessGroup{name.upper()}", None):
        options = options or built_in.Options()
        set_backend_timeout(options, timeout)
        options.group_name = info.group_id
        options.global_ranks_in_group = info.global_ranks_in_group
        return kind, built_in(store, rank, size, options)
    create, is_extended = backend_plugin(name)
    if not is_extended:
        return kind, create(store, rank, size, timeout)
    theirs = type(info)()
    theirs.store, theirs.group_rank, theirs.group_size, theirs.timeout = store, rank, size, timeout
    theirs.group_id, theirs.global_ranks_in_group = info.group_id, info.global_ranks_in_group
    return kind, create(theirs, options)


def abort_on_failure(check: Callable[[], None], group: Any) -> threading.Event:
    """Aborts the collectives that a failed rank will never join, which would hang this rank.

    Their results are then garbage. The event is set first, for whoever has read one.
    """
    aborted = threading.Event()

    def watch() -> None:
        with suppress(RankFailure):
            while True:
                time.sleep(_WATCH_SECONDS)
                check()
        aborted.set()
        group.abort()

    spawn("library", watch)
    return aborted
