"""Sums and norms of flat, contiguous tensors: native kernels on the CPU, and torch's on a GPU."""

import torch
from torch import Tensor

from shoal import _native
from shoal.optim.wrapper import NATIVE_DTYPES

NATIVE_DEVICES = {"cpu"}  # Tests empty it, to run on the CPU what a GPU runs.


def is_native(tensor: Tensor) -> bool:
    return tensor.is_cpu and "cpu" in NATIVE_DEVICES


def accumulate(total: Tensor, values: Tensor, scale: float | Tensor, fresh: bool) -> None:
    """Adds `scale` times `values` to `total`, or to zeros if `fresh`, in the total's dtype."""
    if isinstance(scale, Tensor):
        # With a dimension, it decides the product's dtype. Zero times NaN must add nothing.
        values, scale = values.where(scale != 0, 0), scale.to(total.dtype).view([1] * total.ndim)
        torch.mul(values, scale, out=total) if fresh else total.addcmul_(values, scale)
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


def square_blocks(total: Tensor, squares: Tensor) -> None:
    """Writes each norm block's sum of squares. It allocates nothing of the size of `total`."""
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
