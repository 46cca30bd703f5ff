"""What the tool asks of git."""

import re
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

MAIN = "main"


class Refused(Exception):
    """Says why, and what to do."""


@dataclass(frozen=True)
class Commit:
    id: str
    parents: list[str]
    author: str  # As "Name <address>".
    message: str

    @property
    def subject(self) -> str:
        return self.message.partition("\n")[0]

    @property
    def title(self) -> str:
        """The subject, without the number that a forge adds."""
        return _without_number(self.subject)

    @property
    def short(self) -> str:
        return self.id[:10]

    @property
    def sources(self) -> list[str]:
        """What it is a cherry-pick of."""
        return re.findall(r"\(cherry picked from commit ([0-9a-f]+)\)", self.message)

    def trailers(self, name: str) -> list[str]:
        # A squashed merge indents the messages that it joins.
        return re.findall(rf"^ *{name}: *(.*\S)", self.message, re.MULTILINE | re.IGNORECASE)


def git(*arguments: str, input: str | None = None) -> str:
    run = subprocess.run(
        ["git", *arguments], input=input, capture_output=True, encoding="utf-8", errors="replace"
    )
    if run.returncode:
        raise Refused(
            f"git {arguments[0]} failed: {(run.stderr or run.stdout).strip() or 'no result'}"
        )
    return run.stdout


def find(name: str) -> str | None:
    try:
        return git(
            "rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{commit}}"
        ).strip()
    except Refused:
        git("rev-parse", "--git-dir")  # Or it says that this is no repository.
        return None


def resolve(name: str) -> str:
    if not (commit := find(name)):
        raise Refused(f"There is no commit or branch {name!r}. Fetch it first.")
    return commit


def branch(name: str) -> str:
    """Origin's, where there is one: what has not been pushed has not landed."""
    if git("rev-parse", "--is-shallow-repository").strip() == "true":
        raise Refused("This clone lacks history. Run: git fetch --unshallow")
    return find(f"refs/remotes/origin/{name}") or find(f"refs/heads/{name}") or resolve(name)


def branches(prefix: str) -> list[str]:
    places = ("refs/heads/", "refs/remotes/origin/")
    names = git(
        "for-each-ref", "--format=%(refname)", *(place + prefix for place in places)
    ).split()
    return sorted({name.removeprefix(places[0]).removeprefix(places[1]) for name in names})


def log(*selection: str) -> list[Commit]:
    """Newest first, and no commit before its children."""
    text = git(
        "log",
        "-z",
        "--topo-order",
        "--no-show-signature",
        "--format=%H%n%P%n%aN <%aE>%n%B",
        *selection,
        "--",
    )
    entries = (entry.split("\n", 3) for entry in text.split("\0") if entry)
    return [
        Commit(id, parents.split(), author, message) for id, parents, author, message in entries
    ]


def contains(tip: str, commit: str) -> bool:
    return not git("rev-list", "--max-count=1", commit, f"^{tip}", "--")


def changed_by(commit: Commit, *options: str) -> list[str]:
    """For a merge, against its first parent. A renamed file counts under both names."""
    return changed(*commit.parents[:1], commit.id, *options)


def changed(*comparison: str) -> list[str]:
    names = git("diff-tree", "-r", "-z", "--root", "--name-only", "--no-commit-id", *comparison)
    return names.split("\0")[:-1]


def fork_point(tip: str, main: str) -> str:
    """Where a branch left main. It stays there even if one is later merged into the other."""
    trunk = set(git("rev-list", "--first-parent", main).split())
    return next((id for id in git("rev-list", "--first-parent", tip).split() if id in trunk), main)


def brought_by(ids: Iterable[str]) -> list[str]:
    """Those commits, with all that the merges among them brought."""
    targets = [log("--max-count=1", id)[0] for id in filter(None, map(find, ids))]
    return [
        each.id
        for target in targets
        for each in (log(target.id, f"^{target.parents[0]}") if target.parents else [target])
    ]


def undone_by(commit: Commit) -> list[str]:
    named = re.findall(r"This reverts commit ([0-9a-f]{7,64})", commit.message)
    # A squashed revert may keep only its subject.
    if (
        not named
        and len(commit.parents) == 1
        and (match := re.fullmatch('Revert "(.+)"', commit.title))
    ):
        title = _without_number(match[1])
        alike = log("--fixed-strings", f"--grep={title}", commit.parents[0])
        named = [each.id for each in alike if each.title == title][:1]
    return brought_by(named)


def find_reverted(commits: Sequence[Commit]) -> dict[str, Commit]:
    """By id, the revert that is in force. One that has itself been reverted is not."""
    reverted: dict[str, Commit] = {}
    for commit in commits:
        # A picked revert names main's commit, and undoes the pick of that.
        if ids := [id for id in (commit.id, *commit.sources) if id in reverted]:
            reverted[commit.id] = reverted[ids[0]]
        else:
            reverted |= dict.fromkeys(undone_by(commit), commit)
    return reverted


def _without_number(subject: str) -> str:
    return re.sub(r"( \(#[0-9]+\))+$", "", subject)
