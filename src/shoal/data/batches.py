"""The iterators that `Engine.batches` returns."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch.utils._pytree import tree_map

from shoal.data.loading import Reader, Share
from shoal.data.position import Place, Position
from shoal.data.seeds import derive_seed, generators_lent, seed_generators
from shoal.errors import ConfigError
from shoal.sharding.turns import micro_batch_loop

T = TypeVar("T")


class MicroBatches:
    """This rank's share of one batch. It may be empty, and may be looped over more than once."""

    def __init__(self, share: Share, seed: int, device: torch.device) -> None:
        self._share, self._seed, self._device = share, seed, device

    def __len__(self) -> int:
        return len(self._share.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        with micro_batch_loop() as announce, generators_lent():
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
        super().__init__(partial(_deal, reader, epochs, seed, position, device))
        self._reader, self._epochs, self._position = reader, epochs, position

    def __len__(self) -> int:
        """The steps that a loop over it would take now."""
        if self._epochs is None:
            raise TypeError("endless batches have no length")
        done, start = _resume_point(self._reader, self._epochs, self._position)
        whole = self._reader.count_batches(0)
        left = max(self._reader.count_batches(start) + (self._epochs - done - 1) * whole, 0)
        return left if left or self._position.is_restored else self._epochs * whole


def _resume_point(reader: Reader, epochs: int | None, position: Position) -> tuple[int, int]:
    """How many epochs are done, and how many samples of the next."""
    if epochs == 0 or not position.is_within(reader):
        return 0, 0
    done = position.place.epochs_of_call
    return done if epochs is None else min(done, epochs - 1), position.place.sample


def _deal(
    reader: Reader, epochs: int | None, seed: int, position: Position, device: torch.device
) -> Iterator[MicroBatches]:
    while True:
        before, was_restored = position.place.batches, position.is_restored
        for micro_batches in _deal_epochs(reader, epochs, seed, position, device):
            yield micro_batches
            if position.is_restored:  # The loop has loaded a checkpoint.
                break
        else:
            # If the previous call stopped right at its end, this one starts over. But a run that
            # was saved there has nothing left to do.
            if was_restored or epochs == 0 or position.place.batches != before:
                return


def _deal_epochs(
    reader: Reader, epochs: int | None, seed: int, position: Position, device: torch.device
) -> Iterator[MicroBatches]:
    done, start = _resume_point(reader, epochs, position)
    if start and isinstance(reader.dataset, Iterator) and position.dataset is reader.dataset:
        raise ConfigError(
            "An iterator cannot be read again up to where the last call stopped. Keep what "
            "batches() returned and go on with that, or give it a dataset that can start over."
        )
    begun = position.place.epochs
    if position.is_restored and position.place.source and not position.is_within(reader):
        warnings.warn(
            f"The checkpoint was in the middle of {position.place.source}, and batches() has been "
            f"given {reader.source}. So it begins a new epoch.",
            stacklevel=4,
        )
    elif position.is_restored and not position.place.source and 1 < (epochs or 0) <= begun:
        warnings.warn(
            f"The checkpoint was saved after batches() had run to its end, so these are {epochs} "
            "more epochs. If the run was finished, skip the loop: see engine.step_count.",
            stacklevel=4,
        )
    while epochs is None or done < epochs:
        epoch = position.place.epochs + (start == 0)
        for share in reader.read(derive_seed(seed, "epoch", epoch), start):
            position.latest = (
                f"{share.samples} from sample {start} in epoch {epoch} of {reader.source}, in "
                f"micro-batches of {reader.micro_batch_size}"
            )
            start, batches = start + share.samples, position.place.batches + 1
            position.advance(Place(batches, epoch, reader.source, done, start), reader.dataset)
            yield MicroBatches(share, derive_seed(seed, "step", batches), device)
        if start == 0:
            raise ConfigError(
                f"The dataset gave no batch in epoch {done + 1}. It is empty, is an iterator that "
                "has been used up, or has less than one batch while drop_last is on."
            )
        done, start = done + 1, 0
    position.finish_call()
