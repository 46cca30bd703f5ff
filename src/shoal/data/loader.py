"""Fetches and collates this rank's micro-batches, and reads an epoch of a map-style dataset."""

import itertools
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset

from shoal.data.digests import digest_sample
from shoal.data.order import TABLE_LIMIT, Permutation, balance
from shoal.data.seeds import derive_seed, seeded
from shoal.errors import ConfigError
from shoal.sharding.grads.order import MicroBatch
from shoal.system import platform

T = TypeVar("T")
_FINGERPRINT_SAMPLES = 8
_COMPUTED = "a computed shuffle"  # Checkpoints hold this text.


@dataclass(frozen=True)
class LocalBatch:
    """This rank's part of one global batch."""

    global_size: int  # In samples.
    micro_batches: list[MicroBatch]
    split: str = ""  # How a stream is split, such as "2 ranks", or else how it is shuffled.
    digest: int = 0  # Of a sampler's indices, or of a few samples of a stream that all ranks read.
    count: int = 0  # Of all ranks' micro-batches, unless each has samples of its own.
    load: Callable[[int], MicroBatch] | None = None  # From a lazy loader, any of those.


@dataclass(frozen=True)
class RankLoader:
    dataset: Any
    batch_size: int
    micro_batch_size: int
    shuffle: bool
    drop_last: bool
    collate_fn: Callable[[list[Any]], Any]
    num_workers: int
    rank: int  # The data-parallel rank.
    replicas: list[list[int]]  # The ranks of each, which get the same samples.
    in_lockstep: bool  # Whether all ranks take part in every batch.
    all_gather: Callable[[Any], list[Any]] | None
    sampler: Any = None
    lengths: Any = None
    is_lazy: bool = False  # Whether micro-batches are loaded only once a rank takes them.

    def __post_init__(self) -> None:
        if isinstance(self.dataset, DataLoader):
            raise ConfigError(
                "The engine makes the batches itself, so give it the dataset and not a DataLoader."
            )
        if isinstance(self.dataset, str | bytes | dict) or not (
            self.is_map_style or isinstance(self.dataset, Iterable)
        ):
            raise ConfigError(
                f"A {type(self.dataset).__name__} is not a dataset. Give a sequence of samples, "
                "or an iterable of them."
            )
        if self.sampler is not None:
            _check_sampler(self.sampler, self.is_map_style)
        if self.lengths is not None and not (
            self.is_map_style
            and isinstance(self.lengths, Sized)
            and len(self.lengths) == len(self.dataset)
        ):
            raise ConfigError(
                "lengths must have a number for each sample, of a dataset that can be indexed."
            )

    @property
    def is_map_style(self) -> bool:
        has_items = hasattr(self.dataset, "__getitem__") and hasattr(self.dataset, "__len__")
        return has_items and not isinstance(self.dataset, IterableDataset)

    @property
    def is_iterator(self) -> bool:
        return isinstance(self.dataset, Iterator)

    @cached_property
    def source(self) -> str:
        """A cheap description of the dataset and its order, which ranks and runs compare.

        Checkpoints hold this text, so it must stay as it is.
        """
        what = f"{len(self.dataset)} samples" if self.is_map_style else "a stream"
        if isinstance(self.dataset, Subset):  # An unseeded random_split differs between ranks.
            digest = derive_seed(*map(int, self.dataset.indices[:1000]))
            what = f"the subset {digest:016x} of {what}"
        if self.sampler is not None:
            return f"{what}, with {len(self.sampler)} drawn by a {type(self.sampler).__name__}"
        return what + ", shuffled" * bool(self.shuffle)

    @property
    def epoch_size(self) -> int:
        """In samples."""
        return len(self.dataset if self.sampler is None else self.sampler)

    def count_batches(self, start: int) -> int:
        """The number of batches in an epoch, from sample `start` on."""
        full, rest = divmod(self.epoch_size - start, self.batch_size)
        return full + (rest > 0 and not self.drop_last)

    def fingerprint(self) -> str:
        """A digest of a few samples. It is empty for a stream, or if samples vary between reads."""
        if not (self.is_map_style and len(self.dataset)):
            return ""
        # A dataset that opens its files at first use must not do so before the workers fork.
        digest = self.for_workers()._digest_samples
        return next(iterate_in_workers([len(self.dataset)], min(self.num_workers, 1), digest))

    @property
    def num_replicas(self) -> int:
        return len(self.replicas)

    def gather(self, value: Any) -> list[Any]:
        """Returns one value for each replica. All ranks call it."""
        if not self.all_gather:
            return [value]
        gathered = self.all_gather(value)
        if any(gathered[rank] != gathered[ranks[0]] for ranks in self.replicas for rank in ranks):
            raise ConfigError(
                "Model-parallel ranks read different streams from the dataset. Give "
                'every rank the whole dataset, or split it by engine.mesh["data"].'
            )
        return [gathered[ranks[0]] for ranks in self.replicas]

    def for_workers(self) -> "RankLoader":
        return replace(self, all_gather=None)

    def read_map_style(
        self, seed: int, epoch: int, start: int, split: str | None
    ) -> Iterator[LocalBatch]:
        """Reads one epoch, in the order that `seed` gives, from sample `start` on.

        An epoch that a checkpoint began with a table goes on with it, whatever its size.
        """
        size = len(self.dataset)
        order: torch.Tensor | Permutation | None = None
        if self.sampler is not None:
            order = self._draw(seed, epoch)
        elif self.shuffle and size > TABLE_LIMIT and (not start or split == _COMPUTED):
            order = Permutation(size, seed)
        elif self.shuffle:
            generator = torch.Generator().manual_seed(seed)
            order = torch.randperm(size, generator=generator, device="cpu")
        offsets = range(start, self.epoch_size, self.batch_size)[: self.count_batches(start)]
        read = partial(self.for_workers()._read_batch, order, seed)
        return iterate_in_workers(offsets, self.num_workers, read)

    def fetch(self, indices: Sequence[int]) -> Any:
        if fetch_many := getattr(self.dataset, "__getitems__", None):
            return fetch_many(indices)
        return [self.dataset[index] for index in indices]

    def collate_local(
        self, batch: Sequence[T], fetch: Callable[[Sequence[T]], Any], seed: int, offset: int
    ) -> LocalBatch:
        """Takes this rank's micro-batches from the global batch at `offset` in the epoch."""
        edges = self._cut(len(batch), is_last=len(batch) < self.batch_size)

        def load(number: int) -> MicroBatch:
            with seeded(derive_seed(seed, "load", offset + edges[number])):
                part = batch[edges[number] : edges[number + 1]]
                return MicroBatch(number, len(part), self.collate_fn(fetch(part)))

        count = len(edges) - 1
        if self.is_lazy:
            return LocalBatch(len(batch), [], count=count, load=load)
        ours = list(map(load, range(self.rank, count, self.num_replicas)))
        return LocalBatch(len(batch), ours, count=count)

    def collate_own(
        self, samples: list[Any], seed: int, offset: int, is_last: bool = False
    ) -> LocalBatch:
        """Makes micro-batches of samples that all belong to this rank."""
        micro_batches = []
        parts = (samples[a:b] for a, b in itertools.pairwise(self._cut(len(samples), is_last)))
        for number, part in zip(itertools.count(self.rank, self.num_replicas), parts, strict=False):
            with seeded(derive_seed(seed, "load", offset, number)):
                micro_batches.append(MicroBatch(number, len(part), self.collate_fn(part)))
        return LocalBatch(len(samples), micro_batches)

    def _read_batch(
        self, order: torch.Tensor | Permutation | None, seed: int, offset: int
    ) -> LocalBatch:
        stop = min(offset + self.batch_size, self.epoch_size)
        indices = list(range(offset, stop)) if order is None else order[offset:stop].tolist()
        if self.lengths is not None and self.micro_batch_size > 1:
            edges = self._cut(len(indices), is_last=len(indices) < self.batch_size)
            sizes = [b - a for a, b in itertools.pairwise(edges)]
            groups = balance([int(self.lengths[index]) for index in indices], sizes)
            indices = [indices[place] for group in groups for place in group]
        batch = self.collate_local(indices, self.fetch, seed, offset)
        if isinstance(order, Permutation):
            return replace(batch, split=_COMPUTED)
        return batch if self.sampler is None else replace(batch, digest=derive_seed(indices))

    def _cut(self, samples: int, is_last: bool) -> list[int]:
        """The micro-batches' edges. A short batch is cut evenly, so no lone sample is left over."""
        edges = [*range(0, samples, self.micro_batch_size), samples]
        if not (is_last and self.in_lockstep and samples):
            return edges
        size, extras = divmod(samples, len(edges) - 1)
        return [number * size + min(number, extras) for number in range(len(edges))]

    def _draw(self, seed: int, epoch: int) -> torch.Tensor:
        """It draws alike on every rank, and again after a resume."""
        sampler = self.sampler
        if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
            generator.manual_seed(seed)
        with seeded(seed):
            getattr(sampler, "set_epoch", int)(epoch)
            indices = list(sampler)
        if len(indices) != len(sampler) or not all(hasattr(i, "__index__") for i in indices[:1]):
            raise ConfigError(
                f"The {type(sampler).__name__} must yield single indices, as many as its length. "
                "The engine makes the batches itself."
            )
        return torch.tensor(list(map(int, indices)), dtype=torch.int64, device="cpu")

    def _digest_samples(self, size: int) -> str:
        indices, digests = range(0, size, -(-size // _FINGERPRINT_SAMPLES)), set()
        for _ in range(2):
            with seeded(0):
                digests.add(digest_sample(self.fetch(list(indices))))
        return f"{digests.pop():016x}" if len(digests) == 1 else ""


def _check_sampler(sampler: Any, is_map_style: bool) -> None:
    if not is_map_style:
        raise ConfigError("A sampler needs a dataset that can be indexed, and this is a stream.")
    if isinstance(sampler, DistributedSampler):
        raise ConfigError("The engine divides the samples among the ranks. Leave out the sampler.")
    if not (isinstance(sampler, Iterable) and isinstance(sampler, Sized)):
        raise ConfigError("sampler must have a length, and yield the indices of an epoch.")


def iterate_in_workers(items: Any, workers: int, transform: Callable[[Any], T]) -> Iterator[T]:
    """Like `map(transform, items)`, in DataLoader workers. With 0 it runs in this process."""
    rng = torch.Generator()  # Otherwise the loader would draw from the user's generator.
    options: dict[str, Any] = {"collate_fn": transform, "num_workers": workers, "generator": rng}
    if callable(signal.getsignal(signal.SIGTERM)):
        options["worker_init_fn"] = _outlive_sigterm
    return iter(DataLoader(items, None, **options))


def _outlive_sigterm(_: int) -> None:
    """Schedulers signal all of a job's processes, and a rank that handles that needs more data."""
    platform.end_only_on_parents_sigterm()


def batched(samples: Iterator[T], size: int) -> Iterator[list[T]]:
    while part := list(itertools.islice(samples, size)):
        yield part
