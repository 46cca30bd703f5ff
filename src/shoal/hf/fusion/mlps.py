"""Gated MLPs, such as SwiGLU and GeGLU: alone, and as the experts of a mixture."""

import ast
from functools import partial
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from shoal.hf.fusion import probes
from shoal.hf.fusion.forward import (
    UNSUPPORTED,
    FusedForward,
    NotFusable,
    autocast,
    has_hooks,
    has_own_forward,
    is_defined_in,
    may_recompute_in,
    values_of,
)
from shoal.hf.fusion.projections import ProjectingForward, ProjectionRewriter
from shoal.hf.fusion.rewriting import child_call
from shoal.kernels import layers, reference
from shoal.kernels.autograd import supports
from shoal.kernels.experts import gated_experts

_CHANGED = "its activation has been replaced, or has hooks"


class _Activation:
    """A module's activation function, which a kernel computes in its place."""

    def __init__(self, owner: nn.Module) -> None:
        for child in _activations_in(owner):
            for name, formula in reference.ACTIVATIONS.items():
                if probes.agrees(partial(probes.call_with, child, {}), formula, [(64,)]):
                    self.name, self._module, self._forward = name, child, type(child).forward
                    return
        raise NotFusable("its activation is neither SiLU nor GELU's tanh approximation")

    def stands_for(self, module: Any) -> bool:
        is_same = module is self._module and type(module).forward is self._forward
        return is_same and not has_hooks(module) and not has_own_forward(module)


def _activations_in(module: nn.Module) -> list[nn.Module]:
    places = "transformers.activations", "torch.nn.modules.activation"
    found = (child for child in module.children() if is_defined_in(type(child).forward, *places))
    return [child for child in found if not list(child.parameters())]


class _GateRewriter(ProjectionRewriter):
    """`self.activation(a) * b`, or `b * self.activation(a)`."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Mult):
            if gate := child_call(node.left):
                return self.call("gate", *gate, node.right)
            if isinstance(node.left, ast.Name) and (gate := child_call(node.right)):
                return self.call("gate", *gate, node.left)
        return node


class FusedMlp(ProjectingForward):
    kind, rewriter = "gated activation", _GateRewriter

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._activation = _Activation(module)

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        return cls.if_it_calls(module, "gate") if _activations_in(module) else None

    def gate(self, activation: Any, gate: Any, up: Any) -> Any:
        if not self._activation.stands_for(activation):
            self.decline(_CHANGED)
        elif not (isinstance(up, Tensor) and supports(gate, up) and gate.shape == up.shape):
            self.decline(UNSUPPORTED)
        else:
            recompute = may_recompute_in(self.module)
            return layers.gated_activation(gate, up, self._activation.name, recompute)
        return activation(gate) * up


class FusedExperts(FusedForward):
    kind = "grouped experts"

    def __init__(self, module: nn.Module, names: list[str]) -> None:
        super().__init__(module)
        self._names, self._activation = names, _Activation(module)

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        shapes = {name: each.shape for name, each in module.named_parameters(recurse=False)}
        count = vars(module).get("num_experts")
        if not any(len(shape) == 3 and shape[0] == count for shape in shapes.values()):
            return None
        if not is_defined_in(type(module).forward, "transformers."):
            raise NotFusable("its class has its own forward")
        match list(shapes.values()):
            case [(_, both, width), (_, same, inner)] if both == 2 * inner and width == same:
                fused = cls(module, list(shapes))
                if fused._agrees():
                    return fused
        raise NotFusable("its experts are not gated MLPs without biases, laid out as Mixtral's")

    def _agrees(self) -> bool:
        choices = torch.tensor([[0, 2], [2, 1], [1, 0], [2, 0]])

        def theirs(x: Tensor, scores: Tensor, *weights: Tensor) -> Any:
            # Torch's grouped products take neither fp64 nor such small sizes.
            config = SimpleNamespace(_experts_implementation="eager")
            own = dict(zip(self._names, weights, strict=True), num_experts=3, config=config)
            return probes.call_with(self.module, own, x, choices, scores)

        def ours(x: Tensor, scores: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
            gate, up = torch.einsum("tkoi,ti->tko", gate_up[choices], x).chunk(2, -1)
            inner = reference.gated_activation(gate, up, self._activation.name)
            return torch.einsum("tkoi,tki,tk->to", down[choices], inner, scores)

        return probes.agrees(theirs, ours, [(4, 5), (4, 2), (3, 14, 5), (3, 5, 7)])

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 3 or kwargs or args[0].ndim != 2 or args[1].shape != args[2].shape:
            return self.decline("it was not called with tokens, their experts and their weights")
        if not any(map(self._activation.stands_for, self.module.children())):
            return self.decline(_CHANGED)
        tokens, choices, scores = args
        weights = (values_of(getattr(self.module, name)) for name in self._names)
        x, gate_up, down = autocast(tokens, *weights)
        if not supports(x, gate_up, down) or len(choices) != len(x):
            return self.decline(UNSUPPORTED)
        activation = self._activation.name
        return gated_experts(x, choices, scores, gate_up, down, activation).to(tokens.dtype)
