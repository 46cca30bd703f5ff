"""Symmetric memory: a tensor on every rank of a host, which the others read and write directly.

As in NVSHMEM, transfers are one-sided, and signals and barriers order them.
"""

import math
import mmap
import os
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shoal import _native
from shoal._native import Kind
from shoal._utils.formatting import describe_bytes, describe_ranks
from shoal._utils.torch_internals import cuda_symmetric_memory
from shoal.comm.backend.process_group import Group
from shoal.comm.backend.tensors import dtype_name, element_of
from shoal.comm.control import exchange
from shoal.errors import ConfigError, ShoalError
from shoal.system.limits import check_segment_size
from shoal.system.memory import available_memory

__all__ = ["SymmetricTensor", "empty"]

_ATOMIC_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)
_PAGE = mmap.PAGESIZE


def empty(
    shape: int | Sequence[int],
    dtype: torch.dtype = torch.float32,
    group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str = "cpu",
) -> "SymmetricTensor":
    """Allocates an uninitialized tensor on each rank of a group, which all its ranks can access.

    This is a collective call. The memory is freed when no rank has a tensor in it.

    Args:
        shape: The shape of each rank's tensor.
        dtype: The dtype of each rank's tensor.
        group: The process group, by default the whole job. For CPU memory, it must use the
            `"shoal"` backend, and all its ranks must be on one host.
        device: `"cpu"`, or a CUDA device to use torch's own symmetric memory.

    Raises:
        ConfigError: The group or the device is not supported, or the host has too little memory.
        MismatchError: The ranks passed different shapes or dtypes for CPU memory.
    """
    if not dist.is_initialized():
        raise ConfigError('Symmetric memory needs a job. Call dist.init_process_group("shoal").')
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise ConfigError("This rank is not in the group, so it must not call symmetric.empty().")
    shape = torch.Size([shape] if isinstance(shape, int) else shape)
    if any(length < 0 for length in shape):
        raise ShoalError(f"symmetric.empty() got the shape {list(shape)}, with a negative length.")
    device = torch.device(device)
    if device.type == "cuda":
        return SymmetricTensor(_CudaMemory(shape, dtype, group, device), group)
    if device.type != "cpu":
        raise ConfigError(f"There is symmetric memory for CPU and CUDA tensors, not for {device}.")
    if not isinstance(group, Group):
        raise ConfigError(
            f"Symmetric CPU memory needs a group of the shoal backend, not {group.name()}. Pass "
            'group=dist.new_group(backend="shoal").'
        )
    with group.endpoint.symmetric_lock:
        return SymmetricTensor(_HostMemory(shape, dtype, group), group)


class SymmetricTensor:
    """One tensor per rank of a group, made by `empty`. Every `rank` is a rank in that group."""

    def __init__(self, memory: "_HostMemory | _CudaMemory", group: dist.ProcessGroup) -> None:
        self._memory, self._size = memory, group.size()
        self._local = memory.tensors[group.rank()]

    @property
    def local(self) -> Tensor:
        """This rank's tensor."""
        return self._local

    def peer(self, rank: int) -> Tensor:
        """Returns the tensor of `rank`. It is that rank's memory, not a copy."""
        return self._memory.tensors[self._check_rank(rank)]

    def put(self, rank: int, source: Tensor, index: Any = ...) -> None:
        """Copies `source` into `peer(rank)[index]`."""
        self.peer(rank)[index] = source.detach()

    def get(self, rank: int, index: Any = ...) -> Tensor:
        """Returns a copy of `peer(rank)[index]`."""
        return self.peer(rank)[index].clone()

    def put_signal(
        self, rank: int, source: Tensor | None = None, index: Any = ..., *, channel: int = 0
    ) -> None:
        """Calls `put`, unless `source` is None, and then sends a signal to `rank`.

        Signals are counted separately for each sender and `channel`, which is from 0 to 15.
        """
        self._check_rank(rank, channel)
        if source is not None:
            self.put(rank, source, index)
        self._memory.signal(rank, channel)

    def wait_signal(self, rank: int, *, channel: int = 0) -> None:
        """Waits for the next signal from `rank`, whose writes before that signal are then visible.

        Raises:
            RankFailure: A rank failed, or no signal came within the group's timeout (CPU only).
        """
        self._memory.wait_signal(self._check_rank(rank, channel), channel)

    def fetch_add(self, rank: int, index: Any, value: float) -> float:
        """Atomically adds `value` to the element `peer(rank)[index]`, and returns its old value.

        Raises:
            ShoalError: The tensor is not a CPU tensor of int32, int64, float32 or float64, `index`
                does not select exactly one element, or `value` does not fit an integer dtype.
        """
        return _native.fetch_add(*self._atomic_arguments(rank, index, value))

    def compare_swap(self, rank: int, index: Any, expected: float, value: float) -> float:
        """Atomically sets the element `peer(rank)[index]` to `value` if it equals `expected`.

        It returns the element's old value, and has the same requirements as `fetch_add`.
        """
        return _native.compare_swap(*self._atomic_arguments(rank, index, expected, value))

    def barrier(self) -> None:
        """Waits for all ranks of the group, whose earlier writes are then visible."""
        self._memory.barrier()

    def _check_rank(self, rank: int, channel: int = 0) -> int:
        if not 0 <= rank < self._size:
            raise ShoalError(f"There is no rank {rank}: the group has 0 to {self._size - 1}.")
        if not 0 <= channel < _native.CHANNELS:
            raise ShoalError(f"There is no channel {channel}: use 0 to {_native.CHANNELS - 1}.")
        return rank

    def _atomic_arguments(self, rank: int, index: Any, *values: float) -> tuple[Any, ...]:
        tensor = self.peer(rank)
        if not tensor.is_cpu or tensor.dtype not in _ATOMIC_DTYPES:
            raise ShoalError(
                f"Atomics need a CPU tensor of {', '.join(map(dtype_name, _ATOMIC_DTYPES))}, and "
                f"this is a {tensor.device.type} tensor of {dtype_name(tensor.dtype)}."
            )
        element = tensor[index]
        if element.numel() != 1 or not 0 <= element.data_ptr() - tensor.data_ptr() < tensor.nbytes:
            raise ShoalError(f"An atomic needs the integer index of one element, not {index!r}.")
        numbers = [value.item() if isinstance(value, Tensor) else value for value in values]
        if not tensor.is_floating_point():
            limit = 1 << (8 * tensor.itemsize - 1)
            for number in numbers:
                if not -limit <= number < limit or number != int(number):
                    raise ShoalError(f"{number!r} is not a valid {dtype_name(tensor.dtype)}.")
        convert = float if tensor.is_floating_point() else int
        return element_of(tensor.dtype), element.data_ptr(), *map(convert, numbers)


class _HostMemory:
    def __init__(self, shape: torch.Size, dtype: torch.dtype, group: Group) -> None:
        self._group, self._endpoint = group, group.endpoint
        host, size = self._endpoint.host, group.size()
        if len(host.hosts) > 1:
            raise ConfigError(
                "Symmetric memory needs all ranks on one host, and this one has only "
                f"{describe_ranks(host.members)}. Make a group for each host with dist.new_group()."
            )
        template = torch.empty((), dtype=dtype, device="cpu").expand(shape)
        work = self._endpoint.launch(Kind.SYMMETRIC_EMPTY, [template], [], None)
        assert work
        work.wait()  # It raises if the ranks' shapes or dtypes differ.

        # Each rank's part begins on a page of its own, and that rank allocates it on its NUMA node.
        page = _native.HUGE_PAGE if template.nbytes >= _native.HUGE_PAGE // 2 else _PAGE
        start, stride = (
            math.ceil(count / page) * page
            for count in (_native.Region.signal_bytes(size), template.nbytes)
        )
        if self._on_any_rank(stride * size > available_memory()):
            raise _too_large(stride * size)
        check_segment_size(start + stride * size)
        segment = host.new_segment(start + stride * size)
        if self._on_any_rank(not _commit(segment, start + stride * host.rank, stride, page)):
            raise _too_large(stride * size)
        self._region = _native.Region(segment, self._endpoint.native, os.fstat(segment.fd).st_ino)
        self.tensors = [
            torch.frombuffer(self._region, dtype=dtype, count=shape.numel(), offset=offset)
            .view(shape)
            .detach()
            if shape.numel()
            else template.clone()
            for offset in (start + stride * rank for rank in range(size))
        ]

    def signal(self, rank: int, channel: int) -> None:
        self._endpoint.call_native(self._region.signal, rank, channel)

    def wait_signal(self, rank: int, channel: int) -> None:
        endpoint = self._endpoint
        call = endpoint.builder.build(Kind.WAIT_SIGNAL, [], [], None, None, None, rank, channel)
        assert call
        endpoint.call_native(endpoint.native.log, call)
        endpoint.call_native(self._region.wait_signal, rank, channel, call.timeout)

    def barrier(self) -> None:
        dist.barrier(self._group)

    def _on_any_rank(self, condition: bool) -> bool:
        return any(exchange.all_gather(self._group, condition))


class _CudaMemory:
    """Torch's own symmetric memory, behind the same calls."""

    def __init__(
        self, shape: torch.Size, dtype: torch.dtype, group: dist.ProcessGroup, device: torch.device
    ) -> None:
        if not torch.cuda.is_available():
            raise ConfigError('There is no CUDA device here. Use device="cpu".')
        library = cuda_symmetric_memory()
        local = library.empty(shape, dtype=dtype, device=device)
        self._handle = library.rendezvous(
            local, group.name_with_store() if isinstance(group, Group) else group
        )
        self.tensors = [
            local if rank == group.rank() else self._handle.get_buffer(rank, shape, dtype)
            for rank in range(group.size())
        ]

    def signal(self, rank: int, channel: int) -> None:
        self._handle.put_signal(rank, channel + 1)  # Torch's barrier has channel 0.

    def wait_signal(self, rank: int, channel: int) -> None:
        self._handle.wait_signal(rank, channel + 1)

    def barrier(self) -> None:
        self._handle.barrier()


def _commit(segment: _native.Segment, offset: int, size: int, page_size: int) -> bool:
    try:
        if page_size == _PAGE:
            segment.commit(offset, size)
        else:
            for page in range(offset, offset + size, page_size):
                segment.commit_huge_page(page)
    except OSError:
        return False
    return True


def _too_large(size: int) -> ConfigError:
    return ConfigError(
        f"The host has too little memory for {describe_bytes(size)} of symmetric tensors. Free "
        "some, or ask for less."
    )
