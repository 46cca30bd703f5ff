"""`TrainingArguments` that take `deepspeed=` without DeepSpeed, and find the job's ranks."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import transformers

from shoal.compat.hf._ddp_accelerator import has_gpu, join_job

_DEFERRED = "_deepspeed_is_deferred"


def finish_arguments(arguments: Any, post_init: Callable[[Any], None]) -> None:
    """Runs Transformers' `__post_init__` for Shoal's Trainer."""
    arguments.use_cpu = arguments.use_cpu or not has_gpu()
    join_job(arguments.use_cpu, arguments.ddp_timeout)
    config, arguments.deepspeed = arguments.deepspeed, None
    post_init(arguments)
    arguments.deepspeed = config


def defer_deepspeed(mixin: type) -> None:
    """Lets any subclass of the arguments, such as TRL's, take `deepspeed=`.

    They would set up DeepSpeed before any Trainer is known. Now a Trainer without `mixin` does.
    """
    arguments_class, trainer_class = transformers.TrainingArguments, transformers.Trainer
    stock, create = arguments_class.__post_init__, trainer_class.create_accelerator_and_postprocess

    @functools.wraps(stock)
    def post_init(arguments: Any) -> None:
        if arguments.deepspeed:
            finish_arguments(arguments, stock)
            setattr(arguments, _DEFERRED, True)
        else:
            stock(arguments)

    @functools.wraps(create)
    def create_accelerator(trainer: Any) -> None:
        if not isinstance(trainer, mixin) and vars(trainer.args).pop(_DEFERRED, False):
            stock(trainer.args)
        create(trainer)

    arguments_class.__post_init__ = post_init
    trainer_class.create_accelerator_and_postprocess = create_accelerator


class _Arguments:
    def __post_init__(self) -> None:
        finish_arguments(self, lambda _: super(_Arguments, self).__post_init__())  # type: ignore[misc]


@dataclass
class TrainingArguments(_Arguments, transformers.TrainingArguments):  # type: ignore[misc]
    pass


@dataclass
class Seq2SeqTrainingArguments(_Arguments, transformers.Seq2SeqTrainingArguments):  # type: ignore[misc]
    pass
