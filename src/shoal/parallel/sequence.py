"""Sequence parallelism, after DeepSpeed's Ulysses, for Hugging Face decoders.

The model makes embeddings, positions and masks for the whole sequence, as ever. Each rank then
takes a run of tokens through the blocks. Around attention, all-to-alls trade that for all tokens
of some heads, so the model's own attention function and mask serve unchanged.

Every rank ends with the whole loss, and the engine counts each for 1/N of it.
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm.mesh import Axis
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import find_pretrained
from shoal.parallel import collectives
from shoal.parallel.chunked_loss import add_chunked_loss
from shoal.parallel.model_patch import ModelPatch, Overlay
from shoal.parallel.rng import Fork

_IMPLEMENTATION = "shoal_sequence"
_ARGUMENT = "shoal_tokens"  # It travels with the call, so that a recomputation finds it again.
_PER_TOKEN = ("output_hidden_states", "output_attentions", "output_router_logits")


@dataclass
class _Tokens:
    runs: list[range]
    axis: Axis
    position_ids: Tensor | None = None
    attentions: int = 0
    was_cut: bool = False
    was_joined: bool = False

    def own(self, values: Tensor, dimension: int) -> Tensor:
        ours = self.runs[self.axis.rank]
        return values.narrow(dimension, ours.start, len(ours))


def split_sequences(patch: ModelPatch, axis: Axis, tensor_ranks: int) -> None:
    model: Any = (find_pretrained(patch.model) or ("", None))[1]
    base: Any = getattr(model, "base_model", None)
    lists = [each for each in base.children() if isinstance(each, nn.ModuleList)] if base else []
    if len(lists) != 1 or model.config.is_encoder_decoder:
        raise ConfigError(
            f"sequence_parallel needs a Hugging Face decoder with one list of blocks, such as "
            f"Llama or GPT-2, and {type(patch.model).__name__} is none. Use tensor_parallel."
        )
    from transformers import AttentionInterface

    config, blocks = base.config, lists[0]
    keys = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    fewest = keys // tensor_ranks * (config.num_attention_heads // keys)
    if fewest < axis.size:
        raise ConfigError(
            f"The attention of {type(model).__name__} has {fewest} heads on a rank, so "
            f"sequence_parallel can be {fewest} at most, and it is {axis.size}."
        )
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    for number, block in enumerate(blocks):
        attention = _find_attention(block, f"Block {number} of {type(model).__name__}")
        patch.overlay_config(attention, _attn_implementation=_IMPLEMENTATION, unsplit=config)
        patch.wrap(block, partial(_run_block, block, number == 0, number == len(blocks) - 1))
    patch.wrap(base, partial(_run_base, config, axis))
    add_chunked_loss(patch, model, axis)


def _find_attention(block: nn.Module, name: str) -> nn.Module:
    found = [m for m in block.modules() if "Attention" in type(m).__name__ and "config" in vars(m)]
    uses_interface = all(
        "ALL_ATTENTION_FUNCTIONS" in vars(sys.modules[m.__module__]) for m in found
    )
    if (
        len(found) != 1
        or not uses_interface
        or any(isinstance(m, nn.Conv1d) for m in block.modules())
    ):
        raise ConfigError(
            f"{name} does not mix its tokens by one attention, through Transformers' attention "
            "interface, so sequence_parallel cannot split it. Use tensor_parallel."
        )
    return found[0]


def _run_base(
    config: Any, axis: Axis, forward: Callable[..., Any], *args: Any, **named: Any
) -> Any:
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | named
    inputs = next(
        given[key] for key in ("input_ids", "inputs_embeds") if given.get(key) is not None
    )
    has_cache = any(given.get(key) is not None for key in ("cache", "past_key_values"))
    if (
        has_cache
        or (given.get("use_cache") and not torch.is_grad_enabled())
        or inputs.shape[1] < axis.size
    ):
        return forward(*args, **named)  # As in generation: every rank does it all.
    for key in _PER_TOKEN:
        if given.get(key, getattr(config, key, None)):
            raise ShoalError(
                f"With sequence_parallel no rank has what {key} asks for. Turn it off."
            )
    tokens = _Tokens(axis.divide(inputs.shape[1]), axis)
    try:
        output = forward(*args, **named | {"use_cache": False, _ARGUMENT: tokens})
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if not isinstance(error, ShoalError | torch.OutOfMemoryError):
            error.add_note(
                "Under sequence_parallel, each block sees a part of the tokens. If this call works "
                "on the unsplit model, that cannot be split this way. Use tensor_parallel."
            )
        raise
    if tokens.was_cut != tokens.was_joined or (tokens.attentions and not tokens.was_cut):
        raise ShoalError(
            "sequence_parallel needs the model to run its first and last blocks, and it left one "
            "out. Remove unused blocks from its list."
        )
    return output


def _run_block(
    block: nn.Module,
    is_first: bool,
    is_last: bool,
    forward: Callable[..., Any],
    hidden: Tensor,
    *args: Any,
    **named: Any,
) -> Any:
    if not (tokens := named.get(_ARGUMENT)):
        return forward(hidden, *args, **named)
    if is_first:
        hidden, tokens.was_cut = tokens.own(hidden, 1).contiguous(), True
    if (angles := named.get("position_embeddings")) is not None:
        named["position_embeddings"] = tuple(tokens.own(each, -2) for each in angles)
    if (positions := named.get("position_ids")) is not None:
        tokens.position_ids, named["position_ids"] = positions, tokens.own(positions, -1)
    fork, before = Fork(tokens.axis.rank), tokens.attentions
    if block.training:
        fork.enter()
    try:
        result = forward(hidden, *args, **named)
    finally:
        fork.leave()
    if tokens.attentions == before or not isinstance(result, Tensor):
        raise ShoalError(f"sequence_parallel cannot split a {type(block).__name__}.")
    if not is_last:
        return result
    tokens.was_joined = True
    return collectives.fan_out(collectives.join(result, 1, tokens.runs, tokens.axis), tokens.axis)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **named: Any
) -> tuple[Tensor, Any]:
    """Its tensors are batch × heads × tokens × features, and it returns tokens before heads."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = module.config.unsplit
    eager = getattr(sys.modules[module.__module__], "eager_attention_forward", None)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
    if not (tokens := named.pop(_ARGUMENT, None)):
        return attend(Overlay(module, config=config), query, key, value, attention_mask, **named)  # type: ignore[no-any-return]
    tokens.attentions += 1
    axis, group = tokens.axis, query.shape[1] // key.shape[1]
    heads = axis.divide(query.shape[1])
    # The key-value heads that each rank's queries look at.
    shared = [range(run.start // group, -(-run.stop // group)) for run in heads]
    query = _to_heads(query, heads, tokens)
    key, value = (_to_heads(each, shared, tokens) for each in (key, value))
    ours = heads[axis.rank]
    if ours.start % group or ours.stop % group:
        index = [head // group - shared[axis.rank].start for head in ours]
        key, value, group = key[:, index], value[:, index], 1
    if "position_ids" in named:
        named["position_ids"] = tokens.position_ids
    whole = Overlay(module, config=config, num_key_value_groups=group)
    if (sinks := named.get("s_aux")) is not None:  # A logit for each head, as in gpt-oss.
        named["s_aux"] = vars(whole)["sinks"] = sinks[ours.start : ours.stop]
    result, _ = attend(whole, query, key, value, attention_mask, **named)
    batch, length, width = len(result), len(tokens.runs[axis.rank]), result.shape[-1]
    parts = [result[:, run.start : run.stop] for run in tokens.runs]
    shapes = [(batch, length, len(run), width) for run in heads]
    return torch.cat(collectives.exchange_parts(parts, shapes, axis), 2), None


def _to_heads(values: Tensor, heads: list[range], tokens: _Tokens) -> Tensor:
    batch, count, width = len(values), len(heads[tokens.axis.rank]), values.shape[-1]
    parts = [values[:, run.start : run.stop] for run in heads]
    shapes = [(batch, count, len(run), width) for run in tokens.runs]
    return torch.cat(collectives.exchange_parts(parts, shapes, tokens.axis), 2)
