"""Lion, with DeepSpeed's names and defaults."""

from typing import Any

from shoal.optim.algorithms import Betas, Lion


class FusedLion(Lion):
    steps_like = Lion

    def __init__(
        self, params: Any, lr: float = 1e-3, betas: Betas = (0.9, 0.999), weight_decay: float = 0.0
    ) -> None:
        super().__init__(params, lr, betas, weight_decay)


DeepSpeedCPULion = FusedLion
