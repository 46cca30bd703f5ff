"""Divides a corpus into samples of a length, and reads them from the mapped files.

A text that is too long is cut, and texts that fit together share a sample, as sequences of their
own. Anything else is a sample by itself, and is kept whole.

`spans.bin` has each sequence's start, stop and entry in the corpus. `samples.bin` has where each
sample's spans stop, and its tokens.
"""

import hashlib
import json
import mmap
import struct
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import xxhash

from shoal.errors import ConfigError
from shoal.recipes.datasets.cache import Cache, read_manifest
from shoal.recipes.datasets.corpus import ENTRY, Summary, new_file
from shoal.recipes.datasets.encoder import Kind, Tokens, count_targets

_BLOCK_ENTRIES = 1 << 14


class Sample(NamedTuple):
    sequences: list[Tokens]
    paired: list[Tokens]  # The rejected side of a preference, or the prompt that holds the answer.
    record: Any = None  # A prompt's row, for reward functions.
    origin: str = ""
    number: int = 0  # In the data as it is trained on, so that repeats of a sample differ.


@dataclass(frozen=True)
class Limits:
    text_length: int
    longest: int | None = None  # Of any other sequence.
    truncates: bool = False


@dataclass
class Statistics:
    tokens: int = 0
    targets: int = 0
    lengths: Counter[int] = field(default_factory=Counter)  # Of the sequences.
    too_long: int = 0  # Rows.
    longest_row: tuple[int, str] = (0, "")  # Its tokens and origin.
    dropped_targets: int = 0


class _Span(NamedTuple):
    start: int
    stop: int
    entry: int
    kind: int


def cut_samples(corpus: Path, limits: Limits, cache: Cache) -> Path:
    """Returns the cache's entry."""

    def write(folder: Path) -> dict[str, Any]:
        with (
            (corpus / "tokens.bin").open("rb") as tokens,
            new_file(folder, "spans") as spans,
            new_file(folder, "samples") as samples,
        ):
            writer = _Writer(tokens, spans, samples, limits)
            writer.write(corpus)
        writer.digest.update(_digest_file(corpus / "records.bin"))
        digest = writer.digest.hexdigest()
        return {"corpus": corpus.name, "digest": digest, "statistics": vars(writer.statistics)}

    return cache.fill(cache.locate("samples", [corpus.name, asdict(limits)]), write)


def _digest_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).digest()


def read_entries(corpus: Path) -> Iterator[tuple[str, _Span]]:
    """Each sequence, with its origin."""
    sources, start, index = _require_manifest(corpus)["sources"], 0, 0
    with (corpus / "entries.bin").open("rb") as file:
        while block := file.read(_BLOCK_ENTRIES * ENTRY.itemsize):
            for stop, _, kind, source, row in np.frombuffer(block, ENTRY).tolist():
                yield f"{sources[source]}:{row}", _Span(start, stop, index, kind)
                start, index = stop, index + 1


class _Writer:
    def __init__(
        self, tokens: BinaryIO, spans: BinaryIO, samples: BinaryIO, limits: Limits
    ) -> None:
        self._tokens, self._spans, self._samples, self._limits = tokens, spans, samples, limits
        self._texts: list[_Span] = []  # Of the sample that is being filled.
        self._room, self._count, self._last_too_long = limits.text_length, 0, ""
        self.statistics, self.digest = Statistics(), xxhash.xxh3_64()

    def write(self, corpus: Path) -> None:
        group: list[_Span] = []
        group_origin = ""
        for origin, span in read_entries(corpus):
            if group and span.kind in (Kind.TEXT, Kind.FIRST):
                self._add_whole(group, group_origin)
                group = []
            if span.kind == Kind.TEXT:
                self._add_text(span)
            else:
                group, group_origin = [*group, span], origin
        if group:
            self._add_whole(group, group_origin)
        self._end_texts()

    def _add_text(self, text: _Span) -> None:
        length = self._limits.text_length
        for start in range(text.start, text.stop - 1, length):  # One token alone predicts nothing.
            span = _Span(start, min(start + length, text.stop), text.entry, text.kind)
            if span.stop - start > self._room:
                self._end_texts()
            self._texts.append(span)
            self._room -= span.stop - start

    def _end_texts(self) -> None:
        if self._texts:
            self._add_sample(self._texts)
        self._texts, self._room = [], self._limits.text_length

    def _add_whole(self, spans: list[_Span], origin: str) -> None:
        statistics, limit = self.statistics, self._limits.longest
        longest = max(span.stop - span.start for span in spans)
        if limit and longest > limit:
            statistics.too_long += origin != self._last_too_long
            self._last_too_long = origin
            if longest > statistics.longest_row[0]:
                statistics.longest_row = longest, origin
            total = sum(count_targets(self._read(span)) for span in spans)
            spans = [span._replace(stop=min(span.stop, span.start + limit)) for span in spans]
            kept = [count_targets(self._read(span)) for span in spans]
            statistics.dropped_targets += total - sum(kept) * all(kept)
            if not all(kept):
                return
        self._add_sample(spans)

    def _add_sample(self, spans: list[_Span]) -> None:
        statistics, total = self.statistics, 0
        for span in spans:
            sequence = self._read(span)
            self.digest.update(struct.pack("qB", len(sequence), span.kind) + sequence.tobytes())
            self._spans.write(struct.pack("3q", *span[:3]))
            statistics.targets += count_targets(sequence)
            statistics.lengths[len(sequence)] += 1
            total += len(sequence)
        self._count += len(spans)
        self._samples.write(entry := struct.pack("2q", self._count, total))
        self.digest.update(entry)
        statistics.tokens += total

    def _read(self, span: _Span) -> Tokens:
        self._tokens.seek(4 * span.start)
        return np.frombuffer(self._tokens.read(4 * (span.stop - span.start)), np.int32)


def _require_manifest(folder: Path) -> dict[str, Any]:
    if not (manifest := read_manifest(folder)):
        raise ConfigError(f"{folder} was removed or changed. Run the same command again.")
    return manifest


class MappedArray:
    """What is read is copied and unmapped again, so a process holds no part of the file."""

    def __init__(self, path: Path, dtype: Any) -> None:
        with path.open("rb") as file:
            is_empty = not path.stat().st_size  # Such a file cannot be mapped.
            self._map = None if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        if self._map:
            self._map.madvise(mmap.MADV_RANDOM)
        self._values = np.frombuffer(self._map or b"", dtype)

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, index: int | slice) -> Any:
        values = self._values[index].copy()
        if self._map:
            self._map.madvise(mmap.MADV_DONTNEED)
        return values


class Samples:
    def __init__(self, folder: Path) -> None:
        manifest = _require_manifest(folder)
        self.folder, self.corpus = folder, folder.parent / manifest["corpus"]
        of_corpus = _require_manifest(self.corpus)
        self.digest: str = manifest["digest"]
        self.sources: list[str] = of_corpus["sources"]
        self.summary = Summary(**of_corpus["summary"])
        self.statistics = Statistics(**manifest["statistics"])
        self.statistics.lengths = Counter({int(k): n for k, n in self.statistics.lengths.items()})
        self.tokens = MappedArray(self.corpus / "tokens.bin", np.int32)
        self._records = MappedArray(self.corpus / "records.bin", np.uint8)
        self._entries = MappedArray(self.corpus / "entries.bin", ENTRY)
        self._spans = MappedArray(folder / "spans.bin", (np.int64, 3))
        self._samples = MappedArray(folder / "samples.bin", (np.int64, 2))

    def __len__(self) -> int:
        return len(self._samples)

    def length(self, index: int) -> int:
        return int(self._samples[index][1])

    def __getitem__(self, index: int) -> Sample:
        spans = self._spans[self._samples[index - 1][0] if index else 0 : self._samples[index][0]]
        first = spans[0, 2]
        entry, sample = self._entries[first], Sample([], [])
        for start, stop, number in spans:
            is_paired = self._entries[number]["kind"] == Kind.PAIRED
            (sample.paired if is_paired else sample.sequences).append(self.tokens[start:stop])
        record = self._records[self._entries[first - 1]["record"] if first else 0 : entry["record"]]
        origin = f"{self.sources[entry['source']]}:{entry['row']}"
        return sample._replace(record=json.loads(record.tobytes() or b"null"), origin=origin)
