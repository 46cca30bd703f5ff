"""What each rank stores, and on which device, for a given ZeRO stage and offload."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shoal.config import LoCo, Offload
from shoal.optim.wrapper import Needs
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Bucket, Layout, ParameterSpec, Role, plan_layout
from shoal.sharding.layout.ownership import Ownership

_FOR_OPTIMIZER = ["masters", "gradients", "optimizer state"]


@dataclass(frozen=True)
class StagePlan:
    ownership: Ownership
    stage: int
    ordered: bool  # Whether gradients are summed in micro-step order.
    device: torch.device
    offload: Offload
    offloads_saved: bool = False  # The tensors that autograd saves. Chunks offload their own.
    in_lockstep: bool = False  # Whether the model's layers run collectives with other shard groups.
    reduce_dtype: str = "fp32"  # These three are as in `Config`.
    gather_dtype: str = "auto"
    loco: LoCo | None = None

    @cached_property
    def layout(self) -> Layout:
        return self.ownership.layout

    @cached_property
    def rank(self) -> int:
        return self.ownership.rank

    @cached_property
    def ranks(self) -> int:
        return self.ownership.ranks

    @cached_property
    def positions_in_shard(self) -> dict[int, slice]:
        """Where each parameter that a step may change lies in this rank's shard, if it does."""
        positions = {}
        for index, span in self.layout.updatable_spans(self.ownership.shard).items():
            slot = self.layout.slots[index]
            shard = self.ownership.shard(self.layout.buckets[slot.bucket_id])
            start = slot.offset + span.start - shard.start
            positions[index] = slice(start, start + len(span))
        return positions

    @cached_property
    def shards_weights(self) -> bool:
        """Whether weights are sharded. On one rank, an all-gather would only copy them."""
        is_indirect = bool(self.offload.weights) or self.gather_dtype != "auto"
        return self.stage == 3 and (self.ranks > self.ownership.replicas or is_indirect)

    @property
    def predicts_checksums(self) -> bool:
        """Whether a step takes those of the weights that forward will gather, from their shards."""
        return self.shards_weights and self.gather_dtype == "auto" and not self.has_disk_buffers

    @property
    def has_disk_buffers(self) -> bool:
        return self.offload.weights == "disk"

    @property
    def updates_on_disk(self) -> bool:
        """Whether master weights and gradient sums are there, and not only the state."""
        return self.has_disk_buffers and self.offload.optimizer == "disk"

    @cached_property
    def sums_locally(self) -> bool:
        """Whether a rank accumulates full gradients, and so reduces them only once a step."""
        has_full_gradients = self.stage <= 1 or self.ranks == self.ownership.replicas
        return has_full_gradients and not self.ordered and not self.updates_on_host

    @property
    def updates_on_host(self) -> bool:
        """Whether the optimizer works on copies in host memory."""
        is_apart = self.device.type != "cpu" or self.has_disk_buffers
        return self.offload.optimizer == "host" or (self.offload.optimizer == "disk" and is_apart)

    @property
    def optimizer_device(self) -> torch.device:
        """The device of the gradient sums, the master weights and the optimizer state."""
        return torch.device("cpu") if self.updates_on_host else self.device

    def offloads_weights(self, bucket: Bucket) -> bool:
        """Weights that the optimizer updates on the device are never offloaded."""
        is_updated_on_device = bucket.role is Role.TRAINED and not self.offload.optimizer
        return bool(self.offload.weights) and not is_updated_on_device

    def is_replicated(self, bucket: Bucket) -> bool:
        """Whether every rank updates the full bucket. Only elementwise optimizers do."""
        return self.stage == 0 and bucket.slots[0].spec.needs is Needs.ELEMENTS

    def stored_range(self, bucket: Bucket) -> range:
        """The elements of a bucket whose weights this rank has."""
        if self.gather_dtype != "auto":  # Of the rest of its part, it has only the codes.
            return self.ownership.owned(bucket)
        first = self.ownership.splits(bucket)[0]
        return first.part if self.shards_weights else first.whole

    def updated_range(self, bucket: Bucket) -> range:
        """Those whose master weights and optimizer state it has."""
        return range(bucket.size) if self.is_replicated(bucket) else self.ownership.owned(bucket)

    def summed_range(self, bucket: Bucket) -> range:
        """Those whose gradient sums it has."""
        if self.sums_locally or self.is_replicated(bucket):
            return range(bucket.size)
        if self.ordered:
            return self.ownership.shard(bucket)
        return self.ownership.splits(bucket)[0].part

    def updated_spans(self) -> dict[int, range]:
        return self.layout.updatable_spans(self.updated_range)

    def memory_needs(self) -> tuple[dict[str, int], dict[str, int]]:
        """This rank's bytes by purpose: those on its device, and those offloaded to the host."""
        needs = self._count_bytes()
        for purpose in self._purposes_on_disk:
            needs[purpose] = 0
        offloaded = ["offloaded weights", *_FOR_OPTIMIZER * self.updates_on_host]
        on_host = {purpose: needs.pop(purpose) for purpose in offloaded}
        return needs, on_host

    def disk_needs(self) -> int:
        """The bytes of this rank's disk buffers."""
        return sum(map(self._count_bytes().__getitem__, self._purposes_on_disk))

    @property
    def _purposes_on_disk(self) -> list[str]:
        updated = ["masters", "gradients"] * self.updates_on_disk
        return ["offloaded weights"] * self.has_disk_buffers + updated

    def _count_bytes(self) -> dict[str, int]:
        needs = dict.fromkeys(["weights", "offloaded weights", *_FOR_OPTIMIZER], 0)
        copies = 1 + self.offload.overlap
        for bucket in self.layout.buckets:
            purpose = "offloaded weights" if self.offloads_weights(bucket) else "weights"
            needs[purpose] += len(self.stored_range(bucket)) * bucket.dtype.itemsize
            if self.gather_dtype != "auto":
                needs[purpose] += len(self.ownership.splits(bucket)[0].part)
            if bucket.role is Role.TRAINED:
                updated, width = self.updated_range(bucket), bucket.master_dtype.itemsize
                needs["masters"] += len(updated) * width * (bucket.has_masters + copies - 1)
                # ZenFlow adds an accumulated gradient and a pending change.
                summed = len(self.summed_range(bucket)) + 2 * len(updated) * bool(
                    self.offload.zenflow
                )
                needs["gradients"] += summed * width
                for slot in bucket.slots if self.offload.optimizer != "disk" else ():
                    size = len(slot.span_in(updated)) * slot.spec.state_bytes
                    needs["optimizer state"] += int(size) * copies
        return needs


def merge_specs(
    sizes: Iterable[tuple[ParameterSpec, int]],
    is_expert: Callable[[ParameterSpec], bool] = lambda spec: "expert" in spec.axes,
) -> tuple[ParameterSpec, ...]:
    """A few specs that take as much memory as these would, each with the given elements."""
    totals: Counter[object] = Counter()
    firsts: dict[object, ParameterSpec] = {}
    for spec, size in sizes:
        kind = spec.dtype, spec.role, spec.state_bytes, is_expert(spec)
        totals[kind] += size
        firsts.setdefault(kind, spec)
    return tuple(
        replace(
            spec,
            unit=ROOT_UNIT,
            shape=(totals[kind],),
            needs=Needs.ELEMENTS,
            axes=("expert",) * is_expert(spec),
        )
        for kind, spec in firsts.items()
    )


def plan_merged(
    specs: Sequence[ParameterSpec],
    ranks: int,
    replicas: int,
    experts: int,
    stage: int,
    ordered: bool,
    device: torch.device,
    offload: Offload,
) -> StagePlan:
    """The first rank's plan for `merge_specs`, to tell the memory of a job that is not there."""
    layout = plan_layout(specs, ranks, ranks * experts)
    return StagePlan(
        Ownership(layout, 0, ranks, replicas, 0, experts), stage, ordered, device, offload
    )
