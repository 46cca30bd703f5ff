"""Sums and norms of flat tensors, by our kernels on the CPU and NVIDIA GPUs, or else by torch's."""

import importlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal.job import job
from shoal.optim.wrapper import NATIVE_DTYPES

NATIVE_DEVICES = {"cpu"}  # Tests empty it, to run on the CPU what a GPU runs.


class _GpuKernels:
    module: Any = None


def use_gpu_kernels() -> None:
    """From now on. All ranks must agree, or their copies of a weight would differ."""
    job.state(_GpuKernels).module = importlib.import_module("shoal.optim.gpu_kernels")


def find_gpu_kernels(device: torch.device) -> Any:
    """The module `gpu_kernels`, if it serves this device, or else None."""
    return job.state(_GpuKernels).module if device.type == "cuda" else None


def runs_natively(device: torch.device) -> bool:
    return device.type in NATIVE_DEVICES


def is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu and "cpu" in NATIVE_DEVICES


def accumulate(
    total: Tensor, values: Tensor, scale: float, fresh: bool, factor: Tensor | None = None
) -> None:
    """Adds `scale` times `values` to `total`, or to zeros if `fresh`, in the total's dtype.

    A `factor` is one more, on an accelerator. If it is zero, not even a NaN is added.
    """
    if kernels := find_gpu_kernels(total.device):
        kernels.accumulate(total, values, scale, factor, fresh)
    elif factor is not None:
        # With a dimension, it decides the product's dtype.
        factor = (scale * factor).to(total.dtype).view([1] * total.ndim)
        values = values.where(factor != 0, 0)
        torch.mul(values, factor, out=total) if fresh else total.addcmul_(values, factor)
    elif is_native(total):
        addresses, threads = (total.data_ptr(), values.data_ptr()), torch.get_num_threads()
        dtype = NATIVE_DTYPES[values.dtype]
        _native.accumulate(dtype, *addresses, scale, fresh, total.numel(), threads)
    elif not fresh:
        total.add_(values, alpha=scale)
    elif scale == 1:
        total.copy_(values)
    else:
        total.copy_(values).mul_(scale)


def square_blocks(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Writes the sums of squares of each first tensor's norm blocks into the second."""
    if pairs and (kernels := find_gpu_kernels(pairs[0][0].device)):
        kernels.square_blocks(pairs)
    else:
        for pair in pairs:
            _square_blocks(*pair)


def _square_blocks(total: Tensor, squares: Tensor) -> None:
    """It allocates nothing of the size of `total`."""
    if is_native(total):
        addresses, threads = (total.data_ptr(), squares.data_ptr()), torch.get_num_threads()
        _native.square_blocks(NATIVE_DTYPES[total.dtype], *addresses, total.numel(), threads)
        return
    full, rest = divmod(len(total), _native.NORM_BLOCK)
    if full:
        blocks = total[: full * _native.NORM_BLOCK].view(full, -1)
        squares[:full] = torch.linalg.vector_norm(blocks, dim=1)
    if rest:
        squares[full] = torch.linalg.vector_norm(total[-rest:])
    squares.square_()
