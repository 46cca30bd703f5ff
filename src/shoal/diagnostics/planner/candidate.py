"""A layout that the planner considers, and the batch that it is for."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from shoal.config import Config
from shoal.sharding.memory_check import OFFLOADS

AXES = ("tensor", "sequence", "expert", "pipeline")
Schedule = Literal["1f1b", "interleaved", "zero_bubble"]


@dataclass(frozen=True, kw_only=True)
class Workload:
    batch_size: int  # Samples in a step, over all ranks.
    length: int  # The mean tokens of a sample.
    longest: int | None = None  # Those of the longest, if they differ.
    context: float | None = None  # The mean length of the sequence that a token is in.
    labelled: float = 1  # The share of tokens that have a label.
    reads_logits: bool = False  # Whether the loss is computed outside the model.
    chunk: int | None = None  # As `Config.sequence_chunk`.
    frozen_bytes: int = 0  # The weights of a second model, such as a teacher.


class Candidate(NamedTuple):
    tensor_parallel: int = 1
    sequence_parallel: int = 1
    expert_parallel: int = 1
    pipeline_parallel: int = 1
    pipeline_schedule: Schedule = "1f1b"
    is_shared: bool = False  # Whether the placement is the shared one.
    stage: int = 3
    replicas: int = 1
    micro_batch_size: int = 1
    activation_checkpointing: bool = False
    offload: str = "none"  # One of `OFFLOADS`.

    @property
    def stages_per_rank(self) -> int:
        return 2 if self.pipeline_schedule == "interleaved" else 1

    def data_ranks(self, ranks: int) -> int:
        return ranks // (self.tensor_parallel * self.sequence_parallel * self.pipeline_parallel)

    def shard_ranks(self, ranks: int) -> int:
        return ranks // (self.tensor_parallel * self.expert_parallel * self.pipeline_parallel)

    def count_passes(self, batch_size: int, ranks: int) -> int:
        """The micro-batches of the busiest rank."""
        return -(-batch_size // (self.micro_batch_size * self.data_ranks(ranks)))

    def settings(self, on_gpu: bool) -> dict[str, Any]:
        """The arguments of its `Config` that are not defaults."""
        own = self._asdict() | {
            "offload": None if self.offload == "none" else OFFLOADS[self.offload]
        }
        own["placement"] = "auto" if on_gpu or self.is_shared else "partitioned"
        defaults = vars(Config())
        return {
            name: own[name] for name in defaults if own.get(name, defaults[name]) != defaults[name]
        }
