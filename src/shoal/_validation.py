"""Checks of arguments, whose errors name the argument and what it must be."""

import math
from numbers import Integral, Real

from shoal.errors import ConfigError


def require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    # True equals 1, but `stage=True` and `reproducible=1` are both mistakes.
    if not any(value == c and isinstance(value, bool) == isinstance(c, bool) for c in choices):
        *others, last = map(repr, choices)
        raise ConfigError(f"{name} must be {', '.join(others)} or {last}, not {value!r}.")


def require_integer(name: str, value: object, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")


def require_instance(name: str, value: object, kind: type) -> None:
    if value is not None and not isinstance(value, kind):
        raise ConfigError(f"{name} must be a shoal.{kind.__name__} or None, not {value!r}.")


def require_positive(name: str, value: float) -> None:
    if not is_positive(value) or math.isinf(value):
        raise ConfigError(f"{name} must be a number above 0, not {value!r}.")


def require_rate(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise ConfigError(f"{name} must be a number from 0 to below 1, not {value!r}.")


def is_positive(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and float(value) > 0
