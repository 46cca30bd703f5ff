"""Estimates a layout's peak memory: the engine's own count of its state, and what a step adds."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import torch

from shoal.diagnostics.planner.candidate import Candidate
from shoal.diagnostics.planner.cluster import Cluster
from shoal.diagnostics.planner.model import Model, Part
from shoal.kernels.cross_entropy import CHUNK_ROWS
from shoal.parallel.chunked_loss import CHUNK
from shoal.sharding.layout.buckets import ParameterSpec
from shoal.sharding.memory_check import OFFLOADS
from shoal.sharding.partitioned.schedule import KEPT, LEAST_AHEAD
from shoal.sharding.partitioned.stage_plan import StagePlan, plan_merged

PROCESS_BYTES = 360e6  # Python, torch and Transformers.
_CONTEXT_BYTES = 1.5e9  # On a GPU: the driver's context, and the collective library's buffers.
_HEAP_SLACK = 1.15  # The CPU's activations take this much more than their sizes.

Needs = dict[str, float]  # Bytes by purpose.


class Memory(NamedTuple):
    device: Needs  # Of the fullest GPU.
    host: Needs  # Of the fullest host.

    def share_of(self, cluster: Cluster) -> float:
        """Above 1, it does not fit."""
        on_device = sum(self.device.values()) / cluster.memory if cluster.on_gpu else 0
        return max(on_device, sum(self.host.values()) / max(cluster.host_memory, 1))

    def main(self) -> Needs:
        """That of the memory in which the model computes."""
        return self.device or self.host


def estimate_memory(model: Model, cluster: Cluster, ranks: int, layout: Candidate) -> Memory:
    parts = model.parts(layout)
    needs = [_count_rank(model, cluster, ranks, layout, part) for part in parts]
    device = max((each.device for each in needs), key=lambda each: sum(each.values()))
    # A host may hold several of a pipeline's stages. The fullest come first.
    host: Counter[str] = Counter()
    left, width = cluster.devices_per_host, ranks // layout.pipeline_parallel
    for part, each in sorted(
        zip(parts, needs, strict=True), key=lambda p: -sum(p[1].host.values())
    ):
        left -= (count := min(left, part.copies * width))
        host.update({purpose: size * count for purpose, size in each.host.items()})
    return Memory(device, dict(host))


def count_in_flight(layout: Candidate, rank: int, passes: int) -> float:
    """The micro-batches whose activations a rank of a pipeline holds at once."""
    ranks = layout.pipeline_parallel
    if layout.pipeline_schedule == "interleaved":
        group = -(-passes // max(passes // ranks, 1))
        return min(2 * (ranks - 1 - rank) + group + 1, 2 * passes) / 2
    return min(ranks if layout.pipeline_schedule == "zero_bubble" else ranks - rank, passes)


def _count_rank(
    model: Model, cluster: Cluster, ranks: int, layout: Candidate, part: Part
) -> Memory:
    on_gpu, offload, workload = cluster.on_gpu, OFFLOADS[layout.offload], model.workload
    shard, replicas = layout.shard_ranks(ranks), layout.replicas
    if layout.is_shared:
        shard, replicas = shard // replicas, 1
    plan, *state = _count_state(
        part.specs, shard, replicas, layout.expert_parallel, layout.stage, on_gpu, layout.offload
    )
    device, host = (dict[str, float](each) for each in state)
    sharing = ranks // layout.replicas if layout.stage == 3 else ranks // shard
    device["frozen model"] = workload.frozen_bytes / sharing

    samples = layout.micro_batch_size - 1 + (workload.longest or workload.length) / workload.length
    in_flight = count_in_flight(layout, part.rank, layout.count_passes(workload.batch_size, ranks))
    recomputes = layout.activation_checkpointing or bool(workload.chunk)
    saved = samples * in_flight * (part.inputs if recomputes else part.saved)
    if workload.chunk:  # Attention's result, keys and values are kept too.
        saved *= 4 * (min(1, 3 / max(part.blocks, 1)) if offload.weights == "disk" else 1)
    if offload.activations:
        host["activations"], saved = saved, min(saved, 3 * saved / max(part.blocks, 1))
    if layout.pipeline_schedule == "zero_bubble":
        # Until the weights' gradients are due, it keeps the layers' inputs and their gradients.
        saved += (
            samples * part.saved * (min(part.rank + part.copies, in_flight) if recomputes else 1)
        )
    in_block = samples * (3 * part.temporary + part.largest_saved * recomputes)
    if workload.chunk:
        in_block *= min(
            1, workload.chunk * layout.sequence_parallel / (workload.longest or workload.length)
        )
    if layout.sequence_parallel > 1:  # An all-to-all packs, receives and unpacks.
        in_block += 3 * samples * part.heads / max(part.blocks, 1)
    # The ends of the model see the whole sequence.
    saved += 4 * samples * part.output * layout.sequence_parallel
    in_head = _count_head(model, layout, part, samples * workload.length, on_gpu)
    for_blocks, for_table = (0.0, 0.0) if layout.is_shared else _count_buffers(plan, part)
    if on_gpu:  # Its allocator hands the memory of one phase on to the next.
        phases = (in_block, for_blocks), (in_head, for_table)
        working, buffers = max(phases, key=sum)
        device |= {"activations": saved + working, "buffers": buffers, "context": _CONTEXT_BYTES}
        return Memory(device, host | {"processes": PROCESS_BYTES})
    activations = _HEAP_SLACK * (saved + in_block) + in_head
    device |= {"activations": activations, "buffers": for_blocks + for_table + part.tied / shard}
    return Memory({}, device | {"processes": PROCESS_BYTES})


@lru_cache(maxsize=1 << 12)
def _count_state(
    specs: tuple[ParameterSpec, ...],
    ranks: int,
    replicas: int,
    experts: int,
    stage: int,
    on_gpu: bool,
    offload: str,
) -> tuple[StagePlan, dict[str, int], dict[str, int]]:
    device = torch.device("meta" if on_gpu else "cpu")
    plan = plan_merged(
        specs, ranks, replicas, experts, stage, not on_gpu, device, OFFLOADS[offload]
    )
    return plan, *plan.memory_needs()


def _count_head(model: Model, layout: Candidate, part: Part, tokens: float, on_gpu: bool) -> float:
    if not (head := part.head):
        return 0
    workload, rounded = model.workload, head.size.gradients * model.itemsize / 4
    if head.is_fused:
        labelled = tokens * workload.labelled / layout.sequence_parallel
        rows = CHUNK_ROWS["cuda" if on_gpu else "cpu"]
        logits = labelled / max(labelled // rows, 1) * head.classes * model.itemsize
        return logits + head.size.gradients + rounded * (on_gpu or model.itemsize == 2)
    if workload.reads_logits:
        return 3 * tokens * workload.labelled * head.classes * model.itemsize + rounded
    logits = tokens * head.classes
    if layout.sequence_parallel > 1:
        logits, rounded = min(logits / layout.sequence_parallel, CHUNK), 2 * rounded
    # The logits, their log-softmax in fp32, and a gradient for each of the two.
    each = model.itemsize + 12.0
    if not on_gpu:  # The heap also keeps the copies made to gather and upcast them.
        each += 2.5 * model.itemsize * (head.share < 1) + 4 * (model.itemsize == 2)
    return logits * each + rounded


def _count_buffers(plan: StagePlan, part: Part) -> tuple[float, float]:
    """Those that collectives use: while blocks run, and while an embedding or a head does."""
    on_gpu, blocks, table = plan.device.type != "cpu", 0.0, 0.0
    if not plan.sums_locally:
        received = (plan.ranks - 1) / plan.ranks if plan.ordered else 1 / plan.ranks
        blocks, table = (
            (1 + received) * n for n in (3 * part.unit.gradients, part.table.gradients)
        )
    if not plan.shards_weights:
        return blocks, table
    gathered = KEPT * (not plan.in_lockstep) + (LEAST_AHEAD + 1) * part.unit.weights
    if not on_gpu and part.unit.weights == part.unit.gradients:
        return blocks + min(
            KEPT, part.size.weights
        ), table  # The pool lends the same buffers to weights and gradients.
    gathered = min(gathered, part.size.weights)
    return blocks + gathered, table + part.table.weights + gathered * on_gpu
