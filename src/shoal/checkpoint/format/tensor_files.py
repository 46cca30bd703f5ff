"""Shoal's one safetensors writer, and a reader for the checksummed blocks that it writes.

The safetensors library cannot do this: it needs all of a file's tensors in memory at once.
"""

import json
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from shoal.checkpoint.format.files import Files, memory_of
from shoal.sharding.layout.slices import Box
from shoal.system import platform

BLOCK = 1 << 20  # Bytes.
DIGITS = 16  # Of a checksum.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float4_e2m1fn_x2: "F4",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_FLUSH = 16 << 20  # Bytes between requests that the kernel start writing to the disk.


@dataclass(frozen=True)
class WriteItem:
    """A run of a tensor's elements to be written, like DCP's class of this name."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of the full tensor.
    run: range
    # Yields the values as flat tensors on any device. Each need only be valid until the next.
    chunks: Callable[[], Iterable[Tensor]]
    box: Box | None = None  # If given, `run` counts within this box of the tensor.

    @property
    def name(self) -> str:
        """Its key in the file, which may hold several boxes of one tensor."""
        return f"{self.key}@{','.join(map(str, self.box.offset))}" if self.box else self.key

    @property
    def nbytes(self) -> int:
        return len(self.run) * self.dtype.itemsize


class Written(NamedTuple):
    header: bytes
    size: int
    locations: dict[str, tuple[int, str]]  # By name, the offset and the checksums of the blocks.


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def write_tensors(descriptor: int, items: Iterable[WriteItem]) -> Written:
    """Writes to an empty file, and syncs it."""
    items = sorted(items, key=lambda item: -item.dtype.itemsize)  # That aligns them all.
    header, locations = _make_header(items), {}
    write_fully(descriptor, header)
    size, flushed = len(header), 0
    for item in items:
        offset, checksums, block = size, [], xxhash.xxh3_64()
        for chunk in (each for whole in item.chunks() for each in whole.split(_FLUSH)):
            rest = memory_of(chunk.cpu())
            while rest:
                left = BLOCK - (size - offset) % BLOCK
                data, rest = rest[:left], rest[left:]
                block.update(data)
                write_fully(descriptor, data)
                size += len(data)
                if len(data) == left or size == offset + item.nbytes:
                    checksums.append(block.hexdigest())
                    block.reset()
                if size - flushed >= _FLUSH:
                    # Linux starts writing the dirty pages out, and does not drop them meanwhile.
                    platform.evict_from_page_cache(descriptor, flushed, size - flushed)
                    flushed = size
        assert size == offset + item.nbytes
        locations[item.name] = offset, "".join(checksums)
    platform.sync(descriptor)
    return Written(header, size, locations)


def write_fully(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class BlockStorage:
    """The storage of one piece. Each block's checksum is verified whenever it is read."""

    def __init__(
        self, files: Files, name: str, key: str, extent: range, itemsize: int, checksums: str
    ) -> None:
        if len(checksums) != DIGITS * -(-len(extent) // BLOCK):
            raise ValueError(f"{key!r} has the wrong number of checksums")
        self._files, self._name, self._key = files, name, key
        self._extent, self._itemsize, self._checksums = extent, itemsize, checksums

    def verify(self, span: range) -> None:
        def check(numbers: Sequence[int]) -> None:
            buffer = _block_buffer()
            for number in numbers:
                self._read_block(number, buffer)

        start, stop = span.start * self._itemsize, span.stop * self._itemsize
        self._files.check(check, _blocks_in(start, stop))

    def read(self, start: int, out: Tensor) -> None:
        memory, first = memory_of(out), start * self._itemsize

        def copy(numbers: Sequence[int]) -> None:
            for number in numbers:
                at = number * BLOCK - first
                if at >= 0 and at + len(self._block(number)) <= len(memory):
                    self._read_block(number, memory[at:])
                else:
                    block = self._read_block(number, _block_buffer())
                    wanted = block[max(-at, 0) : len(memory) - at]
                    memory[max(at, 0) :][: len(wanted)] = wanted

        self._files.run_parallel(copy, _blocks_in(first, first + len(memory)))

    def _block(self, number: int) -> range:
        return self._extent[number * BLOCK :][:BLOCK]

    def _read_block(self, number: int, buffer: memoryview) -> memoryview:
        block = self._block(number)
        self._files.read_into(self._name, block.start, data := buffer[: len(block)])
        if checksum(data) != self._checksums[number * DIGITS : (number + 1) * DIGITS]:
            raise self._files.damaged(
                self._name,
                f"has been altered: bytes {block.start:,} to {block.stop:,}, of {self._key!r}, do "
                "not match their checksum",
            )
        return data


def _block_buffer() -> memoryview:
    return memory_of(torch.empty(BLOCK, dtype=torch.uint8, device="cpu"))


def _blocks_in(start: int, stop: int) -> range:
    return range(start // BLOCK, -(-stop // BLOCK))


def _make_header(items: Sequence[WriteItem]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for item in items:
        is_whole = len(item.run) == torch.Size(item.shape).numel()
        code, shape = CODES.get(item.dtype), item.shape if is_whole else [len(item.run)]
        if code == "F4":  # Torch counts pairs of values.
            shape = [*shape[:-1], 2 * (shape or [1])[-1]]
        entries[item.name] = {
            "dtype": code or "U8",
            "shape": shape if code else [item.nbytes],
            "data_offsets": [offset, offset := offset + item.nbytes],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
