"""Finds the parts of a Hugging Face decoder that sequence parallelism changes, or refuses it."""

import dis
import inspect
from functools import partial
from typing import Any, NamedTuple

from torch import nn

from shoal.errors import ConfigError
from shoal.hf.models import bare_name, find_pretrained
from shoal.parallel.advice import advise

TOKEN_INPUTS = ("input_ids", "inputs_embeds")
# Parts of the class names of modules that look across tokens, as a sparse attention's indexer does.
_MIXERS = ("Conv1d", "Indexer", "Compressor", "Mamba", "Recurrent", "DogeAttention")


class Block(NamedTuple):
    module: nn.Module
    attention: Any
    arguments: list[str]  # The names of those after the hidden states.


class Decoder(NamedTuple):
    model: Any  # With its head, if it has one.
    stack: Any  # The model in it that takes tokens and loops over the blocks.
    blocks: list[Block]


def find_decoder(root: nn.Module, setting: str = "sequence_parallel") -> Decoder:
    model: Any = (find_pretrained(root) or ("", None))[1]
    stack = _find_stack(model) if model and not model.config.is_encoder_decoder else None
    if stack is None:
        raise ConfigError(
            f"{setting} needs a Hugging Face decoder of text with one list of blocks, such "
            f"as Llama or GPT-2, and {type(model or root).__name__} is not one. {advise(setting)}"
        )
    if _drops_keywords(type(stack).forward):
        raise ConfigError(
            f"{type(stack).__name__} does not pass its keyword arguments on to its blocks, so "
            f"{setting} cannot split it. {advise(setting)}"
        )
    (blocks,) = _lists_in(stack)
    names = (f"Block {number} of {type(model).__name__}" for number in range(len(blocks)))
    return Decoder(model, stack, list(map(partial(_read_block, setting), blocks, names)))


def _find_stack(model: Any) -> Any:
    # Transformers' guess at the decoder is the whole model for Llama 4, and a head for ModernBERT.
    decoder = model.get_decoder()
    for each in (decoder, *decoder.children(), model.base_model):
        if hasattr(type(each), "base_model_prefix") and len(_lists_in(each)) == 1:
            takes_tokens = "input_ids" in inspect.signature(each.forward).parameters
            return each if takes_tokens else None
    return None


def _drops_keywords(forward: Any) -> bool:
    name = inspect.getfullargspec(forward := inspect.unwrap(forward)).varkw
    return not any(name in each.argrepr.split(", ") for each in dis.get_instructions(forward))


def _lists_in(module: nn.Module) -> list[nn.ModuleList]:
    return [each for each in module.children() if isinstance(each, nn.ModuleList)]


def _read_block(setting: str, block: nn.Module, name: str) -> Block:
    kinds = {each: type(each).__name__ for each in block.modules()}
    found = [each for each, kind in kinds.items() if "Attention" in kind and "config" in vars(each)]
    has_mixer = any(isinstance(each, nn.Conv1d) for each in kinds) or any(
        word in kind for kind in kinds.values() for word in _MIXERS
    )
    if len(found) != 1 or has_mixer or not _uses_interface(found[0]):
        raise ConfigError(
            f"{name} does not mix its tokens in Transformers' attention interface alone, so "
            f"{setting} cannot split it. {advise(setting)}"
        )
    *_, unwrapped = (each for path, each in block.named_modules() if not bare_name(path))
    return Block(block, found[0], list(inspect.signature(type(unwrapped).forward).parameters)[2:])


def _uses_interface(attention: nn.Module) -> bool:
    """A subclass may leave the call to its parent."""
    forwards = (vars(kind).get("forward") for kind in type(attention).__mro__)
    return any("ALL_ATTENTION_FUNCTIONS" in names_in(each) for each in forwards if each)


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that a function reads, under any decorators."""
    return getattr(getattr(inspect.unwrap(function), "__code__", None), "co_names", ())
