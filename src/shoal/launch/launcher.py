"""Starts this host's ranks under torchrun's agent, and explains how it ended."""

import logging
import os
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed import DistError
from torch.distributed.elastic.multiprocessing import SignalException

from shoal.launch.agent import Agent
from shoal.launch.outcome import Outcome, explain_stop
from shoal.launch.rank_main import Plan
from shoal.launch.rendezvous import Rendezvous, lost
from shoal.system.cores import divide_cores, find_cores


def ranks_for_gpus(rendezvous: Rendezvous) -> int | None:
    """One for each GPU, if there are any, unless a scheduler has started a task for each."""
    if rendezvous.task and not rendezvous.task.is_alone_on_host:
        return 1
    return torch.cuda.device_count() or None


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
) -> Outcome:
    if threads is None and (asked := os.environ.get("OMP_NUM_THREADS", "")).isdigit():
        threads = int(asked)
    shares = divide_cores(find_cores(), ranks, threads)
    environment = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(shares[0].threads))
    environment |= rendezvous.variables
    if strict_mkl:
        environment["MKL_CBWR"] = "AUTO,STRICT"
    earlier = ranks * ((rendezvous.task and rendezvous.task.local_rank) or 0)
    cpus = [share.cpus for share in shares]
    plan = Plan(
        program,
        is_module,
        list(arguments),
        cpus,
        environment,
        os.getpid(),
        earlier,
        pass_local_rank,
    )
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # Torchrun would undo nohup.
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGQUIT"
    for name in list(logging.root.manager.loggerDict):
        if name.startswith("torch.distributed.elastic"):  # Each has a level of its own.
            logging.getLogger(name).setLevel(logging.CRITICAL)

    with tempfile.TemporaryDirectory(prefix="shoal-") as name:
        folder = Path(name)
        plan.write(folder)
        try:
            agent = Agent(ranks, folder, rendezvous)
        except DistError as error:
            raise lost(error) from None
        previous_handler = signal.signal(signal.SIGTSTP, agent.suspend)
        try:
            if not agent.run().is_failed():
                return Outcome(0)
            outcome = agent.explain()
        except SignalException as stop:
            outcome = explain_stop(stop.sigval, agent.reports())
        except DistError as error:
            raise lost(error) from None
        finally:
            signal.signal(signal.SIGTSTP, previous_handler)
        agent.signal_ranks(signal.SIGKILL)  # Their children too, such as data workers.
        return outcome
