"""The model's parameters in stages 0 to 2, where they are views of each rank's full buckets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import bitwise_equal, replace_data, view_key
from shoal._utils.torch_internals import has_other_references, version
from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import Bucket, Layout
from shoal.sharding.params.edits import EDIT_ADVICE
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.sharding.partitioned.gathered_copies import find_changed, slot_checksums
from shoal.system.transfers import Download


class ReplicatedWeights:
    def __init__(
        self, layout: Layout, stored: Sequence[BucketWeights], parameters: Sequence[nn.Parameter]
    ) -> None:
        self._layout, self._stored, self._parameters = layout, stored, parameters
        self._views: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}
        self._checksums: dict[int, Tensor] = {}  # By bucket id.

    def adopt(self, bucket: Bucket) -> None:
        """Points the parameters of a bucket at it, once its initial weights have been loaded."""
        views = {
            slot.index: slot.with_own_storage(self._stored[bucket.id].weights)
            for slot in bucket.slots
        }
        self._views |= views
        self._bind(views)
        self.note_update(views)

    def note_update(self, indices: Collection[int]) -> None:
        torch.autograd.graph.increment_version([self._parameters[index] for index in indices])
        self._versions |= {index: version(self._parameters[index]) for index in indices}
        self._checksums |= {
            b.id: self._take_checksums(b.id) for b in self._layout.buckets_of(indices)
        }

    def find_edits(self) -> Callable[[], dict[int, bool]]:
        parameters, moved = self._parameters, self._moved()
        edited = {i: True for i in moved if not bitwise_equal(parameters[i], self._views[i])}
        self._bind([index for index in moved if index not in edited])
        if held := [i for i in edited if has_other_references(self._views[i])]:
            self._bind(moved)
            raise ShoalError(
                f"The `.data` of {describe_names(self._layout.specs[i].name for i in held)} was "
                "replaced, and the old one, which is the engine's memory, is still in use. The "
                "change has been undone. Keep a clone() of the old one instead."
            )
        # A checksum does not change if elements only trade places.
        written = {i: False for i, old in self._versions.items() if version(parameters[i]) != old}
        find_changed = self._start_comparing()
        return lambda: written | edited | dict.fromkeys(find_changed(), True)

    def edited_values(self, index: int) -> Tensor:
        return self._parameters[index].detach()

    def end_edits(self) -> None:
        self._bind(self._moved())
        self._versions = {index: version(self._parameters[index]) for index in self._versions}
        if changed := self._start_comparing()():
            raise ShoalError(
                f"{describe_names(self._layout.specs[i].name for i in changed)} changed outside "
                "the engine, but not alike on all ranks, and there is no other copy to restore. "
                f"Close it, and make a new one. {EDIT_ADVICE}"
            )

    def _moved(self) -> list[int]:
        views = self._views.items()
        return [
            index for index, view in views if view_key(self._parameters[index]) != view_key(view)
        ]

    def _start_comparing(self) -> Callable[[], list[int]]:
        """The result gives the parameters whose checksums have changed."""
        changes = [self._take_checksums(bucket) - old for bucket, old in self._checksums.items()]
        download = Download(torch.cat(changes) if changes else torch.zeros(0, device="cpu"))
        buckets = [self._layout.buckets[bucket] for bucket in self._checksums]

        def finish() -> list[int]:
            if not download.get().any():
                return []
            parts = download.get().split([len(bucket.slots) for bucket in buckets])
            return [
                index
                for bucket, part in zip(buckets, parts, strict=True)
                for index in find_changed([slot.index for slot in bucket.slots], part.tolist())
            ]

        return finish

    def _take_checksums(self, bucket_id: int) -> Tensor:
        stored = self._stored[bucket_id]
        return slot_checksums(stored.weights, stored.stored_ends)

    @contextmanager
    def gathered(self, writable: bool) -> Iterator[None]:
        """Edits go to a copy, so that they can be dropped."""
        for index, view in self._views.items() if writable else ():
            self._parameters[index].data = view.clone()
        try:
            yield
        finally:
            self._bind(self._views if writable else ())

    def _bind(self, indices: Iterable[int]) -> None:
        for index in indices:
            replace_data(self._parameters[index], self._views[index])
