"""What the native core needs to know of torch's tensors, and the way in for unusual ones."""

import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor

from shoal import _native, errors
from shoal._native import Element, Op
from shoal._utils.torch_internals import wait_if_async, without_subclasses
from shoal.errors import ShoalError

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def element_of(dtype: torch.dtype) -> Element:
    name = dtype_name(dtype).upper()
    if dtype in (torch.complex32, torch.complex64, torch.complex128):
        name = f"FLOAT{dtype.itemsize * 4}"
    return Element.__members__.get(name, Element.OPAQUE)


def call_maker(rank: int, names: list[int]) -> _native.CallMaker:
    others = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    common = [torch.float32, torch.bfloat16, torch.int64]  # The maker searches from the front.
    dtypes = [*common, *others.difference(common, _QUANTIZED)]
    packages = [os.path.dirname(module.__file__ or "") + os.sep for module in (torch, errors)]
    wrappers = [module.__file__ or "" for module in (contextlib, typing_extensions, warnings)]
    ops = {int(getattr(dist.ReduceOp, op.name)): op for op in Op if op is not Op.NONE}
    return _native.CallMaker(
        rank,
        names,
        dtypes=[(d, dtype_name(d), d.itemsize, element_of(d), d.is_complex) for d in dtypes],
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


@dataclass
class HostCopies:
    """Stands in for tensors that the core cannot address: one copy there, and one back."""

    _returns: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def stand_in(self, tensors: list[Tensor], read: bool, written: bool) -> list[Tensor]:
        return [self._stand_in(tensor, read, written) for tensor in tensors]

    def copy_back(self) -> Callable[[], None] | None:
        def copy() -> None:
            for tensor, stand_in in self._returns:
                with torch.inference_mode(tensor.is_inference()):
                    tensor.detach().copy_(stand_in)

        return copy if self._returns else None

    def _stand_in(self, tensor: Tensor, read: bool, written: bool) -> Tensor:
        if tensor.is_cpu and not tensor.is_conj() and not tensor.is_neg():
            return tensor
        if read:
            stand_in = tensor.detach().cpu().resolve_conj().resolve_neg()
        else:
            stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if written:
            self._returns.append((tensor, stand_in))
        return stand_in
