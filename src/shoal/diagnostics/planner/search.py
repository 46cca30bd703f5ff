"""Lists the layouts that the engine accepts, and finds the fastest of those that fit."""

import enum
import heapq
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, get_args

from shoal._utils.formatting import describe_count
from shoal.comm.mesh import check_degrees
from shoal.config import Config
from shoal.diagnostics.planner.candidate import Candidate, Schedule
from shoal.diagnostics.planner.cluster import Cluster
from shoal.diagnostics.planner.memory import Memory, estimate_memory
from shoal.diagnostics.planner.model import Model
from shoal.diagnostics.planner.timing import Times, estimate_time
from shoal.errors import ConfigError
from shoal.sharding.memory_check import OFFLOADS

ROOM = 0.92  # The share of the memory that a layout may take. The rest is for the estimate's error.
_DEGREES = *Candidate._fields[:4], "replicas"
_MOST_RANKS = 4096
_ABOUT_AS_FAST = 1.15


class _Level(enum.Enum):
    """How much of a layout has been decided."""

    OUTLINE = enum.auto()
    SHARDED = enum.auto()
    REMEDIED = enum.auto()  # With recomputation or offload, it fits.


class Estimate(NamedTuple):
    layout: Candidate
    times: Times
    memory: Memory


@dataclass(frozen=True)
class Planner:
    model: Model
    cluster: Cluster
    ranks: int
    fixed: Mapping[str, Any] = field(default_factory=dict)  # The fields that the user has chosen.
    room: float = ROOM

    def estimate(self, layout: Candidate) -> Estimate:
        arguments = self.model, self.cluster, self.ranks, layout
        return Estimate(layout, estimate_time(*arguments), estimate_memory(*arguments))

    def fits(self, layout: Candidate) -> bool:
        return self._share(layout) <= self.room

    def check_fixed(self) -> None:
        """Raises the engine's error if it would refuse the fixed choices."""
        config = Config(**{name: self.fixed[name] for name in _DEGREES if name in self.fixed})
        check_degrees(config, self.ranks)
        self.model.check(config)
        if config.sequence_parallel > self.model.workload.length:
            raise ConfigError("sequence_parallel is above the number of tokens in a sample.")
        if self.fixed.get("micro_batch_size", 1) > (most := self.model.workload.batch_size):
            raise ConfigError(f"--micro-batch-size is above --batch-size, which is {most}.")

    def rank(self) -> Iterator[Estimate]:
        """The layouts that fit, fastest first. They recompute or offload only where they must."""
        order = itertools.count()  # Of equally fast ones, the simplest was listed first.

        def timed(layout: Candidate, level: _Level) -> tuple[float, int, Candidate, _Level]:
            times = estimate_time(self.model, self.cluster, self.ranks, layout)
            return times.step, next(order), layout, level

        # Each level only adds time, so most outlines never need to be filled in.
        heapq.heapify(queue := [timed(each, _Level.OUTLINE) for each in self._list_outlines()])
        while queue:
            *_, layout, level = heapq.heappop(queue)
            if level is _Level.OUTLINE:
                others = [timed(each, _Level.SHARDED) for each in self._list_shardings(layout)]
            elif level is _Level.REMEDIED or self.fits(layout):
                yield self.estimate(layout)
                continue
            else:
                remedies = filter(self.fits, self._list_remedies(layout))
                others = [timed(each, _Level.REMEDIED) for each in remedies]
            for other in others:
                heapq.heappush(queue, other)

    def find_nearest(self, layout: Candidate) -> Estimate | None:
        """Of those that fit and are about as fast as any, the one that differs in the least."""
        ranked = self.rank()
        if not (best := next(ranked, None)):
            return None
        near = itertools.takewhile(
            lambda e: e.times.step <= _ABOUT_AS_FAST * best.times.step, ranked
        )
        return min([best, *near], key=lambda each: sum(map(operator.ne, each.layout, layout)))

    def find_leanest(self) -> Estimate:
        """It need not fit."""
        return self.estimate(min(self._list_lean(), key=self._share))

    def describe_hosts_needed(self) -> str:
        """The fewest of 2, 4, 8... times as many ranks on which a layout fits, in a sentence."""
        ranks, per_host = self.ranks, self.cluster.devices_per_host
        while ranks < _MOST_RANKS:
            ranks = min(2 * ranks, per_host) if ranks < per_host else 2 * ranks
            if any(map((larger := replace(self, ranks=ranks)).fits, larger._list_lean())):
                hosts = describe_count(-(-ranks // per_host), "such host")
                return f"It fits on {ranks:,} ranks of {hosts}."
        return f"Nothing fits on up to {ranks:,} ranks."

    def _list_lean(self) -> Iterator[Candidate]:
        """Each mesh with the smallest micro-batch and the most sharding, and all remedies."""
        least = self.fixed.get("micro_batch_size", 1)
        outlines = (each for each in self._list_outlines() if each.micro_batch_size == least)
        sharded = (first for each in outlines for first in [*self._list_shardings(each)][:1])
        return (other for each in sharded for other in (each, *self._list_remedies(each)))

    def _list_outlines(self) -> Iterator[Candidate]:
        """Degrees and a micro-batch size. They are shared, as no placement sends less."""
        plain = {name: self.fixed[name] for name in Candidate._fields[-2:] if name in self.fixed}
        for mesh in self._list_meshes():
            share = -(-self.model.workload.batch_size // mesh.data_ranks(self.ranks))
            for size in self._choose("micro_batch_size", _divisors(share)[::-1]):
                yield mesh._replace(is_shared=True, micro_batch_size=size, **plain)

    def _list_meshes(self) -> Iterator[Candidate]:
        pipelines = [
            (degree, schedule)
            for schedule in self._choose("pipeline_schedule", get_args(Schedule))
            for degree in self._list_degrees("pipeline_parallel", pipeline_schedule=schedule)
        ]
        experts = self._list_degrees("expert_parallel")
        for tensor in self._list_degrees("tensor_parallel"):
            sequences = self._list_degrees("sequence_parallel", tensor_parallel=tensor)
            for sequence, expert, pipeline in itertools.product(sequences, experts, pipelines):
                if self._divides(mesh := Candidate(tensor, sequence, expert, *pipeline)):
                    yield mesh

    def _list_degrees(self, name: str, **others: Any) -> list[int]:
        most = self.model.workload.length if name == "sequence_parallel" else self.ranks
        degrees = self._choose(name, (n for n in _divisors(self.ranks) if n <= most))
        if others.get("pipeline_schedule", "1f1b") != "1f1b":
            degrees = [each for each in degrees if each > 1]
        return list(
            itertools.takewhile(lambda n: self.model.accepts(**{name: n}, **others), degrees)
        )

    def _list_shardings(self, mesh: Candidate) -> Iterator[Candidate]:
        cluster, shard = self.cluster, mesh.shard_ranks(self.ranks)
        stride, is_one_host = (
            mesh.tensor_parallel * mesh.expert_parallel,
            self.ranks <= cluster.devices_per_host,
        )
        local = min(max(cluster.devices_per_host // stride, 1), shard)
        # A copy of the weights on all hosts, or on each 1, 4, 16... of them.
        widths = [local << 2 * n for n in range(shard.bit_length()) if not shard % (local << 2 * n)]
        for replicas in self._choose("replicas", sorted({1, *(shard // n for n in widths)})):
            layout = mesh._replace(is_shared=False, replicas=replicas)
            if replicas > 1 and not self._divides(layout):
                continue
            is_local = replicas > 1 and cluster.devices_per_host % (shard // replicas * stride) == 0
            can_share = not cluster.on_gpu and (is_one_host or is_local)
            if can_share and self.fixed.get("is_shared", True):
                yield layout._replace(is_shared=True)
            if not (can_share and self.fixed.get("is_shared")):
                # Stage 0 sends what stage 1 does, and an ordered sum makes stage 1 like stage 2.
                stages = (3, 2, 1)[: 1 if replicas > 1 or shard == 1 else 2 + cluster.on_gpu]
                stages = (3,) if OFFLOADS[layout.offload].weights else stages
                yield from (layout._replace(stage=n) for n in self._choose("stage", stages))

    def _list_remedies(self, layout: Candidate) -> Iterator[Candidate]:
        # Weights on disk are so slow that only the user may choose them.
        offloads = (
            [name for name in OFFLOADS if name != "all-disk"]
            if self.cluster.on_gpu
            else ["none", "disk"]
        )
        recomputations = (False, True)[: 1 + self.model.can_recompute]
        for offload in self._choose("offload", offloads):
            for recomputes in self._choose("activation_checkpointing", recomputations):
                other = layout._replace(offload=offload, activation_checkpointing=recomputes)
                if other != layout and (layout.stage == 3 or not OFFLOADS[offload].weights):
                    yield other

    def _divides(self, layout: Candidate) -> bool:
        try:
            check_degrees(Config(**{name: getattr(layout, name) for name in _DEGREES}), self.ranks)
        except ConfigError:
            return False
        return True

    def _choose(self, name: str, choices: Iterable[Any]) -> list[Any]:
        return [self.fixed[name]] if name in self.fixed else list(choices)

    def _share(self, layout: Candidate) -> float:
        return estimate_memory(self.model, self.cluster, self.ranks, layout).share_of(self.cluster)


def _divisors(number: int) -> list[int]:
    small = [n for n in range(1, int(number**0.5) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})
