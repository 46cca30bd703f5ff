"""Compiles the C++ of this folder against the installed torch, once, into build/."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

import torch

HERE = Path(__file__).parent
TORCH = Path(torch.__file__).parent


def build():
    """The path of the shared library."""
    sources = b"".join(path.read_bytes() for path in sorted(HERE.glob("*.[ch]*")))
    key = hashlib.sha256(sources + f"{TORCH}{torch.__version__}".encode()).hexdigest()[:16]
    library = HERE.parents[2] / "build" / "accelerator" / f"{key}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", "-DNDEBUG"]
            command += ["-isystem", TORCH / "include", HERE / "extension.cpp", "-o", partial]
            command += ["-isystem", TORCH / "include/torch/csrc/api/include"]
            subprocess.run([*command, f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"], check=True)
            partial.rename(library)
    return library
