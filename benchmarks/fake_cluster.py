"""Lets one process play a rank of a large job. Its peers and its device's tensors are fake.

The peers post what this rank posts, except that rank 0 posts what it did in a run of its own. So
values that depend on the rank differ, as they would. Shoal's code runs as far down as its backend's
`launch`, and it discovers the hosts in a store that the peers have filled.
"""

import math
import os
import time
import weakref
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from shoal import _native
from shoal.comm import hosts
from shoal.comm.backend import endpoint
from shoal.comm.backend.work import FINISHED
from shoal.comm.control import bootstrap, exchange
from shoal.comm.network import wire
from shoal.comm.transport import HostTransport
from shoal.sharding import context
from shoal.sharding.layout.buckets import ParameterSpec, ParamSlot
from shoal.sharding.params import resharded
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.system import devices, platform
from shoal.system.interfaces import loopback_variables

DEVICE, Kind, aten = torch.device("meta"), _native.Kind, torch.ops.aten


class Cluster:
    """It counts control rounds, and the bytes that the busiest rank would receive."""

    def __init__(self, rank, size, of_rank_0=()):
        """`rank` must be the first of its host. `of_rank_0` is what that rank has `compared`."""
        self.size, self.per_host, self.counts = size, ranks_per_host(size), Counter()
        self.compared, self._of_rank_0, self._has_rpc = [], list(of_rank_0), False
        os.environ.update(loopback_variables())
        endpoint.find_host = bootstrap.find_host = self._find_host
        endpoint.connect_gloo = self._connect_gloo
        bootstrap.connect_rpc = self._connect_rpc
        endpoint.HostTransport = lambda host, timeout: HostTransport(_alone(host), timeout)
        endpoint.MultiHostTransport = _NoTransport
        endpoint.Endpoint.launch = lambda *arguments: self._launch(*arguments[:5])
        self._add_rank_0()
        dist.init_process_group("shoal", store=dist.HashStore(), rank=rank, world_size=size)

    def _find_host(self, store, rank, size, timeout, call):
        # A smaller group is a host's ranks, or one rank of each host.
        per_host = self.per_host if size in (self.size, self.per_host) else 1
        for peer in set(range(size)) - {rank}:
            theirs, leader = hosts._Discovery(store, peer, size, 0, ""), peer - peer % per_host
            kernel = platform.boot_id() if leader == rank else str(leader)
            theirs.post_contact(kernel, "\0shoal-" + "0" * 16, "0" * 32)
            theirs.post("global rank", peer)
            theirs.post("leader", leader)

        def get(key):
            self.counts["store"] += len(value := store.get(key))
            return value

        counting = SimpleNamespace(get=get, add=store.add, append=store.append)
        self._host = hosts.find_host(counting, rank, size, timeout, call)
        return self._host

    def _connect_gloo(self, store, rank, size, timeout, is_local):
        """A rank reads every peer's address, and a leader also those of the liveness check."""
        gloo = wire.connect_gloo(own := dist.HashStore(), 0, 1, timeout, is_local)
        self.counts["store"] += len(own.get("0/0")) * (size + len(self._host.hosts))
        return gloo

    def _connect_rpc(self, control, timeout):
        """Its ring is idle, but a rank reads every peer's address for it too."""
        if not self._has_rpc:  # The real one, too, is made only once.
            self._connect_gloo(None, control.rank, control.size, timeout, is_local=False)
        self._has_rpc = True

    def _launch(self, group, kind, inputs, outputs, options):
        size = len(group.host.global_ranks)
        if inputs[0].is_meta:
            whole = max(sum(each.nbytes for each in side) for side in (inputs, outputs))
            self.counts["device"] += whole * (size - 1) // size * (1 + (kind is Kind.ALL_REDUCE))
            return FINISHED
        self.counts["rounds"] += 1
        if kind is Kind.ALL_GATHER:
            for output in outputs:
                output.copy_(inputs[0][: len(output)])
            self.counts["control"] += sum(each.nbytes for each in outputs)
        else:
            inputs[0].mul_(1 if options.reduceOp == dist.ReduceOp.MAX else size)
            levels = math.ceil(math.log2(len(group.host.hosts))) + 1  # Of the tree, and the host.
            self.counts["control"] += inputs[0].nbytes * levels
        return FINISHED

    def _add_rank_0(self):
        compare, wait, theirs = exchange.Comparison.__init__, exchange.AllGather.wait, {}

        def comparing(comparison, launch, *ours):
            self.compared.append(ours)
            first = self._of_rank_0.pop(0) if self._of_rank_0 else ours
            theirs.update(zip(ours, first, strict=True))
            compare(comparison, lambda _: None, *first)
            words = comparison._words
            compare(comparison, launch, *ours)
            torch.maximum(words, comparison._words, out=comparison._words)

        def gathering(gather):
            self.counts["control"] += len(first := theirs[gather._message])
            return [exchange.decode(first), *wait(gather)[1:]]

        exchange.Comparison.__init__, exchange.AllGather.wait = comparing, gathering


class FakeDevice(TorchDispatchMode):
    """Trains on `meta`, and tracks memory and the time in operators.

    Copies to the host read as 1 if they are floats, such as losses, and as 0 if they are checksums.
    """

    def __init__(self, rank):
        super().__init__()
        self.held = self.peak = self.operators = 0
        self.seconds, self._storages = 0.0, set()
        torch._C._DisableTorchDispatch = nullcontext  # The engine's own operators count too.
        ParamSlot.with_own_storage = _with_own_storage
        # It is on `meta` in a real job too, and takes no memory.
        ParameterSpec.like.func = _disable_current_modes()(ParameterSpec.like.func)
        resharded.replace_data = lambda parameter, data: setattr(parameter, "data", data)
        context._choose_device = lambda *_: DEVICE
        torch.is_autocast_enabled = lambda *_: False  # It does not know this device.
        devices.identity, devices.free_memory = lambda _: str(rank), lambda _: None
        BucketWeights._read_initial = lambda stored, source, dtype: torch.empty(
            len(stored._updated), dtype=dtype, device=DEVICE
        )

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        start, kwargs = time.process_time(), kwargs or {}
        result = self._run(function, args, kwargs)
        if not (function.is_view or function._schema.is_mutable):
            for tensor in tree_leaves(result):
                if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                    self._track(tensor.untyped_storage())
        self.operators += 1
        self.seconds += time.process_time() - start
        return result

    def _run(self, function, args, kwargs):
        if function is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            return args[0].fill_(args[1].is_floating_point())
        if args and isinstance(args[0], torch.Tensor) and args[0].is_meta:
            if function is aten._local_scalar_dense.default:
                return torch.ones((), dtype=args[0].dtype).item()
            if function is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
                return torch.full_like(args[0], args[0].is_floating_point(), **kwargs)
            if function is aten.is_set_to.default:
                return True
            if function in (aten._fused_adam_.default, aten._fused_adamw_.default):
                return None
        return function(*args, **kwargs)

    def _track(self, storage):
        if id(storage) not in self._storages:
            self._storages.add(id(storage))
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def _free(self, key, size):
        self._storages.remove(key)
        self.held -= size


class _NoTransport:
    is_busy = False

    def __init__(self, *_):
        self.collectives = SimpleNamespace()

    def close(self):
        pass


def ranks_per_host(size):
    return min(8, size // 2)


def _with_own_storage(slot, full):
    """A storage on `meta` cannot be sliced."""
    storage = torch.UntypedStorage(slot.spec.size * full.itemsize, device=DEVICE)
    storage.whole = full  # A real slice keeps it alive too.
    return full.new_empty(0).set_(storage, 0, slot.spec.shape, slot.spec.strides)


def _alone(host):
    return replace(host, rank=0, hosts=[[0]], global_ranks=[0])
