"""`notes`: what changed between two commits, by area."""

from collections import Counter

from tools.release import git
from tools.release.git import Commit, Refused
from tools.release.markdown import escape
from tools.release.rules import Rules, matching, read_rules

_OTHER = "Other"


def write_notes(span: str) -> str:
    first, dots, last = span.partition("..")
    if not first or not dots or last.startswith("."):
        raise Refused(f"Give a range such as v1.1.0..v1.2.0, and not {span!r}.")
    start, end = git.resolve(first), git.resolve(last or "HEAD")
    rules, commits, earlier = (
        read_rules(git.branch(git.MAIN)),
        git.log(end, f"^{start}"),
        git.log(start),
    )
    reverted, gone = git.find_reverted(commits), git.find_reverted(earlier)
    # What the last release had as a cherry-pick is no news.
    shipped = set(
        git.brought_by(id for each in earlier if each.id not in gone for id in each.sources)
    )
    inside = {id for commit in commits for id in (commit.id, *commit.sources)} - shipped
    news = [
        commit
        for commit in reversed(commits)
        if len(commit.parents) < 2 and commit.id not in reverted and commit.id not in shipped
        if not inside.intersection(git.undone_by(commit))
    ]
    areas: dict[str, list[Commit]] = {name: [] for name in (*rules.areas, _OTHER)}
    for commit in news:
        areas[_find_area(commit, rules)].append(commit)
    lines = [f"# Changes from {escape(first)} to {escape(last or 'HEAD')}"]
    for area, members in areas.items():
        entries = [f"- {escape(commit.subject)} ({commit.short})" for commit in members]
        lines += ["", f"## {escape(area)}", "", *entries] * bool(entries)
    known = _find_people(earlier)
    if names := sorted(
        {name for address, name in _find_people(news).items() if address not in known}
    ):
        lines += ["", "## First-time contributors", "", *(f"- {escape(name)}" for name in names)]
    return "\n".join(lines if news else [*lines, "", "None."])


def _find_area(commit: Commit, rules: Rules) -> str:
    """That of most of its files. Tests and docs that come with code do not count."""
    paths = git.changed_by(commit)
    votes = Counter(
        next((area for area, patterns in rules.areas.items() if matching([path], patterns)), _OTHER)
        for path in matching(paths, rules.code) or paths
    )
    return votes.most_common(1)[0][0] if votes else _OTHER


def _find_people(commits: list[Commit]) -> dict[str, str]:
    """Names by address, after .mailmap."""
    helpers = [each for commit in commits for each in commit.trailers("Co-authored-by")]
    text = "".join(f"{each}\n" for each in helpers if each.endswith(">") and "<" in each)
    people = [commit.author for commit in commits]
    people += git.git("check-mailmap", "--stdin", input=text).splitlines()
    parts = (person.rpartition("<") for person in people)
    return {address.lower(): name.strip() for name, _, address in parts}
