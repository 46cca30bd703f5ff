"""Runs every check on one environment."""

import shlex
import shutil
import socket
from collections.abc import Mapping
from pathlib import Path

from shoal.diagnostics.doctor import loading_checks, record_checks, version_checks
from shoal.diagnostics.doctor.elf import Unreadable
from shoal.diagnostics.doctor.fast_paths import try_fast_paths
from shoal.diagnostics.doctor.installation import Installation, find_torch
from shoal.diagnostics.doctor.interpreter import Unresponsive, ask
from shoal.diagnostics.doctor.machine import describe_machine
from shoal.diagnostics.doctor.report import Finding, Report
from shoal.diagnostics.doctor.wheels import Wheels


def examine(python: str, environment: Mapping[str, str], root: Path = Path("/")) -> Report:
    """`root` is where /proc, /sys and /etc are."""
    fast_paths, findings = try_fast_paths()
    report = Report(socket.gethostname(), describe_machine(root), fast_paths, findings=findings)
    try:
        _examine_software(report, python, environment, root)
    except Unresponsive as error:
        fix = "shoal doctor --python /path/to/the/environment/bin/python"
        report.findings.append(Finding("fault", "no-python", f"{error}.", fix))
    report.findings = sorted(dict.fromkeys(report.findings), key=lambda each: each.severity)
    return report


def _examine_software(
    report: Report, program: str, environment: Mapping[str, str], root: Path
) -> None:
    python = ask(program, environment)
    wheels, folder = Wheels(python), find_torch(python)
    shoal, nvcc = wheels.get("shoal"), version_checks.find_nvcc(environment)
    compiler = shutil.which(environment.get("CXX") or "c++", path=environment.get("PATH", ""))
    report.software = {
        "Python": python.version,
        "interpreter": str(python.program),
        "Shoal": shoal.version if shoal else "none",
        "torch": "none",
    }
    report.machine["nvcc"] = nvcc[1] or "none (Shoal needs none)"
    report.machine["C++ compiler"] = (
        compiler or "none (torch.compile needs one, and Shoal does not)"
    )
    if not folder:
        message = f"{python.program} has no torch."
        report.findings.append(
            Finding("fault", "no-torch", message, wheels.command("install", "torch"))
        )
        return
    if folder.suffix == ".py":
        message = f"{folder} comes first on the search path, and hides torch."
        fix = shlex.join(["mv", str(folder), str(folder.with_name("my_torch.py"))])
        report.findings.append(Finding("fault", "no-torch", message, fix))
        return
    try:
        torch = Installation(python, wheels, folder, environment, root)
    except Unreadable as error:
        raise Unresponsive(f"{python.program} {error}") from None
    report.software |= {
        "torch": torch.version or "unknown",
        "torch folder": str(folder),
        "CUDA of torch": torch.cuda or "none",
    }
    report.libraries = [use.as_row() for use in torch.uses.values()]
    report.findings += [
        *version_checks.check_torch(torch),
        *record_checks.check_requirements(torch),
        *record_checks.check_modules(torch),
        *record_checks.check_files(torch),
        *loading_checks.check_import(torch),
        *loading_checks.check_cudnn_parts(torch),
        *version_checks.check_versions(torch),
        *version_checks.check_cuda_majors(torch),
        *loading_checks.check_extensions(torch),
        *version_checks.check_driver(torch),
        *version_checks.check_nvcc(torch, *nvcc),
    ]
