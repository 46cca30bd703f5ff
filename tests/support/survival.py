"""Runs `surviving_script.py` under --survive, on this host or in namespaces, and disturbs it."""

import functools
import itertools
import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import namespaces
from tests.support.commands import ENVIRONMENT, SHOAL, has_ended

SCRIPT = Path(__file__).with_name("surviving_script.py")
SAMPLES, BATCH = 64, 16
_DECIDE_THE_BITS = ("optimizer", "batch_norm", "dropout", "is_simulated", "reference_code")
_SAME_BITS = ("placement", "stage", "replicas", "timeout")


class Job:
    def __init__(self, folder, ranks, hosts=None, restarts=0, **options):
        """`ranks` are those of each of `hosts`, which are namespaces."""
        self.folder, self.options = Path(folder), options | {"folder": str(folder)}
        self._ranks, self.hosts, self._flags = (
            ranks,
            hosts or [None],
            ["--max-restarts", str(restarts)],
        )
        self.launchers, self._all = {}, []
        for index in range(len(self.hosts)):
            self.launch(index)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for launcher in self._all:
            with suppress(psutil.NoSuchProcess):
                launcher.kill()
            launcher.wait()
        for index in range(len(self.hosts)) if self.hosts[0] else ():
            self.connect(index)

    def launch(self, index, host=None, address=namespaces.FIRST, **variables):
        command = [*SHOAL, "run", "-n", str(self._ranks), "--survive", *self._flags]
        if host := host or self.hosts[index]:
            meeting = ["--hosts", str(len(self.hosts)), "--rendezvous", f"{address}:29611"]
            command = ["ip", "netns", "exec", host, *command, *meeting]
        environment = {
            k: v for k, v in ENVIRONMENT.items() if k != "GLOO_SOCKET_IFNAME"
        } | variables
        with open(self.folder / f"{index}.log", "a") as log:
            command += [SCRIPT, json.dumps(self.options)]
            launcher = psutil.Popen(command, env=environment, stdout=log, stderr=log)
        self.launchers[index] = launcher
        self._all.append(launcher)

    @property
    def log(self):
        return "".join(path.read_text() for path in sorted(self.folder.glob("*.log")))

    @property
    def steps(self):
        """For each that rank 0 has logged: its number, its ranks, its loss and its norm."""
        return self.noted("steps")

    @property
    def sizes(self):
        """The numbers of ranks that have made steps, in turn."""
        return [size for size, _ in itertools.groupby(each[1] for each in self.steps)]

    def noted(self, name):
        """What the script has given to `note` under that name."""
        with suppress(FileNotFoundError):
            return list(map(json.loads, (self.folder / name).read_text().split("\n")[:-1]))
        return []

    def ranks(self, index=None):
        """The processes that run the script."""
        launchers = self.launchers.values() if index is None else [self.launchers[index]]
        found = []
        for launcher in launchers:
            with suppress(psutil.NoSuchProcess):
                found += launcher.children()
        return [p for p in found if (self.folder / f"{p.pid}.phase").exists() and not has_ended(p)]

    def order_death(self, process, phase, seconds):
        """It dies so long after it next enters that phase."""
        (self.folder / "order").write_text(f"{phase} {max(seconds, 1e-6)}")
        (self.folder / "order").rename(self.folder / f"{process.pid}.order")

    def connect(self, index, is_up=True):
        """At the hub's end, so that packets vanish and no error comes back."""
        hub = f"{self.hosts[0].rpartition('-')[0]}-0"
        namespaces.ip(f"-n {hub} link set port{index + 1} {'master hub' if is_up else 'nomaster'}")

    def wait_until(self, condition, seconds=100):
        deadline = time.monotonic() + seconds
        while not condition():
            is_running = any(launcher.poll() is None for launcher in self.launchers.values())
            assert (is_running and time.monotonic() < deadline) or condition(), self.log
            time.sleep(0.02)

    def wait_for_step(self, ranks=None):
        """One that ends after this call, on so many ranks."""
        seen = len(self.steps)
        self.wait_until(lambda: any(ranks in (None, each[1]) for each in self.steps[seen:]))

    def finish(self):
        """Stops the script, unless it has a number of steps. Returns the exit codes."""
        if not self.options.get("steps"):
            (self.folder / "stop").touch()
        self.wait_until(lambda: all(each.poll() is not None for each in self.launchers.values()))
        return [launcher.returncode for launcher in self.launchers.values()]

    def check(self):
        """Returns the result, which must be that of a run in which nothing has failed."""
        assert (self.folder / "result").exists(), self.log
        result = json.loads((self.folder / "result").read_text())
        config = {k: v for k, v in self.options.get("config", {}).items() if k not in _SAME_BITS}
        options = {k: v for k, v in self.options.items() if k in _DECIDE_THE_BITS}
        options |= {"config": config, "code": options.pop("reference_code", "")}
        expected, steps = undisturbed(json.dumps(options | {"steps": result["steps"]}))
        assert result["digest"] == expected["digest"], self.log
        assert all(each[2:] == steps[each[0] - 1][2:] for each in self.steps)
        if not {"clip_norm", "precision"} & config.keys():
            epochs, rest = divmod(result["steps"] * BATCH, SAMPLES)
            assert sorted(result["uses"]) == [epochs] * (SAMPLES - rest) + [epochs + 1] * rest
        return result


@functools.cache
def undisturbed(options):
    """Without --survive, and on one rank unless the model is split."""
    config = json.loads(options)["config"]
    ranks = config.get("tensor_parallel", 1) * config.get("pipeline_parallel", 1)
    with tempfile.TemporaryDirectory() as folder:
        start = [*SHOAL, "run", "-n", str(ranks)] if ranks > 1 else [sys.executable]
        command = [*start, SCRIPT, json.dumps(json.loads(options) | {"folder": folder})]
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=3000)
        steps = list(map(json.loads, Path(folder, "steps").read_text().splitlines()))
        return json.loads(Path(folder, "result").read_text()), steps


def run(folder, ranks, hosts=None, steps=6, **options):
    """A job that must end with the right bits."""
    with Job(folder, ranks, hosts, steps=steps, **options) as job:
        assert 0 in job.finish(), job.log
    job.check()
    return job


def fail(folder, ranks, hosts=None, steps=6, **options):
    with Job(folder, ranks, hosts, steps=steps, **options) as job:
        assert all(job.finish()), job.log
    return job
