"""The chat templates that TRL ships, read from the installed package."""

import functools
import importlib.util
import re
from pathlib import Path

from tests.support import small_models

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(p.stem for p in FOLDER.glob("*.jinja") if not p.stem.endswith("_training"))

_TAG = re.compile(r"</?\|?[^<>\s{}'\"+=\\]+>|\[/?[A-Z_]+\]")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text("utf-8")


def twin(name):
    """The same template with the assistant's tokens marked, if there is one."""
    if (FOLDER / f"{name}_training.jinja").exists():
        return source(f"{name}_training")
    return source(name) if "endgeneration" in source(name) else None


@functools.cache
def tokenizer(name):
    """It has a token for each tag in the template, as the model's own has."""
    made = small_models.byte_tokenizer()
    made.chat_template = source(name)
    built = ["<|user|>", "<|assistant|>", "<|system|>"]  # Some make these from a role's name.
    tags = sorted({*_TAG.findall(made.chat_template), *built})
    made.add_special_tokens({"bos_token": "<begin>"})
    made.add_tokens(tags, special_tokens=True)
    return made
