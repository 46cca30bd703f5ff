"""Data and models for `shoal train`, and ways to read its output."""

import json

import torch
from transformers import pipeline

from tests.support import small_models, templates

TEXT = "the quick brown fox jumps over the lazy dog. " * 40


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


QUESTION = [{"role": "user", "content": "Who?"}]
ANSWER = {"role": "assistant", "content": "fox"}


def write_chats(folder, chats):
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": c}) for c in chats))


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
