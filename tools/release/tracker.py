"""`status`: what has been asked for, merged into and taken out of a release."""

import re
from dataclasses import dataclass

from tools.release import git
from tools.release.git import Commit, Refused
from tools.release.markdown import escape
from tools.release.rules import read_rules

REASON, DISPENSATION = "Release-Reason", "Release-Dispensation"
_RELEASE = re.compile(r"release/([0-9]+\.[0-9]+)")


@dataclass(frozen=True)
class Entry:
    state: str
    commit: Commit
    branch: str = ""


def number_of(release: str) -> str:
    if not (match := _RELEASE.fullmatch(release)):
        raise Refused(f"A release's branch is named like release/1.2, and not {release!r}.")
    return match[1]


def find_releases() -> list[str]:
    return [name for name in git.branches("release/") if _RELEASE.fullmatch(name)]


def find_entries(release: str) -> list[Entry]:
    """Oldest first."""
    number, tip = number_of(release), git.branch(release)
    commits = git.log(tip, f"^{git.fork_point(tip, git.branch(git.MAIN))}")
    reverted, own = git.find_reverted(commits), {commit.id for commit in commits}
    entries = [
        Entry("reverted" if commit.id in reverted else "merged", commit)
        for commit in reversed(commits)
        if len(commit.parents) < 2
        if commit.trailers(REASON) or not own.intersection(git.undone_by(commit))
    ]
    for name in git.branches(f"pick/{number}/"):
        for first in git.log("--no-merges", "--reverse", git.branch(name), f"^{tip}")[:1]:
            # After a squash or a rebase, a merged request has another id, and its branch lives on.
            earlier = [
                each.commit
                for each in entries
                if set(each.commit.sources) & set(first.sources)
                or (not each.commit.sources and each.commit.title == first.title)
            ]
            if all(git.contains(first.id, commit.id) for commit in earlier):
                entries.append(Entry("requested", first, name))
    return entries


def describe(release: str) -> str:
    entries, main = find_entries(release), git.branch(git.MAIN)
    phase = read_rules(main).phases.get(number_of(release))
    gone = git.find_reverted(git.log("--regexp-ignore-case", "--grep=revert", main))
    states = [entry.state for entry in entries]
    counts = ", ".join(f"{states.count(s)} {s}" for s in ("requested", "merged", "reverted"))
    lines = [f"# {release}, {f'phase {phase}' if phase else 'not open'}: {counts}"]
    lines += ["", "| State | Commit | From | Reason | Subject | Notes |", "|---" * 6 + "|"] * bool(
        entries
    )
    for entry in entries:
        notes = [f"dispensation: {text}" for text in entry.commit.trailers(DISPENSATION)]
        notes += [
            f"reverted on main by {gone[id].short}" for id in entry.commit.sources if id in gone
        ]
        cells = [
            entry.state,
            entry.branch or entry.commit.short,
            " ".join(id[:10] for id in entry.commit.sources[-1:]),
            " ".join(entry.commit.trailers(REASON)[-1:]) or "none given",
            entry.commit.subject,
            "; ".join(notes),
        ]
        lines.append(f"| {' | '.join(map(escape, cells))} |")
    return "\n".join(lines)
