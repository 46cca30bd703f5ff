"""Tests the doctor on a real CUDA build of torch: python -m tests.suites.doctor_suite ENVIRONMENT

It needs no GPU. It installs a conflicting NCCL in that environment, and applies the doctor's fix.
"""

import ctypes
import inspect
import json
import os
import subprocess
import sys
import time

from shoal.diagnostics.doctor.components import COMPONENTS


def query_libraries():
    """Runs in the environment. Prints the files that torch loads, and the libraries' versions."""
    import torch  # noqa: F401

    def number(name, function, handle=()):
        library, value = ctypes.CDLL(name), ctypes.c_int()
        if handle is None:
            return getattr(library, function)()
        getattr(library, function)(*handle, ctypes.byref(value))
        return value.value

    with open("/proc/self/maps") as maps:
        files = sorted({line.split(None, 5)[5].strip() for line in maps if "/" in line})
    path = {os.path.basename(file).partition(".so")[0]: file for file in files}
    name = ctypes.create_string_buffer(256)
    ctypes.CDLL(path["libnvshmem_host"]).nvshmem_info_get_name(name)
    versions = {"NVSHMEM": name.value.decode().partition(" v")[2]}
    for component, code, unit in [
        ("NCCL", number(path["libnccl"], "ncclGetVersion"), 10000),
        ("cuDNN", number(path["libcudnn"], "cudnnGetVersion", None), 10000),
        ("cuBLASLt", number(path["libcublasLt"], "cublasLtGetVersion", None), 10000),
    ]:
        versions[component] = f"{code // unit}.{code % unit // 100}.{code % 100}"
    for component in ("cuBLAS", "cuFFT", "cuRAND", "cuSOLVER", "cuSPARSE", "cuSPARSELt"):
        stem = component.lower().replace("lt", "Lt")
        if component == "cuRAND" and "libcurand" not in path:  # torch 2.16 does not link it.
            continue
        parts = (number(path[f"lib{stem}"], f"{stem}GetProperty", [kind]) for kind in range(3))
        versions[component] = ".".join(map(str, parts))
    print(json.dumps([files, versions]))


def doctor(python):
    command, started = [sys.executable, "-m", "shoal", "doctor", "--json"], time.perf_counter()
    run = subprocess.run([*command, "--python", python], capture_output=True)
    report = json.loads(run.stdout)
    print(f"{time.perf_counter() - started:.2f} s:", [each["code"] for each in report["findings"]])
    assert run.returncode == (not report["sound"])
    return report


def main(python):
    report = doctor(python)
    assert report["sound"]
    code = f"import ctypes, json, os\n{inspect.getsource(query_libraries)}\nquery_libraries()"
    files, versions = json.loads(subprocess.check_output([python, "-W", "ignore", "-c", code]))
    rows = {row["name"]: row for row in report["libraries"]}
    mapped = {f for f in files if any(each.is_file(os.path.basename(f)) for each in COMPONENTS)}
    assert {os.path.realpath(row["path"]) for row in rows.values() if row["path"]} == mapped
    assert {name: rows[name]["found"] for name in versions} == versions
    print(f"{len(mapped)} paths and {len(versions)} versions agree with the loaded libraries.")

    forced = ["install", "--quiet", "--no-deps", "nvidia-nccl-cu12==2.18.3"]
    subprocess.run([python, "-m", "pip", *forced], check=True)
    stderr = subprocess.run([python, "-c", "import torch"], capture_output=True, text=True).stderr
    findings = {each["code"]: each for each in doctor(python)["findings"]}
    assert "undefined symbol: nccl" in stderr
    assert {"two-owners", "missing-symbol", "known-bad"} <= findings.keys()
    for finding in findings.values():
        print(f"  {finding['message']}")
    subprocess.run(findings["two-owners"]["fix"], shell=True, check=True, capture_output=True)
    assert doctor(python)["sound"]
    subprocess.run([python, "-W", "ignore", "-c", "import torch"], check=True)


if __name__ == "__main__":
    main(os.path.join(sys.argv[1], "bin/python"))
