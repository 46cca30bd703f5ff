"""Runs PyTorch's own distributed tests, from the installed wheel, over the backend.

    python -m tests.suites.torch_suite 3

runs them on three ranks, and fails if Shoal fails one that Gloo passes, other
than those in EXPLAINED. The tests that need no GPU are run, each on freshly forked ranks.
"""

import argparse
import os
import sys
import tempfile
import time
import unittest
import warnings
from collections import Counter
from datetime import timedelta

# The suite's decorators admit the CPU tests only under this name, and read these at import.
os.environ |= {"BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}

import multiprocessing

import torch
import torch.distributed as dist

import shoal.comm  # noqa: F401

EXPLAINED = {
    "monitored_barrier": "torch allows it for Gloo alone, and the test expects Gloo's wording",
}


def load_suite(size):
    os.environ["WORLD_SIZE"] = str(size)
    from torch.testing._internal.distributed import distributed_test

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        pass

    return distributed_test, Suite


def run_rank(suite, tests, name, backend, rank, size, folder, pipe):
    """What the suite's own runner does in a child, but with an outcome and not an exit code."""
    log = os.open(os.path.join(folder, f"log{rank}"), os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ["TEMP_DIR"] = folder
    # These choose their model by the name, and make no group of their own.
    suite.BACKEND = "gloo" if "accumulate_gradients" in name else backend
    for feature in ("ddp", "subgroup"):
        suite.DistTestCases.backend_feature[feature].add(backend)
    torch.set_num_threads(1)
    test = tests(name)
    test.rank, test.file_name = rank, os.path.join(folder, "store")
    timeout = timedelta(seconds=suite.CUSTOM_PG_TIMEOUT.get(name, suite.default_pg_timeout))
    try:
        dist.init_process_group(backend, test.init_method, timeout, size, rank)
        test._barrier()
        getattr(tests, name)(test)
        test._barrier()
        dist.destroy_process_group()
        outcome = "passed"
    except unittest.SkipTest:
        outcome = "skipped"
    except SystemExit:  # How the suite's decorators skip.
        outcome = "skipped"
    except BaseException as error:
        outcome = f"failed: {type(error).__name__}: {error}"[:400]
    pipe.send(outcome)


def run_test(suite, tests, name, backend, size, limit=90):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir", "init_dir"):
            os.mkdir(os.path.join(folder, part))
        pipes, processes, outcomes = [], [], []
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            arguments = (suite, tests, name, backend, rank, size, folder, theirs)
            processes.append(context.Process(target=run_rank, args=arguments))
            processes[-1].start()
            theirs.close()
            pipes.append(ours)
        deadline = time.monotonic() + limit
        while pipes and all(outcome == "passed" for outcome in outcomes):
            ready = multiprocessing.connection.wait(pipes, deadline - time.monotonic())
            try:
                outcomes.append(ready[0].recv() if ready else "failed: it did not end")
            except EOFError:
                outcomes.append("failed: a rank died")
            pipes = [pipe for pipe in pipes if pipe not in ready[:1]]
        for process in processes:
            process.kill()
            process.join()
    return outcomes[-1]


def compare(size, words):
    suite, tests = load_suite(size)
    counts, unexplained = Counter(), 0
    for name in sorted(name for name in dir(tests) if name.startswith("test_") and words in name):
        if getattr(getattr(tests, name), "__unittest_skip__", False):
            continue
        ours = run_test(suite, tests, name, "shoal", size)
        if ours == "passed":
            counts["pass"] += 1
        elif run_test(suite, tests, name, "gloo", size) != "passed":
            counts["do not run or pass on Gloo either"] += 1
        else:
            counts["pass on Gloo alone"] += 1
            reason = next((why for part, why in EXPLAINED.items() if part in name), None)
            unexplained += reason is None
            print(f"{name}: {reason or ours}", flush=True)
    print(f"{size} ranks:", ", ".join(f"{count} {what}" for what, count in counts.items()))
    return unexplained == 0 and counts["pass"] > 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", type=int)
    parser.add_argument("-k", default="", help="only tests with this in their name")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    sys.exit(0 if compare(options.size, options.k) else 1)


if __name__ == "__main__":
    main()
