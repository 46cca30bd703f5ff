"""Fills in the templates. A name between two @ stands for a value."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tools.generate.versions import read_versions, shoal_version

NOTICE = "# Generated from versions.toml and tools/generate/templates by `make generate`.\n"
_TEMPLATES = Path(__file__).with_name("templates")
_FOLDERS = (".github/workflows", "easybuild")


def render(root: Path) -> dict[Path, str]:
    versions, shoal = read_versions(root), shoal_version(root)
    site = versions["easybuild"]
    values = _for_workflows(versions) | _for_easybuild(site) | {"SHOAL": shoal}
    targets = {root / _FOLDERS[0] / path.name: path for path in sorted(_TEMPLATES.glob("*.yml"))}
    name = f"Shoal-{shoal}-foss-{site['toolchain']}-CUDA-{site['cuda']}.eb"
    targets[root / _FOLDERS[1] / name] = _TEMPLATES / "Shoal.eb"
    return {
        target: NOTICE + re.sub("@([A-Z_]+)@", lambda found: values[found[1]], template.read_text())
        for target, template in targets.items()
    }


def find_changes(root: Path) -> dict[Path, str | None]:
    """The files that are stale, each with its new text, or None if it is generated no more."""
    wanted = render(root)
    present = {
        path: path.read_text(errors="replace")
        for folder in _FOLDERS
        for path in (root / folder).glob("*.*")
    }
    ours = {path for path, text in present.items() if text.startswith(NOTICE)} | wanted.keys()
    return {
        path: wanted.get(path) for path in sorted(ours) if present.get(path) != wanted.get(path)
    }


def _for_workflows(versions: dict[str, Any]) -> dict[str, str]:
    pythons, torches = versions["python"], [torch["version"] for torch in versions["torch"]]
    # Every torch and every Python, the oldest and the newest together, and one job on Arm.
    count, usual = max(len(pythons), len(torches)), "ubuntu-24.04"
    cpu = [
        {
            "runner": usual,
            "python": pythons[at * len(pythons) // count],
            "torch": torches[at * len(torches) // count],
        }
        for at in range(count)
    ]
    cpu.append(
        {"runner": f"{usual}-arm", "python": pythons[0], "torch": versions["development_torch"]}
    )
    gpu = [
        {"torch": torch["version"], "index": "cu" + build["cuda"].replace(".", ""), **build}
        for torch in versions["torch"]
        for build in torch["builds"]
    ]
    return {
        "PYTHON": pythons[0],
        "CPU_JOBS": _lines(10, (f"- {json.dumps(job)}" for job in cpu)),
        "GPU_JOBS": _lines(10, (f"- {json.dumps(job)}" for job in gpu)),
        "WHEELS": " ".join(f"cp{python.replace('.', '')}-manylinux_*" for python in pythons),
    }


def _for_easybuild(site: dict[str, Any]) -> dict[str, str]:
    wheels = (
        line
        for name, (version, checksum) in site["wheels"].items()
        for line in (
            f"({name!r}, {version!r}, {{",
            "    'source_urls': [PYPI_SOURCE],",
            "    'source_tmpl': SOURCE_PY3_WHL,",
            *["    'modulename': 'elftools',"] * (name == "pyelftools"),
            f"    'checksums': [{checksum!r}],",
            "}),",
        )
    )
    return {
        "TOOLCHAIN": site["toolchain"],
        "TORCH": site["torch"],
        "CUDA": site["cuda"],
        "BUILD_DEPENDENCIES": _lines(
            4, (f"{pair}," for pair in site["build_dependencies"].items())
        ),
        "DEPENDENCIES": _lines(4, (f"{pair}," for pair in site["dependencies"].items())),
        "EXTENSIONS": _lines(4, wheels),
    }


def _lines(indent: int, lines: Iterable[str]) -> str:
    return f"\n{' ' * indent}".join(lines)
