"""`shoal selftest`, on a healthy host and with injected faults."""

import getpass
import json
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from shoal.diagnostics.selftest import report
from shoal.diagnostics.selftest.report import CheckResult, Report, RunResult
from tests.support import ranks
from tests.support.commands import ENVIRONMENT, SHOAL, on_hosts, shoal
from tests.support.namespaces import FIRST


def statuses(folder):
    return {
        c["name"]: c["status"] for c in json.loads((folder / "report.json").read_text())["checks"]
    }


@pytest.mark.slow
def test_it_passes_here(tmp_path):
    result = shoal("selftest", "-n", 3, cwd=tmp_path)
    assert result.returncode == 0 and "SUCCESS\n\n10 of 10 checks passed. Ranks: 3" in result.stdout
    folder = tmp_path / "shoal-selftest"
    assert sorted(path.name for path in folder.iterdir()) == sorted(report.FILES)
    assert (folder / "report.md").read_text() in result.stdout and "GB/s" in result.stdout
    suite = ElementTree.parse(folder / "report.xml").getroot()
    assert (suite.get("failures"), len(suite.findall("testcase"))) == ("0", 10)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_on_two_hosts_that_share_no_folder(tmp_path):
    command = [*SHOAL, "selftest", "-n", 1, "--hosts", 2, "--rendezvous", FIRST, "--output"]
    results = on_hosts(*((host, [*command, tmp_path / str(host)], {}) for host in (0, 1)))
    assert [code for code, *_ in results] == [0, 0], results
    found = statuses(tmp_path / "0")
    assert found.pop("checkpoint") == "skipped" and set(found.values()) == {"passed"}


@pytest.mark.slow
def test_it_survives_crashes_and_hangs_and_distinguishes_flaky_from_failed(tmp_path):
    def work(rank):
        import os
        import time

        import torch.distributed as dist

        from shoal.diagnostics.selftest import checks, supervisor

        def once(fault):
            def check(context):
                mark = tmp_path / fault.__name__
                if rank == 1 and not mark.exists():
                    mark.touch(), fault()
                dist.barrier()

            return check

        def crash():
            os.kill(os.getpid(), 9)

        def hang():
            time.sleep(100)

        def corrupt(context):
            real = dist.all_reduce
            dist.all_reduce = lambda x, *a, **k: (real(x, *a, **k), x[-1:].add_(rank))[0]
            checks.CHECKS["all-reduce"](context)

        supervisor.TIME_LIMIT, supervisor._GRACE = 6, 1
        os.environ["LOCAL_RANK"] = str(rank)
        faulty = {"crash": once(crash), "hang": once(hang), "corrupt": corrupt}
        return supervisor.main(tmp_path, faulty | {"after": checks.CHECKS["all-reduce"]})

    assert ranks.run(work, 2, 120) == [1, 1]
    wanted = {"crash": "flaky", "hang": "flaky", "corrupt": "failed", "after": "passed"}
    assert statuses(tmp_path) == {"environment": "passed"} | wanted
    text = (tmp_path / "report.md").read_text()
    assert "FAILED\n\n2 of 5 checks passed, 2 flaky, 1 failed." in text
    assert "rank 1: Its process ended: Killed." in text and "did not end within 6 s" in text
    assert "crash, attempt 1: failed\n\n    rank 1: Its process" in text  # Rank 0 only aborted.
    assert "rank 1: WrongResult: 1 of 1 values" in text
    tags = [
        [each.tag for each in case]
        for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")
    ]
    assert tags[1:4] == [["flakyFailure"], ["flakyFailure"], ["failure", *["rerunFailure"] * 2]]


def test_a_torch_that_cannot_be_imported_still_gets_a_report(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise ImportError('undefined symbol: x')")
    command, variables = [*SHOAL, "selftest", "--output", tmp_path], {"PYTHONPATH": str(tmp_path)}
    result = subprocess.run(command, env=ENVIRONMENT | variables, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "") and "undefined symbol: x" in result.stdout
    assert statuses(tmp_path) == {"environment": "failed", "import torch": "failed"}


def test_the_report_redacts_secrets_and_escapes_markup(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_abcdefghijk")
    monkeypatch.setenv("HOME", "/data/alice")
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    private = "hf_abcdefghijk in /data/alice/x, /scratch/alice_1, /home/bob/y and https://u:pw1@h"
    markup = "`<b>|@all [a](b)\x00"
    results = [
        CheckResult("one", [RunResult("failed", f"{private}\n{markup}")]),
        CheckResult("two", [RunResult("passed", markup)]),
    ]
    Report(results, [{"host": markup, "CPU": markup}], 1).publish(tmp_path)
    for name in report.FILES:
        text = (tmp_path / name).read_text()
        assert "~/x" in text and not any(word in text for word in ("hf_", "alice", "bob", "pw1"))
    ElementTree.parse(tmp_path / "report.xml")
    markdown = MarkdownIt().enable("table")
    page = markdown.render((tmp_path / "report.md").read_text())
    assert page.count("`&lt;b&gt;|@all [a](b)") == 4 and "<b>" not in page and "<a" not in page
