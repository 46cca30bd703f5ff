"""A small environment with the shape of a CUDA build of torch, whose libraries really load."""

import base64
import hashlib
import re
import subprocess
import sysconfig
import venv

from shoal.diagnostics.doctor.runner import run_checks

INIT = """
import ctypes, os
here = os.path.dirname(__file__)
ctypes.CDLL(f"{here}/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
ctypes.CDLL(f"{here}/_C.so")
"""
REQUIRES = [
    "nvidia-nccl-cu12==2.27.5; platform_system == 'Linux'",
    "nvidia-nvshmem-cu12==3.3.24",
    "nvidia-cudnn-cu12==9.10.2.21",
    "cuda-toolkit[cudart,nvjitlink]==12.8.1",
    "optree; extra == 'optree'",
]
TOOLKIT = [
    "nvidia-cuda-runtime-cu12==12.8.90.*; extra == 'cudart'",
    "nvidia-nvjitlink-cu12==12.8.93.*; extra == 'nvjitlink'",
    "nvidia-npp-cu12; extra == 'npp'",
]
FOLDERS = ":".join(["$ORIGIN", "$ORIGIN/lib", "$ORIGIN/../../nvidia/lib", "$ORIGIN/../nvidia/lib"])


def build(path, offers=(), uses=(), needs=(), text="", code="", search="", tag="RUNPATH", flags=()):
    """A library with these functions. Loading it leaves a mark, if $MARK names a file."""
    lines = ["#include <stdio.h>", "#include <stdlib.h>", f'const char text[] = "{text}";', code]
    lines += [f"void {name}(void) {{}}" for name in offers]
    lines += [f"void {name}(void); void use_{name}(void) {{ {name}(); }}" for name in uses]
    mark = 'if (getenv("MARK")) fopen(getenv("MARK"), "w");'
    lines.append(f"__attribute__((constructor)) static void mark(void) {{ {mark} }}")
    command = ["cc", "-shared", "-fPIC", "-O1", "-o", path, "-xc", "-", "-xnone", *flags]
    command += [f"-Wl,-soname,{path.name},--no-as-needed", *needs]
    if search:
        command.append(f"-Wl,-rpath,{search},--{'en' if tag == 'RUNPATH' else 'dis'}able-new-dtags")
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return path


def nccl(folder, version="2.27.5", cuda="12.9", offers=("ncclAllReduce", "ncclMemFree")):
    return build(folder / "libnccl.so.2", offers, text=f"NCCL version {version}+cuda{cuda}")


def nvshmem(folder, version):
    return build(folder / "libnvshmem_host.so.3", text=f"NVSHMEM v{version}")


def jit_link(folder, version):
    offers = [f"__nvJitLinkComplete_12_{minor}" for minor in range(int(version.split(".")[1]) + 1)]
    text = f"Cuda compilation tools, release {version.rpartition('.')[0]}, V{version}"
    return build(folder / "libnvJitLink.so.12", offers, text=text)


def cudnn_graph(folder, number):
    code = f"long cudnnGetVersion(void) {{ return {number}; }}"
    return build(folder / "libcudnn_graph.so.9", code=code)


class Stack:
    def __init__(self, folder, tag="RUNPATH"):
        venv.create(folder / "env", symlinks=True)
        self.folder, self.python, self.root = folder, folder / "env/bin/python", folder / "root"
        self.site = folder / "env/lib" / f"python{sysconfig.get_python_version()}" / "site-packages"
        self.lib = lib = self.site / "nvidia/lib"
        self.write("proc/meminfo", "MemAvailable: 1000000 kB")
        (self.root / "etc").mkdir()
        (self.root / "etc/ld.so.cache").symlink_to("/etc/ld.so.cache")
        runtime, cudnn = (
            build(lib / "libcudart.so.12"),
            build(lib / "libcudnn.so.9", search="$ORIGIN"),
        )
        parts = [nccl(lib), nvshmem(lib, "3.3.24"), jit_link(lib, "12.8.93"), cudnn]
        self.record("nvidia_nccl_cu12", "2.27.5", parts[0])
        self.record("nvidia_nvshmem_cu12", "3.3.24", parts[1])
        self.record("nvidia_nvjitlink_cu12", "12.8.93", parts[2])
        self.record("nvidia_cudnn_cu12", "9.10.2.21", cudnn, cudnn_graph(lib, 91002))
        self.record("nvidia_cuda_runtime_cu12", "12.8.90", runtime)
        self.record("cuda_toolkit", "12.8.1", requires=TOOLKIT)
        torch, where = self.site / "torch", {"search": FOLDERS, "tag": tag}
        first = build(torch / "lib/libtorch_global_deps.so", needs=[runtime], **where)
        uses = ["ncclAllReduce", "ncclMemFree", "__nvJitLinkComplete_12_4"]
        self.core = build(torch / "lib/libtorch_cuda.so", ["_ZN3c103newEv"], uses, parts, **where)
        module = build(torch / "_C.so", uses=["PyErr_Clear"], needs=[self.core], **where)
        (torch / "__init__.py").write_text(INIT)
        (torch / "version.py").write_text("__version__ = '2.11.0+cu128'\ncuda: str = '12.8'\n")
        self.record("torch", "2.11.0", first, self.core, module, requires=REQUIRES)

    def record(self, name, version, *files, requires=()):
        (folder := self.site / f"{name}-{version}.dist-info").mkdir()
        heads = [f"Name: {name}", *(f"Requires-Dist: {each}" for each in requires)]
        (folder / "METADATA").write_text("\n".join(heads))
        with (folder / "RECORD").open("w") as record:
            for path in files:
                digest = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest())
                row = path.relative_to(self.site), f"sha256={digest.decode().rstrip('=')}"
                print(*row, path.stat().st_size, sep=",", file=record)

    def write(self, name, text):
        """A file of the host's, such as one under /proc."""
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def run_checks(self, **variables):
        return run_checks(str(self.python), {k: str(v) for k, v in variables.items()}, self.root)

    def really_import(self, **variables):
        """The loader's complaint, and the files that it mapped."""
        code = "import torch; print(open('/proc/self/maps').read())"
        environment = {name: str(value) for name, value in variables.items()}
        run = subprocess.run(
            [self.python, "-c", code], env=environment, capture_output=True, text=True
        )
        return run.stderr, set(re.findall("/.*", run.stdout))
