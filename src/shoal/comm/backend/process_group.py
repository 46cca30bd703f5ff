"""The `ProcessGroup` of the backend. Each method translates its arguments for `Endpoint.launch`.

It subclasses `ProcessGroup`, not `Backend`, which before torch 2.14 only C++ can. A method that is
missing here would run on the Gloo backend that torch needs us to register, so the tests check that
no public call does.
"""

# Each method stands for several of torch's overloads.
# mypy: disable-error-code=override

import sys
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal._native import Kind
from shoal._utils.torch_internals import (
    c10d,
    enclosing_message_batch,
    register_backend,
    register_group,
)
from shoal.comm.backend.endpoint import Endpoint
from shoal.comm.backend.library import abort_on_failure, create_backend
from shoal.comm.backend.work import CoalescedWork
from shoal.errors import ConfigError, ShoalError
from shoal.system import devices

NAME = "shoal"
DEFAULT_TIMEOUT = timedelta(minutes=10)

Tensors = list[Tensor]
_EVENLY = ()
_ALL_REDUCE, _AllreduceOptions = Kind.ALL_REDUCE, c10d.AllreduceOptions


def register() -> None:
    built = torch.accelerator.current_accelerator()
    served = ["cpu", *([built.type] if built else [])]
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=served)


def _create(info: Any, library_options: Any) -> "Group":
    # Only the caller's locals show the other backends requested, and whether a timeout was given.
    request, defaults = sys._getframe(1).f_locals, dist.Backend.default_device_backend_map
    for device, name in getattr(request.get("backend_config"), "device_backend_map", {}).items():
        if name != NAME and (device == "cpu" or name != defaults.get(device)):
            raise ConfigError(
                f"A {NAME} group serves every device, so it cannot leave {device} to {name}. Ask "
                f'for "{NAME}" alone, which passes a GPU\'s tensors to NCCL or its like.'
            )
    has_timeout = request.get("timeout") is not dist.default_pg_timeout
    timeout = info.timeout if has_timeout else DEFAULT_TIMEOUT
    return Group(info, timeout, library_options)


class _Coalescing(threading.local):
    """The state of a coalescing block in the accelerator's library."""

    is_open = False
    messages_left = 0  # If the group itself has opened it for a batch of messages.


class Group(dist.ProcessGroup):
    def __init__(self, info: Any, timeout: timedelta, library_options: Any) -> None:
        rank, size = info.group_rank, info.group_size
        super().__init__(rank, size)  # type: ignore[call-arg]
        accelerator = devices.accelerator()
        library = devices.collective_library(accelerator)
        if library_options is not None and not library:
            raise ConfigError("pg_options are passed on to NCCL, which is not available here.")
        self._store: dist.Store = info.store
        self._coalescing = _Coalescing()
        self.before_shutdown: Callable[[], None] = lambda: None
        self.endpoint = Endpoint(info.store, rank, size, timeout.total_seconds())
        self._launch = self.endpoint.fast_path.launch

        # Tensors for which `launch` returns None go to a plain group over Gloo and the library.
        self._plain = self._library = dist.ProcessGroup(info.store, rank, size)
        self._add_backend("cpu", self.BackendType.GLOO, self.endpoint.gloo)
        if accelerator and library:
            store = self.endpoint.store
            kind, backend = create_backend(library, info, store, timeout, library_options)
            if isinstance(backend, dist.ProcessGroup):
                self._library = backend
            else:
                self._add_backend(accelerator, kind, backend)
            self.endpoint.library_device = accelerator
        if accelerator and (not library or self._library is not self._plain):
            # Torch looks for a backend of the tensor's device, even if it never calls it.
            register_backend(self, accelerator, self.BackendType.GLOO, self.endpoint.gloo)
        self.endpoint.owner = self  # If only C++ held the group, its Python object would be freed.

    def _add_backend(self, device: str, kind: Any, backend: Any) -> None:
        for group in (self, self._plain):
            register_backend(group, device, kind, backend)

    def _fallback(self, tensor: Tensor) -> Any:
        return self._library if tensor.device.type == self.endpoint.library_device else self._plain

    def _fallback_method(self, tensor: Tensor, *names: str) -> Any:
        """The fallback group's method, by the first of its names that this torch has."""
        group = self._fallback(tensor)
        return next(getattr(group, name) for name in names if hasattr(group, name))

    # Reductions

    def allreduce(self, tensors: Any, opts: Any = None, timeout: Any = None, op: Any = None) -> Any:
        # The call whose latency matters most, so its usual form skips argument parsing.
        if type(opts) is not _AllreduceOptions or type(tensors) is not list or len(tensors) != 1:
            given = opts if op is None else op
            opts = _options(_AllreduceOptions, ("op",), (given, timeout), {})
            tensors = _single(tensors)
        work = self._launch(_ALL_REDUCE, tensors, tensors, opts)
        return work or self._fallback(tensors[0]).allreduce(tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        opts, tensors = opts or c10d.AllreduceCoalescedOptions(), list(tensors)
        work = self._launch(_ALL_REDUCE, tensors, tensors, opts)
        return work or self._fallback(tensors[0]).allreduce_coalesced(tensors, opts)

    def reduce(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.ReduceOptions, ("root", "op"), args, kwargs)
        tensors = _single(tensors)
        work = self._launch(Kind.REDUCE, tensors, tensors, opts)
        return work or self._fallback(tensors[0]).reduce(tensors, opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.ReduceScatterOptions, ("op",), args, kwargs)
        outputs, inputs = _single(outputs), _by_rank(inputs)
        work = self._launch(Kind.REDUCE_SCATTER, inputs, outputs, opts)
        return work or self._fallback(outputs[0]).reduce_scatter(outputs, [inputs], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.ReduceScatterOptions()
        names = "reduce_scatter_single", "_reduce_scatter_base"
        work = self._launch(Kind.REDUCE_SCATTER, [input], [output], opts, _EVENLY)
        return work or self._fallback_method(input, *names)(output, input, opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        opts = opts or c10d.ReduceScatterOptions()
        names = "reduce_scatter_single_coalesced", "reduce_scatter_tensor_coalesced"
        work = self._launch(Kind.REDUCE_SCATTER, list(inputs), list(outputs), opts, _EVENLY)
        return work or self._fallback_method(inputs[0], *names)(outputs, inputs, opts)

    # Copies

    def broadcast(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.BroadcastOptions, ("root",), args, kwargs)
        tensors = _single(tensors)
        work = self._launch(Kind.BROADCAST, tensors, tensors, opts)
        return work or self._fallback(tensors[0]).broadcast(tensors, opts)

    def allgather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.AllgatherOptions, (), args, kwargs)
        outputs, inputs = _by_rank(outputs), _single(inputs)
        work = self._launch(Kind.ALL_GATHER, inputs, outputs, opts)
        return work or self._fallback(inputs[0]).allgather([outputs], inputs, opts)

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Any:
        opts = opts or c10d.AllgatherOptions()
        flat = [tensor for rank_outputs in outputs for tensor in rank_outputs]
        work = self._launch(Kind.ALL_GATHER, list(inputs), flat, opts)
        return work or self._fallback(inputs[0]).allgather_coalesced(outputs, inputs, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.AllgatherOptions()
        names = "all_gather_single", "_allgather_base"
        work = self._launch(Kind.ALL_GATHER, [input], [output], opts, None, _EVENLY)
        return work or self._fallback_method(input, *names)(output, input, opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Any:
        opts = opts or c10d.AllgatherOptions()
        names = "all_gather_single_coalesced", "allgather_into_tensor_coalesced"
        work = self._launch(Kind.ALL_GATHER, list(inputs), list(outputs), opts, None, _EVENLY)
        return work or self._fallback_method(inputs[0], *names)(outputs, inputs, opts)

    def gather(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.GatherOptions, ("root",), args, kwargs)
        outputs, inputs = _by_rank(outputs), _single(inputs)
        work = self._launch(Kind.GATHER, inputs, outputs, opts)
        return work or self._fallback(inputs[0]).gather([outputs] if outputs else [], inputs, opts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Any:
        opts = opts or c10d.GatherOptions()
        outputs = [output] if opts.rootRank == self.rank() else []
        work = self._launch(Kind.GATHER, [input], outputs, opts, None, _EVENLY)
        return work or self._fallback_method(input, "gather_single")(output, input, opts)

    def scatter(self, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.ScatterOptions, ("root",), args, kwargs)
        outputs, inputs = _single(outputs), _by_rank(inputs)
        work = self._launch(Kind.SCATTER, inputs, outputs, opts)
        return work or self._fallback(outputs[0]).scatter(outputs, [inputs] if inputs else [], opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.AllToAllOptions, (), args, kwargs)
        work = self._launch(Kind.ALL_TO_ALL, list(inputs), list(outputs), opts)
        return work or self._fallback(inputs[0]).alltoall(outputs, inputs, opts)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_split_sizes: Sequence[int],
        input_split_sizes: Sequence[int],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        opts = _options(c10d.AllToAllOptions, (), args, kwargs)
        splits = [list(map(int, sizes)) for sizes in (input_split_sizes, output_split_sizes)]
        work = self._launch(Kind.ALL_TO_ALL, [input], [output], opts, splits[0], splits[1])
        names = "all_to_all_single", "alltoall_base"
        return work or self._fallback_method(input, *names)(
            output, input, splits[1], splits[0], opts
        )

    # Messages and barriers

    def send(self, tensors: Tensors, dstRank: int, tag: int) -> Any:
        work = self.endpoint.launch(Kind.SEND, _single(tensors), [], None, peer=dstRank, tag=tag)
        return work or self._pass_message("send", tensors, dstRank, tag)

    def recv(self, tensors: Tensors, srcRank: int, tag: int) -> Any:
        work = self.endpoint.launch(Kind.RECV, [], _single(tensors), None, peer=srcRank, tag=tag)
        return work or self._pass_message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        work = self.endpoint.launch(Kind.RECV, [], _single(tensors), None, tag=tag)
        return work or self._fallback(tensors[0]).recv_anysource(tensors, tag)

    def _pass_message(self, name: str, tensors: Tensors, peer: int, tag: int) -> Any:
        """NCCL deadlocks if two ranks both send first, unless each coalesces its messages.

        `batch_isend_irecv` sees to that, but older versions only for torch's own class of group.
        As there, the last message then returns the one work of them all.
        """
        group, device, state = self._fallback(tensors[0]), tensors[0].device, self._coalescing
        may_open = device.type == self.endpoint.library_device and not state.is_open
        if may_open and (batch := enclosing_message_batch()):
            self._start_coalescing(device)
            state.messages_left = len(batch)
        if not state.messages_left:
            return getattr(group, name)(tensors, peer, tag)
        try:
            getattr(group, name)(tensors, peer, tag)
        except BaseException:
            self._end_coalescing(device)
            raise
        state.messages_left -= 1
        return None if state.messages_left else self._end_coalescing(device)

    def barrier(self, *args: Any, **kwargs: Any) -> Any:
        opts = _options(c10d.BarrierOptions, (), args, kwargs)
        if self.endpoint.library_device and devices.is_in_use():
            devices.synchronize(devices.current())  # NCCL's barrier also waits for the GPU.
        return self._launch(Kind.BARRIER, [], [], opts)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Every barrier is monitored, and names all the ranks that are missing."""
        self.barrier(timeout).wait()

    def _start_coalescing(self, device: torch.device) -> None:
        if device.type == self.endpoint.library_device:
            self._library._start_coalescing(device)
            self._coalescing.is_open = True
        else:
            self.endpoint.swap_batch([])

    def _end_coalescing(self, device: torch.device) -> dist.Work:
        works = self.endpoint.swap_batch(None)
        if works is None:
            self._coalescing.is_open, self._coalescing.messages_left = False, 0
            return self._library._end_coalescing(device)
        return CoalescedWork(works, self.endpoint.futures)

    # The group itself

    def getBackendName(self) -> str:
        return NAME

    def get_group_store(self) -> dist.Store:
        return self._store

    def name_with_store(self) -> str:
        """Of a group of the same ranks whose store C++ can read. A Python group's is null there."""
        return register_group(f"{self.group_name}/plain", self._plain)

    def set_timeout(self, timeout: timedelta) -> None:
        self.endpoint.builder.timeout = timeout.total_seconds()
        for group in {self._plain, self._library}:
            group.set_timeout(timeout)

    def abort(self) -> None:
        self.endpoint.abort(ShoalError("its process group was aborted"))
        self.endpoint.leave()
        for group in {self._plain, self._library}:
            group.abort()

    def watch(self, check: Callable[[], None]) -> threading.Event:
        """Aborts the accelerator's library once `check` raises, as it would not notice a death."""
        has_library = self.endpoint.library_device
        return abort_on_failure(check, self._library) if has_library else threading.Event()

    def shutdown(self) -> None:
        self.before_shutdown()
        self.endpoint.leave()
        for group in {self._plain, self._library}:
            group.shutdown()

    # The names that other versions of torch use.
    _allgather_base = all_gather_single
    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]
    alltoall_base = all_to_all_single  # type: ignore[assignment]
    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]
    recvAnysource = recv_anysource
    start_coalescing = _start_coalescing
    end_coalescing = _end_coalescing


def _options(
    kind: type, fields: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Torch's methods take an options object, or else some of its `fields` and a timeout."""
    if args and type(args[0]) is kind:
        return args[0]
    if "opts" in kwargs:
        return kwargs["opts"]
    names = (*fields, "timeout")
    given = dict(zip(names, args, strict=False)) | kwargs
    if len(args) > len(names) or not given.keys() <= set(names):
        raise TypeError(f"This call takes a {kind.__name__}, or else {', '.join(names)}.")
    options = kind()
    for name, value in given.items():
        if value is not None:
            setattr(options, {"op": "reduceOp", "root": "rootRank"}.get(name, name), value)
    return options


def _single(tensors: Tensor | Sequence[Tensor]) -> Tensors:
    if type(tensors) is not list:
        tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    if len(tensors) != 1:
        raise ShoalError(
            f"This call takes one tensor per rank, and got {len(tensors)}. For several at once, "
            "use a coalesced call."
        )
    return tensors


def _by_rank(tensors: Sequence[Any]) -> Tensors:
    """One tensor per rank. Torch nests that list in another, except in its short overloads."""
    nested = len(tensors) == 1 and not isinstance(tensors[0], Tensor)
    return list(tensors[0] if nested else tensors)
