"""Declares and launches kernels, so that a new batch size compiles nothing."""

import inspect
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])


def kernel(*unaligned: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, without its variants for integers that are 1 or a multiple of 16.

    Nor are there variants for the alignment of the pointers named in `unaligned`.
    """

    def declare(function: Callable[..., None]) -> Any:
        types = inspect.get_annotations(function)
        integers = [name for name, type_ in types.items() if type_ is tl.int32 or type_ is tl.int64]
        return triton.jit(function, do_not_specialize=[*integers, *unaligned])

    return declare


def device_function(function: F) -> F:
    return cast(F, triton.jit(function))


def launch(function: Any, programs: int, *args: Any, **constants: Any) -> None:
    """The grid has one axis, since CUDA limits the others to 65,535 programs.

    The compiler may fuse a product with a sum only where a kernel asks. Otherwise a value that is
    computed twice, such as a softmax's largest score, could be rounded in two ways.
    """
    constants.setdefault("enable_fp_fusion", False)
    if programs:
        with torch.cuda.device_of(args[0]):
            function[(programs,)](*args, **constants)


def strides_in_units(*tensors: Tensor) -> tuple[list[int], int]:
    """All the strides but each tensor's last, divided by a common unit, and that unit.

    A kernel multiplies them by the constant `UNIT` again, which shows the compiler that it may use
    vector loads. The unit also divides the rows' lengths, so it does not change with the tokens.
    """
    strides = [
        stride if size > 1 else 0
        for each in tensors
        for size, stride in zip(each.shape[:-1], each.stride(), strict=False)
    ]
    unit = math.gcd(8, *strides, *(each.shape[-1] for each in tensors))
    return [stride // unit for stride in strides], unit


def padded(size: int, least: int = 1) -> int:
    """The side of a tile that holds `size` elements, which must be a power of two."""
    return 1 << (max(size, least) - 1).bit_length()


def tiles(size: int, side: int) -> int:
    return -(-size // side)


def dot_precision(dtype: torch.dtype) -> str:
    """Triton's default for fp32 is TF32. Torch's is not."""
    allowed = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"
