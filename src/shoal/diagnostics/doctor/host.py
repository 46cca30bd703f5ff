"""Describes the host: its CPUs, GPUs and driver, and which of Shoal's fast paths work on it."""

import json
import os
import platform
import re
import signal
from collections import Counter
from pathlib import Path

from shoal._utils.formatting import describe_bytes
from shoal._utils.kernel_files import read
from shoal.diagnostics.doctor.report import Finding, fault
from shoal.system.cores import find_cores
from shoal.system.memory import available_memory
from shoal.system.platform import NAME, can_read_parent_memory, cpu_model

_VECTORS = ["avx2", "fma", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "sve", "sve2", "bf16"]


def describe_machine(root: Path) -> dict[str, str]:
    cpuinfo, cores = read(root / "proc/cpuinfo"), find_cores(root)
    features = _field(cpuinfo, "flags|Features").split()
    folders = sorted((root / "proc/driver/nvidia/gpus").glob("*"))
    gpus = Counter(_field(read(folder / "information"), "Model") for folder in folders)
    system = re.search(r'^PRETTY_NAME="?([^"\n]*)', read(root / "etc/os-release"), re.MULTILINE)
    return {
        "OS": system[1] if system else platform.platform(terse=True),
        "kernel": platform.release(),
        "libc": " ".join(platform.libc_ver()).strip() or "not glibc",
        "CPU": _field(cpuinfo, "model name") or (platform.machine() if cpuinfo else cpu_model()),
        "vector instructions": " ".join(name for name in _VECTORS if name in features)
        or ("none" if cpuinfo else "unknown"),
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


def probe_fast_paths() -> tuple[dict[str, str], list[Finding]]:
    """Tries each fast path, since a container may forbid what the kernel supports.

    It does so in a child process, since a broken system library may crash the native module.
    """
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, json.dumps(_probe_in_child()).encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        output = pipe.read()
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    result = json.loads(output) if output else signal.strsignal(-code or signal.SIGABRT)
    if isinstance(result, dict):
        return result, []
    message = f"Shoal's native module cannot run here: {result}. Fix any other fault first."
    fix = "pip install --force-reinstall --no-deps .  # in Shoal's folder, on this host"
    return {"shared memory": "no"}, [fault("native-core", message, fix)]


def _probe_in_child() -> dict[str, str] | str:
    try:
        from shoal import _native

        segment = _native.Segment(_native.Segment.create(_native.HUGE_PAGE))
        has_huge_pages = segment.commit_huge_page(0)
    except (ImportError, OSError, RuntimeError) as error:
        return str(error)
    no_huge_pages, no_reads = "no", "no, so large messages are copied twice"
    if NAME == "linux":
        no_huge_pages += " (they need Linux 6.1, and free memory)"
        no_reads += " (allow ptrace: kernel.yama.ptrace_scope=0)"
    return {
        "shared memory": "yes",
        "vector kernels": _native.instruction_sets()[0],
        "huge pages": "yes" if has_huge_pages else no_huge_pages,
        # A rule that forbids this also forbids one rank to read another's memory.
        "direct reads of peers": "yes" if can_read_parent_memory() else no_reads,
    }


def _field(text: str, name: str) -> str:
    match = re.search(rf"^(?:{name})\s*:\s*(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""
