"""Runs a function on several ranks, forked from a server that has already imported torch."""

import gc
import multiprocessing
import os
import signal
import socket
import time
import traceback
import warnings
from dataclasses import dataclass, replace
from datetime import timedelta

import cloudpickle
import torch
import torch.distributed as dist

from shoal.engine import engine
from tests.support import accelerator

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(
    [
        "tests.support.ranks",
        "tests.support.toys",
        "pytest",
        "shoal.engine",
        "torch._dynamo",
        "tests.support.small_models",
        "tests.support.groups",
        "shoal.compat.deepspeed",
        "shoal.compat.hf._trainer",
    ]
)
# What ranks take a Config's "auto" for. Fixtures change it.
AUTOMATIC = {"device": "cpu"}
# If it has any, ranks install the simulated accelerator with these arguments.
SIMULATED = {}
PREPARE = None  # A function that each rank calls first.


@dataclass
class Raised:
    error: BaseException
    trace: str


class Job:
    """Ranks that join as under torchrun. Each calls `function(rank)` and sends back the result."""

    def __init__(self, function, size, threads=1):
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self.store = dist.TCPStore(
            "127.0.0.1", port, 1, True, timedelta(seconds=60), master_listen_fd=listener.detach()
        )
        self.processes, self.pipes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            settings = threads, AUTOMATIC, SIMULATED, PREPARE
            arguments = (cloudpickle.dumps(function), rank, size, port, *settings, theirs)
            self.processes.append(context.Process(target=_run_rank, args=arguments))
            self.processes[-1].start()
            theirs.close()
            self.pipes.append(ours)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.join()

    def result(self, rank, limit=60):
        """What the rank returned, a `Raised`, or None if it died."""
        assert self.pipes[rank].poll(limit), f"rank {rank} did not finish within {limit:.0f} s"
        try:
            return cloudpickle.loads(self.pipes[rank].recv_bytes())
        except EOFError:
            return None


def outcomes(function, size, limit=60, threads=1):
    deadline = time.monotonic() + limit * (2 if SIMULATED.get("lenient") else 1)
    with Job(function, size, threads) as job:
        results = []
        try:
            for rank in range(size):
                results.append(job.result(rank, max(deadline - time.monotonic(), 1)))
        except AssertionError as error:  # It may be waiting for a rank that has raised.
            error.add_note("".join(each.trace for each in results if isinstance(each, Raised)))
            raise
        return results


def run(function, size, limit=60, threads=1):
    """Every rank's result. Fails if any rank raises or dies."""
    results = outcomes(lambda rank: [function(rank)], size, limit, threads)
    traces = [f"rank {r}: {o.trace}" for r, o in enumerate(results) if isinstance(o, Raised)]
    assert not traces, "\n".join(traces)
    assert None not in results, f"rank {results.index(None)} died"
    return [result for (result,) in results]


def errors(function, size, limit=60):
    """Every rank's exception. Fails unless all ranks raise."""
    results = outcomes(function, size, limit)
    assert all(isinstance(result, Raised) for result in results), results
    return [result.error for result in results]


def wait_until(condition, limit=20):
    deadline = time.monotonic() + limit
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def signal_when_blocked(handler):
    """Once two ticks find the rank at one instruction. One tick may come before the call."""
    places = [None]

    def tick(number, frame):
        places.append((frame.f_code, frame.f_lasti))
        if places[-1] == places[-2]:
            signal.setitimer(signal.ITIMER_REAL, 0)
            handler(number, frame)

    signal.signal(signal.SIGALRM, tick)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)


def _choose_automatically(automatic, is_lenient):
    choose = engine.make_context

    def choosing(config, *rest):
        chosen = {
            name: value for name, value in automatic.items() if getattr(config, name) == "auto"
        }
        if is_lenient and config.placement == "shared":  # It would choose the CPU.
            chosen["placement"] = "partitioned"
        if config.reduce_dtype == "bf16":  # It cannot be reproducible.
            chosen.pop("reproducible", None)
        return choose(replace(config, **chosen), *rest)

    engine.make_context = choosing


def _run_rank(function, rank, size, port, threads, automatic, simulated, prepare, pipe):
    gc.freeze()  # A collection would copy every page of the server's objects.
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        TORCHELASTIC_USE_AGENT_STORE="True",
        GLOO_SOCKET_IFNAME="lo",
    )
    multiprocessing.set_start_method("fork", force=True)  # For data workers.
    torch.set_num_threads(threads)
    warnings.simplefilter("error", UserWarning)
    _choose_automatically(automatic, simulated.get("lenient"))
    try:
        if prepare:
            prepare()
        if simulated:
            accelerator.install(**simulated | {"seed": simulated["seed"] + rank})
            os.environ["LOCAL_RANK"] = str(rank)  # The ranks of all hosts see the same devices.
            warnings.filterwarnings("ignore", "Torch has no collective|.* no kernels for sim")
        result = cloudpickle.loads(function)(rank)
        if simulated:
            accelerator.check()
            accelerator.pickle_on_the_cpu()
    except BaseException as error:
        result = Raised(error, traceback.format_exc())
    pipe.send_bytes(cloudpickle.dumps(result))
