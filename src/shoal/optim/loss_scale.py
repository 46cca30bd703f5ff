"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LossScaleConfig:
    initial: float = 2.0**16
    minimum: float = 1.0
    maximum: float = 2.0**32
    window: int = 1000  # The scale doubles after this many steps without an overflow.
    delay: int = 0  # The steps after an overflow that do not count towards `window`.
    hysteresis: int = 1  # Overflows halve the scale once there were this many since it doubled.
    consecutive: bool = False  # Whether a good step resets that count.


DEFAULT_CONFIG = LossScaleConfig()


class LossScale:
    """The scale is a power of two, so that unscaling is exact. Without fp16 it stays at 1."""

    def __init__(self, is_dynamic: bool) -> None:
        self.configure(DEFAULT_CONFIG, is_dynamic)

    def configure(self, config: LossScaleConfig, is_dynamic: bool) -> None:
        self._config, self.is_dynamic = config, is_dynamic
        self.value = config.initial if is_dynamic else 1.0
        self.good_steps = self.overflows = 0
        self.is_exhausted = False  # Whether the latest step overflowed at the minimum scale.

    def restore(self, value: float, good_steps: int, overflows: int) -> None:
        """Loads saved values, which may come from a scaler with other settings."""
        if self.is_dynamic:
            power = 2.0 ** math.floor(math.log2(max(value, self._config.minimum)))
            self.value = min(max(power, self._config.minimum), self._config.maximum)
            self.good_steps, self.overflows = good_steps, overflows

    def update(self, overflowed: bool) -> bool:
        """Returns whether the step overflowed at a scale that can still be lowered."""
        config, self.is_exhausted = self._config, False
        if not self.is_dynamic:
            return False
        if overflowed:
            self.good_steps, self.overflows, before = 0, self.overflows + 1, self.value
            if self.overflows >= config.hysteresis:
                self.value = max(before / 2, config.minimum)
                self.is_exhausted = before == config.minimum < config.maximum
            return before > config.minimum
        self.good_steps += 1
        self.overflows *= not config.consecutive
        if self.good_steps > config.delay and (self.good_steps - config.delay) % config.window == 0:
            self.value, self.overflows = min(2 * self.value, config.maximum), 0
        return False
