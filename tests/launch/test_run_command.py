"""`shoal run`, and the other ways to start a script."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from shoal.system.cores import find_cores
from tests.support import ROOT
from tests.support.commands import ENVIRONMENT, SHOAL, has_ended, running, shoal, write
from tests.support.ranks import wait_until

EXAMPLE = ROOT / "examples/characters.py"
TRAINING = """
import os, sys, time, torch, shoal
model = torch.nn.Linear(2, 2)
engine = shoal.Engine(model)
"""


@pytest.mark.exhaustive
@pytest.mark.slow
def test_the_example_gives_one_digest_however_it_is_started():
    def under(*command):
        environment = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        command = [sys.executable, *command, EXAMPLE, "--steps", "20"]
        return subprocess.check_output(command, env=environment, text=True, timeout=100)

    alone = under()
    assert "step 20: loss 2." in alone and "digest" in alone
    assert under("-m", "shoal", "run", "-n", "3") == alone
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    assert under(*torchrun, "--nproc-per-node=2") == alone


def test_importing_shoal_and_its_command_loads_no_torch():
    code = "import sys, shoal.cli; assert not {'torch', 'shoal._native'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


@pytest.mark.medium
@pytest.mark.linux
def test_ranks_get_their_cores_and_the_arguments_as_typed(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    script = write(
        tmp_path,
        "import json, os, sys, neighbour\n"
        "settings = [os.environ.get(name) for name in ('OMP_NUM_THREADS', 'MKL_CBWR')]\n"
        "print(json.dumps([sorted(os.sched_getaffinity(0)), settings, __name__, sys.argv[1:]]))",
    )
    arguments = ["-n", "5", "--help", "$$ ${local_rank}", "--", ""]
    result = shoal("run", "-n", 2, "--threads", 1, "--strict-mkl", script, *arguments)
    first, second = map(json.loads, result.stdout.splitlines())
    assert first[1:] == second[1:] == [["1", "AUTO,STRICT"], "__main__", arguments]
    assert result.returncode == 0 and result.stderr == ""
    if (cores := find_cores()).usable > 1 and cores.quota is None:
        assert set(first[0]).isdisjoint(second[0])


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("failure", "code", "words"),
    [
        ("1 / 0", 1, "Rank 1 failed:\nTraceback"),
        ("os.kill(os.getpid(), 9)", 137, "Rank 1 was killed by SIGKILL"),
        ("sys.exit(7)", 7, "Rank 1 exited with code 7"),
        ("sys.exit()", 1, "exited while others waited"),
    ],
)
def test_the_first_real_error_is_shown_once(tmp_path, failure, code, words):
    script = write(tmp_path, f"{TRAINING}if engine.rank == 1:\n    {failure}\nengine.barrier()")
    result = shoal("run", "-n", 3, script)
    assert result.returncode == code
    assert result.stderr.count(words) == 1 and result.stderr.count("Traceback") <= 1
    assert "rank_main" not in result.stderr and ("RankFailure" in result.stderr) == (
        "()" in failure[-2:]
    )


FAILS = "if engine.rank == 1:\n    1 / 0\n"


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "words"),
    [
        (f"{FAILS}try:\n    engine.barrier()\nexcept Exception:\n    sys.exit(2)", "ZeroDivision"),
        (f"import threading\nthreading.Timer(100, print).start()\n{FAILS}", "ZeroDivision"),
        ("sys.exit('no config')", "no config"),
        (
            "try:\n    engine.barrier()\n    engine.rank or os.kill(os.getppid(), 2)\n"
            "    time.sleep(100)\nfinally:\n    open('/nowhere/save', 'w')",
            "FileNotFoundError",
        ),
    ],
    ids=["a peer exits first", "a thread lives on", "exit with a message", "after Ctrl-C"],
)
def test_no_error_is_lost(tmp_path, code, words):
    result = shoal("run", "-n", 2, write(tmp_path, TRAINING + code))
    assert result.returncode != 0 and result.stderr.count(words) == 1


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("program", [["script.py"], ["-m", "script"]])
def test_main_is_as_under_python(tmp_path, program):
    write(
        tmp_path,
        "import atexit, pickle\nclass Own: pass\n"
        "atexit.register(lambda: print(__file__, pickle.loads(pickle.dumps(Own)) is Own))",
    )
    assert shoal("run", "-n", 1, *program, cwd=tmp_path).stdout == f"{tmp_path}/script.py True\n"


@pytest.mark.slow
def test_nohup_and_ctrl_z(tmp_path):
    script = write(tmp_path, "import os, time\nprint(os.getpid())\ntime.sleep(2)")
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with running("run", "-n", 1, script) as launcher:
        signal.signal(signal.SIGHUP, previous)
        rank = psutil.Process(int(launcher.stdout.readline()))
        launcher.send_signal(signal.SIGHUP)
        launcher.send_signal(signal.SIGTSTP)
        wait_until(lambda: rank.status() == launcher.status() == psutil.STATUS_STOPPED)
        launcher.resume()
        assert launcher.wait(20) == 0


# It saves when the test lets it, and says which signals it got and whether its child is alive.
SAVING = """
import os, signal, subprocess, sys, time
got, child = [], subprocess.Popen(["sleep", "100"])
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda number, _: got.append(number))
print(os.getpid())
while not got:
    time.sleep(0.01)
print("saving")
while not os.path.exists(__file__ + ".saved"):
    time.sleep(0.01)
print(*got, child.poll() is None or got == [signal.SIGINT])
sys.exit(128 + got[0])
"""


@contextmanager
def saving_after(number, folder):
    with running("run", "-n", 2, write(folder, SAVING)) as launcher:
        processes = [psutil.Process(int(launcher.stdout.readline())) for _ in range(2)]
        launcher.send_signal(number)
        assert [launcher.stdout.readline() for _ in processes] == ["saving\n"] * 2
        yield launcher
        assert launcher.wait(20) == 128 + number
        assert launcher.stderr.read() == f"shoal: Stopped by {number.name}.\n"
        assert all(map(has_ended, processes))


@pytest.mark.sweep(ci_stride=2)
@pytest.mark.slow
@pytest.mark.parametrize(("number", "seconds"), [(signal.SIGTERM, 0), (signal.SIGINT, 31)])
def test_ranks_get_a_signal_once_and_have_time_to_save(tmp_path, number, seconds):
    with saving_after(number, tmp_path) as launcher:
        launcher.terminate()
        with pytest.raises(psutil.TimeoutExpired):
            launcher.wait(seconds)  # Torchrun would have killed them after 30.
        (tmp_path / "script.py.saved").touch()
        assert launcher.stdout.read() == f"{number} True\n" * 2


@pytest.mark.medium
@pytest.mark.sweep
@pytest.mark.parametrize("first", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_ends_the_wait_for_a_save(tmp_path, first):
    with saving_after(first, tmp_path) as launcher:
        launcher.send_signal(signal.SIGINT)


# Ctrl-C arrives when the rank runs, but before torchrun has recorded its pid.
EARLY_CTRL_C = """
import os, signal, time
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent as Agent
from shoal.cli import main

def start(*arguments, start=Agent._start_workers):
    pids = start(*arguments)
    while not os.path.exists("started"):
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)
    return pids

Agent._start_workers = start
main()
"""


@pytest.mark.slow
def test_ctrl_c_reaches_ranks_that_are_still_being_started(tmp_path):
    script = write(tmp_path, "import time\nopen('started', 'w')\ntime.sleep(10)\nprint('missed')")
    command = [sys.executable, "-c", EARLY_CTRL_C, "run", "-n", "1", script]
    result = subprocess.run(command, cwd=tmp_path, env=ENVIRONMENT, capture_output=True, timeout=60)
    assert (result.returncode, result.stdout) == (130, b"")


@pytest.mark.slow
def test_the_launcher_restarts_though_it_cannot_write_its_messages(tmp_path):
    command = [*SHOAL, "run", "-n", "1", "--max-restarts", "1"]
    command.append(write(tmp_path, "print('started')\nexit(7)"))
    with open("/dev/full", "w") as full:
        pipes = {"stdout": subprocess.PIPE, "stderr": full}
        result = subprocess.run(command, env=ENVIRONMENT, timeout=60, **pipes)
    assert (result.returncode, result.stdout) == (7, b"started\n" * 2)


@pytest.mark.medium
def test_an_error_is_shown_though_the_temporary_folder_has_filled_up(
    tmp_path, small_disk, monkeypatch
):
    monkeypatch.setitem(ENVIRONMENT, "TMPDIR", str(small_disk))
    script = write(tmp_path, f"open('{small_disk}/filler', 'wb').write(bytes(2_000_000))")
    said = shoal("run", "-n", 1, script).stderr
    assert said.startswith("shoal: Rank 0 failed:") and said.count("No space left") == 1


@pytest.mark.medium
def test_the_local_rank_can_be_an_argument(tmp_path):
    script = write(tmp_path, "import sys\nprint(*sys.argv[1:])")
    said = shoal("run", "-n", 2, "--pass-local-rank", script, "x").stdout
    assert sorted(said.splitlines()) == ["--local_rank=0 x", "--local_rank=1 x"]


def test_a_missing_script():
    result = shoal("run", "-n", 2, "nowhere.py")
    assert result.returncode == 1 and result.stderr.startswith(
        "shoal: There is no script at nowhere"
    )


@pytest.mark.sweep(ci_stride=3)
@pytest.mark.slow
@pytest.mark.parametrize("ending", ["ctrl-c", "terminated", "killed", "rank killed"])
def test_listens_on_loopback_and_leaves_nothing_behind(tmp_path, ending):
    segments = set(os.listdir("/dev/shm"))
    script = write(
        tmp_path,
        f"{TRAINING}loader = iter(torch.utils.data.DataLoader(range(9), num_workers=1))\n"
        "next(loader)\nprint(os.getpid())\ntime.sleep(100 * engine.rank)\nengine.barrier()",
    )
    with running("run", "-n", 2, script) as launcher:
        pids = [int(launcher.stdout.readline()) for _ in range(2)]
        family = launcher.children(recursive=True)
        sockets = [s for process in [launcher, *family] for s in process.net_connections()]
        assert {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN} == {"127.0.0.1"}

        if ending == "rank killed":
            os.kill(pids[0], signal.SIGKILL)
        else:
            numbers = {
                "ctrl-c": signal.SIGINT,
                "terminated": signal.SIGTERM,
                "killed": signal.SIGKILL,
            }
            launcher.send_signal(numbers[ending])
        assert launcher.wait(20) != 0
        wait_until(lambda: all(map(has_ended, family)))
        if ending == "ctrl-c":
            assert launcher.stderr.read() == "shoal: Stopped by SIGINT.\n"
    assert set(os.listdir("/dev/shm")) <= segments
