"""Collates this rank's micro-batches of each batch, and reads an epoch of an indexed dataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from shoal.data.digests import digest_sample
from shoal.data.seeds import derive_seed, seeded
from shoal.errors import ConfigError
from shoal.sharding.grads.order import MicroBatch

T = TypeVar("T")
_PROBES = 8  # The samples in a fingerprint.


@dataclass(frozen=True)
class Share:
    """This rank's part of one batch."""

    samples: int  # In the whole batch.
    micro_batches: list[MicroBatch]
    split: str = ""  # Among what its stream is split.
    digest: int = 0  # Of some samples of a stream that all ranks read.


@dataclass(frozen=True)
class Reader:
    dataset: Any
    batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool
    collate: Callable[[list[Any]], Any]
    workers: int
    rank: int  # With `ranks`, it counts replicas,
    ranks: int
    replica_size: int  # which have this many ranks each.
    in_lockstep: bool  # Whether all ranks take each batch.
    all_gather: Callable[[Any], list[Any]] | None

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

    @property
    def indexed(self) -> bool:
        has_items = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        return has_items and not isinstance(self.dataset, IterableDataset)

    @property
    def is_used_up_by_reading(self) -> bool:
        return isinstance(self.dataset, Iterator)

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

    def fingerprint(self) -> str:
        """Of a few samples. It is empty for a stream, and for samples that differ each time."""
        # A dataset that opens its files at first use must not do so before the workers fork.
        is_known = self.indexed and len(self.dataset)
        return (
            next(in_workers(_Fingerprint(self.for_workers()), min(self.workers, 1)))
            if is_known
            else ""
        )

    def gather(self, value: Any) -> list[Any]:
        """Every replica's. All ranks call it."""
        everyones = self.all_gather(value) if self.all_gather else [value]
        firsts = everyones[:: self.replica_size]
        if any(each != firsts[rank // self.replica_size] for rank, each in enumerate(everyones)):
            raise ConfigError(
                "Ranks that hold parts of one model read different streams from the dataset. Give "
                'every rank the whole of it, or split it by engine.mesh["data"].'
            )
        return firsts

    def for_workers(self) -> "Reader":
        return replace(self, all_gather=None)

    def read_indexed(self, seed: int, start: int) -> Iterator[Share]:
        """The epoch that `seed` stands for, from sample `start` on."""
        return in_workers(_IndexedEpoch(self.for_workers(), seed, start), self.workers)

    def fetch(self, indices: Sequence[int]) -> Any:
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]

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

    def deal_own(self, samples: list[Any], seed: int, position: int) -> Share:
        """For samples that are all this rank's."""
        micro_batches = []
        parts = cut(iter(samples), self.micro_batch_size)
        for number, part in zip(itertools.count(self.rank, self.ranks), parts, strict=False):
            with seeded(derive_seed(seed, "load", position, number)):
                micro_batches.append(MicroBatch(number, len(part), self.collate(part)))
        return Share(len(samples), micro_batches)


class _Fingerprint(Dataset[str]):
    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __len__(self) -> int:
        return 1

    def __getitem__(self, _: int) -> str:
        size, digests = len(self._reader.dataset), set()
        for _ in range(2):
            with seeded(0):
                digests.add(
                    digest_sample(self._reader.fetch(list(range(0, size, -(-size // _PROBES)))))
                )
        return f"{digests.pop():016x}" if len(digests) == 1 else ""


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
        return self._reader.deal(indices, self._reader.fetch, self._seed, position)


def in_workers(dataset: Dataset[T], workers: int) -> Iterator[T]:
    loader = DataLoader(
        dataset,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        generator=torch.Generator(),  # Or it would draw from the user's.
    )
    return iter(loader)


def cut(samples: Iterator[T], size: int) -> Iterator[list[T]]:
    while part := list(itertools.islice(samples, size)):
        yield part


def _unchanged(share: Any) -> Any:
    return share
