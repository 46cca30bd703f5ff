"""Fuses a model's layers, undoes that, and reports what was fused."""

import itertools
from collections.abc import Iterable

import torch
from torch import nn

from shoal import _native
from shoal.hf.fusion import probes
from shoal.hf.fusion.attention import FusedAttention
from shoal.hf.fusion.blocks import FusedBlock
from shoal.hf.fusion.causal_lm import FusedCausalLm
from shoal.hf.fusion.forward import (
    FusedForward,
    NotFusable,
    fused_forward,
    has_hooks,
    has_own_forward,
    is_from_libraries,
)
from shoal.hf.fusion.linear import FusedLinear, FusedLora
from shoal.hf.fusion.mlps import FusedExperts, FusedMlp
from shoal.hf.fusion.norms import FusedNorm
from shoal.hf.models import bare_name, pretrained_parts
from shoal.kernels import ops, self_check

_HF_KINDS: tuple[type[FusedForward], ...] = (
    FusedLinear,
    FusedLora,
    FusedNorm,
    FusedExperts,
    FusedAttention,
    FusedBlock,
    FusedMlp,
    FusedCausalLm,
)


class Fusion:
    """The fused layers of one model. It has none until `apply`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._fused: dict[str, FusedForward] = {}
        self._refused: dict[str, str] = {}

    @probes.isolated()
    def apply(self, device: torch.device, obstacle: str | None) -> None:
        """With an `obstacle`, nothing is fused, and the report gives that as the reason."""
        if obstacle:
            self._refused[""] = obstacle
            return
        inside = {each for _, part in pretrained_parts(self._model) for each in part.modules()}
        # Outside Transformers' models the gain is a faster matrix product, which is the CPU's.
        outside = (FusedLinear,) if device.type == "cpu" else ()
        for name, module in reversed(list(self._model.named_modules())):  # Children come first.
            try:
                fused = _fuse(module, _HF_KINDS if module in inside else outside)
            except NotFusable as reason:
                self._refused[name] = str(reason)
                continue
            if fused:
                self._fused[name] = fused
                fused.install()
                if isinstance(fused, FusedLinear) and module in inside:
                    fused.least_work = 0
                for child in map(fused_forward, module.children()):
                    if isinstance(child, FusedNorm):
                        child.parent = module

    def revert(self) -> None:
        for fused in self._fused.values():
            fused.remove()
        _native.release_free_blocks()

    def forget_calls(self) -> None:
        for fused in self._fused.values():
            fused.reasons.clear()

    def report(self) -> tuple[dict[str, str], dict[str, list[str]]]:
        """By the modules' names: what is fused, and why a module or a call of it was not."""
        reasons = {bare_name(name): [reason] for name, reason in self._refused.items()}
        for name, fused in self._fused.items():
            if fused.reasons:
                reasons.setdefault(bare_name(name), []).extend(sorted(fused.reasons))
        return {bare_name(name): each.kind for name, each in self._fused.items()}, reasons


def check_kernels(
    model: nn.Module, device: torch.device, dtypes: Iterable[torch.dtype]
) -> str | None:
    """Why the GPU's kernels do not work for the model's dtypes and sizes of heads, or None."""
    parts = [part for _, part in pretrained_parts(model)]
    sizes = {vars(each).get("head_dim") for part in parts for each in part.modules()}
    fitting = [each for each in sizes if type(each) is int and each <= ops.LARGEST_GPU_HEAD]
    cases = itertools.product(sorted(dtypes, key=str), sorted(fitting) or [64]) if parts else ()
    return next(filter(None, (self_check.check(device, *case) for case in cases)), None)


def _fuse(module: nn.Module, kinds: tuple[type[FusedForward], ...]) -> FusedForward | None:
    if isinstance(module, torch.jit.ScriptModule):
        return None
    fused = next(filter(None, (kind.for_module(module) for kind in kinds)), None)
    if kinds is _HF_KINDS and not is_from_libraries(type(module).forward):
        raise NotFusable("its class has its own forward")
    if fused and has_own_forward(module):
        raise NotFusable("it has its own forward")
    if fused and has_hooks(module):
        raise NotFusable("it has hooks")
    return fused
