"""Builds the shell command that fixes a finding."""

import os
import re
import shlex
from pathlib import Path

from shoal.diagnostics.doctor.components import component_of_file
from shoal.diagnostics.doctor.installation import Installation
from shoal.diagnostics.doctor.wheels import Wheel


def for_library(torch: Installation, name: str, path: Path | None, via: str) -> str:
    """For a library that is missing, or for which the loader picks the wrong file `path`."""
    component = component_of_file(name)
    dependency = torch.dependencies.get(component) if component else None
    owners = [entry.wheel for entry in torch.wheels.entries_for(path)] if path else []
    steps = []
    if path and not any(wheel.name in torch.wanted for wheel in owners):
        if via.startswith("LD_"):
            steps = [remove_from(torch, via, path)]
        elif owners and _is_on_pythonpath(torch, site := owners[0].folder.parent):
            # Pip does not uninstall from such a folder.
            steps, owners = [remove_from(torch, "PYTHONPATH", site / name)], []
    if dependency and (wanted := dependency.wanted) and (not steps or not dependency.recorded):
        if conflicting := [wheel.name for wheel in owners if wheel.name not in torch.wanted]:
            steps.append(torch.wheels.command("uninstall", *conflicting))
        steps.append(_reinstall(torch, f"{wanted.name}{wanted.specifier}"))
    if steps:
        return " && ".join(steps)
    if owners:
        return for_wheel(torch, owners[0])
    if path and not path.is_relative_to(torch.folder):
        return f"export LD_PRELOAD=/path/to/an/intact/and/newer/{shlex.quote(name)}"
    if path or name.startswith(("/", "libtorch", "libc10")):
        return for_torch(torch)
    return f"export LD_LIBRARY_PATH=/the/folder/of/{shlex.quote(name)}:$LD_LIBRARY_PATH"


def for_wheel(torch: Installation, wheel: Wheel) -> str:
    if wheel.name == "torch":
        return for_torch(torch)
    wanted = torch.wanted.get(wheel.name)
    return _reinstall(torch, f"{wheel.name}{wanted.specifier if wanted else '==' + wheel.version}")


def for_torch(torch: Installation) -> str:
    version, _, build = (torch.wheel.version if torch.wheel else torch.version).partition("+")
    is_official = re.fullmatch(r"cpu|cu[0-9]+", build)
    index = ["--index-url", f"https://download.pytorch.org/whl/{build}"] if is_official else []
    return _reinstall(torch, f"torch=={version}" if version else "torch", *index)


def rebuild(torch: Installation, wheel: Wheel) -> str:
    options = ["--no-cache-dir", "--no-build-isolation", f"--no-binary={wheel.name}"]
    return _reinstall(torch, *options, wheel.name)


def remove_from(torch: Installation, variable: str, path: Path) -> str:
    """Removes a library from LD_PRELOAD, or its folder from a variable that lists folders."""
    is_preload = variable == "LD_PRELOAD"
    items = re.split(r"[\s:]" if is_preload else "[:;]", torch.environment.get(variable, ""))
    bad = os.path.realpath(path if is_preload else path.parent)
    kept = [each for each in items if each not in ("", path.name) and os.path.realpath(each) != bad]
    return f"export {variable}={shlex.quote(':'.join(kept))}" if kept else f"unset {variable}"


def _is_on_pythonpath(torch: Installation, site: Path) -> bool:
    listed = filter(None, torch.environment.get("PYTHONPATH", "").split(":"))
    return str(site) in map(os.path.realpath, listed) and not site.samefile(torch.folder.parent)


def _reinstall(torch: Installation, *arguments: str) -> str:
    return torch.wheels.command("install", "--force-reinstall", "--no-deps", *arguments)
