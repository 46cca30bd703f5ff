"""The CPU's backend for `ops.py`, over the native kernels of csrc/layers/."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from shoal import _native


def _kernel(native: Callable[..., None]) -> Callable[..., None]:
    return lambda *args: native(*args, torch.get_num_threads())


def _gate(native: Callable[..., None]) -> Callable[..., None]:
    return lambda *args: native(*args[:-1], _native.Activation[args[-1]], torch.get_num_threads())


grouped_matmul = _kernel(_native.grouped_matmul)
grouped_matmul_transposed = _kernel(_native.grouped_matmul_transposed)
add_rms_norm = _kernel(_native.rms_norm)
rms_norm_backward = _kernel(_native.rms_norm_backward)
gated_activation = _gate(_native.gated_activation)
gated_activation_backward = _gate(_native.gated_activation_backward)
rotary = _kernel(_native.rotary)
attention = _kernel(_native.attention)
attention_backward = _kernel(_native.attention_backward)
cross_entropy_ = _kernel(_native.cross_entropy)
append_ = _kernel(_native.append)
add = _kernel(_native.add)  # Only for graphs, which would otherwise return to Python for it.
_matmul, _lora_matmul, _addmm = map(_kernel, (_native.matmul, _native.lora_matmul, _native.addmm))


def rms_norm(y: Tensor, x: Tensor, weight: Tensor, eps: float, offset: float) -> None:
    add_rms_norm(y, None, x, None, weight, eps, offset)


def matmul(c: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    if not _suits_matrix_unit(a):
        _matmul(c, a, b, bias)
    elif bias is None:
        torch.mm(a, b, out=c)
    else:
        torch.addmm(bias, a, b, out=c)


def lora_matmul(
    c: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, left: Tensor, right: Tensor
) -> None:
    if _suits_matrix_unit(a):
        matmul(c, left, right, bias)
        c.addmm_(a, b)
    else:
        _lora_matmul(c, a, b, bias, left, right)


def addmm_(c: Tensor, a: Tensor, b: Tensor, scale: float, overwrite: bool, rounded: bool) -> None:
    if not _suits_matrix_unit(a):
        _addmm(c, a, b, scale, overwrite, rounded)
        return
    # Torch has no bf16 product with an fp32 result on the CPU, so this one is always rounded.
    product = torch.mm(a, b, out=a.new_empty(c.shape)).float().mul_(scale)
    (c.zero_() if overwrite else c).add_(product)


def _suits_matrix_unit(a: Tensor) -> bool:
    return a.dtype == torch.bfloat16 and len(a) > _native.FEW_ROWS and has_matrix_unit()


@cache
def has_matrix_unit() -> bool:
    """Whether the CPU has AMX or Arm's BFMMLA, which torch's oneDNN uses and we do not."""
    features = torch.cpu.get_capabilities()
    has_instructions = features.get("amx_bf16") or features.get("bf16")
    return bool(has_instructions) and torch.backends.mkldnn.is_available()
