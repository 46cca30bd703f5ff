"""Simulates glibc's dynamic loader: which files it would load, and which errors it would raise."""

import os
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Literal

from shoal._utils.kernel_files import read
from shoal.diagnostics.doctor.elf import Library, UnreadableLibrary, WrongArchitecture

_CACHE_MAGIC = b"glibc-ld.so.cache1.1"
_CACHE_ENTRY = struct.Struct("<4xII4xQ")  # Name, path, and the CPU features that it needs.
_LIB_FOLDERS = (f"lib/{os.uname().machine}-linux-gnu", "lib64", "lib")
_SYSTEM_FOLDERS = [Path(prefix, name) for name in _LIB_FOLDERS for prefix in ("/", "/usr")]


@dataclass(eq=False)
class SharedObject:
    """A library as the loader has found it."""

    library: Library
    via: str  # What led the loader to this file, such as "LD_LIBRARY_PATH".
    parent: "SharedObject | None" = None
    names: set[str] = field(default_factory=set)
    needs: dict[str, "SharedObject"] = field(default_factory=dict)

    @property
    def path(self) -> Path:
        return Path(os.path.normpath(self.library.path))

    def scope(self) -> list["SharedObject"]:
        """This object and all that it needs, breadth first."""
        found = [self]
        for each in found:
            found += [need for need in dict.fromkeys(each.needs.values()) if need not in found]
        return found


@dataclass(frozen=True)
class LinkError:
    """What dlerror would report."""

    kind: Literal["absent", "unreadable", "symbols", "version"]
    requester: SharedObject | None
    name: str  # Of the requested library, if there is one.
    details: tuple[str, ...] = ()
    path: Path | None = None
    via: str = ""


class Loader:
    """The loader's state in a process that has started `program`."""

    def __init__(self, program: Path, environment: Mapping[str, str], root: Path) -> None:
        self._library_path = environment.get("LD_LIBRARY_PATH", "").replace(";", ":")
        self._system_cache = _read_system_cache(root / "etc/ld.so.cache")
        self._parse = cache(Library)
        self._program = SharedObject(Library(program.resolve()), "")
        self.loaded = [self._program]
        self.preload_errors: list[LinkError] = []  # The loader only warns of these.
        for via, names in [
            ("LD_PRELOAD", environment.get("LD_PRELOAD", "")),
            ("/etc/ld.so.preload", read(root / "etc/ld.so.preload")),
        ]:
            for name in filter(None, re.split(r"[\s:]", names)):
                if isinstance(found := self._load(name, self._program, via), LinkError):
                    self.preload_errors.append(found)
        self._load_needs(0)
        self._global = list(self.loaded)

    def dlopen(self, path: Path, via: str, is_global: bool = False) -> list[LinkError]:
        """As with RTLD_NOW, but it continues after an error, so as to return all of them."""
        first = len(self.loaded)
        if isinstance(opened := self._load(str(path), self._program, via), LinkError):
            return [opened]
        # If a library is missing, all its symbols would be reported as missing too.
        errors = self._load_needs(first) or list(self._bind(self.loaded[first:], opened.scope()))
        if is_global:
            self._global += opened.scope()
        return errors

    def unload_from(self, index: int) -> None:
        """Unloads `loaded[index:]`, as a failed dlopen does."""
        del self.loaded[index:]
        self._global = [each for each in self._global if each in self.loaded]

    def find(self, name: str, requester: SharedObject | None = None) -> SharedObject | LinkError:
        """Resolves a library's name, without loading the library."""
        requester = requester or self._program
        if known := next((each for each in self.loaded if name in each.names), None):
            return known
        for path, via in self._candidates(name, requester):
            if not os.path.exists(path):
                continue
            try:
                library = self._parse(path)
            except WrongArchitecture:
                continue
            except UnreadableLibrary as error:
                return LinkError("unreadable", requester, name, (str(error),), path, via)
            if library.machine == self._program.library.machine:
                same = (each for each in self.loaded if each.library.inode == library.inode)
                return next(same, SharedObject(library, via, requester, {library.soname}))
        return LinkError("absent", requester, name)

    def _load(self, name: str, requester: SharedObject, via: str = "") -> SharedObject | LinkError:
        found = self.find(name, requester)
        if isinstance(found, SharedObject):
            found.names.add(name)
            if found not in self.loaded:
                found.via = via or found.via
                self.loaded.append(found)
        return found

    def _load_needs(self, first: int) -> list[LinkError]:
        errors = []
        for requester in islice(self.loaded, first, None):  # The list grows meanwhile.
            for name in requester.library.needed:
                if isinstance(found := self._load(name, requester), LinkError):
                    errors.append(found)
                else:
                    requester.needs[name] = found
        return errors

    def _bind(self, new: list[SharedObject], scope: list[SharedObject]) -> Iterator[LinkError]:
        """Resolves the symbols and symbol versions of the `new` objects."""
        defined = []
        for each in dict.fromkeys(self._global + scope):
            try:
                defined.append(each.library.symbols.defined)
            except UnreadableLibrary as error:
                name = each.path.name
                yield LinkError("unreadable", each.parent, name, (str(error),), each.path, each.via)
                return
        for each in new:
            if missing := each.library.symbols.undefined.difference(*defined):
                yield LinkError("symbols", each, "", (*sorted(map(os.fsdecode, missing)),))
            for name, version in each.library.symbols.needed_versions:
                need = each.needs.get(name)
                if need and (has := need.library.symbols.defined_versions) and version not in has:
                    yield LinkError("version", each, name, (version,), need.path, need.via)

    def _candidates(self, name: str, requester: SharedObject) -> Iterator[tuple[Path, str]]:
        if "/" in name:
            yield Path(name), "its path"
            return
        ancestor = None if requester.library.runpath else requester
        while ancestor:
            for folder in _folders(ancestor.library.rpath, ancestor):
                yield folder / name, f"RPATH of {ancestor.path.name}"
            ancestor = ancestor.parent
        for folder in _folders(self._library_path, self._program):
            yield folder / name, "LD_LIBRARY_PATH"
        for folder in _folders(requester.library.runpath, requester):
            yield folder / name, f"RUNPATH of {requester.path.name}"
        for path in self._system_cache.get(name, []):
            yield path, "the system cache"
        for folder in _SYSTEM_FOLDERS:
            yield folder / name, "a system folder"


def _folders(listed: str, owner: SharedObject) -> list[Path]:
    origin = str(owner.library.path.parent)
    expanded = [re.sub(r"\$(ORIGIN|\{ORIGIN\})", lambda _: origin, at) for at in listed.split(":")]
    return [Path(folder).absolute() for folder in expanded] if listed else []


def _read_system_cache(path: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    with suppress(OSError, ValueError, struct.error):  # The loader also ignores a bad cache.
        data = path.read_bytes()
        data = data[data.index(_CACHE_MAGIC) :]
        end = 48 + _CACHE_ENTRY.size * int.from_bytes(data[20:24], "little")
        for *offsets, features in _CACHE_ENTRY.iter_unpack(data[48:end]):
            name, file = (os.fsdecode(data[at : data.index(0, at)]) for at in offsets)
            if not features:
                found.setdefault(name, []).append(Path(file))
    return found
