"""Host memory that a device can copy to and from at full speed.

All of it comes from torch's pool of pinned memory, which reuses a buffer only once the copies that
were queued on it have ended.
"""

from collections.abc import Sequence

import torch
from torch import Tensor


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Uninitialised memory on the host, for copies to and from `device`."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")


def to_host(values: Tensor) -> Tensor:
    return host_buffer(values.shape, values.dtype, values.device).copy_(values)


class HostCopy:
    """A storage that leaves its device beside the computation, and comes back when asked for."""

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
