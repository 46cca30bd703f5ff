"""The iterators that `Engine.batches` returns."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import torch

from shoal._utils.torch_internals import tree_map
from shoal.data.position import Position
from shoal.data.reader import Reader, Share
from shoal.data.script import Location
from shoal.data.seeds import derive_seed, preserving_generators, seed_generators
from shoal.data.streams import read_stream
from shoal.errors import ConfigError
from shoal.sharding.grads.order import micro_batch_loop

T = TypeVar("T")


class MicroBatches:
    """This rank's share of one batch. It may be empty, and may be looped over more than once."""

    def __init__(self, share: Share, seed: int, device: torch.device) -> None:
        self._share, self._seed, self._device = share, seed, device

    def __len__(self) -> int:
        return len(self._share.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        with micro_batch_loop() as announce, preserving_generators():
            for micro_batch in self._share.micro_batches:
                announce(replace(micro_batch))
                seed_generators(derive_seed(self._seed, micro_batch.number))
                yield move(micro_batch.contents, self._device)


def move(batch: Any, device: torch.device) -> Any:
    """Besides tensors it moves what has a `to`, as the batches of Hugging Face and PyG do."""
    if device.type == "cpu":
        return batch
    return tree_map(lambda part: part.to(device) if hasattr(part, "to") else part, batch)


class Repeatable(Iterator[T]):
    """An iterator that starts over if a loop meets it used up, as a DataLoader would."""

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start
        self._items: Iterator[T] | None = start()

    def __iter__(self) -> Self:
        self._items = self._items or self._start()
        return self

    def __next__(self) -> T:
        try:
            return next(self._items or iter(()))
        except BaseException:
            self._items = None
            raise


class Batches(Repeatable[MicroBatches]):
    """One item per optimizer step. It has a length if the dataset does."""

    def __init__(
        self,
        reader: Reader,
        epochs: int | None,
        seed: int,
        position: Position,
        device: torch.device,
    ) -> None:
        self._site = position.script.call_site()
        super().__init__(partial(_deal, reader, epochs, seed, position, device, self._site))
        self._reader, self._epochs, self._position = reader, epochs, position

    def __len__(self) -> int:
        """The steps that a loop over it would take now."""
        reader, epochs, position = self._reader, self._epochs, self._position
        if epochs is None:
            raise TypeError("endless batches have no length")
        whole = reader.count_batches(0)
        found = position.find_start(position.describe(reader, self._site), reader, epochs)
        done, start = found if found and epochs else (epochs, 0)
        left = max(reader.count_batches(start) + (epochs - done - 1) * whole, 0)
        return left if left or position.is_restored else epochs * whole


def read_epoch(
    reader: Reader, seed: int, start: int = 0, split: str | None = None
) -> Iterator[Share]:
    if reader.indexed:
        return reader.read_indexed(seed, start)
    return read_stream(reader, seed, start, split)


def _deal(
    reader: Reader,
    epochs: int | None,
    seed: int,
    position: Position,
    device: torch.device,
    site: Location,
) -> Iterator[MicroBatches]:
    has_loaded = False
    while epochs != 0:
        before, was_restored = position.place.batches, position.is_restored
        start = position.begin_call(position.describe(reader, site), reader, epochs, has_loaded)
        for share in _deal_epochs(reader, epochs, seed, position, *start) if start else ():
            yield MicroBatches(share, derive_seed(seed, "step", position.place.batches), device)
            if has_loaded := position.is_restored:  # The loop has loaded a checkpoint.
                break
        else:
            # If the previous call stopped right at its end, this one starts over. But a run that
            # was saved there has nothing left to do.
            if was_restored or position.place.batches != before:
                return


def _deal_epochs(
    reader: Reader, epochs: int | None, seed: int, position: Position, done: int, start: int
) -> Iterator[Share]:
    fingerprint = position.fingerprint(reader)
    while epochs is None or done < epochs:
        epoch, split = position.place.epochs + (start == 0), position.place.split
        for share in read_epoch(reader, derive_seed(seed, "epoch", epoch), start, split):
            position.latest = (
                f"{share.samples} from sample {start} in epoch {epoch} of {reader.source}, in "
                f"micro-batches of {reader.micro_batch_size}",
                fingerprint or (f"{share.digest:016x}" if share.digest else ""),
            )
            start += share.samples
            place = replace(position.place, batches=position.place.batches + 1, epochs=epoch)
            place = replace(place, source=reader.source, epochs_of_call=done, sample=start)
            position.advance(replace(place, split=share.split), reader.dataset)
            yield share
        if start == 0:
            raise ConfigError(
                f"The dataset gave no batch in epoch {done + 1}. It is empty, is an iterator that "
                "has been used up, or has less than one batch while drop_last is on."
            )
        done, start = done + 1, 0
    position.finish_call(done)
