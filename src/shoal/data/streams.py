"""Reads one epoch of an iterable dataset, so that each sample is used once.

Such a dataset may give every rank and worker the same stream, or split itself among them. Their
first samples show which. Streams that differ are taken in rotation, a sample from each.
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
    SKETCH,
    Sketch,
    are_one_stream,
    digest_fields,
    digest_sample,
    refuse_overlap,
)
from shoal.data.reader import Reader, Share, cut
from shoal.data.seeds import derive_seed, read_generators, seeded
from shoal.data.workers import InWorkers
from shoal.errors import ConfigError

T = TypeVar("T")
SHUFFLE_BUFFER = 1024  # The samples of a stream from which the next one is drawn.
_HEAD = 16  # The samples by which streams are compared.


def read_stream(reader: Reader, seed: int, start: int, split: str | None) -> Iterator[Share]:
    """`split` is how the stream was split while its first `start` samples were read, if known."""
    opening = partial(_Stream, reader.for_workers(), seed, start)
    # Copies of a plain iterator would share the offset of any file that it has open.
    is_plain = reader.is_used_up_by_reading and not isinstance(reader.dataset, Dataset)
    stream = InWorkers(opening, 1 if is_plain else reader.workers) if reader.workers else opening()
    heads = stream.heads[:1] if are_one_stream(stream.heads, "workers") else stream.heads
    everyones = reader.gather(heads)
    by_rank = not are_one_stream([list(itertools.chain(*each)) for each in everyones], "ranks")
    workers, is_exact = max(map(len, everyones)), all(each == heads for each in everyones)
    parts = [f"{reader.ranks} ranks"] * by_rank + [f"{workers} workers"] * (workers > 1)
    found = " and ".join(parts)
    if start and split not in (None, found):
        raise ConfigError(
            f"This epoch began with the stream split among {split or 'no ranks or workers'}, and "
            f"it is now split among {found or 'none'}, so samples would be repeated or missed. "
            "Finish the epoch as it began, or start over with load(weights_only=True)."
        )
    if not found:
        return (replace(share, digest=share.digest * is_exact) for share in stream.shares())
    sketch, samples = Sketch(), stream.samples(len(heads) > 1)
    samples = _read_ahead(map(sketch.add, samples) if by_rank else samples, SKETCH * len(heads))
    if by_rank:
        shares = _deal_own(reader, _in_order(reader, samples, seed), sketch, seed, start)
    else:
        shares = _deal_whole(reader, samples, seed, start)
    return (replace(share, split=found, digest=share.digest * is_exact) for share in shares)


class _Stream:
    """As one process reads it."""

    def __init__(self, reader: Reader, seed: int, start: int) -> None:
        self._reader, self._seed, self._start = reader, seed, start
        self._draws_numbers = False
        samples = self._draw()
        is_alone = reader.ranks * reader.replica_size == 1 and reader.workers < 2
        head = list(itertools.islice(samples, 0 if is_alone else _HEAD))
        # A field that comes from the generators is the same in streams that are not.
        self.heads = [digest_fields(head, with_labels=not self._draws_numbers)]
        self._samples = itertools.chain(head, samples)

    def shares(self, first: int = 0, step: int = 1) -> Iterator[Share]:
        return _deal_whole(self._reader, self._samples, self._seed, self._start, first, step)

    def samples(self, are_split: bool = False) -> Iterator[Any]:
        return self._samples

    def _draw(self) -> Iterator[Any]:
        """A stream that draws random numbers must draw the same ones on every rank."""
        size = self._reader.micro_batch_size
        with self._seeded(derive_seed(self._seed, "open"), is_watched=True):
            stream = iter(self._reader.dataset)
        for number in itertools.count():
            with self._seeded(derive_seed(self._seed, "draw", number), number * size < _HEAD):
                samples = list(itertools.islice(stream, size))
            yield from samples
            if len(samples) < size:
                return

    @contextmanager
    def _seeded(self, seed: int, is_watched: bool) -> Iterator[None]:
        with seeded(seed):
            before = is_watched and digest_sample(read_generators())
            yield
            self._draws_numbers |= is_watched and digest_sample(read_generators()) != before


def _deal_whole(
    reader: Reader, samples: Iterator[Any], seed: int, start: int, first: int = 0, step: int = 1
) -> Iterator[Share]:
    """Every rank has the whole stream, and keeps its share of every `step`th batch."""
    samples = itertools.islice(_in_order(reader, samples, seed), start, None)
    batches = enumerate(cut(samples, reader.batch_size))
    for number, batch in itertools.islice(batches, first, None, step):
        if len(batch) == reader.batch_size or not reader.drop_last:
            share = reader.deal(batch, list, seed, start + number * reader.batch_size)
            ends = [batch[0], batch[-1]] if reader.ranks > 1 else []
            yield replace(share, digest=digest_sample(ends))


def _deal_own(
    reader: Reader, samples: Iterator[Any], sketch: Sketch, seed: int, start: int
) -> Iterator[Share]:
    """Each rank has a stream of its own, and makes its micro-batches of that."""

    def check() -> None:
        advice = "Give every rank the whole dataset, or split it into parts with nothing in common."
        refuse_overlap(reader.gather(sketch.export()), "ranks", advice)

    check()
    if not reader.in_lockstep:
        parts = enumerate(cut(samples, reader.micro_batch_size))
        return (reader.deal_own(part, seed, number) for number, part in parts)
    rotation = _Rotation(reader, samples)

    def deal() -> Iterator[Share]:
        position, due = start, 2 * max(start, SKETCH * reader.ranks)
        deque(rotation.advance(start), maxlen=0)
        while True:
            ours = list(rotation.advance(position + reader.batch_size))
            count = rotation.position - position
            if count < reader.batch_size or position >= due:
                check()
                due *= 2
            if count < (reader.batch_size if reader.drop_last else 1):
                return
            yield replace(reader.deal_own(ours, seed, position), samples=count)
            position += count

    return deal()


class _Rotation:
    """The ranks' streams as one, without any sample leaving its rank."""

    def __init__(self, reader: Reader, samples: Iterator[Any]) -> None:
        self._reader, self._samples = reader, samples
        self._lengths = [math.inf] * reader.ranks
        self._taken = self.position = 0

    def advance(self, position: int) -> Iterator[Any]:
        """This rank's samples up to there, or up to the end. All ranks call it."""
        while True:
            wanted = _divide(position, self._lengths)
            for sample in itertools.islice(self._samples, wanted[self._reader.rank] - self._taken):
                self._taken += 1
                yield sample
            taken = self._reader.gather(self._taken)
            if taken == wanted:
                self.position = sum(taken)
                return
            for rank, count in enumerate(taken):
                self._lengths[rank] = count if count < wanted[rank] else self._lengths[rank]


def _divide(count: int, lengths: Sequence[float]) -> list[int]:
    """How many of the first `count` samples of a rotation come from each stream."""
    shares, live = [0] * len(lengths), list(range(len(lengths)))
    while live and (short := [each for each in live if lengths[each] <= count // len(live)]):
        for stream in short:
            shares[stream] = int(lengths[stream])
        count -= sum(shares[stream] for stream in short)
        live = [stream for stream in live if stream not in short]
    for place, stream in enumerate(live):
        shares[stream] = len(range(place, count, len(live)))
    return shares


def _in_order(reader: Reader, samples: Iterator[T], seed: int) -> Iterator[T]:
    return _shuffled(samples, random.Random(seed)) if reader.shuffle else samples


def _shuffled(samples: Iterator[T], generator: random.Random) -> Iterator[T]:
    buffer = list(itertools.islice(samples, SHUFFLE_BUFFER))
    for sample in samples:
        place = generator.randrange(len(buffer))
        yield buffer[place]
        buffer[place] = sample
    generator.shuffle(buffer)
    yield from buffer


def _read_ahead(samples: Iterator[T], count: int) -> Iterator[T]:
    """So that an overlap among the first samples is found before any is used."""
    head = deque(itertools.islice(samples, count))
    return itertools.chain((head.popleft() for _ in range(len(head))), samples)
