"""Compares reports: two saved files, or those of a job's ranks."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_ranks, table
from shoal.diagnostics.doctor import report
from shoal.diagnostics.doctor.report import Finding, Report, describe_findings, fault
from shoal.errors import ConfigError

_ABSENT = "-"
# Ranks whose versions of these differ may hang, or compute different results.
_MUST_MATCH = ("Shoal", "torch", "NCCL", "NVSHMEM")


class JobReport:
    """The differences between a job's hosts, and each of their findings once."""

    def __init__(self, reports: Mapping[int, Report], world_size: int) -> None:
        count = len({each.host for each in reports.values()})
        self._title = f"{len(reports)} of {world_size} ranks, on {count} host{'s' * (count > 1)}."
        self._hosts = _label_by_host(reports)
        self._differences = differences(self._hosts)
        findings = self._find_problems(absent=set(range(world_size)) - set(reports))
        self._findings = sorted(findings, key=lambda each: each.severity)
        self.is_sound = all(finding.severity != "fault" for finding in self._findings)

    def as_json(self) -> dict[str, Any]:
        return {
            "format": report.FORMAT,
            "sound": self.is_sound,
            "differences": self._differences,
            "findings": [*map(asdict, self._findings)],
            "hosts": {label: each.as_json() for label, each in self._hosts.items()},
        }

    def as_text(self) -> str:
        parts = describe_differences(self._differences), describe_findings(self._findings)
        return "\n\n".join([self._title, *parts])

    def _find_problems(self, absent: set[int]) -> Iterator[Finding]:
        if absent:
            message = f"No report came from {describe_ranks(absent)}."
            yield fault("absent-rank", message, "shoal doctor  # on that host alone")
        for finding in dict.fromkeys(f for each in self._hosts.values() for f in each.findings):
            labels = [label for label, each in self._hosts.items() if finding in each.findings]
            where = "every host" if len(labels) == len(self._hosts) else ", ".join(labels)
            yield replace(finding, message=f"On {where}: {finding.message}")
        if unequal := [name for name in self._differences if name in _MUST_MATCH]:
            message = f"The hosts have different versions of {' and '.join(unequal)}."
            fix = "pip install -r versions.txt  # made on a good host by: pip freeze > versions.txt"
            yield fault("hosts-differ", message, fix)


def read_report(path: Path) -> Report:
    try:
        with path.open("rb") as file:
            return report.parse_report(file.read(report.MAX_REPORT_BYTES + 1))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        fix = "Make one with: shoal doctor --json > report.json"
        raise ConfigError(f"{path} {error}. {fix}") from None


def differences(reports: Mapping[str, Report]) -> dict[str, dict[str, str]]:
    """The facts on which the labelled reports disagree, by fact and then by label."""
    facts = {label: _facts(each) for label, each in reports.items()}
    names = dict.fromkeys(name for each in facts.values() for name in each)
    rows = {name: {label: facts[label].get(name, _ABSENT) for label in facts} for name in names}
    return {name: row for name, row in rows.items() if len(set(row.values())) > 1}


def describe_differences(found: Mapping[str, Mapping[str, str]]) -> str:
    """A table with a row per value and not per host, so that it stays short for many hosts."""
    rows = []
    for name, values in found.items():
        for index, value in enumerate(dict.fromkeys(values.values())):
            labels = [label for label in values if values[label] == value]
            more = f" and {len(labels) - 3} more" * (len(labels) > 3)
            rows.append(("" if index else name, ", ".join(labels[:3]) + more, value))
    return table(rows) if rows else "Nothing differs."


def _label_by_host(reports: Mapping[int, Report]) -> dict[str, Report]:
    """One report per host. A label also names ranks if the reports of its host differ."""
    groups: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, each in reports.items():
        groups[each.host][repr(_facts(each))].append(rank)
    return {
        host + f" ({describe_ranks(ranks)})" * (len(variants) > 1): reports[ranks[0]]
        for host, variants in groups.items()
        for ranks in variants.values()
    }


def _facts(host: Report) -> dict[str, str]:
    facts = host.software | host.machine | host.fast_paths
    facts.pop("memory available", None)  # It differs from one moment to the next.
    for row in host.libraries:
        facts[row.name] = row.found or _ABSENT
        facts[f"{row.name}, asked for"] = row.wanted or _ABSENT
        facts[f"{row.name}, recorded"] = row.recorded or _ABSENT
        facts[f"{row.name}, file"] = row.path.removeprefix(host.site_packages) or _ABSENT
    codes = sorted({f"{finding.code} ({finding.severity})" for finding in host.findings})
    return facts | {"findings": ", ".join(codes) or "none"}
