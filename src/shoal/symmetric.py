"""Symmetric memory: a tensor on every rank of a host, which the others read and write directly.

The model is NVSHMEM's. Transfers are one-sided, and signals and barriers order them.
"""

import math
import os
from collections.abc import Sequence
from typing import Any, Protocol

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
_PAGE = 4096


def empty(
    shape: int | Sequence[int],
    dtype: torch.dtype = torch.float32,
    group: dist.ProcessGroup | None = None,
    *,
    device: torch.device | str = "cpu",
) -> "SymmetricTensor":
    """Allocates a tensor on each rank of `group`. All of them call it, with the same arguments."""
    if not dist.is_initialized():
        raise ConfigError('Symmetric memory needs a job: call dist.init_process_group("shoal").')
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
    with group.endpoint.allocating:
        return SymmetricTensor(_HostMemory(shape, dtype, group), group)


class SymmetricTensor:
    """What `empty` returns. Ranks are numbered within its group."""

    def __init__(self, memory: "_Memory", group: dist.ProcessGroup) -> None:
        self._memory, self._size = memory, group.size()
        self._local = memory.tensors[group.rank()]

    @property
    def local(self) -> Tensor:
        """This rank's tensor."""
        return self._local

    def peer(self, rank: int) -> Tensor:
        """Another rank's tensor itself, not a copy."""
        return self._memory.tensors[self._checked(rank)]

    def put(self, rank: int, source: Tensor, index: Any = ...) -> None:
        """Copies `source` into `peer(rank)[index]`."""
        self.peer(rank)[index] = source.detach()

    def get(self, rank: int, index: Any = ...) -> Tensor:
        """A copy of `peer(rank)[index]`."""
        return self.peer(rank)[index].clone()

    def put_signal(
        self, rank: int, source: Tensor | None = None, index: Any = ..., *, channel: int = 0
    ) -> None:
        """Does `put`, if there is a `source`, and then sends `rank` a signal."""
        self._checked(rank, channel)
        if source is not None:
            self.put(rank, source, index)
        self._memory.signal(rank, channel)

    def wait_signal(self, rank: int, *, channel: int = 0) -> None:
        """Takes the next signal from `rank`. All that it wrote before sending it is then seen."""
        self._memory.wait_signal(self._checked(rank, channel), channel)

    def fetch_add(self, rank: int, index: Any, value: float) -> float:
        """Adds to the one element `peer(rank)[index]` atomically, and returns its old value."""
        return _native.fetch_add(*self._atomic(rank, index, value))

    def compare_swap(self, rank: int, index: Any, expected: float, value: float) -> float:
        """Atomically sets that element to `value` if it is `expected`. Returns its old value."""
        return _native.compare_swap(*self._atomic(rank, index, expected, value))

    def barrier(self) -> None:
        """Waits for all ranks of the group. All that they wrote before is then seen."""
        self._memory.barrier()

    def _checked(self, rank: int, channel: int = 0) -> int:
        if not 0 <= rank < self._size:
            raise ShoalError(f"There is no rank {rank}: the group has 0 to {self._size - 1}.")
        if not 0 <= channel < _native.CHANNELS:
            raise ShoalError(f"There is no channel {channel}: use 0 to {_native.CHANNELS - 1}.")
        return rank

    def _atomic(self, rank: int, index: Any, *values: float) -> tuple[Any, ...]:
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
                    raise ShoalError(f"{number!r} is no {dtype_name(tensor.dtype)}.")
        convert = float if tensor.is_floating_point() else int
        return element_of(tensor.dtype), element.data_ptr(), *map(convert, numbers)


class _Memory(Protocol):
    tensors: list[Tensor]

    def signal(self, rank: int, channel: int) -> None: ...
    def wait_signal(self, rank: int, channel: int) -> None: ...
    def barrier(self) -> None: ...


class _HostMemory:
    def __init__(self, shape: torch.Size, dtype: torch.dtype, group: Group) -> None:
        self._group, self._endpoint = group, group.endpoint
        host, size = self._endpoint.host, group.size()
        if len(host.hosts) > 1:
            ours = describe_ranks(host.names[rank] for rank in host.ranks)
            raise ConfigError(
                f"Symmetric memory needs all ranks on one host, and this one has only {ours}. Make "
                "a group for each host with dist.new_group()."
            )
        pattern = torch.empty((), dtype=dtype, device="cpu").expand(shape)
        agreement = self._endpoint.launch(Kind.SYMMETRIC_EMPTY, [pattern], [], None)
        assert agreement
        agreement.wait()

        # Each rank's part begins on a page of its own, and that rank allocates it on its NUMA node.
        unit = _native.HUGE_PAGE if pattern.nbytes >= _native.HUGE_PAGE // 2 else _PAGE
        start, stride = (
            math.ceil(count / unit) * unit
            for count in (_native.Region.signal_bytes(size), pattern.nbytes)
        )
        if self._anyone(stride * size > available_memory()):
            raise _too_large(stride * size)
        check_segment_size(start + stride * size)
        segment = host.new_segment(start + stride * size)
        if self._anyone(not _commit(segment, start + stride * host.rank, stride, unit)):
            raise _too_large(stride * size)
        self._region = _native.Region(segment, self._endpoint.native, os.fstat(segment.fd).st_ino)
        self.tensors = [
            torch.frombuffer(self._region, dtype=dtype, count=shape.numel(), offset=offset)
            .view(shape)
            .detach()
            if shape.numel()
            else pattern.clone()
            for offset in (start + stride * rank for rank in range(size))
        ]

    def signal(self, rank: int, channel: int) -> None:
        self._endpoint.explaining(self._region.signal, rank, channel)

    def wait_signal(self, rank: int, channel: int) -> None:
        endpoint = self._endpoint
        call = endpoint.maker.make(Kind.WAIT_SIGNAL, [], [], None, None, None, rank, channel)
        assert call
        endpoint.explaining(endpoint.native.log, call)
        endpoint.explaining(self._region.wait_signal, rank, channel, call.timeout)

    def barrier(self) -> None:
        dist.barrier(self._group)

    def _anyone(self, condition: bool) -> bool:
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
        self._handle = library.rendezvous(local, group)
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


def _commit(segment: _native.Segment, offset: int, size: int, unit: int) -> bool:
    try:
        if unit == _PAGE:
            segment.commit(offset, size)
        else:
            for page in range(offset, offset + size, unit):
                segment.commit_huge_page(page)
    except OSError:
        return False
    return True


def _too_large(size: int) -> ConfigError:
    return ConfigError(
        f"The host has too little memory for {describe_bytes(size)} of symmetric tensors. Free "
        "some, or ask for less."
    )
