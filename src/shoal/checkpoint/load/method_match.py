"""Gives an engine's lossy methods the state that a checkpoint has for them."""

import torch
from torch import Tensor

from shoal.checkpoint.format.contents import SavedMethod
from shoal.checkpoint.format.stored import StoredTensor
from shoal.checkpoint.load.model_match import ModelMatch


class MethodMatch:
    """A `SavedState`. It is empty if the saved run did not use the method."""

    def __init__(self, name: str, model: ModelMatch) -> None:
        saved = model.checkpoint.methods.get(name, SavedMethod(0, {}))
        self.count = saved.count
        self._arrays: dict[tuple[str, int], StoredTensor] = {
            (array, index): stored
            for index, names in model.saved_names.items()
            for saved_name in names
            for array, stored in saved.arrays.get(saved_name, {}).items()
        }

    def verify(self, rank: int, ranks: int) -> None:
        """This rank's share. Which rank reads what is up to the method."""
        for stored in self._arrays.values():
            stored.verify(range(stored.size * rank // ranks, stored.size * (rank + 1) // ranks))

    def size(self, name: str, index: int) -> int | None:
        stored = self._arrays.get((name, index))
        return stored.shape[1] if stored else None

    def copies(self, name: str, index: int) -> int:
        return self._arrays[name, index].shape[0]

    def read(
        self, name: str, index: int, start: int, out: Tensor, copy: int = 0, copies: int = 1
    ) -> None:
        stored = self._arrays[name, index]
        saved, size = stored.shape
        if start + len(out) > size:
            raise ValueError(f"the array {name!r} is too short")
        first, *others = (
            range(at * size + start, at * size + start + len(out))
            for at in ([copy] if saved == copies else range(saved))
        )
        stored.read_into(first, out)
        for span in others:
            stored.read_into(span, values := torch.empty_like(out))
            out.add_(values)
        if others:
            out.div_(saved)
