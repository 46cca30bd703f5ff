"""The checks of gpu_checks.py."""

import subprocess
import sys

import pytest

from tests import gpu_checks


def run(*arguments):
    command = [sys.executable, gpu_checks.__file__, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


@pytest.mark.gpu
@pytest.mark.parametrize("name", gpu_checks.CHECKS)
def test_on_a_gpu(name):
    assert run(name) == [f"passed: {name}"]


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.cpu_only
@pytest.mark.timeout(920)
def test_some_of_them_pass_on_the_cpu():
    names = ["kernels", "fp16", "optimizer on disk", "two ranks, tensor parallel"]
    assert run("--device", "cpu", *names) == [f"passed: {name}" for name in names]
