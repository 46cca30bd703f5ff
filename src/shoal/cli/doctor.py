"""`shoal doctor`"""

import json
import os
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from shoal.errors import ConfigError

_PYTHON = "Another virtual environment, or its Python, to check."


def doctor(
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help=_PYTHON, show_default="this one")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    diff: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="A.json B.json", help="Show what differs between two saved reports."),
    ] = None,
) -> None:
    """Check that torch, CUDA, NCCL and NVSHMEM are compatible. Exits with 1 on a fault."""
    if diff and python:
        raise ConfigError("--diff compares saved reports, so it takes no --python.")
    from shoal.diagnostics.doctor import collector, comparison
    from shoal.diagnostics.doctor.runner import run_checks

    def print_and_exit(data: Any, text: str, succeeded: bool) -> NoReturn:
        text = json.dumps(data, indent=2) if as_json else text
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
        raise typer.Exit(0 if succeeded else 1)

    if diff:
        found = comparison.differences({str(path): comparison.read_report(path) for path in diff})
        print_and_exit(found, comparison.describe_differences(found), not found)
    job = collector.find_job()
    report = run_checks(sys.executable if python is None else python, os.environ)
    if not job:
        print_and_exit(report.as_json(), report.as_text(), report.is_sound)
    elif job.rank:
        collector.send_report(job, report)
    else:
        with collector.collect_reports(job, report) as reports:
            merged = comparison.JobReport(reports, job.size)
            print_and_exit(merged.as_json(), merged.as_text(), merged.is_sound)
