"""`shoal train` beside TRL's `SFTTrainer`, on the same chats.

    python benchmarks/finetune.py --tune      # Every setting of TRL, once.
    python benchmarks/finetune.py

The chats ask what the standard library's functions do, and their docstrings answer. All train the
replies alone with AdamW, on the same count of chats in a step. Each run has
two epochs, and the second is timed from outside.
"""

import argparse
import importlib
import inspect
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from train import TUNED

MODULES = "argparse collections functools itertools json logging os random re shutil statistics"
# Ranks, samples in a pass, and other options. Recomputation, its default, only costs time here.
TRL = {
    "padded": (2, 2, {}),
    "single": (2, 1, {}),
    "by length": (2, 2, {"train_sampling_strategy": "group_by_length"}),
    "padding-free": (2, 4, {"padding_free": True, "max_length": None}),
    "padding-free, 2": (2, 2, {"padding_free": True, "max_length": None}),
    "packed": (2, 1, {"packing": True, "max_length": 768}),
    "packed, one process": (1, 1, {"packing": True, "max_length": 768}),
    # In bf16 these keep no fp32 weights, which is faster and less exact.
    "packed, cast": (2, 1, {"packing": True, "max_length": 768}),
    "padding-free, cast": (2, 4, {"padding_free": True, "max_length": None}),
}


def make_chats(count):
    exchanges = [
        [
            {"role": "user", "content": f"What does {module}.{name} do?"},
            {"role": "assistant", "content": text[:700]},
        ]
        for module in MODULES.split()
        for name, member in inspect.getmembers(importlib.import_module(module), callable)
        if name[0] != "_" and (text := inspect.getdoc(member))
    ]
    generator = random.Random(0)
    chosen = (generator.sample(exchanges, generator.randint(1, 3)) for _ in range(count))
    return [{"messages": [message for pair in pairs for message in pair]} for pairs in chosen]


def train_with_trl(options):
    import datasets
    import transformers
    import trl

    class Log(transformers.TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if state.is_world_process_zero:
                with Path(options.folder, "metrics.jsonl").open("a") as file:
                    file.write("{}\n")

    ranks, micro, settings = TRL[options.trl]
    chats = datasets.Dataset.from_list(make_chats(options.chats))
    samples = options.batch_size
    if settings.get("packing"):  # As many rows as hold that many chats.
        samples = (
            max(round(samples * options.mean_length / settings["max_length"] / ranks), 1) * ranks
        )
    dtype = "bfloat16" if options.precision == "bf16" and "cast" in options.trl else "float32"
    config = trl.SFTConfig(
        options.folder,
        use_cpu=True,
        bf16=options.precision == "bf16" and dtype == "float32",
        assistant_only_loss=True,
        gradient_checkpointing=False,
        per_device_train_batch_size=micro,
        gradient_accumulation_steps=samples // micro // ranks,
        num_train_epochs=2,
        optim="adamw_torch_fused",
        ddp_find_unused_parameters=False,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    trl.SFTTrainer(model, config, train_dataset=chats, callbacks=[Log()]).train()


def time_second_epoch(command, metrics, lines, environment):
    """An epoch adds `lines` to the file of metrics."""
    ends, log = [], tempfile.TemporaryFile("w+")  # noqa: SIM115
    with (
        log,
        subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment) as run,
    ):
        while len(ends) < 2:
            has_ended = run.poll() is not None
            if metrics.exists() and metrics.read_text().count("\n") >= lines * (len(ends) + 1):
                ends.append(time.monotonic())
            elif has_ended:
                log.seek(0)
                sys.exit(log.read()[-3000:])
            time.sleep(0.02)
    return ends[1] - ends[0]


def run(name, precision, data, options):
    with tempfile.TemporaryDirectory() as folder:
        shared = ["--model", options.model, "--batch-size", options.batch_size]
        shared += ["--precision", precision]
        if name.startswith("shoal"):
            command = ["-m", "shoal", "train", *shared, "--data", data, "--cache", data.parent]
            command += ["--epochs", 2, "--eval-samples", 0, "--output", folder, *name.split()[1:]]
            lines, environment = options.chats // options.batch_size, {}
        else:
            ranks = TRL[name][0]
            command = ["-m", "torch.distributed.run", "--nproc-per-node", ranks] * (ranks > 1)
            command += [__file__, *shared, "--trl", name, "--folder", folder]
            command += ["--chats", options.chats, "--mean-length", options.mean_length]
            lines, environment = (
                1,
                TUNED | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) // ranks)},
            )
        command = [sys.executable, *map(str, command)]
        return time_second_epoch(command, Path(folder, "metrics.jsonl"), lines, environment)


def count_tokens(chats, model):
    """All, and those that TRL trains."""
    import transformers
    from trl.chat_template_utils import get_training_chat_template

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    masks = tokenizer.apply_chat_template(
        [chat["messages"] for chat in chats],
        chat_template=get_training_chat_template(tokenizer),
        return_assistant_tokens_mask=True,
    )["assistant_masks"]
    return sum(map(len, masks)), sum(map(sum, masks))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=32)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--precision", nargs="+", default=["bf16", "fp32"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", default=["shoal", "packed, cast"])
    parser.add_argument("--tune", action="store_true")
    for name, kind in {"--trl": str, "--folder": str, "--mean-length": float}.items():
        parser.add_argument(name, type=kind, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.trl:
        (options.precision,) = options.precision
        return train_with_trl(options)

    chats = make_chats(options.chats)
    tokens, trained = count_tokens(chats, options.model)
    options.mean_length = tokens / len(chats)
    print(f"{len(chats)} chats with {tokens:,} tokens, of which {trained:,} are trained")
    names, rounds = (["shoal", *TRL], 1) if options.tune else (options.only, options.rounds)
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder, "chats.jsonl")).write_text("\n".join(map(json.dumps, chats)))
        for precision in options.precision:
            times = [[run(name, precision, data, options) for name in names] for _ in range(rounds)]
            rates = [trained / statistics.median(each) for each in zip(*times, strict=True)]
            for name, rate in zip(names, rates, strict=True):
                ratio = f"the first is {rates[0] / rate:.2f} times as fast"
                print(f"{precision}  {name:22} {rate:6.0f} trained tokens/s  {ratio}", flush=True)
    return None


if __name__ == "__main__":
    main()
