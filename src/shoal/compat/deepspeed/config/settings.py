"""A config's values, checked and under their present names, with a verdict on each key."""

import difflib
import enum
import functools
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shoal.compat.deepspeed.config import keys, kinds, misspellings
from shoal.compat.deepspeed.config.keys import KEYS, OFFLOAD_OPTIMIZER, OFFLOAD_WEIGHTS, STAGE
from shoal.compat.deepspeed.config.reader import is_comment, read_config
from shoal.errors import ConfigError

AUTO = "auto"
GUIDE = "See docs/deepspeed.md in Shoal's source."


class Verdict(enum.Enum):
    APPLIED = "applied"
    AUTO = "filled in later"
    IDLE = "no effect"
    UNKNOWN = "unknown"
    REFUSED = "REFUSED"


@dataclass
class Entry:
    written: str  # The key as the config has it.
    value: Any
    verdict: Verdict
    note: str


class Settings:
    """Making one raises if a value is invalid, but not yet if a key is refused."""

    def __init__(self, source: Any) -> None:
        self.contents, self.origin = read_config(source)
        self.entries: dict[str, Entry] = {}
        self.built: set[str] = set()  # The sections that something has been made from.
        self._read_section(self.contents, "", "")
        self._refuse_near_misses()

    def __getitem__(self, key: str) -> Any:
        """The default if the config leaves the key open."""
        known = KEYS.get(key)
        return self.entries[key].value if self.gives(key) else getattr(known, "default", None)

    def gives(self, key: str) -> bool:
        return key in self.entries and self.entries[key].verdict is not Verdict.AUTO

    def is_auto(self, key: str) -> bool:
        return key in self.entries and not self.gives(key)

    def within(self, section: str) -> list[str]:
        return [key for key in self.entries if key.startswith(f"{section}.")]

    @property
    def precision(self) -> Any:
        return next((name for name in ("fp16", "bf16") if self[f"{name}.enabled"]), "auto")

    @property
    def replica_size(self) -> int:
        """The ranks that get the same samples."""
        return int((self[keys.TENSOR] or 1) * (self[keys.SEQUENCE] or 1))

    def as_dict(self) -> dict[str, Any]:
        """A config of the keys that count, with what has been filled in."""
        contents: dict[str, Any] = {}
        for key, entry in self.entries.items():
            if entry.verdict in (Verdict.APPLIED, Verdict.AUTO):
                *sections, name = key.split(".")
                inner = functools.reduce(
                    lambda at, part: at.setdefault(part, {}), sections, contents
                )
                inner[name] = entry.value
        return contents

    def error(self, key: str, problem: str) -> ConfigError:
        written = self.entries[key].written if key in self.entries else key
        return ConfigError(f"{self.origin}: {written} {problem}")

    def clean(self, key: str, kind: kinds.Kind, value: Any) -> Any:
        try:
            return kind(value)
        except ValueError as wanted:
            raise self.error(key, f"must be {wanted}, not {show(value)}.") from None

    def set(self, key: str, value: Any, note: str = "") -> None:
        """Gives a key the value that the caller has for it."""
        known = KEYS.get(key)
        entry = self.entries.setdefault(key, Entry(key, value, Verdict.APPLIED, note))
        entry.value = (
            self.clean(key, known.kind, value) if isinstance(known, keys.Applied) else value
        )
        entry.verdict, entry.note = Verdict.APPLIED, note

    def fill(self, values: Mapping[str, tuple[Any, str]], binding: Iterable[str] = ()) -> None:
        """`values` have the names of the caller's options. Those of `binding` must not differ."""
        conflicts = [
            f"  {self.entries[key].written} is {show(self[key])}, and {values[key][1]} is "
            f"{show(values[key][0])}"
            for key in binding
            if self.gives(key) and not _are_alike(self[key], values[key][0])
        ]
        if conflicts:
            raise ConfigError(
                f"{self.origin} disagrees with the other settings:\n" + "\n".join(conflicts) + "\n"
                'Make them equal, or write "auto" in the config.'
            )
        for key, (value, option) in values.items():
            if self.is_auto(key):
                self.set(key, value, f"from {option}")

    def leave_open(self, key: str) -> None:
        """As if it were "auto"."""
        self.entries[key] = Entry(key, AUTO, Verdict.AUTO, "")

    def set_aside(self, names: Iterable[str], reason: str) -> None:
        """Marks keys that something else makes idle."""
        for entry in (self.entries[key] for key in names if key in self.entries):
            if entry.verdict is Verdict.APPLIED:
                entry.verdict, entry.note = Verdict.IDLE, reason

    def drop(self, section: str, reason: str) -> None:
        """Like `set_aside`, for a whole section that need not even be valid."""
        if dropped := [self.entries.pop(key) for key in self.within(section)]:
            self.entries[section] = Entry(section, f"{len(dropped)} keys", Verdict.IDLE, reason)

    def check(self, on_gpu: bool) -> None:
        """Refuses what cannot run, and sets aside what the other keys make idle."""
        if refused := [e for e in self.entries.values() if e.verdict is Verdict.REFUSED]:
            lines = (f"{entry.written} {entry.note}" for entry in refused)
            raise ConfigError(f"{self.origin}: {'; '.join(lines)}. {GUIDE}")
        modes = [m for m in ("fp16", "bf16", "torch_autocast") if self[f"{m}.enabled"]]
        if modes[:2] == ["fp16", "bf16"]:
            raise self.error("fp16.enabled", "and bf16.enabled are both true. Choose one.")
        for name in ("fp16", "torch_autocast", "elasticity"):
            switch = f"{name}.enabled"
            scales = name == "fp16" and "torch_autocast" in modes
            if not (self[switch] or self.is_auto(switch) or scales):
                self.set_aside(set(self.within(name)) - {switch}, f"{switch} is false")
        if self["fp16.loss_scale"]:
            own = {f"fp16.{name}" for name in ("enabled", "auto_cast", "loss_scale")}
            self.set_aside(set(self.within("fp16")) - own, "the loss scale is fixed")
        self._check_offload(on_gpu)

    def report(self) -> None:
        """Warns, once for all, of the keys that are not applied."""
        idle = defaultdict(list)
        for entry in self.entries.values():
            if entry.verdict is Verdict.IDLE:
                idle[entry.note].append(entry.written)
            elif entry.verdict is Verdict.UNKNOWN:
                warnings.warn(f"{self.origin}: {entry.written} {entry.note}.", stacklevel=3)
        if idle:
            lines = (f"\n  {', '.join(names)}: {reason}" for reason, names in idle.items())
            warnings.warn(
                f"These keys of {self.origin} have no effect:{''.join(lines)}", stacklevel=3
            )

    def _check_offload(self, on_gpu: bool) -> None:
        optimizer, weights = f"{OFFLOAD_OPTIMIZER}.device", f"{OFFLOAD_WEIGHTS}.device"
        folder = f"{OFFLOAD_OPTIMIZER}.nvme_path"
        if self[optimizer] == "nvme" and not self[folder]:
            raise self.error(optimizer, 'is "nvme", which needs an nvme_path beside it.')
        if self[optimizer] != "nvme":
            self.set_aside([folder], 'the device is not "nvme"')
        if self[weights] != "none" and self[STAGE] != 3 and not self.is_auto(STAGE):
            self.set_aside([weights], "weights are offloaded only in stage 3")
        to_host = [weights] * (self[weights] != "none") + [optimizer] * (self[optimizer] == "cpu")
        self.set_aside([] if on_gpu else to_host, "there is no GPU to offload from")

    def _read_section(self, section: dict[str, Any], prefix: str, as_written: str) -> None:
        for name, value in section.items():
            key, written = prefix + name, as_written + name
            key = keys.ALIASES.get(key, key)
            if is_comment(name) or (value is None and prefix[:-1] not in keys.ARGUMENTS):
                continue
            if key in keys.SWITCHES and not (key in keys.SECTIONS and isinstance(value, dict)):
                if self.clean(written, kinds.flag, value):
                    self._add(keys.SWITCHES[key][0], written, keys.SWITCHES[key][1])
                else:
                    self.entries[key] = Entry(written, False, Verdict.IDLE, "it is off")
            elif key in keys.SECTIONS:
                inner = self.clean(written, kinds.section, value)
                self._read_section(inner, f"{key}.", f"{written}.")
            else:
                self._add(key, written, value)

    def _add(self, key: str, written: str, value: Any) -> None:
        known, is_auto = KEYS.get(key), _is_auto(value)
        if key in self.entries:
            if not isinstance(known, keys.Idle):
                raise self.error(key, f"is given twice, the second time as {written}. Remove one.")
            key = f"{written} again"
        if isinstance(known, keys.Idle):
            value = value if is_auto else self.clean(written, known.kind, value)
            verdict, note = Verdict.IDLE, known.reason
        elif isinstance(known, keys.Lacking):
            self._check_zenflow(key, value)
            verdict, note = Verdict.REFUSED, f"needs {known.feature}, which Shoal lacks"
            if is_auto or known.is_off(value):
                verdict, note = Verdict.IDLE, "it is off"
        elif is_auto and known and key.partition(".")[0] in keys.NEVER_AUTO:
            raise self.error(written, 'is "auto", and nothing fills that in. Write its value.')
        elif known or key.rpartition(".")[0] in keys.ARGUMENTS:
            verdict, note = (
                Verdict.AUTO if is_auto else Verdict.APPLIED,
                getattr(known, "meaning", ""),
            )
            value = self.clean(written, known.kind, value) if known and not is_auto else value
        else:
            verdict, note = Verdict.UNKNOWN, "is no key of DeepSpeed's"
        self.entries[key] = Entry(written, value, verdict, note)

    def _refuse_near_misses(self) -> None:
        unknown = {key for key, entry in self.entries.items() if entry.verdict is Verdict.UNKNOWN}
        given, misses = self.entries.keys() - unknown, list[tuple[str, str]]()
        for key, entry in self.entries.items():
            if key in unknown and (meant := misspellings.find_meant(key, given)):
                misses.append((entry.written, meant))
            elif entry.verdict is not Verdict.APPLIED:
                hidden = misspellings.find_hidden(key, entry.value, given)
                misses += [(f"{entry.written}.{name}", meant) for name, meant in hidden]
        if misses:
            lines = (f"\n  {written}: did you mean {meant}?" for written, meant in misses)
            raise ConfigError(
                f"{self.origin} has keys that are misspelt or in the wrong section:{''.join(lines)}"
                "\nCorrect them. If a key is your script's own, begin its name with _."
            )

    def _check_zenflow(self, key: str, section: Any) -> None:
        for name, kind in keys.ZENFLOW.items() if key.endswith(".zenflow") else ():
            if isinstance(section, dict) and not _is_auto(section.get(name, AUTO)):
                self.clean(f"{key}.{name}", kind, section[name])


def show(value: Any) -> str:
    shown = json.dumps(value, default=str, ensure_ascii=False)
    return shown if len(shown) <= 60 else f"{shown[:59]}…"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest name, if any is near."""
    by_form = {each.lower(): each for each in reversed(list(known))}
    nearest = difflib.get_close_matches(name.lower()[:200], by_form, n=1, cutoff=0.65)
    return f" Did you mean {by_form[nearest[0]]}?" if nearest else ""


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _are_alike(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_alike, first, second))
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return bool(first == second)
