"""The self-test's report as Markdown, JSON and JUnit, with private details redacted."""

import getpass
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from shoal._utils.formatting import printable
from shoal.diagnostics.doctor.runner import run_checks
from shoal.errors import ConfigError

FILES = ("report.md", "report.json", "report.xml")
_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
_HOST_FACTS = ("OS", "kernel", "CPU", "GPUs", "NVIDIA driver", "Python", "Shoal", "torch", "NCCL")


@dataclass(frozen=True)
class RunResult:
    """One run of a check. A rank's is "aborted" if it failed only because another rank had."""

    outcome: Literal["passed", "failed", "skipped", "aborted"]
    detail: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class CheckResult:
    name: str
    attempts: list[RunResult]

    @property
    def status(self) -> str:
        last = self.attempts[-1].outcome
        return "flaky" if last == "passed" and len(self.attempts) > 1 else last

    @property
    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)


def check_host() -> tuple[dict[str, str], RunResult]:
    """Runs the doctor, and returns this host's facts and the result of the "environment" check."""
    started, report = time.perf_counter(), run_checks(sys.executable, os.environ)
    known = report.machine | report.software | {row.name: row.found for row in report.libraries}
    facts = {"host": report.host} | {name: known.get(name) or "none" for name in _HOST_FACTS}
    notes = [f"{each.severity}: {each.message}" for each in report.findings]
    notes += ["`shoal doctor` has the fixes."] * bool(notes)  # They may quote private variables.
    seconds = time.perf_counter() - started
    return facts, RunResult("passed" if report.is_sound else "failed", "\n".join(notes), seconds)


class Report:
    def __init__(
        self, results: Sequence[CheckResult], hosts: Sequence[Mapping[str, str]], ranks: int
    ) -> None:
        self._results = [
            CheckResult(each.name, [replace(a, detail=_redact(a.detail)) for a in each.attempts])
            for each in results
        ]
        self._hosts = [{name: _redact(value) for name, value in host.items()} for host in hosts]
        self._ranks, self._counts = ranks, Counter(result.status for result in results)
        self.has_failed = self._counts["failed"] > 0
        self._verdict = "FAILED" if self.has_failed else "SUCCESS"

    def publish(self, folder: Path) -> None:
        """Prints the Markdown, and writes all three forms to `folder`."""
        texts = [self._markdown(), self._json(), self._junit()]
        print(texts[0], flush=True)
        try:
            for name, text in zip(FILES, texts, strict=True):
                (folder / name).write_text(text, "utf-8")
        except OSError as error:
            raise ConfigError(f"Cannot write the report to {folder}: {error.strerror}.") from None
        print(f"Saved as {folder / FILES[0]}, with {FILES[1]} and JUnit's {FILES[2]}.", flush=True)

    def _markdown(self) -> str:
        counts = self._counts
        others = [f"{counts[key]} {key}" for key in ("flaky", "failed", "skipped") if counts[key]]
        summary = ", ".join([f"{counts['passed']} of {counts.total()} checks passed", *others])
        lines = [
            f"# Shoal self-test: {self._verdict}\n",
            f"{summary}. Ranks: {self._ranks}. Hosts: {len(self._hosts)}.\n",
            "| Check | Result | Seconds | Detail |",
            "|---|---|--:|---|",
        ]
        details = []
        for result in self._results:
            first = result.attempts[0].detail
            fits = result.status in ("passed", "skipped") and "\n" not in first
            cell = _code_span(first).replace("|", r"\|") if fits else "See below."
            lines.append(f"| {result.name} | {result.status} | {result.seconds:.1f} | {cell} |")
            for number, attempt in enumerate([] if fits else result.attempts, 1):
                details += ["", f"{result.name}, attempt {number}: {attempt.outcome}"]
                if attempt.detail:
                    details += ["", *(f"    {line}" for line in attempt.detail.splitlines())]
        hosts_by_facts = defaultdict(list)
        for host in self._hosts:
            facts = (f"- {key}: {_code_span(host[key])}" for key in host if key != "host")
            hosts_by_facts["\n".join(facts)].append(_code_span(host["host"]))
        for text, names in hosts_by_facts.items():
            lines += ["", f"Host{'s' * (len(names) > 1)} {', '.join(names)}:", "", text]
        return "\n".join([*lines, *details, ""])

    def _json(self) -> str:
        content = {
            "format": 1,
            "result": self._verdict,
            "passed": self._counts["passed"],
            "total": len(self._results),
            "ranks": self._ranks,
            "checks": [{"status": result.status, **asdict(result)} for result in self._results],
            "hosts": self._hosts,
        }
        return json.dumps(content, indent=2) + "\n"

    def _junit(self) -> str:
        """Reruns are recorded as Maven's Surefire does, which CI servers understand."""
        counts, add, name = self._counts, ElementTree.SubElement, "shoal.selftest"
        tests, failures, skipped = map(str, (counts.total(), counts["failed"], counts["skipped"]))
        suite = ElementTree.Element(
            "testsuite", tests=tests, failures=failures, errors="0", skipped=skipped, name=name
        )
        properties = add(suite, "properties")
        add(properties, "property", name="ranks", value=str(self._ranks))
        for host in self._hosts:
            for key, value in host.items():
                add(properties, "property", name=f"{host['host']}: {key}", value=value)
        for each in self._results:
            seconds = f"{each.seconds:.3f}"
            case = add(suite, "testcase", classname=name, name=each.name, time=seconds)
            for number, attempt in enumerate(each.attempts):
                if attempt.outcome == "failed":
                    tag = "rerunFailure" if number else "failure"
                    tag = tag if each.status == "failed" else "flakyFailure"
                    add(case, tag, message=attempt.detail.partition("\n")[0]).text = attempt.detail
                elif attempt.outcome == "skipped":
                    add(case, "skipped", message=attempt.detail)
                elif attempt.detail:
                    add(case, "system-out").text = attempt.detail
        ElementTree.indent(suite)
        return ElementTree.tostring(suite, "unicode") + "\n"


def _redact(text: str) -> str:
    """Removes tokens, passwords in URLs, home folders and the user's name."""
    for name, value in os.environ.items():
        if _SECRET.search(name) and len(value) >= 8:
            text = text.replace(value, "[secret]")
    text = re.sub(r"(?<=://)[^/@\s]+@", "[secret]@", text)
    if len(home := os.path.expanduser("~").rstrip("/")) > 1:
        text = re.sub(re.escape(home) + r"(?![\w.-])", "~", text)
    text = re.sub(r"/(home|[Uu]sers)/[^/\s]+", r"/\1/[user]", text)
    with suppress(OSError, KeyError):
        if (user := getpass.getuser()) != "root":
            text = re.sub(rf"(?i)(?<![a-z]){re.escape(user)}(?![a-z])", "[user]", text)
    return "\n".join(map(printable, text.splitlines()))


def _code_span(text: str) -> str:
    """Quotes `text` so that nothing in it is rendered as markup, a link or a mention."""
    text = " ".join(text.split())
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    padding = " " * (len(fence) > 1)
    return text and f"{fence}{padding}{text}{padding}{fence}"
