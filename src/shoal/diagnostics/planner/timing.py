"""Estimates the time of a step, from the work of the blocks and the bytes of the collectives.

A GPU's products are bound by its arithmetic, the other operators by its memory, and short passes by
Python. ZeRO's collectives run beside them. On the CPU all of these take the same cores, and add up.
"""

from typing import NamedTuple

from shoal.diagnostics.planner.candidate import Candidate
from shoal.diagnostics.planner.cluster import Cluster
from shoal.diagnostics.planner.dry_run import Work
from shoal.diagnostics.planner.model import Model, Part
from shoal.sharding.memory_check import OFFLOADS


class _Constants(NamedTuple):
    products: float  # The share of a large product's rate that those of a block reach.
    attention: float
    operator: float  # Python's seconds for one.
    collective: float  # The least seconds of one, on a host.
    exposed: float  # The share of overlapped work that still takes time.


_CPU = _Constants(products=0.9, attention=0.5, operator=100e-6, collective=300e-6, exposed=1)
_GPU = _Constants(products=0.9, attention=0.5, operator=100e-6, collective=20e-6, exposed=0.1)
_LINK_EFFICIENCY = 0.8  # Of a link's nominal speed.
_HOP_SECONDS = 10e-6  # What each further host adds to a collective.
_HOST_BANDWIDTH = 100e9  # Of a GPU's host, for an offloaded optimizer.


class Times(NamedTuple):
    """In seconds."""

    step: float
    forward: float  # Of one micro-batch on the slowest rank.


class _Pass(NamedTuple):
    """One micro-batch on one rank."""

    forward: float
    total: float
    deferrable: float  # The weights' gradients.


def estimate_time(model: Model, cluster: Cluster, ranks: int, layout: Candidate) -> Times:
    timer, parts = _Timer(model, cluster, ranks, layout), model.parts(layout)
    passes = list(map(timer.time_pass, parts))
    slowest = max(passes, key=lambda each: each.total)
    through = sum(part.copies * each.total for part, each in zip(parts, passes, strict=True))
    count = layout.count_passes(model.workload.batch_size, ranks)
    seconds = time_pipeline(
        layout, count, slowest.total, through, slowest.deferrable / slowest.total
    )
    update = max(timer.time_update(part, slowest.total) for part in parts)
    return Times(seconds + update, slowest.forward)


def time_pipeline(
    layout: Candidate, passes: int, slowest: float, through: float, deferrable: float
) -> float:
    """A closed form of `schedules.simulate`, which is too slow for a search.

    `slowest` is the longest that a rank takes for a micro-batch, and `through` the sum over ranks.
    `deferrable` is the share of that which goes into the weights' gradients.
    """
    bubble = (through - slowest) / layout.stages_per_rank
    if layout.pipeline_schedule == "zero_bubble":
        first = through * (1 - deferrable) + passes * slowest * deferrable
        late = (passes - 1) * slowest * (1 - 2 * deferrable)
        return max(passes * slowest + bubble * (1 - 2 * deferrable), first + min(late, bubble))
    return max(passes * slowest + bubble, through + (passes - 1) * slowest / layout.stages_per_rank)


class _Timer:
    def __init__(self, model: Model, cluster: Cluster, ranks: int, layout: Candidate) -> None:
        self._model, self._cluster, self._layout, self._ranks = model, cluster, layout, ranks
        self._constants = _GPU if cluster.on_gpu else _CPU
        self._offload = OFFLOADS[layout.offload]
        self._shard = layout.shard_ranks(ranks)
        self._partition = self._shard // layout.replicas
        self._stride = layout.tensor_parallel * layout.expert_parallel  # Of the shard group.
        self._sums_locally = cluster.on_gpu and not self._offload.optimizer
        self._sums_locally &= layout.stage <= 1 or self._partition == 1

    def time_pass(self, part: Part) -> _Pass:
        layout, bandwidth = self._layout, self._cluster.memory_bandwidth
        size, weights = layout.micro_batch_size, part.size.weights - part.outer.weights
        again = 1 + layout.activation_checkpointing
        forward = self._time_work(part.forward, weights)
        backward = self._time_work(part.backward, weights + 2 * part.size.gradients)
        head, exchanges = self._time_head(part), self._time_exchanges(part)
        busy = again * (forward + exchanges) + backward + exchanges + head
        if layout.pipeline_parallel > 1:
            hop = self._send(size * part.output, 2, self._ranks // layout.pipeline_parallel)
            busy += 4 * layout.stages_per_rank * hop * self._constants.exposed
        if not layout.is_shared and not self._sums_locally:  # Through a buffer, to the sums.
            busy += (2 + 1 / self._partition) * part.size.gradients / bandwidth
        total = self._overlap(busy, self._time_traffic(part))
        rate = self._cluster.compute * self._constants.products
        deferrable = size * part.deferrable / rate
        return _Pass(forward + exchanges + head / 3, total, min(deferrable, total / 3))

    def time_update(self, part: Part, last_pass: float) -> float:
        """From the end of the last backward pass to the next step."""
        layout, cluster, size, shard = self._layout, self._cluster, part.size, self._shard
        gradients, seconds = size.gradients, 0.0
        weights = gradients * self._model.itemsize / 4  # The trained ones.
        partition, units = self._partition, part.blocks + 1
        if self._sums_locally:
            reduction = self._send(gradients, shard, self._stride, units)
            seconds += self._overlap(last_pass * 2 / 3, reduction) - last_pass * 2 / 3
        if layout.stage < 3:
            seconds += self._send(weights, shard, self._stride, units)
        elif not layout.is_shared:
            late = weights + gradients * (cluster.on_gpu and not self._sums_locally)
            seconds += self._send(
                late / partition, layout.replicas, self._stride * partition, units
            )
        if layout.expert_parallel > 1:
            dense = sum(4 * spec.size for spec in part.specs if not spec.axes) / shard
            moved = min(dense, gradients / shard) * (1 + self._model.itemsize / 4)
            seconds += self._send(moved, layout.expert_parallel, layout.tensor_parallel, units)
        if part.tied:
            seconds += 2 * self._send(part.tied / shard, 2, self._ranks // layout.pipeline_parallel)
        # It reads the sums twice, and reads and writes the master weights and Adam's two moments.
        owned = gradients / (partition if layout.is_shared else shard)
        moved = owned * (8 + 0.5 * (self._model.itemsize == 2))
        local = min(cluster.devices_per_host, self._ranks)
        if self._offload.optimizer and cluster.on_gpu:
            seconds += moved * local / _HOST_BANDWIDTH + weights / shard / cluster.host_link
        else:
            seconds += moved / cluster.memory_bandwidth
        return seconds + (4 * owned * local / cluster.disk if self._offload.folder else 0)

    def _time_work(self, work: Work, weights: float) -> float:
        """`weights` are the bytes that its products read and write, however few the tokens."""
        cluster, constants, size = self._cluster, self._constants, self._layout.micro_batch_size
        flops = work.products / constants.products + work.attention / constants.attention
        moved = size * work.moved + weights
        seconds = size * flops / cluster.compute + moved / cluster.memory_bandwidth
        return self._overlap(seconds, work.operators * constants.operator)

    def _time_head(self, part: Part) -> float:
        if not (head := part.head):
            return 0
        layout, workload = self._layout, self._model.workload
        tokens = workload.length / layout.sequence_parallel
        tokens *= workload.labelled if head.is_fused or workload.reads_logits else 1
        products = (
            2 + bool(head.size.gradients) + (layout.sequence_parallel > 1 and not head.is_fused)
        )
        logits, itemsize = tokens * head.classes, self._model.itemsize
        work = Work(
            products=2 * products * logits * head.hidden * head.share,
            moved=logits * (4 * itemsize if head.is_fused else 6 * itemsize + 32),
            operators=20,
        )
        gathered = layout.micro_batch_size * logits * itemsize * (head.share < 1)
        seconds = self._time_work(work, 2 * head.size.weights + head.size.gradients)
        return seconds + self._send(gathered, layout.tensor_parallel, 1)

    def _time_exchanges(self, part: Part) -> float:
        """Of the collectives inside the layers, in one direction. Nothing hides them."""
        layout = self._layout
        size, tensor, seconds = layout.micro_batch_size, layout.tensor_parallel, 0.0
        if tensor > 1:
            seconds += self._send(2 * part.regions * size * part.output, tensor, 1, part.regions)
        for moved, ranks, calls in (
            (part.heads, layout.sequence_parallel, 4),
            (part.routed, layout.expert_parallel, 3),
        ):
            if ranks > 1:  # An all-to-all, with a copy before and after it.
                seconds += self._send(size * moved, ranks, tensor, calls * part.blocks, direct=True)
                seconds += 4 * size * moved / self._cluster.memory_bandwidth
        return seconds

    def _time_traffic(self, part: Part) -> float:
        """Of ZeRO's collectives and of offload, for one micro-batch."""
        layout, cluster, offload, size = self._layout, self._cluster, self._offload, part.size
        units, partition, stride = part.blocks + 1, self._partition, self._stride
        if layout.is_shared:  # The running sum goes from host to host.
            return 2 * self._send(size.gradients / partition, layout.replicas, stride * partition)
        seconds = 0.0
        if layout.stage == 3:
            seconds += self._send(2 * size.weights, partition, stride, 2 * units)
        if not self._sums_locally:
            group = partition if cluster.on_gpu else self._shard
            seconds += self._send(size.gradients, group, stride, units, direct=not cluster.on_gpu)
        copied = size.gradients * bool(offload.optimizer) + 2 * size.weights * bool(offload.weights)
        copied /= partition
        if offload.weights == "disk":  # The sums are read and written.
            on_disk = 2 * (size.weights + size.gradients) / partition
            seconds += on_disk * cluster.devices_per_host / cluster.disk
        if offload.activations:
            saved = part.inputs if layout.activation_checkpointing else part.saved
            copied += 2 * layout.micro_batch_size * saved
        return seconds + copied / cluster.host_link * cluster.on_gpu

    def _send(
        self, size: float, ranks: int, stride: int, calls: int = 1, direct: bool = False
    ) -> float:
        """All-gathers or reduce-scatters of `size` bytes in all, among every `stride`th rank.

        A ring has the network cards of all its ranks on a host. A `direct` exchange has one each.
        """
        if ranks == 1 or not size:
            return 0
        cluster = self._cluster
        local = min(max(cluster.devices_per_host // stride, 1), ranks)
        link = cluster.link or cluster.memory_bandwidth / 3
        seconds = size * (ranks - 1) / ranks / link if local > 1 else 0
        if local < ranks:
            crossing = size * (ranks - local) / ranks / (1 if direct else local)
            seconds = max(seconds, crossing / cluster.network)
        latency = self._constants.collective + (ranks // local - 1) * _HOP_SECONDS
        return seconds / _LINK_EFFICIENCY + calls * latency

    def _overlap(self, first: float, second: float) -> float:
        return max(first, second) + self._constants.exposed * min(first, second)
