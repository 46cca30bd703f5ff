"""One rank's end of a process group. It takes each call to the path that suits its tensors."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from shoal import _native
from shoal._native import Kind
from shoal._utils.phases import phase
from shoal._utils.torch_internals import RecordFunction, is_profiling, loopback_gloo_options
from shoal.comm import exit_hooks, transport
from shoal.comm.backend import tensors
from shoal.comm.backend.work import FINISHED, Futures, Work
from shoal.comm.hosts import Host, find_host, fresh_keys
from shoal.comm.network.transport import ManyHosts
from shoal.errors import ShoalError, describe_error

Cut = Sequence[int] | None


class Endpoint:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        store = fresh_keys(store, "groups", rank, size)
        call = "new_group()" if dist.is_initialized() else "init_process_group()"
        self.host = find_host(store, rank, size, timeout, call)
        self.native = transport.connect(self.host, timeout)
        self.maker = tensors.call_maker(rank, self.host.names)
        self.maker.timeout = timeout
        self.futures = Futures()
        self._batches: dict[int, list[dist.Work]] = {}  # Of open coalescing blocks, by thread.
        self.allocating = threading.Lock()  # Symmetric memory.
        self.nccl = False
        self.owner: object = None
        self.gloo = _connect_gloo(dist.PrefixStore("gloo", store), self.host, timeout)
        self.store = store
        self.transport: transport.Transport = (
            transport.OneHost(self.native, self.host)
            if len(self.host.hosts) == 1
            else ManyHosts(self.native, self.host, self.gloo, store, timeout)
        )
        # The garbage collector cannot see a cycle that passes through the native core.
        general = functools.partial(Endpoint.launch, weakref.proxy(self))
        self.fast_path = _native.FastPath(
            self.maker, self.native, general, FINISHED, vars(profiler)
        )
        self.fast_path.open = len(self.host.hosts) == 1
        exit_hooks.watch(self)

    def collect_in(self, batch: list[dist.Work] | None) -> list[dist.Work] | None:
        """Begins or ends a coalescing block, and returns the calls of the one before."""
        previous = self._batches.pop(threading.get_ident(), None)
        if batch is not None:
            self._batches[threading.get_ident()] = batch
        return previous

    def launch(
        self,
        kind: Kind,
        inputs: list[Tensor],
        outputs: list[Tensor],
        options: Any,
        input_cut: Cut = None,
        output_cut: Cut = None,
        peer: int | None = None,
        tag: int = 0,
    ) -> dist.Work | None:
        """Makes a call, or returns None if its tensors are for another backend.

        A call that works in place passes one list as both `inputs` and `outputs`.
        """
        rest = options, input_cut, output_cut, peer, tag
        try:
            call, afterwards = self.maker.make(kind, inputs, outputs, *rest), None
            if call is None:
                if not (stand_ins := self._stand_in(kind, inputs, outputs, options)):
                    return None
                given, taken, copy_back = stand_ins
                call, afterwards = self.maker.make(kind, given, taken, *rest), copy_back
                assert call is not None
            blocking = options is not None and not options.asyncOp
            if is_profiling():
                with RecordFunction(f"shoal:{kind.name.lower()}", inputs or outputs):
                    return self._begin(call, blocking, outputs, afterwards)
            return self._begin(call, blocking, outputs, afterwards)
        except _native.Broken:
            raise self.transport.failure() from None
        except ShoalError:
            self.collect_in(None)
            raise

    @property
    def is_busy(self) -> bool:
        return self.transport.is_busy

    def check(self) -> None:
        self.explaining(self.native.check)

    def explaining(self, function: Callable[..., None], *args: object) -> None:
        """Calls the native core, and turns what it raises into our errors."""
        try:
            function(*args)
        except _native.Broken:
            raise self.transport.failure() from None

    def abort(self, error: BaseException) -> None:
        """Tells the other ranks that this one cannot go on, and why."""
        self.native.abort(describe_error(error).encode(errors="replace"), _native.Fault.RAISED)

    def leave(self) -> None:
        exit_hooks.forget(self)
        self.owner = None
        try:
            self.transport.close()
        finally:
            self.host.close()
        self.futures.join()

    def _begin(
        self,
        call: _native.Call,
        blocking: bool,
        results: list[Tensor],
        afterwards: Callable[[], None] | None,
    ) -> dist.Work:
        if blocking:  # Even in a coalescing block, which torch leaves open if it raises.
            with phase("communication"):
                self.transport.run(call)
            if afterwards:
                afterwards()
            return FINISHED
        self.transport.start(call)
        work = Work(self.transport, self.futures, call, results, afterwards)
        if (batch := self._batches.get(threading.get_ident())) is not None:
            batch.append(work)
        return work

    def _stand_in(
        self, kind: Kind, inputs: list[Tensor], outputs: list[Tensor], options: Any
    ) -> tuple[list[Tensor], list[Tensor], Callable[[], None] | None] | None:
        """Plain CPU tensors for both lists, and what copies the results back."""
        self.check()
        in_place = inputs is outputs
        inputs = [tensors.unwrap(tensor) for tensor in inputs]
        outputs = inputs if in_place else [tensors.unwrap(tensor) for tensor in outputs]
        if any(map(self._is_for_torch, inputs + outputs)):
            return None
        copies = tensors.HostCopies()
        if in_place:
            is_root = getattr(options, "rootRank", None) == self.host.rank
            read = kind is not Kind.BROADCAST or is_root
            written = {Kind.BROADCAST: not is_root, Kind.REDUCE: is_root}.get(kind, True)
            inputs = outputs = copies.stand_in(inputs, read, written)
        else:
            inputs = copies.stand_in(inputs, read=True, written=False)
            outputs = copies.stand_in(outputs, read=False, written=True)
        return inputs, outputs, copies.copy_back()

    def _is_for_torch(self, tensor: Tensor) -> bool:
        if tensors.has_own_dispatch(tensor):
            warnings.warn(
                f"A {type(tensor).__name__} has no memory of its own, so this call goes through "
                "torch's dispatcher to Gloo or NCCL. Pass the plain tensor inside it to use Shoal.",
                stacklevel=2,
            )
            return True
        return tensor.layout != torch.strided or tensor.is_meta or (tensor.is_cuda and self.nccl)


def _connect_gloo(store: dist.Store, host: Host, timeout: float) -> dist.ProcessGroupGloo:
    rank, size, limit = host.rank, len(host.names), timedelta(seconds=timeout)
    if len(host.hosts) > 1:
        return dist.ProcessGroupGloo(store, rank, size, limit)
    # All ranks have just proved to be on one host, so nothing need listen beyond it.
    return dist.ProcessGroupGloo(store, rank, size, loopback_gloo_options(limit))
