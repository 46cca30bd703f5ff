"""`pick`: prepares a cherry-pick on a branch of its own."""

import tempfile
from pathlib import Path

from tools.release import git, tracker
from tools.release.git import Commit, Refused
from tools.release.rules import ALLOWED, PATH, Rules, matching, read_rules


def pick(name: str, release: str, reason: str, dispensation: str) -> str:
    """Returns the new branch's name."""
    number, main = tracker.number_of(release), git.branch(git.MAIN)
    tip, rules = git.branch(release), read_rules(main)
    (commit,) = git.log("--max-count=1", git.resolve(name))
    if number not in rules.phases:
        raise Refused(f'{release} is not open. On main, add "{number}" = 1 to [phases] in {PATH}.')
    _require_landed(commit, main, may_skip_main=reason == "release-only")
    target = _name_branch(commit, release, tip)
    objections = _find_objections(commit, reason, rules.phases[number], rules)
    if objections and not dispensation:
        advice = 'If the release\'s manager allows it, add --dispensation "who, and why".'
        raise Refused("\n".join([*objections, advice]))
    trailers = [f"{tracker.REASON}: {reason}"]
    trailers += [f"{tracker.DISPENSATION}: {dispensation}"] * bool(dispensation)
    git.git("branch", "--no-track", target, _cherry_pick(commit, tip, release, target, trailers))
    return target


def _require_landed(commit: Commit, main: str, may_skip_main: bool) -> None:
    if not git.contains(main, commit.id) and not may_skip_main:
        raise Refused(f"{commit.short} has not landed on main. Merge it there first, or fetch.")
    reverted = git.find_reverted(git.log(main, *(f"^{id}" for id in commit.parents[:1])))
    for id in filter(reverted.__contains__, git.brought_by([commit.id])):
        raise Refused(
            f"{id[:10]} was reverted on main, by {reverted[id].short}. Pick what replaced it."
        )


def _name_branch(commit: Commit, release: str, tip: str) -> str:
    if git.contains(tip, commit.id):
        raise Refused(f"{commit.short} is in the history of {release} already.")
    earlier = [
        entry for entry in tracker.find_entries(release) if commit.id in entry.commit.sources
    ]
    for entry in earlier:
        if entry.state != "reverted":
            raise Refused(
                f"{commit.short} is {entry.state} already, as {entry.branch or entry.commit.short}."
            )
    again = f"-{len(earlier) + 1}" if earlier else ""
    return f"pick/{tracker.number_of(release)}/{commit.short}{again}"


def _find_objections(commit: Commit, reason: str, phase: int, rules: Rules) -> list[str]:
    objections, paths = [], git.changed_by(commit)
    if reason not in ALLOWED[phase]:
        objections.append(
            f"Phase {phase} takes only {', '.join(ALLOWED[phase])}, and not {reason}."
        )
    if reason == "docs" and (others := set(paths) - set(matching(paths, rules.docs))):
        objections.append(f"It is not only documentation: it changes {min(others)}.")
    is_no_fix = reason == "release-only" or git.undone_by(commit)
    has_test = matching(git.changed_by(commit, "--diff-filter=AM"), rules.tests)
    if (code := matching(paths, rules.code)) and not has_test and not is_no_fix:
        objections.append(f"It changes {code[0]}, and brings no test.")
    return objections


def _cherry_pick(commit: Commit, tip: str, release: str, target: str, trailers: list[str]) -> str:
    """In a worktree of its own, so that the user's is never touched."""
    recorded = "\n".join(trailers)
    with tempfile.TemporaryDirectory() as folder:
        tree = str(Path(folder, "tree"))
        git.git("worktree", "add", "--detach", tree, tip)
        try:
            mainline = ["--mainline=1"] * (len(commit.parents) > 1)
            try:
                git.git(
                    "-C",
                    tree,
                    "-c",
                    "rerere.enabled=false",
                    "cherry-pick",
                    "--no-commit",
                    *mainline,
                    commit.id,
                )
            except Refused:
                files = git.git("-C", tree, "diff", "-z", "--name-only", "--diff-filter=U").split(
                    "\0"
                )
                if not any(files):
                    raise
                raise Refused(
                    f"{commit.short} conflicts with {release} in: "
                    f"{', '.join(filter(None, files))}\nNothing has changed. Pick first what it "
                    "builds on, or resolve it by hand with `git cherry-pick -x` on a branch "
                    f"{target}, and end the message with:\n{recorded}"
                ) from None
            if not git.git("-C", tree, "diff", "--cached", "--name-only"):
                raise Refused(f"{release} has all the changes of {commit.short} already.")
            ending = f"(cherry picked from commit {commit.id})\n{recorded}"
            date = git.git(
                "show", "--no-patch", "--no-show-signature", "--format=%aI", commit.id
            ).strip()
            options = [
                f"--author={commit.author}",
                f"--date={date}",
                "--cleanup=whitespace",
                "--file=-",
            ]
            git.git(
                "-C", tree, "commit", *options, input=f"{commit.message.rstrip()}\n\n{ending}\n"
            )
            return git.git("-C", tree, "rev-parse", "HEAD").strip()
        finally:
            git.git("worktree", "remove", "--force", tree)
