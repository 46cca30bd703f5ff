"""Reads an iterable dataset in DataLoader workers.

If every worker has the whole stream, they collate its batches round-robin. If the stream is split
among workers or ranks, they send samples, and the rank makes the batches.
"""

import io
import itertools
import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shoal.data.digests import SKETCH_SIZE, DigestSketch, check_overlap
from shoal.data.loader import LocalBatch, batched, iterate_in_workers

if TYPE_CHECKING:
    from shoal.data.streams import Stream

T = TypeVar("T")
_CHUNK_SIZE = 32  # The samples that a worker sends at a time.
_UNDECIDED, _COLLATE, _FIRST_SENDS, _ALL_SEND = range(4)
_END = object()


class _Worker(IterableDataset[tuple[int, Any]]):
    """Yields (worker id, items). The items may be empty, and are None at the end."""

    def __init__(self, open_stream: Callable[[], "Stream"]) -> None:
        self._open_stream = open_stream
        self.mode = multiprocessing.RawValue("i", _UNDECIDED)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        worker, stream = get_worker_info(), self._open_stream()
        assert worker
        yield worker.id, stream.prefixes
        while self.mode.value == _UNDECIDED:  # No busy wait: prefetching is bounded.
            yield worker.id, []
        if self.mode.value == _COLLATE:
            batches = stream.batches(worker.id, worker.num_workers)
            yield from ((worker.id, [batch]) for batch in batches)
        elif self.mode.value == _ALL_SEND or worker.id == 0:
            for samples in batched(stream.samples(), _CHUNK_SIZE):
                yield worker.id, _PickledSamples(samples)
        yield worker.id, None


class WorkerStreams:
    """The workers' streams, behind the interface of `Stream`."""

    def __init__(self, open_stream: Callable[[], "Stream"], count: int) -> None:
        self._worker = _Worker(open_stream)
        self._messages = iterate_in_workers(self._worker, count, tuple)
        self._queues: list[deque[Any]] = [deque() for _ in range(count)]
        self.prefixes = [next(self._items_from(number)) for number in range(count)]

    def batches(self) -> Iterator[LocalBatch]:
        self._worker.mode.value = _COLLATE
        return _round_robin(map(self._items_from, range(len(self._queues))))

    def samples(self, are_split: bool) -> Iterator[Any]:
        self._worker.mode.value = _ALL_SEND if are_split else _FIRST_SENDS
        return self._merge() if are_split else self._items_from(0)

    def _merge(self) -> Iterator[Any]:
        sketches = [DigestSketch() for _ in self._queues]
        streams = (map(each.add, self._items_from(number)) for number, each in enumerate(sketches))
        next_check = SKETCH_SIZE * len(sketches)
        for count, sample in enumerate(itertools.chain(_round_robin(streams), [_END]), 1):
            if count == next_check or sample is _END:
                remedy = "Split it by get_worker_info() into parts with nothing in common."
                check_overlap((each.export() for each in sketches), "workers", remedy)
                next_check *= 2
            if sample is not _END:
                yield sample

    def _items_from(self, number: int) -> Iterator[Any]:
        queue = self._queues[number]
        while True:
            while not queue:
                sender, items = next(self._messages)
                self._queues[sender].extend([_END] if items is None else items)
            if (item := queue.popleft()) is _END:
                return
            yield item


class _PickledSamples(pickle.Pickler):
    """Pickles samples by value. Torch's shared memory would keep a file open for each tensor."""

    def __init__(self, samples: list[Any]) -> None:
        super().__init__(file := io.BytesIO())
        self.dump(samples)
        self._bytes = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._bytes,)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor:
            return NotImplemented
        with suppress(TypeError, RuntimeError):
            return torch.from_numpy, (value.numpy(),)
        return value.detach().clone().__reduce_ex__(pickle.DEFAULT_PROTOCOL)  # It may be a view.


def _round_robin(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    live = deque(streams)
    while live:
        for item in itertools.islice(stream := live.popleft(), 1):
            live.append(stream)
            yield item
