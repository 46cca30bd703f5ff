"""Decodes each token by replaying a graph of the model's `forward`, over a static cache.

The model's own `generate` runs, with its own dynamic cache. At the first pass of one token, that
cache's contents move to buffers of a fixed size, and its layers are replaced by stand-ins. If
anything then looks into them, as beam search does, they turn back into the layers that they were,
and decoding goes on without the graph.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shoal.hf.fusion import masks
from shoal.hf.fusion.causal_lm import FusedCausalLm
from shoal.hf.fusion.forward import find_foreign_code, fused_forward
from shoal.hf.quantized import find_quantized
from shoal.kernels import ops
from shoal.kernels.graph import Graph

LEAST_TOKENS = 8  # For fewer, recording costs more than it saves.
MOST_ROOM = 1024  # Tokens. The cache grows by so many, or doubles, each time that it is full.
_MASK = "attention_mask"


@contextmanager
def decoding_statically(model: Any, new_tokens: int | None) -> Iterator[None]:
    """`new_tokens` is the most that the block generates, if that is known."""
    fused = fused_forward(model)
    if not isinstance(fused, FusedCausalLm) or (new_tokens or LEAST_TOKENS) < LEAST_TOKENS:
        yield
        return
    decoder = _Decoder(fused, new_tokens)
    try:
        # A compiled model would trace the recording and the replays.
        with fused.diverted_to(decoder.run), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        decoder.release()


class _Decoder:
    def __init__(self, forward: FusedCausalLm, new_tokens: int | None) -> None:
        self._forward, self._remaining = forward, new_tokens or sys.maxsize
        self._step: _Step | None = None
        self._has_given_up = False

    def run(self, *args: Any, **inputs: Any) -> Any:
        ids = inputs.get("input_ids")
        is_decoding = not args and isinstance(ids, Tensor) and ids.shape[1] == 1
        if is_decoding and not self._has_given_up and (output := self._decode(inputs)):
            self._remaining -= 1
            return output
        return self._forward(*args, **inputs)

    def release(self) -> None:
        if self._step:
            self._step.cache.release()
            self._step = None

    def _decode(self, inputs: dict[str, Any]) -> Any:
        name = "cache" if "cache" in inputs else "past_key_values"
        if self._step and self._step.cache.is_full:
            self.release()
        if not self._step:
            if cause := _find_obstacle(self._forward.module, inputs, name):
                return self._give_up(cause)
            if not (length := inputs[name].get_seq_length()):
                return None  # This is the prefill of a prompt of one token.
            room = min(max(self._remaining, LEAST_TOKENS), max(MOST_ROOM, length))
            self._step = _Step(self._forward, inputs, name, length + room)
            if cause := self._step.graph.obstacle:
                return self._give_up(f"its code reads values, with {cause}")
        elif not self._step.replay(inputs):
            return self._give_up("its cache or its inputs changed between tokens")
        return self._step.finish() or self._give_up("its mask has gaps")

    def _give_up(self, cause: str) -> Any:
        self._has_given_up = True
        self._forward.decline(f"it decoded without a graph, as {cause}")
        self.release()


def _find_obstacle(model: Any, inputs: dict[str, Any], name: str) -> str | None:
    caches = sys.modules["transformers.cache_utils"]
    cache: Any = inputs.get(name)
    plain = caches.DynamicLayer, caches.DynamicSlidingWindowLayer
    if type(cache) is not caches.DynamicCache or cache.offloading:
        return "it has no plain dynamic cache"
    if not all(type(layer) in plain for layer in cache.layers):
        return "its cache holds more than keys and values"
    if find_quantized(model):
        return "a graph would keep all of its weights dequantised"
    if not getattr(model, "_can_compile_fullgraph", False):
        return "it does not support a static cache"
    if model.config.get_text_config()._attn_implementation not in ("sdpa", "eager"):
        return "its attention function is neither torch's nor a plain softmax"
    if cache.get_seq_length() and not all(
        layer.is_initialized and layer.keys.dtype in ops.DTYPES for layer in cache.layers
    ):
        return "its cache does not hold floats of 16 or 32 bits for every layer"
    for key, value in inputs.items():
        is_plain = key == name or isinstance(value, Tensor | int | float | str | None)
        if not is_plain or (key.startswith("output_") and value):
            return f"it was given {key}"
    if (mask := inputs.get(_MASK)) is not None and mask.ndim != 2:
        return "its mask is not a padding mask"
    return find_foreign_code(list(model.named_modules())[1:])


class _Step:
    """The graph of one pass. Making it also runs that pass."""

    def __init__(
        self, forward: Callable[..., Any], inputs: dict[str, Any], name: str, capacity: int
    ) -> None:
        self.cache, self._name = _StaticCache(inputs[name], capacity), name
        self._inputs = {k: v.clone() if isinstance(v, Tensor) else v for k, v in inputs.items()}
        if (mask := inputs.get(_MASK)) is not None:
            self._inputs[_MASK] = torch.nn.functional.pad(mask, (0, capacity - mask.shape[1]))

        def run() -> tuple[Any, list[Tensor]]:
            with masks.deferring_checks() as checks:
                return forward(**self._inputs | {name: self.cache.static}), checks

        self.graph = Graph(run, self.cache.position.device)

    def replay(self, inputs: dict[str, Any]) -> bool:
        """False if the inputs do not fit the graph."""
        if not self.cache.is_in_use or inputs.keys() != self._inputs.keys():
            return False
        for key, value in inputs.items():
            recorded = self._inputs[key]
            if key == _MASK and recorded is not None:
                recorded = recorded[:, : self.cache.length + 1]
            if not isinstance(recorded, Tensor):
                if isinstance(value, Tensor) or value != recorded:
                    return False
            elif getattr(value, "shape", None) == recorded.shape:
                recorded.copy_(value)
            else:
                return False
        self.graph.replay()
        return True

    def finish(self) -> Any:
        """The model's output, or None if the pass was wrong. Then it has left no trace."""
        output, checks = self.graph.result
        if not all(checks):
            return None
        self.cache.advance()
        dynamic = self._inputs[self._name]
        return type(output)(logits=output.logits.clone(), **{self._name: dynamic})


class _StaticCache:
    """Takes over the contents of a dynamic cache, until `release`."""

    def __init__(self, dynamic: Any, capacity: int) -> None:
        caches = sys.modules["transformers.cache_utils"]
        self._dynamic, self._layers, self._capacity = dynamic, dynamic.layers, capacity
        self.length: int = dynamic.get_seq_length()
        self.position = torch.tensor([self.length], device=self._layers[0].keys.device)
        self.static = caches.Cache(layers=[caches.StaticLayer(capacity) for _ in self._layers])
        for old, new in zip(self._layers, self.static.layers, strict=True):
            new.keys, new.values = self._enlarge(old.keys), self._enlarge(old.values)
            new.cumulative_length, new.is_initialized = self.position[0], True
            new.update = functools.partial(_update, new.keys, new.values, self.position)
            old.keys = old.values = None
        dynamic.layers = [_StandIn(self, layer) for layer in self._layers]

    @property
    def is_in_use(self) -> bool:
        return self._dynamic.layers is not self._layers

    @property
    def is_full(self) -> bool:
        return self.length == self._capacity

    def advance(self) -> None:
        self.length += 1
        self.position.add_(1)

    def release(self) -> None:
        if not self.is_in_use:
            return
        self._dynamic.layers = self._layers
        for old, new in zip(self._layers, self.static.layers, strict=True):
            first = max(0, self.length - old.sliding_window + 1) if old.is_sliding else 0
            old.keys, old.values = (x[:, :, first : self.length] for x in (new.keys, new.values))
            if old.is_sliding:
                old.cumulative_length = self.length

    def _enlarge(self, states: Tensor) -> Tensor:
        """A sliding window's states are only the last. The mask hides the zeros before them."""
        buffer = states.new_zeros(*states.shape[:2], self._capacity, states.shape[3])
        buffer[:, :, self.length - states.shape[2] : self.length] = states
        return buffer


def _update(
    keys: Tensor, values: Tensor, position: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
) -> tuple[Tensor, Tensor]:
    for cache, new in ((keys, key), (values, value)):
        ops.append_(cache.transpose(1, 2), new.to(cache.dtype).transpose(1, 2), position)
    return keys, values


class _StandIn:
    """A layer of the dynamic cache while the static one has its contents."""

    def __init__(self, cache: _StaticCache, layer: Any) -> None:
        self._cache, self._layer = cache, layer
        flags = (name for name in dir(type(layer)) if type(getattr(type(layer), name)) is bool)
        vars(self).update({name: getattr(layer, name) for name in flags})

    def get_seq_length(self) -> int:
        return self._cache.length if self._cache.is_in_use else int(self._layer.get_seq_length())

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._cache.release()
        return getattr(self._layer, name)
