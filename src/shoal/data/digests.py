"""Tells samples apart by their contents, and finds the streams that have some in common."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from os import PathLike
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash

from shoal.errors import ConfigError

T = TypeVar("T")
SKETCH = 1024  # About how many of a stream's samples are remembered.
_MOST_DEPTH = 8
_MOST_SHARED = 0.02  # Of the samples. Data has duplicates, and samplers pad with them.


def digest_sample(sample: Any) -> int:
    digest = xxhash.xxh3_64()
    for part in _parts(sample, _MOST_DEPTH):
        digest.update(part)
        digest.update(b"\0")
    return digest.intdigest()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        flat = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        flat.view(value.shape).copy_(value.detach().to_dense())
        yield flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
    elif isinstance(value, np.ndarray) and value.dtype.hasobject:
        yield from _parts(value.tolist(), depth)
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
            yield from _parts(part, depth - 1)


def _fields(value: Any) -> list[Any]:
    slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
    return [*slots, *getattr(value, "__dict__", {}).values()]


class Sketch:
    """The lowest digests of a stream's samples. Streams keep the same ones if they have them."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._limit = 1 << 64

    def add(self, sample: T) -> T:
        if (digest := digest_sample(sample)) < self._limit:
            self._counts[digest] += 1
        if len(self._counts) > 2 * SKETCH:
            self._limit //= 2
            self._counts = Counter({d: n for d, n in self._counts.items() if d < self._limit})
        return sample

    def export(self) -> list[Any]:
        return [self._limit, list(self._counts.items())]


def refuse_overlap(sketches: Iterable[list[Any]], owners: str, advice: str) -> None:
    """A duplicate in the data is as likely to fall within one stream as into any other."""
    limits, streams = zip(*sketches, strict=True)
    limit = min(limits)
    entries = [(digest, count) for stream in streams for digest, count in stream if digest < limit]
    holders = Counter(digest for digest, _ in entries)
    repeated = {digest for digest, count in entries if count > 1}
    shared = sum(count - 1 for digest, count in holders.items() if digest not in repeated)
    if shared - 4 * (len(streams) - 1) * len(repeated) > _MOST_SHARED * len(entries):
        raise ConfigError(
            f"The {owners} read different streams from the dataset, but these overlap: about "
            f"{shared / len(entries):.0%} of the samples would be used again. {advice}"
        )
