"""One rank's end of a process group. It builds each call and passes it to the transport."""

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from shoal import _native
from shoal._native import Kind
from shoal._utils.phases import phase
from shoal._utils.tensors import view_key
from shoal._utils.torch_internals import (
    PROFILER_FLAG,
    RecordFunction,
    is_profiling,
)
from shoal.comm import exit_hooks
from shoal.comm.backend import tensors
from shoal.comm.backend.work import FINISHED, FutureCompleter, LocalWork, Work
from shoal.comm.hosts import find_host, unique_store
from shoal.comm.network.transport import MultiHostTransport
from shoal.comm.network.wire import connect_gloo
from shoal.comm.transport import MESSAGES, HostTransport, Transport
from shoal.comm.watch import collective_watch
from shoal.errors import ShoalError
from shoal.system import devices

# How each tensor is split among the ranks: see `Splits` in csrc/python/call_builder.h.
Splits = Sequence[int] | None
_COPIES_IF_ALONE = (
    Kind.ALL_REDUCE,
    Kind.REDUCE_SCATTER,
    Kind.BROADCAST,
    Kind.ALL_GATHER,
    Kind.ALL_TO_ALL,
)


class Endpoint:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: float) -> None:
        store = unique_store(store, "groups", rank, size)
        call = "new_group()" if dist.is_initialized() else "init_process_group()"
        self.host = find_host(store, rank, size, timeout, call)
        self.native = HostTransport(self.host, timeout)
        self.builder = _native.CallBuilder(tensors.torch_info(), rank, self.host.global_ranks)
        self.builder.timeout = timeout
        self.futures = FutureCompleter()
        self._batches: dict[int, list[dist.Work]] = {}  # Open coalescing blocks, by thread.
        self.symmetric_lock = threading.Lock()  # Held while symmetric memory is allocated.
        # The type of device whose tensors go to its own library. Others are staged on the CPU.
        self.library_device: str | None = None
        self.owner: object = None
        is_local = len(self.host.hosts) == 1
        self.gloo = connect_gloo(dist.PrefixStore("gloo", store), rank, size, timeout, is_local)
        self.store = store
        self.transport: Transport = self.native
        if len(self.host.hosts) > 1:
            self.transport = MultiHostTransport(self.native, self.gloo, store, timeout)
        # The garbage collector cannot see a cycle that passes through the native core.
        slow_path = functools.partial(Endpoint.launch, weakref.proxy(self))
        self.fast_path = _native.FastPath(
            self.builder, self.native, slow_path, FINISHED, vars(profiler), PROFILER_FLAG
        )
        self.fast_path.enabled = len(self.host.hosts) == 1
        self._watch = collective_watch()
        self._watch.add_endpoint(self)
        exit_hooks.watch(self)

    def serve_engine(self) -> None:
        """Marks a group that only the engines use."""
        if isinstance(self.transport, MultiHostTransport):
            self.transport.collectives.serves_engine = True

    def swap_batch(self, batch: list[dist.Work] | None) -> list[dist.Work] | None:
        """Begins or ends a coalescing block, and returns the calls of the previous one."""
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
        input_splits: Splits = None,
        output_splits: Splits = None,
        peer: int | None = None,
        tag: int = 0,
    ) -> dist.Work | None:
        """Runs or starts a call. Returns None if its tensors must go to Gloo or NCCL instead.

        A call that works in place passes one list as both `inputs` and `outputs`.
        """
        self._watch.notify(kind in MESSAGES)
        rest = options, input_splits, output_splits, peer, tag
        try:
            call, on_finish = self.builder.build(kind, inputs, outputs, *rest), None
            if call is None:
                if self._copy_if_alone(kind, inputs, outputs, *rest[:3]):
                    return LocalWork(outputs, self.futures)
                if not (staged := self._stage_on_cpu(kind, inputs, outputs, options)):
                    return None
                staged_inputs, staged_outputs, on_finish = staged
                call = self.builder.build(kind, staged_inputs, staged_outputs, *rest)
                assert call is not None
            blocking = options is not None and not options.asyncOp
            if is_profiling():
                with RecordFunction(f"shoal:{kind.name.lower()}", inputs or outputs):
                    return self._submit(call, blocking, outputs, on_finish)
            return self._submit(call, blocking, outputs, on_finish)
        except _native.Broken:
            raise self.transport.failure() from None
        except ShoalError:
            self.swap_batch(None)
            raise

    @property
    def is_busy(self) -> bool:
        return self.transport.is_busy

    def call_native(self, function: Callable[..., None], *args: object) -> None:
        """Calls the native core, and turns `Broken` into the error that explains it."""
        try:
            function(*args)
        except _native.Broken:
            raise self.transport.failure() from None

    def abort(self, error: BaseException) -> None:
        """Tells the other ranks that this one has failed, and why."""
        self.native.abort_with(error)

    def leave(self) -> None:
        exit_hooks.forget(self)
        self.owner = None
        try:
            self.transport.close()
        finally:
            self.host.close()
        self.futures.join()

    def _submit(
        self,
        call: _native.Call,
        blocking: bool,
        results: list[Tensor],
        on_finish: Callable[[], None] | None,
    ) -> dist.Work:
        if blocking:  # Even in a coalescing block, which torch leaves open if it raises.
            with phase("communication"):
                self.transport.run(call)
            if on_finish:
                on_finish()
            return FINISHED
        self.transport.start(call)
        work = Work(self.transport, self.futures, call, results, on_finish)
        if (batch := self._batches.get(threading.get_ident())) is not None:
            batch.append(work)
        return work

    def _copy_if_alone(
        self, kind: Kind, inputs: list[Tensor], outputs: list[Tensor], options: Any, *splits: Splits
    ) -> bool:
        """One rank on MPS would otherwise send its model through the host in each step."""
        if len(self.host.global_ranks) > 1 or kind not in _COPIES_IF_ALONE or any(splits):
            return False
        is_sum = getattr(options, "reduceOp", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
        root = getattr(options, "rootRank", 0)
        if not is_sum or root != 0 or not len(inputs) == len(outputs) == 1:
            return False
        source, target = inputs[0], outputs[0]
        for tensor in (source, target):
            if not tensors.is_on_single_stream(tensor) or self._needs_fallback(tensor):
                return False
        if (source.numel(), source.dtype) != (target.numel(), target.dtype):
            return False
        if view_key(source) != view_key(target):
            tensors.copy_back([(target, source.detach().reshape(target.shape))], None)
        return True

    def _stage_on_cpu(
        self, kind: Kind, inputs: list[Tensor], outputs: list[Tensor], options: Any
    ) -> tuple[list[Tensor], list[Tensor], Callable[[], None] | None] | None:
        """Plain CPU tensors for both lists, and a function that copies the results back."""
        self.call_native(self.native.check)
        in_place = inputs is outputs
        inputs = [tensors.unwrap(tensor) for tensor in inputs]
        outputs = inputs if in_place else [tensors.unwrap(tensor) for tensor in outputs]
        if any(map(self._needs_fallback, inputs + outputs)):
            return None
        is_root = getattr(options, "rootRank", None) == self.host.rank
        read = in_place and (kind is not Kind.BROADCAST or is_root)
        written = {Kind.BROADCAST: not is_root, Kind.REDUCE: is_root}.get(kind, True)
        cpu_outputs = [tensors.to_plain_cpu(tensor, keep_values=read) for tensor in outputs]
        cpu_inputs = cpu_outputs if in_place else [tensors.to_plain_cpu(t, True) for t in inputs]
        pairs = [(t, cpu) for t, cpu in zip(outputs, cpu_outputs, strict=True) if cpu is not t]
        if not written or not pairs:
            return cpu_inputs, cpu_outputs, None
        stream = devices.current_stream(pairs[0][0].device)
        return cpu_inputs, cpu_outputs, functools.partial(tensors.copy_back, pairs, stream)

    def _needs_fallback(self, tensor: Tensor) -> bool:
        if tensors.has_own_dispatch(tensor):
            warnings.warn(
                f"A {type(tensor).__name__} has no memory of its own, so this call goes through "
                "torch's dispatcher to Gloo or NCCL. Pass the plain tensor inside it to use Shoal.",
                stacklevel=2,
            )
            return True
        return tensor.layout != torch.strided or tensor.device.type in ("meta", self.library_device)
