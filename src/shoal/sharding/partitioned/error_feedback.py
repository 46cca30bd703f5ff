"""LoCo (Xie et al., 2024): each quantised gradient makes up for the errors of the earlier ones.

It serves the last split of a bucket, which is the one that crosses hosts.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from shoal.config import LoCo
from shoal.sharding.layout.buckets import Bucket
from shoal.sharding.method_state import ArrayPart, Method, SavedState
from shoal.sharding.partitioned.levels import within
from shoal.sharding.partitioned.stage_plan import StagePlan

_ERROR = "error"


class ErrorFeedback(Method):
    name = "loco"

    def __init__(self, plan: StagePlan, settings: LoCo, rank: int, ranks: int) -> None:
        """`rank` and `ranks` are along the axis of that split."""
        self._plan, self._settings, self._rank, self._ranks = plan, settings, rank, ranks
        self._errors: dict[int, Tensor] = {}  # Their moving averages, by bucket id.

    def correct(self, bucket: Bucket, whole: Tensor) -> Callable[[slice, Tensor], None]:
        """Adds the errors to what is about to be sent. The result takes the new ones."""
        errors = self._errors_of(bucket)
        whole.add_(errors)
        split = self._plan.ownership.splits(bucket)[-1]
        within(errors, split.whole, split.part).zero_()  # That part is never rounded.

        def note(place: slice, error: Tensor) -> None:
            # An overflow skips its step, and must not spoil the later ones.
            errors[place].lerp_(error.nan_to_num_(0, 0, 0), 1 - self._settings.beta)

        return note

    def end_step(self) -> None:
        self.count += 1
        if not self.count % self._settings.reset_interval:
            self._errors.clear()

    def parts(self) -> Iterator[ArrayPart]:
        for bucket in (self._plan.layout.buckets[each] for each in self._errors):
            held = self._plan.ownership.splits(bucket)[-1].whole
            for slot in bucket.slots:
                start, values = slot.span_in(held).start, slot.within(self._errors[bucket.id], held)
                yield ArrayPart(
                    _ERROR, slot.index, slot.spec.size, start, values, self._rank, self._ranks
                )

    def restore(self, saved: SavedState) -> None:
        """The ranks' errors add up to what they did, whatever their number."""
        self.count, self._errors = saved.count, {}
        for slot in self._plan.layout.slots.values():
            if saved.size(_ERROR, slot.index):
                bucket = self._plan.layout.buckets[slot.bucket_id]
                held = self._plan.ownership.splits(bucket)[-1].whole
                start, out = slot.span_in(held).start, slot.within(self._errors_of(bucket), held)
                saved.read(_ERROR, slot.index, start, out, self._rank, self._ranks)
                out.mul_(saved.copies(_ERROR, slot.index) / self._ranks)

    def _errors_of(self, bucket: Bucket) -> Tensor:
        if bucket.id not in self._errors:
            length = len(self._plan.ownership.splits(bucket)[-1].whole)
            zeros = torch.zeros(length, dtype=bucket.master_dtype, device=self._plan.device)
            self._errors[bucket.id] = zeros
        return self._errors[bucket.id]
