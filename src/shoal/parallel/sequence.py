"""Sequence parallelism for Hugging Face decoders, after DeepSpeed-Ulysses (Jacobs et al., 2023).

The model makes embeddings, positions and masks for the full sequence. Each rank then takes its
range of tokens through the blocks. Every rank gets the full loss, which the engine weights by 1/N.

Forward: all-to-alls before attention give each rank all tokens of some heads, so the model's own
attention function and mask work unchanged. Another reverses that, and an all-gather follows the
last block. The routers' logits are gathered too, so the model computes its own auxiliary loss.
Backward: an all-reduce of the gradients of what was gathered, and each all-to-all reversed.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal.comm.mesh import Axis
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import PER_TOKEN_OUTPUTS
from shoal.parallel import collectives
from shoal.parallel.advice import OTHER_SPLITS
from shoal.parallel.chunked_loss import add_chunked_loss
from shoal.parallel.decoder import TOKEN_INPUTS, Block, find_decoder
from shoal.parallel.model_patch import AttributeProxy, ModelPatch
from shoal.parallel.rng import RngTracker

_IMPLEMENTATION = "shoal_sequence"
_ARGUMENT = "shoal_tokens"  # Passed as a keyword, so activation checkpointing replays it.
_ROUTER_LOGITS = "output_router_logits"
# The arguments of a block that have a value for each token, and the dimension that they are along.
_PER_TOKEN = {
    "position_embeddings": -2,
    "position_ids": -1,
    "per_layer_input": 1,  # Gemma 4.
    "attention_scaling": -2,
}


@dataclass
class _TokenSlices:
    ranges: list[range]
    axis: Axis
    position_ids: Tensor | None = None
    attended: int = 0  # The attention calls so far.
    was_gathered: bool = False

    @property
    def ours(self) -> range:
        return self.ranges[self.axis.rank]

    def own(self, values: Any, dimension: int | None) -> Any:
        if values is None or dimension is None:
            return values
        if isinstance(values, tuple | list):
            rotary = _Rotary(self.own(each, dimension) for each in values)
            rotary.tokens = self
            return rotary
        return values.narrow(dimension, self.ours.start, len(self.ours))

    def gather(self, values: Tensor) -> Tensor:
        full = collectives.gather_from_region(values, 1, self.ranges, self.axis)
        return collectives.copy_to_region(full, self.axis)


class _Rotary(tuple[Tensor, ...]):
    """Carries the slices through a block that passes no keywords on, such as StableLM's."""

    tokens: _TokenSlices


def parallelise_sequences(patch: ModelPatch, axis: Axis, tensor_ranks: int) -> None:
    model, stack, blocks = find_decoder(patch.model)
    from transformers import AttentionInterface

    config = stack.config
    kv_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    local_heads = kv_count // tensor_ranks * (config.num_attention_heads // kv_count)
    if local_heads < axis.size:
        raise ConfigError(
            f"The attention of {type(model).__name__} has {local_heads} heads on a rank, so "
            f"sequence_parallel can be {local_heads} at most, and it is {axis.size}."
        )
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    for block in blocks:
        patch.override_config(
            block.attention, _attn_implementation=_IMPLEMENTATION, original=config
        )
        patch.wrap(block.attention, _attention_forward)
        ends = block is blocks[0], block is blocks[-1]
        patch.wrap(block.module, partial(_block_forward, block, *ends))
    patch.wrap(stack, partial(_stack_forward, config, axis))
    add_chunked_loss(patch, model, stack, axis)


def _stack_forward(
    config: Any, axis: Axis, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    inputs = next((given[key] for key in TOKEN_INPUTS if given.get(key) is not None), None)
    is_decoding = any(given.get(key) is not None for key in ("cache", "past_key_values"))
    is_decoding |= bool(given.get("use_cache")) and not torch.is_grad_enabled()
    if is_decoding or inputs is None or inputs.shape[1] < axis.size:
        return forward(*args, **kwargs)  # Every rank computes the full sequence.
    for key in PER_TOKEN_OUTPUTS:
        if key != _ROUTER_LOGITS and given.get(key, getattr(config, key, None)):
            raise ShoalError(
                f"With sequence_parallel no rank has what {key} asks for. Turn it off."
            )
    tokens = _TokenSlices(axis.divide(inputs.shape[1]), axis)
    changes = {"use_cache": False, "return_dict": True, _ARGUMENT: tokens}
    if "logits_to_keep" in kwargs:  # Gemma 4 would drop the other tokens between two blocks.
        changes["logits_to_keep"] = 0
    try:
        output = forward(*args, **kwargs | changes)
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if not isinstance(error, ShoalError | torch.OutOfMemoryError):
            error.add_note(
                "Under sequence_parallel, each block sees a part of the tokens. If this call works "
                f"without it, the model does not support it. {OTHER_SPLITS}"
            )
        raise
    if not tokens.was_gathered:  # In a pipeline, only the stage of the last block gets here.
        raise _unsplit_error()
    if output.get("router_logits"):
        output["router_logits"] = _gather_router_logits(output.router_logits, len(inputs), tokens)
    as_tuple = kwargs.get("return_dict", config.return_dict) is False
    return output.to_tuple() if as_tuple else output


def _unsplit_error() -> ShoalError:
    return ShoalError(
        "sequence_parallel needs the model to run its first and last blocks, and to pass its "
        "keyword arguments on to them. If it leaves blocks out, remove them from its list. "
        f"Otherwise it cannot be split so. {OTHER_SPLITS}"
    )


def _gather_router_logits(
    layers: tuple[Tensor, ...], batch: int, tokens: _TokenSlices
) -> tuple[Tensor, ...]:
    """All layers share one all-gather. Most have a row for each token of the batch."""
    shape = (batch, len(tokens.ours))
    if any(each.shape[:-1] not in (shape, (math.prod(shape),)) for each in layers):
        raise ShoalError(
            "sequence_parallel cannot gather router logits that are not laid out by token. Turn "
            f"{_ROUTER_LOGITS} off."
        )
    full = tokens.gather(torch.cat([each.reshape(*shape, -1) for each in layers], -1))
    parts = full.split([each.shape[-1] for each in layers], -1)
    return tuple(
        part.contiguous().flatten(0, 3 - each.ndim).to(each.dtype)
        for part, each in zip(parts, layers, strict=True)
    )


def _block_forward(
    block: Block,
    is_first: bool,
    is_last: bool,
    forward: Callable[..., Any],
    hidden: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not (tokens := kwargs.get(_ARGUMENT)):
        return forward(hidden, *args, **kwargs)
    if is_first:
        hidden = tokens.own(hidden, 1).contiguous()
    elif hidden.shape[1] != len(tokens.ours):
        raise _unsplit_error()
    named = dict(zip(block.arguments, args, strict=False))
    tokens.position_ids = (named | kwargs).get("position_ids")
    named, kwargs = (
        {name: tokens.own(value, _PER_TOKEN.get(name)) for name, value in each.items()}
        for each in (named, kwargs)
    )
    rng, before = RngTracker(tokens.axis.rank), tokens.attended
    if block.module.training:
        rng.fork()
    try:
        result = forward(hidden, *named.values(), *args[len(named) :], **kwargs)
    finally:
        rng.restore()
    if tokens.attended == before or not isinstance(result, Tensor):
        kind = type(block.module).__name__
        raise ShoalError(f"sequence_parallel cannot split a {kind}. {OTHER_SPLITS}")
    if not is_last:
        return result
    tokens.was_gathered = True
    return tokens.gather(result)


def _attention_forward(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if isinstance(rotary := kwargs.get("position_embeddings"), _Rotary):
        kwargs[_ARGUMENT] = rotary.tokens
    return forward(*args, **kwargs)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Any]:
    """Takes batch × heads × tokens × features, and returns batch × tokens × heads × features."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    config = module.config.original
    eager = getattr(sys.modules[module.__module__], "eager_attention_forward", None)
    attend = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, eager)
    if not (tokens := kwargs.pop(_ARGUMENT, None)):
        proxy = AttributeProxy(module, config=config)
        return attend(proxy, query, key, value, attention_mask, **kwargs)  # type: ignore[no-any-return]
    tokens.attended += 1
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _correct_temperature(module, query, tokens.ours)
    axis, group = tokens.axis, query.shape[1] // key.shape[1]
    heads = axis.divide(query.shape[1])
    # The key-value heads that each rank's queries attend to.
    kv_heads = [range(span.start // group, -(-span.stop // group)) for span in heads]
    query = _all_to_all(query, heads, tokens.ranges, axis)
    key, value = (_all_to_all(each, kv_heads, tokens.ranges, axis) for each in (key, value))
    ours = heads[axis.rank]
    if ours.start % group or ours.stop % group:
        index = [head // group - kv_heads[axis.rank].start for head in ours]
        key, value, group = key[:, index], value[:, index], 1
    if "position_ids" in kwargs:
        kwargs["position_ids"] = tokens.position_ids
    proxy = AttributeProxy(module, config=config, num_key_value_groups=group)
    if (sinks := kwargs.get("s_aux")) is not None:  # A logit for each head, as in gpt-oss.
        kwargs["s_aux"] = vars(proxy)["sinks"] = sinks[ours.start : ours.stop]
    result, _ = attend(proxy, query, key, value, attention_mask, **kwargs)
    return _all_to_all(result, tokens.ranges, heads, axis), None


def _correct_temperature(module: Any, query: Tensor, ours: range) -> Tensor:
    """Llama 4 has scaled each query by its place in this rank's range, and not in the sequence."""
    places = torch.arange(1, len(ours) + 1, device=query.device)
    used, right = (
        (each.float() / module.floor_scale).floor().log1p() * module.attn_scale + 1
        for each in (places, places + ours.start)
    )
    corrected: Tensor = query * (right / used)[:, None]
    return corrected.to(query.dtype)


def _all_to_all(values: Tensor, scatter: list[range], gather: list[range], axis: Axis) -> Tensor:
    """Scatters dimension 1 and gathers dimension 2. The lists hold each rank's range of them."""
    parts = [values[:, span.start : span.stop].flatten() for span in scatter]
    batch, length, width = len(values), len(scatter[axis.rank]), values.shape[-1]
    shapes = [(batch, length, len(span), width) for span in gather]
    sends, receives = list(map(len, parts)), list(map(math.prod, shapes))
    received = collectives.all_to_all(torch.cat(parts), sends, receives, axis).split(receives)
    return torch.cat([each.view(shape) for each, shape in zip(received, shapes, strict=True)], 2)
