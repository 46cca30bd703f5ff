"""What the report says of a host."""

import os
import sys
import time

from shoal.diagnostics.doctor.examination import examine
from shoal.diagnostics.selftest.report import Attempt

_FACTS = ("OS", "kernel", "CPU", "GPUs", "NVIDIA driver", "Python", "Shoal", "torch", "NCCL")


def survey_host() -> tuple[dict[str, str], Attempt]:
    """Its facts, and the doctor's verdict."""
    started = time.perf_counter()
    report = examine(sys.executable, os.environ)
    known = report.machine | report.software | {row.name: row.found for row in report.libraries}
    notes = [f"{each.severity}: {each.message}" for each in report.findings]
    notes += ["`shoal doctor` has the fixes."] * bool(notes)  # They may quote the environment.
    verdict = Attempt(
        "passed" if report.is_sound else "failed", "\n".join(notes), time.perf_counter() - started
    )
    return {"host": report.host} | {name: known.get(name) or "none" for name in _FACTS}, verdict
