"""`TrainingArguments` that take `deepspeed=` without DeepSpeed, and find the job's ranks."""

from dataclasses import dataclass
from typing import Any

import transformers

from shoal.compat.hf._accelerator import has_gpu, join_job


class _Arguments:
    deepspeed: Any
    use_cpu: bool
    ddp_timeout: int

    def __post_init__(self) -> None:
        self.use_cpu = self.use_cpu or not has_gpu()
        join_job(self.use_cpu, self.ddp_timeout)
        config, self.deepspeed = self.deepspeed, None
        super().__post_init__()  # type: ignore[misc]
        self.deepspeed = config


@dataclass
class TrainingArguments(_Arguments, transformers.TrainingArguments):  # type: ignore[misc]
    pass


@dataclass
class Seq2SeqTrainingArguments(_Arguments, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    pass
