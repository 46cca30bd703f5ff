"""DeepSpeed's learning-rate schedules, with its arguments, its values and its saved state.

A schedule is a function of `last_batch_iteration`, which is -1 until the first `step`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real

from torch import Tensor
from torch.optim import Optimizer

from shoal.config import require_choice, require_integer
from shoal.errors import ConfigError

PerGroup = float | Sequence[float]


class Schedule(ABC):
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        require_integer("last_batch_iteration", last_batch_iteration, least=-1)
        self.optimizer, self.last_batch_iteration = optimizer, last_batch_iteration

    @abstractmethod
    def get_lr(self) -> list[float]:
        """What the schedule gives each group now."""

    def get_last_lr(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        following = self.last_batch_iteration + 1
        self.last_batch_iteration = (
            following if last_batch_iteration is None else last_batch_iteration
        )
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.last_batch_iteration = state["last_batch_iteration"]

    def _begin(self) -> None:
        if self.last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate

    def _per_group(self, name: str, value: PerGroup) -> list[float]:
        count = len(self.optimizer.param_groups)
        values = list(value) if isinstance(value, list | tuple) else [value] * count
        if len(values) != count:
            raise ConfigError(
                f"{name} must be one number, or one for each of the {count} parameter groups, "
                f"not {value!r}."
            )
        return [_number(name, each) for each in values]


class _Warmup(Schedule):
    def __init__(self, optimizer: Optimizer, steps: int, kind: str, iteration: int) -> None:
        super().__init__(optimizer, iteration)
        require_integer("warmup_num_steps", steps, least=1)
        require_choice("warmup_type", kind, ("log", "linear"))
        self.warmup_num_steps, self.warmup_type = max(2, steps), kind

    def _warmth(self) -> float:
        """From 0 to 1."""
        done = min(max(self.last_batch_iteration, 0), self.warmup_num_steps)
        if self.warmup_type == "linear" or done == self.warmup_num_steps:
            return done / self.warmup_num_steps
        return math.log(done + 1) * (1 / math.log(self.warmup_num_steps))


class WarmupLR(_Warmup):
    """Rises to `warmup_max_lr`, or else to the optimizer's own rate, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        peaks = self.get_last_lr() if warmup_max_lr is None else warmup_max_lr
        self.min_lrs = self._per_group("warmup_min_lr", warmup_min_lr)
        self.max_lrs = self._per_group("warmup_max_lr", peaks)
        self._begin()

    def get_lr(self) -> list[float]:
        return _between(self.min_lrs, self.max_lrs, self._warmth())


class WarmupDecayLR(WarmupLR):
    """Rises to `warmup_max_lr`, and falls in a line to `warmup_min_lr` again."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: PerGroup = 0.0,
        warmup_max_lr: PerGroup | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        warmup = warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self.warmup_num_steps:
            return super().get_lr()
        left = max(self.total_num_steps - self.last_batch_iteration, 0)
        length = max(self.total_num_steps - self.warmup_num_steps, 1)
        return _between(self.min_lrs, self.max_lrs, left / length)


class WarmupCosineLR(_Warmup):
    """Rises to the optimizer's own rate, and falls along a cosine. The ratios are to that rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)
        self.total_num_steps = _number("total_num_steps", total_num_steps)
        self.warmup_min_ratio = _number("warmup_min_ratio", warmup_min_ratio)
        self.cos_min_ratio = _number("cos_min_ratio", cos_min_ratio)
        self._peaks = self.get_last_lr()
        self._begin()

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < 0:
            return [0.0] * len(self._peaks)
        floor, height = self.warmup_min_ratio, self._warmth()
        if (beyond := self.last_batch_iteration + 1 - self.warmup_num_steps) > 0:
            progress = min(beyond / max(self.total_num_steps - self.warmup_num_steps, 1), 1)
            floor, height = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return [peak * (floor + (1 - floor) * height) for peak in self._peaks]


class LRRangeTest(Schedule):
    """Grows without end, to find the highest rate that a model bears."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: PerGroup = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        require_integer("lr_range_test_step_size", lr_range_test_step_size, least=1)
        self.min_lr = self._per_group("lr_range_test_min_lr", lr_range_test_min_lr)
        self.step_size, self.staircase = lr_range_test_step_size, lr_range_test_staircase
        self.step_rate = _number("lr_range_test_step_rate", lr_range_test_step_rate)
        self._begin()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * growth for rate in self.min_lr]


class OneCycle(Schedule):
    """The rate rises and falls once while Adam's first beta does the opposite, and then decays.

    With `cycle_momentum`, it also sets the second beta to 0.99.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: PerGroup,
        cycle_max_lr: PerGroup,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: PerGroup = 0.8,
        cycle_max_mom: PerGroup = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__(optimizer, last_batch_iteration)
        self.min_lrs = self._per_group("cycle_min_lr", cycle_min_lr)
        self.max_lrs = self._per_group("cycle_max_lr", cycle_max_lr)
        self._min_moms = self._per_group("cycle_min_mom", cycle_min_mom)
        self._max_moms = self._per_group("cycle_max_mom", cycle_max_mom)
        self._legs = _both_legs("step_size", cycle_first_step_size, cycle_second_step_size)
        self._stairs = _both_legs("stair_count", cycle_first_stair_count, cycle_second_stair_count)
        if not self._legs[0]:
            raise ConfigError("cycle_first_step_size must be above 0.")
        self.decay_step_size = _number("decay_step_size", decay_step_size)
        self.decay_lr_rate = _number("decay_lr_rate", decay_lr_rate)
        self.decay_mom_rate = _number("decay_mom_rate", decay_mom_rate)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self._begin()

    def get_lr(self) -> list[float]:
        if (intervals := self._decay_intervals()) is None:
            return _between(self.min_lrs, self.max_lrs, self._height())
        return [rate / (1 + self.decay_lr_rate * intervals) for rate in self.min_lrs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        if self.last_batch_iteration < 0:
            firsts = self._min_moms
        elif (intervals := self._decay_intervals()) is None:
            firsts = _between(self._max_moms, self._min_moms, self._height())
        else:
            firsts = [beta * (1 + self.decay_mom_rate * intervals) for beta in self._max_moms]
        return [(beta, 0.99) for beta in firsts] if self.cycle_momentum else None

    def _apply(self) -> None:
        super()._apply()
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas

    def _height(self) -> float:
        """From 0 up to 1, and down again."""
        at = (self.last_batch_iteration + 1) % sum(self._legs)
        leg = int(at > self._legs[0])
        from_foot, stairs = sum(self._legs) - at if leg else at, self._stairs[leg]
        if stairs:
            return math.floor(from_foot * stairs / self._legs[leg]) / stairs
        return from_foot / self._legs[leg]

    def _decay_intervals(self) -> float | None:
        if (beyond := self.last_batch_iteration - sum(self._legs)) < 0:
            return None
        return (beyond + 1) / self.decay_step_size if self.decay_step_size else 0.0


def _both_legs(what: str, first: float, second: float | None) -> tuple[float, float]:
    rising = _number(f"cycle_first_{what}", first)
    return rising, rising if second is None else _number(f"cycle_second_{what}", second)


def _between(starts: Sequence[float], ends: Sequence[float], share: float) -> list[float]:
    return [start + (end - start) * share for start, end in zip(starts, ends, strict=True)]


def _number(name: str, value: object) -> float:
    is_number = isinstance(value, Real | Tensor) and not isinstance(value, bool)
    if not is_number or not 0 <= (number := float(value)) < math.inf:  # type: ignore[arg-type]
        raise ConfigError(f"{name} must be a number, 0 or more, not {value!r}.")
    return number
