"""What the installer recorded: each wheel's version, requirements and libraries."""

import base64
import csv
import hashlib
import os
import re
import shlex
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shoal.diagnostics.doctor.interpreter import Interpreter
from shoal.system.cgroups import read

_ALWAYS_HASHED = 8 << 20
_LIBRARY_ROW = re.compile(r'\.so[.0-9]*"?,')


@dataclass(frozen=True)
class Wheel:
    name: str
    version: str
    folder: Path  # Its .dist-info.

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    def lost_modules(self) -> list[str]:
        """Images often leave out tests, and so those do not count."""
        names = (line.partition(",")[0] for line in read(self.folder / "RECORD").splitlines())
        vital = (name for name in names if name.endswith((".py", "/torch_shm_manager")))
        site = self.folder.parent
        return [
            name for name in vital if "/test" not in name and not os.path.exists(f"{site}/{name}")
        ]

    def requirements(self) -> list[Requirement]:
        found = []
        header = read(self.folder / "METADATA").partition("\n\n")[0]
        for text in re.findall(r"^Requires-Dist: *(.+)", header, re.MULTILINE):
            with suppress(ValueError):
                found.append(Requirement(text))
        return found


@dataclass(frozen=True)
class Claim:
    """A wheel's record of one library."""

    wheel: Wheel
    path: Path
    digest: str
    size: str


class Wheels:
    def __init__(self, python: Interpreter) -> None:
        self._python = python
        self._digests: dict[Path, str] = {}
        self.all = [
            Wheel(canonicalize_name(name), version.partition("-")[0], folder)
            for site in dict.fromkeys(map(Path, map(os.path.realpath, python.folders)))
            for folder in sorted(Path(site, entry) for entry in _list(site))
            if folder.suffix in (".dist-info", ".egg-info")
            for name, _, version in [folder.stem.partition("-")]
        ]

    def get(self, name: str) -> Wheel | None:
        return next((wheel for wheel in self.all if wheel.name == name), None)

    def drop_others(self, name: str, version: str) -> list[Wheel]:
        """Forgets the records of versions that are not the one in the first one's folder."""
        named = [wheel for wheel in self.all if wheel.name == name]
        here = [wheel for wheel in named if wheel.folder.parent == named[0].folder.parent]
        others = [w for w in here if w.version.partition("+")[0] != version.partition("+")[0]]
        others = others if len(here) > 1 else []
        self.all = [wheel for wheel in self.all if wheel not in others]
        return others

    def required_by(self, wheel: Wheel) -> dict[str, Requirement]:
        """It looks through a wheel that only lists others under extras, as cuda-toolkit does."""
        direct = self._requirements(wheel, {""})
        through: dict[str, Requirement] = {}
        for name, requirement in direct.items():
            if requirement.extras and (bundle := self.get(name)):
                through |= self._requirements(bundle, requirement.extras)
        return through | direct

    @cached_property
    def claims(self) -> dict[Path, list[Claim]]:
        claims = defaultdict(list)
        for wheel in self.all:
            lines = read(wheel.folder / "RECORD").splitlines()
            with suppress(csv.Error):
                for row in csv.reader(filter(_LIBRARY_ROW.search, lines)):
                    if len(row) == 3 and "\0" not in row[0]:
                        path = Path(os.path.normpath(wheel.folder.parent / row[0]))
                        claims[path].append(Claim(wheel, path, *row[1:]))
        return dict(claims)

    def claims_on(self, path: Path) -> list[Claim]:
        in_real_folder = Path(os.path.realpath(path.parent), path.name)
        return self.claims.get(path) or self.claims.get(in_real_folder, [])

    def holds(self, claim: Claim) -> bool:
        """Whether the file is what that wheel installed.

        Hashing torch's gigabytes would take too long, so a large file with one owner and the right
        size is trusted if its inode has not changed since the record was written.
        """
        if not claim.digest.startswith("sha256="):
            return os.path.exists(claim.path)
        try:
            status, record = claim.path.stat(), (claim.wheel.folder / "RECORD").stat()
            if claim.size and str(status.st_size) != claim.size:
                return False
            is_untouched = status.st_ctime_ns <= record.st_ctime_ns
            if (
                is_untouched
                and status.st_size > _ALWAYS_HASHED
                and len(self.claims[claim.path]) < 2
            ):
                return True
            if claim.path not in self._digests:
                with claim.path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha256").digest()
                self._digests[claim.path] = base64.urlsafe_b64encode(digest).decode().rstrip("=")
        except OSError:
            return False
        return claim.digest.rstrip("=") == f"sha256={self._digests[claim.path]}"

    def command(self, verb: str, *words: str) -> str:
        """Of pip, or of uv where that has made the environment."""
        python = str(self._python.program)
        if not self.get("pip") and any(read(w.folder / "INSTALLER") == "uv" for w in self.all):
            return shlex.join(["uv", "pip", verb, "--python", python, *words])
        return shlex.join([python, "-m", "pip", verb, *["-y"] * (verb == "uninstall"), *words])

    def _requirements(self, wheel: Wheel, extras: set[str]) -> dict[str, Requirement]:
        version = self._python.version
        facts = {"python_full_version": version, "python_version": version.rpartition(".")[0]}
        found: dict[str, Requirement] = {}
        for each in wheel.requirements():
            marker = each.marker
            with suppress(ValueError):
                if not marker or any(marker.evaluate(facts | {"extra": name}) for name in extras):
                    found[canonicalize_name(each.name)] = each
        return found


def _list(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
