"""What each rank stores, and on which device, for a given ZeRO stage and offload."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from shoal.config import Offload
from shoal.optim.wrapper import Needs
from shoal.sharding.layout.blocks import ROOT_UNIT
from shoal.sharding.layout.buckets import Bucket, Layout, ParameterSpec, Role, plan_layout
from shoal.sharding.layout.ownership import Ownership


@dataclass(frozen=True)
class StagePlan:
    ownership: Ownership
    stage: int
    ordered: bool  # Whether gradients are summed in micro-step order.
    device: torch.device
    offload: Offload
    offloads_saved: bool = False  # The tensors that autograd saves. Chunks offload their own.
    in_lockstep: bool = False  # Whether the model's layers run collectives with other shard groups.
    reduce_dtype: torch.dtype | None = None  # If gradients do not travel in that of their sums.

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
        return self.stage == 3 and (self.ranks > self.ownership.replicas or self.offload.weights)

    @cached_property
    def sums_locally(self) -> bool:
        """Whether a rank accumulates full gradients, and so reduces them only once a step."""
        has_full_gradients = self.stage <= 1 or self.ranks == self.ownership.replicas
        return has_full_gradients and not self.ordered and not self.updates_on_host

    @property
    def updates_on_host(self) -> bool:
        """Whether the optimizer works on copies in host memory."""
        on_gpu = self.device.type != "cpu"
        return self.offload.optimizer == "host" or (self.offload.optimizer == "disk" and on_gpu)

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
        for_optimizer = ["masters", "gradients", "optimizer state"]
        needs = dict.fromkeys(["weights", "offloaded weights", *for_optimizer], 0)
        for bucket in self.layout.buckets:
            purpose = "offloaded weights" if self.offloads_weights(bucket) else "weights"
            needs[purpose] += len(self.stored_range(bucket)) * bucket.dtype.itemsize
            if bucket.role is Role.TRAINED:
                updated, width = self.updated_range(bucket), bucket.master_dtype.itemsize
                needs["masters"] += len(updated) * width * bucket.has_masters
                needs["gradients"] += len(self.summed_range(bucket)) * width
                for slot in bucket.slots if self.offload.optimizer != "disk" else ():
                    needs["optimizer state"] += int(
                        len(slot.span_in(updated)) * slot.spec.state_bytes
                    )
        offloaded = ["offloaded weights", *for_optimizer * self.updates_on_host]
        on_host = {purpose: needs.pop(purpose) for purpose in offloaded}
        return needs, on_host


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
