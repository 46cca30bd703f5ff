"""What a profile costs a step, when it is running and when it is not.

Run it with `shoal run -n 2`. docs/benchmarks.md has the method and the figures.
"""

import argparse
import statistics
import time
import timeit
from contextlib import nullcontext

import torch
from transformers import AutoModelForCausalLM

import shoal
from shoal._utils import phases
from shoal.job import job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).train()
    engine = shoal.Engine(model, torch.optim.AdamW(model.parameters(), 1e-5))
    tokens = torch.randint(model.config.vocab_size, (1, 128))

    def step():
        started = time.perf_counter()
        engine.backward(model(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()
        return time.perf_counter() - started

    def mark():
        with phases.phase("other"):
            pass

    marks = []
    step()
    job.state(phases.Profiling).listener = lambda name: marks.append(name) or nullcontext()
    step()
    job.state(phases.Profiling).listener = None
    off, on = [], []
    for _ in range(options.rounds):
        off.append(step())
        with engine.profile():
            on.append(step())
    plain, each = statistics.median(off), timeit.timeit(mark, number=100_000) / 100_000
    if engine.rank == 0:
        print(
            f"A step takes {plain:.2f} s, and {statistics.median(on) / plain:.2f} times that in a "
            "profile."
        )
        print(
            f"Outside one, its {len(marks)} marks take {len(marks) * each * 1e6:.0f} us together."
        )


if __name__ == "__main__":
    main()
