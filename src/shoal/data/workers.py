"""Reads an iterable dataset in worker processes.

If they all have the whole stream, they take turns to collate its batches. If the stream is split
among workers or ranks, they send its samples, and the rank makes the batches.
"""

import io
import itertools
import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeVar

import torch
from torch.utils.data import IterableDataset, get_worker_info

from shoal.data.digests import SKETCH, Sketch, refuse_overlap
from shoal.data.reader import Share, cut, in_workers

T = TypeVar("T")
_CHUNK = 32  # The samples that a worker sends at a time.
_UNDECIDED, _COLLATE, _FIRST_SENDS, _ALL_SEND = range(4)
_END = object()


class Stream(Protocol):
    heads: list[list[list[int]]]  # The digests of its first samples.

    def shares(self, first: int, step: int) -> Iterator[Share]: ...
    def samples(self) -> Iterator[Any]: ...


class _Worker(IterableDataset[tuple[int, Any]]):
    """It sends its number with a list of items, which may be empty, and at last with None."""

    def __init__(self, open_stream: Callable[[], Stream]) -> None:
        self._open_stream = open_stream
        self.task = multiprocessing.RawValue("i", _UNDECIDED)

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        worker, stream = get_worker_info(), self._open_stream()
        assert worker
        yield worker.id, stream.heads
        while self.task.value == _UNDECIDED:  # The loader asks for only a few items ahead.
            yield worker.id, []
        if self.task.value == _COLLATE:
            shares = stream.shares(worker.id, worker.num_workers)
            yield from ((worker.id, [share]) for share in shares)
        elif self.task.value == _ALL_SEND or worker.id == 0:
            yield from ((worker.id, _Packed(each)) for each in cut(stream.samples(), _CHUNK))
        yield worker.id, None


class InWorkers:
    """The workers' streams, as if this process read them."""

    def __init__(self, open_stream: Callable[[], Stream], count: int) -> None:
        self._worker = _Worker(open_stream)
        self._messages = in_workers(self._worker, count)
        self._queues: list[deque[Any]] = [deque() for _ in range(count)]
        self.heads = [next(self._of_worker(number)) for number in range(count)]

    def shares(self) -> Iterator[Share]:
        self._worker.task.value = _COLLATE
        return _rotate(map(self._of_worker, range(len(self._queues))))

    def samples(self, are_split: bool) -> Iterator[Any]:
        self._worker.task.value = _ALL_SEND if are_split else _FIRST_SENDS
        return self._merge() if are_split else self._of_worker(0)

    def _merge(self) -> Iterator[Any]:
        sketches = [Sketch() for _ in self._queues]
        streams = (map(each.add, self._of_worker(number)) for number, each in enumerate(sketches))
        due = SKETCH * len(sketches)
        for count, sample in enumerate(itertools.chain(_rotate(streams), [_END]), 1):
            if count == due or sample is _END:
                advice = "Split it by get_worker_info() into parts with nothing in common."
                refuse_overlap((each.export() for each in sketches), "workers", advice)
                due *= 2
            if sample is not _END:
                yield sample

    def _of_worker(self, number: int) -> Iterator[Any]:
        queue = self._queues[number]
        while True:
            while not queue:
                sender, items = next(self._messages)
                self._queues[sender].extend([_END] if items is None else items)
            if (item := queue.popleft()) is _END:
                return
            yield item


class _Packed(pickle.Pickler):
    """Samples on their way from a worker. Torch would keep a file open for each of the tensors."""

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


def _rotate(streams: Iterable[Iterator[T]]) -> Iterator[T]:
    live = deque(streams)
    while live:
        for item in itertools.islice(stream := live.popleft(), 1):
            live.append(stream)
            yield item
