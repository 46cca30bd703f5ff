"""The rules file, as a given commit has it."""

import tomllib
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from tools.release.git import Refused, git

PATH = "tools/release/rules.toml"
ALLOWED = {
    1: ("regression", "critical", "new-feature-fix", "docs", "release-only"),
    2: ("critical",),
}


@dataclass(frozen=True)
class Approval:
    name: str
    paths: list[str]
    count: int
    approvers: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    code: list[str]
    tests: list[str]
    docs: list[str]
    phases: dict[str, int]
    approvals: list[Approval]
    areas: dict[str, list[str]]


def read_rules(commit: str) -> Rules:
    text = git("show", f"{commit}:{PATH}").removeprefix("\ufeff")
    try:
        saved: dict[str, Any] = tomllib.loads(text)
        saved["approvals"] = [Approval(**each) for each in saved["approvals"]]
        rules = Rules(**saved)
        lists = [rules.code, rules.tests, rules.docs, *rules.areas.values()]
        lists += [each for rule in rules.approvals for each in (rule.paths, rule.approvers)]
        if not all(
            isinstance(each, list) and all(isinstance(x, str) for x in each) for each in lists
        ):
            raise ValueError("paths and approvers must be lists of texts")
        if not all(type(rule.count) is int and rule.count >= 0 for rule in rules.approvals):
            raise ValueError("a count must be a whole number")
        if not all(phase in list(ALLOWED) for phase in rules.phases.values()):
            raise ValueError('a phase is 1 or 2, under a name in quotes, as in "0.1" = 1')
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise Refused(f"{PATH} is not valid in {commit[:10]}: {error}") from None
    return rules


def matching(paths: Iterable[str], patterns: list[str]) -> list[str]:
    return [path for path in paths if any(fnmatchcase(path, pattern) for pattern in patterns)]
