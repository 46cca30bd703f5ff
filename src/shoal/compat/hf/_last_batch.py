"""Keeps an epoch's last batch short, where Accelerate would pad it with repeated samples."""

from collections.abc import Callable, Iterator, Sized
from itertools import islice
from typing import Any

import torch
from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher, IterableDatasetShard
from accelerate.utils import recursively_apply
from torch.utils.data import IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from shoal.compat.hf._accelerator import Accelerator


class _UnpaddedSampler(BatchSamplerShard):  # type: ignore[misc]
    """A rank without a last micro-batch repeats rank 0's, only to stay in lockstep."""

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self.batch_sampler)
        while group := list(islice(batches, self.num_processes)):
            yield group[self.process_index if self.process_index < len(group) else 0]


class _UnpaddedStream(IterableDatasetShard):  # type: ignore[misc]
    """The same for a stream that each rank reads for itself."""

    has_repeated = False

    def __iter__(self) -> Iterator[Any]:
        (unsplit := IterableDatasetShard(self.dataset)).epoch = getattr(self, "epoch", 0)
        samples, size = iter(unsplit), self.batch_size
        while group := list(islice(samples, size * self.num_processes)):
            own = group[self.process_index * size :][:size]
            self.has_repeated = not own
            yield from own or group[:size]


class Evaluation:
    """Replaces two Trainer methods, so that an evaluation counts each sample of a stream once.

    Transformers repeats each loss for a full micro-batch, and relies on Accelerate to drop the
    excess. That is correct only for a map-style dataset.
    """

    def __init__(
        self, accelerator: Accelerator, predict: Callable[..., Any], gather: Callable[[Any], Any]
    ) -> None:
        self._accelerator, self._predict, self._gather = accelerator, predict, gather
        self._samples: int | None = None  # Those that count, in the last micro-batch.
        self._is_loss_next = False

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **options: Any) -> Any:
        loader = self._accelerator.unpadded
        if self._accelerator.is_at_short_batch and isinstance(loader.dataset, IterableDataset):
            counted = without_repeats(loader, inputs)
            self._samples = 0 if counted is None else find_batch_size(counted)
            inputs = inputs if counted is None else counted
        loss, *outputs = self._predict(model, inputs, *args, **options)
        self._is_loss_next = loss is not None
        return loss, *outputs

    def gather_function(self, values: Any) -> Any:
        if self._is_loss_next or self._samples == 0:
            values = recursively_apply(lambda rows: torch.atleast_1d(rows)[: self._samples], values)
        self._is_loss_next = False
        return self._gather(values)


def stop_padding(loader: Any) -> None:
    stream = getattr(loader, "dataset", None)
    if isinstance(stream, IterableDatasetShard) and not (stream.drop_last or stream.split_batches):
        # A worker could not tell its rank of a repeat.
        stream.__class__ = IterableDatasetShard if loader.num_workers else _UnpaddedStream
    for each in _samplers_of(loader):
        if not (each.drop_last or each.split_batches) and isinstance(each.batch_sampler, Sized):
            each.__class__, each.even_batches = _UnpaddedSampler, True


def without_repeats(loader: Any, batch: Any) -> Any:
    """This rank's last micro-batch of the epoch without padding, or None if it is all padding."""
    for sampler in _samplers_of(loader):
        if isinstance(sampler, _UnpaddedSampler):
            last = (len(sampler.batch_sampler) - 1) % sampler.num_processes
            return batch if sampler.process_index <= last else None
    if isinstance(stream := getattr(loader, "dataset", None), _UnpaddedStream):
        return None if stream.has_repeated else batch
    if isinstance(loader, DataLoaderDispatcher) and not loader._drop_last:  # Rank 0 reads a stream.
        rank, ranks = loader.state.process_index, loader.state.num_processes
        per_rank = -(-loader.remainder // ranks)
        if (rows := loader.remainder - rank * per_rank) < per_rank:
            return loader.slice_fn(batch, slice(rows), rank, ranks) if rows > 0 else None
    return batch


def _samplers_of(loader: Any) -> Iterator[Any]:
    for name in ("batch_sampler", "sampler"):
        sampler = getattr(loader, name, None)
        while sampler is not None and not isinstance(sampler, BatchSamplerShard):
            sampler = getattr(sampler, "batch_sampler", None)  # A resume wraps it.
        if sampler is not None:
            yield sampler
