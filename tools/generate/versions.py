"""Reads versions.toml, and checks it against itself and the package."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

LIBRARIES = ("nccl", "nvshmem")


class Invalid(Exception):
    pass


def read_versions(root: Path) -> dict[str, Any]:
    try:
        versions = tomllib.loads((root / "versions.toml").read_text("utf-8-sig"))
        problems = [*_check_builds(versions), *_check_package(versions, root)]
    except (OSError, ValueError) as error:
        raise Invalid(f"Cannot read versions.toml: {error}") from None
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise Invalid(
            f"versions.toml lacks an entry, or has one of a wrong kind: {error}"
        ) from None
    if problems:
        raise Invalid("\n".join(problems))
    return versions


def shoal_version(root: Path) -> str:
    return str(re.findall(r'__version__ = "(.+)"', (root / "src/shoal/__init__.py").read_text())[0])


def _check_builds(versions: dict[str, Any]) -> Iterator[str]:
    names = [torch["version"] for torch in versions["torch"]]
    for listed in (names, versions["python"]):
        if listed != sorted(set(listed), key=_numbers):
            yield f"List each of {', '.join(listed)} once, oldest first."
    if versions["development_torch"] not in names:
        yield "development_torch must be one of the listed versions."
    for torch in versions["torch"]:
        reasons = dict(torch.get("reasons", {}))
        for library in LIBRARIES:
            found = {build["cuda"]: build[library] for build in torch["builds"]}
            if len({_numbers(version) for version in found.values()}) == 1:
                continue
            if not reasons.pop(library, "").strip():
                each = ", ".join(f"{version} for CUDA {cuda}" for cuda, version in found.items())
                yield (
                    f"torch {torch['version']} has {library} {each}. Make them equal, or say why "
                    f'not: reasons = {{ {library} = "..." }}'
                )
        for library in reasons:
            yield f"torch {torch['version']} gives a reason for {library}, which does not differ."
    site = versions["easybuild"]
    builds = {(t["version"], build["cuda"]) for t in versions["torch"] for build in t["builds"]}
    if (site["torch"], _minor(site["cuda"])) not in builds:
        yield "EasyBuild's torch and CUDA must be one of the listed builds."
    if _minor(site["dependencies"]["Python"]) not in versions["python"]:
        yield "EasyBuild's Python must be one of those listed."


def _check_package(versions: dict[str, Any], root: Path) -> Iterator[str]:
    oldest = _minor(versions["torch"][0]["version"])
    for file, text in [
        ("pyproject.toml", f'requires-python = ">={versions["python"][0]}"'),
        ("pyproject.toml", f'"torch>={oldest}"'),
        ("src/shoal/diagnostics/doctor/version_checks.py", f"OLDEST_TORCH = {_numbers(oldest)}"),
    ]:
        if text not in (root / file).read_text():
            yield f"To agree with versions.toml, {file} must have: {text}"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")))


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
