"""The iterators that `Engine.batches` returns."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch

from shoal._utils.torch_internals import tree_map
from shoal.data.call_site import Location
from shoal.data.loader import LocalBatch, RankLoader
from shoal.data.position import DataPosition
from shoal.data.seeds import derive_seed, preserving_generators, seed_generators
from shoal.data.streams import read_stream
from shoal.errors import ConfigError
from shoal.sharding.grads.order import MicroBatch, micro_batch_loop
from shoal.system import transfers
from shoal.system.devices import has_streams

T = TypeVar("T")


class MicroBatches:
    """This rank's micro-batches of one step. There may be none, and they can be iterated again."""

    def __init__(
        self, batch: LocalBatch, seed: int, device: torch.device, epoch: int, is_last: bool | None
    ) -> None:
        self._batch, self._seed, self._device = batch, seed, device
        self.epoch, self._is_last = epoch, is_last

    @property
    def ends_epoch(self) -> bool:
        if self._is_last is None:
            raise ConfigError(
                "A stream shows its end only when it is read further. Loop over its epochs, with "
                "one call of batches() for each."
            )
        return self._is_last

    def __len__(self) -> int:
        return len(self._batch.micro_batches)

    def __iter__(self) -> Iterator[Any]:
        with micro_batch_loop() as set_current, preserving_generators():
            for micro_batch in self._batch.micro_batches:
                set_current(replace(micro_batch))
                yield self._begin(micro_batch)

    def _begin(self, micro_batch: MicroBatch) -> Any:
        seed_generators(derive_seed(self._seed, micro_batch.number))
        return to_device(micro_batch.contents, self._device)


def to_device(batch: Any, device: torch.device) -> Any:
    """Moves tensors and anything else with a `to` method, such as Hugging Face and PyG batches."""
    if device.type == "cpu":
        return batch
    return tree_map(partial(_move, device=device), batch, is_leaf=_can_move)


def _can_move(part: Any) -> bool:
    """Such an object knows which of its tensors stay on the host, as a PackedSequence does."""
    return callable(getattr(part, "to", None))


def _move(part: Any, device: torch.device) -> Any:
    """Where it can, the host does not wait for the device."""
    if isinstance(part, torch.Tensor):
        return transfers.upload(part, device)
    if not _can_move(part):
        return part
    move = part.to
    is_async = inspect.ismethod(move) and "non_blocking" in inspect.signature(move).parameters
    return move(device, non_blocking=True) if is_async and has_streams(device) else move(device)


class RestartableIterator(Iterator[T]):
    """An iterator that restarts when it is iterated after exhaustion, as a DataLoader would."""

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


class Batches(RestartableIterator[MicroBatches]):
    """One item per optimizer step. It has a length if the dataset does."""

    def __init__(self, plan: "Plan") -> None:
        self._plan = plan
        super().__init__(plan.steps)

    def __len__(self) -> int:
        """The number of steps that a loop over it would take now."""
        loader, epochs, position = self._plan.loader, self._plan.epochs, self._plan.position
        if epochs is None:
            raise TypeError("endless batches have no length")
        per_epoch = loader.count_batches(0)
        found = position.find_start(position.identify(loader, self._plan.site), loader, epochs)
        done, start = found if found and epochs else (epochs, 0)
        left = max(loader.count_batches(start) + (epochs - done - 1) * per_epoch, 0)
        return left if left or position.is_restored else epochs * per_epoch


def read_epoch(
    loader: RankLoader, seed: int, epoch: int = 0, start: int = 0, split: str | None = None
) -> Iterator[LocalBatch]:
    if loader.is_map_style:
        return loader.read_map_style(seed, epoch, start, split)
    return read_stream(loader, seed, start, split)


@dataclass
class Plan:
    """Separate from `Batches`, as a reference cycle with its generator would keep workers alive."""

    loader: RankLoader
    epochs: int | None
    seed: int
    position: DataPosition
    device: torch.device
    site: Location

    def steps(self) -> Iterator[MicroBatches]:
        loader, position, has_loaded = self.loader, self.position, False
        while self.epochs != 0:
            before, was_restored = position.state.batches, position.is_restored
            call = position.identify(loader, self.site)
            start = position.begin_call(call, loader, self.epochs, has_loaded)
            for batch in self._read_epochs(*start) if start else ():
                yield self._make_item(batch)
                if has_loaded := position.is_restored:  # The loop's body loaded a checkpoint.
                    break
            else:
                # If the previous call stopped right at its end, this one restarts. But a run that
                # was saved there has nothing left to do.
                if was_restored or position.state.batches != before:
                    return

    def _make_item(self, batch: LocalBatch) -> MicroBatches:
        return MicroBatches(batch, *self._describe_item())

    def _describe_item(self) -> tuple[int, torch.device, int, bool | None]:
        loader, state = self.loader, self.position.state
        is_last = loader.count_batches(state.sample) < 1 if loader.is_map_style else None
        return derive_seed(self.seed, "step", state.batches), self.device, state.epochs - 1, is_last

    def _read_epochs(self, done: int, start: int) -> Iterator[LocalBatch]:
        loader, position = self.loader, self.position
        fingerprint = position.fingerprint(loader)
        while self.epochs is None or done < self.epochs:
            epoch, split = position.state.epochs + (start == 0), position.state.split
            seed = derive_seed(self.seed, "epoch", epoch)
            for batch in read_epoch(loader, seed, epoch - 1, start, split):
                position.last_batch = (
                    f"{batch.global_size} from sample {start} in epoch {epoch} of {loader.source}, "
                    f"in micro-batches of {loader.micro_batch_size}",
                    fingerprint + (f"{batch.digest:016x}" if batch.digest else ""),
                )
                start += batch.global_size
                state = replace(position.state, batches=position.state.batches + 1, epochs=epoch)
                state = replace(state, source=loader.source, epochs_of_call=done, sample=start)
                position.advance(replace(state, split=batch.split), loader.dataset)
                yield batch
            if start == 0:
                raise ConfigError(
                    f"The dataset gave no batch in epoch {done + 1}. It is empty, is an exhausted "
                    "iterator, or has less than one batch while drop_last is on."
                )
            done, start = done + 1, 0
        position.finish_call(done)
