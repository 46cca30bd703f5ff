"""Joins the job, however this rank was started, and creates its control groups."""

import atexit
import os
import platform
import sys
import warnings
import weakref
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist

import shoal
from shoal import _native
from shoal._utils.formatting import describe_by_rank
from shoal._utils.logs import script_level
from shoal._utils.patching import patched
from shoal._utils.torch_internals import forget_group_names
from shoal.comm import exit_hooks, routes, stores
from shoal.comm.backend import process_group
from shoal.comm.control.deadlocks import DeadlockDetector
from shoal.comm.control.group import ControlGroup
from shoal.comm.control.rpc import Rpc
from shoal.comm.control.transports import NetworkControlGroup, ShmControlGroup
from shoal.comm.hosts import find_host, unique_store
from shoal.comm.network.wire import connect_gloo
from shoal.errors import ConfigError, ShoalError
from shoal.job import job
from shoal.system.interfaces import interface_towards, loopback_variables
from shoal.system.membership import find_membership
from shoal.system.schedulers import find_task


def join(timeout: float) -> ControlGroup:
    """The job's control group. Also starts torch's default process group, if the user has not."""
    if not dist.is_initialized():
        control = _start_process_group(timeout)
    elif job.control and job.control.world() is _world() and not _is_broken_and_alone(job.control):
        return job.control
    else:
        rank, size = dist.get_rank(), dist.get_world_size()
        store = unique_store(_world().get_group_store(), "control", rank, size)
        control = _form_group(store, rank, size, timeout)
    if job.control:
        exit_hooks.forget(job.control)
    exit_hooks.watch(control)
    job.control, control.world = control, weakref.ref(_world())
    return control


def dissolve() -> None:
    """Ends all groups after a failure, so that `join` can form them anew."""
    exit_hooks.abort_all(ShoalError("its group was dissolved"))
    exit_hooks.leave_all_but([])
    exit_hooks.forget_all()
    if dist.is_initialized():
        dist.destroy_process_group()
    forget_group_names()
    job.control = None


def form_subgroup(control: ControlGroup, members: list[int], timeout: float) -> ControlGroup:
    """The control group of `members`, which include this rank. They all call it."""
    if tuple(members) not in control.subgroups:
        rank, size = members.index(control.rank), len(members)
        store = unique_store(_world().get_group_store(), f"subgroup from {members[:2]}", rank, size)
        subgroup = _form_group(store, rank, size, timeout, is_subgroup=True)
        control.subgroups[tuple(members)] = subgroup
        exit_hooks.watch(subgroup)
    return control.subgroups[tuple(members)]


def connect_rpc(control: ControlGroup, timeout: float) -> Rpc | None:
    """The job's, unless it has one rank. All ranks call it."""
    if control.size > 1 and not control.rpc:
        rank, size, is_local = control.rank, control.size, len(control.host.hosts) == 1
        store = unique_store(_world().get_group_store(), "rpc", rank, size)
        gloo = connect_gloo(store, rank, size, timeout, is_local)
        control.rpc = Rpc(gloo, lambda: control.finished_calls)
        exit_hooks.serve_until_exit(control.rpc)
        control.on_failure.append(weakref.WeakMethod(control.rpc.stop))
        DeadlockDetector(control, control.rpc)
    return control.rpc


def check_peers(module: torch.nn.Module, inputs: object) -> None:
    """A forward hook, so that a rank in a long forward pass detects a failure at once."""
    # Without gradients the model stays usable: a surviving rank may want to evaluate it.
    if not torch.compiler.is_compiling() and torch.is_grad_enabled() and job.control:
        job.control.check()


def _is_broken_and_alone(control: ControlGroup) -> bool:
    """True after Ctrl-C in a notebook, for example. A single rank can just create a new group."""
    return control.size == 1 and control.is_broken()


def _form_group(
    store: dist.Store, rank: int, size: int, timeout: float, is_subgroup: bool = False
) -> ControlGroup:
    if size > 1 and not is_subgroup and "MASTER_ADDR" in os.environ:
        routes.exchange(store, os.environ["MASTER_ADDR"], rank, size, timeout)
    host = find_host(store, rank, size, timeout, "Engine()")
    master = os.environ.get("SHOAL_MASTER_ADDR", os.environ.get("MASTER_ADDR"))
    if len(host.hosts) > 1 and master and (interface := interface_towards(master)):
        # Gloo would use the host's name, which often resolves to loopback.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    control = (
        ShmControlGroup(host) if len(host.hosts) == 1 else NetworkControlGroup(host, store, timeout)
    )
    try:
        versions = control.all_gather("Engine()", "", _describe_versions(), timeout)
    except _native.Broken:
        raise control.failure("Engine()") from None
    if rank == 0 and len(set(versions)) > 1 and not is_subgroup:
        warnings.warn(
            f"The ranks run different versions:\n{describe_by_rank(versions)}\n"
            "Results may differ between them, or the job may hang. Run `shoal doctor` under the "
            "same launcher to see all that differs.",
            stacklevel=script_level(),
        )
    return control


def _describe_versions() -> str:
    versions = {
        "Shoal": shoal.__version__,
        "torch": torch.__version__,
        "Python": platform.python_version(),
    }
    if torch.version.cuda and dist.is_nccl_available():
        versions["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def _start_process_group(timeout: float) -> ControlGroup:
    store: dist.Store
    if not (own := find_membership()) and (task := find_task()):
        os.environ.update(task.torchrun_variables())
    if own:
        store, rank, size = stores.open_view(own, timeout)
    elif os.environ.get("WORLD_SIZE", "1") == "1":
        store, rank, size = dist.HashStore(), 0, 1
    else:
        try:
            store, rank, size = stores.rendezvous(timeout)
        except ValueError as error:
            raise ConfigError(
                f"WORLD_SIZE is set, but this rank cannot join a job: {error}. Start the script "
                "with `shoal run`, `torchrun` or `srun`, or unset WORLD_SIZE to train on one rank."
            ) from None
    store = unique_store(store, "control", rank, size)
    control = _form_group(store, rank, size, timeout)
    if isinstance(control, ShmControlGroup):  # One host, so only loopback is needed.
        os.environ.update(loopback_variables())
    store = dist.PrefixStore("group", store)
    limit = timedelta(seconds=timeout)
    # Torch wraps the exception hook each time, with the rank that it has then.
    with patched(sys, excepthook=sys.excepthook) if own else nullcontext():
        dist.init_process_group(
            process_group.NAME, store=store, rank=rank, world_size=size, timeout=limit
        )
    atexit.register(_end_process_group, weakref.ref(_world()), os.getpid())
    return control


def _end_process_group(group: weakref.ref[dist.ProcessGroup], pid: int) -> None:
    if os.getpid() == pid and dist.is_initialized() and group() is _world():
        dist.destroy_process_group()
