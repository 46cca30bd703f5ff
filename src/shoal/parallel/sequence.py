"""Sequence parallelism for Hugging Face decoders, after DeepSpeed-Ulysses (Jacobs et al., 2023).

The model makes embeddings, positions and masks for the full sequence. Each rank then takes its
range of tokens through the blocks. Every rank gets the full loss, which the engine weights by 1/N.

Forward: all-to-alls before attention give each rank all tokens of some heads, so the model's own
attention function and mask work unchanged. Another reverses that, and an all-gather follows the
last block. Backward: an all-reduce of that output's gradient, and each all-to-all reversed.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shoal.comm.mesh import Axis
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import PER_TOKEN_OUTPUTS, find_pretrained
from shoal.parallel import collectives
from shoal.parallel.chunked_loss import add_chunked_loss
from shoal.parallel.model_patch import AttributeProxy, ModelPatch
from shoal.parallel.rng import RngTracker

_IMPLEMENTATION = "shoal_sequence"
_ARGUMENT = "shoal_tokens"  # Passed as a keyword, so activation checkpointing replays it.


@dataclass
class _TokenSlices:
    ranges: list[range]
    axis: Axis
    position_ids: Tensor | None = None
    attended: int = 0  # The attention calls so far.
    was_sliced: bool = False
    was_gathered: bool = False

    def own(self, values: Tensor, dimension: int) -> Tensor:
        ours = self.ranges[self.axis.rank]
        return values.narrow(dimension, ours.start, len(ours))


def parallelise_sequences(patch: ModelPatch, axis: Axis, tensor_ranks: int) -> None:
    model: Any = (find_pretrained(patch.model) or ("", None))[1]
    base: Any = getattr(model, "base_model", None)
    lists = [each for each in base.children() if isinstance(each, nn.ModuleList)] if base else []
    if len(lists) != 1 or model.config.is_encoder_decoder:
        raise ConfigError(
            f"sequence_parallel needs a Hugging Face decoder with one list of blocks, such as "
            f"Llama or GPT-2, and {type(patch.model).__name__} is not one. Use tensor_parallel."
        )
    from transformers import AttentionInterface

    config, blocks = base.config, lists[0]
    kv_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    local_heads = kv_count // tensor_ranks * (config.num_attention_heads // kv_count)
    if local_heads < axis.size:
        raise ConfigError(
            f"The attention of {type(model).__name__} has {local_heads} heads on a rank, so "
            f"sequence_parallel can be {local_heads} at most, and it is {axis.size}."
        )
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    for number, block in enumerate(blocks):
        attention = _find_attention(block, f"Block {number} of {type(model).__name__}")
        patch.override_config(attention, _attn_implementation=_IMPLEMENTATION, original=config)
        patch.wrap(block, partial(_block_forward, block, number == 0, number == len(blocks) - 1))
    patch.wrap(base, partial(_base_forward, config, axis))
    add_chunked_loss(patch, model, axis)


def _find_attention(block: nn.Module, name: str) -> nn.Module:
    found = [m for m in block.modules() if "Attention" in type(m).__name__ and "config" in vars(m)]
    sources = [vars(sys.modules[m.__module__]) for m in found]
    uses_interface = all("ALL_ATTENTION_FUNCTIONS" in source for source in sources)
    has_convolution = any(isinstance(m, nn.Conv1d) for m in block.modules())
    if len(found) != 1 or not uses_interface or has_convolution:
        raise ConfigError(
            f"{name} does not mix its tokens in just one module that uses Transformers' attention "
            "interface, so sequence_parallel cannot split it. Use tensor_parallel."
        )
    return found[0]


def _base_forward(
    config: Any, axis: Axis, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    inputs = next(
        given[key] for key in ("input_ids", "inputs_embeds") if given.get(key) is not None
    )
    is_decoding = any(given.get(key) is not None for key in ("cache", "past_key_values"))
    is_decoding |= bool(given.get("use_cache")) and not torch.is_grad_enabled()
    if is_decoding or inputs.shape[1] < axis.size:
        return forward(*args, **kwargs)  # Every rank computes the full sequence.
    for key in PER_TOKEN_OUTPUTS:
        if given.get(key, getattr(config, key, None)):
            raise ShoalError(
                f"With sequence_parallel no rank has what {key} asks for. Turn it off."
            )
    tokens = _TokenSlices(axis.divide(inputs.shape[1]), axis)
    try:
        output = forward(*args, **kwargs | {"use_cache": False, _ARGUMENT: tokens})
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if not isinstance(error, ShoalError | torch.OutOfMemoryError):
            error.add_note(
                "Under sequence_parallel, each block sees a part of the tokens. If this call works "
                "without it, the model does not support it. Use tensor_parallel."
            )
        raise
    if tokens.was_sliced != tokens.was_gathered or (tokens.attended and not tokens.was_sliced):
        raise ShoalError(
            "sequence_parallel needs the model to run its first and last blocks, and it left one "
            "out. Remove unused blocks from its list."
        )
    return output


def _block_forward(
    block: nn.Module,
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
        hidden, tokens.was_sliced = tokens.own(hidden, 1).contiguous(), True
    if (rotary := kwargs.get("position_embeddings")) is not None:
        kwargs["position_embeddings"] = tuple(tokens.own(each, -2) for each in rotary)
    if (positions := kwargs.get("position_ids")) is not None:
        tokens.position_ids, kwargs["position_ids"] = positions, tokens.own(positions, -1)
    rng, before = RngTracker(tokens.axis.rank), tokens.attended
    if block.training:
        rng.fork()
    try:
        result = forward(hidden, *args, **kwargs)
    finally:
        rng.restore()
    if tokens.attended == before or not isinstance(result, Tensor):
        raise ShoalError(f"sequence_parallel cannot split a {type(block).__name__}.")
    if not is_last:
        return result
    tokens.was_gathered = True
    full = collectives.gather_from_region(result, 1, tokens.ranges, tokens.axis)
    return collectives.copy_to_region(full, tokens.axis)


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


def _all_to_all(values: Tensor, scatter: list[range], gather: list[range], axis: Axis) -> Tensor:
    """Scatters dimension 1 and gathers dimension 2. The lists hold each rank's range of them."""
    parts = [values[:, span.start : span.stop].flatten() for span in scatter]
    batch, length, width = len(values), len(scatter[axis.rank]), values.shape[-1]
    shapes = [(batch, length, len(span), width) for span in gather]
    sends, receives = list(map(len, parts)), list(map(math.prod, shapes))
    received = collectives.all_to_all(torch.cat(parts), sends, receives, axis).split(receives)
    return torch.cat([each.view(shape) for each, shape in zip(received, shapes, strict=True)], 2)
