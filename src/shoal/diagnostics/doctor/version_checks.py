"""Checks that the libraries, the driver and nvcc have the versions that torch was built for."""

import re
import shutil
import subprocess
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from packaging.specifiers import SpecifierSet

from shoal._utils.formatting import describe_names
from shoal.diagnostics.doctor import components, fixes
from shoal.diagnostics.doctor.components import Version, format_version, is_older, parse_version
from shoal.diagnostics.doctor.host import kernel_driver
from shoal.diagnostics.doctor.installation import Dependency, Installation
from shoal.diagnostics.doctor.link_checks import describe_loaded
from shoal.diagnostics.doctor.loader import LinkError
from shoal.diagnostics.doctor.report import Finding, fault, warning

OLDEST_TORCH = (2, 11)
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}


def check_torch(torch: Installation) -> Iterator[Finding]:
    if not torch.version:
        message = f"{torch.folder} states no version, so it is not a complete torch."
        yield fault("no-torch", message, fixes.for_torch(torch))
    elif is_older(parse_version(torch.version), OLDEST_TORCH):
        oldest = format_version(OLDEST_TORCH)
        message = f"Shoal needs torch {oldest} or later, and this is {torch.version}."
        yield warning("old-torch", message, torch.wheels.command("install", f"torch>={oldest}"))


def check_versions(torch: Installation) -> Iterator[Finding]:
    known_bad = tomllib.loads(Path(__file__).with_name("known_bad.toml").read_text())["release"]
    for component, dependency in torch.dependencies.items():
        if not (loaded := dependency.loaded):
            continue
        fix = fixes.for_library(torch, f"lib{component.stem}.so", loaded.path, loaded.via)
        yield from _check_requirement(torch, dependency, fix)
        version = format_version(dependency.version)
        for release in known_bad:
            applies = release["component"] == component.name and len(dependency.version) > 2
            if applies and version in SpecifierSet(release["versions"]):
                message = (
                    f"{component.name} {version} is a known-bad release. "
                    f"{release['defect']} See {' and '.join(release['sources'])}"
                )
                wheel = f"{component.wheel}-cu{torch.cuda_major}>={release['fixed_in']}"
                upgrade = torch.wheels.command("install", "--no-deps", wheel)
                pin_has_fix = is_older(parse_version(release["fixed_in"]), _minimum(dependency))
                yield warning("known-bad", message, fix if pin_has_fix else upgrade)


def check_cuda_majors(torch: Installation) -> Iterator[Finding]:
    if not torch.cuda_major:
        return
    for each in torch.loader.loaded:
        component = components.component_of_file(each.library.soname)
        cuda = component and components.cuda_major_of(component, each.library)
        if cuda and cuda != torch.cuda_major:
            message = f"{each.path} (found by {each.via}) is for CUDA {cuda}"
            fix = fixes.for_library(torch, each.library.soname, each.path, each.via)
            yield fault("mixed-cuda", f"{message}, and torch for CUDA {torch.cuda}.", fix)
    matches = (re.fullmatch(r"nvidia-.*-cu([0-9]+)", wheel.name) for wheel in torch.wheels.all)
    if others := [match[0] for match in matches if match and int(match[1]) != torch.cuda_major]:
        message = (
            f"torch is for CUDA {torch.cuda}, and wheels for another CUDA are installed: "
            f"{describe_names(others)}. Such wheels can overwrite its libraries. Remove them "
            "unless another package needs them."
        )
        yield warning("mixed-cuda", message, torch.wheels.command("uninstall", *others))


def check_driver(torch: Installation) -> Iterator[Finding]:
    if not (kernel := parse_version(running := kernel_driver(torch.root))):
        return
    if not torch.cuda_major:
        fix = torch.wheels.command("install", "--force-reinstall", "torch")
        yield warning("driver", "This host has an NVIDIA driver, but torch has no CUDA.", fix)
        return
    if isinstance(found := torch.loader.find("libcuda.so.1"), LinkError):
        message = "This host has an NVIDIA driver, but the loader finds no usable libcuda.so.1."
        yield fault("driver", message, "sudo ldconfig  # or give the container GPUs: --gpus all")
        return
    # A newer library over an older kernel module is NVIDIA's forward compatibility.
    named = components.version_in_name(found.library)
    driver = named if len(named) > 1 else kernel
    if is_older(driver, kernel) or "stubs" in found.path.parts:
        message = f"{found.path} (found by {found.via}) does not belong to the running driver"
        fix = "sudo ldconfig && sudo reboot"
        if found.via.startswith("LD_"):
            fix = fixes.remove_from(torch, found.via, found.path)
        yield fault("driver", f"{message}, {running}.", fix)
    elif driver[0] < (oldest := _OLDEST_DRIVER.get(torch.cuda_major, 0)):
        message = f"CUDA {torch.cuda} needs driver {oldest} or later"
        fix = f"Upgrade the driver to {oldest} or later."
        if driver[0] >= _OLDEST_DRIVER[12]:
            wheel = ["--force-reinstall", f"torch=={torch.version.partition('+')[0]}"]
            index = ["--index-url", "https://download.pytorch.org/whl/cu126"]
            fix = f"{torch.wheels.command('install', *wheel, *index)}  # or upgrade the driver"
        yield fault("driver", f"{message}, and this host has {format_version(driver)}.", fix)


def find_nvcc(environment: Mapping[str, str]) -> tuple[str, str]:
    """The path and version of the nvcc that torch would build extensions with."""
    homes = filter(None, map(environment.get, ("CUDA_HOME", "CUDA_PATH")))
    folders = [*(f"{home}/bin" for home in homes), environment.get("PATH", "")]
    if path := shutil.which("nvcc", path=":".join(folders)):
        with suppress(OSError, subprocess.TimeoutExpired):
            answer = subprocess.run(
                [path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=10
            )
            if match := re.search(rb"release ([0-9]+\.[0-9]+)", answer.stdout):
                return path, match[1].decode()
    return "", ""


def check_nvcc(torch: Installation, path: str, version: str) -> Iterator[Finding]:
    if version and torch.cuda_major not in (None, parse_version(version)[0]):
        message = (
            f"{path} is of CUDA {version}, and torch is for CUDA {torch.cuda}. Shoal compiles "
            "nothing, so training and offload are not affected. Packages that build CUDA "
            "extensions, such as DeepSpeed and flash-attn, will fail to build them."
        )
        fix = f"export CUDA_HOME=/usr/local/cuda-{torch.cuda}  # where that toolkit is"
        yield warning("nvcc", message, fix)


def _check_requirement(torch: Installation, dependency: Dependency, fix: str) -> Iterator[Finding]:
    if not (wanted := dependency.wanted) or not (version := dependency.version):
        return
    loaded = describe_loaded(torch, dependency)
    message = f"torch asks for {wanted.name}{wanted.specifier}, and would load {loaded}."
    pins = [parse_version(each.version) for each in wanted.specifier if each.operator == "=="]
    if is_older(version, minimum := _minimum(dependency)):
        # Most of NVIDIA's libraries keep their interface within a minor version.
        is_older_minor = is_older(version[:2], minimum)
        yield Finding("fault" if is_older_minor else "warning", "older-library", message, fix)
    elif any(is_older(pin, version) for pin in pins):
        yield warning("newer-library", f"{message} A newer one usually works.", fix)


def _minimum(dependency: Dependency) -> Version:
    bounds = list(dependency.wanted.specifier) if dependency.wanted else []
    lower = [parse_version(each.version) for each in bounds if each.operator in ("==", ">=", "~=")]
    return max(lower, default=())
