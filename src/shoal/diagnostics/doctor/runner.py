"""Runs every check on one environment, and returns the report."""

import shlex
import shutil
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

from shoal.diagnostics.doctor import host, link_checks, version_checks, wheel_checks
from shoal.diagnostics.doctor.elf import UnreadableLibrary
from shoal.diagnostics.doctor.installation import HAS_ELF, Installation, find_torch
from shoal.diagnostics.doctor.interpreter import InterpreterError, query_interpreter
from shoal.diagnostics.doctor.report import Finding, Report, fault
from shoal.diagnostics.doctor.wheels import Wheels


def run_checks(python: str, environment: Mapping[str, str], root: Path = Path("/")) -> Report:
    """`root` is the folder that holds /proc, /sys and /etc."""
    fast_paths, findings = host.probe_fast_paths()
    report = Report(socket.gethostname(), host.describe_machine(root), fast_paths)
    try:
        findings += _check_software(report, python, environment, root)
    except InterpreterError as error:
        fix = "shoal doctor --python /path/to/the/environment/bin/python"
        findings.append(fault("no-python", f"{error}.", fix))
    report.findings = sorted(dict.fromkeys(findings), key=lambda each: each.severity)
    return report


def _check_software(
    report: Report, program: str, environment: Mapping[str, str], root: Path
) -> Iterator[Finding]:
    """Also adds the versions that it finds to `report`."""
    python = query_interpreter(program, environment)
    wheels, folder = Wheels(python), find_torch(python)
    shoal, nvcc = wheels.get("shoal"), version_checks.find_nvcc(environment)
    cxx = shutil.which(environment.get("CXX") or "c++", path=environment.get("PATH", ""))
    report.software = {
        "Python": python.version,
        "interpreter": str(python.program),
        "Shoal": shoal.version if shoal else "none",
        "torch": "none",
    }
    report.machine["nvcc"] = nvcc[1] or "none (Shoal needs none)"
    report.machine["C++ compiler"] = cxx or "none (torch.compile needs one, and Shoal does not)"
    if not folder:
        fix = wheels.command("install", "torch")
        yield fault("no-torch", f"{python.program} has no torch.", fix)
        return
    if folder.suffix == ".py":
        fix = shlex.join(["mv", str(folder), str(folder.with_name("my_torch.py"))])
        yield fault("no-torch", f"{folder} comes first on the search path, and hides torch.", fix)
        return
    try:
        torch = Installation(python, wheels, folder, environment, root)
    except UnreadableLibrary as error:
        raise InterpreterError(f"{python.program} {error}") from None
    report.software["torch"] = torch.version or "unknown"
    report.software |= {"torch folder": str(folder), "CUDA of torch": torch.cuda or "none"}
    report.libraries = [each.as_row() for each in torch.dependencies.values()]
    yield from version_checks.check_torch(torch)
    yield from wheel_checks.check_requirements(torch)
    yield from wheel_checks.check_modules(torch)
    if not HAS_ELF:
        report.software["library checks"] = "skipped, as they apply only to Linux's ELF files"
        return
    yield from wheel_checks.check_libraries(torch)
    yield from link_checks.check_import(torch)
    yield from link_checks.check_cudnn_parts(torch)
    yield from version_checks.check_versions(torch)
    yield from version_checks.check_cuda_majors(torch)
    yield from link_checks.check_extensions(torch)
    yield from version_checks.check_driver(torch)
    yield from version_checks.check_nvcc(torch, *nvcc)
