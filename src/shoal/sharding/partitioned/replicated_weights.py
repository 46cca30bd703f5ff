"""The model's parameters in stages 0 to 2, where they are views of each rank's full buckets."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from shoal._utils.formatting import describe_names
from shoal._utils.tensors import bitwise_equal, checksum, replace_data, view_key
from shoal._utils.torch_internals import version
from shoal.errors import ShoalError
from shoal.sharding.layout.buckets import Bucket, Layout
from shoal.sharding.params.edits import EDIT_ADVICE, undone_edit_error
from shoal.sharding.partitioned.bucket_weights import BucketWeights
from shoal.system.transfers import Download


class ReplicatedWeights:
    def __init__(
        self, layout: Layout, stored: Sequence[BucketWeights], parameters: Sequence[nn.Parameter]
    ) -> None:
        self._layout, self._stored, self._parameters = layout, stored, parameters
        self._views: dict[int, Tensor] = {}
        self._versions: dict[int, int] = {}  # They tell which parameter of a bucket was edited.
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
            b.id: checksum(self._stored[b.id].weights) for b in self._layout.buckets_of(indices)
        }

    def start_check(self) -> Callable[[], None]:
        parameters = self._parameters
        moved = [i for i, view in self._views.items() if view_key(parameters[i]) != view_key(view)]
        edited = [i for i in moved if not bitwise_equal(parameters[i], self._views[i])]
        self._bind(moved)
        changes = [checksum(self._stored[b].weights) != old for b, old in self._checksums.items()]
        download = Download(torch.stack(changes)) if changes else None
        return lambda: self._report_edits(edited, download.get().tolist() if download else [])

    def _report_edits(self, edited: list[int], changes: list[bool]) -> None:
        specs, parameters = self._layout.specs, self._parameters
        if any(changes):
            first = next(b for b, changed in zip(self._checksums, changes, strict=True) if changed)
            suspects = [slot.index for slot in self._layout.buckets[first].slots]
            known = [i for i in suspects if version(parameters[i]) != self._versions[i]]
            names = describe_names(specs[index].name for index in known or suspects)
            raise ShoalError(
                f"{names if known else f'One of {names}'} changed outside the engine, which has "
                f"no other copy to restore. Close it, and make a new one. {EDIT_ADVICE}"
            )
        if edited:
            raise undone_edit_error(specs[index].name for index in edited)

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
