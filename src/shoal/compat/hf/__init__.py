"""Hugging Face's `Trainer` and `Accelerator`, over Shoal's engine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from accelerate.utils.deepspeed import DummyOptim, DummyScheduler

from shoal.compat.hf._accelerator import Accelerator

if TYPE_CHECKING:
    from shoal.compat.hf._arguments import Seq2SeqTrainingArguments, TrainingArguments
    from shoal.compat.hf._trainer import Seq2SeqTrainer, Trainer, TrainerMixin

__all__ = [
    "Accelerator",
    "DummyOptim",
    "DummyScheduler",
    "Seq2SeqTrainer",
    "Seq2SeqTrainingArguments",
    "Trainer",
    "TrainerMixin",
    "TrainingArguments",
]


def __getattr__(name: str) -> Any:
    # The Accelerator needs no Transformers.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_arguments" if name.endswith("Arguments") else "_trainer"
    return getattr(import_module(f"{__name__}.{module}"), name)
