"""Streams, events, pinned memory and the other calls that differ between a GPU and the CPU.

Pinned memory comes from torch's pool, which reuses a buffer only once the copies that were queued
on it have finished.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def gpu_identity(device: torch.device) -> str:
    """The GPU's UUID, which is the same in all processes. It is empty for the CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""


def synchronize(device: torch.device) -> None:
    """Waits for the work on the device's current stream."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def synchronize_all_streams(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


def free_gpu_memory(device: torch.device) -> int:
    """In bytes, including what torch's allocator has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialized host memory, for copies to and from `device`."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def to_host(values: Tensor) -> Tensor:
    return host_buffer(values.shape, values.dtype, values.device).copy_(values)


class HostCopy:
    """A storage offloaded to the host, overlapping with computation. `fetch` copies it back."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None) -> None:
        """`stream` is for the copy, if the tensor is on a GPU."""
        self._device = tensor.device
        flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._values = host_buffer(flat.shape, flat.dtype, flat.device)
        self._copied = None
        if stream is None:
            self._values.copy_(flat)
            return
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            self._values.copy_(flat, non_blocking=True)
        flat.record_stream(stream)
        self._copied = stream.record_event()

    def fetch(self, dtype: torch.dtype) -> Tensor:
        if self._copied:
            torch.cuda.current_stream(self._device).wait_event(self._copied)
        flat = self._values.to(self._device, non_blocking=True)
        return flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)
