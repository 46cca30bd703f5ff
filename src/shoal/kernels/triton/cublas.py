"""Plain matrix products, which torch gives to cuBLAS.

Autocast leaves a call alone if it has `out=` or works in place, so every call here does.
"""

import torch
from torch import Tensor


def matmul(result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    if bias is None:
        torch.mm(a, b, out=result)
    else:
        torch.addmm(bias, a, b, out=result)


def lora_matmul(
    result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, left: Tensor, right: Tensor
) -> None:
    matmul(result, left, right, bias)
    result.addmm_(a, b)


def addmm_(c: Tensor, a: Tensor, b: Tensor, scale: float, overwrite: bool, rounded: bool) -> None:
    beta = 0 if overwrite else 1
    if rounded:
        # Even in fp32: cuBLAS may sum in another order when it adds to a matrix.
        product = torch.mm(a, b, out=a.new_empty(c.shape))
        if scale != 1:
            product = product.float().mul_(scale)
        c.copy_(product) if overwrite else c.add_(product)
    elif c.dtype == a.dtype:
        c.addmm_(a, b, beta=beta, alpha=scale)
    else:
        torch.addmm(c, a, b, out_dtype=c.dtype, beta=beta, alpha=scale, out=c)
