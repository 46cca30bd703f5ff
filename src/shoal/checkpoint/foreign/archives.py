"""Reads what `torch.save` wrote: a zip of one pickle, and a *record* for each storage.

The tensors stay on disk. A record is checked against its CRC, as torch never does.
"""

import io
import math
import struct
import zipfile
import zlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.foreign.pickles import unpickle
from shoal.checkpoint.format.files import MOST_METADATA_BYTES, Files, memory_of
from shoal.checkpoint.format.stored import (
    Array,
    Piece,
    Stored,
    allocate,
    as_count,
    as_shape,
    whole_box,
)

_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
    "torch.storage.UntypedStorage": torch.uint8,
}
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_CHUNK = 1 << 20


def read_archive(files: Files, name: str, extent: range | None = None) -> Any:
    """The saved value, from a whole file or from some of its bytes."""
    extent = range(files.size(name)) if extent is None else extent
    if extent.stop > files.size(name):
        raise files.damaged(name, "has been cut short")
    with files.parsing(name):
        try:
            entries = zipfile.ZipFile(_Window(files, name, extent)).infolist()
        except (zipfile.BadZipFile, NotImplementedError, struct.error):
            problem = "has been cut short or altered, or is older than torch 1.6: it is not a zip"
            raise files.damaged(name, problem) from None
        by_name = {entry.filename.partition("/")[2]: entry for entry in entries}

        @cache
        def record(key: str) -> _Record:
            return _Record(files, name, extent, by_name[key])

        def storage(reference: Any) -> tuple[_Record, Any]:
            return record(f"data/{reference[2]}"), reference[1]

        if "byteorder" in by_name and record("byteorder").read_whole() != b"little":
            raise files.damaged(name, "is from a big-endian machine")
        tensor = cache(_make_tensor)  # So that tied weights are one.
        known = {
            **_STORAGES,
            "torch._utils._rebuild_tensor_v2": lambda *a: tensor(*a[0], *a[1:4]),
            "torch._utils._rebuild_tensor_v3": lambda *a: tensor(a[0][0], a[6], *a[1:4]),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda make, kind, given, _: make(*given),
        }
        return unpickle(record("data.pkl").read_whole(), known, storage)


class _Window(io.RawIOBase):
    def __init__(self, files: Files, name: str, extent: range) -> None:
        self._files, self._name, self._extent, self._at = files, name, extent, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        if (at := offset + (0, self._at, len(self._extent))[whence]) < 0:
            raise zipfile.BadZipFile
        self._at = at
        return at

    def read(self, size: int = -1) -> bytes:
        part = self._extent[self._at :][: None if size < 0 else size]
        self._at += len(part)
        return self._files.read(self._name, part.start, len(part))


class _Record:
    def __init__(self, files: Files, name: str, archive: range, entry: zipfile.ZipInfo) -> None:
        self._files, self._name, self._entry = files, name, entry
        start = archive.start + as_count(entry.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(files.read(name, start, _LOCAL_HEADER.size))
        self._start, self.size = start + _LOCAL_HEADER.size + sum(lengths), entry.file_size
        is_stored = magic == b"PK\x03\x04" and entry.compress_type == zipfile.ZIP_STORED
        if not is_stored or self._start + self.size > archive.stop:
            raise ValueError(f"the record {entry.filename!r} is not as torch writes it")
        self._is_verified = entry.CRC == 0  # Torch can be told to leave it out.

    def verify(self) -> None:
        if not self._is_verified:
            crc, room = 0, memory_of(allocate(min(self.size, _CHUNK), torch.uint8))
            for at in range(0, self.size, _CHUNK):
                self._files.read_into(self._name, self._start + at, part := room[: self.size - at])
                crc = zlib.crc32(part, crc)
            if crc != self._entry.CRC:
                problem = f"its record {self._entry.filename!r} does not match its checksum"
                raise self._files.damaged(self._name, f"has been altered: {problem}")
            self._is_verified = True

    def read_whole(self) -> bytes:
        if self.size <= MOST_METADATA_BYTES:
            self.verify()
        return self._files.read(self._name, self._start, self.size)

    def read_into(self, offset: int, out: Tensor) -> None:
        self.verify()
        self._files.read_into(self._name, self._start + offset, memory_of(out))


class _Contiguous:
    def __init__(self, record: _Record, first: int) -> None:
        self._record, self._first = record, first

    def verify(self, span: range) -> None:
        self._record.verify()

    def read(self, start: int, out: Tensor) -> None:
        self._record.read_into((self._first + start) * out.itemsize, out)


class _Strided(_Contiguous):
    """Such as a transposed weight. Any part of it may need all of its storage."""

    def __init__(
        self, record: _Record, first: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        super().__init__(record, first)
        self._shape, self._strides = shape, strides

    def read(self, start: int, out: Tensor) -> None:
        super().read(0, storage := allocate(_reach(self._shape, self._strides), out.dtype))
        values = allocate(math.prod(self._shape), out.dtype)
        values.view(self._shape).copy_(storage.as_strided(self._shape, self._strides))
        out.copy_(values[start : start + len(out)])


def _make_tensor(
    record: _Record, dtype: torch.dtype, first: int, shape: Any, strides: Any
) -> Stored:
    shape, strides = as_shape(shape), tuple(map(as_count, strides))
    if not (size := math.prod(shape)):
        return Stored(dtype, shape, [])
    if (as_count(first) + _reach(shape, strides)) * dtype.itemsize > record.size:
        raise ValueError("a tensor lies outside its storage")
    array: Array = _Contiguous(record, first)
    if any(n > 1 and strides[d] != math.prod(shape[d + 1 :]) for d, n in enumerate(shape)):
        array = _Strided(record, first, shape, strides)
    return Stored(dtype, shape, [Piece(whole_box(shape), range(size), array)])


def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
