"""Reads what the installer recorded of each wheel: its version, requirements and libraries.

importlib.metadata does not fit: it raises on damaged metadata, and from Python 3.12 it leaves
missing files out of a RECORD, while both are what the doctor looks for.
"""

import base64
import csv
import glob
import hashlib
import os
import re
import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shoal._utils.kernel_files import read
from shoal.diagnostics.doctor.interpreter import Interpreter

_ALWAYS_HASHED = 8 << 20
_LIBRARY_ROW = re.compile(r'\.so[.0-9]*"?,')


@dataclass(frozen=True)
class Wheel:
    """An installed distribution."""

    name: str
    version: str
    folder: Path  # Its .dist-info or .egg-info.

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def missing_modules(self) -> list[str]:
        """Tests do not count, since container images often leave them out."""
        names = (line.partition(",")[0] for line in read(self.folder / "RECORD").splitlines())
        code = (name for name in names if name.endswith((".py", "/torch_shm_manager")))
        site = self.folder.parent
        return [each for each in code if "/test" not in each and not os.path.exists(site / each)]


@dataclass(frozen=True)
class RecordEntry:
    """A library's row in a wheel's RECORD file."""

    wheel: Wheel
    path: Path
    digest: str
    size: str


class Wheels:
    def __init__(self, python: Interpreter) -> None:
        self._python, self._digest = python, cache(_digest)
        self.all = [
            Wheel(canonicalize_name(name), version.partition("-")[0], Path(site, folder))
            for site in dict.fromkeys(map(os.path.realpath, python.sys_path))
            for folder in sorted(glob.glob("*-info", root_dir=site))
            if folder.endswith((".dist-info", ".egg-info"))
            for name, _, version in [Path(folder).stem.partition("-")]
        ]

    def get(self, name: str) -> Wheel | None:
        return next((wheel for wheel in self.all if wheel.name == name), None)

    def drop_stale(self, name: str, version: str) -> list[Wheel]:
        """If one folder has several records of `name`, drops those that are not of `version`."""
        named = [wheel for wheel in self.all if wheel.name == name]
        here = [wheel for wheel in named if wheel.folder.parent == named[0].folder.parent]
        stale = [w for w in here if w.version.partition("+")[0] != version.partition("+")[0]]
        stale = stale if len(here) > 1 else []
        self.all = [wheel for wheel in self.all if wheel not in stale]
        return stale

    def required_by(self, wheel: Wheel) -> dict[str, Requirement]:
        """Includes what a metapackage such as cuda-toolkit requires under the requested extras."""
        direct = self._requirements(wheel, {""})
        indirect: dict[str, Requirement] = {}
        for name, requirement in direct.items():
            if requirement.extras and (metapackage := self.get(name)):
                indirect |= self._requirements(metapackage, requirement.extras)
        return indirect | direct

    @cached_property
    def entries(self) -> dict[Path, list[RecordEntry]]:
        """By library. A library has several if more than one wheel has installed it."""
        entries = defaultdict(list)
        for wheel in self.all:
            lines = read(wheel.folder / "RECORD").splitlines()
            with suppress(csv.Error):
                for row in csv.reader(filter(_LIBRARY_ROW.search, lines)):
                    if len(row) == 3 and "\0" not in row[0]:
                        path = Path(os.path.normpath(wheel.folder.parent / row[0]))
                        entries[path].append(RecordEntry(wheel, path, *row[1:]))
        return dict(entries)

    def entries_for(self, path: Path) -> list[RecordEntry]:
        in_real_folder = Path(os.path.realpath(path.parent), path.name)
        return self.entries.get(path) or self.entries.get(in_real_folder, [])

    def is_intact(self, entry: RecordEntry) -> bool:
        """Whether the file is still the one that the entry's wheel installed.

        Hashing torch's gigabytes would take too long, so a large file with one owner and the right
        size is trusted if its inode has not changed since the RECORD was written.
        """
        if not entry.digest.startswith("sha256="):
            return os.path.exists(entry.path)
        try:
            status, record = entry.path.stat(), (entry.wheel.folder / "RECORD").stat()
            if entry.size and str(status.st_size) != entry.size:
                return False
            may_skip = status.st_size > _ALWAYS_HASHED and len(self.entries[entry.path]) == 1
            if may_skip and status.st_ctime_ns <= record.st_ctime_ns:
                return True
            return entry.digest.rstrip("=") == self._digest(entry.path)
        except OSError:
            return False

    def command(self, verb: str, *arguments: str) -> str:
        """A pip command for this environment, or a uv command if uv has made it."""
        python = str(self._python.program)
        if not self.get("pip") and any(read(w.folder / "INSTALLER") == "uv" for w in self.all):
            return shlex.join(["uv", "pip", verb, "--python", python, *arguments])
        return shlex.join([python, "-m", "pip", verb, *["-y"] * (verb == "uninstall"), *arguments])

    def _requirements(self, wheel: Wheel, extras: set[str]) -> dict[str, Requirement]:
        version = self._python.version
        facts = {"python_full_version": version, "python_version": version.rpartition(".")[0]}
        header = read(wheel.folder / "METADATA").partition("\n\n")[0]
        found: dict[str, Requirement] = {}
        for text in re.findall(r"^Requires-Dist: *(.+)", header, re.MULTILINE):
            with suppress(ValueError):
                marker = (requirement := Requirement(text)).marker
                if not marker or any(marker.evaluate(facts | {"extra": name}) for name in extras):
                    found[canonicalize_name(requirement.name)] = requirement
        return found


def _digest(path: Path) -> str:
    """In the form that a RECORD file uses."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    return f"sha256={base64.urlsafe_b64encode(digest).decode().rstrip('=')}"
