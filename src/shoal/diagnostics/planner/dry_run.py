"""Runs one block of each kind through its real, fused code, and counts what it does and keeps.

The tensors are on the CPU, but no product or large tensor of floats is computed or touched.
Integers are, so masks, positions and routing take their usual paths, which they cannot on `meta`.
"""

import copy
import math
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.flop_counter import flop_registry

from shoal._utils import torch_internals
from shoal._utils.dispatch import DecomposingMode
from shoal._utils.torch_internals import OpOverload, is_mutating, tree_leaves, tree_map_only
from shoal.hf.fusion.causal_lm import FusedCausalLm
from shoal.hf.fusion.forward import fused_forward
from shoal.hf.fusion.fusion import Fusion
from shoal.hf.models import find_pretrained
from shoal.profile import op_counter  # noqa: F401 (It registers the formulas of our products.)

# Tokens. Masks take the square of it, so a longer sample is extrapolated. As a prime, it also tells
# a matrix of attention scores from any other.
LONGEST = 2039
_MOST_OPERATORS = 20_000  # A block that loops over its tokens would take minutes.
_MOST_BYTES = 1 << 28  # A larger tensor gets no addresses either.
_SMALL = 1 << 17  # Elements. Such floats are computed, as a router may count its tokens in them.
_ATTENTION = (torch.ops.shoal.attention, torch_internals.CPU_ATTENTION)
_ATTENTION_BACKWARD = (torch.ops.shoal.attention_backward, torch_internals.CPU_ATTENTION_BACKWARD)


class Work(NamedTuple):
    """That of one pass over one sample."""

    products: float = 0  # FLOPs.
    attention: float = 0  # FLOPs for each key that a query sees.
    moved: float = 0  # The bytes that other operators read and write.
    operators: float = 0


class BlockCost(NamedTuple):
    """For one sample. Sizes are in bytes."""

    forward: Work = Work()
    backward: Work = Work()
    saved: float = 0  # What it keeps for backward, with its output.
    saved_inside: float = 0  # The part that was made inside wrapped modules.
    largest: float = 0  # Of its temporary tensors.
    output: float = 0
    heads: float = 0  # Its attention's queries, keys, values and results.
    attended: float = 0  # Those results alone.


class DryRun:
    def __init__(
        self,
        model: nn.Module,
        kinds: Mapping[nn.Module, nn.Module],
        dtypes: Mapping[nn.Parameter, torch.dtype],
        length: int,
        on_gpu: bool,
    ) -> None:
        """`kinds` has each block's first of its kind. It raises whatever the model's code does."""
        self._length = min(length, LONGEST)
        self._stretch = length / self._length
        memo: dict[int, Any] = {id(b): _blank(b) for b in model.buffers() if b.is_meta}
        others = {p for block in kinds.keys() - kinds.values() for p in block.parameters()}
        others -= {p for kind in set(kinds.values()) for p in kind.parameters()}
        for parameter in set(model.parameters()) - others:
            values = _blank(parameter.detach().to("meta", dtypes[parameter]))
            memo[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
        for block, kind in kinds.items():
            memo[id(block)] = copy.deepcopy(kind, memo)
        self._blocks = {kind: memo[id(kind)] for kind in kinds.values()}
        pruned = copy.deepcopy(model, memo).train()
        for module in pruned.modules():
            vars(module).update({"gradient_checkpointing": False} if _recomputes(module) else {})
            if on_gpu and "Attention" in type(module).__name__:
                module.training = False  # Only the CPU's attention keeps its scores for dropout.
        Fusion(pruned).apply(torch.device("cpu"), None)
        _, pretrained = find_pretrained(pruned) or ("", pruned)
        self.has_fused_head = isinstance(fused_forward(pretrained), FusedCausalLm)
        self._inputs: dict[nn.Module, tuple[Any, Any]] = {}
        self._find_inputs(pretrained)

    def count(self, kind: nn.Module, wrapped: Collection[str]) -> BlockCost:
        """Model parallelism wraps the modules named `wrapped`, and less of them is then fused."""
        if (block := self._blocks[kind]) not in self._inputs:
            return BlockCost()  # Such as those for images, in a call with only text.
        (args, kwargs), counter = self._inputs[block], _Counter(self._length, self._stretch)
        first, *rest = args or [kwargs["hidden_states"]]
        first = first.detach().requires_grad_(first.is_floating_point())
        args, kwargs = ([first, *rest], kwargs) if args else ([], kwargs | {"hidden_states": first})
        wrappers = {block.get_submodule(name): counter.inside for name in wrapped}
        with _wrapping(wrappers), torch.enable_grad(), counter:
            output = next(filter(torch.is_tensor, tree_leaves(block(*args, **kwargs))))
            forward, (saved, inside), largest = counter.take(), counter.live(), counter.largest
            inputs = [each for each in (first, *block.parameters()) if each.requires_grad]
            torch.autograd.grad(output, inputs, _blank(output), allow_unused=True)
        size, attention = counter.size(output), (counter.heads, counter.attended)
        return BlockCost(forward, counter.take(), saved, inside, largest, size, *attention)

    def _find_inputs(self, model: Any) -> None:
        outputs: dict[nn.Module, Any] = {}

        def run_once(block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
            if block not in outputs:
                self._inputs[block], outputs[block] = (args, kwargs), forward(*args, **kwargs)
            return outputs[block]

        config, ids = model.config, torch.ones(1, self._length, dtype=torch.int64)
        inputs: dict[str, Any] = {"input_ids": ids, "use_cache": False}
        if model.main_input_name == "pixel_values":
            size = config.image_size
            shape = config.num_channels, *([size, size] if isinstance(size, int) else size)
            inputs = {"pixel_values": torch.zeros(1, *shape, dtype=model.dtype)}
            self._stretch = 1
        elif config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        wrappers = {block: partial(run_once, block) for block in self._blocks.values()}
        with _wrapping(wrappers), torch.no_grad(), _Counter(self._length, 1):
            model(**inputs)


class _Counter(DecomposingMode):
    def __init__(self, length: int, stretch: float) -> None:
        super().__init__()
        self._length, self._stretch = length, stretch
        self._work, self._depth = np.zeros(len(Work._fields)), 0
        self._storages: list[tuple[weakref.ref[Any], float, bool]] = []
        self.largest = self.heads = self.attended = 0.0

    def take(self) -> Work:
        work, self._work = Work(*self._work.tolist()), np.zeros_like(self._work)
        return work

    def live(self) -> tuple[float, float]:
        """The bytes of the results that still exist: all, and those that were made `inside`."""
        alive = [(size, is_inside) for storage, size, is_inside in self._storages if storage()]
        return sum(size for size, _ in alive), sum(size for size, is_inside in alive if is_inside)

    def inside(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._depth += 1
        try:
            return forward(*args, **kwargs)
        finally:
            self._depth -= 1

    def size(self, tensor: Tensor) -> float:
        return tensor.nbytes * self._stretch_of(tensor)

    def run(self, op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
        if op.is_view or op.overloadpacket is torch.ops.aten._unsafe_view:
            return op(*args, **kwargs)
        result = _run_cheaply(op, args, kwargs)
        inputs, outputs = _tensors_in([args, kwargs]), _tensors_in(result)
        if op.overloadpacket in _ATTENTION:
            self.heads += sum(map(self.size, [*args[:3], outputs[0]]))
            self.attended += self.size(outputs[0])
        self._work += self._count(op.overloadpacket, args, kwargs, result, inputs + outputs)
        if self._work[-1] > _MOST_OPERATORS:
            raise RuntimeError(f"a block runs over {_MOST_OPERATORS:,} operators")
        for each in () if is_mutating(op) else outputs:
            self.largest = max(self.largest, size := self.size(each))
            self._storages.append((weakref.ref(each.untyped_storage()), size, self._depth > 0))
        return result

    def _count(self, op: Any, args: Any, kwargs: Any, result: Any, tensors: list[Tensor]) -> Work:
        if op in _ATTENTION or op in _ATTENTION_BACKWARD:
            first = (3, 1)[_ATTENTION_BACKWARD.index(op)] if op in _ATTENTION_BACKWARD else 0
            query, _, value = args[first : first + 3]
            flops = 2 * math.prod(query.shape[:-1]) * (query.shape[-1] + value.shape[-1])
            return Work(attention=flops * self._stretch * (2.5 if first else 1), operators=1)
        if formula := flop_registry.get(op):
            stretch = max(map(self._stretch_of, tensors))
            return Work(products=formula(*args, **kwargs, out_val=result) * stretch, operators=1)
        return Work(moved=sum(map(self.size, tensors)), operators=1)

    def _stretch_of(self, tensor: Tensor) -> float:
        return self._stretch ** (2 if tensor.shape[-2:] == (self._length, self._length) else 1)


def _run_cheaply(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> Any:
    originals: dict[int, Tensor] = {}

    def to_meta(tensor: Tensor) -> Tensor:
        twin = torch.empty_like(tensor, device="meta")
        originals[id(twin)] = tensor
        return twin

    twins, options = tree_map_only(Tensor, to_meta, (args, kwargs))
    options |= {"device": "meta"} if "device" in options else {}
    try:
        shapes = op(*twins, **options)
    except RuntimeError:  # Its shape depends on the values.
        if any(each.nbytes > _MOST_BYTES for each in originals.values()):
            raise
        shapes = None
    results = _tensors_in(shapes)
    is_small = all(each.numel() <= _SMALL for each in (*originals.values(), *results))
    is_cheap = is_small and op.overloadpacket not in flop_registry
    if is_cheap or not any(each.is_floating_point() for each in results):
        return op(*args, **kwargs)
    return tree_map_only(
        Tensor, lambda each: originals[id(each)] if id(each) in originals else _blank(each), shapes
    )


def _blank(like: Tensor) -> Tensor:
    """Zeros in pages that the kernel has not given out yet."""
    with torch_internals.without_dispatch_modes():
        if like.nbytes > _MOST_BYTES or not like.numel():
            return torch.zeros((), dtype=like.dtype, device="cpu").expand(like.shape).detach()
        pages = torch.from_numpy(np.zeros(like.nbytes, np.uint8)).untyped_storage()
        strides = torch.empty_like(like, device="meta").stride()
        return torch.empty(0, dtype=like.dtype, device="cpu").set_(pages, 0, like.shape, strides)


def _tensors_in(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _recomputes(module: nn.Module) -> bool:
    return bool(vars(module).get("gradient_checkpointing"))


@contextmanager
def _wrapping(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    before = {module: vars(module).get("forward") for module in wrappers}
    for module, wrapper in wrappers.items():
        vars(module)["forward"] = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, forward in before.items():
            vars(module)["forward"] = forward
            if forward is None:
                del vars(module)["forward"]
