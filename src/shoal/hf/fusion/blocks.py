"""Transformer blocks: they add the residual inside the next norm, and leave out padding."""

import ast
import inspect
from functools import partial
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from shoal._utils.torch_internals import is_dispatch_observed
from shoal.hf.fusion import padding
from shoal.hf.fusion.attention import FusedAttention
from shoal.hf.fusion.forward import fused_as, fused_forward, run_block
from shoal.hf.fusion.mlps import FusedExperts
from shoal.hf.fusion.norms import FusedNorm
from shoal.hf.fusion.rewriting import Rewriter, RewrittenForward, can_rewrite, child_call
from shoal.hf.fusion.token_mixing import find_token_mixing
from shoal.kernels import layers
from shoal.kernels.autograd import supports

_NORMALIZED = "_shoal_normalized"


class _ResidualRewriter(Rewriter):
    """`h = a + b`, then `n = self.norm(h)`. Between them there may be a `residual = h`."""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        statements = [each for each in node.body if not _is_alias(each)]
        for first, second in pairwise(statements):
            match first, second:
                case (
                    ast.Assign([ast.Name(total)], ast.BinOp(left, ast.Add(), right)),
                    ast.Assign(_, value),
                ) if (call := child_call(value)) and getattr(call[1], "id", None) == total:
                    between = node.body[node.body.index(first) + 1 : node.body.index(second)]
                    if all(each.targets[0].id != total for each in between):  # type: ignore[attr-defined]
                        results = [ast.Name(name, ast.Store()) for name in (_NORMALIZED, total)]
                        first.targets = [ast.Tuple(list(results), ast.Store())]
                        first.value = self.call("add_and_normalize", call[0], left, right)
                        second.value = ast.Name(_NORMALIZED, ast.Load())
        for statement in statements:
            match statement:
                case ast.Assign(_, ast.BinOp(left, ast.Add(), right)):
                    statement.value = self.call("add", left, right)
        return node


def _is_alias(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([ast.Name()], ast.Name()):
            return True
    return False


class FusedBlock(RewrittenForward):
    kind, rewriter = "block", _ResidualRewriter

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._names = list(inspect.signature(self.body).parameters)[1:]
        self._mixing: dict[Any, str | None] = {}  # By the classes and modes of its modules.

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        has_attention = any(
            isinstance(fused_forward(each), FusedAttention) for each in module.children()
        )
        return cls(module) if has_attention and can_rewrite(module) else None

    def add_and_normalize(self, norm: Any, x: Any, y: Any) -> tuple[Any, Any]:
        fused = fused_as(norm, FusedNorm)
        are_tensors = isinstance(x, Tensor) and isinstance(y, Tensor)
        if fused and are_tensors and (both := fused.after_sum(x, y)):
            return both
        return norm(total := x + y), total

    def add(self, x: Any, y: Any) -> Any:
        # Selective checkpointing could skip a sum with `out=`, and leave that uninitialized.
        if torch.compiler.is_compiling() or is_dispatch_observed():
            return x + y
        is_kept = all(isinstance(each, Tensor) and each.requires_grad for each in (x, y))
        fits = is_kept and supports(x, y) and x.is_cpu and x.shape == y.shape and x.ndim == 3
        return layers.add(x, y) if fits else x + y

    def run_body(self, *args: Any, **kwargs: Any) -> Any:
        if tokens := kwargs.pop(padding.ARGUMENT, None):
            given = dict(zip(self._names, args, strict=False)) | kwargs
            try:
                packing = tokens.packing_for(given[self._names[0]], given.get("attention_mask"))
                packed = packing.pack_arguments(given)
                self._check_tokens_are_apart(packing, given)
            except padding.NotPackable as error:
                self.decline(f"its padding was computed, as {error}")
            else:
                return packing.unpack(run_block(self.module, self.body, **packed))
        return run_block(self.module, self.body, *args, **kwargs)

    def _check_tokens_are_apart(self, packing: padding.Packing, given: dict[str, Any]) -> None:
        """Rows can be joined only if nothing but attention relates one token to another."""
        module = self.module
        state = tuple((type(each), each.training) for each in module.modules())
        if state not in self._mixing:

            def prepare(tokens: int) -> Any:
                return partial(self.body, module, **packing.sample(tokens).pack_arguments(given))

            experts = [
                each for each in module.modules() if isinstance(fused_forward(each), FusedExperts)
            ]
            self._mixing[state] = find_token_mixing(module, prepare, experts)
        if cause := self._mixing[state]:
            raise padding.NotPackable(cause)
