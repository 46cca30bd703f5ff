"""The self-test's report, as Markdown, JSON and JUnit, with nothing private in it."""

import getpass
import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from shoal._utils.formatting import printable
from shoal.errors import ConfigError

FILES = ("report.md", "report.json", "report.xml")
_SECRET = re.compile("TOKEN|SECRET|PASSW|KEY|CREDENTIAL|AUTH", re.IGNORECASE)
Hosts = Sequence[Mapping[str, str]]


@dataclass(frozen=True)
class Attempt:
    outcome: Literal["passed", "failed", "skipped"]
    detail: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Result:
    name: str
    attempts: list[Attempt]

    @property
    def status(self) -> str:
        last = self.attempts[-1].outcome
        return "flaky" if last == "passed" and len(self.attempts) > 1 else last

    @property
    def seconds(self) -> float:
        return sum(attempt.seconds for attempt in self.attempts)


def has_failed(results: Sequence[Result]) -> bool:
    return any(result.status == "failed" for result in results)


def publish(results: Sequence[Result], hosts: Hosts, ranks: int, folder: Path) -> None:
    """Prints the Markdown, and writes all three."""
    results = [
        Result(r.name, [replace(a, detail=scrub(a.detail)) for a in r.attempts]) for r in results
    ]
    hosts = [{name: scrub(value) for name, value in host.items()} for host in hosts]
    texts = [form(results, hosts, ranks) for form in (_markdown, _json, _junit)]
    print(texts[0], flush=True)
    try:
        for name, text in zip(FILES, texts, strict=True):
            (folder / name).write_text(text, "utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write the report to {folder}: {error.strerror}.") from None
    print(f"This is in {folder / FILES[0]}, beside {FILES[1]} and JUnit's {FILES[2]}.", flush=True)


def scrub(text: str) -> str:
    """Takes out tokens, home folders and the user's name."""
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


def _count(results: Sequence[Result]) -> Counter[str]:
    return Counter(result.status for result in results)


def _verdict(results: Sequence[Result]) -> str:
    return "FAILED" if has_failed(results) else "SUCCESS"


def _markdown(results: Sequence[Result], hosts: Hosts, ranks: int) -> str:
    counts = _count(results)
    rest = "".join(
        f", {counts[name]} {name}" for name in ("flaky", "failed", "skipped") if counts[name]
    )
    lines = [
        f"# Shoal self-test: {_verdict(results)}",
        "",
        f"{counts['passed']} of {len(results)} checks passed{rest}. Ranks: {ranks}. Hosts: "
        f"{len(hosts)}.",
        "",
        "| Check | Result | Seconds | Detail |",
        "|---|---|--:|---|",
    ]
    troubles = []
    for result in results:
        is_brief = result.status in ("passed", "skipped") and "\n" not in result.attempts[0].detail
        detail = _code(result.attempts[0].detail).replace("|", r"\|") if is_brief else "See below."
        lines.append(f"| {result.name} | {result.status} | {result.seconds:.1f} | {detail} |")
        for number, attempt in enumerate([] if is_brief else result.attempts, 1):
            troubles += ["", f"{result.name}, attempt {number}: {attempt.outcome}"]
            troubles += ["", *(f"    {line}" for line in attempt.detail.splitlines())] * bool(
                attempt.detail
            )
    alike: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for host in hosts:
        alike.setdefault(tuple(item for item in host.items() if item[0] != "host"), []).append(
            host["host"]
        )
    for facts, names in alike.items():
        lines += ["", f"Host{'s' * (len(names) > 1)} {', '.join(map(_code, names))}:", ""]
        lines += [f"- {name}: {_code(value)}" for name, value in facts]
    return "\n".join([*lines, *troubles, ""])


def _code(text: str) -> str:
    """Inside it nothing is markup, a link or a mention."""
    text = " ".join(text.split())
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    room = " " * (len(fence) > 1)
    return text and f"{fence}{room}{text}{room}{fence}"


def _json(results: Sequence[Result], hosts: Hosts, ranks: int) -> str:
    summary = {
        "format": 1,
        "result": _verdict(results),
        "passed": _count(results)["passed"],
        "total": len(results),
    }
    checks = [{"status": result.status, **asdict(result)} for result in results]
    return json.dumps(summary | {"ranks": ranks, "checks": checks, "hosts": hosts}, indent=2) + "\n"


def _junit(results: Sequence[Result], hosts: Hosts, ranks: int) -> str:
    """Reruns are recorded as Maven's Surefire does, which CI servers understand."""
    counts, add = _count(results), ElementTree.SubElement
    totals = {
        "tests": len(results),
        "failures": counts["failed"],
        "errors": 0,
        "skipped": counts["skipped"],
    }
    suite = ElementTree.Element(
        "testsuite", {k: str(v) for k, v in totals.items()}, name="shoal.selftest"
    )
    properties = add(suite, "properties")
    add(properties, "property", name="ranks", value=str(ranks))
    for host in hosts:
        for name, value in host.items():
            add(properties, "property", name=f"{host['host']}: {name}", value=value)
    for result in results:
        case = add(
            suite,
            "testcase",
            classname="shoal.selftest",
            name=result.name,
            time=f"{result.seconds:.3f}",
        )
        for number, attempt in enumerate(result.attempts):
            if attempt.outcome == "failed":
                tag = (
                    "flakyFailure"
                    if result.status != "failed"
                    else "rerunFailure"
                    if number
                    else "failure"
                )
                add(case, tag, message=attempt.detail.partition("\n")[0]).text = attempt.detail
            elif attempt.outcome == "skipped":
                add(case, "skipped", message=attempt.detail)
            elif attempt.detail:
                add(case, "system-out").text = attempt.detail
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode") + "\n"
