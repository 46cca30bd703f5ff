"""Distinguishes a misspelt or misplaced DeepSpeed key from a script's own key."""

import difflib
import functools
import re
from collections.abc import Collection, Iterator
from typing import Any

from shoal.compat.deepspeed.config import keys
from shoal.compat.deepspeed.config.keys import KEYS

_KNOWN = [*KEYS, *sorted(keys.SECTIONS), *keys.ALIASES, *keys.SWITCHES]
_ARGUMENTS = {
    "optimizer": "lr betas eps weight_decay momentum",
    "scheduler": "warmup_min_lr warmup_max_lr warmup_num_steps warmup_type total_num_steps",
}
_SYNONYMS = {"float16": "fp16", "zero": keys.ZERO, f"{keys.ZERO}.offload": keys.OFFLOAD_OPTIMIZER}
_SYNONYMS["micro_batch_size"] = keys.MICRO
_FILLER_STEMS = {"max", "norm", "num", "val", "valu"}  # As stems.
# At the top of a config, scripts use these for settings of their own.
_COMMON = {"device", "dtype", "type", "version", "params", "pin_memory", "model_parallel_size"}
_COMMON |= {"partition", "use_reentrant"}


def find_intended(key: str, given: Collection[str]) -> str | None:
    """The key that an unknown one was meant to be, if any. `given` has the config's known keys."""
    section, _, name = key.rpartition(".")
    if key.lower() in _SYNONYMS or key in _COMMON:
        return _SYNONYMS.get(key.lower())
    prefix = f"{section}." if section else ""
    below = {known: known.removeprefix(prefix) for known in _KNOWN if known.startswith(prefix)}
    if near := _nearest(name, below):
        return near
    for known, spelling in below.items():  # Weaker evidence, so the key must be absent.
        is_applied = known in keys.SECTIONS or isinstance(KEYS.get(known), keys.Applied)
        is_like = _abbreviates(name, spelling) or _stems(key) == _stems(known)
        if is_applied and is_like and not _is_given(known, given):
            return known
    arguments = [
        f"{owner}.params.{argument}"
        for owner, names in _ARGUMENTS.items()
        for argument in names.split()
        if _is_given(owner, given) and f"{owner}.params.{argument}" not in given
    ]
    elsewhere = sorted(_KNOWN + arguments, key=lambda known: known.count("."))
    elsewhere.sort(key=lambda known: not _is_given(known.partition(".")[0], given))
    if section in _ARGUMENTS:
        elsewhere = [known for known in elsewhere if "." not in known]
    names = {known: known.rpartition(".")[2] for known in elsewhere}
    moved = _nearest(name, names, limit=None if len(name) >= 8 else 0)
    return moved or (f"{section}.params.{name}" if section in _ARGUMENTS else None)


def find_in_section(key: str, value: Any, given: Collection[str]) -> Iterator[tuple[str, str]]:
    """Yields (name, intended key) for mistakes inside a section whose keys Shoal does not list."""
    has_switch = isinstance(KEYS.get(key), keys.Unsupported)
    for name, inner in value.items() if isinstance(value, dict) else ():
        is_applied = name in keys.SECTIONS or isinstance(KEYS.get(name), keys.Applied)
        if has_switch and name != "enabled" and _nearest(name, {"enabled": "enabled"}):
            yield name, f"{key}.enabled"
        elif is_applied and inner is not None and not _is_given(name, given):
            yield name, name


def _is_given(key: str, given: Collection[str]) -> bool:
    return any(each == key or each.startswith(f"{key}.") for each in given)


def _nearest(name: str, spellings: dict[str, str], limit: int | None = None) -> str | None:
    """The first key that is the fewest typos away. The default limit grows with length."""
    near, written = {}, "".join(_words(name))
    for key, spelling in spellings.items():
        correct = "".join(_words(spelling))
        allowed = sum(len(correct) >= length for length in (4, 8, 20)) if limit is None else limit
        if len(set(written) - set(correct)) > allowed or abs(len(written) - len(correct)) > allowed:
            continue
        if (typos := _count_typos(written, correct)) <= allowed:
            near[key] = typos
    return min(near, key=near.__getitem__, default=None)


def _count_typos(written: str, correct: str) -> int:
    changes = difflib.SequenceMatcher(None, written, correct, autojunk=False).get_opcodes()
    count = sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal")
    return 1 if count == 2 and sorted(written) == sorted(correct) else count  # A swap is one.


def _abbreviates(name: str, spelling: str) -> bool:
    """Whether it has most of the words, in order, each whole or cut to three letters or more."""
    short, whole = _words(name), _words(spelling)
    rest = iter(whole)
    return 2 * len(short) > len(whole) and all(
        any(word == each or (len(word) >= 3 and each.startswith(word)) for each in rest)
        for word in short
    )


def _stems(key: str) -> set[str]:
    """Its words without their endings, so that `gradient_clip_val` has those of the real key."""
    return {word[:4] for word in _words(key.replace("per_device", "per_gpu"))} - _FILLER_STEMS


@functools.lru_cache(1024)
def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
