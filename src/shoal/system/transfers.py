"""Copies between the host and an accelerator, on side streams.

Pinned memory comes from torch's pool, which reuses a buffer only once the copies that were queued
on it have finished.
"""

import torch
from torch import Tensor

from shoal.system.devices import host_buffer, on_stream


class HostCopy:
    """A storage offloaded to the host, overlapping with computation. `fetch` copies it back."""

    def __init__(self, tensor: Tensor, stream: torch.Stream | None) -> None:
        """`stream` is for the copy, if the tensor is on a GPU."""
        self._device = tensor.device
        flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self._values = host_buffer(flat.shape, flat.dtype, flat.device)
        self._copied = None
        if stream is None:
            self._values.copy_(flat)
            return
        stream.wait_stream(torch.accelerator.current_stream(self._device))
        with on_stream(stream):
            self._values.copy_(flat, non_blocking=True)
        flat.record_stream(stream)
        self._copied = stream.record_event()

    def fetch(self, dtype: torch.dtype) -> Tensor:
        if self._copied:
            torch.accelerator.current_stream(self._device).wait_event(self._copied)
        flat = self._values.to(self._device, non_blocking=self._copied is not None)
        return flat[: len(flat) - len(flat) % dtype.itemsize].view(dtype)
