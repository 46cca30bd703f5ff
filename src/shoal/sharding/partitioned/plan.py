"""What each rank of the partitioned placement keeps, and where. Stages differ only here."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shoal.config import Offload
from shoal.optim.rule import Needs
from shoal.sharding.layout.buckets import Bucket, Layout, Role, Slot
from shoal.system import devices

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Plan:
    layout: Layout
    rank: int
    ranks: int
    stage: int
    ordered: bool
    device: torch.device
    offload: Offload
    in_lockstep: bool = False

    @cached_property
    def buckets(self) -> list[Bucket]:
        return self.layout.buckets

    @cached_property
    def places(self) -> dict[int, tuple[int, int, Slot]]:
        """Each parameter's bucket, its position in that, and its slot."""
        return {
            slot.index: (number, position, slot)
            for number, bucket in enumerate(self.buckets)
            for position, slot in enumerate(bucket.slots)
        }

    @cached_property
    def owned(self) -> dict[int, range]:
        """The elements in this rank's shards, of each parameter that a step may change."""
        return self.layout.spans(self.rank)

    @cached_property
    def cuts(self) -> dict[int, slice]:
        """Where those lie in the shard."""
        cuts = {}
        for index, span in self.owned.items():
            number, _, slot = self.places[index]
            start = slot.offset + span.start - self.buckets[number].bounds[self.rank]
            cuts[index] = slice(start, start + len(span))
        return cuts

    @cached_property
    def buckets_by_unit(self) -> list[range]:
        ranges, first = [], 0
        for unit in self.layout.units:
            ranges.append(range(first, first := first + len(unit.buckets)))
        return ranges

    @property
    def shards_weights(self) -> bool:
        """A lone rank's shard is the whole, and gathering it would only copy it."""
        return self.stage == 3 and (self.ranks > 1 or self.offload.weights)

    @property
    def sums_locally(self) -> bool:
        """Whether a rank keeps whole gradients, so that they need be reduced only once a step."""
        has_room = self.stage <= 1 or self.ranks == 1
        return has_room and not self.ordered and not self.updates_apart

    @property
    def updates_apart(self) -> bool:
        """Whether the optimizer works on copies in host memory."""
        on_gpu = self.device.type != "cpu"
        return self.offload.optimizer == "host" or (self.offload.optimizer == "disk" and on_gpu)

    @property
    def optimizer_device(self) -> torch.device:
        """Where sums, masters and optimizer state are."""
        return _HOST if self.updates_apart else self.device

    def to_optimizer(self, values: Tensor) -> Tensor:
        return devices.to_host(values) if self.updates_apart else values

    def keeps_on_host(self, bucket: Bucket) -> bool:
        """Weights that are updated on the device must be there."""
        stays = bucket.role is Role.TRAINED and not self.offload.optimizer
        return self.offload.weights and not stays

    def shard(self, bucket: Bucket) -> range:
        return range(*bucket.bounds[self.rank : self.rank + 2])

    def is_replicated(self, bucket: Bucket) -> bool:
        """Optimizers that need whole parameters always have one owner for each."""
        return self.stage == 0 and bucket.slots[0].spec.needs is Needs.ELEMENTS

    def updated(self, bucket: Bucket) -> range:
        """The elements whose masters and optimizer state this rank has."""
        return range(bucket.size) if self.is_replicated(bucket) else self.shard(bucket)

    def spans(self) -> dict[int, range]:
        """The same for each parameter that a step may change."""
        return {
            slot.index: span
            for bucket in self.buckets
            for slot in bucket.slots
            if bucket.role.updated and (span := slot.span_in(self.updated(bucket)))
        }

    def memory_needs(self) -> tuple[dict[str, int], dict[str, int]]:
        """This rank's bytes by purpose, on its device and in what is offloaded to the host."""
        of_updates = ["masters", "gradients", "optimizer state"]
        needs = dict.fromkeys(["weights", "offloaded weights", *of_updates], 0)
        for bucket in self.buckets:
            held = len(self.shard(bucket)) if self.shards_weights else bucket.size
            purpose = "offloaded weights" if self.keeps_on_host(bucket) else "weights"
            needs[purpose] += held * bucket.dtype.itemsize
            if bucket.role is Role.TRAINED:
                updated, width = self.updated(bucket), bucket.master_dtype.itemsize
                needs["masters"] += len(updated) * width * bucket.has_masters
                needs["gradients"] += (bucket.size if self.sums_locally else len(updated)) * width
                for slot in bucket.slots if self.offload.optimizer != "disk" else ():
                    count = len(slot.span_in(updated)) * slot.spec.state_arrays
                    needs["optimizer state"] += count * width
        moved = ["offloaded weights", *of_updates * self.updates_apart]
        on_host = {purpose: needs.pop(purpose) for purpose in moved}
        return needs, on_host
