"""DeepSpeed's learning-rate schedulers, with the same arguments, values and state dicts.

A schedule is a function of `last_batch_iteration`, which is -1 until the first `step`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from numbers import Real

from torch import Tensor
from torch.optim import Optimizer

from shoal._validation import require_choice, require_integer
from shoal.errors import ConfigError

PerGroup = float | Sequence[float]


class Schedule(ABC):
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        require_integer("last_batch_iteration", last_batch_iteration, least=-1)
        self.optimizer, self.last_batch_iteration = optimizer, last_batch_iteration

    @abstractmethod
    def get_lr(self) -> list[float]:
        """Returns the learning rate that the schedule now gives each parameter group."""

    def get_last_lr(self) -> list[float]:
        """Returns the learning rate that each parameter group has."""
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Advances by one step, or to `last_batch_iteration`. `Engine.step` calls it."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.last_batch_iteration = state["last_batch_iteration"]

    def _apply_if_new(self) -> None:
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

    def _warmup_factor(self) -> float:
        """Rises from 0 to 1 during the warm-up."""
        done = min(max(self.last_batch_iteration, 0), self.warmup_num_steps)
        if self.warmup_type == "linear" or done == self.warmup_num_steps:
            return done / self.warmup_num_steps
        return math.log(done + 1) * (1 / math.log(self.warmup_num_steps))


class WarmupLR(_Warmup):
    """Warm-up to a constant learning rate, with DeepSpeed's arguments and values.

    As in DeepSpeed, the first two updates get the lowest rate.

    Args:
        optimizer: The optimizer to schedule.
        warmup_min_lr: The initial rate, or a list with one for each parameter group.
        warmup_max_lr: The final rate, or such a list. `None` takes the optimizer's own rates.
        warmup_num_steps: The length of the warm-up.
        warmup_type: `"log"` for a logarithmic warm-up, or `"linear"`.
        last_batch_iteration: The index of the last step taken, or -1 for a new run.
    """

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
        self._apply_if_new()

    def get_lr(self) -> list[float]:
        return _lerp(self.min_lrs, self.max_lrs, self._warmup_factor())


class WarmupDecayLR(WarmupLR):
    """Warm-up and then linear decay, with DeepSpeed's arguments and values.

    The warm-up and its arguments are those of `WarmupLR`. The rate is back at `warmup_min_lr` after
    `total_num_steps`, which includes the warm-up.
    """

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
        return _lerp(self.min_lrs, self.max_lrs, left / length)


class WarmupCosineLR(_Warmup):
    """Warm-up and then cosine decay, with DeepSpeed's arguments and values.

    The peak is the optimizer's own rate. As in DeepSpeed, the first two updates get the lowest.

    Args:
        optimizer: The optimizer to schedule.
        total_num_steps: The step at which the decay ends, counting the warm-up.
        warmup_min_ratio: The initial rate, as a fraction of the peak.
        warmup_num_steps: The length of the warm-up.
        cos_min_ratio: The final rate, as a fraction of the peak.
        warmup_type: `"log"` for a logarithmic warm-up, or `"linear"`.
        last_batch_iteration: The index of the last step taken, or -1 for a new run.
    """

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
        self._apply_if_new()

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < 0:
            return [0.0] * len(self._peaks)
        floor, factor = self.warmup_min_ratio, self._warmup_factor()
        if (beyond := self.last_batch_iteration + 1 - self.warmup_num_steps) > 0:
            progress = min(beyond / max(self.total_num_steps - self.warmup_num_steps, 1), 1)
            floor, factor = self.cos_min_ratio, (1 + math.cos(math.pi * progress)) / 2
        return [peak * (floor + (1 - floor) * factor) for peak in self._peaks]


class LRRangeTest(Schedule):
    """A learning-rate range test, with DeepSpeed's arguments and values.

    The rate grows without bound, to find the highest at which training is stable.

    Args:
        optimizer: The optimizer to schedule.
        lr_range_test_min_lr: The initial rate, or a list with one for each parameter group.
        lr_range_test_step_size: The steps in one interval.
        lr_range_test_step_rate: The growth per interval, as a multiple of the initial rate.
        lr_range_test_staircase: Whether the rate grows only at the end of each interval.
        last_batch_iteration: The index of the last step taken, or -1 for a new run.
    """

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
        self._apply_if_new()

    def get_lr(self) -> list[float]:
        intervals = (self.last_batch_iteration + 1) / self.step_size
        growth = 1 + self.step_rate * (math.floor(intervals) if self.staircase else intervals)
        return [rate * growth for rate in self.min_lr]


class OneCycle(Schedule):
    """The 1cycle policy, with DeepSpeed's arguments and values.

    The learning rate rises and falls once, and then decays. Each bound may be a list, with a value
    for each parameter group.

    Args:
        optimizer: The optimizer to schedule.
        cycle_min_lr: The rate at both ends of the cycle.
        cycle_max_lr: The peak rate.
        decay_lr_rate: After the cycle, the rate is divided by 1 + this × the intervals passed.
        cycle_first_step_size: The steps of the rise.
        cycle_second_step_size: The steps of the fall. The default is those of the rise.
        cycle_first_stair_count: The number of stairs in the rise, or 0 for a straight line.
        cycle_second_stair_count: The same for the fall. The default is that of the rise.
        decay_step_size: The steps in one interval of the decay, or 0 for no decay.
        cycle_momentum: Whether Adam's first beta moves opposite to the rate. This also sets the
            second beta to 0.99.
        cycle_min_mom: The first beta at the peak rate.
        cycle_max_mom: The first beta at both ends of the cycle.
        decay_mom_rate: After the cycle, the first beta grows by this fraction in each interval.
        last_batch_iteration: The index of the last step taken, or -1 for a new run.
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
        self._phase_steps = _per_phase("step_size", cycle_first_step_size, cycle_second_step_size)
        self._stairs = _per_phase("stair_count", cycle_first_stair_count, cycle_second_stair_count)
        if not self._phase_steps[0]:
            raise ConfigError("cycle_first_step_size must be above 0.")
        self.decay_step_size = _number("decay_step_size", decay_step_size)
        self.decay_lr_rate = _number("decay_lr_rate", decay_lr_rate)
        self.decay_mom_rate = _number("decay_mom_rate", decay_mom_rate)
        self.cycle_momentum = cycle_momentum and "betas" in optimizer.defaults
        self._apply_if_new()

    def get_lr(self) -> list[float]:
        if (intervals := self._decay_intervals()) is None:
            return _lerp(self.min_lrs, self.max_lrs, self._cycle_factor())
        return [rate / (1 + self.decay_lr_rate * intervals) for rate in self.min_lrs]

    def get_mom(self) -> list[tuple[float, float]] | None:
        """Returns each parameter group's betas, or `None` without `cycle_momentum`."""
        if self.last_batch_iteration < 0:
            beta1s = self._min_moms
        elif (intervals := self._decay_intervals()) is None:
            beta1s = _lerp(self._max_moms, self._min_moms, self._cycle_factor())
        else:
            beta1s = [beta * (1 + self.decay_mom_rate * intervals) for beta in self._max_moms]
        return [(beta, 0.99) for beta in beta1s] if self.cycle_momentum else None

    def _apply(self) -> None:
        super()._apply()
        for group, betas in zip(self.optimizer.param_groups, self.get_mom() or (), strict=False):
            group["betas"] = betas

    def _cycle_factor(self) -> float:
        """Rises from 0 to 1 in the first phase, and falls to 0 in the second."""
        at = (self.last_batch_iteration + 1) % sum(self._phase_steps)
        phase = int(at > self._phase_steps[0])
        distance, stairs = sum(self._phase_steps) - at if phase else at, self._stairs[phase]
        if stairs:
            return math.floor(distance * stairs / self._phase_steps[phase]) / stairs
        return distance / self._phase_steps[phase]

    def _decay_intervals(self) -> float | None:
        if (beyond := self.last_batch_iteration - sum(self._phase_steps)) < 0:
            return None
        return (beyond + 1) / self.decay_step_size if self.decay_step_size else 0.0


def _per_phase(what: str, first: float, second: float | None) -> tuple[float, float]:
    rising = _number(f"cycle_first_{what}", first)
    return rising, rising if second is None else _number(f"cycle_second_{what}", second)


def _lerp(starts: Sequence[float], ends: Sequence[float], fraction: float) -> list[float]:
    return [start + (end - start) * fraction for start, end in zip(starts, ends, strict=True)]


def _number(name: str, value: object) -> float:
    is_number = isinstance(value, Real | Tensor) and not isinstance(value, bool)
    if not is_number or not 0 <= (number := float(value)) < math.inf:  # type: ignore[arg-type]
        raise ConfigError(f"{name} must be a number, 0 or more, not {value!r}.")
    return number
