"""Frozen weights in int8 or NF4, which bitsandbytes converts, and the linear layer over one.

A quantised weight is *packed*: its codes and scales lie in one flat int8 tensor, which is sharded,
gathered and saved like any other. It is dequantised for each product, and never kept so.

- int8 has one scale for each row, as the weights of LLM.int8() do (Dettmers et al., 2022).
- NF4 has one for every 64 elements, and quantises those too, as in QLoRA (Dettmers et al., 2023).
"""

import functools
import importlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shoal import _native
from shoal._utils.torch_internals import has_plain_values, is_dispatch_observed, is_transforming
from shoal.errors import ConfigError
from shoal.kernels import ops
from shoal.optim.wrapper import NATIVE_DTYPES

KINDS = ("int8", "nf4")
_BLOCK, _SCALES_BLOCK = 64, 256  # Elements for each of NF4's scales, and scales for each of theirs.
_WINDOW = 1 << 20  # Elements.


@dataclass(frozen=True)
class Quantization:
    kind: str
    shape: tuple[int, ...]  # Of the dequantised matrix.
    dtype: torch.dtype

    @property
    def size(self) -> int:
        """The bytes of the packed weight."""
        return sum(self._parts)

    @torch.no_grad()
    def pack(self, weight: Tensor) -> Tensor:
        """A window at a time, as the temporaries take several times the memory of the weight."""
        if self.kind == "int8":
            rows = weight.reshape(self.shape).split(max(_WINDOW // self.shape[1], 1))
            scales, codes = zip(*map(_to_int8, rows), strict=True)
            parts = [*scales, *codes]
        else:
            scales, codes = zip(*map(_to_nf4, weight.reshape(-1).split(_WINDOW)), strict=True)
            offset = (joined := torch.cat(scales)).mean()
            inner, outer = library().quantize_blockwise(joined - offset, blocksize=_SCALES_BLOCK)
            parts = [offset, outer.absmax, *codes, inner]
        return torch.cat([part.reshape(-1).view(torch.int8) for part in parts])

    def unpack(self, packed: Tensor) -> Tensor:
        parts = packed.split_with_sizes(self._parts)
        if (
            not torch.compiler.is_compiling()
            and _suits_kernel(parts[0])
            and self.dtype in ops.DTYPES
        ):
            return self._unpack_natively(parts)
        if self.kind == "int8":
            scales = parts[0].view(torch.float32)[:, None] / 127
            weight = packed.new_empty(self.shape, dtype=self.dtype)
            return torch.mul(parts[1].view(self.shape), scales, out=weight)
        offset, outer = (part.view(torch.float32) for part in parts[:2])
        codes, inner = (part.view(torch.uint8) for part in parts[2:])
        table = _table_of_scales(packed.device)
        scales = table[inner.int()] * outer.repeat_interleave(_SCALES_BLOCK)[: len(inner)] + offset
        state = library().QuantState(
            scales, (len(inner), _BLOCK), blocksize=_BLOCK, quant_type="nf4", dtype=self.dtype
        )
        blocks: Tensor = library().dequantize_4bit(codes[:, None], state)
        return blocks.flatten()[: math.prod(self.shape)].view(self.shape)

    def _unpack_natively(self, parts: Sequence[Tensor]) -> Tensor:
        """In one pass, and past malloc, whose heap would grow by a weight for each product."""
        size, addresses = math.prod(self.shape), [part.data_ptr() for part in parts]
        if self.kind == "int8":
            weight = _native.PackedWeight(addresses[1], addresses[0], self.shape[1], 0, 0, 0, 0.0)
        else:
            _, outer, codes, inner = addresses
            tables = _levels().data_ptr(), _table_of_scales(parts[0].device).data_ptr()
            offset = parts[0].view(torch.float32).item()
            weight = _native.PackedWeight(codes, outer, _BLOCK, *tables, inner, offset)
        out = ops.empty(parts[0].new_empty(0, dtype=self.dtype), size + -size % _BLOCK)
        dtype, threads = NATIVE_DTYPES[self.dtype], torch.get_num_threads()
        _native.unpack_weight(weight, dtype, out.data_ptr(), size, threads)
        return out[:size].view(self.shape)

    @property
    def _parts(self) -> list[int]:
        """Their bytes. Floats come first, where they are aligned."""
        if self.kind == "int8":
            return [4 * self.shape[0], math.prod(self.shape)]
        blocks = -(-math.prod(self.shape) // _BLOCK)
        return [4, 4 * -(-blocks // _SCALES_BLOCK), blocks * _BLOCK // 2, blocks]


def library() -> Any:
    try:
        return importlib.import_module("bitsandbytes.functional")
    except ImportError:
        raise ConfigError(
            "NF4 weights need bitsandbytes. Run `pip install bitsandbytes`."
        ) from None


def _to_int8(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Bitsandbytes' own takes only fp16, in which a bf16 weight may overflow."""
    scales = rows.abs().amax(1, keepdim=True).float()
    return scales, (rows * (127 / scales.clamp(min=1e-30))).round_().to(torch.int8)


def _to_nf4(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = functional.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
    codes, state = library().quantize_4bit(blocks, blocksize=_BLOCK, quant_type="nf4")
    return state.absmax, codes


def _suits_kernel(packed: Tensor) -> bool:
    is_plain = type(packed) is Tensor and has_plain_values(packed) and packed.is_contiguous()
    return packed.is_cpu and is_plain and not (is_dispatch_observed() or is_transforming())


@functools.cache
def _levels() -> Tensor:
    levels: Tensor = library().get_4bit_type("nf4", device="cpu").float()
    return levels


@functools.cache
def _table_of_scales(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        table: Tensor = library().create_dynamic_map().to(device)
    return table


def quantized_linear(
    x: Tensor, packed: Tensor, bias: Tensor | None, form: Quantization, is_transposed: bool
) -> Tensor:
    """With torch's product. Under autocast, that has autocast's dtype."""
    y: Tensor = _QuantizedProduct.apply(x, packed, form, is_transposed)
    return y if bias is None else y + bias.to(y.dtype)


class _QuantizedProduct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, packed: Tensor, form: Quantization, is_transposed: bool
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.settings, weight = (form, is_transposed), form.unpack(packed)
        return x @ (weight if is_transposed else weight.T)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        form, is_transposed = ctx.settings
        weight = form.unpack(*ctx.saved_tensors).to(grad.dtype)
        return grad @ (weight.T if is_transposed else weight), None, None, None
