"""Runs a function on the ranks of a shoal process group, on one host or on several."""

import ctypes
import functools
import os
import subprocess
import tempfile
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch.distributed as dist

from shoal.comm import transport
from shoal.comm.network import collectives, wire
from shoal.system import platform
from tests.support import ranks
from tests.support.namespaces import ip, make

NEVER = 1 << 62
TINY = {"slot": 256, "two_shot": 128, "ring": 1024, "eager": 64, "mapped": 1}
# Limits under which small tensors take each path.
LIMITS = {
    "default": {},
    "staged": TINY | {"direct": NEVER},
    "direct": TINY | {"direct": 16},
}
MOST_HOSTS = 3
_CLONE_NEWNET = 0x40000000


@functools.cache
def _namespaces():
    """The hosts' names, or the reason why they cannot be made."""
    if platform.NAME != "linux":
        return "to the POSIX twin, network namespaces are one host"
    try:
        return make(MOST_HOSTS)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"network namespaces need root and iproute2: {getattr(error, 'stderr', error)}"


def namespaces():
    hosts = _namespaces()
    if isinstance(hosts, str):
        pytest.skip(hosts)
    return hosts


def plug_in():
    """After a test has taken a link down."""
    for command in ("link set eth0 up", "neighbour flush all"):
        for host in namespaces():
            ip(f"-n {host} {command}")


def place(layout):
    """The host of each rank. A layout is a number of ranks, or a string such as "0011"."""
    if isinstance(layout, int):
        return [None] * layout
    return [namespaces()[int(host)] for host in layout]


def enter(host):
    if host:
        with open(f"/run/netns/{host}") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0
        os.environ["GLOO_SOCKET_IFNAME"] = "eth0"


@contextmanager
def in_group(function, layout, limits="default", timeout=60):
    """Gives a function for `ranks` to run, and the number of ranks."""
    hosts = place(layout)

    def joined(rank):
        enter(hosts[rank])
        for name, value in LIMITS[limits].items():
            setattr(transport.LIMITS, name, value)
        if limits != "default":
            wire.WINDOW, collectives.SLICED, collectives.TREE_HOSTS = 1024, 128, 2
        limit = timedelta(seconds=timeout)
        store = dist.FileStore(os.path.join(folder, "store"), len(hosts))
        dist.init_process_group(
            "shoal", store=store, rank=rank, world_size=len(hosts), timeout=limit
        )
        return function(rank)

    with tempfile.TemporaryDirectory() as folder:
        yield joined, len(hosts)


def _joining(runner):
    def run_in_group(function, layout, limits="default", timeout=60, limit=90):
        with in_group(function, layout, limits, timeout) as (joined, size):
            return runner(joined, size, limit)

    return run_in_group


run, errors, outcomes = map(_joining, (ranks.run, ranks.errors, ranks.outcomes))


def endpoint():
    return dist.group.WORLD.endpoint
