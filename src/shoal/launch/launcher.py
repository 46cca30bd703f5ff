"""`launch`, which runs this host's ranks under the agent and returns how they ended."""

import logging
import os
import signal
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException

from shoal.errors import ConfigError
from shoal.launch.agent import Agent
from shoal.launch.outcome import Outcome, explain_stop
from shoal.launch.rank_main import LaunchPlan
from shoal.launch.rendezvous import Rendezvous
from shoal.launch.survival.agent import SurvivingAgent
from shoal.system import devices, platform
from shoal.system.cores import divide_cores, find_cores


def ranks_for_gpus(rendezvous: Rendezvous) -> int | None:
    """One rank for each GPU, if there are any, unless a scheduler has started a task for each."""
    if rendezvous.task and not rendezvous.task.is_alone_on_host:
        return 1
    return devices.count() or None


def launch(
    program: str,
    arguments: Sequence[str],
    ranks: int,
    rendezvous: Rendezvous,
    *,
    is_module: bool = False,
    threads: int | None = None,
    strict_mkl: bool = False,
    pass_local_rank: bool = False,
    adopts: bool = False,
) -> Outcome:
    if threads is None and (requested := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        threads = int(requested)
    shares = divide_cores(find_cores(), ranks, threads)
    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(shares[0].threads))
    environment |= rendezvous.variables
    if strict_mkl:
        environment["MKL_CBWR"] = "AUTO,STRICT"
    plan = LaunchPlan(
        program=program,
        is_module=is_module,
        arguments=list(arguments),
        cpus=[share.cpus for share in shares],
        environment=environment,
        launcher_pid=os.getpid(),
        first_local_rank=ranks * ((rendezvous.task and rendezvous.task.local_rank) or 0),
        pass_local_rank=pass_local_rank,
        adopts=adopts,
    )
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):  # Each has a level of its own.
            logging.getLogger(name).setLevel(logging.CRITICAL)

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="shoal-")))
        address = stack.enter_context(platform.unix_address()) if rendezvous.survives else ""
        replace(plan, agent_address=address).write(folder)
        previous_handler = signal.getsignal(signal.SIGTSTP)
        try:
            settings = ranks, folder, rendezvous
            agent = SurvivingAgent(*settings, address) if address else Agent(*settings)
            signal.signal(signal.SIGTSTP, agent.suspend)
            if not agent.run().is_failed():
                return Outcome(0)
            outcome = agent.explain()
        except SignalException as stop:
            outcome = explain_stop(stop.sigval, agent.reports())
        except DistError as error:
            raise ConfigError(
                "The hosts lost their connection before the ranks started. See what the others "
                f"printed. ({str(error).splitlines()[0]})"
            ) from None
        finally:
            signal.signal(signal.SIGTSTP, previous_handler)
        agent.signal_ranks(signal.SIGKILL)  # Their children too, such as data workers.
        return outcome
