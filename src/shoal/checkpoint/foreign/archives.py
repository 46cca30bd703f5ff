"""Reads the files of `torch.save`: a zip with one pickle, and a *record* for each storage.

The tensors stay on disk. Each record is checked against its CRC, which `torch.load` does not do.
"""

import io
import math
import struct
import zipfile
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shoal.checkpoint.foreign.pickles import unpickle
from shoal.checkpoint.format.files import MAX_METADATA_BYTES, Files, memory_of
from shoal.checkpoint.format.stored import Storage, StoredTensor, allocate, as_count, as_shape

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
    """Returns the saved object. `extent` is the archive's bytes, if it is only part of the file."""
    extent = range(files.size(name)) if extent is None else extent
    if extent.stop > files.size(name):
        raise files.damaged(name, "has been cut short")
    with files.parsing(name):
        try:
            entries = zipfile.ZipFile(_FileRange(files, name, extent)).infolist()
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
        tensor = cache(_make_tensor)  # Tied weights become one object.
        known = {
            **_STORAGES,
            "torch._utils._rebuild_tensor_v2": lambda *a: tensor(*a[0], *a[1:4]),
            "torch._utils._rebuild_tensor_v3": lambda *a: tensor(a[0][0], a[6], *a[1:4]),
            "torch._utils._rebuild_parameter": lambda data, *_: data,
            "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
            "torch._tensor._rebuild_from_type_v2": lambda make, kind, given, _: make(*given),
        }
        return unpickle(record("data.pkl").read_whole(), known, storage)


class _FileRange(io.RawIOBase):
    """A range of a file's bytes, as a file object for `zipfile`."""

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
        self._is_verified = entry.CRC == 0  # Torch can be set to write no CRC.

    def verify(self) -> None:
        if not self._is_verified:
            crc, scratch = 0, memory_of(allocate(min(self.size, _CHUNK), torch.uint8))
            for at in range(0, self.size, _CHUNK):
                part = scratch[: self.size - at]
                self._files.read_into(self._name, self._start + at, part)
                crc = zlib.crc32(part, crc)
            if crc != self._entry.CRC:
                problem = f"its record {self._entry.filename!r} does not match its checksum"
                raise self._files.damaged(self._name, f"has been altered: {problem}")
            self._is_verified = True

    def read_whole(self) -> bytes:
        if self.size <= MAX_METADATA_BYTES:
            self.verify()
        return self._files.read(self._name, self._start, self.size)

    def read_into(self, offset: int, out: Tensor) -> None:
        self.verify()
        self._files.read_into(self._name, self._start + offset, memory_of(out))


@dataclass
class _Contiguous:
    record: _Record
    first: int

    def verify(self, span: range) -> None:
        self.record.verify()

    def read(self, start: int, out: Tensor) -> None:
        self.record.read_into((self.first + start) * out.itemsize, out)


@dataclass
class _Strided(_Contiguous):
    """A non-contiguous tensor, such as a transposed weight. Any read may need its whole storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, start: int, out: Tensor) -> None:
        super().read(0, storage := allocate(_storage_size(self.shape, self.strides), out.dtype))
        values = allocate(math.prod(self.shape), out.dtype)
        values.view(self.shape).copy_(storage.as_strided(self.shape, self.strides))
        out.copy_(values[start : start + len(out)])


def _make_tensor(
    record: _Record, dtype: torch.dtype, first: int, shape: Any, strides: Any
) -> StoredTensor:
    shape, strides = as_shape(shape), tuple(map(as_count, strides))
    if not math.prod(shape):
        return StoredTensor(dtype, shape, [])
    if (as_count(first) + _storage_size(shape, strides)) * dtype.itemsize > record.size:
        raise ValueError("a tensor lies outside its storage")
    storage: Storage = _Contiguous(record, first)
    if any(n > 1 and strides[d] != math.prod(shape[d + 1 :]) for d, n in enumerate(shape)):
        storage = _Strided(record, first, shape, strides)
    return StoredTensor.in_one_piece(dtype, shape, storage)


def _storage_size(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
