"""The host: its processors, and its GPUs and their driver."""

import platform
import re
from collections import Counter
from pathlib import Path

from shoal._utils.formatting import describe_bytes
from shoal.system.cgroups import read
from shoal.system.cores import find_cores
from shoal.system.memory import available_memory

_VECTORS = ["avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "sve2", "bf16"]


def describe_machine(root: Path) -> dict[str, str]:
    processors, cores = read(root / "proc/cpuinfo"), find_cores(root)
    features = _field(processors, "flags|Features").split()
    folders = sorted((root / "proc/driver/nvidia/gpus").glob("*"))
    gpus = Counter(_field(read(folder / "information"), "Model") for folder in folders)
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', read(root / "etc/os-release"), re.MULTILINE)
    return {
        "OS": system[1] if system else "Linux",
        "kernel": platform.release(),
        "libc": " ".join(platform.libc_ver()),
        "CPU": _field(processors, "model name") or platform.machine(),
        "vector instructions": " ".join(name for name in _VECTORS if name in features) or "none",
        "cores": f"{sum(map(len, cores.nodes))} for this process",
        "NUMA nodes": str(len(cores.nodes)),
        "CPU quota": "none" if cores.quota is None else f"{cores.quota:g} CPUs",
        "memory available": describe_bytes(available_memory(root)),
        "GPUs": ", ".join(f"{count} × {model}" for model, count in gpus.items()) or "none",
        "NVIDIA driver": kernel_driver(root) or "none",
    }


def kernel_driver(root: Path) -> str:
    match = re.search(r"NVRM.* ([0-9]{3,}\.[0-9.]+) ", read(root / "proc/driver/nvidia/version"))
    return match[1] if match else ""


def _field(text: str, name: str) -> str:
    match = re.search(rf"^(?:{name})\s*:\s*(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""
