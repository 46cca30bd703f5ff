"""Optimizers that torch lacks, as plain `torch.optim.Optimizer`s."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shoal.errors import ConfigError
from shoal.optim.wrapper import Group, State

Betas = tuple[float, float]

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Keller Jordan's coefficients.
_ITERATIONS = 5


class _PerParameterOptimizer(Optimizer, ABC):
    """An optimizer that updates each parameter independently of the others."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        check_hyperparameters(type(self).__name__, param_group)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.to_dense(), self.state[weight], group)
        return loss

    @abstractmethod
    def _update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None: ...


class Adam(_PerParameterOptimizer):
    """Torch's Adam or AdamW, whose bias correction can be turned off."""

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = True,
        bias_correction: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults["decoupled_weight_decay"] = decoupled_weight_decay
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def _update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        _adam_update(weight, gradient, state, group)


class Lion(_PerParameterOptimizer):
    """Lion: steps by the sign of a blend of gradient and momentum.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        betas: The momentum's share in the blend, and its decay rate.
        weight_decay: Decoupled weight decay, as in AdamW.
    """

    def __init__(
        self, params: Any, lr: float = 1e-4, betas: Betas = (0.9, 0.99), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean, (beta1, beta2) = _state_array(state, "exp_avg", weight), group["betas"]
        _decay(weight, group)
        weight.sub_(gradient.lerp(mean, beta1).sign_(), alpha=group["lr"])
        mean.lerp_(gradient, 1 - beta2)


class Lamb(_PerParameterOptimizer):
    """LAMB: Adam with each parameter's update scaled by a trust ratio.

    The ratio is the parameter's norm over its update's norm.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        bias_correction: Whether to apply Adam's bias correction.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        eps_inside_sqrt: Whether to add `eps` before taking the square root.
        weight_decay: The multiple of the weight that is added to the update before it is scaled.
        max_coeff: The upper bound of the trust ratio.
        min_coeff: The lower bound of the trust ratio.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, defaults | {"max_coeff": max_coeff, "min_coeff": min_coeff})

    def get_lamb_coeffs(self) -> list[float]:
        """Returns the latest trust ratios of the parameters."""
        return [float(state["ratio"]) for state in self.state.values() if "ratio" in state]

    def _update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        mean, square, bias1, bias2 = _update_moments(gradient, state, group)
        inside = group["eps"] * group["eps_inside_sqrt"]
        update = mean / (square + inside).sqrt_().add_(group["eps"] - inside)
        update.add_(weight, alpha=group["weight_decay"])
        w_norm, u_norm = weight.norm(), update.norm()
        ratio = torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, torch.nan)
        state["ratio"] = ratio.clamp(group["min_coeff"], group["max_coeff"]).nan_to_num(1.0)
        weight.sub_(update.mul_(state["ratio"]), alpha=group["lr"] * math.sqrt(bias2) / bias1)


class MuonWithAdam(_PerParameterOptimizer):
    """Muon for the hidden matrices, and Adam for the other parameters.

    Args:
        params: `model.named_parameters()`, of which Adam takes vectors and those with `embed` or
            `lm_head` in their name. Or parameter groups, each of which sets `use_muon`.
        lr: Muon's learning rate.
        momentum: Muon's Nesterov momentum.
        weight_decay: The weight decay of both.
        adam_lr: Adam's learning rate.
        betas: Adam's betas.
        eps: Adam's epsilon.
        decoupled_weight_decay: Whether Adam decays weights as AdamW does. Muon always does.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        adam_lr: float = 3e-4,
        betas: Betas = (0.9, 0.95),
        eps: float = 1e-10,
        decoupled_weight_decay: bool = True,
    ) -> None:
        entries = list(params)
        groups = entries if entries and isinstance(entries[0], dict) else [{"params": entries}]
        parts = [part for group in groups for part in _split_for_muon(group)]
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "betas": betas}
        defaults |= {"eps": eps, "decoupled_weight_decay": decoupled_weight_decay}
        super().__init__([p if p["use_muon"] else {"lr": adam_lr} | p for p in parts], defaults)

    def _update(self, weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
        if not group["use_muon"]:
            _adam_update(weight, gradient, state, group)
            return
        mean = _state_array(state, "momentum_buffer", weight).lerp_(gradient, 1 - group["momentum"])
        nesterov = gradient.lerp(mean, group["momentum"])
        update = _newton_schulz(nesterov.flatten(1) if nesterov.ndim == 4 else nesterov)
        aspect = max(1, weight.shape[-2] / max(weight.shape[-1], 1))
        _decay(weight, group)
        weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * math.sqrt(aspect))


def check_hyperparameters(kind: str, group: Group) -> None:
    def is_within(value: object, limit: float) -> bool:
        return isinstance(value, Real | Tensor) and 0 <= float(value) < limit

    for name in group.keys() & {"lr", "eps", "weight_decay", "momentum", "min_coeff", "max_coeff"}:
        if not is_within(group[name], math.inf):
            raise ConfigError(f"{kind}'s {name} must be a number, 0 or more, not {group[name]!r}.")
    betas = group["betas"]
    if not isinstance(betas, list | tuple) or [is_within(b, 1) for b in betas] != [True, True]:
        raise ConfigError(f"{kind}'s betas must be two numbers from 0 to below 1, not {betas!r}.")


def _split_for_muon(group: Group) -> list[Group]:
    if "use_muon" in group:
        return [group]
    parts: dict[bool, list[Any]] = {True: [], False: []}
    for entry in group["params"]:
        if not isinstance(entry, tuple):
            raise ConfigError(
                "MuonWithAdam finds embeddings by their names. Give it model.named_parameters(), "
                "or groups that each have use_muon."
            )
        name, parameter = entry
        is_embedding = "embed" in name.lower() or "lm_head" in name.lower()
        parts[parameter.ndim >= 2 and not is_embedding].append(parameter)
    return [group | {"params": part, "use_muon": use} for use, part in parts.items() if part]


def _newton_schulz(matrices: Tensor) -> Tensor:
    """Approximately orthogonalises the matrices: moves their singular values close to 1."""
    is_tall, (a, b, c) = matrices.shape[-2] > matrices.shape[-1], _NEWTON_SCHULZ
    wide: Tensor = matrices.mT if is_tall else matrices
    wide = wide / (wide.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    wide = wide if wide.is_cpu else wide.bfloat16()  # Most CPUs are faster in 32 bits.
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = a * wide + (b * gram + c * gram @ gram) @ wide
    return wide.mT if is_tall else wide


def _adam_update(weight: Tensor, gradient: Tensor, state: State, group: Group) -> None:
    if group["decoupled_weight_decay"]:
        _decay(weight, group)
    else:
        gradient = gradient.add(weight, alpha=group["weight_decay"])
    mean, square, bias1, bias2 = _update_moments(gradient, state, group)
    denominator = square.sqrt().div_(math.sqrt(bias2)).add_(group["eps"])
    weight.addcdiv_(mean, denominator, value=-group["lr"] / bias1)


def _update_moments(
    gradient: Tensor, state: State, group: Group
) -> tuple[Tensor, Tensor, float, float]:
    """Returns Adam's two moments, and the bias correction of each."""
    beta1, beta2 = group["betas"]
    state["step"] = state.get("step", 0) + 1
    mean = _state_array(state, "exp_avg", gradient).lerp_(gradient, 1 - beta1)
    square = _state_array(state, "exp_avg_sq", gradient).lerp_(gradient.square(), 1 - beta2)
    steps = float(state["step"]) if group.get("bias_correction", True) else math.inf
    return mean, square, 1 - beta1**steps, 1 - beta2**steps


def _decay(weight: Tensor, group: Group) -> None:
    if group["weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])


def _state_array(state: State, name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(like)
    array: Tensor = state[name]
    return array
