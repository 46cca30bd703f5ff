"""x @ weight.T in each library. Each function takes both, and returns the call to time."""

import ctypes
import ctypes.util
import os
from functools import partial

import numpy as np
import torch

from shoal.kernels import ops

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112  # CBLAS's numbers.


def find_blis():
    return os.environ.get("BLIS_LIBRARY") or ctypes.util.find_library("blis")


def with_shoal(x, weight):
    return partial(ops.matmul, x, weight.T, None)


def with_mkl(x, weight):
    """Torch's own choice for fp32 on x86."""
    return partial(torch.mm, x, weight.T)


def with_onednn(x, weight):
    """With its weights packed beforehand, and no conversion of the input or the result."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, len(x))
    return partial(torch.ops.mkldnn._linear_pointwise, x, packed, None, "none", [], "")


def with_openblas(x, weight):
    return partial(np.matmul, x.numpy(), weight.numpy().T)


def with_blis(x, weight):
    (m, k), n = x.shape, len(weight)
    gemm, result = ctypes.CDLL(find_blis()).cblas_sgemm, x.new_empty(m, n)

    def call():
        a, b, c = (ctypes.c_void_p(each.data_ptr()) for each in (x, weight, result))
        one, zero = ctypes.c_float(1), ctypes.c_float(0)
        gemm(_ROW_MAJOR, _PLAIN, _TRANSPOSED, m, n, k, one, a, k, b, k, zero, c, n)
        return result

    return call


LIBRARIES = {
    "Shoal": with_shoal,
    "oneDNN": with_onednn,
    "MKL": with_mkl,
    "OpenBLAS": with_openblas,
    "BLIS": with_blis,
}
