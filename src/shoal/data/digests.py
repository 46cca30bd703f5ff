"""Hashes samples by their contents, to find out whether streams are the same or overlap."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from numbers import Number
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from shoal.errors import ConfigError

T = TypeVar("T")
SKETCH_SIZE = 1024  # Roughly how many digests a sketch keeps.
_MAX_DEPTH, _MAX_FIELDS = 8, 32
_MAX_OVERLAP = 0.02  # A fraction. Data has duplicates, and samplers pad with them.


def digest_sample(sample: Any) -> int:
    digest = xxhash.xxh3_64()
    for part in _serialize(sample, _MAX_DEPTH):
        digest.update(part)
        digest.update(b"\0")
    return digest.intdigest()


def _serialize(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach().to_dense())
        yield flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _serialize(value.tolist(), depth)
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif isinstance(value, str | Number | PathLike | None):
        yield str(value).encode(errors="replace")
    elif hasattr(type(value), "tobytes"):  # Arrays and images.
        yield value.tobytes()
    elif depth and isinstance(value, list) and set(map(type, value)) <= {int, float}:
        yield str(value).encode()
    elif depth:
        if isinstance(value, Mapping):
            value = [value[key] for key in sorted(value, key=str)]
        for part in value if isinstance(value, Sequence) else _fields(value):
            yield from _serialize(part, depth - 1)


def _fields(value: Any) -> list[Any]:
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]


def digest_fields(samples: Sequence[Any], with_labels: bool) -> list[list[int]]:
    """The samples' digests and, `with_labels`, a row for each field that is an int or a str."""
    rows = []
    for sample in samples:
        fields = list(sample.values()) if isinstance(sample, Mapping) else sample
        is_record = with_labels and isinstance(fields, tuple | list) and len(fields) <= _MAX_FIELDS
        rows.append([digest_sample(sample), *map(_as_label, fields if is_record else ())])
    return list(map(list, itertools.zip_longest(*rows, fillvalue=0)))


def _as_label(value: Any) -> int:
    with suppress(TypeError):
        return operator.index(value)
    return digest_sample(value) if isinstance(value, str) else 0


def are_same_stream(prefixes: Sequence[list[list[int]]], readers: str) -> bool:
    """Compares `digest_fields` of their first samples. Augmentation may change some fields."""
    if all(prefix == prefixes[0] for prefix in prefixes):
        return True
    common = [
        values
        for values, *others in zip(*prefixes, strict=False)
        if all(each == values for each in others) and not _is_periodic(values)
    ]
    if any(values != sorted(values) for values in common):
        return True
    if common:  # A sorted field may number the whole stream's samples, or each part's.
        raise ConfigError(
            f"The {readers} read samples with equal numbers but different contents, so it is "
            "unclear whether the dataset splits itself. If it does, number its samples before the "
            "split. If not, draw from the global generators of torch, random or NumPy."
        )
    return False


def _is_periodic(values: list[int]) -> bool:
    """Also true if there are too few values to tell."""
    periods = range(1, len(values) - 3)
    return len(values) < 12 or any(values[period:] == values[:-period] for period in periods)


class DigestSketch:
    """The lowest digests of a stream, as in MinHash, so all streams keep the same samples."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._limit = 1 << 64

    def add(self, sample: T) -> T:
        if (digest := digest_sample(sample)) < self._limit:
            self._counts[digest] += 1
        if len(self._counts) > 2 * SKETCH_SIZE:
            self._limit //= 2
            self._counts = Counter({d: n for d, n in self._counts.items() if d < self._limit})
        return sample

    def export(self) -> list[Any]:
        return [self._limit, list(self._counts.items())]


def check_overlap(sketches: Iterable[list[Any]], readers: str, remedy: str) -> None:
    """Allows for duplicates in the data, which fall within one stream as often as into another."""
    limits, streams = zip(*sketches, strict=True)
    limit = min(limits)
    entries = [(digest, count) for stream in streams for digest, count in stream if digest < limit]
    stream_counts = Counter(digest for digest, _ in entries)
    repeated = {digest for digest, count in entries if count > 1}
    shared = sum(count - 1 for digest, count in stream_counts.items() if digest not in repeated)
    if shared - 4 * (len(streams) - 1) * len(repeated) > _MAX_OVERLAP * len(entries):
        raise ConfigError(
            f"The {readers} read different streams from the dataset, but these overlap: about "
            f"{shared / len(entries):.0%} of the samples would be used again. {remedy}"
        )
