"""Comparing environments: saved reports, the ranks of a job, and an engine's own check."""

import json
import socket
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from shoal import ConfigError
from shoal.diagnostics.doctor import collector
from shoal.diagnostics.doctor.comparison import JobReport
from shoal.diagnostics.doctor.report import parse_report
from tests.support import ranks, stacks, toys
from tests.support.commands import SHOAL, in_process, on_hosts, shoal
from tests.support.namespaces import FIRST


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    stack = stacks.Stack(tmp_path_factory.mktemp("stack"))
    stack.newer = {"LD_LIBRARY_PATH": str(stacks.nccl(stack.folder / "newer", "2.28.3").parent)}
    return stack


def test_a_diff_shows_only_what_differs(stack, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    first.write_text(json.dumps(stack.run_checks().as_json()), "utf-16")  # As PowerShell saves it.
    second.write_text(json.dumps(stack.run_checks(**stack.newer).as_json()), "utf-8-sig")
    assert in_process("doctor", "--diff", first, first) == (0, "Nothing differs.\n")
    code, output = in_process("doctor", "--diff", first, second, "--json")
    assert code == 1 and json.loads(output).keys() == {"NCCL", "NCCL, file", "findings"}
    assert json.loads(output)["NCCL"] == {str(first): "2.27.5", str(second): "2.28.3"}


def test_a_report_with_a_value_that_is_not_text_is_rejected(stack):
    saved = stack.run_checks().as_json()
    row = saved["libraries"][0] | {"path": 1}
    for change in ({"host": 1}, {"machine": {"OS": None}}, {"libraries": [row]}, {"findings": [1]}):
        with pytest.raises(ValueError, match="not a complete report"):
            parse_report(json.dumps(saved | change).encode())


def test_a_job_report_lists_absent_ranks_first_and_a_common_finding_once(stack):
    report = stack.run_checks(**stack.newer)
    merged = JobReport({0: report, 2: replace(report, host="other")}, world_size=3)
    absent, newer = merged.as_json()["findings"]
    assert not merged.is_sound and absent["message"] == "No report came from rank 1."
    assert newer["message"].startswith("On every host: torch asks for")
    assert merged.as_text().startswith("2 of 3 ranks, on 2 hosts.\n\nNothing differs.")


@pytest.mark.parametrize(
    "text",
    ["", "[]", '{"format": 1}', '{"format": 2}', "[" * 100_000, " " * (2 << 20), None],
    ids=lambda text: repr(text)[:16],
)
def test_a_file_that_is_not_a_report_is_rejected(tmp_path, text):
    path = tmp_path / "a.json"
    text is None or path.write_text(text)
    code, output = in_process("doctor", "--diff", path, path)
    assert code == 1 and output.startswith("shoal: ") and str(path) in output


@pytest.mark.medium
def test_under_a_launcher_identical_ranks_show_no_differences(stack):
    result = shoal("run", "-n", 3, "-m", "shoal", "doctor", "--python", stack.python)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("3 of 3 ranks, on 1 host.\n\nNothing differs.\n")


def test_under_slurm_it_names_the_host_that_differs(stack):
    def task(rank, **variables):
        rename = (
            f"import os, socket, sys; socket.sethostname('node{rank}'); os.execv(sys.argv[1], "
            "sys.argv[1:])"
        )
        command = ["unshare", "--uts", sys.executable, "-c", rename, *SHOAL, "doctor"]
        slurm = {"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "3", "MASTER_ADDR": FIRST}
        return rank, [*command, "--python", stack.python], slurm | variables

    (code, output, _), *others = on_hosts(task(0), task(1, **stack.newer), task(2))
    lines = [line.split() for line in output.splitlines()]
    assert lines[2:4] == [["NCCL", "node0,", "node2", "2.27.5"], ["node1", "2.28.3"]]
    assert "different versions of NCCL" in output and "On node1: torch asks for" in output
    assert code == 1 and "Python" not in output and others == [(0, "", "")] * 2


@pytest.mark.slow
def test_an_absent_rank_is_awaited_only_until_the_timeout(stack, monkeypatch):
    monkeypatch.setattr(collector, "TIMEOUT", 3)
    report = stack.run_checks()
    with socket.create_server(("127.0.0.1", 0)) as unrelated, ThreadPoolExecutor() as pool:
        jobs = [
            collector.JobInfo(rank, 3, "127.0.0.1", unrelated.getsockname()[1] - 1)
            for rank in (0, 2)
        ]
        monkeypatch.setattr(collector, "_PORTS", 1)
        with pytest.raises(ConfigError, match="could not reach rank 0"):
            collector.send_report(jobs[1], report)
        assert unrelated.accept()[0].recv(1) == b""
        unrelated.close()
        sent = pool.submit(collector.send_report, jobs[1], report)
        with collector.collect_reports(jobs[0], report) as reports:
            assert reports == {0: report, 2: report}
        sent.result()


def test_an_engine_warns_once_if_its_ranks_run_different_versions():
    def work(rank):
        if rank == 1:
            torch.__version__ = torch.torch_version.TorchVersion("2.99.0")
        with warnings.catch_warnings(record=True, action="always") as caught:
            toys.start(), toys.start()
        return [str(warning.message) for warning in caught]

    (message,), *others = ranks.run(work, 3)
    assert others == [[], []] and "ranks 0, 2: Shoal" in message and "torch 2.99.0" in message
