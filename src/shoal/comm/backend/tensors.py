"""Describes torch's dtypes to the native core, and converts tensors that it cannot address."""

import contextlib
import os
import warnings

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor

from shoal import _native, errors
from shoal._native import DtypeInfo, Element, Op
from shoal._utils.torch_internals import wait_if_async, without_subclasses
from shoal.errors import ShoalError
from shoal.system import devices

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def element_of(dtype: torch.dtype) -> Element:
    name = dtype_name(dtype).upper()
    if dtype in (torch.complex32, torch.complex64, torch.complex128):
        name = f"FLOAT{dtype.itemsize * 4}"
    return Element.__members__.get(name, Element.OPAQUE)


def torch_info() -> _native.TorchInfo:
    all_dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    common = [torch.float32, torch.bfloat16, torch.int64]  # First, as the search is linear.
    dtypes = [*common, *all_dtypes.difference(common, _QUANTIZED)]
    infos = [DtypeInfo(d, dtype_name(d), d.itemsize, element_of(d), d.is_complex) for d in dtypes]
    packages = [os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors)]
    wrappers = [module.__file__ or "" for module in (contextlib, typing_extensions, warnings)]
    ops = {int(getattr(dist.ReduceOp, op.name)): op for op in Op if op is not Op.NONE}
    return _native.TorchInfo(
        dtypes=infos,
        tensor_types=_PLAIN_TYPES,
        strided=torch.strided,
        no_timeout=dist.BarrierOptions().timeout,
        ops=[ops.get(number, Op.NONE) for number in range(max(ops) + 1)],
        library_paths=[os.fsencode(path).decode(errors="replace") for path in packages + wrappers],
    )


def unwrap(tensor: Tensor) -> Tensor:
    """The plain tensor behind a subclass, if there is one."""
    if not isinstance(tensor, Tensor):
        raise ShoalError(f"A collective takes tensors, and got a {type(tensor).__name__}.")
    tensor = wait_if_async(tensor)
    if type(tensor) in _PLAIN_TYPES or has_own_dispatch(tensor):
        return tensor
    with without_subclasses():
        return tensor.detach().as_subclass(Tensor)


def has_own_dispatch(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def is_on_single_stream(tensor: Tensor) -> bool:
    """Whether it is a plain tensor of an accelerator that runs all its work in order."""
    is_plain = type(tensor) in _PLAIN_TYPES and not tensor.is_cpu
    device = tensor.device
    return is_plain and not devices.has_streams(device) and device.type == devices.accelerator()


def to_plain_cpu(tensor: Tensor, keep_values: bool) -> Tensor:
    """The tensor itself if the native core can address it, and otherwise a staging copy."""
    if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
        return tensor
    if keep_values:
        return tensor.detach().cpu().resolve_conj().resolve_neg()
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")


def copy_back(pairs: list[tuple[Tensor, Tensor]], stream: torch.Stream | None) -> None:
    """On the stream of the call's launch, as any thread may finish it. The copies block."""
    for tensor, staged in pairs:
        with torch.inference_mode(tensor.is_inference()), devices.on_stream(stream):
            tensor.detach().copy_(staged)
