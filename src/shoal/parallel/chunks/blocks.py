"""Runs a block on one chunk of its tokens at a time.

Each chunk is an activation checkpoint that is not reentrant, so the chunks form one graph. Autograd
then adds up their gradients, for the weights and for earlier keys and values.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from shoal.config import Offload
from shoal.errors import ShoalError
from shoal.hf.fusion.attention import asks_for_causal, describe_function
from shoal.hf.fusion.forward import autocast
from shoal.hf.fusion.masks import unmasked_ranges
from shoal.kernels.chunked_attention import ChunkedAttention
from shoal.parallel.chunks.idle import Idle, IdleTensors
from shoal.parallel.chunks.masks import as_ranges
from shoal.sharding.context import EngineContext


class Chunking(NamedTuple):
    """The settings."""

    tokens: int  # Of a chunk, on each rank.
    offload: Offload
    may_fuse: bool

    def divide(self, length: int, ranks: int) -> list[range]:
        """A sequence's chunks, each of which the ranks then divide."""
        count = min(-(-length // (self.tokens * ranks)), length // ranks)
        return [range(length * at // count, length * (at + 1) // count) for at in range(count)]


def find_chunking(context: EngineContext) -> Chunking | None:
    tokens, may_fuse = context.config.sequence_chunk, context.config.kernels == "auto"
    return Chunking(tokens, context.offload, may_fuse) if tokens else None


class ChunkedPass:
    """One forward pass through the blocks."""

    def __init__(self, settings: Chunking, spans: Sequence[range]) -> None:
        self.spans, self.may_fuse = spans, settings.may_fuse
        self.idle = IdleTensors(settings.offload)
        self._masks: dict[int, tuple[Any, Tensor, list[range]]] = {}  # By `id`.
        self._latest: Callable[[], Chunk | None] = lambda: None

    def run_block(
        self, run: Callable[[int, "Chunk", Tensor], Tensor], inputs: Sequence[Tensor]
    ) -> Tensor:
        """`run` takes a chunk's number, the chunk, and this rank's hidden states of it."""
        chunks: list[Chunk] = []
        self.idle.trim_heap()
        try:
            outputs = []
            for number, hidden in enumerate(inputs):
                chunks.append(chunk := Chunk(self, number, list(chunks), self._latest))
                outputs.append(chunk.run(run, hidden))
                self._latest = weakref.ref(chunk)
        finally:
            for chunk in chunks:
                chunk.live = None
        return torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]

    def finish(self) -> None:
        self.idle.finish()
        self._masks = {}

    def read_mask(self, mask: Any, device: torch.device) -> tuple[Tensor, list[range]]:
        """Each query's range of keys, and for each chunk one range that covers its queries'."""
        if id(mask) not in self._masks:
            length = self.spans[-1].stop
            if mask is None:
                ranges = unmasked_ranges(length, length, True, device).ranges
            else:
                ranges = as_ranges(mask, length, length)
            begin, end = ranges.cpu().unbind(-1)
            begin, end = begin.where(begin < end, length), end.where(begin < end, 0)
            seen = [
                range(int(begin[:, s.start : s.stop].min()), int(end[:, s.start : s.stop].max()))
                for s in self.spans
            ]
            if any(keys.stop > span.stop for keys, span in zip(seen, self.spans, strict=True)):
                raise _refusal("lets tokens attend to later ones")
            self._masks[id(mask)] = mask, ranges, seen
        return self._masks[id(mask)][1:]


@dataclass(eq=False)
class Chunk:
    """One chunk in one block. It lives for as long as autograd keeps its checkpoint."""

    owner: ChunkedPass
    number: int
    earlier: list["Chunk"]  # Those of its block.
    previous: Callable[[], "Chunk | None"]  # The one that backward takes next.
    live: tuple[Tensor, Tensor] | None = None  # Its keys and values, while its block runs.
    idle: dict[str, Idle] = field(default_factory=dict)
    is_recomputing: bool = False

    def run(self, run: Callable[[int, "Chunk", Tensor], Tensor], hidden: Tensor) -> Tensor:
        hidden = hidden.contiguous()
        if not torch.is_grad_enabled():
            return run(self.number, self, hidden)
        self.idle["input"] = self.owner.idle.keep(hidden)
        first, needs_grad = [hidden], hidden.requires_grad

        def body(_: Tensor) -> Tensor:
            self.is_recomputing = not first
            if first:
                return run(self.number, self, first.pop())
            if not self.number:
                self.owner.idle.trim_heap()
            given = self.idle["input"].fetch().requires_grad_(needs_grad)
            if previous := self.previous():
                previous.prefetch("input", "result")
            return run(self.number, self, given)

        # The empty tensor tells it whose random numbers and autocast to restore.
        result: Tensor = checkpoint(body, hidden.detach().new_empty(0), use_reentrant=False)
        return result

    def attend(
        self,
        functions: Sequence[Any],
        module: Any,
        inputs: Sequence[Tensor],
        mask: Any,
        options: Any,
    ) -> Tensor:
        """Stands for the model's attention function, which is the first of `functions` it knows.

        `inputs` are the chunk's queries, keys and values, with the heads before the tokens.
        """
        query, key, value = (each.transpose(1, 2) for each in autocast(*inputs))
        if self.is_recomputing:
            return _attend(self, None, [], query, key, value)
        if self.live:
            raise _refusal("runs twice in one block")
        if mask is None and not asks_for_causal(module, options):
            raise _refusal("lets tokens attend to later ones")
        scale, softcap = _read_options(functions, query.shape, key.shape, options)
        span, (ranges, seen) = self.owner.spans[self.number], self.owner.read_mask(mask, key.device)
        ranges = ranges[:, span.start : span.stop].expand(len(query), -1, -1)
        attention = ChunkedAttention(ranges, scale, softcap, self.owner.may_fuse)
        self.live, first_key = (key, value), seen[self.number].start
        used = [c for c in self.earlier if self.owner.spans[c.number].stop > first_key] + [self]
        tensors = [tensor for chunk in used for tensor in chunk.live or ()]
        if torch.is_grad_enabled():
            self.idle |= {"key": self.owner.idle.keep(key), "value": self.owner.idle.keep(value)}
        return _attend(self, attention, used, query, *tensors)

    def prefetch(self, *names: str) -> None:
        for name in self.idle.keys() & names:
            self.idle[name].prefetch()

    @property
    def start(self) -> int:
        return self.owner.spans[self.number].start


class _Attention(torch.autograd.Function):
    """It saves only the query, which the checkpoint recomputes. The rest is idle."""

    @staticmethod
    def forward(
        ctx: Any,
        chunk: Chunk,
        attention: ChunkedAttention,
        used: list[Chunk],
        query: Tensor,
        *rest: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(query)
        if chunk.is_recomputing:
            return chunk.idle["result"].fetch()
        starts = [each.start for each in used]
        result, logsumexp = attention.forward(
            query, zip(starts, rest[::2], rest[1::2], strict=True)
        )
        if "input" in chunk.idle:
            keep = chunk.owner.idle.keep
            chunk.idle |= {"result": keep(result), "logsumexp": keep(logsumexp)}
        ctx.attention, ctx.used = attention, list(map(weakref.proxy, used))
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Any:
        (query,), used = ctx.saved_tensors, ctx.used
        made = [used[-1].idle[name].fetch() for name in ("result", "logsumexp")]
        total, grads = None, []
        for chunk, following in zip(used, [*used[1:], None], strict=True):
            key, value = chunk.idle["key"].fetch(), chunk.idle["value"].fetch()
            if following:
                following.prefetch("key", "value")
            share, *own = ctx.attention.backward(grad, *made, query, chunk.start, key, value)
            wide = torch.promote_types(share.dtype, torch.float32)
            total = share.to(wide) if total is None else total.add_(share)
            grads += own
        return None, None, None, total, *grads


_attend: Callable[..., Tensor] = _Attention.apply


def _read_options(
    functions: Sequence[Any], query: torch.Size, key: torch.Size, options: dict[str, Any]
) -> tuple[float, float]:
    """The scale of the scores, and their soft cap."""
    described = (describe_function(each, query[2] != key[2]) for each in functions)
    known = next(filter(None, described), None)
    if not known or (known.is_eager and options.get("scaling") is None):
        raise _refusal("is not a plain softmax of scaled scores")
    if extras := [name for name in known.extras if options.get(name) is not None]:
        raise _refusal(f"uses {extras[0]}")
    if options.get("dropout"):
        raise _refusal("has dropout", "Set that to 0 in its config")
    softcap = options.get("softcap") if known.caps else None
    return float(options.get("scaling") or query[3] ** -0.5), float(softcap or 0)


def _refusal(cause: str, advice: str = "Use activation checkpointing instead") -> ShoalError:
    return ShoalError(
        f"The model's attention {cause}, so sequence_chunk cannot run it in chunks. {advice}."
    )
