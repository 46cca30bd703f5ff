"""Quantised collectives, for slow links.

A flat tensor is quantised in *rows* of `NORM_BLOCK` elements, between which shards are cut too. A
row is bytes: its fp32 scales, and then its codes. Sums are always taken in fp32.

- 8 and 4 bits: symmetric, with a scale for each block, as in ZeRO++ (Wang et al., 2023).
- 1 bit: the signs, and a scale that keeps the row's norm, as in 1-bit Adam (Tang et al., 2021).

On the CPU, csrc/kernels/quantized_rows.h converts them in one pass.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal import _native
from shoal._native import NORM_BLOCK
from shoal.comm.flat_collectives import FlatCollectives, divide_blocks

BITS = {"bf16": 16, "int8": 8, "int4": 4}
_BLOCKS = {16: 0, 8: 4, 4: 8, 1: 1}  # In a row.


def row_bytes(bits: int) -> int:
    return 4 * _BLOCKS[bits] + NORM_BLOCK * bits // 8


def byte_bounds(bounds: Sequence[int], bits: int) -> Sequence[int]:
    """Where the parts of a flat tensor lie among the bytes of its rows."""
    width = row_bytes(bits)
    if isinstance(bounds, range):
        return range(0, bounds[-1] // NORM_BLOCK * width + 1, bounds.step // NORM_BLOCK * width)
    return [bound // NORM_BLOCK * width for bound in bounds]


def quantize(values: Tensor, bits: int) -> Tensor:
    """Returns flat bytes. A value that is not finite makes its whole block so."""
    if bits == 16:
        return values.to(torch.bfloat16).view(torch.uint8)
    if not values.is_cpu:
        return _quantize_in_torch(values, bits)
    wide = values.view(-1, NORM_BLOCK).float().contiguous()
    data = wide.new_empty(len(wide) * row_bytes(bits), dtype=torch.uint8)
    _native.quantize(bits, wide.data_ptr(), data.data_ptr(), len(values), torch.get_num_threads())
    return data


def dequantize(data: Tensor, bits: int) -> Tensor:
    values = data.new_empty(len(data) // row_bytes(bits) * NORM_BLOCK, dtype=torch.float32)
    return accumulate(values, data, bits, overwrite=True)


def accumulate(
    total: Tensor, data: Tensor, bits: int, sign: float = 1, overwrite: bool = False
) -> Tensor:
    """Adds `sign` times the values of these bytes to `total`, or else writes them. Returns that."""
    assert len(total) * row_bytes(bits) == len(data) * NORM_BLOCK
    if bits == 16:
        values = data.view(torch.bfloat16)
    elif not total.is_cpu:
        values = _dequantize_in_torch(data, bits)
    elif total.dtype != torch.float32:
        values = dequantize(data, bits)
    else:
        addresses, threads = (data.data_ptr(), total.data_ptr()), torch.get_num_threads()
        _native.add_quantized(bits, *addresses, sign, overwrite, len(total), threads)
        return total
    return total.copy_(values) if overwrite else total.add_(values, alpha=sign)


def _quantize_in_torch(values: Tensor, bits: int) -> Tensor:
    rows, count = len(values) // NORM_BLOCK, _BLOCKS[bits]
    blocks = values.view(rows, count, NORM_BLOCK // count).float()
    if bits == 1:  # Zeros are mostly padding, and do not count.
        scales = blocks.norm(dim=2, keepdim=True) / (blocks != 0).sum(2, True).clamp(min=1).sqrt()
        codes = (blocks >= 0).to(torch.uint8)
    else:
        most = (1 << bits - 1) - 1
        scales = blocks.abs().amax(2, keepdim=True) / most
        codes = (blocks / scales).round_().nan_to_num_(0).clamp_(-most, most).add_(most)
    # A byte takes one code from each of several runs, so that all operators see contiguous memory.
    runs = codes.to(torch.uint8).view(rows, 8 // bits, NORM_BLOCK * bits // 8).unbind(1)
    packed = runs[0]
    for position, run in enumerate(runs[1:], 1):
        packed = packed | run << position * bits
    return torch.cat([scales.view(rows, count).view(torch.uint8), packed], 1).flatten()


def _dequantize_in_torch(data: Tensor, bits: int) -> Tensor:
    rows, count = data.view(-1, row_bytes(bits)), _BLOCKS[bits]
    scales, packed = rows[:, : 4 * count].view(torch.float32), rows[:, 4 * count :]
    runs = [packed >> at & (1 << bits) - 1 for at in range(0, 8, bits)] if bits < 8 else [packed]
    codes = torch.stack(runs, 1).view(len(rows), count, NORM_BLOCK // count).float()
    codes = codes.mul_(2).sub_(1) if bits == 1 else codes.sub_((1 << bits - 1) - 1)
    return codes.mul_(scales[..., None]).flatten()


def scatter_quantized(
    group: FlatCollectives, parts: Sequence[Tensor], length: int, bits: int
) -> tuple[Any, Callable[[], list[Tensor]]]:
    """Sends each other rank its quantised part. Ours has `length` elements.

    Returns the work, and a function for afterwards, which gives what each other rank has sent.
    """
    size, empty = length // NORM_BLOCK * row_bytes(bits), parts[0].new_empty(0)
    receives = [empty.new_empty(size * (rank != group.rank)) for rank in range(group.size)]
    sends = [empty if rank == group.rank else part for rank, part in enumerate(parts)]
    work = group.all_to_all(receives, sends)
    return work, lambda: [each for rank, each in enumerate(receives) if rank != group.rank]


def reduce_scatter(
    group: FlatCollectives,
    whole: Tensor,
    bounds: Sequence[int],
    bits: int,
    on_error: Callable[[slice, Tensor], None] | None = None,
) -> tuple[Any, Callable[[], None]]:
    """Returns the work, and a function for afterwards, which leaves the sum in this rank's part.

    That part is never rounded. `on_error` gets the place and the rounding error of each other one.
    """
    places = list(itertools.starmap(slice, itertools.pairwise(bounds)))
    total, sends = whole[places[group.rank]], []
    for rank, place in enumerate(places):
        sends.append(quantize(whole[place][: 0 if rank == group.rank else None], bits))
        if on_error and rank != group.rank:
            on_error(place, accumulate(whole[place].clone(), sends[-1], bits, sign=-1))
    work, receive = scatter_quantized(group, sends, len(total), bits)

    def add() -> None:
        for theirs in receive():
            accumulate(total, theirs, bits)

    return work, add


def all_gather(group: FlatCollectives, ours: Tensor, bounds: Sequence[int], bits: int) -> Tensor:
    """Waits for all ranks' quantised parts, and returns their bytes. `bounds` are in elements."""
    bounds = byte_bounds(bounds, bits)
    group.all_gather(whole := ours.new_empty(bounds[-1]), bounds, ours).wait()
    return whole


def all_reduce(group: FlatCollectives, whole: Tensor, dtype: str) -> None:
    """Waits for the sum of host tensors, which is the same on all ranks. It travels in `dtype`."""
    if dtype == "fp32" or group.size == 1:
        group.all_reduce(whole).wait()
        return
    bits, bounds = BITS[dtype], divide_blocks(len(whole) // NORM_BLOCK, group.size)
    scattering, add = reduce_scatter(group, whole, bounds, bits)
    scattering.wait()
    add()
    ours = quantize(whole[bounds[group.rank] : bounds[group.rank + 1]], bits)
    accumulate(whole, all_gather(group, ours, bounds, bits), bits, overwrite=True)
