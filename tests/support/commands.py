"""Runs the `shoal` command as a user does."""

import io
import os
import subprocess
import sys
import warnings
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout

import psutil
import pytest

from shoal.cli import main
from tests.support import groups, ranks

SHOAL = [sys.executable, "-m", "shoal"]
ENVIRONMENT = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""


def shoal(*arguments, **options):
    command = [*SHOAL, *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=150, env=ENVIRONMENT, **options
    )


def in_process(*arguments):
    """The exit code and all output, from a process that has already imported torch."""

    def call(rank):
        sys.argv, said = ["shoal", *map(str, arguments)], io.StringIO()
        warnings.resetwarnings()
        with redirect_stdout(said), redirect_stderr(said), pytest.raises(SystemExit) as end:
            main()
        code = end.value.code
        return (1, f"{said.getvalue()}{code}") if isinstance(code, str) else (code, said.getvalue())

    return ranks.run(call, 1)[0]


@contextmanager
def running(*arguments):
    """Yields the launcher, with its output in pipes, and ends it if the test does not."""
    command = [*SHOAL, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, text=True, env=ENVIRONMENT, **pipes) as launcher:
        try:
            yield launcher
        finally:
            if launcher.poll() is None:
                launcher.kill()


def on_hosts(*jobs):
    """Runs each (host, command, variables) at once. Gives their exit codes and output."""
    usual = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": None}
    with ExitStack() as stack:
        processes = []
        for host, command, variables in jobs:
            command = ["ip", "netns", "exec", groups.namespaces()[host], *map(str, command)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            environment = {k: v for k, v in (usual | variables).items() if v is not None}
            processes.append(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=150) for process in processes]
    return [(p.returncode, *output) for p, output in zip(processes, outputs, strict=True)]


def printed(results):
    assert all(code == 0 for code, _, _ in results), results
    return sorted(line.split() for _, output, _ in results for line in output.splitlines())


def write(folder, code):
    (folder / "script.py").write_text(code)
    return folder / "script.py"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
