"""Tokenises sources in worker processes, into an entry of the cache that serves any `--seq-len`.

`tokens.bin` has the sequences one after another, `records.bin` what reward functions get, and
`entries.bin` an `ENTRY` for each sequence.
"""

import json
import multiprocessing
import pickle
import signal
import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import transformers
import xxhash

from shoal.errors import ConfigError
from shoal.job import job
from shoal.recipes.datasets.cache import Cache, read_manifest
from shoal.recipes.datasets.encoder import Encoded, Encoder, token_ids
from shoal.recipes.datasets.layouts import Prompt, Schema, has_plain_prompt
from shoal.recipes.datasets.sources import Source
from shoal.recipes.datasets.text_files import TextPiece
from shoal.system import platform
from shoal.system.cores import find_cores

# Where its tokens and its record stop, its `Kind`, and where it came from.
ENTRY = np.dtype(
    [("stop", "i8"), ("record", "i8"), ("kind", "u1"), ("source", "i4"), ("row", "i8")]
)
_CHUNK_BYTES, _CHUNK_ROWS = 1 << 17, 256
_ALONE_SECONDS = 0.3
_MAX_WORKERS = 32  # One reader cannot keep more of them busy.
_MAX_COLUMNS, _MAX_EXAMPLES = 100, 3  # That a summary lists.

OnProgress = Callable[[float, int], None]  # The share that is done, and the tokens so far.


@dataclass(frozen=True)
class Options:
    schema: Schema = field(default_factory=Schema)
    tells_answers: bool = False  # Each prompt is also needed with its answer in it.
    skips_bad_rows: bool = False
    horizon: int | None = None  # Nothing past so many tokens of a conversation will be used.


@dataclass
class Summary:
    """What the rows turned out to be."""

    layouts: Counter[str] = field(default_factory=Counter)
    columns: dict[str, bool] = field(default_factory=dict)  # Whether each was used.
    stop_tokens: list[int] = field(default_factory=list)
    has_chats: bool = False
    plain_rows: int = 0  # With a prompt that got no chat template.
    passed_on: list[str] = field(default_factory=list)  # The names that reward functions get.
    highest_token: Sequence[Any] = (0, "")  # With its origin.
    dropped_tokens: int = 0
    empty_sources: list[str] = field(default_factory=list)
    bad_rows: int = 0
    faults: list[str] = field(default_factory=list)  # Of the first few bad rows.

    def add(self, other: "Summary") -> None:
        self.layouts.update(other.layouts)
        for name, is_used in other.columns.items():
            if is_used or len(self.columns) < _MAX_COLUMNS:
                self.columns[name] = is_used or self.columns.get(name, False)
        self.stop_tokens = sorted({*self.stop_tokens, *other.stop_tokens})
        self.has_chats |= other.has_chats
        self.plain_rows += other.plain_rows
        self.passed_on = sorted({*self.passed_on, *other.passed_on})[:_MAX_COLUMNS]
        self.highest_token = max(self.highest_token, other.highest_token, key=lambda pair: pair[0])
        self.dropped_tokens += other.dropped_tokens
        self.bad_rows += other.bad_rows
        self.faults = [*self.faults, *other.faults][:_MAX_EXAMPLES]


class _Chunk(NamedTuple):
    rows: list[tuple[int, str, int, bytes]]  # Its source's index and name, its number, its pickle.
    share: float


class _Result(NamedTuple):
    tokens: bytes
    records: bytes
    entries: Any
    summary: Summary
    share: float


def tokenise(
    sources: Sequence[Source], tokenizer: Any, options: Options, cache: Cache, show: OnProgress
) -> Path:
    """Returns the cache's entry."""
    stamps = [source.stamp() for source in sources]
    key = [stamps, _digest_tokenizer(tokenizer)]
    whole = cache.locate("tokens", [key, asdict(options) | {"horizon": None}])
    folder = whole if read_manifest(whole) else cache.locate("tokens", [key, asdict(options)])

    def write(folder: Path) -> dict[str, Any]:
        with closing(_encode_all(_read_chunks(sources, options), tokenizer, options)) as results:
            summary, filled = _write(folder, results, show)
        summary.empty_sources = [each.name for n, each in enumerate(sources) if n not in filled]
        for source, stamp in zip(sources, stamps, strict=True):
            if source.stamp() != stamp:
                raise ConfigError(f"{source.name} changed while it was read. Run this again.")
        return {"sources": [source.name for source in sources], "summary": vars(summary)}

    return cache.fill(folder, write)


def _digest_tokenizer(tokenizer: Any) -> str:
    core = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
    settings = tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.split_special_tokens
    parts = [transformers.__version__, type(tokenizer).__name__, core, settings]
    return xxhash.xxh3_64_hexdigest(json.dumps(parts, sort_keys=True, default=str).encode())


def _read_chunks(sources: Sequence[Source], options: Options) -> Iterator[_Chunk]:
    total, done = max(sum(source.size for source in sources), 1), 0
    rows, size = [], 0
    for index, source in enumerate(sources):
        for row in source.read(options.schema.is_column):
            try:
                rows.append((index, source.name, row.number, pickle.dumps(row.record)))
            except RecursionError:
                raise ConfigError(
                    f"{source.name}:{row.number}: this record nests hundreds of levels deep. "
                    "Remove it."
                ) from None
            size += len(rows[-1][-1])
            if size >= _CHUNK_BYTES or len(rows) == _CHUNK_ROWS:
                yield _Chunk(rows, (done + row.share * source.size) / total)
                rows, size = [], 0
        done += source.size
    yield _Chunk(rows, 1.0)


class _Worker:
    """A worker process's settings, which it gets once."""

    settings: tuple[Encoder, Options]


def _encode_all(
    chunks: Iterator[_Chunk], tokenizer: Any, options: Options
) -> Generator[_Result, None, None]:
    """In order. Only a few chunks are ever in memory."""
    encoder = Encoder(tokenizer, options.horizon, options.tells_answers)
    workers, started = min(find_cores().usable, _MAX_WORKERS), time.monotonic()
    for chunk in chunks:  # Little data is done before workers would have started.
        yield _encode(chunk, encoder, options)
        if workers > 1 and time.monotonic() - started > _ALONE_SECONDS:
            break
    else:
        return
    # Forked workers share the launcher's imports, which take seconds and hundreds of megabytes.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(workers, context, _start_worker, (encoder, options))
    running: deque[Future[_Result]] = deque()
    try:
        for chunk in chunks:
            running.append(pool.submit(_encode_in_worker, chunk))
            if len(running) > 3 * workers:
                yield running.popleft().result()
        yield from (each.result() for each in running)
    except BrokenProcessPool:
        raise ConfigError(
            "A process that was tokenising the data has died, most likely for lack of memory. "
            "Look for a very long row."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(encoder: Encoder, options: Options) -> None:
    platform.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The launcher gets it too, and ends them.
    job.state(_Worker).settings = encoder, options


def _encode_in_worker(chunk: _Chunk) -> _Result:
    return _encode(chunk, *job.state(_Worker).settings)


def _encode(chunk: _Chunk, encoder: Encoder, options: Options) -> _Result:
    summary, encoder.dropped = Summary(), 0
    arrays, records, entries, stop = [np.empty(0, np.int32)], bytearray(), [], 0
    for source, name, number, data in chunk.rows:
        try:
            sequences = _encode_row(pickle.loads(data), encoder, options.schema, summary)
        except ConfigError as error:
            if not options.skips_bad_rows:
                advice = " --skip-bad-rows leaves such rows out."
                advice *= bool(summary.layouts) and "--skip" not in str(error)
                raise ConfigError(f"{name}:{number}: {error}{advice}") from None
            summary.add(Summary(bad_rows=1, faults=[f"{name}:{number}: {error}"]))
            continue
        for kind, tokens, record in sequences:
            arrays.append(tokens)
            if (highest := int(token_ids(tokens).max(initial=0))) > summary.highest_token[0]:
                summary.highest_token = highest, f"{name}:{number}"
            stop += len(tokens)
            records += record
            if kind is not None:
                entries.append((stop, len(records), kind, source, number))
    tokens = np.concatenate(arrays)
    summary.stop_tokens, summary.has_chats = sorted(encoder.stop_tokens), encoder.has_seen_chats
    summary.dropped_tokens = encoder.dropped
    return _Result(tokens.tobytes(), bytes(records), np.array(entries, ENTRY), summary, chunk.share)


def _encode_row(record: Any, encoder: Encoder, schema: Schema, summary: Summary) -> list[Encoded]:
    if isinstance(record, TextPiece):
        if schema.objective != "sft":
            raise ConfigError(
                f"this file is one plain text, and --objective {schema.objective} needs rows. Give "
                "JSON Lines or a table."
            )
        summary.layouts["text"] += record.is_last
        return encoder.encode(record)
    layout, example, used = schema.read(record)
    sequences = encoder.encode(example)
    summary.layouts.update([layout] * bool(sequences))
    summary.plain_rows += has_plain_prompt(example)
    if isinstance(example, Prompt):
        summary.passed_on = list({*summary.passed_on, *example.columns})
    for name in record if isinstance(record, dict) else ():
        summary.columns[name] = name in used or summary.columns.get(name, False)
    return sequences


def _write(folder: Path, results: Iterator[_Result], show: OnProgress) -> tuple[Summary, set[int]]:
    """Also returns the sources that gave anything."""
    summary, filled = Summary(), set()
    with ExitStack() as stack:
        names = "tokens", "records", "entries"
        tokens, records, entries = (stack.enter_context(new_file(folder, name)) for name in names)
        for result in results:
            result.entries["stop"] += tokens.tell() // 4
            result.entries["record"] += records.tell()
            tokens.write(result.tokens)
            records.write(result.records)
            entries.write(result.entries.tobytes())
            summary.add(result.summary)
            filled.update(result.entries["source"].tolist())
            show(result.share, tokens.tell() // 4)
    return summary, filled


def new_file(folder: Path, name: str) -> BinaryIO:
    """A run may still have a damaged entry's file mapped, so that is not written over."""
    (path := folder / f"{name}.bin").unlink(missing_ok=True)
    return path.open("wb")
