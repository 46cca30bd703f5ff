"""Times kinds of training step beside tuned PyTorch, and beside the arithmetic that they need.

docs/benchmarks.md has the method and the figures.
"""

import argparse
import statistics
import sys
from itertools import chain
from types import SimpleNamespace

import train
from matrix_libraries import LIBRARIES, find_blis
from transformers import AutoConfig
from works import WORKS

PEERS = ["plain-tuned", "ddp-tuned"]
COMPILED = ["plain-compiled", "ddp-compiled"]
CONTESTANTS = {
    "dense": ["shoal", *PEERS, *COMPILED],
    "chats": ["shoal", *PEERS, *COMPILED, "trl"],
    "lora": ["shoal", *PEERS, *COMPILED],
}


def libraries_for(work):
    if work == "dense":
        return [name for name in LIBRARIES if name != "BLIS" or find_blis()]
    return ["Shoal"] if work == "bf16-avx2" else ["Shoal", "oneDNN"]


def report(work, results, options):
    rounds = {key: figures.seconds[options.length] for key, figures in results.items()}
    limits = results["shoal"].limits if "shoal" in results else {}
    rounds |= {f"the arithmetic, with {name}'s product": each for name, each in limits.items()}
    times = {key: statistics.median(chain(*each)) for key, each in rounds.items()}
    peer = min((times[key] for key in PEERS if key in times), default=None)
    limit = min((times[key] for key in times.keys() - results.keys()), default=None)
    flops = WORKS[work].flops(AutoConfig.from_pretrained(options.model), options.length)
    print(f"\n{WORKS[work].title}: {flops / 1e9:.0f} GFLOP for each of {options.ranks} ranks\n")
    print("| | s/step | rounds | peer ÷ this | ÷ limit | GFLOP/s a rank | GB | loss |")
    print("|---" * 8 + "|")
    for key, time in times.items():
        medians, figures = list(map(statistics.median, rounds[key])), results.get(key)
        cells = [
            train.CONTESTANTS[key][0] if figures else key,
            f"{time:#.3g}",
            f"{min(medians):#.3g} to {max(medians):#.3g}",
            f"{peer / time:.2f}" if peer and figures else "",
            f"{time / limit:.2f}" if limit else "",
            f"{flops / time / 1e9:.0f}",
            f"{figures.memory(options.length):.2f}" if figures else "",
            f"{figures.losses[options.length]:.4f}" if figures else "",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=train.ON_CPUS["model"], help="a Llama on the Hub")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--length", type=int, default=512, help="tokens, except in chats")
    parser.add_argument("--works", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--only", nargs="+", choices=train.CONTESTANTS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed steps per round")
    options = parser.parse_args()
    settings = vars(options) | {"lengths": [options.length], "namespaces": []}
    pairs = [
        (work, key)
        for work in options.works
        for key in options.only or CONTESTANTS.get(work, ["shoal", *PEERS])
    ]
    results = {pair: train.Figures() for pair in pairs}
    for number, (work, key) in train.in_rounds(pairs, options.rounds):
        print(f"round {number} of {options.rounds}: {work}, {key}", file=sys.stderr)
        train.run_once(
            key,
            SimpleNamespace(**settings, work=work, libraries=libraries_for(work)),
            results[work, key],
        )
    for work in options.works:
        report(work, {key: each for (of, key), each in results.items() if of == work}, options)


if __name__ == "__main__":
    main()
