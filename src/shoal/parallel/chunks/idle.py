"""Keeps the tensors that wait for backward: where they are, in host memory or in a file."""

from collections import deque
from typing import Protocol

import torch
from torch import Tensor

from shoal import _native
from shoal._utils.torch_internals import version
from shoal.config import Offload
from shoal.kernels import ops
from shoal.sharding.params.saved_tensors import modified_error
from shoal.system.scratch_files import ScratchFile
from shoal.system.transfers import HostCopy

_MOST_LEAVING = 8  # The tensors whose copies to the host may still be under way.


class Idle(Protocol):
    def prefetch(self) -> None: ...
    def fetch(self) -> Tensor: ...


class IdleTensors:
    """Those of one forward pass. Its file lasts for as long as any of them."""

    def __init__(self, offload: Offload) -> None:
        self._to_host, self._file = offload.activations is True, None
        if offload.activations == "disk" and offload.folder and torch.is_grad_enabled():
            self._file = ScratchFile(offload.folder, "activations")
        self._leaving: deque[HostCopy] = deque()

    def keep(self, tensor: Tensor) -> Idle:
        tensor = tensor.detach()
        if self._file:
            return _OnDisk(tensor, self._file)
        if not self._to_host or tensor.is_cpu:
            return _InPlace(tensor)
        self._leaving.append(HostCopy(tensor.clone(memory_format=torch.contiguous_format)))
        self.finish(_MOST_LEAVING)
        return _OnHost(self._leaving[-1], tensor.shape, tensor.dtype)

    def trim_heap(self) -> None:
        """Once for each block. The graph's small nodes split the gaps that tensors leave in the
        heap, which would then grow by as much as has gone to the disk.
        """
        if self._file:
            _native.release_freed_memory()

    def finish(self, but: int = 0) -> None:
        """Has the device wait for the copies to the host, except for the latest."""
        while len(self._leaving) > but:
            self._leaving.popleft().wait()


class _InPlace:
    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor, version(tensor)

    def prefetch(self) -> None:
        pass

    def fetch(self) -> Tensor:
        if version(self._tensor) != self._version:
            raise modified_error("a chunk of a block's input, or of its attention")
        return self._tensor.detach()


class _OnHost:
    def __init__(self, copy: HostCopy, shape: torch.Size, dtype: torch.dtype) -> None:
        self._copy, self._shape, self._dtype = copy, shape, dtype

    def prefetch(self) -> None:
        self._copy.prefetch()

    def fetch(self) -> Tensor:
        values = self._copy.fetch(self._dtype)
        self._copy.evict()
        return values.view(self._shape)


class _OnDisk:
    """It goes through the page cache, and a thread writes it while the next chunk runs."""

    def __init__(self, tensor: Tensor, file: ScratchFile) -> None:
        self._file, self._like, self._device = file, tensor.to("meta"), tensor.device
        self._offset = file.append(tensor.nbytes)
        file.write(_bytes_of(tensor.contiguous().cpu()), self._offset)
        file.release(self._offset, tensor.nbytes)

    def prefetch(self) -> None:
        self._file.read_ahead(self._offset, self._like.nbytes)

    def fetch(self) -> Tensor:
        values = ops.empty(torch.empty(0, dtype=self._like.dtype, device="cpu"), *self._like.shape)
        self._file.read(_bytes_of(values), self._offset)
        self._file.release(self._offset, values.nbytes)
        return values.to(self._device)


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
