"""1-bit Adam (Tang et al., 2021) and 1-bit LAMB (Li et al., 2021), as plain torch optimizers.

After a warm-up, the second moment is frozen. The update is then linear in the momentum, so workers
may average their momenta in place of their gradients, and error feedback makes up for compression.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shoal._validation import require_integer
from shoal.optim.algorithms import Betas, check_hyperparameters
from shoal.optim.wrapper import Group, State

# Adam's own steps stay within about 3 rates. Signs could go far beyond, where gradients were rare
# in the warm-up.
_LARGEST_STEP = 10.0


class OneBit(Optimizer, ABC):
    # An engine with several workers sets it. It replaces each momentum by the workers' mean.
    exchange: Callable[[Mapping[nn.Parameter, Tensor]], None] | None = None

    def __init__(self, params: Any, freeze_step: int, defaults: Group) -> None:
        require_integer("freeze_step", freeze_step, least=1)
        super().__init__(params, defaults | {"freeze_step": freeze_step})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        check_hyperparameters(type(self).__name__, param_group)

    @staticmethod
    def is_warming_up(state: State) -> bool:
        """For a parameter's next step."""
        return not state.get("is_frozen")

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        frozen: list[tuple[nn.Parameter, Group, Tensor]] = []
        for group in self.param_groups:
            beta1, beta2 = group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state, gradient = self.state[weight], weight.grad.to_dense()
                if not state:
                    state |= {"step": 0, "exp_avg": torch.zeros_like(gradient)}
                    state["exp_avg_sq"] = torch.zeros_like(gradient)
                state["step"] += 1
                if not self.is_warming_up(state):
                    frozen.append((weight, group, state["exp_avg"].lerp(gradient, 1 - beta1)))
                    continue
                state["exp_avg"].lerp_(gradient, 1 - beta1)
                state["exp_avg_sq"].lerp_(gradient.square(), 1 - beta2)
                state["is_frozen"] = state["step"] >= group["freeze_step"]
                self._warm_up(weight, _direction(state, group), state, group)
        if self.exchange and frozen:
            self.exchange({weight: momentum for weight, _, momentum in frozen})
        for weight, group, momentum in frozen:
            state = self.state[weight]
            # What had no gradient in the warm-up has no scale, and would get only noise.
            before, state["exp_avg"] = state["exp_avg"], momentum.mul_(state["exp_avg_sq"] > 0)
            direction = _direction(state, group).clamp_(-_LARGEST_STEP, _LARGEST_STEP)
            self._compressed(weight, direction, before, state, group)
        return loss

    @abstractmethod
    def _warm_up(self, weight: Tensor, direction: Tensor, state: State, group: Group) -> None: ...

    @abstractmethod
    def _compressed(
        self, weight: Tensor, direction: Tensor, before: Tensor, state: State, group: Group
    ) -> None:
        """`before` is the momentum of the last step."""


class OneBitAdam(OneBit):
    """1-bit Adam: after a warm-up, workers exchange only the signs of their momenta.

    Each of `Config.replicas`, or else each rank, is a worker with its own copy of the model and
    of the state. As in the paper, there is no bias correction.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        freeze_step: The steps of the warm-up, in which gradients are summed exactly. It should
            last until the gradients' sizes have settled, such as for a fifth of the run.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: Decoupled weight decay, as in AdamW.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, freeze_step, defaults)

    def _warm_up(self, weight: Tensor, direction: Tensor, state: State, group: Group) -> None:
        weight.sub_(direction.add_(weight, alpha=group["weight_decay"]), alpha=group["lr"])

    def _compressed(
        self, weight: Tensor, direction: Tensor, before: Tensor, state: State, group: Group
    ) -> None:
        self._warm_up(weight, direction, state, group)


class OneBitLamb(OneBit):
    """1-bit LAMB: as `OneBitAdam`, with a trust ratio for each parameter.

    After the warm-up, that is the average ratio times a factor. The factor follows how far the
    frozen second moment is from a fresh one, which comes from the changes of the momentum.

    Args:
        params: Parameters or parameter groups.
        lr: The learning rate.
        freeze_step: The steps of the warm-up.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: The multiple of the weight that is added to the update before it is scaled.
        max_coeff: The upper bound of the trust ratio.
        min_coeff: The lower bound of the trust ratio.
        coeff_beta: The decay rate of its average.
        factor_max: The upper bound of the factor.
        factor_min: The lower bound of the factor.
        factor_threshold: The share by which the factor may change in a step.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        freeze_step: int = 100_000,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        coeff_beta: float = 0.9,
        factor_max: float = 4.0,
        factor_min: float = 0.5,
        factor_threshold: float = 0.1,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"max_coeff": max_coeff, "min_coeff": min_coeff, "coeff_beta": coeff_beta}
        defaults |= {"factor_max": factor_max, "factor_min": factor_min}
        super().__init__(params, freeze_step, defaults | {"factor_threshold": factor_threshold})

    def _warm_up(self, weight: Tensor, direction: Tensor, state: State, group: Group) -> None:
        update = direction.add_(weight, alpha=group["weight_decay"])
        w_norm, u_norm = weight.norm(), update.norm()
        ratio = torch.where((w_norm > 0) & (u_norm > 0), w_norm / u_norm, torch.nan)
        ratio = ratio.clamp(group["min_coeff"], group["max_coeff"]).nan_to_num(1.0)
        average = state.get("mean_ratio", torch.zeros_like(ratio))
        state["mean_ratio"] = average.lerp(ratio, 1 - group["coeff_beta"])
        if state["is_frozen"]:
            state |= {"exp_avg_sq_fresh": state["exp_avg_sq"].clone(), "factor": ratio.new_ones(())}
        weight.sub_(update.mul_(ratio), alpha=group["lr"])

    def _compressed(
        self, weight: Tensor, direction: Tensor, before: Tensor, state: State, group: Group
    ) -> None:
        (beta1, beta2), eps, change = group["betas"], group["eps"], group["factor_threshold"]
        gradient = state["exp_avg"].sub(before, alpha=beta1).div_(1 - beta1)
        fresh = state["exp_avg_sq_fresh"].lerp_(gradient.square_(), 1 - beta2)
        factor = ((state["exp_avg_sq"].sqrt() + eps) / (fresh.sqrt() + eps)).max()
        update = direction.add(weight, alpha=group["weight_decay"])
        if group["weight_decay"]:  # The factor is only for the momentum's share of the update.
            share = (direction.norm() / update.norm()).nan_to_num(1.0).clamp(max=1)
            factor = factor * share + (1 - share)
        factor = factor.clamp(group["factor_min"], group["factor_max"])
        factor = factor.clamp(state["factor"] * (1 - change), state["factor"] * (1 + change))
        state["factor"] = factor
        weight.sub_(update.mul_(state["mean_ratio"] * factor), alpha=group["lr"])


def _direction(state: State, group: Group) -> Tensor:
    direction: Tensor = state["exp_avg"] / state["exp_avg_sq"].sqrt().add_(group["eps"])
    return direction
