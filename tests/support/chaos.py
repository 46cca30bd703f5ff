"""Disturbs a job under --survive by seeded chance, and checks its bits at the end.

python -m tests.support.chaos --kills 100 --hosts 3
"""

import argparse
import json
import random
import secrets
import signal
import tempfile
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.support import namespaces
from tests.support.commands import ENVIRONMENT, has_ended
from tests.support.survival import Job

# The longest that a kill waits once its phase has begun, in seconds. That is about its length.
PHASES = {"forward": 2e-3, "backward": 3e-3, "committed": 2e-3, "update": 1e-3, "save": 2e-2}
RECOVERY_SECONDS = 0.15


class Chaos:
    def __init__(self, job, ranks, seed):
        self.counts = Counter()
        self._job, self._ranks, self._random = job, ranks, random.Random(seed)
        self._events = [*PHASES, "recovery", "any moment", "stop", "SIGTERM"]
        if len(job.hosts) > 1:
            self._events += ["partition", "host killed", "host leaves"]

    @property
    def kills(self):
        return sum(self.counts[each] for each in (*PHASES, "recovery", "any moment", "host killed"))

    def run(self, kills):
        """Each kind of event comes once before any comes again."""
        while self.kills < kills:
            for event in self._random.sample(self._events, len(self._events)):
                if self.kills < kills:
                    self._job.wait_for_step(self._ranks)
                    self._disturb(event)
                    self.counts[event] += 1
        self._job.wait_for_step(self._ranks)
        # A restart goes back to a checkpoint, but the check needs all steps that were logged.
        furthest = max(each[0] for each in self._job.steps)
        self._job.wait_until(lambda: self._job.steps[-1][0] >= furthest)

    def _disturb(self, event):
        job, chance = self._job, self._random
        victim, *others = chance.sample(job.ranks(), len(job.ranks()))
        host = chance.randrange(len(job.hosts))
        time.sleep(chance.uniform(0, 0.05))
        if event in PHASES:
            job.order_death(victim, event, chance.uniform(0, PHASES[event]))
        elif event == "recovery":
            job.order_death(others[0], event, chance.uniform(0, RECOVERY_SECONDS))
            victim.kill()
            self.counts["any moment"] += 1
            job.wait_until(lambda: has_ended(others[0]))
        elif event in ("any moment", "stop", "SIGTERM"):
            numbers = {"any moment": signal.SIGKILL, "stop": signal.SIGSTOP}
            victim.send_signal(numbers.get(event, signal.SIGTERM))
        else:
            victim = job.ranks(host)[0]
            self._disturb_host(event, host)
        job.wait_until(lambda: has_ended(victim))

    def _disturb_host(self, event, host):
        job = self._job
        if event == "partition":
            job.connect(host, False)
            job.wait_for_step(self._ranks - self._ranks // len(job.hosts))
            job.connect(host)
            return
        with suppress(psutil.NoSuchProcess):
            job.launchers[host].send_signal(signal.SIGKILL if "kill" in event else signal.SIGTERM)
        job.wait_until(lambda: job.launchers[host].poll() is not None)
        job.launch(host)


def run(folder, ranks, hosts, kills, seed, **options):
    """Returns the number of each kind of event."""
    with Job(folder, ranks, hosts, restarts=10**6, pause=0.05, save_every=4, **options) as job:
        chaos = Chaos(job, ranks * len(job.hosts), seed)
        chaos.run(kills)
        assert not any(job.finish()), job.log
    steps = job.check()["steps"]
    numbers = {line.split("(")[1] for line in job.log.splitlines() if "Restarting (" in line}
    return {"kills": chaos.kills, "steps": steps, "restarts": len(numbers), **chaos.counts}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--hosts", type=int, default=1, help="More than one needs root.")
    parser.add_argument("--ranks", type=int, default=3, help="Of all hosts.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--config", type=json.loads, default={}, help="Shoal's, in JSON.")
    parser.add_argument("--folder", help="It keeps the logs.")
    options = parser.parse_args()
    ENVIRONMENT["SHOAL_SECRET"] = secrets.token_hex(32)
    hosts = namespaces.make(options.hosts) if options.hosts > 1 else None
    with tempfile.TemporaryDirectory() as folder:
        ranks = options.ranks // options.hosts
        arguments = options.folder or folder, ranks, hosts, options.kills, options.seed
        print(run(*arguments, config=options.config))


if __name__ == "__main__":
    main()
