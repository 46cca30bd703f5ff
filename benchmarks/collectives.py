"""Times collectives in Shoal, Gloo, Open MPI and DeepSpeed's shared-memory all-reduce.

All contestants live in the same processes, which mpirun starts, and take turns at each size.
docs/benchmarks.md has the method and the figures.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from collective_contestants import COLLECTIVES, CONTESTANTS

PEERS = ("Gloo", "Open MPI", "DeepSpeed")
SIZES = [64, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20, 16 << 20, 128 << 20]
UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}


def describe(size):
    unit = max((unit for unit in UNITS if size % UNITS[unit] == 0), key=UNITS.get)
    return f"{size // UNITS[unit]} {unit}"


def measure(options):
    """Microseconds, by collective, size and contestant."""
    tools = os.path.dirname(sys.executable)
    crowded = options.ranks > len(os.sched_getaffinity(0))
    command = [os.path.join(tools, "mpirun"), "-n", str(options.ranks)]
    command += ["--oversubscribe", "--bind-to", "none"] if crowded else ["--bind-to", "core"]
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)
    # One host, so nothing need listen beyond it. DeepSpeed compiles with the ninja beside Python.
    command += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment["PATH"] = os.pathsep.join([tools, os.environ["PATH"]])
    with tempfile.TemporaryDirectory() as folder:
        task = json.dumps(vars(options) | {"folder": folder})
        script = Path(__file__).with_name("collective_contestants.py")
        subprocess.run([*command, sys.executable, script, task], env=environment, check=True)
        results = json.loads(Path(folder, "results.json").read_text())
    return {name: {int(size): row for size, row in rows.items()} for name, rows in results.items()}


def report(results, ranks):
    for collective, rows in results.items():
        names = [name for name in CONTESTANTS if any(name in row for row in rows.values())]
        print(f"\n{collective}, {ranks} ranks, µs\n")
        print(f"| | {' | '.join(names)} | best peer ÷ Shoal | Shoal, GB/s |")
        print("|---" + "|--:" * (len(names) + 2) + "|")
        for size, row in rows.items():
            cells = [f"{row[n]:,.{int(row[n] < 100)}f}" if n in row else "" for n in names]
            best = min((row[name] for name in PEERS if name in row), default=float("nan"))
            cells += [f"{best / row['Shoal']:.2f}", f"{size / row['Shoal'] / 1e3:.2f}"]
            print(f"| {describe(size)} | {' | '.join(cells)} |")


def plot(rows, ranks, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot, ticker

    figure, (latency, bandwidth) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for name in (name for name in CONTESTANTS if name != "no communication"):
        points = [(size, row[name]) for size, row in rows.items() if name in row]
        style = {"marker": "o", "markersize": 3, "linewidth": 2.5 if "Shoal" in name else 1.2}
        if points:
            sizes = [size for size, _ in points]
            latency.loglog(sizes, [time for _, time in points], label=name, **style)
            bandwidth.semilogx(sizes, [size / time / 1e3 for size, time in points], **style)
    latency.set_ylabel("µs per call (lower is better)")
    latency.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    bandwidth.set_ylabel("GB/s of message (higher is better)")
    for axes in (latency, bandwidth):
        axes.set_xticks(ticks := list(rows)[1::2], [describe(size) for size in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    latency.legend(frameon=False)
    figure.suptitle(f"fp32 all-reduce on {ranks} ranks of one host")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="in bytes")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--without", nargs="+", choices=CONTESTANTS[1:], default=[])
    parser.add_argument("--rounds", type=int, default=31)
    parser.add_argument(
        "--rewrite", action="store_true", help="write the input before each call, and time that too"
    )
    parser.add_argument("--plot", help="a PNG file for the all-reduce")
    options = parser.parse_args()
    if options.plot and "all_reduce" not in options.collectives:
        parser.error("--plot draws all_reduce, which --collectives leaves out")
    results = measure(options)
    report(results, options.ranks)
    if options.plot:
        plot(results["all_reduce"], options.ranks, options.plot)


if __name__ == "__main__":
    main()
