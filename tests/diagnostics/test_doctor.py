"""The doctor's findings on small libraries, compared with what the real loader does with them."""

import json
import os
import platform
import random
import shutil
import subprocess
import sys

import pytest

from shoal.diagnostics.doctor import wheels
from shoal.diagnostics.doctor.runner import run_checks
from tests.support import stacks
from tests.support.commands import ENVIRONMENT, SHOAL, shoal
from tests.support.stacks import Stack, build


@pytest.fixture
def stack(tmp_path):
    return Stack(tmp_path / "a b")


def codes(report):
    return sorted(f"{finding.severity} {finding.code}" for finding in report.findings)


def only(report, code):
    (finding,) = (each for each in report.findings if each.code == code)
    return finding


def rows(report):
    return {row.name: row for row in report.libraries}


def test_a_sound_environment_shows_the_wanted_recorded_and_found_versions(stack):
    report = stack.run_checks()
    assert report.findings == [] and report.software["torch"] == "2.11.0+cu128"
    found = {name: (r.wanted, r.recorded, r.found, r.evidence) for name, r in rows(report).items()}
    in_code = ("9.10.2", "contents") if platform.machine() == "x86_64" else ("9.10.2.21", "record")
    assert found == {
        "NCCL": ("2.27.5", "2.27.5", "2.27.5", "contents"),
        "NVSHMEM": ("3.3.24", "3.3.24", "3.3.24", "contents"),
        "cuDNN": ("9.10.2.21", "9.10.2.21", *in_code),
        "CUDA runtime": ("12.8.90", "12.8.90", "12.8.90", "record"),
        "nvJitLink": ("12.8.93", "12.8.93", "12.8.93", "contents"),
    }
    assert {row.path for row in report.libraries} <= stack.really_import()[1]


def test_the_command_loads_neither_torch_nor_what_it_inspects(stack):
    marker, command = stack.folder / "loaded", [sys.executable, "-X", "importtime", *SHOAL[1:]]
    run = subprocess.run(
        [*command, "doctor", "--python", stack.folder / "env", "--json"],
        env=ENVIRONMENT | {"MARK": str(marker)},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and json.loads(run.stdout)["sound"]
    assert " torch" not in run.stderr and not marker.exists()
    stack.really_import(MARK=marker)
    assert marker.exists()


def test_the_real_torch_here_is_sound():
    report = run_checks(sys.executable, os.environ)
    assert report.is_sound and report.fast_paths["shared memory"] == "yes", report.as_text()


@pytest.mark.parametrize("tag", ["RPATH", "RUNPATH"])
def test_it_picks_the_copy_that_the_loader_does(tmp_path, tag):
    stack, listed, preloaded = Stack(tmp_path, tag), tmp_path / "listed", tmp_path / "preloaded"
    stacks.nccl(listed, "2.28.3"), stacks.nccl(preloaded, "2.28.9")
    foreign = bytearray(stacks.nccl(tmp_path / "foreign").read_bytes())
    foreign[18] ^= 1  # Another architecture.
    (tmp_path / "foreign/libnccl.so.2").write_bytes(foreign)
    path = {"LD_LIBRARY_PATH": f"{tmp_path}/none:{tmp_path}/foreign:{listed}/"}
    for variables, version, via in [
        (path, *(("2.27.5", "RPATH of") if tag == "RPATH" else ("2.28.3", "LD_LIBRARY_PATH"))),
        (path | {"LD_PRELOAD": preloaded / "libnccl.so.2"}, "2.28.9", "LD_PRELOAD"),
    ]:
        row = rows(report := stack.run_checks(**variables))["NCCL"]
        assert (row.found, row.recorded) == (version, "2.27.5") and row.via.startswith(via)
        assert {each for each in stack.really_import(**variables)[1] if "nccl" in each} == {
            row.path
        }
        assert codes(report) == ["warning newer-library"] * (version != "2.27.5")


def test_torchs_preloading_takes_precedence_over_the_library_path(stack):
    old = stacks.jit_link(stack.folder / "old", "12.1.105").parent
    (stack.site / "nvidia/cu12").symlink_to(".")
    with (stack.site / "torch/__init__.py").open("a") as init:
        init.write('PRELOADED = [("nvjitlink", "libnvJitLink.so.*[0-9]")]')
    report = stack.run_checks(LD_LIBRARY_PATH=old)
    assert report.findings == [] and rows(report)["nvJitLink"].via == "torch's preloading"


def test_the_system_cache_is_read(stack):
    system = stack.folder / "system"
    system.mkdir(), (stack.root / "etc/ld.so.cache").unlink()
    (stack.lib / "libcudart.so.12").rename(system / "libcudart.so.12.4.127")
    (system / "libcudart.so.12").symlink_to("libcudart.so.12.4.127")
    ldconfig = [
        "/sbin/ldconfig",
        "-X",
        "-i",
        "-f",
        os.devnull,
        "-C",
        stack.root / "etc/ld.so.cache",
    ]
    subprocess.run([*ldconfig, system], check=True)
    row = rows(report := stack.run_checks())["CUDA runtime"]
    assert (row.found, row.evidence, row.via) == ("12.4.127", "file name", "the system cache")
    assert codes(report) == ["fault changed-file", "fault older-library"]


def test_two_wheels_own_one_file_that_holds_the_older_build(stack):
    stack.record(
        "nvidia_nccl_cu11", "2.18.3", stacks.nccl(stack.lib, "2.18.3", "11.0", ["ncclAllReduce"])
    )
    report = stack.run_checks()
    assert "undefined symbol: ncclMemFree" in stack.really_import()[0]
    assert "needs 'ncclMemFree', which" in (missing := only(report, "missing-symbol")).message
    assert f"{stack.lib}/libnccl.so.2 (NCCL 2.18.3 for CUDA 11," in missing.message
    assert (
        "holds the build of nvidia-nccl-cu11 2.18.3"
        in (owners := only(report, "two-owners")).message
    )
    pip = f"'{stack.python}' -m pip"
    fix = (
        f"{pip} uninstall -y nvidia-nccl-cu11 && {pip} install --force-reinstall --no-deps "
        "nvidia-nccl-cu12==2.27.5"
    )
    assert owners.fix == missing.fix == fix
    assert {"fault mixed-cuda", "fault older-library", "warning known-bad"} < set(codes(report))
    result = shoal("doctor", "--python", stack.python)
    assert (
        result.returncode == 1 and "Not sound: 4 faults" in result.stdout and fix in result.stdout
    )


def test_an_old_toolkit_on_the_library_path_hides_the_wheels_copy(stack):
    old = stacks.jit_link(stack.folder / "old", "12.1.105")
    variables = {"LD_LIBRARY_PATH": f"/opt/x y:{old.parent}"}
    assert "__nvJitLinkComplete_12_4" in stack.really_import(**variables)[0]
    finding = only(stack.run_checks(**variables), "missing-symbol")
    assert f"{old} (nvJitLink 12.1.105, found by LD_LIBRARY_PATH)" in finding.message
    assert finding.fix == "export LD_LIBRARY_PATH='/opt/x y'"


def test_a_library_that_lacks_a_symbol_version(stack):
    def versioned(folder, version):
        (script := stack.folder / "versions").write_text(
            f"{version} {{ global: ncclAllReduce; ncclMemFree; }};"
        )
        flags = [f"-Wl,--version-script={script}"]
        return build(folder / "libnccl.so.2", ["ncclAllReduce", "ncclMemFree"], flags=flags)

    build(
        stack.core, uses=["ncclMemFree"], needs=[versioned(stack.lib, "NEW")], search=stacks.FOLDERS
    )
    old = versioned(stack.folder / "old", "OLD").parent
    assert "version `NEW' not found" in stack.really_import(LD_LIBRARY_PATH=old)[0]
    finding = only(stack.run_checks(LD_LIBRARY_PATH=old), "missing-symbol")
    assert "needs NEW" in finding.message and finding.fix == "unset LD_LIBRARY_PATH"


def test_sub_libraries_of_another_cudnn(stack):
    other = stacks.cudnn_graph(stack.folder / "other", 90100).parent
    assert codes(stack.run_checks(LD_LIBRARY_PATH=other)) == ["warning mixed-cudnn"]


@pytest.mark.parametrize(
    ("built", "host", "phrase"),
    [
        ("3.3.24", "3.2.5", "older host library"),
        ("3.4.5", "3.5.19", "layout changed in 3.5.19"),
        ("3.5.19", "3.4.5", "older host library"),
        ("3.3.9", "3.4.5", None),
        ("3.5.19", "3.6.5", None),
    ],
)
def test_an_extension_with_the_device_code_of_another_nvshmem(stack, built, host, phrase):
    code = (
        "__attribute__((used)) static const int _ZL27nvshmemi_device_lib_version[] = "
        f"{{{built.replace('.', ',')}}};"
    )
    needs = [stacks.nvshmem(stack.lib, host)]
    stack.record("deep_ep", "1.0", build(stack.site / "deep_ep_cpp.so", needs=needs, code=code))
    found = [each for each in stack.run_checks().findings if each.code == "nvshmem"]
    assert len(found) == bool(phrase)
    for finding in found:
        assert all(part in finding.message for part in (built, host, phrase, "deep-ep 1.0"))
        assert "--no-binary=deep-ep" in finding.fix and f"nvshmem-cu12=={built}" in finding.fix


def test_extensions_for_another_torch_or_cuda(stack):
    runtime = build(stack.folder / "libcudart.so.11.0")
    stack.record(
        "fine",
        "1",
        build(stack.site / "fine.so", uses=["_ZN3c103newEv", "its_own"], needs=[stack.core]),
    )
    stack.record(
        "stale", "1", build(stack.site / "stale.so", uses=["_ZN3c103oldEv"], needs=[stack.core])
    )
    stack.record("other", "1", build(stack.site / "other.so", needs=[stack.core, runtime]))
    report = stack.run_checks()
    assert codes(report) == ["fault extension", "warning mixed-cuda"]
    assert "stale.so, of stale 1," in only(report, "extension").message


def test_no_compiler_is_needed_and_a_mismatched_nvcc_is_only_a_warning(stack):
    report = stack.run_checks(PATH=stack.folder)
    assert report.findings == [] and report.machine["C++ compiler"].startswith("none")
    (nvcc := stack.folder / "nvcc").write_text(
        "#!/bin/sh\necho Cuda compilation tools, release 11.8, V11.8.89"
    )
    nvcc.chmod(0o755)
    report = stack.run_checks(PATH=stack.folder)
    assert report.is_sound and "offload are not affected" in only(report, "nvcc").message


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kernel", "library", "phrase"),
    [
        ("570.86.15", "570.86.15", None),
        ("470.57.02", "470.57.02", "needs driver 525"),
        ("470.57.02", "570.86.15", None),
        ("570.86.15", "550.54.14", "does not belong"),
    ],
)
def test_the_driver(stack, kernel, library, phrase):
    stack.write(
        "proc/driver/nvidia/version",
        f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {kernel}  Thu Jan 23 2025\nGCC "
        "version:  gcc version 12.2.0 ",
    )
    for gpu in "01":
        stack.write(f"proc/driver/nvidia/gpus/{gpu}/information", "Model: \t\t NVIDIA H100\nIRQ: 1")
    build(stack.lib / f"libcuda.so.{library}")
    (stack.lib / "libcuda.so.1").symlink_to(f"libcuda.so.{library}")
    report = stack.run_checks(LD_LIBRARY_PATH=stack.lib)
    assert (report.machine["GPUs"], report.machine["NVIDIA driver"]) == ("2 × NVIDIA H100", kernel)
    assert phrase in only(report, "driver").message if phrase else report.findings == []


def test_a_change_that_keeps_the_size_and_the_date_is_found(stack, monkeypatch):
    monkeypatch.setattr(wheels, "_ALWAYS_HASHED", 0)
    before = (path := stack.lib / "libnccl.so.2").stat()
    path.write_bytes(path.read_bytes().replace(b"2.27.5", b"2.27.7"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert codes(stack.run_checks()) == ["fault changed-file", "warning newer-library"]


def test_any_damage_to_a_library_is_a_finding(stack):
    path, generator = stack.lib / "libnccl.so.2", random.Random(0)
    whole = path.read_bytes()
    for damaged in (b"", b"text", whole[:40], whole[:2000], whole[:-1]):
        path.write_bytes(damaged)
        assert codes(stack.run_checks()) == ["fault changed-file", "fault unreadable-library"]
    for _ in range(12):
        damaged = bytearray(whole)
        for _ in range(60):  # Headers and tables are at both ends.
            damaged[generator.randrange(-2000, 2000)] = generator.randrange(256)
        path.write_bytes(damaged)
        assert "Not sound" in stack.run_checks().as_text()
    path.unlink()
    assert codes(stack.run_checks()) == ["fault changed-file", "fault missing-library"]
    os.mkfifo(path)
    assert "not a regular file" in only(stack.run_checks(), "unreadable-library").message


def test_missing_modules_stale_records_and_a_module_that_shadows_torch(stack):
    stack.record("torch", "2.10.0", stack.core, requires=["nvidia-nccl-cu11==2.21.5"])
    report = stack.run_checks()
    assert codes(report) == ["warning stale-record"]
    subprocess.run(report.findings[0].fix, shell=True, check=True)
    assert stack.run_checks().findings == []
    with (stack.site / "torch-2.11.0.dist-info/RECORD").open("a") as record:
        record.write("torch/nn/__init__.py,,\ntorch/test/a.py,,\n")
    assert "lost 'torch/nn/__init__.py' since" in only(stack.run_checks(), "changed-file").message
    (stack.folder / "torch.py").touch()
    assert "hides torch" in only(stack.run_checks(PYTHONPATH=stack.folder), "no-torch").message


def test_a_system_library_that_crashes_the_native_module_is_a_finding(tmp_path):
    whole = subprocess.check_output(["c++", "-print-file-name=libstdc++.so.6"], text=True)
    with open(whole.strip(), "rb") as library:
        (tmp_path / "libstdc++.so.6").write_bytes(library.read(300_000))
    variables = ENVIRONMENT | {"LD_LIBRARY_PATH": str(tmp_path)}
    run = subprocess.run([*SHOAL, "doctor"], env=variables, capture_output=True, text=True)
    assert run.returncode == 1 and "truncated" in run.stdout and "unset LD_LIB" in run.stdout


def test_a_broken_environment_is_a_finding(stack):
    assert codes(stack.run_checks(LD_PRELOAD="/no/such.so")) == ["warning preload"]
    for path in stack.site.glob("*.dist-info/*"):
        path.write_bytes(b'\xff"a.so",\0,\nRequires-Dist: ==(\nb.so,sha256=,x\n')
    assert stack.run_checks().as_text()
    (stack.site / "torch/_C.so").unlink()
    assert "for another Python" in only(stack.run_checks(), "missing-library").message
    shutil.rmtree(stack.site / "torch")
    assert codes(stack.run_checks()) == ["fault no-torch"]
    for python in (stack.folder / "none", stack.folder, "/bin/false", "/bin/echo"):
        assert codes(run_checks(str(python), {})) == ["fault no-python"]
