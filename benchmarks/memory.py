"""Measures the memory of QLoRA, of training on disk, and of long sequences.

    python benchmarks/memory.py {qlora,disk,long}

docs/benchmarks.md has the method and the figures.
"""

import argparse
import ctypes
import json
import mmap
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from train import download, proportional_memory

MODELS = {
    "qlora": "HuggingFaceTB/SmolLM2-1.7B",
    "disk": "HuggingFaceTB/SmolLM2-360M",
    "long": "HuggingFaceTB/SmolLM2-135M",
}
GB, CHUNK = 1e9, 2048


def measure(job, ranks, options, cap=None, **settings):
    """Runs a job, and samples its ranks' memory. It is killed if that exceeds `cap`."""
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        result, scratch = Path(folder, "result"), os.path.join(os.path.realpath(folder), "scratch")
        settings |= {"model": options.model, "result": str(result), "scratch": scratch}
        command = [sys.executable, "-m", "shoal", "run", "-n", str(ranks), __file__]
        launcher = psutil.Popen([*command, job, "--settings", json.dumps(settings)])
        peaks = {}
        while launcher.poll() is None:
            with suppress(psutil.Error, OSError):
                phase = Path(folder, "phase").read_text() if Path(folder, "phase").exists() else ""
                pids = [each.pid for each in launcher.children(recursive=True)]
                used = sum(proportional_memory(pid) + unmapped_cache(pid, scratch) for pid in pids)
                peaks[phase] = max(peaks.get(phase, 0), used)
                if cap and phase not in ("", "done") and used > cap:
                    launcher.terminate()
                    sys.exit(
                        f"The job took {used / GB:.2f} GB while it was {phase}, above its cap."
                    )
            time.sleep(0.1)
        if launcher.returncode:
            sys.exit(launcher.returncode)
        return json.loads(result.read_text()) | {"peak": peaks}


def unmapped_cache(pid, folder):
    """What the page cache holds of a process's files in the folder, beyond what it has mapped."""
    links = (
        link for link in Path(f"/proc/{pid}/fd").iterdir() if os.readlink(link).startswith(folder)
    )
    total = 0
    for link in {link.stat().st_ino: link for link in links if link.stat().st_size}.values():
        with open(link, "rb") as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE) as pages:
            flags = ctypes.create_string_buffer(-(-len(pages) // mmap.PAGESIZE))
            address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(pages)))
            ctypes.CDLL(None).mincore(address, ctypes.c_size_t(len(pages)), flags)
            total += (len(flags) - flags.raw.count(0)) * mmap.PAGESIZE
    entries = Path(f"/proc/{pid}/smaps").read_text().split(folder)[1:] if total else ()
    return max(total - sum(int(each.split("\nRss:")[1].split()[0]) << 10 for each in entries), 0)


def compare_qlora(options):
    whole = own = None
    for name in (None, "int8", "nf4", "PEFT on bitsandbytes"):
        is_peer = name and "PEFT" in name
        run = (
            measure("peft", 1, options) if is_peer else measure("qlora", 2, options, quantize=name)
        )
        peak, idle = run["peak"]["training"], run["peak"]["idle"]
        whole, own = whole or peak, own or peak - idle
        print(
            f"{name or 'bf16'}: {peak / GB:.2f} GB ({peak / whole:.2f}x), "
            f"{(peak - idle) / GB:.2f} GB ({(peak - idle) / own:.2f}x) above idle, "
            f"{run['peak']['loading'] / GB:.2f} GB to load, {run['seconds']:.1f} s a step, "
            f"losses {[round(each, 4) for each in run['losses']]}",
            flush=True,
        )


def compare_disk(options):
    in_memory = measure("disk", options.ranks, options, on_disk=False)
    state = in_memory["state"]
    on_disk = measure("disk", options.ranks, options, state / 4, on_disk=True)
    print(f"The training state takes {state / GB:.2f} GB, so the cap is {state / 4 / GB:.2f} GB.")
    for name, run in {"in memory": in_memory, "on disk": on_disk}.items():
        peak = max(run["peak"]["loading"], run["peak"]["training"])
        print(f"{name}: {peak / GB:.2f} GB, {run['seconds']:.1f} s a step, weights {run['digest']}")


def compare_long(options):
    cases = [(2048, None, False), (2048, CHUNK, False), (2048, CHUNK, True)]
    for tokens, chunk, on_disk in [*cases, (options.tokens, CHUNK, True)]:
        run = measure("long", options.ranks, options, tokens=tokens, chunk=chunk, on_disk=on_disk)
        peak, idle = run["peak"]["training"], run["peak"]["idle"]
        print(
            f"{tokens} tokens, chunks of {chunk}{', on disk' * on_disk}: {peak / GB:.2f} GB, "
            f"of which {(peak - idle) / GB:.2f} GB activations, {run['seconds']:.0f} s, "
            f"loss {run['loss']:.6f}",
            flush=True,
        )
    run = measure("loss", 1, options, tokens=options.tokens)
    print(f"{options.tokens} tokens in plain Transformers: loss {run['loss']:.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("--model")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--folder", default=".", help="One on the disk to offload to.")
    parser.add_argument("--settings", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.settings:
        import memory_jobs

        memory_jobs.run(options.job, **options.settings)
        return
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    options.model = options.model or MODELS[options.job]
    download(options.model)
    {"qlora": compare_qlora, "disk": compare_disk, "long": compare_long}[options.job](options)


if __name__ == "__main__":
    main()
