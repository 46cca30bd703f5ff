"""Is what the installer recorded complete, and still there?"""

import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from shoal._utils.formatting import describe_names
from shoal.diagnostics.doctor import fixes
from shoal.diagnostics.doctor.installation import Installation
from shoal.diagnostics.doctor.report import Finding
from shoal.diagnostics.doctor.wheels import Wheel

_NEEDED_TO_TRAIN = {"typing-extensions": "typing_extensions.py", "sympy": "sympy"}


def check_requirements(torch: Installation) -> Iterator[Finding]:
    for stale in torch.stale_records:
        message = f"The installer has a record of {stale}, and the torch there is {torch.version}."
        yield Finding(
            "warning", "stale-record", message, shlex.join(["rm", "-r", str(stale.folder)])
        )
    if absent := [name for name in torch.wanted if not torch.wheels.get(name)]:
        message = f"torch requires {describe_names(absent)}, of which the installer has no record."
        wanted = [torch.wanted[name] for name in absent]
        words = [re.sub(r"\s*;.*", "", str(requirement)) for requirement in wanted]
        modules = (module for name, module in _NEEDED_TO_TRAIN.items() if name in absent)
        is_vital = not all(
            any(os.path.exists(site / each) for site in torch.python.folders) for each in modules
        )
        yield Finding(
            "fault" if is_vital else "warning",
            "missing-wheel",
            message,
            torch.wheels.command("install", *words),
        )


def check_modules(torch: Installation) -> Iterator[Finding]:
    for wheel in filter(None, map(torch.wheels.get, ("torch", *_NEEDED_TO_TRAIN))):
        if lost := wheel.lost_modules():
            message = f"{wheel} has lost {describe_names(lost)} since it was installed."
            yield Finding("fault", "changed-file", message, fixes.for_wheel(torch, wheel))


def check_files(torch: Installation) -> Iterator[Finding]:
    """The libraries of torch's wheel and of NVIDIA's."""
    wheels = torch.wheels
    watched = [
        claim
        for claims in wheels.claims.values()
        if any(
            claim.wheel.name == "torch" or claim.wheel.name.startswith("nvidia-")
            for claim in claims
        )
        for claim in claims
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        holds = dict(zip(watched, pool.map(wheels.holds, watched), strict=True))
    troubled: dict[tuple[Wheel, ...], list[Path]] = defaultdict(list)
    for path in dict.fromkeys(claim.path for claim in watched):
        if not all(holds[claim] for claim in wheels.claims[path]):
            troubled[tuple(claim.wheel for claim in wheels.claims[path])].append(path)
    for owners, paths in troubled.items():
        files = str(paths[0]) + f" (and {len(paths) - 1} more)" * (len(paths) > 1)
        source = next((wheel for wheel in owners if wheel.name in torch.wanted), owners[0])
        fix = fixes.for_wheel(torch, source)
        if len(owners) == 1:
            fate = "has changed" if os.path.exists(paths[0]) else "has been removed"
            yield Finding(
                "fault", "changed-file", f"{files} {fate} since {source} was installed.", fix
            )
            continue
        winners = [claim.wheel for claim in wheels.claims[paths[0]] if holds[claim]]
        message = (
            f"{files} is owned by both {' and '.join(map(str, owners))}, and holds the build of "
            f"{winners[0] if winners else 'neither'}, whatever pip lists."
        )
        rivals = [wheel.name for wheel in owners if wheel is not source]
        yield Finding(
            "fault", "two-owners", message, f"{wheels.command('uninstall', *rivals)} && {fix}"
        )
