"""Are the libraries, the driver and the compiler of the versions that torch was built for?"""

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
from shoal.diagnostics.doctor.components import is_older, parse_version, show_version
from shoal.diagnostics.doctor.installation import Installation, Use
from shoal.diagnostics.doctor.loader import Mapped
from shoal.diagnostics.doctor.loading_checks import describe_use
from shoal.diagnostics.doctor.machine import kernel_driver
from shoal.diagnostics.doctor.report import Finding

OLDEST_TORCH = (2, 11)
# https://docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}


def check_torch(torch: Installation) -> Iterator[Finding]:
    if not torch.version:
        message = f"{torch.folder} states no version, so it is not a whole torch."
        yield Finding("fault", "no-torch", message, fixes.for_torch(torch))
    elif is_older(parse_version(torch.version), OLDEST_TORCH):
        least = show_version(OLDEST_TORCH)
        message = f"Shoal needs torch {least} or later, and this is {torch.version}."
        yield Finding(
            "warning", "old-torch", message, torch.wheels.command("install", f"torch>={least}")
        )


def check_versions(torch: Installation) -> Iterator[Finding]:
    known_bad = tomllib.loads(Path(__file__).with_name("known_bad.toml").read_text())["release"]
    for use in torch.uses.values():
        if not use.mapped:
            continue
        fix = fixes.for_library(
            torch, f"lib{use.component.stem}.so", use.mapped.path, use.mapped.via
        )
        yield from _check_pin(torch, use, fix)
        for release in known_bad:
            is_ours = release["component"] == use.component.name and len(use.version) > 2
            if is_ours and show_version(use.version) in SpecifierSet(release["versions"]):
                message = (
                    f"{use.component.name} {show_version(use.version)} is a known-bad release. "
                    f"{release['defect']} See {' and '.join(release['sources'])}"
                )
                if not is_older(parse_version(release["fixed_in"]), _least(use)):
                    wheel = f"{use.component.wheel}-cu{torch.cuda_major}>={release['fixed_in']}"
                    upgrade = torch.wheels.command("install", "--no-deps", wheel)
                    yield Finding("warning", "known-bad", message, upgrade)
                else:
                    yield Finding("warning", "known-bad", message, fix)


def check_cuda_majors(torch: Installation) -> Iterator[Finding]:
    for mapped in torch.loader.mapped if torch.cuda_major else []:
        component = components.component_of_file(mapped.library.soname)
        cuda = component and components.cuda_of(component, mapped.library)
        if cuda and cuda != torch.cuda_major:
            message = (
                f"{mapped.path} (found by {mapped.via}) is for CUDA {cuda}, and torch for CUDA "
                f"{torch.cuda}."
            )
            fix = fixes.for_library(torch, mapped.library.soname, mapped.path, mapped.via)
            yield Finding("fault", "mixed-cuda", message, fix)
    others = [
        wheel.name
        for wheel in torch.wheels.all
        if (match := re.fullmatch(r"nvidia-.*-cu([0-9]+)", wheel.name))
        and torch.cuda_major not in (None, int(match[1]))
    ]
    if others:
        message = (
            f"torch is for CUDA {torch.cuda}, and beside it are wheels for another: "
            f"{describe_names(others)}. Such wheels can overwrite its libraries. Remove them "
            "unless another package needs them."
        )
        yield Finding("warning", "mixed-cuda", message, torch.wheels.command("uninstall", *others))


def check_driver(torch: Installation) -> Iterator[Finding]:
    if not (kernel := parse_version(kernel_driver(torch.root))):
        return
    if not torch.cuda_major:
        message = "This host has an NVIDIA driver, but this torch was built without CUDA."
        fix = torch.wheels.command("install", "--force-reinstall", "torch")
        yield Finding("warning", "driver", message, fix)
        return
    found = torch.loader.find("libcuda.so.1")
    if not isinstance(found, Mapped):
        message = "This host has an NVIDIA driver, but the loader finds no sound libcuda.so.1."
        yield Finding(
            "fault", "driver", message, "sudo ldconfig  # or give the container GPUs: --gpus all"
        )
        return
    # A newer library over an older kernel module is NVIDIA's forward compatibility.
    named = components.version_in_name(found.library)
    driver = named if len(named) > 1 else kernel
    if is_older(driver, kernel) or "stubs" in found.path.parts:
        message = (
            f"{found.path} (found by {found.via}) does not belong to the running driver, "
            f"{kernel_driver(torch.root)}."
        )
        is_stray = found.via.startswith("LD_")
        yield Finding(
            "fault",
            "driver",
            message,
            fixes.without(torch, found.via, found.path)
            if is_stray
            else "sudo ldconfig && sudo reboot",
        )
    elif driver[0] < (least := _OLDEST_DRIVER.get(torch.cuda_major, 0)):
        message = (
            f"CUDA {torch.cuda} needs driver {least} or later, and this host has "
            f"{show_version(driver)}."
        )
        fix = f"Upgrade the driver to {least} or later."
        if driver[0] >= _OLDEST_DRIVER[12]:
            words = ["--force-reinstall", f"torch=={torch.version.partition('+')[0]}"]
            index = ["--index-url", "https://download.pytorch.org/whl/cu126"]
            fix = f"{torch.wheels.command('install', *words, *index)}  # or upgrade the driver"
        yield Finding("fault", "driver", message, fix)


def find_nvcc(environment: Mapping[str, str]) -> tuple[str, str]:
    """The path and version of the one that torch would build extensions with."""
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
            "extensions, such as DeepSpeed and flash-attn, will refuse to."
        )
        yield Finding(
            "warning",
            "nvcc",
            message,
            f"export CUDA_HOME=/usr/local/cuda-{torch.cuda}  # where that toolkit is",
        )


def _check_pin(torch: Installation, use: Use, fix: str) -> Iterator[Finding]:
    if not use.wanted or not use.version:
        return
    message = (
        f"torch asks for {use.wanted.name}{use.wanted.specifier}, and would load "
        f"{describe_use(torch, use)}."
    )
    pins = [parse_version(each.version) for each in use.wanted.specifier if each.operator == "=="]
    if is_older(use.version, _least(use)):
        # Most of NVIDIA's libraries keep their interface within a minor version.
        is_far = is_older(use.version[:2], _least(use))
        yield Finding("fault" if is_far else "warning", "older-library", message, fix)
    elif any(is_older(pin, use.version) for pin in pins):
        yield Finding("warning", "newer-library", f"{message} A newer one usually works.", fix)


def _least(use: Use) -> components.Version:
    bounds = list(use.wanted.specifier) if use.wanted else []
    lower = [parse_version(each.version) for each in bounds if each.operator in ("==", ">=", "~=")]
    return max(lower, default=())
