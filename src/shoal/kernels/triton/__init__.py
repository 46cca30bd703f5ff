"""The GPU backend of `ops.py`: cuBLAS for plain matrix products, and Triton for the rest.

Every kernel keeps these rules:
- One program writes each element, and tile sizes come from tables, so every run has the same bits.
- The host never reads a tensor, so a CUDA graph can capture any call.
- The sizes of a model are compile-time constants. The sizes of a batch are not.
- Indices that come from a tensor are clipped before they form an address.
"""

from shoal.kernels.triton.activation import gated_activation, gated_activation_backward
from shoal.kernels.triton.cache import append_
from shoal.kernels.triton.cross_entropy import cross_entropy_
from shoal.kernels.triton.cublas import addmm_, lora_matmul, matmul
from shoal.kernels.triton.flash_attention import attention, attention_backward
from shoal.kernels.triton.grouped_gemm import grouped_matmul, grouped_matmul_transposed
from shoal.kernels.triton.norm import add_rms_norm, rms_norm, rms_norm_backward
from shoal.kernels.triton.rotary_embedding import rotary

__all__ = [
    "add_rms_norm",
    "addmm_",
    "append_",
    "attention",
    "attention_backward",
    "cross_entropy_",
    "gated_activation",
    "gated_activation_backward",
    "grouped_matmul",
    "grouped_matmul_transposed",
    "lora_matmul",
    "matmul",
    "rms_norm",
    "rms_norm_backward",
    "rotary",
]
