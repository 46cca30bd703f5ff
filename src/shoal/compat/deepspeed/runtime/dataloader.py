"""The data loader that `initialize` returns, and `RepeatingLoader`."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader


class DeepSpeedDataLoader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
        return self.sampler

    def __iter__(self) -> Any:
        self._batches = super().__iter__()
        return self._batches

    def __next__(self) -> Any:
        return next(self._batches if "_batches" in vars(self) else iter(self))


class RepeatingLoader(Iterator[Any]):
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader, self._batches = loader, iter(loader)

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)
