"""Writes safetensors files from a stream, with a checksum for each block, and reads the blocks."""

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

BLOCK = 1 << 20  # Bytes.
DIGITS = 16  # Of a checksum.
CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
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
class Part:
    """A run of a tensor's elements that is to be written."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]  # Of the full tensor.
    run: range
    # Flat tensors on any device. Each need last only until the next is asked for.
    chunks: Callable[[], Iterable[Tensor]]
    box: Box | None = None  # If given, the run counts within that part of the tensor.

    @property
    def name(self) -> str:
        """In the file, which may have several boxes of one tensor."""
        return f"{self.key}@{','.join(map(str, self.box.offset))}" if self.box else self.key

    @property
    def nbytes(self) -> int:
        return len(self.run) * self.dtype.itemsize


class Written(NamedTuple):
    header: bytes
    size: int
    places: dict[str, tuple[int, str]]  # By name, the offset and the checksums of the blocks.


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def write_tensors(descriptor: int, parts: Iterable[Part]) -> Written:
    """Fills an empty file, and returns once it is on the disk."""
    parts = sorted(parts, key=lambda part: -part.dtype.itemsize)  # That aligns them all.
    header, places = _make_header(parts), {}
    write_fully(descriptor, header)
    size, flushed = len(header), 0
    for part in parts:
        offset, checksums, block = size, [], xxhash.xxh3_64()
        for chunk in (each for whole in part.chunks() for each in whole.split(_FLUSH)):
            rest = memory_of(chunk.cpu())
            while rest:
                left = BLOCK - (size - offset) % BLOCK
                data, rest = rest[:left], rest[left:]
                block.update(data)
                write_fully(descriptor, data)
                size += len(data)
                if len(data) == left or size == offset + part.nbytes:
                    checksums.append(block.hexdigest())
                    block.reset()
                if size - flushed >= _FLUSH:
                    # Linux takes this as a call to write the pages out, and keeps them meanwhile.
                    os.posix_fadvise(descriptor, flushed, size - flushed, os.POSIX_FADV_DONTNEED)
                    flushed = size
        assert size == offset + part.nbytes
        places[part.name] = offset, "".join(checksums)
    os.fsync(descriptor)
    return Written(header, size, places)


def write_fully(descriptor: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


class Blocks:
    """An array in one of these files. Every block is checked whenever it is read."""

    def __init__(
        self, files: Files, name: str, key: str, extent: range, width: int, checksums: str
    ) -> None:
        if len(checksums) != DIGITS * -(-len(extent) // BLOCK):
            raise ValueError(f"{key!r} has the wrong number of checksums")
        self._files, self._name, self._key = files, name, key
        self._extent, self._width, self._checksums = extent, width, checksums

    def verify(self, span: range) -> None:
        def check(numbers: Sequence[int]) -> None:
            room = _make_room()
            for number in numbers:
                self._read_block(number, room)

        self._files.check(check, _blocks_in(span.start * self._width, span.stop * self._width))

    def read(self, start: int, out: Tensor) -> None:
        memory, first = memory_of(out), start * self._width

        def copy(numbers: Sequence[int]) -> None:
            for number in numbers:
                at = number * BLOCK - first
                if at >= 0 and at + len(self._block(number)) <= len(memory):
                    self._read_block(number, memory[at:])
                else:
                    wanted = self._read_block(number, _make_room())[max(-at, 0) : len(memory) - at]
                    memory[max(at, 0) :][: len(wanted)] = wanted

        self._files.share_out(copy, _blocks_in(first, first + len(memory)))

    def _block(self, number: int) -> range:
        return self._extent[number * BLOCK :][:BLOCK]

    def _read_block(self, number: int, room: memoryview) -> memoryview:
        block = self._block(number)
        self._files.read_into(self._name, block.start, data := room[: len(block)])
        if checksum(data) != self._checksums[number * DIGITS : (number + 1) * DIGITS]:
            raise self._files.damaged(
                self._name,
                f"has been altered: bytes {block.start:,} to {block.stop:,}, of {self._key!r}, do "
                "not match their checksum",
            )
        return data


def _make_room() -> memoryview:
    return memory_of(torch.empty(BLOCK, dtype=torch.uint8, device="cpu"))


def _blocks_in(start: int, stop: int) -> range:
    return range(start // BLOCK, -(-stop // BLOCK))


def _make_header(parts: Sequence[Part]) -> bytes:
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for part in parts:
        is_whole = len(part.run) == torch.Size(part.shape).numel()
        code, shape = CODES.get(part.dtype), part.shape if is_whole else [len(part.run)]
        entries[part.name] = {
            "dtype": code or "U8",
            "shape": shape if code else [part.nbytes],
            "data_offsets": [offset, offset := offset + part.nbytes],
        }
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
