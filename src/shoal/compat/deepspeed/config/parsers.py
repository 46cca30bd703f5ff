"""Parsers for config values. Each accepts the forms that people write, such as "1e3" or "true".

An invalid value raises `ValueError`, whose message says what is expected.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

Parser = Callable[[Any], Any]


def anything(value: Any) -> Any:
    return value


def boolean(value: Any) -> bool:
    words = {"true": True, "false": False, "1": True, "0": False}
    if (word := str(value).strip().lower()) not in words:
        raise ValueError("true or false")
    return words[word]


def number(value: Any) -> float:
    if isinstance(value, Real | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            if math.isfinite(result := float(value)):
                return result
    raise ValueError("a number")


def _number_where(expected: str, is_valid: Callable[[float], bool], cast: type = float) -> Parser:
    def parse(value: Any) -> Any:
        with suppress(ValueError):
            if is_valid(result := number(value)):
                return cast(result)
        raise ValueError(expected)

    return parse


non_negative = _number_where("a number, 0 or more", lambda value: value >= 0)
fraction = _number_where("a number above 0 and below 1", lambda value: 0 < value < 1)


def integer(low: int, high: float = math.inf) -> Parser:
    limits = f", {low} or more" if math.isinf(high) else f" from {low} to {high}"
    return _number_where(f"a whole number{limits}", lambda n: n % 1 == 0 and low <= n <= high, int)


def choice(*words: str) -> Parser:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(" or ".join(f'"{each}"' for each in words))
        return word

    return parse


def string(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a string")
    return str(value).strip()


def text(value: Any) -> str:
    """Unlike a `string`, it may be empty."""
    return string(value) if str(value).strip() else ""


def interval(value: Any) -> Any:
    """A number of steps. Infinity, which Accelerate writes, and 0 both mean never."""
    return math.inf if str(value).lower() in ("inf", "infinity") else integer(0)(value)


def section(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a section, in braces")
    return value


def sizes(value: Any) -> list[int]:
    with suppress(ValueError):
        if isinstance(value, list) and value:
            return list(map(integer(1), value))
    raise ValueError("a list of whole numbers, each 1 or more")


def dtype(value: Any) -> str:
    names = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32"}
    word = str(value).strip().lower().removeprefix("torch.")
    return str(choice("fp16", "bf16", "fp32")(names.get(word, word)))
