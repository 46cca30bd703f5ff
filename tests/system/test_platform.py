"""The platform layer. `make test-posix` runs far more on its POSIX twin."""

import importlib
import inspect
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest

import shoal
from shoal import _native
from shoal.diagnostics.doctor import installation, runner
from shoal.system import local_sockets, platform

NAMES = ["linux", "posix"] if sys.platform == "linux" else ["posix"]
LINUX_ONLY = re.compile(
    r"""["']/(proc|sys)/|CDLL\(None\)|os\.(fsync|fdatasync|waitid|pidfd|memfd|sched_|posix_fa|O_DIRECT\b)"""
    r"|O_TMPFILE|MADV_(HUGEPAGE|DONTFORK)|SOCK_(SEQPACKET|NONBLOCK)|SO_PEERCRED|ru_maxrss"
)


def load(name):
    return importlib.import_module(f"shoal.system.platform.{name}")


@pytest.fixture(params=NAMES)
def calls(request):
    return load(request.param)


def test_python_and_the_native_module_make_the_same_choice():
    assert hasattr(_native.Segment, "is_written") == (platform.NAME == "posix")
    assert platform.sync is load(platform.NAME).sync


@pytest.mark.skipif(len(NAMES) == 1, reason="needs Linux")
def test_the_twins_have_the_same_functions():
    def signatures(module):
        return {
            name: inspect.signature(value)
            for name, value in vars(module).items()
            if name[0] != "_" and getattr(value, "__module__", "").startswith(platform.__name__)
        }

    assert signatures(load("linux")) == signatures(load("posix")) != {}


def test_no_other_module_makes_a_call_that_only_linux_has():
    package = Path(shoal.__file__).parent
    assert not [
        (str(path.relative_to(package)), found[0])
        for path in package.rglob("*.py")
        if path.parent.name not in ("platform", "doctor")
        and path.name != "schedulers.py"  # Slurm's nodes run Linux.
        and (found := LINUX_ONLY.search(path.read_text()))
    ]


def test_local_sockets_take_only_the_token_and_leave_nothing_behind(calls, monkeypatch):
    monkeypatch.setattr(local_sockets, "platform", calls)
    with local_sockets.listen(3) as listener:
        links = {token: local_sockets.connect(listener.address) for token in ("right", "wrong", "")}
        for token in ("right", "wrong"):
            links[token].send(token.encode())
        (accepted,) = listener.accept("right")
    assert local_sockets.disconnected(links) == ["wrong", ""]
    assert local_sockets.connect(listener.address) is None
    assert not os.path.exists(os.path.dirname(listener.address))
    for link in (accepted, *links.values()):
        link.close()


def test_the_socket_of_a_killed_rank_is_removed_by_the_next():
    script = (
        "import os; from shoal.system.platform import posix\n"
        "with posix.unix_address() as address: print(address, flush=True); os._exit(0)"
    )
    with load("posix").unix_address() as alive:
        dead = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=30)
        assert Path(alive).parent.is_dir()
    with load("posix").unix_address():
        assert not Path(dead).parent.exists()


def test_extending_a_file_allocates_zeros(calls, tmp_path):
    size = (5 << 20) + 3
    with open(tmp_path / "state", "w+b", buffering=0) as file:
        file.write(b"kept")
        calls.extend_file(file.fileno(), 4, size)
        calls.sync(file.fileno())
        assert os.fstat(file.fileno()).st_blocks * 512 >= size
    assert (tmp_path / "state").read_bytes() == b"kept" + bytes(size)


def test_a_process_has_a_start_time_until_it_ends(calls):
    with subprocess.Popen(["sleep", "30"], start_new_session=True) as child:
        pid = str(child.pid)
        started = calls.start_time(pid)
        assert started.isdigit() and calls.start_time(pid) == started
        assert calls.exit_code(child) is None
        calls.signal_group(child.pid, 15)
        while calls.start_time(pid):  # Nothing has reaped it yet.
            time.sleep(0.01)
        calls.signal_group(child.pid, 15)
        assert calls.exit_code(child) == -15
    assert calls.start_time(pid) is None


def test_without_elf_the_doctor_says_what_it_has_skipped(monkeypatch):
    for module in (installation, runner):
        monkeypatch.setattr(module, "HAS_ELF", False)
    report = runner.run_checks(sys.executable, os.environ)
    assert report.software["library checks"].startswith("skipped")
    assert report.software["torch"].startswith(version("torch")) and report.libraries == []


def test_the_loopback_interface_is_found_by_its_address(calls):
    assert calls.interface_with("127.0.0.1") == calls.LOOPBACK_INTERFACE
