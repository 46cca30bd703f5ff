"""Data and models for `shoal train`, and ways to read its output."""

import io
import itertools
import json
import os
import signal
import tempfile
import warnings
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from transformers import pipeline

import shoal.cli
from shoal.launch.outcome import Outcome
from shoal.recipes.datasets import corpus, packing, sources
from shoal.recipes.datasets.cache import Cache
from shoal.recipes.datasets.encoder import Encoder, token_ids
from shoal.recipes.datasets.layouts import Schema
from shoal.recipes.datasets.samples import Limits, Samples, cut_samples
from shoal.recipes.train import finetune
from tests.support import ranks, small_models, templates

TEXT = "the quick brown fox jumps over the lazy dog. " * 40


def save_model(folder):
    torch.manual_seed(0)
    small_models.llama(vocabulary=257, attention_dropout=0.1).save_pretrained(folder)
    small_models.byte_tokenizer().save_pretrained(folder)
    return folder


class Run(NamedTuple):
    code: int
    said: str  # All output and warnings, of the launcher and of the ranks.


def attempt(*arguments, killed_at=None):
    """`shoal train`, with this process as its launcher and forked ranks, which saves their imports.

    The last rank is killed once it has taken step `killed_at`.
    """

    def launch(_, given, size, *__, **___):
        results = ranks.outcomes(
            lambda r: _run_rank(Path(given[0]), killed_at, r == size - 1), size
        )
        for result in results:
            print(result.trace if isinstance(result, ranks.Raised) else result or "", end="")
        return Outcome(0 if all(isinstance(result, str) for result in results) else 1)

    with (
        mock.patch.object(finetune, "launch", launch),
        mock.patch.object(shoal.cli, "log_to_stderr"),
        mock.patch("sys.argv", ["shoal", "train", *map(str, arguments)]),
        warnings.catch_warnings(record=True, action="always") as caught,
        redirect_stdout(said := io.StringIO()),
        redirect_stderr(said),
        pytest.raises(SystemExit) as end,
    ):
        shoal.cli.main()
    text = said.getvalue() + "".join(f"{each.message}\n" for each in caught)
    code = end.value.code
    return Run(1, text + code) if isinstance(code, str) else Run(code, text)


def _run_rank(folder, killed_at, is_last):
    from shoal.recipes.train import checkpoints, train_rank

    after_step = checkpoints.Checkpointer.after_step

    def die_or_go_on(self):
        if is_last and self._engine.step_count == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return after_step(self)

    checkpoints.Checkpointer.after_step = die_or_go_on
    os.environ.setdefault("LOCAL_RANK", os.environ["RANK"])
    warnings.resetwarnings()
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        train_rank.main(folder)
    return said.getvalue()


def train(*arguments):
    code, said = attempt(*arguments)
    assert code == 0, said
    return said


def refusal(*arguments):
    code, said = attempt(*arguments)
    assert code, said
    return said


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def prepare(entry, tokenizer=None, limits=None, cache=None, **options):
    """The samples of one entry of --data."""
    with tempfile.TemporaryDirectory() as folder:
        cache, tokenizer = Cache(cache or Path(folder)), tokenizer or small_models.byte_tokenizer()
        found = sources.find_sources(str(entry), sources.TRAINING_SPLITS)
        tokens = corpus.tokenise(
            found, tokenizer, corpus.Options(**options), cache, lambda *_: None
        )
        return Samples(cut_samples(tokens, limits or Limits(1000), cache))


def encode(tokenizer, record, objective="sft", **options):
    """The sequences of one row."""
    example = Schema(objective, **options).read(record)[1]
    return [each.tokens for each in Encoder(tokenizer).encode(example)]


def marked(sequence, tokenizer):
    """Its text, with what is trained in brackets."""
    runs = itertools.groupby(zip(token_ids(sequence), sequence >= 0, strict=True), lambda x: x[1])
    texts = ((trains, tokenizer.decode([token for token, _ in run])) for trains, run in runs)
    return "".join(f"[{text}]" if trains else text for trains, text in texts)


def texts_of(samples, tokenizer=None):
    tokenizer = tokenizer or small_models.byte_tokenizer()
    read = (samples[index] for index in range(len(samples)))
    return [marked(each, tokenizer) for sample in read for each in sample.sequences + sample.paired]


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


QUESTION = [{"role": "user", "content": "Who?"}]
ANSWER = {"role": "assistant", "content": "fox"}


def write_chats(folder, chats):
    write_lines(folder / "chats.jsonl", [{"messages": chat} for chat in chats])


def chat_model(folder, template):
    """A base model: it knows of no end but that of a text. Returns the options to train it."""
    tokenizer = templates.tokenizer(template)
    torch.manual_seed(0)
    small_models.llama(len(tokenizer), eos_token_id=0).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    write_chats(folder, [[*QUESTION, ANSWER]])
    return ["--model", folder, "--data", folder / "chats.jsonl", "--lr", 0.01, "--threads", 1]


def reply_of(folder):
    """The tokens that `pipeline()` generates, as text."""
    generator = pipeline("text-generation", folder, device="cpu")
    (result,) = generator(QUESTION, max_new_tokens=40, do_sample=False, return_tensors=True)
    prompt = generator.tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)
    return generator.tokenizer.decode(result["generated_token_ids"][len(prompt["input_ids"]) :])


def packer(model, packs):
    cpu = torch.device("cpu")
    return packing.Packer(model, cpu, packing.find_abilities(model, cpu, packs), is_split=False)
