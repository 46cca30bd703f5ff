"""`Settings`: a config's validated values under their current names, and each key's status."""

import difflib
import enum
import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from shoal.compat.deepspeed.config import keys, misspellings, parsers
from shoal.compat.deepspeed.config.keys import KEYS, OFFLOAD_OPTIMIZER, OFFLOAD_WEIGHTS, STAGE
from shoal.compat.deepspeed.config.reader import is_comment, read_config
from shoal.errors import ConfigError

AUTO = "auto"
SEE_DOCS = "See docs/deepspeed.md in Shoal's source."


class Status(enum.Enum):
    APPLIED = "applied"
    AUTO = "filled in later"
    IGNORED = "no effect"
    UNKNOWN = "unknown"
    REFUSED = "REFUSED"


@dataclass
class Entry:
    written: str  # The key as it is spelt in the config.
    value: Any
    status: Status
    note: str


class Settings:
    """The constructor raises for invalid values, and `check` for unsupported keys."""

    def __init__(self, source: Any) -> None:
        self.contents, self.origin = read_config(source)
        self.entries: dict[str, Entry] = {}
        self.built: set[str] = set()  # Which of "optimizer" and "scheduler" were built.
        # Only the caller knows these degrees, for which DeepSpeed has no keys.
        self.pipeline_parallel = self.expert_parallel = 1
        self._read_section(self.contents, "", "")
        self._check_spelling()

    def __getitem__(self, key: str) -> Any:
        """The value, or the default if the key is absent or "auto"."""
        known = KEYS.get(key)
        return self.entries[key].value if self.has_value(key) else getattr(known, "default", None)

    def has_value(self, key: str) -> bool:
        return key in self.entries and self.entries[key].status is not Status.AUTO

    def is_auto(self, key: str) -> bool:
        return key in self.entries and not self.has_value(key)

    def has_section(self, section: str) -> bool:
        return bool(self.keys_in(section))

    def keys_in(self, section: str) -> list[str]:
        return [key for key in self.entries if key.startswith(f"{section}.")]

    @property
    def precision(self) -> Any:
        return next((name for name in ("fp16", "bf16") if self[f"{name}.enabled"]), "auto")

    @property
    def replica_size(self) -> int:
        """The number of ranks that get the same samples."""
        return int((self[keys.TENSOR] or 1) * (self[keys.SEQUENCE] or 1)) * self.pipeline_parallel

    def is_applied(self, key: str) -> bool:
        """Whether it is set, and `check` has not found it ineffective."""
        return bool(
            self.has_value(key) and self.entries[key].status is Status.APPLIED and self[key]
        )

    def as_dict(self) -> dict[str, Any]:
        """A config of the applied and "auto" keys, with the values that were filled in."""
        contents: dict[str, Any] = {}
        for key, entry in self.entries.items():
            if entry.status in (Status.APPLIED, Status.AUTO):
                *sections, name = key.split(".")
                inner = contents
                for section in sections:
                    inner = inner.setdefault(section, {})
                inner[name] = entry.value
        return contents

    def error(self, key: str, problem: str) -> ConfigError:
        written = self.entries[key].written if key in self.entries else key
        return ConfigError(f"{self.origin}: {written} {problem}")

    def parse(self, key: str, parser: parsers.Parser, value: Any) -> Any:
        try:
            return parser(value)
        except ValueError as expected:
            raise self.error(key, f"must be {expected}, not {format_value(value)}.") from None

    def set(self, key: str, value: Any, note: str = "") -> None:
        """Applies the caller's value for a key."""
        if isinstance(known := KEYS.get(key), keys.Applied):
            value = self.parse(key, known.parser, value)
        written = self.entries[key].written if key in self.entries else key
        self.entries[key] = Entry(written, value, Status.APPLIED, note)

    def fill(self, values: Mapping[str, tuple[Any, str]], binding: Iterable[str] = ()) -> None:
        """Fills "auto" keys from (value, option name) pairs. Keys in `binding` must not differ."""
        conflicts = [
            f"  {self.entries[key].written} is {format_value(self[key])}, and {values[key][1]} is "
            f"{format_value(values[key][0])}"
            for key in binding
            if self.has_value(key) and not _are_equal(self[key], values[key][0])
        ]
        if conflicts:
            raise ConfigError(
                f"{self.origin} disagrees with the other settings:\n" + "\n".join(conflicts) + "\n"
                'Make them equal, or write "auto" in the config.'
            )
        for key, (value, option) in values.items():
            if self.is_auto(key):
                self.set(key, value, f"from {option}")

    def set_auto(self, key: str) -> None:
        self.entries[key] = Entry(key, AUTO, Status.AUTO, "")

    def ignore(self, names: Iterable[str], reason: str) -> None:
        """Marks applied keys as having no effect."""
        for entry in (self.entries[key] for key in names if key in self.entries):
            if entry.status is Status.APPLIED:
                entry.status, entry.note = Status.IGNORED, reason

    def drop(self, section: str, reason: str) -> None:
        """Ignores a whole section, which need not be valid."""
        if dropped := [self.entries.pop(key) for key in self.keys_in(section)]:
            self.entries[section] = Entry(section, f"{len(dropped)} keys", Status.IGNORED, reason)

    def check(self, on_gpu: bool) -> None:
        """Raises if the config cannot run, and marks the keys that other keys make ineffective."""
        if refused := [e for e in self.entries.values() if e.status is Status.REFUSED]:
            lines = (f"{entry.written} {entry.note}" for entry in refused)
            raise ConfigError(f"{self.origin}: {'; '.join(lines)}. {SEE_DOCS}")
        modes = [m for m in ("fp16", "bf16", "torch_autocast") if self[f"{m}.enabled"]]
        if modes[:2] == ["fp16", "bf16"]:
            raise self.error("fp16.enabled", "and bf16.enabled are both true. Choose one.")
        for name in ("fp16", "torch_autocast", "elasticity", *keys.LOG_SECTIONS):
            switch = f"{name}.enabled"
            scales = name == "fp16" and "torch_autocast" in modes
            if not (self[switch] or self.is_auto(switch) or scales):
                self.ignore(set(self.keys_in(name)) - {switch}, f"{switch} is false")
        if self["fp16.loss_scale"]:
            used = {f"fp16.{name}" for name in ("enabled", "auto_cast", "loss_scale")}
            self.ignore(set(self.keys_in("fp16")) - used, "the loss scale is fixed")
        if self[keys.REDUCE_DTYPE] == "fp16":
            self.ignore(
                [keys.REDUCE_DTYPE], "gradients travel in fp32 or bf16, which do not overflow"
            )
        if self[STAGE] != 3 and not self.is_auto(STAGE):
            self.ignore([keys.MICS, keys.HPZ], "weights are sharded only in stage 3")
        if self[keys.MICS] > 0:
            self.ignore([keys.HPZ], "mics_shard_size takes its place")
        self._check_offload(on_gpu)
        self._check_methods(on_gpu)

    def warn_of_unused_keys(self) -> None:
        """Warns of each unknown key, and of all ignored keys in one message."""
        ignored = defaultdict(list)
        for entry in self.entries.values():
            if entry.status is Status.IGNORED:
                ignored[entry.note].append(entry.written)
            elif entry.status is Status.UNKNOWN:
                warnings.warn(f"{self.origin}: {entry.written} {entry.note}.", stacklevel=3)
        if ignored:
            lines = (f"\n  {', '.join(names)}: {reason}" for reason, names in ignored.items())
            warnings.warn(
                f"These keys of {self.origin} have no effect:{''.join(lines)}", stacklevel=3
            )

    def _check_offload(self, on_gpu: bool) -> None:
        optimizer, weights = f"{OFFLOAD_OPTIMIZER}.device", f"{OFFLOAD_WEIGHTS}.device"
        folder, own_folder = f"{OFFLOAD_OPTIMIZER}.nvme_path", f"{OFFLOAD_WEIGHTS}.nvme_path"
        if self[optimizer] == "nvme" and not self[folder]:
            raise self.error(optimizer, 'is "nvme", which needs an nvme_path beside it.')
        if self[optimizer] != "nvme":
            self.ignore([folder], 'the device is not "nvme"')
        if self[weights] != "none" and self[STAGE] != 3 and not self.is_auto(STAGE):
            self.ignore([weights, own_folder], "weights are offloaded only in stage 3")
        if self[weights] != "nvme":
            self.ignore([own_folder], 'the device is not "nvme"')
        elif self[optimizer] == "nvme" and self[own_folder] != self[folder]:
            self.ignore([own_folder], "the weights go in the optimizer's folder")
        elif self[STAGE] == 3 and not self[own_folder]:
            raise self.error(weights, 'is "nvme", which needs an nvme_path beside it.')
        to_host = [key for key in (weights, optimizer) if self[key] == "cpu"]
        if not (self[keys.COMPILE] or self.is_auto(keys.COMPILE)):
            self.ignore(set(self.keys_in("compile")) - {keys.COMPILE}, f"{keys.COMPILE} is false")
        if self[STAGE] != 3 and not self.is_auto(STAGE):
            self.ignore(["compile.offload_parameters"], "weights are offloaded only in stage 3")
        to_host += [key for key in self.keys_in("compile") if "offload" in key and self[key]]
        self.ignore([] if on_gpu else to_host, "there is no GPU to offload from")

    def _check_methods(self, on_gpu: bool) -> None:
        zenflow, loco = self.keys_in(keys.ZENFLOW), self.keys_in(keys.LOCO)
        if self[keys.QUANTIZED_BITS] not in (None, 4, 8):
            raise self.error(keys.QUANTIZED_BITS, "must be 4 or 8.")
        if not self[keys.QUANTIZED_ENABLED]:
            self.ignore([keys.QUANTIZED_BITS], f"{keys.QUANTIZED_ENABLED} is false")
        if self[STAGE] != 3 and not self.is_auto(STAGE):
            quantized = [keys.QUANTIZED_GATHERS, keys.QUANTIZED_GRADIENTS, keys.QUANTIZED_FROZEN]
            self.ignore([*quantized, *loco], "ZeRO++ is only for stage 3")
        if not self[keys.QUANTIZED_GRADIENTS]:
            self.ignore(loco, "gradients are not quantised")
        elif self[STAGE] == 3:
            self.ignore([keys.REDUCE_DTYPE], "gradients travel in int4")
        if not (self["bf16.enabled"] or self.is_auto("bf16.enabled")):
            self.ignore([keys.BF16_STATE], "bf16.enabled is false")
        places = self[f"{OFFLOAD_OPTIMIZER}.device"], self[f"{OFFLOAD_WEIGHTS}.device"]
        if not on_gpu or places[0] != "cpu" or places[1] == "nvme" or not self[STAGE]:
            self.ignore([keys.OVERLAP, *zenflow], "no shard is offloaded from a GPU to host memory")
        if zenflow:
            self.ignore([keys.OVERLAP], "ZenFlow takes its place")
        is_hybrid = self[STAGE] == 3 and (self[keys.MICS] > 0 or self[keys.HPZ] > 1)
        if is_hybrid or self[keys.TENSOR] > 1 or self.pipeline_parallel * self.expert_parallel > 1:
            self.ignore([keys.OVERLAP], "sums are complete only after backward")
        if self[f"{keys.ZENFLOW}.select_strategy"] == "epoch":
            self.ignore([f"{keys.ZENFLOW}.select_interval"], "it counts epochs, and not steps")

    def _read_section(self, section: dict[str, Any], prefix: str, as_written: str) -> None:
        for name, value in section.items():
            key, written = prefix + name, as_written + name
            key = keys.ALIASES.get(key, key)
            if is_comment(name) or (value is None and prefix[:-1] not in keys.ARGUMENTS):
                continue
            if key in keys.SWITCHES and not (key in keys.SECTIONS and isinstance(value, dict)):
                if self.parse(written, parsers.boolean, value):
                    self._add(keys.SWITCHES[key][0], written, keys.SWITCHES[key][1])
                else:
                    self.entries[key] = Entry(written, False, Status.IGNORED, "it is off")
            elif key in keys.SECTIONS:
                inner = self.parse(written, parsers.section, value)
                self._read_section(inner, f"{key}.", f"{written}.")
                if key in (keys.ZENFLOW, keys.LOCO) and keys.SWITCHES[key][0] not in self.entries:
                    self._add(keys.SWITCHES[key][0], written, keys.SWITCHES[key][1])  # It is on.
            else:
                self._add(key, written, value)

    def _add(self, key: str, written: str, value: Any) -> None:
        known, is_auto = KEYS.get(key), _is_auto(value)
        if key in self.entries:
            if not isinstance(known, keys.Ignored):
                raise self.error(key, f"is given twice, the second time as {written}. Remove one.")
            key = f"{written} again"
        if isinstance(known, keys.Ignored):
            value = value if is_auto else self.parse(written, known.parser, value)
            status, note = Status.IGNORED, known.note
        elif isinstance(known, keys.Unsupported):
            status, note = Status.REFUSED, f"needs {known.feature}, which Shoal lacks"
            if is_auto or known.is_off(value):
                status, note = Status.IGNORED, "it is off"
        elif is_auto and known and key.partition(".")[0] in keys.NEVER_AUTO:
            raise self.error(written, 'is "auto", and nothing fills that in. Write its value.')
        elif known or key.rpartition(".")[0] in keys.ARGUMENTS:
            status = Status.AUTO if is_auto else Status.APPLIED
            note = known.note if known else ""
            value = self.parse(written, known.parser, value) if known and not is_auto else value
        else:
            status, note = Status.UNKNOWN, "is no key of DeepSpeed's"
        self.entries[key] = Entry(written, value, status, note)

    def _check_spelling(self) -> None:
        unknown = {key for key, entry in self.entries.items() if entry.status is Status.UNKNOWN}
        given, mistakes = self.entries.keys() - unknown, list[tuple[str, str]]()
        for key, entry in self.entries.items():
            if key in unknown and (intended := misspellings.find_intended(key, given)):
                mistakes.append((entry.written, intended))
            elif entry.status is not Status.APPLIED:
                hidden = misspellings.find_in_section(key, entry.value, given)
                mistakes += [(f"{entry.written}.{name}", intended) for name, intended in hidden]
        if mistakes:
            lines = (f"\n  {written}: did you mean {intended}?" for written, intended in mistakes)
            raise ConfigError(
                f"{self.origin} has keys that are misspelt or in the wrong section:{''.join(lines)}"
                "\nCorrect them. If a key is your script's own, begin its name with _."
            )


def format_value(value: Any) -> str:
    shown = json.dumps(value, default=str, ensure_ascii=False)
    return shown if len(shown) <= 60 else f"{shown[:59]}…"


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence with the nearest name, if any is near."""
    by_form = {each.lower(): each for each in reversed(list(known))}
    nearest = difflib.get_close_matches(name.lower()[:200], by_form, n=1, cutoff=0.65)
    return f" Did you mean {by_form[nearest[0]]}?" if nearest else ""


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value.strip().lower() == AUTO


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    try:
        return float(first) == float(second)
    except (TypeError, ValueError):
        return bool(first == second)
