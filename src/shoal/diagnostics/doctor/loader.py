"""Works out what glibc's loader would map into a process, and what it would refuse."""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from shoal.diagnostics.doctor.elf import Foreign, Library, Unreadable
from shoal.system.cgroups import read

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_CACHE_ENTRY = struct.Struct("<4xII4xQ")  # Name, path, and the processor features that it needs.
_TRIPLE = f"{os.uname().machine}-linux-gnu"
_SYSTEM_FOLDERS = [
    f"/lib/{_TRIPLE}",
    f"/usr/lib/{_TRIPLE}",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
]


@dataclass(eq=False)
class Mapped:
    library: Library
    via: str  # What led the loader to this file, such as "LD_LIBRARY_PATH".
    parent: "Mapped | None"
    names: set[str]
    needs: dict[str, "Mapped"] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return Path(os.path.normpath(self.library.path))

    def with_needs(self) -> list["Mapped"]:
        found = [self]
        for each in found:
            found += [need for need in dict.fromkeys(each.needs.values()) if need not in found]
        return found


@dataclass(frozen=True)
class Refusal:
    kind: Literal["absent", "unreadable", "symbols", "version"]
    asker: Mapped | None
    name: str  # Of the library that was asked for, where one was.
    details: tuple[str, ...] = ()
    path: Path | None = None
    via: str = ""


class Loader:
    """A process that has started `program`, and may then open libraries."""

    def __init__(self, program: Path, environment: Mapping[str, str], root: Path) -> None:
        self._environment = environment
        self._cache = _read_cache(root / "etc/ld.so.cache")
        self._files: dict[Path, Library] = {}
        self._program = Mapped(Library(program.resolve()), "", None, set())
        self.mapped = [self._program]
        self.ignored: list[Refusal] = []  # The preloads that it would complain of, and go on.
        for via, names in [
            ("LD_PRELOAD", environment.get("LD_PRELOAD", "")),
            ("/etc/ld.so.preload", read(root / "etc/ld.so.preload")),
        ]:
            for name in filter(None, re.split(r"[\s:]", names)):
                if isinstance(found := self._map(name, self._program, via), Refusal):
                    self.ignored.append(found)
        self._map_needs(0)
        self._global = list(self.mapped)

    def open(self, path: Path, via: str, is_global: bool = False) -> list[Refusal]:
        """As dlopen with RTLD_NOW, but it goes on past a refusal so as to find them all."""
        first = len(self.mapped)
        if isinstance(opened := self._map(str(path), self._program, via), Refusal):
            return [opened]
        # With a library absent, all its symbols would be missed too.
        refusals = self._map_needs(first) or self._bind(self.mapped[first:], opened.with_needs())
        if is_global:
            self._global += opened.with_needs()
        return refusals

    def forget(self, count: int) -> None:
        """Unmaps all but the first `count`, as a dlopen that fails does."""
        del self.mapped[count:]
        self._global = [each for each in self._global if each in self.mapped]

    def find(self, name: str, asker: Mapped | None = None) -> Mapped | Refusal:
        """What a request for `name` would get."""
        asker = asker or self._program
        if known := next((each for each in self.mapped if name in each.names), None):
            return known
        for path, via in self._candidates(name, asker):
            try:
                if not os.path.exists(path):
                    continue
                library = self._files[path] = self._files.get(path) or Library(path)
            except Foreign:
                continue
            except Unreadable as error:
                return Refusal("unreadable", asker, name, (str(error),), path, via)
            if library.machine == self._program.library.machine:
                same = (each for each in self.mapped if each.library.identity == library.identity)
                return next(same, Mapped(library, via, asker, {library.soname}))
        return Refusal("absent", asker, name)

    def _map(self, name: str, asker: Mapped, via: str = "") -> Mapped | Refusal:
        found = self.find(name, asker)
        if isinstance(found, Mapped):
            found.names.add(name)
            if found not in self.mapped:
                found.via = via or found.via
                self.mapped.append(found)
        return found

    def _map_needs(self, first: int) -> list[Refusal]:
        refusals = []
        while first < len(self.mapped):
            asker, first = self.mapped[first], first + 1
            for name in asker.library.needed:
                if isinstance(found := self._map(name, asker), Refusal):
                    refusals.append(found)
                else:
                    asker.needs[name] = found
        return refusals

    def _bind(self, fresh: list[Mapped], scope: list[Mapped]) -> list[Refusal]:
        refusals, offers = [], []
        for each in dict.fromkeys(self._global + scope):
            try:
                offers.append(each.library.symbols[0])
                _ = each.library.versions
            except Unreadable as error:
                name = each.path.name
                return [
                    Refusal("unreadable", each.parent, name, (str(error),), each.path, each.via)
                ]
        for asker in fresh:
            missing = asker.library.symbols[1]
            for offered in offers:
                missing = missing - offered
            if missing:
                refusals.append(
                    Refusal("symbols", asker, "", (*sorted(map(os.fsdecode, missing)),))
                )
            for name, version in asker.library.versions[1]:
                giver = asker.needs.get(name)
                if giver and giver.library.versions[0] and version not in giver.library.versions[0]:
                    refusals.append(
                        Refusal("version", asker, name, (version,), giver.path, giver.via)
                    )
        return refusals

    def _candidates(self, name: str, asker: Mapped) -> Iterator[tuple[Path, str]]:
        if "/" in name:
            yield Path(name), "its path"
            return
        ancestor = None if asker.library.runpath else asker
        while ancestor:
            for folder in _folders(ancestor.library.rpath, ancestor):
                yield folder / name, f"RPATH of {ancestor.path.name}"
            ancestor = ancestor.parent
        listed = self._environment.get("LD_LIBRARY_PATH", "").replace(";", ":")
        for folder in _folders(listed, self._program):
            yield folder / name, "LD_LIBRARY_PATH"
        for folder in _folders(asker.library.runpath, asker):
            yield folder / name, f"RUNPATH of {asker.path.name}"
        for path in self._cache.get(name, []):
            yield path, "the system cache"
        for system in _SYSTEM_FOLDERS:
            yield Path(system, name), "a system folder"


def _folders(listed: str, owner: Mapped) -> list[Path]:
    origin = str(owner.library.path.parent)
    expanded = [re.sub(r"\$(ORIGIN|\{ORIGIN\})", lambda _: origin, at) for at in listed.split(":")]
    return [Path(folder).absolute() for folder in expanded] if listed else []


def _read_cache(path: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    with suppress(OSError, ValueError, struct.error):  # The loader does without it, too.
        data = path.read_bytes()
        data = data[data.index(_CACHE_MAGIC) :]
        end = 48 + _CACHE_ENTRY.size * int.from_bytes(data[20:24], "little")
        for *offsets, features in _CACHE_ENTRY.iter_unpack(data[48:end]):
            name, file = (os.fsdecode(data[at : data.index(0, at)]) for at in offsets)
            if not features:
                found.setdefault(name, []).append(Path(file))
    return found
