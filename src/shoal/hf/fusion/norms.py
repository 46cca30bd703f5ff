"""RMSNorm, with a weight that multiplies as it is (Llama's) or with 1 added (Gemma's)."""

from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from shoal.hf.fusion import probes
from shoal.hf.fusion.forward import (
    UNSUPPORTED,
    FusedForward,
    NotFusable,
    is_defined_in,
    may_recompute_in,
    values_of,
)
from shoal.kernels import layers, reference
from shoal.kernels.autograd import supports


class FusedNorm(FusedForward):
    kind = "RMSNorm"
    parent: nn.Module | None = None  # If it is fused too.

    def __init__(self, module: nn.Module, eps_name: str, offset: float) -> None:
        super().__init__(module)
        self._eps_name, self._offset = eps_name, offset

    @classmethod
    def for_module(cls, module: Any) -> Self | None:
        shapes = {name: each.shape for name, each in module.named_parameters()}
        names = [n for n, value in vars(module).items() if "eps" in n and type(value) is float]
        if len(names) != 1 or shapes.keys() != {"weight"} or len(shapes["weight"]) != 1:
            return None
        forward = type(module).forward
        if not is_defined_in(forward, "transformers.", "torch.nn."):
            raise NotFusable("its class has its own forward")

        def theirs(x: Tensor, weight: Tensor) -> Any:
            return probes.call_with(module, {"weight": weight}, x)

        for offset in (0.0, 1.0):
            ours = partial(reference.rms_norm, eps=getattr(module, names[0]), offset=offset)
            if probes.agrees(theirs, ours, [(2, 2, *shapes["weight"]), shapes["weight"]]):
                # A norm that returns fp32 for 16-bit inputs is meant to.
                sample = torch.ones(1, 1, *shapes["weight"], dtype=torch.bfloat16)
                if theirs(sample, sample[0, 0]).dtype == sample.dtype:
                    return cls(module, names[0], offset)
        raise NotFusable("it does not compute RMSNorm")

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return self.decline("it was not called with one tensor")
        settings = self._settings_for(args[0])
        return layers.rms_norm(args[0], *settings) if settings else self.decline(UNSUPPORTED)

    def after_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor] | None:
        """The norm of a sum, and that sum. None if the kernel cannot take them."""
        settings = self._settings_for(x, residual) if x.shape == residual.shape else None
        return layers.add_rms_norm(x, residual, *settings) if settings else None

    def _settings_for(self, *inputs: Tensor) -> tuple[Tensor, float, float, bool] | None:
        weight = values_of(self.module.weight)
        if not supports(weight, *inputs) or inputs[0].shape[-1:] != weight.shape:
            return None
        eps = getattr(self.module, self._eps_name)
        return weight, eps, self._offset, may_recompute_in(self.parent)
