"""Attention layers: their rotary embedding, and their call of Transformers' attention interface."""

import ast
import functools
import inspect
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from shoal.hf.fusion import probes
from shoal.hf.fusion.forward import COMPILED, UNSUPPORTED, autocast, has_hooks, is_defined_in
from shoal.hf.fusion.masks import KeyRanges, has_blind_rows, ranges_of, unmasked_ranges
from shoal.hf.fusion.projections import ProjectingForward, ProjectionRewriter
from shoal.kernels import layers, ops, reference
from shoal.kernels.autograd import supports

_ROTARY = "apply_rotary_pos_emb"
_UNDERSTOOD = {"dropout", "scaling", "is_causal", "softcap", "output_attentions"}


class _AttentionRewriter(ProjectionRewriter):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name(name), [_, _, _, _], []) if name == _ROTARY:
                return self.call("rotate", node.func, *node.args)
            case ast.Call(ast.Name("attention_interface"), [ast.Name("self"), _, _, _, _]):
                return self.call("attend", node.func, *node.args, keywords=node.keywords)
        return node


class FusedAttention(ProjectingForward):
    kind, rewriter = "attention", _AttentionRewriter

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        rotary = inspect.unwrap(type(module).forward).__globals__.get(_ROTARY)
        self._rotary, self._rotates_part = rotary, False
        if "rotate" not in self.methods or not _is_rotary(rotary, 8):
            self._rotary = None
        else:
            self.kind = "attention with rotary embedding"  # type: ignore[misc]
            self._rotates_part = _is_rotary(rotary, 4)

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
        is_attention = code is not None and "attention_interface" in code.co_varnames
        return cls.if_it_calls(module, "attend") if is_attention else None

    def rotate(self, function: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> Any:
        """The query and key are batch × heads × tokens × features."""
        if function is not self._rotary:
            self.decline("its rotary embedding does not rotate the two halves of a head")
        elif not (supports(query, key) and supports(cos, sin)) or cos.requires_grad:
            self.decline(UNSUPPORTED)
        elif not all(self._can_rotate(each, cos, sin) for each in (query, key)):
            self.decline("its rotary embedding has an unusual shape")
        else:
            return tuple(
                layers.rotary(each.transpose(1, 2), cos, sin).transpose(1, 2)
                for each in (query, key)
            )
        return function(query, key, cos, sin)

    def _can_rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> bool:
        if x.ndim != 4 or cos.ndim != 3 or cos.shape != sin.shape or cos.device != x.device:
            return False
        (batch, _, tokens, features), (rows, positions, rotated) = x.shape, cos.shape
        fits = rotated == features or (self._rotates_part and rotated < features)
        # An fp32 table makes the result fp32. Under autocast, attention casts that back.
        keeps_dtype = x.dtype in (cos.dtype, torch.float32, autocast(cos)[0].dtype)
        return (
            rows in (1, batch) and positions == tokens and fits and keeps_dtype and not rotated % 2
        )

    def attend(
        self,
        function: Any,
        module: Any,
        query: Any,
        key: Any,
        value: Any,
        mask: Any,
        /,
        **options: Any,
    ) -> Any:
        """Its inputs have the heads before the tokens, and its result has them after."""
        inputs = autocast(query, key, value)
        if ranges := self._find_ranges(function, inputs, mask, options):
            scale = options.get("scaling") or query.shape[-1] ** -0.5
            query, key, value = (each.transpose(1, 2) for each in inputs)
            by_row, softcap = ranges.ranges.expand(len(query), -1, -1), options.get("softcap") or 0
            return layers.attention(query, key, value, by_row, float(scale), float(softcap)), None
        if isinstance(mask, KeyRanges):
            mask = torch.where(mask.visible(key.shape[2]), 0.0, -torch.inf).to(query.dtype)
        return function(module, query, key, value, mask, **options)

    def _find_ranges(self, function: Any, inputs: Any, mask: Any, options: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return self.decline(COMPILED)
        module, (query, key, _) = self.module, inputs
        if not (known := describe_function(function, query.shape[1] != key.shape[1])):
            return self.decline("its attention function is neither torch's nor a plain softmax")
        if extras := [name for name in known.extras if options.get(name) is not None]:
            return self.decline(f"its attention uses {extras[0]}")
        if options.get("dropout"):
            return self.decline("its attention has dropout")
        if options.get("softcap") and not known.caps:
            return self.decline("its attention function has no soft-capping")
        if (
            known.is_eager
            and not isinstance(mask, KeyRanges)
            and _weights_may_be_read(module, options)
        ):
            return self.decline("its attention weights may be read")
        if not (supports(*inputs) and _fit_together(*inputs)):
            return self.decline(UNSUPPORTED)
        if known.is_eager and options.get("scaling") is None:
            return self.decline("its attention function chooses its own scale")

        if query.is_cuda and max(each.shape[3] for each in inputs) > ops.LARGEST_GPU_HEAD:
            return self.decline("its heads are too large for the kernel")
        if query.is_cuda and query.itemsize == 2 and mask is None and not known.is_eager:
            return self.decline("torch's own flash attention serves a call without a mask")

        if isinstance(mask, KeyRanges):
            return mask
        if mask is None:
            is_causal = asks_for_causal(module, options) and query.shape[2] > 1
            sizes = query.shape[2], key.shape[2]
            return unmasked_ranges(*sizes, is_causal and not known.is_eager, query.device)
        ranges = ranges_of(mask, query.shape[2], key.shape[2])
        if not ranges or len(mask) not in (1, len(query)) or mask.device != query.device:
            return self.decline("its mask has gaps, or adds a bias")
        if mask.dtype == torch.bool and known.is_eager:
            return self.decline("its attention function would add a boolean mask to the scores")
        if has_blind_rows(mask):
            return self.decline("its additive mask makes padding attend to all tokens")
        return ranges


def asks_for_causal(module: Any, options: dict[str, Any]) -> bool:
    """For a call without a mask. Its own word goes before the layer's."""
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)


def _weights_may_be_read(module: Any, options: dict[str, Any]) -> bool:
    """They are why scripts choose "eager", and not all models tell their attention of that.

    The exception is soft-capping, for which it is the default.
    """
    if not options.get("softcap"):
        return True
    by_default = getattr(getattr(module, "config", None), "output_attentions", False)
    return bool(options.get("output_attentions") or by_default or has_hooks(module))


def _fit_together(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.ndim == key.ndim == value.ndim == 4
        and key.shape[:3] == value.shape[:3]
        and (len(query), query.shape[3]) == (len(key), key.shape[3])
        and key.shape[1] > 0
        and query.shape[1] % key.shape[1] == 0
    )


@functools.cache
def _is_rotary(function: Any, rotated: int) -> bool:
    """Whether it rotates the first `rotated` of 8 features as the kernel does."""
    cos, sin = torch.linspace(-1, 1, 12 * rotated).double().view(2, 2, 3, rotated)

    def ours(*inputs: Tensor) -> Tensor:
        return reference.rotary(torch.cat(inputs, 1).transpose(1, 2), cos, sin).transpose(1, 2)

    def theirs(*inputs: Tensor) -> Tensor:
        return torch.cat(function(*inputs, cos, sin), 1)

    return probes.agrees(theirs, ours, [(2, 4, 3, 8), (2, 2, 3, 8)])


class KnownFunction(NamedTuple):
    """An attention function that computes what the kernel does."""

    is_eager: bool  # If so, it returns the weights, and is causal only through a mask.
    caps: bool
    extras: tuple[str, ...]  # Options that it may read, and that the kernel has not.


class _Stub:
    """The module that an attention function is probed with."""

    def __init__(self, groups: int) -> None:
        self.num_key_value_groups, self.is_causal, self.training = groups, True, False

    def __getattr__(self, name: str) -> Any:
        raise LookupError(name)  # Unlike an AttributeError, `getattr` with a default lets it by.


@functools.cache
@probes.isolated()
def describe_function(function: Any, is_grouped: bool) -> KnownFunction | None:
    is_eager = getattr(function, "__name__", "") == "eager_attention_forward"
    is_torch = is_defined_in(function, "transformers.integrations.sdpa_attention")
    if not is_torch and not (is_eager and is_defined_in(function, "transformers.models.")):
        return None
    group, positions = 1 + is_grouped, torch.arange(5)[None]
    window = KeyRanges.between((positions - 2).clamp(min=0), positions + 1)
    unmasked = KeyRanges.between(0 * positions, 0 * positions + 5 if is_eager else positions + 1)

    def agrees(ranges: KeyRanges, softcap: float) -> bool:
        mask = torch.where(ranges.visible(5), 0, -torch.inf).double() if ranges is window else None
        options = {"softcap": softcap} if softcap else {}

        def ours(*inputs: Tensor) -> Tensor:
            query, key, value = (each.transpose(1, 2) for each in inputs)
            return reference.attention(query, key, value, ranges.ranges, 0.3, softcap)

        def theirs(*inputs: Tensor) -> Any:
            return function(_Stub(group), *inputs, mask, dropout=0.0, scaling=0.3, **options)[0]

        shapes = [(2, 2 * group, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)]
        return probes.agrees(theirs, ours, shapes, scales=(1.0, 8.0))

    if not all(map(partial(agrees, softcap=0.0), (window, unmasked))):
        return None
    # It can read an option by a parameter, or from its keywords by a string.
    names = [*list(inspect.signature(function).parameters)[5:], *function.__code__.co_consts]
    extras = tuple(name for name in names if isinstance(name, str) and name not in _UNDERSTOOD)
    return KnownFunction(is_eager, agrees(window, 2.0), extras)
