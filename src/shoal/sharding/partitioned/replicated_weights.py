"""The model's parameters in stages 0 to 2: each rank has them whole, in its flat buffers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import checksum, have_same_bits, place_of, replace_data
from shoal._utils.torch_internals import version
from shoal.errors import ShoalError
from shoal.sharding.params.edits import EDIT_ADVICE, undone_edit
from shoal.sharding.partitioned.plan import Plan
from shoal.sharding.partitioned.shards import Shards


class ReplicatedWeights:
    def __init__(self, plan: Plan, shards: Shards, parameters: Sequence[nn.Parameter]) -> None:
        self._plan, self._shards, self._parameters = plan, shards, parameters
        self._views: dict[int, Tensor] = {}
        self._versions = [0] * len(parameters)
        self._checksums: dict[int, Tensor] = {}

    def adopt(self, number: int) -> None:
        """Puts the parameters of a bucket that has been filled in their places."""
        for slot in self._plan.buckets[number].slots:
            self._views[slot.index] = slot.alone(self._whole(number))
            replace_data(self._parameters[slot.index], self._views[slot.index])
        self.note_update([slot.index for slot in self._plan.buckets[number].slots])

    def note_update(self, indices: Iterable[int]) -> None:
        indices = list(indices)
        torch.autograd.graph.increment_version([self._parameters[index] for index in indices])
        for index in indices:
            self._versions[index] = version(self._parameters[index])
        for number in {self._plan.places[index][0] for index in indices}:
            self._checksums[number] = checksum(self._whole(number))

    def check_intact(self) -> None:
        specs, parameters = self._plan.layout.specs, self._parameters
        moved = [i for i, view in self._views.items() if place_of(parameters[i]) != place_of(view)]
        edited = [i for i in moved if not have_same_bits(parameters[i], self._views[i])]
        self._bind(moved)
        changes = [checksum(self._whole(number)) != was for number, was in self._checksums.items()]
        if changes and torch.stack(changes).any():
            number = next(n for n, changed in zip(self._checksums, changes, strict=True) if changed)
            suspects = [slot.index for slot in self._plan.buckets[number].slots]
            known = [i for i in suspects if version(parameters[i]) != self._versions[i]]
            names = describe_names(specs[index].name for index in known or suspects)
            raise ShoalError(
                f"{names if known else f'One of {names}'} changed outside the engine, which has "
                f"no other copy to go back to. Close it, and make a new one. {EDIT_ADVICE}"
            )
        if edited:
            raise undone_edit(specs[index].name for index in edited)

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        """Edits go to a copy, so that they can be dropped."""
        for index, view in self._views.items() if writable else ():
            self._parameters[index].data = view.clone()
        try:
            yield
        finally:
            self._bind(self._views if writable else ())

    @contextmanager
    def updating(self) -> Iterator[None]:
        yield

    def make_whole(self) -> None:
        """They always are."""

    def _bind(self, indices: Iterable[int]) -> None:
        for index in indices:
            replace_data(self._parameters[index], self._views[index])

    def _whole(self, number: int) -> Tensor:
        whole = self._shards.arrays[number].whole
        assert whole is not None
        return whole
