"""Reads one epoch of an iterable dataset, a *stream*, so that each sample is used once.

Such a dataset may give every rank and worker the same stream, or split itself among them. Their
first samples, the *prefix*, show which. Streams that differ are interleaved round-robin.
"""

import itertools
import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from torch.utils.data import Dataset

from shoal.data.digests import (
    SKETCH_SIZE,
    DigestSketch,
    are_same_stream,
    check_overlap,
    digest_fields,
    digest_sample,
)
from shoal.data.loader import LocalBatch, RankLoader, batched
from shoal.data.seeds import derive_seed, read_generators, seeded
from shoal.data.workers import WorkerStreams
from shoal.errors import ConfigError

T = TypeVar("T")
SHUFFLE_BUFFER, _PREFIX_SIZE = 1024, 16  # In samples.


def read_stream(
    loader: RankLoader, seed: int, start: int, split: str | None
) -> Iterator[LocalBatch]:
    """`split` is how the stream was split while its first `start` samples were read, if known."""
    open_stream = partial(Stream, loader.for_workers(), seed, start)
    # Copies of a plain iterator would share the offset of any file that it has open.
    is_plain = loader.is_iterator and not isinstance(loader.dataset, Dataset)
    workers = min(loader.num_workers, 1) if is_plain else loader.num_workers
    stream = WorkerStreams(open_stream, workers) if workers else open_stream()
    by_worker = not are_same_stream(stream.prefixes, "workers")
    prefixes = stream.prefixes if by_worker else stream.prefixes[:1]
    gathered = loader.gather(prefixes)
    by_rank = not are_same_stream([list(itertools.chain(*each)) for each in gathered], "ranks")
    workers, is_exact = max(map(len, gathered)), all(each == prefixes for each in gathered)
    parts = [f"{loader.num_replicas} ranks"] * by_rank + [f"{workers} workers"] * (workers > 1)
    current_split = " and ".join(parts)
    if start and split not in (None, current_split):
        raise ConfigError(
            f"This epoch began with the stream split among {split or 'no ranks or workers'}, and "
            f"it is now split among {current_split or 'none'}, so samples would be repeated or "
            "missed. Finish the epoch as it began, or start over with load(weights_only=True)."
        )
    if not current_split:
        return (replace(batch, digest=batch.digest * is_exact) for batch in stream.batches())
    sketch, samples = DigestSketch(), stream.samples(by_worker)
    samples = map(sketch.add, samples) if by_rank else samples
    samples = _read_ahead(samples, SKETCH_SIZE * len(prefixes))
    if by_rank:
        batches = _batch_split(loader, _maybe_shuffle(loader, samples, seed), sketch, seed, start)
    else:
        batches = _batch_replicated(loader, samples, seed, start)
    return (replace(each, split=current_split, digest=each.digest * is_exact) for each in batches)


class Stream:
    """One process's pass over an iterable dataset."""

    def __init__(self, loader: RankLoader, seed: int, start: int) -> None:
        self._loader, self._seed, self._start = loader, seed, start
        self._uses_generators = False
        samples = self._read_seeded()
        is_alone = loader.replicas == [[0]] and loader.num_workers < 2
        prefix = list(itertools.islice(samples, 0 if is_alone else _PREFIX_SIZE))
        # A field drawn from the seeded generators is equal even in streams that differ.
        self.prefixes = [digest_fields(prefix, with_labels=not self._uses_generators)]
        self._samples = itertools.chain(prefix, samples)

    def batches(self, first: int = 0, step: int = 1) -> Iterator[LocalBatch]:
        return _batch_replicated(self._loader, self._samples, self._seed, self._start, first, step)

    def samples(self, are_split: bool = False) -> Iterator[Any]:
        return self._samples

    def _read_seeded(self) -> Iterator[Any]:
        """A stream that draws random numbers must draw the same ones on every rank."""
        size = self._loader.micro_batch_size
        with self._seeded(derive_seed(self._seed, "open"), detect_use=True):
            stream = iter(self._loader.dataset)
        for number in itertools.count():
            in_prefix = number * size < _PREFIX_SIZE
            with self._seeded(derive_seed(self._seed, "draw", number), detect_use=in_prefix):
                samples = list(itertools.islice(stream, size))
            yield from samples
            if len(samples) < size:
                return

    @contextmanager
    def _seeded(self, seed: int, detect_use: bool) -> Iterator[None]:
        with seeded(seed):
            before = detect_use and digest_sample(read_generators())
            yield
            self._uses_generators |= detect_use and digest_sample(read_generators()) != before


def _batch_replicated(
    loader: RankLoader, samples: Iterator[Any], seed: int, start: int, first: int = 0, step: int = 1
) -> Iterator[LocalBatch]:
    """For a stream that every rank reads whole. Yields this rank's part of every `step`th batch."""
    samples = itertools.islice(_maybe_shuffle(loader, samples, seed), start, None)
    batches = enumerate(batched(samples, loader.batch_size))
    for number, batch in itertools.islice(batches, first, None, step):
        if len(batch) == loader.batch_size or not loader.drop_last:
            local = loader.collate_local(batch, list, seed, start + number * loader.batch_size)
            ends = [batch[0], batch[-1]] if loader.num_replicas > 1 or loader.is_lazy else []
            yield replace(local, digest=digest_sample(ends))


def _batch_split(
    loader: RankLoader, samples: Iterator[Any], sketch: DigestSketch, seed: int, start: int
) -> Iterator[LocalBatch]:
    """For a dataset that splits itself by rank. Each rank collates only its own samples."""

    def check() -> None:
        remedy = "Give every rank the whole dataset, or split it into parts with nothing in common."
        check_overlap(loader.gather(sketch.export()), "ranks", remedy)

    check()
    if not loader.in_lockstep:
        parts = enumerate(batched(samples, loader.micro_batch_size))
        return (loader.collate_own(part, seed, number) for number, part in parts)
    merged = _RoundRobin(loader, samples)

    def generate() -> Iterator[LocalBatch]:
        offset, next_check = start, 2 * max(start, SKETCH_SIZE * loader.num_replicas)
        deque(merged.advance(start), maxlen=0)
        while True:
            ours = list(merged.advance(offset + loader.batch_size))
            count = merged.offset - offset
            if count < loader.batch_size or offset >= next_check:
                check()
                next_check *= 2
            if count < (loader.batch_size if loader.drop_last else 1):
                return
            local = loader.collate_own(ours, seed, offset, is_last=count < loader.batch_size)
            yield replace(local, global_size=count)
            offset += count

    return generate()


class _RoundRobin:
    """Interleaves the ranks' streams. Ranks exchange only counts, and never samples."""

    def __init__(self, loader: RankLoader, samples: Iterator[Any]) -> None:
        self._loader, self._samples = loader, samples
        self._lengths = [math.inf] * loader.num_replicas
        self._taken = self.offset = 0

    def advance(self, offset: int) -> Iterator[Any]:
        """Yields this rank's samples up to that global offset, or the end. All ranks call it."""
        while True:
            wanted = _count_per_stream(offset, self._lengths)
            for sample in itertools.islice(self._samples, wanted[self._loader.rank] - self._taken):
                self._taken += 1
                yield sample
            taken = self._loader.gather(self._taken)
            if taken == wanted:
                self.offset = sum(taken)
                return
            for rank, count in enumerate(taken):
                self._lengths[rank] = count if count < wanted[rank] else self._lengths[rank]


def _count_per_stream(count: int, lengths: Sequence[float]) -> list[int]:
    """How many of the first `count` interleaved samples come from each stream."""
    counts, live = [0] * len(lengths), list(range(len(lengths)))
    while live and (short := [each for each in live if lengths[each] <= count // len(live)]):
        for stream in short:
            counts[stream] = int(lengths[stream])
        count -= sum(counts[stream] for stream in short)
        live = [stream for stream in live if stream not in short]
    for index, stream in enumerate(live):
        counts[stream] = len(range(index, count, len(live)))
    return counts


def _maybe_shuffle(loader: RankLoader, samples: Iterator[T], seed: int) -> Iterator[T]:
    return _shuffled(samples, random.Random(seed)) if loader.shuffle else samples


def _shuffled(samples: Iterator[T], generator: random.Random) -> Iterator[T]:
    buffer = list(itertools.islice(samples, SHUFFLE_BUFFER))
    for sample in samples:
        index = generator.randrange(len(buffer))
        yield buffer[index]
        buffer[index] = sample
    generator.shuffle(buffer)
    yield from buffer


def _read_ahead(samples: Iterator[T], count: int) -> Iterator[T]:
    """Reads `count` samples now, so that an overlap among them is found before any is used."""
    prefix = deque(itertools.islice(samples, count))
    return itertools.chain((prefix.popleft() for _ in range(len(prefix))), samples)
