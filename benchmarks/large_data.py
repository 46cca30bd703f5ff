"""How `shoal train` scales with its data: the time to prepare it, memory, and a second start.

    python benchmarks/large_data.py --megabytes 2000

The text is the Python source of the installed packages, repeated. Each size is trained on twice for
one step, with an empty cache at first. Memory is the peak, over all processes, of their
proportional set sizes, so pages of mapped files count. The run on 1 MB shows what the model takes.
"""

import argparse
import itertools
import json
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def write_text(path, size):
    files = sorted(Path(sysconfig.get_path("purelib")).glob("torch/**/*.py"))
    # Every size has the same mix, so that times compare.
    texts = [file.read_text("utf-8", "replace") for file in files[::8]]
    with path.open("w", encoding="utf-8") as file:
        for text in itertools.cycle(filter(str.strip, texts)):
            file.write(text if path.suffix == ".txt" else json.dumps({"text": text}) + "\n")
            if file.tell() >= size:
                return


def train(model, data, folder):
    """The seconds until the data is ready and the first step begins, and the peaks of memory."""
    command = [sys.executable, "-u", "-m", "shoal", "train", "--model", model, "--data", data]
    command += ["--steps", "1", "--eval-samples", "0", "--cache", folder / "cache"]
    started, peak, marks = time.monotonic(), 0, {}
    process = psutil.Popen(
        [*command, "--output", folder / "out"], stdout=subprocess.PIPE, text=True
    )

    def watch():
        nonlocal peak
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.5)

    threading.Thread(target=watch).start()
    for line in process.stdout:
        for start in filter(line.startswith, ("Read ", "step 1/")):
            marks.setdefault(start, (time.monotonic() - started, peak / 1e9))
    assert process.wait() == 0
    step = json.loads((folder / "out/metrics.jsonl").read_text())
    begins = marks["step 1/"][0] - step["tokens"] / step["tokens_per_second"]
    return marks["Read "], begins, peak / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--megabytes", type=int, default=2000)
    parser.add_argument("--format", choices=["jsonl", "txt"], default="jsonl")
    options = parser.parse_args()
    print("MB    prepared  memory then  peak memory  a second run's first step begins")
    for megabytes in (1, options.megabytes // 10, options.megabytes):
        with tempfile.TemporaryDirectory() as name:
            write_text(data := Path(name, f"text.{options.format}"), megabytes * 10**6)
            (prepared, memory), _, peak = train(options.model, data, Path(name))
            _, again, second_peak = train(options.model, data, Path(name))
        peak = max(peak, second_peak)
        print(f"{megabytes:<5} {prepared:6.1f} s  {memory:8.2f} GB  {peak:8.2f} GB  {again:5.1f} s")


if __name__ == "__main__":
    main()
