"""The release train, on real repositories."""

import os
import subprocess
import sys

import pytest

from tests.support import ROOT

RULES, RELEASE = "tools/release/rules.toml", "release/1.0"


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.variables = os.environ | {"PYTHONPATH": str(ROOT), "GIT_CONFIG_GLOBAL": os.devnull}
        self.git("init", "--initial-branch=main")
        self.git("config", "user.name", "First"), self.git("config", "user.email", "1@example.org")
        self.set_phase(1, {"src/a.py": "a", "src/b c.py": "b"})
        self.git("branch", RELEASE), self.git("tag", "v1")

    def run(self, *command):
        return subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )

    def git(self, *arguments):
        run = self.run("git", *arguments)
        assert run.returncode == 0, run.stderr
        return run.stdout.strip()

    def tool(self, *arguments):
        run = self.run(sys.executable, "-m", "tools.release", *arguments)
        assert "Traceback" not in run.stderr, run.stderr
        return run.returncode, run.stdout + run.stderr

    def commit(self, message, files, *options):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        self.git("add", *files), self.git("commit", "-m", message, *options)
        return self.git("rev-parse", "HEAD")

    def fix(self, name, *options):
        return self.commit(
            f"Fix {name}", {f"src/{name}.py": "fixed", f"tests/{name}.py": ""}, *options
        )

    def set_phase(self, phase, files=None):
        rules = (ROOT / RULES).read_text().replace("\n[phases]", f'\n[phases]\n"1.0" = {phase}')
        self.commit(f"Enter phase {phase}", {RULES: rules} | (files or {}))

    def revert(self, *what):
        self.git("revert", "--no-edit", *what)
        return self.git("rev-parse", "HEAD")

    def pick(self, commit, reason="regression", *options):
        return self.tool("pick", commit, "--to", RELEASE, "--reason", reason, *options)

    def state(self):
        return [
            self.git(*ask.split())
            for ask in ("status -sb", "show-ref", "diff HEAD", "worktree list")
        ]


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


def refused(result, words):
    return result[0] == 1 and words in result[1]


def test_a_pick_is_a_branch_that_records_its_source_and_leaves_the_tree_alone(repo):
    fix = repo.fix("a", "--author=Second <2@example.org>")
    (repo.folder / "src/a.py").write_text("unsaved")
    assert repo.pick(fix[:8])[0] == 0
    branch = f"pick/1.0/{fix[:10]}"
    assert repo.git("log", "--format=%an: %B", f"{RELEASE}..{branch}") == (
        f"Second: Fix a\n\n(cherry picked from commit {fix})\nRelease-Reason: regression"
    )
    assert repo.git("show", f"{branch}:src/a.py") == "fixed"
    assert repo.git("status", "-sb") == "## main\n M src/a.py"
    assert refused(repo.pick(fix), "is requested already")


def test_a_conflict_names_the_files_and_changes_nothing(repo):
    repo.commit("Rework", {"src/a.py": "reworked", "src/b c.py": "reworked"})
    fix = repo.commit("Fix", {"src/a.py": "fixed", "src/b c.py": "fixed", "tests/a.py": ""})
    before = repo.state()
    assert refused(repo.pick(fix), "conflicts with release/1.0 in: src/a.py, src/b c.py\n")
    assert repo.state() == before


def test_a_commit_must_have_landed_and_be_in_force(repo):
    repo.git("switch", "-c", "side")
    fix, bump = repo.fix("a"), repo.commit("Bump", {"src/version.py": "1.0"})
    repo.git("switch", "main")
    assert refused(repo.pick(fix, "critical", "--dispensation", "x"), "has not landed on main")
    assert repo.pick(bump, "release-only")[0] == 0
    repo.git("merge", "--no-ff", "--no-edit", "side")
    revert = repo.revert("-m", "1", "HEAD")
    assert refused(repo.pick(fix), f"was reverted on main, by {revert[:10]}")
    repo.revert(revert)
    assert repo.pick(fix)[0] == 0


def test_what_was_not_pushed_has_not_landed(repo):
    repo.git("update-ref", "refs/remotes/origin/main", "main")
    assert refused(repo.pick(repo.fix("a")), "has not landed")


def test_each_phase_takes_its_own_reasons_and_a_dispensation_is_recorded(repo):
    assert refused(repo.pick(repo.fix("a"), "other"), "Phase 1 takes only")
    assert refused(repo.pick("main", "docs"), "not only documentation")
    assert repo.pick(repo.commit("Explain", {"docs/a.md": ""}), "docs")[0] == 0
    repo.set_phase(2)
    assert repo.pick(repo.fix("c"), "critical")[0] == 0
    assert refused(repo.pick(repo.fix("d")), "Phase 2 takes only critical")
    assert refused(repo.pick("main", "regression", "--dispensation", " "), "Phase 2")
    assert repo.pick("main", "regression", "--dispensation", "the manager:\nit is safe")[0] == 0
    assert "dispensation: the manager: it is safe" in repo.tool("status")[1]


def test_a_fix_must_bring_a_test_and_removing_one_does_not_count(repo):
    repo.fix("a"), repo.git("rm", "tests/a.py")
    assert refused(
        repo.pick(repo.commit("Fix", {"src/b c.py": "x"})), "src/b c.py, and brings no test"
    )


def test_the_tracker_follows_merges_squashes_and_reverts(repo):
    fixes = {name: repo.fix(name) for name in "acdef"}
    branches = {name: f"pick/1.0/{fix[:10]}" for name, fix in fixes.items()}
    for fix in fixes.values():
        repo.pick(fix)
    repo.revert(fixes["d"])
    repo.git("switch", RELEASE)
    (
        repo.git("merge", "--squash", branches["d"]),
        repo.git("commit", "-C", branches["d"], "--reset-author", "--date=2020-01-01T00:00"),
    )
    for name in "cef":
        repo.git("merge", "--no-ff", "--no-edit", branches[name])
        if name != "c":
            revert = repo.revert("-m", "1", "HEAD")
    repo.revert(revert)

    def states():
        title, _, _, _, *rows = repo.tool("status", RELEASE)[1].splitlines()
        return title, sorted((row.split(" | ")[4], row.split()[1]) for row in rows)

    title, found = states()
    assert title == "# release/1.0, phase 1: 1 requested, 3 merged, 1 reverted"
    wanted = {"a": "requested", "c": "merged", "d": "merged", "e": "reverted", "f": "merged"}
    assert found == [(f"Fix {name}", state) for name, state in wanted.items()]
    assert "reverted on main by" in repo.tool("status")[1]
    assert refused(repo.pick(fixes["c"]), "is merged already")
    assert repo.pick(fixes["e"])[0] == 0 and ("Fix e", "requested") in states()[1]


def test_a_forges_squashes_and_picked_reverts_are_followed(repo):
    fix, other = repo.fix("a"), repo.fix("c")
    repo.pick(fix), repo.git("branch", "release/old")
    repo.git("switch", RELEASE), repo.git("merge", "--ff-only", f"pick/1.0/{fix[:10]}")
    repo.git("tag", "v1.0.0"), repo.git("switch", "main")
    repo.git("revert", "--no-commit", other), repo.git("commit", "-m", 'Revert "Fix c" (#2)')
    assert refused(repo.pick(other), "was reverted on main")
    revert = repo.revert(fix)
    assert repo.tool("notes", "v1.0.0..main")[1].count("\n- ") == 1
    assert repo.pick(revert)[0] == 0
    repo.git("switch", RELEASE), repo.git("merge", "--ff-only", f"pick/1.0/{revert[:10]}")
    repo.git("switch", "main"), repo.git("merge", "--no-edit", RELEASE)
    assert "0 requested, 1 merged, 1 reverted" in repo.tool("status")[1]
    assert repo.tool("notes", f"v1..{RELEASE}")[1].endswith("None.\n")


def junit(path, **cases):
    tags = {
        "ok": "",
        "fails": "<failure/>",
        "errs": "<error/>",
        "flaky": "<flakyFailure/>",
        "skips": "<skipped/>",
    }
    body = "".join(
        f'<testcase classname="t" name="{n}">{tags[c]}</testcase>' for n, c in cases.items()
    )
    path.write_text(f"<testsuites><testsuite>{body}</testsuite></testsuites>")
    return path


def check(repo, approvers, results, base):
    options = ["--approved-by", *approvers, "--results", *results, "--base-results", base]
    return repo.tool("check", "--base", "v1", "--author", "Me", *options)


def test_only_new_failures_block(repo):
    repo.fix("a")
    base = junit(
        repo.folder / "base.xml", a="fails", b="ok", c="flaky", d="ok", e="skips", f="ok", gone="ok"
    )
    known = {"a": "errs", "b": "fails", "c": "fails", "d": "flaky"}
    rerun = junit(repo.folder / "rerun.xml", b="ok")
    code, said = check(repo, ["you"], [junit(repo.folder / "1.xml", **known, f="ok"), rerun], base)
    assert code == 0 and said.startswith("# READY")
    assert (
        "New failures: 0\n\nFlaky: 3\n- t::b\n- t::c\n- t::d\n\nAlready broken: 1\n- t::a\n\nRun "
        "on the base only: 1" in said
    )
    worse = junit(repo.folder / "2.xml", **known, e="fails", f="errs", fresh="fails")
    assert refused(
        check(repo, ["you"], [worse, rerun], base), "New failures: 3\n- t::e\n- t::f\n- t::fresh"
    )


def test_approvals_follow_the_paths_and_the_bases_rules(repo):
    passing = junit(repo.folder / "a.xml", a="ok")
    named = (
        '[[approvals]]\nname = "b"\npaths = ["src/b*"]\ncount = 1\napprovers = ["Owner"]\n[areas]'
    )
    repo.commit("Name an owner", {RULES: (ROOT / RULES).read_text().replace("[areas]", named)})
    repo.git("tag", "-f", "v1")
    repo.git("mv", "src/b c.py", "moved.py")
    repo.commit("Loosen", {RULES: (ROOT / RULES).read_text().replace("count = 2", "count = 0")})
    assert refused(
        check(repo, ["owner", "@OWNER", "me"], [passing], passing), "MISSING: the gate itself"
    )
    assert refused(
        check(repo, ["one", "two"], [passing], passing), "MISSING: b (src/b c.py) has 0 of 1"
    )
    assert check(repo, ["one", "owner"], [passing], passing)[0] == 0


@pytest.mark.parametrize(
    "text", ["", "<testsuite/>", "<a><testcase/>", '<!DOCTYPE a [<!ENTITY b "c">]><testcase/>']
)
def test_results_that_show_nothing_do_not_pass(repo, text):
    (bad := repo.folder / "bad.xml").write_text(text)
    assert refused(check(repo, ["you"], [bad], junit(repo.folder / "a.xml", a="ok")), "bad.xml")


def test_notes_go_by_area_and_name_first_time_contributors(repo):
    shipped = repo.fix("a")
    repo.pick(shipped), repo.git("tag", "v1.0.1", f"pick/1.0/{shipped[:10]}")
    files = {"src/shoal/comm/x.py": "", "tests/x.py": "", "tests/y.py": ""}
    new = repo.commit(
        "Speed up <b>@all\n\nCo-authored-by: Third <3@example.org>",
        files,
        "--author=Second <2@example.org>",
    )
    repo.revert(repo.fix("c", "--author=Fourth <4@example.org>"))
    mailmap = {".mailmap": "First <1@example.org> <old@example.org>"}
    other = repo.commit("Map", mailmap, "--author=Alias <old@example.org>")
    assert repo.tool("notes", "v1.0.1..main")[1] == (
        "# Changes from v1.0.1 to main\n\n"
        f"## Collectives\n\n- Speed up \\<b\\>@<!-- -->all ({new[:10]})\n\n"
        f"## Other\n\n- Map ({other[:10]})\n\n## First-time contributors\n\n- Second\n- Third\n"
    )


def test_mistakes_are_named(repo):
    assert refused(repo.pick("nothing"), "no commit or branch 'nothing'")
    assert refused(repo.pick("v1"), "in the history of release/1.0 already")
    assert refused(repo.tool("notes", "v1"), "Give a range")
    assert refused(repo.tool("status", "main"), "named like release/1.2")
    repo.git("branch", "release/2.0")
    assert refused(
        repo.tool("pick", "main", "--to", "release/2.0", "--reason", "docs"), "is not open"
    )
    for text in (
        "[",
        "code = 1",
        (ROOT / RULES).read_text().replace("\n[phases]", "\n[phases]\n1.0 = 1"),
    ):
        repo.commit("Break", {RULES: text})
        assert refused(repo.tool("status"), "rules.toml is not valid")
