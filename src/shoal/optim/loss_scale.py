"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class ScaleRules:
    first: float = 2.0**16
    least: float = 1.0
    most: float = 2.0**32
    window: int = 1000  # It doubles after each run of this many good steps,
    delay: int = 0  # not counting this many after an overflow.
    hysteresis: int = 1  # It is halved from this overflow on, counted since it last doubled
    in_a_row: bool = False  # or, with this, since the last good step.


USUAL_RULES = ScaleRules()


class LossScale:
    """As a power of two, it can be divided out again exactly. Without fp16 it stays at 1."""

    def __init__(self, is_dynamic: bool) -> None:
        self.follow(USUAL_RULES, is_dynamic)

    def follow(self, rules: ScaleRules, is_dynamic: bool) -> None:
        self._rules, self.is_dynamic = rules, is_dynamic
        self.value = rules.first if is_dynamic else 1.0
        self.good_steps = self.overflows = 0
        self.is_exhausted = (
            False  # The latest step overflowed, though it had come all the way down.
        )

    def restore(self, value: float, good_steps: int, overflows: int) -> None:
        """They may come from a scaler with other rules."""
        if self.is_dynamic:
            power = 2.0 ** math.floor(math.log2(max(value, self._rules.least)))
            self.value = min(max(power, self._rules.least), self._rules.most)
            self.good_steps, self.overflows = good_steps, overflows

    def update(self, overflowed: bool) -> bool:
        """Returns whether the step overflowed, and a lower scale may yet mend that."""
        rules, self.is_exhausted = self._rules, False
        if not self.is_dynamic:
            return False
        if overflowed:
            self.good_steps, self.overflows, before = 0, self.overflows + 1, self.value
            if self.overflows >= rules.hysteresis:
                self.value = max(before / 2, rules.least)
                self.is_exhausted = before == rules.least < rules.most
            return before > rules.least
        self.good_steps += 1
        self.overflows *= not rules.in_a_row
        if self.good_steps > rules.delay and (self.good_steps - rules.delay) % rules.window == 0:
            self.value, self.overflows = min(2 * self.value, rules.most), 0
        return False
