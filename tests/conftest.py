import os
import secrets
import subprocess
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch

from shoal.system import platform

pytest.register_assert_rewrite("tests.support")

# The fork server does not inherit sys.path before it imports the helpers.
PATHS = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, PATHS))
# Or a job on several hosts would make one in the real home.
os.environ["SHOAL_SECRET"] = secrets.token_hex(32)


def pytest_addoption(parser):
    parser.addoption(
        "--simulated",
        choices=["full", "basic"],
        help="run the tests' engines on the simulated accelerator, or on one that is like MPS",
    )
    parser.addoption("--on-gpu", action="store_true", help="run the tests' engines on the GPU")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    cases = Counter()
    for item in items:
        if sweep := item.get_closest_marker("sweep"):
            if cases[item.function] % 10:
                item.add_marker("slow")
            if cases[item.function] % sweep.kwargs.get("ci_stride", 1):
                item.add_marker("exhaustive")
            cases[item.function] += 1


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("it needs a CUDA device")
    if item.get_closest_marker("linux") and platform.NAME != "linux":
        pytest.skip("it is about Linux's own calls")


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Or `shoal train` would fill the real one."""
    from tests.support import commands

    folder = str(tmp_path_factory.mktemp("cache"))
    os.environ["SHOAL_CACHE"] = commands.ENVIRONMENT["SHOAL_CACHE"] = folder


@pytest.fixture(params=["shared", "partitioned"])
def placement(request, monkeypatch):
    """Runs a test once for each placement."""
    from tests.support import ranks

    if request.param == "shared" and request.config.getoption("--simulated"):
        pytest.skip("accelerators have no shared placement")
    monkeypatch.setitem(ranks.AUTOMATIC, "placement", request.param)
    return request.param


@pytest.fixture
def simulated(monkeypatch):
    """Gives ranks the simulated accelerator. Returns the arguments of its `install`."""
    from tests.support import accelerator, ranks

    accelerator.extension.build()
    monkeypatch.setattr(ranks, "SIMULATED", {"seed": 0})
    monkeypatch.setitem(ranks.AUTOMATIC, "device", "auto")
    return ranks.SIMULATED


@pytest.fixture
def on_gpu(monkeypatch):
    """Lets ranks take the real GPUs, which they share if there are too few."""
    from tests.support import ranks

    allow_sharing = partial(warnings.filterwarnings, "ignore", ".* travel through the host")
    monkeypatch.setitem(ranks.AUTOMATIC, "device", "auto")
    monkeypatch.setattr(ranks, "PREPARE", allow_sharing)


@pytest.fixture(autouse=True)
def _on_an_accelerator_if_asked(request, monkeypatch):
    if request.config.getoption("--on-gpu"):
        request.getfixturevalue("on_gpu")
    if kind := request.config.getoption("--simulated"):
        from tests.support import ranks

        if request.node.get_closest_marker("cpu_only"):
            pytest.skip("it is about the CPU")
        is_wide = request.node.get_closest_marker("float64") or "oddities" in request.node.name
        if kind == "basic" and is_wide:
            pytest.skip("it needs float64")
        request.getfixturevalue("simulated").update(basic=kind == "basic", lenient=True)
        monkeypatch.setitem(ranks.AUTOMATIC, "reproducible", True)  # As on the CPU.


@pytest.fixture
def small_disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "shoal-test", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)
