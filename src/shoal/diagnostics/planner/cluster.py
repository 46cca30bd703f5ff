"""The devices that a plan is for, and the TOML file that describes them."""

import difflib
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal._utils.text import read_text
from shoal.errors import ConfigError

MAX_BYTES = 10**5
_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_PREFIXES |= {f"{prefix}i": 1024.0**power for power, prefix in enumerate("KMGT", 1)}
_SIZE = {"B": 1.0}
_SPEED = dict.fromkeys(["B/s", "Bps"], 1.0) | dict.fromkeys(["bit/s", "b/s", "bps"], 1 / 8)
_RATE = dict.fromkeys(["FLOP/s", "FLOPS", "FLOPs", "flop/s", "flops"], 1.0)
# Each key's units, and an example.
_QUANTITIES = {
    "memory": (_SIZE, "80 GB"),
    "host_memory": (_SIZE, "1 TB"),
    "compute": (_RATE, "700 TFLOP/s"),
    "memory_bandwidth": (_SPEED, "3 TB/s"),
    "link": (_SPEED, "450 GB/s"),
    "network": (_SPEED, "400 Gbit/s"),
    "host_link": (_SPEED, "25 GB/s"),
    "disk": (_SPEED, "1 GB/s"),
}
_EXAMPLES = {"device": '"gpu"', "devices_per_host": "8"}
_EXAMPLES |= {key: f'"{example}"' for key, (_, example) in _QUANTITIES.items()}
_ONLY_FOR_GPUS = ("memory", "host_link")


@dataclass(frozen=True, kw_only=True)
class Cluster:
    """Figures are in bytes and seconds, and for one rank's device unless they are the host's."""

    on_gpu: bool
    devices_per_host: int
    memory: float = 0  # On the CPU, ranks use the host's.
    host_memory: float
    compute: float  # The FLOP/s of a large matrix product.
    memory_bandwidth: float
    link: float = 0  # To the host's other devices, each way. CPU ranks copy through memory.
    network: float = 0  # To other hosts, each way.
    host_link: float = 25e9  # Between a GPU and its host's memory.
    disk: float = 1e9  # The host's.


def read_cluster(path: Path, ranks: int) -> Cluster:
    values = _load(path)
    for key in values.keys() - _EXAMPLES.keys():
        close = difflib.get_close_matches(key.lower(), _EXAMPLES, 1)
        advice = f"Did you mean {close[0]}?" if close else f"The keys are {', '.join(_EXAMPLES)}."
        raise ConfigError(f"{path}: a cluster has no {key[:40]!r}. {advice}")

    def require(key: str, condition: bool = True, why: str = "") -> None:
        if condition and key not in values:
            raise ConfigError(f"{path} lacks {key}{why}. Add a line like: {key} = {_EXAMPLES[key]}")

    for key in ("device", "devices_per_host", "host_memory", "compute", "memory_bandwidth"):
        require(key)
    device, count = str(values["device"]).strip().lower(), values["devices_per_host"]
    if device not in ("cpu", "gpu"):
        raise ConfigError(f'{path}: device must be "gpu" or "cpu", not {device[:40]!r}.')
    if type(count) is not int or count < 1:
        raise ConfigError(f"{path}: devices_per_host must be a whole number, 1 or more.")
    if ranks > count and ranks % count:
        raise ConfigError(f"-n {ranks} does not fill hosts of {count} devices. Give a multiple.")
    require("memory", device == "gpu")
    require("link", device == "gpu" and min(count, ranks) > 1, ", which joins a host's GPUs")
    require("network", ranks > count, f", and {ranks} ranks take several hosts")
    for key in values.keys() & _ONLY_FOR_GPUS if device == "cpu" else ():
        raise ConfigError(f"{path}: {key} is a GPU's, and CPU ranks use host_memory. Remove it.")
    figures = {key: _parse(path, key, values[key]) for key in _QUANTITIES if key in values}
    return Cluster(on_gpu=device == "gpu", devices_per_host=count, **figures)


def _load(path: Path) -> dict[str, Any]:
    text = read_text(path, "cluster file", MAX_BYTES)
    try:
        return tomllib.loads("\n".join(text.splitlines()))
    except (ValueError, RecursionError) as error:
        raise ConfigError(
            f'{path} is not valid TOML: {error}. Its lines are like: memory = "80 GB"'
        ) from None


def _parse(path: Path, key: str, value: object) -> float:
    """A bare number is refused, since bits and bytes are easily mixed up."""
    units, example = _QUANTITIES[key]
    pattern = rf"([0-9]{{1,9}}(?:\.[0-9]{{1,9}})?)\s*({'|'.join(_PREFIXES)})({'|'.join(units)})"
    matches = re.fullmatch(pattern, str(value).strip())
    if not matches or not float(matches[1]):
        raise ConfigError(
            f'{path}: {key} must be a number above 0 with its unit, such as "{example}", not '
            f"{str(value)[:40]!r}."
        )
    return float(matches[1]) * _PREFIXES[matches[2]] * units[matches[3]]
