"""What the doctor found, as the JSON that it prints, and as text."""

import textwrap
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from shoal._utils.formatting import printable, table

FORMAT = 1


@dataclass(frozen=True)
class Finding:
    severity: Literal["fault", "warning"]
    code: str
    message: str
    fix: str


@dataclass(frozen=True)
class Row:
    """A component. What is not known is empty."""

    name: str
    wanted: str  # By torch.
    recorded: str  # By the installer.
    found: str  # In the file that would be loaded.
    evidence: str  # For that: "contents", "file name", "record" or "soname".
    path: str
    via: str


@dataclass
class Report:
    host: str
    machine: dict[str, str]
    fast_paths: dict[str, str]
    software: dict[str, str] = field(default_factory=dict)
    libraries: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @property
    def is_sound(self) -> bool:
        return all(finding.severity != "fault" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "sound": self.is_sound, **asdict(self)}

    def as_text(self) -> str:
        parts = [table([*facts.items()]) for facts in (self.software, self.machine) if facts]
        parts.append(table([("Fast paths", ""), *self.fast_paths.items()]))
        if self.libraries:
            parts.append(self._describe_libraries())
        return "\n\n".join([*parts, describe_findings(self.findings)])

    def _describe_libraries(self) -> str:
        rows: list[tuple[str, ...]] = [
            ("", "torch asks for", "recorded", "in the file", "found by", "file")
        ]
        site = self.software.get("torch folder", "").removesuffix("torch")
        for row in self.libraries:
            found = row.found + "*" * (row.evidence == "record")
            path = row.path.replace(site, ".../", 1) if row.path.startswith(site) else row.path
            cells = (row.wanted, row.recorded, found, row.via, path)
            rows.append((row.name, *(cell or "-" for cell in cells)))
        note = "\n* The file states no version, and is the one that this wheel installed."
        return table(rows) + note * any(row.evidence == "record" for row in self.libraries)


def describe_findings(findings: Sequence[Finding]) -> str:
    parts = []
    for finding in findings:
        lines = textwrap.wrap(
            printable(f"{finding.severity.upper()}: {finding.message}"),
            width=100,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        )
        parts.append("\n".join([*lines, f"  Fix: {printable(finding.fix)}"]))
    faults = sum(finding.severity == "fault" for finding in findings)
    counts = {"fault": faults, "warning": len(findings) - faults}
    tally = ", ".join(
        f"{count or 'no'} {name}{'s' * (count != 1)}" for name, count in counts.items()
    )
    return "\n\n".join([*parts, f"{'Not sound' if faults else 'Sound'}: {tally}."])
