"""What differs between reports: two saved ones, or those of a job's ranks."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_ranks, table
from shoal.diagnostics.doctor.report import FORMAT, Finding, Report, Row
from shoal.errors import ConfigError

LARGEST_REPORT = 1 << 20
_ABSENT = "-"
# Ranks that differ in these may hang, or disagree on results.
_MUST_MATCH = ("Shoal", "torch", "NCCL", "NVSHMEM")


def read_report(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            return parse_report(file.read(LARGEST_REPORT + 1))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise ConfigError(
            f"{path} {error}. Make one with: shoal doctor --json > report.json"
        ) from None


def parse_report(data: bytes) -> Report:
    if len(data) > LARGEST_REPORT:
        raise ValueError("is over 1 MiB, so it is not one of the doctor's reports")
    try:
        saved = json.loads(data)
        if (number := saved["format"]) == FORMAT:
            return Report(
                _texts({"host": saved["host"]})["host"],
                _texts(saved["machine"]),
                _texts(saved["fast_paths"]),
                _texts(saved["software"]),
                [Row(**_texts(row)) for row in saved["libraries"]],
                [Finding(**_texts(finding)) for finding in saved["findings"]],
            )
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("is not a whole report of the doctor, on one host") from None
    raise ValueError(f"has format {number!r:.20}, and this Shoal reads {FORMAT}")


def differences(reports: Mapping[str, Report]) -> dict[str, dict[str, str]]:
    """By fact and then by label, the facts on which they do not all agree."""
    facts = {label: _facts(report) for label, report in reports.items()}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    rows = {
        name: {label: each.get(name, _ABSENT) for label, each in facts.items()} for name in names
    }
    return {name: row for name, row in rows.items() if len(set(row.values())) > 1}


def describe_differences(found: Mapping[str, Mapping[str, str]]) -> str:
    """A row for each value, so that it reads as well for a thousand hosts as for two."""
    rows = []
    for name, values in found.items():
        for index, value in enumerate(dict.fromkeys(values.values())):
            holders = [label for label in values if values[label] == value]
            more = f" and {len(holders) - 3} more" * (len(holders) > 3)
            rows.append(("" if index else name, ", ".join(holders[:3]) + more, value))
    return table(rows) if rows else "Nothing differs."


def label_hosts(reports: Mapping[int, Report]) -> dict[str, Report]:
    """By host. Ranks are named only where those of one host differ."""
    labelled = {}
    for host in dict.fromkeys(report.host for report in reports.values()):
        kinds: dict[str, list[int]] = {}
        for rank, report in reports.items():
            if report.host == host:
                kinds.setdefault(repr(_facts(report)), []).append(rank)
        for ranks in kinds.values():
            labelled[host + f" ({describe_ranks(ranks)})" * (len(kinds) > 1)] = reports[ranks[0]]
    return labelled


def find_faults(hosts: Mapping[str, Report]) -> list[Finding]:
    """Each host's findings, told once, and those of hosts that do not belong together."""
    holders: dict[Finding, list[str]] = {}
    for label, report in hosts.items():
        for finding in report.findings:
            holders.setdefault(finding, []).append(label)
    findings = []
    for finding, labels in holders.items():
        where = "every host" if len(labels) == len(hosts) else ", ".join(labels)
        findings.append(replace(finding, message=f"On {where}: {finding.message}"))
    if unequal := [name for name in differences(hosts) if name in _MUST_MATCH]:
        message = f"The hosts have different versions of {' and '.join(unequal)}."
        fix = "pip install -r versions.txt  # made on a sound host by: pip freeze > versions.txt"
        findings.append(Finding("fault", "hosts-differ", message, fix))
    return sorted(findings, key=lambda each: each.severity)


def _facts(report: Report) -> dict[str, str]:
    facts = report.software | report.machine | report.fast_paths
    facts.pop("memory available", None)  # It differs from one moment to the next.
    site = report.software.get("torch folder", "").removesuffix("torch")
    for row in report.libraries:
        facts[row.name] = row.found or _ABSENT
        facts[f"{row.name}, asked for"] = row.wanted or _ABSENT
        facts[f"{row.name}, recorded"] = row.recorded or _ABSENT
        facts[f"{row.name}, file"] = row.path.removeprefix(site) or _ABSENT
    codes = sorted({f"{finding.code} ({finding.severity})" for finding in report.findings})
    return facts | {"findings": ", ".join(codes) or "none"}


def _texts(saved: Any) -> dict[str, Any]:
    if not all(isinstance(value, str) for value in saved.values()):
        raise TypeError
    return dict(saved)
