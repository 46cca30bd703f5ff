"""Loads the user's reward functions, and calls them as TRL does."""

import asyncio
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError, describe_error

if TYPE_CHECKING:
    from shoal.recipes.objectives.rollouts import Rollout

_GIVEN = ("prompts", "completions", "completion_ids")


def split_name(spec: str) -> tuple[Path, str]:
    """`FILE.py:FUNCTION`. Without a name, the function is `reward`."""
    path, _, name = spec.rpartition(":")
    return (Path(path), name) if path and name.isidentifier() else (Path(spec), "reward")


def digest_rewards(specs: Sequence[str]) -> str:
    parts = (name.encode() + path.read_bytes() for path, name in map(split_name, specs))
    return xxhash.xxh3_64_hexdigest(b"".join(parts))


class Rewards:
    def __init__(self, specs: Sequence[str], tokenizer: Any) -> None:
        self._tokenizer, self._functions = tokenizer, dict[str, Callable[..., Any]]()
        self._loop = (
            asyncio.Runner()
        )  # One for all calls, as a function may keep a client or a lock.
        modules: dict[Path, Any] = {}
        for spec, (path, name) in zip(specs, map(split_name, specs), strict=True):
            module = modules[path] = modules.get(path) or _import(path, len(modules))
            if not callable(function := getattr(module, name, None)):
                own = (n for n, f in vars(module).items() if inspect.isfunction(f))
                raise ConfigError(
                    f"{path} has no function {name!r}. It has {describe_names(own, 8) or 'none'}. "
                    f"Name one, as in --reward {path}:NAME."
                )
            self._functions[spec] = function

    def check(self, columns: Iterable[str]) -> None:
        """That each function can be called with these columns of the data."""
        given = dict.fromkeys([*_GIVEN, *columns])
        for spec, function in self._functions.items():
            try:
                inspect.signature(function).bind(**_taken_by(function, given))
            except TypeError as error:
                raise ConfigError(
                    f"--reward {spec} cannot be called: {error}. It is given, by name, "
                    f"{describe_names(given, 20)}."
                ) from None

    def score(self, rollouts: Sequence["Rollout"]) -> list[float]:
        """The sum of the functions' rewards. One that gives None does not judge that row."""
        arguments = self._make_arguments(rollouts)
        by_function = []
        for spec, function in self._functions.items():
            result = function(**_taken_by(function, arguments))
            result = self._loop.run(result) if inspect.iscoroutine(result) else result
            by_function.append(_checked(spec, result, rollouts))
        totals = []
        for rollout, scores in zip(rollouts, zip(*by_function, strict=True), strict=True):
            if all(score is None for score in scores):
                raise ConfigError(
                    f"No --reward gave a number for a completion of {rollout.sample.origin}."
                )
            totals.append(float(sum(score for score in scores if score is not None)))
        return totals

    def _make_arguments(self, rollouts: Sequence["Rollout"]) -> dict[str, list[Any]]:
        records = [each.sample.record for each in rollouts]
        tokens = [each.completion.tolist() for each in rollouts]
        texts = self._tokenizer.batch_decode(tokens, skip_special_tokens=True)
        completions = [
            text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
            for record, text in zip(records, texts, strict=True)
        ]
        # A row need not have every column, and a function still gets each that it asks for.
        asked = (name for f in self._functions.values() for name in _needed_by(f))
        names = dict.fromkeys([*asked, *(name for each in records for name in each["columns"])])
        columns = {name: [each["columns"].get(name) for each in records] for name in names}
        prompts = [record["prompt"] for record in records]
        return columns | dict(zip(_GIVEN, (prompts, completions, tokens), strict=True))


def _import(path: Path, number: int) -> Any:
    spec = importlib.util.spec_from_file_location(f"shoal_reward_{number}", path)
    if not (path.is_file() and spec and spec.loader):
        raise ConfigError(f"--reward {path} is not a Python file. Give FILE.py or FILE.py:NAME.")
    sys.path.append(str(path.absolute().parent))  # It may import the files beside it.
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"--reward {path} fails as it loads: {describe_error(error)}") from None
    return module


def _needed_by(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [each.name for each in named if each.default is each.empty]


def _taken_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _checked(spec: str, result: Any, rollouts: Sequence["Rollout"]) -> list[Any]:
    scores = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(scores, list | tuple) or len(scores) != len(rollouts):
        raise ConfigError(
            f"--reward {spec} must return a list with a number for each of its {len(rollouts)} "
            f"completions, and it returned {repr(result)[:80]}."
        )
    scores = [each.item() if getattr(each, "ndim", None) == 0 else each for each in scores]
    for score, rollout in zip(scores, rollouts, strict=True):
        if score is not None and not (isinstance(score, Real) and math.isfinite(score)):
            raise ConfigError(
                f"--reward {spec} gave {repr(score)[:80]} for a completion of "
                f"{rollout.sample.origin}. A reward is a finite number, or None."
            )
    return scores
