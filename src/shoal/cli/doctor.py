"""`shoal doctor`"""

import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from shoal._utils.formatting import describe_ranks
from shoal.errors import ConfigError

if TYPE_CHECKING:
    from shoal.diagnostics.doctor.report import Report


def doctor(
    python: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="Another environment, or its Python.", show_default="this one"
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    diff: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="A.json B.json", help="Show what differs between two reports."),
    ] = None,
) -> None:
    """Check that torch, CUDA, NCCL and NVSHMEM belong together. Exits with 1 on a fault."""
    if diff and python:
        raise ConfigError("--diff compares saved reports, so it takes no --python.")
    if diff:
        raise typer.Exit(_compare_files(*diff, as_json))
    from shoal.diagnostics.doctor import exchange
    from shoal.diagnostics.doctor.examination import examine

    job, report = (
        exchange.find_job(),
        examine(sys.executable if python is None else python, os.environ),
    )
    if not job:
        _show(json.dumps(report.as_json(), indent=2) if as_json else report.as_text())
        raise typer.Exit(not report.is_sound)
    if job.rank:
        return exchange.hand_in(job, report)
    with exchange.collect(job, report) as reports:
        raise typer.Exit(_compare_ranks(reports, job.size, as_json))


def _compare_files(first: Path, second: Path, as_json: bool) -> int:
    from shoal.diagnostics.doctor import comparison

    found = comparison.differences(
        {str(path): comparison.read_report(path) for path in (first, second)}
    )
    _show(json.dumps(found, indent=2) if as_json else comparison.describe_differences(found))
    return int(bool(found))


def _compare_ranks(reports: dict[int, "Report"], size: int, as_json: bool) -> int:
    from shoal.diagnostics.doctor import comparison
    from shoal.diagnostics.doctor.report import FORMAT, Finding, describe_findings

    hosts = comparison.label_hosts(reports)
    found, findings = comparison.differences(hosts), comparison.find_faults(hosts)
    if absent := set(range(size)) - set(reports):
        message = f"No report came from {describe_ranks(absent)}."
        findings.insert(
            0, Finding("fault", "absent-rank", message, "shoal doctor  # on that host alone")
        )
    is_sound = all(finding.severity != "fault" for finding in findings)
    if as_json:
        summary = {"format": FORMAT, "sound": is_sound, "differences": found}
        details = {
            "findings": [*map(asdict, findings)],
            "hosts": {label: each.as_json() for label, each in hosts.items()},
        }
        _show(json.dumps(summary | details, indent=2))
    else:
        count = len({report.host for report in reports.values()})
        title = f"{len(reports)} of {size} ranks, on {count} host{'s' * (count > 1)}."
        _show(
            "\n\n".join(
                [title, comparison.describe_differences(found), describe_findings(findings)]
            )
        )
    return int(not is_sound)


def _show(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
