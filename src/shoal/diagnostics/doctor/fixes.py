"""The commands that mend an installation."""

import os
import re
import shlex
from pathlib import Path

from packaging.utils import canonicalize_name

from shoal.diagnostics.doctor.components import component_of_file
from shoal.diagnostics.doctor.installation import Installation
from shoal.diagnostics.doctor.wheels import Wheel


def for_library(torch: Installation, name: str, path: Path | None = None, via: str = "") -> str:
    """For a library that is absent, or of which the loader picks a wrong file."""
    component = component_of_file(name)
    use = torch.uses.get(component) if component else None
    claims = torch.wheels.claims_on(path) if path else []
    is_wanted = any(claim.wheel.name in torch.wanted for claim in claims)
    steps = [without(torch, via, path)] if path and via.startswith("LD_") and not is_wanted else []
    if (
        claims
        and not is_wanted
        and not steps
        and _is_listed(torch, site := claims[0].wheel.folder.parent)
    ):
        steps, claims = [without(torch, "PYTHONPATH", site / name)], []  # Pip leaves those alone.
    if use and use.wanted and (not steps or not use.recorded):
        rivals = [claim.wheel.name for claim in claims if claim.wheel.name not in torch.wanted]
        steps += [torch.wheels.command("uninstall", *rivals)] if rivals else []
        steps.append(_reinstall(torch, f"{use.wanted.name}{use.wanted.specifier}"))
    if steps:
        return " && ".join(steps)
    if claims:
        return for_wheel(torch, claims[0].wheel)
    if path and not path.is_relative_to(torch.folder):
        return f"export LD_PRELOAD=/path/to/a/sound/and/newer/{shlex.quote(name)}"
    if path or name.startswith(("/", "libtorch", "libc10")):
        return for_torch(torch)
    return f"export LD_LIBRARY_PATH=/the/folder/of/{shlex.quote(name)}:$LD_LIBRARY_PATH"


def for_wheel(torch: Installation, wheel: Wheel) -> str:
    if wheel.name == "torch":
        return for_torch(torch)
    wanted = torch.wanted.get(canonicalize_name(wheel.name))
    return _reinstall(torch, f"{wheel.name}{wanted.specifier if wanted else '==' + wheel.version}")


def for_torch(torch: Installation) -> str:
    version, _, build = (torch.wheel.version if torch.wheel else torch.version).partition("+")
    is_official = re.fullmatch(r"cpu|cu[0-9]+", build)
    index = ["--index-url", f"https://download.pytorch.org/whl/{build}"] if is_official else []
    return _reinstall(torch, f"torch=={version}" if version else "torch", *index)


def for_rebuilding(torch: Installation, wheel: Wheel) -> str:
    return _reinstall(
        torch, "--no-cache-dir", "--no-build-isolation", f"--no-binary={wheel.name}", wheel.name
    )


def without(torch: Installation, variable: str, path: Path) -> str:
    """Takes a library, or its folder, out of LD_PRELOAD or a list of folders."""
    is_preload = variable == "LD_PRELOAD"
    entries = re.split(r"[\s:]" if is_preload else "[:;]", torch.environment.get(variable, ""))
    culprit = os.path.realpath(path if is_preload else path.parent)
    kept = [
        each
        for each in entries
        if each not in ("", path.name) and os.path.realpath(each) != culprit
    ]
    return f"export {variable}={shlex.quote(':'.join(kept))}" if kept else f"unset {variable}"


def _is_listed(torch: Installation, site: Path) -> bool:
    listed = filter(None, torch.environment.get("PYTHONPATH", "").split(":"))
    return str(site) in map(os.path.realpath, listed) and not site.samefile(torch.folder.parent)


def _reinstall(torch: Installation, *words: str) -> str:
    return torch.wheels.command("install", "--force-reinstall", "--no-deps", *words)
