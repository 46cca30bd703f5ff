"""The settings of a fine-tuning run, as the launcher hands them to its ranks."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from shoal.diagnostics.planner.candidate import AXES
from shoal.recipes.datasets.layouts import Schema
from shoal.recipes.datasets.sources import Source

# The options that the planner may choose.
DECIDE_THE_BITS = (*(f"{axis}_parallel" for axis in AXES), "micro_batch_size")
_KEEP_THE_BITS = "pipeline_schedule", "replicas", "stage", "offload", "activation_checkpointing"
LAYOUT = (*DECIDE_THE_BITS, *_KEEP_THE_BITS)
PLANNED = "the planner's choices"
_OF_CONFIG = ("optimizer", "scheduler")
TEXT_LENGTH = 256  # Of a sample of text, without --seq-len.


@dataclass(frozen=True, kw_only=True)
class DataRequest:
    """What the options say of the data. Only the launcher needs it."""

    sources: list[list[Source]]  # Those of each entry of --data.
    weights: list[float] | None
    held_out: list[Source]
    eval_samples: int | None
    schema: Schema
    skips_bad_rows: bool
    cache: Path | None


@dataclass(frozen=True, kw_only=True)
class Recipe:
    model: str
    tokenizer: str | None
    from_scratch: bool
    objective: str
    output: str
    steps: int | None
    epochs: int
    batch_size: int
    micro_batch_size: int
    chooses_micro_batch_size: bool  # If so, the launcher replaces it to suit the data.
    packs: bool
    sequence_length: int | None
    learning_rate: float
    schedule: str
    warmup_steps: int | None
    weight_decay: float
    clip_norm: float | None
    precision: Literal["fp32", "bf16", "fp16"]
    lora_rank: int | None
    quantize: Literal["int8", "nf4"] | None
    optimizer_state: Literal["fp32", "bf16", "8bit"]
    sequence_chunk: int | None
    activation_checkpointing: bool
    eval_every: int | None
    keep_best: bool
    save_every: int | None
    tensorboard: bool
    profile: bool
    seed: int
    timeout: float
    stage: int
    offload: str
    replicas: int
    tensor_parallel: int
    sequence_parallel: int
    expert_parallel: int
    pipeline_parallel: int
    pipeline_schedule: str
    truncate: bool
    beta: float
    rewards: Sequence[str]
    group_size: int
    max_new_tokens: int
    temperature: float
    teacher: str | None
    divergence: str
    open_options: Sequence[str]  # Those of `LAYOUT` that the user has not chosen.
    # The launcher fills in the rest.
    planned: dict[str, int] | None = None  # What the planner has changed that decides the bits.
    weights: str | None = None  # The folder from which each rank can read its shard of the weights.
    frozen_weights: str | None = None  # The same for `frozen_model`.
    config: dict[str, Any] | None = None  # DeepSpeed's, as far as it has been filled in.
    initial_weights: str = ""  # A digest of the model's files.
    teacher_weights: str = ""  # The same for the teacher.
    reward_files: str = ""  # A digest.
    data: str = ""  # A digest of the samples.
    stop_tokens: Sequence[int] = ()  # The tokens that end a text or a reply in the samples.

    def write(self, folder: Path) -> None:
        (folder / "recipe.json").write_text(json.dumps(asdict(self)))

    @staticmethod
    def read(folder: Path) -> "Recipe":
        return Recipe(**json.loads((folder / "recipe.json").read_text()))

    @property
    def identity(self) -> dict[str, object]:
        """What a run cannot change when it resumes, by the options that set it."""
        return {
            "--model": str(path.resolve()) if (path := Path(self.model)).exists() else self.model,
            "--objective": self.objective,
            "--from-scratch": self.from_scratch or None,
            "--keep-best": self.keep_best or None,
            "--beta": self.beta or None,
            "--group-size": self.group_size if self.generates else None,
            "--max-new-tokens": self.max_new_tokens if self.generates else None,
            "--temperature": self.temperature if self.generates else None,
            "--divergence": self.divergence if self.objective == "distill" else None,
            "teacher": self.teacher_weights or None,
            "--steps": self.steps,
            "--epochs": self.epochs,
            "--batch-size": self.batch_size,
            "--seq-len": self.sequence_length or TEXT_LENGTH,
            "--lr": self.learning_rate,
            "--schedule": self.schedule,
            "--warmup-steps": self.warmup_steps,
            "--weight-decay": self.weight_decay,
            "--clip-norm": self.clip_norm or 0,
            "--precision": self.precision,
            "--lora-rank": self.lora_rank,
            "--quantize": self.quantize,
            "--seed": self.seed,
            "data": self.data,
            "weights": self.initial_weights,
            **{f"the {part} of --config": (self.config or {}).get(part) for part in _OF_CONFIG},
            **({PLANNED: self.planned} if self.planned else {}),
        }

    @property
    def generates(self) -> bool:
        return self.objective in ("grpo", "distill")

    @property
    def needs_frozen_model(self) -> bool:
        return self.objective == "distill" or self.beta > 0

    @property
    def frozen_model(self) -> str | None:
        """The name of a second model to load. Under LoRA, the base model is there already."""
        needs_copy = self.needs_frozen_model and not self.lora_rank
        return self.teacher or (self.model if needs_copy else None)

    @property
    def exports_checkpoint(self) -> bool:
        """Whether only a checkpoint has the model's full, plain tensors."""
        return self.is_sliced or self.quantize is not None

    @property
    def is_quantised(self) -> bool:
        """Whether its files are. Rank 0 then loads and saves the whole model."""
        return not (self.weights or self.from_scratch)

    @property
    def replica_size(self) -> int:
        """The ranks that get the same samples."""
        return self.tensor_parallel * self.sequence_parallel * self.pipeline_parallel

    @property
    def is_sliced(self) -> bool:
        return self.tensor_parallel * self.expert_parallel * self.pipeline_parallel > 1

    @property
    def fewest_ranks(self) -> int:
        across = math.lcm(self.sequence_parallel, self.expert_parallel)
        return self.tensor_parallel * self.pipeline_parallel * across

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch_size)

    def count_steps(self, samples: int) -> int:
        return self.steps or self.epochs * math.ceil(samples / self.batch_size)

    def count_steps_between_evaluations(self, steps: int) -> int:
        return self.eval_every or math.ceil(steps / 4)

    def rate_factor(self, steps_done: int, steps: int) -> float:
        """The share of the peak learning rate that the next step gets. No step gets 0."""
        warmup = steps // 10 if self.warmup_steps is None else self.warmup_steps
        if steps_done < warmup:
            return (steps_done + 1) / (warmup + 1)
        progress = (steps_done - warmup) / max(steps - warmup, 1)
        factors = {
            "constant": 1.0,
            "linear": 1 - progress,
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
        }
        return factors[self.schedule]
