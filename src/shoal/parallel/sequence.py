"""Sequence parallelism for Hugging Face decoders, after DeepSpeed-Ulysses (Jacobs et al., 2023).

The model makes embeddings, positions and masks for the full sequence. Each rank then takes its
range of tokens through the blocks. Every rank gets the full loss, which the engine weights by 1/N.

Forward: all-to-alls before attention give each rank all tokens of some heads, so the model's own
attention function and mask work unchanged. Another reverses that, and an all-gather follows the
last block. The routers' logits are gathered too, so the model computes its own auxiliary loss.
Backward: an all-reduce of the gradients of what was gathered, and each all-to-all reversed.

With `Config.sequence_chunk`, the ranks divide each chunk in that way, and may be only one.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shoal._utils.patching import patched
from shoal.comm.mesh import Axis
from shoal.errors import ConfigError, ShoalError
from shoal.hf.models import PER_TOKEN_OUTPUTS
from shoal.parallel import collectives
from shoal.parallel.advice import advise
from shoal.parallel.chunked_loss import add_chunked_loss
from shoal.parallel.chunks.blocks import Chunk, ChunkedPass, Chunking
from shoal.parallel.chunks.masks import make_ranges
from shoal.parallel.decoder import TOKEN_INPUTS, Block, find_decoder
from shoal.parallel.model_patch import AttributeProxy, ModelPatch
from shoal.parallel.rng import RngTracker

_IMPLEMENTATION, _CHUNKED_MASKS = "shoal_sequence", "shoal_chunks"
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
    """How the ranks divide a sequence, or one chunk of it."""

    ranges: list[range]
    axis: Axis
    position_ids: Tensor | None = None
    chunk: Chunk | None = None
    attended: int = 0  # The attention calls so far.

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
        ranges = [
            range(r.start - self.ranges[0].start, r.stop - self.ranges[0].start)
            for r in self.ranges
        ]
        full = collectives.gather_from_region(values, 1, ranges, self.axis)
        return collectives.copy_to_region(full, self.axis)


@dataclass
class _Sequence:
    parts: list[_TokenSlices]  # One, or one for each chunk.
    chunks: ChunkedPass | None
    was_gathered: bool = False

    @property
    def lengths(self) -> list[int]:
        return [len(part.ours) for part in self.parts]

    def own(self, hidden: Tensor) -> Tensor:
        if self.parts[0].axis.size == 1:
            return hidden
        return torch.cat([part.own(hidden, 1) for part in self.parts], 1)

    def gather(self, hidden: Tensor) -> Tensor:
        self.was_gathered = True
        if self.parts[0].axis.size == 1:
            return hidden
        if len(self.parts) == 1:
            return self.parts[0].gather(hidden)
        return torch.cat(
            list(map(_TokenSlices.gather, self.parts, hidden.split(self.lengths, 1))), 1
        )


class _Rotary(tuple[Tensor, ...]):
    """Carries the slices through a block that passes no keywords on, such as StableLM's."""

    tokens: _TokenSlices


def split_sequences(
    patch: ModelPatch, axis: Axis, tensor_ranks: int, chunking: Chunking | None = None
) -> None:
    """Among the ranks of the sequence axis, into chunks, or both."""
    model, stack, blocks = find_decoder(patch.model, _name_setting(axis))
    from transformers import AttentionInterface, AttentionMaskInterface

    config = stack.config
    kv_count = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    local_heads = kv_count // tensor_ranks * (config.num_attention_heads // kv_count)
    if local_heads < axis.size:
        raise ConfigError(
            f"The attention of {type(model).__name__} has {local_heads} heads on a rank, so "
            f"sequence_parallel can be {local_heads} at most, and it is {axis.size}."
        )
    AttentionInterface.register(_IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(_CHUNKED_MASKS, make_ranges)
    for block in blocks:
        patch.override_config(
            block.attention, _attn_implementation=_IMPLEMENTATION, original=config
        )
        patch.wrap(block.attention, _attention_forward)
        if chunking:  # It would only run each block once more.
            patch.set(block.module, "gradient_checkpointing", False)
        ends = block is blocks[0], block is blocks[-1]
        patch.wrap(block.module, partial(_block_forward, block, *ends))
    patch.wrap(stack, partial(_stack_forward, stack, axis, chunking))
    add_chunked_loss(patch, model, stack, axis)


def _name_setting(axis: Axis) -> str:
    return "sequence_parallel" if axis.size > 1 else "sequence_chunk"


def _stack_forward(
    stack: Any,
    axis: Axis,
    chunking: Chunking | None,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    config, setting = stack.config, _name_setting(axis)
    given = dict(zip(inspect.signature(forward).parameters, args, strict=False)) | kwargs
    inputs = next((given[key] for key in TOKEN_INPUTS if given.get(key) is not None), None)
    is_decoding = any(given.get(key) is not None for key in ("cache", "past_key_values"))
    is_decoding |= bool(given.get("use_cache")) and not torch.is_grad_enabled()
    if is_decoding or inputs is None or inputs.shape[1] < axis.size:
        return forward(*args, **kwargs)  # Every rank computes the full sequence.
    for key in PER_TOKEN_OUTPUTS:
        if given.get(key, getattr(config, key, None)):
            if chunking:
                raise ShoalError(
                    f"With sequence_chunk no block has what {key} asks for. Turn it off."
                )
            if key != _ROUTER_LOGITS:
                raise ShoalError(
                    f"With sequence_parallel no rank has what {key} asks for. Turn it off."
                )
    spans = chunking.divide(inputs.shape[1], axis.size) if chunking else [range(inputs.shape[1])]
    tokens = _Sequence(
        [_TokenSlices([s[r.start : r.stop] for r in axis.divide(len(s))], axis) for s in spans],
        chunking and ChunkedPass(chunking, spans),
    )
    masking = AttributeProxy(config, _attn_implementation=_CHUNKED_MASKS) if chunking else config
    changes = {"use_cache": False, "return_dict": True, _ARGUMENT: tokens}
    if "logits_to_keep" in kwargs:  # Gemma 4 would drop the other tokens between two blocks.
        changes["logits_to_keep"] = 0
    try:
        with patched(stack, config=masking):
            output = forward(*args, **kwargs | changes)
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        if not isinstance(error, ShoalError | torch.OutOfMemoryError):
            error.add_note(
                f"Under {setting}, each block sees a part of the tokens. If this call works "
                f"without it, the model does not support it. {advise(setting)}"
            )
        raise
    finally:
        if tokens.chunks:
            tokens.chunks.finish()
    if not tokens.was_gathered:  # In a pipeline, only the stage of the last block gets here.
        raise _unsplit_error(axis)
    if logits := output.get("router_logits"):
        output["router_logits"] = _gather_router_logits(logits, len(inputs), tokens.parts[0])
    as_tuple = kwargs.get("return_dict", config.return_dict) is False
    return output.to_tuple() if as_tuple else output


def _unsplit_error(axis: Axis) -> ShoalError:
    return ShoalError(
        f"{_name_setting(axis)} needs the model to run its first and last blocks, and to pass its "
        "keyword arguments on to them. If it leaves blocks out, remove them from its list. "
        f"Otherwise it cannot be split so. {advise(_name_setting(axis))}"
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
    parts, axis = tokens.parts, tokens.parts[0].axis
    if is_first:
        hidden = tokens.own(hidden)
    elif hidden.shape[1] != sum(tokens.lengths):
        raise _unsplit_error(axis)
    named, rest = dict(zip(block.arguments, args, strict=False)), args[len(block.arguments) :]
    kwargs[_ARGUMENT] = None

    def run(number: int, chunk: Chunk | None, hidden: Tensor) -> Tensor:
        part = replace(
            parts[number], position_ids=(named | kwargs).get("position_ids"), chunk=chunk
        )
        own, keywords = (
            {name: part.own(value, _PER_TOKEN.get(name)) for name, value in each.items()}
            for each in (named, kwargs)
        )
        rng = RngTracker(axis.rank)
        if block.module.training and axis.size > 1:
            rng.fork()
        try:
            result = forward(hidden, *own.values(), *rest, **keywords | {_ARGUMENT: part})
        finally:
            rng.restore()
        if not part.attended or not isinstance(result, Tensor):
            kind, setting = type(block.module).__name__, _name_setting(axis)
            raise ShoalError(f"{setting} cannot split a {kind}. {advise(setting)}")
        return result

    if tokens.chunks:
        result = tokens.chunks.run_block(run, hidden.split(tokens.lengths, 1))
    else:
        result = run(0, None, hidden)
    return tokens.gather(result) if is_last else result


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
    if tokens.chunk:
        inputs = query, key, value
        result = tokens.chunk.attend([attend, eager], proxy, inputs, attention_mask, kwargs)
    else:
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
    if axis.size == 1:
        return values
    first = scatter[0].start  # A chunk's ranges count from the start of the sequence.
    parts = [values[:, span.start - first : span.stop - first].flatten() for span in scatter]
    batch, length, width = len(values), len(scatter[axis.rank]), values.shape[-1]
    shapes = [(batch, length, len(span), width) for span in gather]
    sends, receives = list(map(len, parts)), list(map(math.prod, shapes))
    received = collectives.all_to_all(torch.cat(parts), sends, receives, axis).split(receives)
    return torch.cat([each.view(shape) for each, shape in zip(received, shapes, strict=True)], 2)
