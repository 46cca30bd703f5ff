"""Times torch's own calls beside the engine's, in runs of steps that alternate on one engine.

Start it with `shoal run -n 2`. docs/benchmarks.md has the method and the figures.
"""

import argparse
import itertools
import statistics
import time

import torch
import transformers
from train import ON_CPUS

import shoal

CLIP, RUN = 1.0, 4


def measure(placement, options):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype="float32"
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    config = shoal.Config(device="cpu", placement=placement, clip_norm=CLIP)
    engine, seconds = shoal.Engine(model, optimizer, config), {True: [], False: []}
    torch.manual_seed(engine.rank)
    for run, number in itertools.product(range(-2, options.runs), range(RUN)):
        ids, is_ordinary = torch.randint(10_000, (1, options.length)), run % 4 in (1, 2)
        started = time.perf_counter()
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        if is_ordinary:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
        else:
            engine.backward(loss)
            engine.step()
        if run >= 0 and number:  # A step also pays for the kind of the one before it.
            seconds[is_ordinary].append(time.perf_counter() - started)
    ordinary, own = map(statistics.median, seconds.values())
    if engine.rank == 0:
        print(f"{placement}: {ordinary:.3f} s against {own:.3f} s, or {ordinary / own:.3f} times")
    engine.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=ON_CPUS["model"])
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--runs", type=int, default=40)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for placement in ("shared", "partitioned"):
        measure(placement, options)


if __name__ == "__main__":
    main()
