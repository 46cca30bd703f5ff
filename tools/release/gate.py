"""`check`: may a branch be merged?"""

from collections.abc import Sequence
from pathlib import Path

from tools.release import git
from tools.release.junit import FAILED, PASSED, read_outcomes
from tools.release.markdown import escape
from tools.release.rules import matching, read_rules


def check_approvals(
    base: str, head: str, author: str, approvers: Sequence[str]
) -> tuple[bool, list[str]]:
    """By the base's rules, which a branch so cannot loosen for itself."""
    base, head = git.resolve(base), git.resolve(head)
    paths = git.changed(git.git("merge-base", base, head).strip(), head)
    given, lines, is_approved = set(map(_login, approvers)) - {_login(author), ""}, [], True
    for rule in read_rules(base).approvals:
        if touched := matching(paths, rule.paths):
            count = len(given & set(map(_login, rule.approvers)) if rule.approvers else given)
            is_approved &= count >= rule.count
            whose = f" from {', '.join(rule.approvers)}" * bool(rule.approvers)
            state = "met" if count >= rule.count else "MISSING"
            lines.append(
                escape(f"- {state}: {rule.name} ({touched[0]}) has {count} of {rule.count}{whose}")
            )
    return is_approved, ["## Approvals", "", *lines]


def check_tests(results: Sequence[Path], base_results: Sequence[Path]) -> tuple[bool, list[str]]:
    ours, theirs = read_outcomes(results), read_outcomes(base_results)
    kinds: dict[str, list[str]] = {"New failures": [], "Flaky": [], "Already broken": []}
    for name in sorted(name for name, outcomes in ours.items() if FAILED in outcomes):
        before = theirs.get(name, set())
        if PASSED in ours[name] or before == {PASSED, FAILED}:
            kinds["Flaky"].append(name)
        else:
            kinds["Already broken" if FAILED in before else "New failures"].append(name)
    kinds["Run on the base only"] = sorted(
        name for name in theirs if theirs[name] and not ours.get(name)
    )
    lines = [f"## Tests: {len(ours)}"]
    for kind, names in kinds.items():
        lines += ["", f"{kind}: {len(names)}", *(f"- {escape(name)}" for name in names)]
    return not kinds["New failures"], lines


def _login(name: str) -> str:
    return name.strip().removeprefix("@").lower()
