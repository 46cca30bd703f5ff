"""The doctor's report on one host, and its text and JSON forms."""

import json
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, Literal

from shoal._utils.formatting import printable, table

FORMAT = 1
MAX_REPORT_BYTES = 1 << 20


@dataclass(frozen=True)
class Finding:
    """A problem and the command that fixes it. An environment with no fault is *sound*."""

    severity: Literal["fault", "warning"]
    code: str
    message: str
    fix: str


fault, warning = partial(Finding, "fault"), partial(Finding, "warning")


@dataclass(frozen=True)
class LibraryRow:
    """The three versions of a component, and its file. Unknown values are empty."""

    name: str
    wanted: str  # By torch.
    recorded: str  # By the installer.
    found: str  # In the file that would be loaded.
    evidence: str  # The source of `found`: "contents", "file name", "record" or "soname".
    path: str
    via: str


@dataclass
class Report:
    host: str
    machine: dict[str, str]
    fast_paths: dict[str, str]
    software: dict[str, str] = field(default_factory=dict)
    libraries: list[LibraryRow] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)

    @property
    def site_packages(self) -> str:
        return self.software.get("torch folder", "").removesuffix("torch")

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "sound": self.is_sound, **asdict(self)}

    def as_text(self) -> str:
        parts = [table([*facts.items()]) for facts in (self.software, self.machine) if facts]
        parts.append(table([("Fast paths", ""), *self.fast_paths.items()]))
        if self.libraries:
            parts.append(self._describe_libraries())
        return "\n\n".join([*parts, describe_findings(self.findings)])

    def _describe_libraries(self) -> str:
        rows = [["", "torch asks for", "recorded", "in the file", "found by", "file"]]
        site = self.site_packages
        for row in self.libraries:
            found = row.found + "*" * (row.evidence == "record")
            path = row.path.replace(site, ".../", 1) if row.path.startswith(site) else row.path
            cells = (row.name, row.wanted, row.recorded, found, row.via, path)
            rows.append([cell or "-" for cell in cells])
        note = "\n* The file states no version, and is the one that this wheel installed."
        return table(rows) + note * any(row.evidence == "record" for row in self.libraries)


def parse_report(data: bytes) -> Report:
    """Raises a ValueError whose text continues a sentence that starts with the file's name."""
    if len(data) > MAX_REPORT_BYTES:
        raise ValueError("is over 1 MiB, so it is not a report of `shoal doctor`")
    try:
        saved = json.loads(data)
        if (number := saved["format"]) == FORMAT:
            facts = {name: saved[name] for name in ("machine", "fast_paths", "software")}
            tables = [{"": saved["host"]}, *facts.values(), *saved["libraries"], *saved["findings"]]
            if not all(isinstance(value, str) for each in tables for value in each.values()):
                raise TypeError
            libraries = [LibraryRow(**row) for row in saved["libraries"]]
            findings = [Finding(**finding) for finding in saved["findings"]]
            return Report(saved["host"], libraries=libraries, findings=findings, **facts)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise ValueError("is not a complete report of `shoal doctor` on one host") from None
    raise ValueError(f"has format {number!r:.20}, and this Shoal reads {FORMAT}")


def describe_findings(findings: Sequence[Finding]) -> str:
    wrapper = textwrap.TextWrapper(100, "", "  ", break_long_words=False, break_on_hyphens=False)
    parts = []
    for finding in findings:
        message = wrapper.fill(printable(f"{finding.severity.upper()}: {finding.message}"))
        parts.append(f"{message}\n  Fix: {printable(finding.fix)}")
    faults = sum(finding.severity == "fault" for finding in findings)
    counts = {"fault": faults, "warning": len(findings) - faults}
    summary = ", ".join(f"{n or 'no'} {name}{'s' * (n != 1)}" for name, n in counts.items())
    return "\n\n".join([*parts, f"{'Not sound' if faults else 'Sound'}: {summary}."])
