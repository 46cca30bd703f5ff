"""DeepSpeed's two Adams. Under an engine both run Shoal's fused Adam, offloaded or not."""

from typing import Any

from shoal.errors import ConfigError
from shoal.optim.algorithms import Adam, Betas


class FusedAdam(Adam):
    steps_like = Adam

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        if amsgrad:
            raise ConfigError(f"{type(self).__name__} has no amsgrad. Use torch.optim.AdamW.")
        super().__init__(params, lr, betas, eps, weight_decay, adam_w_mode, bias_correction)


class DeepSpeedCPUAdam(FusedAdam):
    steps_like = Adam

    def __init__(
        self,
        model_params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        adamw_mode: bool = True,
        fp32_optimizer_states: bool = True,
    ) -> None:
        if not fp32_optimizer_states:
            raise ConfigError("Shoal keeps the optimizer's state in fp32. Leave that option out.")
        settings = lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
        super().__init__(model_params, *settings)
