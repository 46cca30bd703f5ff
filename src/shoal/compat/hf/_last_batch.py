"""Keeps an epoch's last batch short, where Accelerate would fill it with samples from the first."""

from collections.abc import Iterator, Sized
from itertools import islice
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard


class _Shard(BatchSamplerShard):  # type: ignore[misc]
    """A rank that is left without a last micro-batch repeats rank 0's, only to keep pace."""

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.batch_sampler)
        while dealt := list(islice(batches, self.num_processes)):
            yield dealt[self.process_index if self.process_index < len(dealt) else 0]


class _StreamShard(IterableDatasetShard):  # type: ignore[misc]
    """The same for a stream that each rank reads for itself."""

    has_repeated = False

    def __iter__(self) -> Iterator[Any]:
        (whole := IterableDatasetShard(self.dataset)).epoch = getattr(self, "epoch", 0)
        samples, size = iter(whole), self.batch_size
        while dealt := list(islice(samples, size * self.num_processes)):
            own = dealt[self.process_index * size :][:size]
            self.has_repeated = not own
            yield from own or dealt[:size]


def stop_padding(loader: Any) -> None:
    stream = getattr(loader, "dataset", None)
    if isinstance(stream, IterableDatasetShard) and not (stream.drop_last or stream.split_batches):
        # A worker could not tell its rank of a repeat.
        stream.__class__ = IterableDatasetShard if loader.num_workers else _StreamShard
    for shard in _shards_of(loader):
        if not (shard.drop_last or shard.split_batches) and isinstance(shard.batch_sampler, Sized):
            shard.__class__, shard.even_batches = _Shard, True


def without_repeats(loader: Any, batch: Any) -> Any:
    """What counts of this rank's last micro-batch in the epoch, or None if nothing does."""
    for shard in _shards_of(loader):
        if isinstance(shard, _Shard):
            last = (len(shard.batch_sampler) - 1) % shard.num_processes
            return batch if shard.process_index <= last else None
    if isinstance(stream := getattr(loader, "dataset", None), _StreamShard):
        return None if stream.has_repeated else batch
    if isinstance(loader, DataLoaderDispatcher) and not loader._drop_last:  # Rank 0 reads a stream.
        rank, ranks = loader.state.process_index, loader.state.num_processes
        share = -(-loader.remainder // ranks)
        if (rows := loader.remainder - rank * share) < share:
            return loader.slice_fn(batch, slice(rows), rank, ranks) if rows > 0 else None
    return batch


def _shards_of(loader: Any) -> Iterator[Any]:
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        while sampler is not None and not isinstance(sampler, BatchSamplerShard):
            sampler = getattr(sampler, "batch_sampler", None)  # A resume wraps it.
        if sampler is not None:
            yield sampler
