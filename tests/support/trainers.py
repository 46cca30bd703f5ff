"""Runs a small model under a Trainer, the stock one or Shoal's."""

import gc
import os
import warnings

import torch
import transformers
from safetensors.torch import load_file

from tests.support import ranks, small_models, toys

BATCH = 6


def run(function, size, limit=60):
    def as_launched(rank):
        gc.freeze()  # Each train() collects garbage, which is slow with all of Transformers loaded.
        warnings.simplefilter("ignore")
        os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(size), OMP_NUM_THREADS="1")
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return function(rank)

    return ranks.run(as_launched, size, limit)


def samples(count):
    """With different numbers of targets."""
    rows = toys.sentences(count, length=9)
    targets = [
        row.masked_fill(torch.arange(9) < number % 7, -100) for number, row in enumerate(rows)
    ]
    return [{"input_ids": r, "labels": t} for r, t in zip(rows, targets, strict=True)]


def make_trainer(
    package, folder, lora=False, kind="", trainer=None, build=small_models.llama, **options
):
    torch.manual_seed(0)
    model = small_models.with_lora(build()) if lora else build()
    usual = {"learning_rate": 0.01, "adam_epsilon": 1e-4, "weight_decay": 0.1, "max_steps": 7}
    usual |= {"max_grad_norm": 0.5, "warmup_steps": 2, "logging_steps": 1, "save_steps": 4}
    usual["gradient_accumulation_steps"] = BATCH // int(os.environ["WORLD_SIZE"])
    args = getattr(package, f"{kind}TrainingArguments")(
        folder,
        use_cpu=package is transformers,
        disable_tqdm=True,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        **usual | options,
    )
    data = {"train_dataset": samples(3 * BATCH), "eval_dataset": samples(42)[::7]}
    return getattr(package, f"{kind}Trainer")(model, args, **data, **(trainer or {}))


def train(package, folder, size, resume=None, **options):
    def work(rank):
        trainer = make_trainer(package, folder, **options)
        trainer.train(resume)
        trainer.save_model(folder / "final")
        lines = [line for line in trainer.state.log_history if "grad_norm" in line]
        figures = [[line[key] for key in ("loss", "grad_norm", "learning_rate")] for line in lines]
        return torch.tensor(figures), trainer.evaluate()["eval_loss"]

    return *run(work, size)[0], load_file(next((folder / "final").glob("*.safetensors")))


def assert_alike(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)
