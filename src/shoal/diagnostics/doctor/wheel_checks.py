"""Checks that the wheels that torch needs are installed, and that their files are unchanged."""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from shoal._utils.formatting import describe_names
from shoal.diagnostics.doctor import fixes
from shoal.diagnostics.doctor.installation import Installation
from shoal.diagnostics.doctor.report import Finding, fault, warning
from shoal.system import platform

_NEEDED_TO_TRAIN = {"typing-extensions": "typing_extensions.py", "sympy": "sympy"}


def check_requirements(torch: Installation) -> Iterator[Finding]:
    for stale in torch.stale_records:
        message = f"The installer has a record of {stale}, and the torch there is {torch.version}."
        yield warning("stale-record", message, shlex.join(["rm", "-r", str(stale.folder)]))
    if absent := [name for name in torch.wanted if not torch.wheels.get(name)]:
        message = f"torch requires {describe_names(absent)}, of which the installer has no record."
        requirements = [re.sub(r"\s*;.*", "", str(torch.wanted[name])) for name in absent]
        modules = (module for name, module in _NEEDED_TO_TRAIN.items() if name in absent)
        can_train = all(
            any(os.path.exists(site / each) for site in torch.python.sys_path) for each in modules
        )
        fix = torch.wheels.command("install", *requirements)
        yield Finding("warning" if can_train else "fault", "missing-wheel", message, fix)


def check_modules(torch: Installation) -> Iterator[Finding]:
    for wheel in filter(None, map(torch.wheels.get, ("torch", *_NEEDED_TO_TRAIN))):
        if missing := wheel.missing_modules():
            message = f"{wheel} has lost {describe_names(missing)} since it was installed."
            yield fault("changed-file", message, fixes.for_wheel(torch, wheel))


def check_libraries(torch: Installation) -> Iterator[Finding]:
    """Compares the libraries of torch's and NVIDIA's wheels with their RECORD entries."""
    wheels = torch.wheels
    checked = [
        entry
        for entries in wheels.entries.values()
        if any(re.fullmatch("torch|nvidia-.*", each.wheel.name) for each in entries)
        for entry in entries
    ]
    with ThreadPoolExecutor(len(platform.allowed_cpus())) as pool:
        is_intact = dict(zip(checked, pool.map(wheels.is_intact, checked), strict=True))
    changed = defaultdict(list)
    for path in dict.fromkeys(entry.path for entry in checked if not is_intact[entry]):
        changed[tuple(entry.wheel for entry in wheels.entries[path])].append(path)
    for owners, paths in changed.items():
        files = str(paths[0]) + f" (and {len(paths) - 1} more)" * (len(paths) > 1)
        source = next((wheel for wheel in owners if wheel.name in torch.wanted), owners[0])
        fix = fixes.for_wheel(torch, source)
        if len(owners) == 1:
            change = "has changed" if os.path.exists(paths[0]) else "has been removed"
            yield fault("changed-file", f"{files} {change} since {source} was installed.", fix)
            continue
        matching = (entry.wheel for entry in wheels.entries[paths[0]] if is_intact[entry])
        message = (
            f"{files} is owned by both {' and '.join(map(str, owners))}, and holds the build of "
            f"{next(matching, 'neither')}, whatever pip lists."
        )
        others = [wheel.name for wheel in owners if wheel is not source]
        yield fault("two-owners", message, f"{wheels.command('uninstall', *others)} && {fix}")
