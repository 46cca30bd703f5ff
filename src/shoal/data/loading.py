"""Reads one epoch of a dataset, and collates this rank's micro-batches of each batch."""

import itertools
import random
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from shoal.data.seeds import derive_seed, seeded
from shoal.errors import ConfigError
from shoal.sharding.turns import MicroBatch

T = TypeVar("T")
SHUFFLE_BUFFER = 1024  # The samples of a stream from which the next one is drawn.


@dataclass(frozen=True)
class Share:
    """This rank's part of one batch."""

    samples: int  # In the whole batch.
    micro_batches: list[MicroBatch]


@dataclass(frozen=True)
class Reader:
    dataset: Any
    batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    workers: int
    rank: int
    ranks: int

    def __post_init__(self) -> None:
        if isinstance(self.dataset, DataLoader):
            raise ConfigError(
                "The engine makes the batches itself, so give it the dataset and not a DataLoader."
            )
        if isinstance(self.dataset, str | bytes | dict) or not (
            self.indexed or isinstance(self.dataset, Iterable)
        ):
            raise ConfigError(
                f"A {type(self.dataset).__name__} is not a dataset. Give a sequence of samples, "
                "or an iterable of them."
            )
        if self.workers > 1 and not self.indexed:
            warnings.warn(
                "An iterable dataset gets one worker on each rank, as more would reorder it.",
                stacklevel=5,
            )

    @property
    def indexed(self) -> bool:
        has_items = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        return has_items and not isinstance(self.dataset, IterableDataset)

    @cached_property
    def source(self) -> str:
        """The dataset and its order, as far as ranks and runs can cheaply compare them.

        Checkpoints hold this text, so it must stay as it is.
        """
        what = f"{len(self.dataset)} samples" if self.indexed else "a stream"
        if isinstance(self.dataset, Subset):  # An unseeded random_split differs between ranks.
            what = (
                f"the subset {derive_seed(*map(int, self.dataset.indices[:1000])):016x} of {what}"
            )
        return what + ", shuffled" * bool(self.shuffle)

    def count_batches(self, start: int) -> int:
        """In an epoch, from sample `start` on."""
        full, rest = divmod(len(self.dataset) - start, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def read(self, seed: int, start: int) -> Iterator[Share]:
        """The epoch that `seed` stands for, from sample `start` on."""
        epoch = (
            _IndexedEpoch(self, seed, start) if self.indexed else _StreamEpoch(self, seed, start)
        )
        if self.workers == 0 and isinstance(epoch, _StreamEpoch):
            return iter(epoch)
        loader = DataLoader(
            epoch,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.workers if self.indexed else 1,
            generator=torch.Generator(),  # Or it would draw from the user's.
        )
        return iter(loader)

    def deal(
        self, batch: Sequence[T], fetch: Callable[[Sequence[T]], Any], seed: int, position: int
    ) -> Share:
        micro_batches = []
        for number in range(self.rank, -(-len(batch) // self.micro_batch_size), self.ranks):
            first = number * self.micro_batch_size
            with seeded(derive_seed(seed, "load", position + first)):
                part = batch[first : first + self.micro_batch_size]
                micro_batches.append(MicroBatch(number, len(part), self.collate(fetch(part))))
        return Share(len(batch), micro_batches)


class _IndexedEpoch(Dataset[Share]):
    def __init__(self, reader: Reader, seed: int, start: int) -> None:
        self._reader, self._seed, self._start = reader, seed, start
        self._order = torch.arange(len(reader.dataset), device="cpu")
        if reader.shuffle:
            generator = torch.Generator().manual_seed(seed)
            torch.randperm(len(self._order), generator=generator, out=self._order)

    def __len__(self) -> int:
        return self._reader.count_batches(self._start)

    def __getitem__(self, number: int) -> Share:
        position = self._start + number * self._reader.batch_size
        indices = self._order[position : position + self._reader.batch_size].tolist()
        return self._reader.deal(indices, self._fetch, self._seed, position)

    def _fetch(self, indices: Sequence[int]) -> Any:
        dataset = self._reader.dataset
        if fetch_many := getattr(dataset, "__getitems__", None):
            return fetch_many(indices)
        return [dataset[index] for index in indices]


class _StreamEpoch(IterableDataset[Share]):
    """Every rank reads the whole stream, and keeps its share."""

    def __init__(self, reader: Reader, seed: int, start: int) -> None:
        self._reader, self._seed, self._start = reader, seed, start

    def __iter__(self) -> Iterator[Share]:
        reader, position = self._reader, self._start
        samples = self._draw()
        if reader.shuffle:
            samples = _shuffled(samples, random.Random(self._seed))
        samples = itertools.islice(samples, position, None)
        while batch := list(itertools.islice(samples, reader.batch_size)):
            if len(batch) < reader.batch_size and reader.drop_last:
                return
            yield reader.deal(batch, list, self._seed, position)
            position += len(batch)

    def _draw(self) -> Iterator[Any]:
        """A stream that draws random numbers must draw the same ones on every rank."""
        with seeded(derive_seed(self._seed, "open")):
            stream = iter(self._reader.dataset)
        size = self._reader.micro_batch_size
        for number in itertools.count():
            with seeded(derive_seed(self._seed, "draw", number)):
                samples = list(itertools.islice(stream, size))
            yield from samples
            if len(samples) < size:
                return


def _shuffled(samples: Iterator[T], generator: random.Random) -> Iterator[T]:
    buffer = list(itertools.islice(samples, SHUFFLE_BUFFER))
    for sample in samples:
        place = generator.randrange(len(buffer))
        yield buffer[place]
        buffer[place] = sample
    generator.shuffle(buffer)
    yield from buffer


def _unchanged(share: Any) -> Any:
    return share
