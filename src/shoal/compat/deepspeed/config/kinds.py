"""The kinds of a config's values. Each takes a value as people write it, and returns it clean.

One that does not fit raises `ValueError`, with what would.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from numbers import Real
from typing import Any

Kind = Callable[[Any], Any]


def anything(value: Any) -> Any:
    return value


def flag(value: Any) -> bool:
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


def amount(value: Any) -> float:
    with suppress(ValueError):
        if (result := number(value)) >= 0:
            return result
    raise ValueError("a number, 0 or more")


def fraction(value: Any) -> float:
    with suppress(ValueError):
        if 0 < (result := number(value)) < 1:
            return result
    raise ValueError("a number above 0 and below 1")


def whole(least: int, most: float = math.inf) -> Kind:
    def read(value: Any) -> int:
        with suppress(ValueError):
            if (result := number(value)).is_integer() and least <= result <= most:
                return int(result)
        limits = f", {least} or more" if math.isinf(most) else f" from {least} to {most}"
        raise ValueError(f"a whole number{limits}")

    return read


def choice(*words: str) -> Kind:
    def read(value: Any) -> str:
        if (word := str(value).strip().lower()) not in words:
            raise ValueError(" or ".join(f'"{each}"' for each in words))
        return word

    return read


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError("a string")
    return str(value).strip()


def section(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError("a section, in braces")
    return value


def sizes(value: Any) -> list[int]:
    with suppress(ValueError):
        if isinstance(value, list) and value:
            return list(map(whole(1), value))
    raise ValueError("a list of whole numbers, each 1 or more")


def dtype(value: Any) -> str:
    names = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32"}
    word = str(value).strip().lower().removeprefix("torch.")
    result: str = choice("fp16", "bf16", "fp32")(names.get(word, word))
    return result
