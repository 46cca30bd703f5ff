"""Parses a shared library. It is never loaded, so none of its code runs.

pyelftools parses the headers and symbol versions. Its section and symbol objects would take
seconds for torch's libraries, so the large tables are unpacked here.
"""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from elftools.elf.elffile import ELFFile

_SYMBOL = struct.Struct("<IBxHQQ")  # Name, binding and type, section, address, size.
_DYNAMIC = struct.Struct("<qQ")
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_LOCAL, _GLOBAL = 0, 1
_WEAK_VERSION = 2


class UnreadableLibrary(Exception):
    """Its text says what is wrong with the file, as in "is truncated"."""


class WrongArchitecture(UnreadableLibrary):
    """The loader skips such a file, and continues its search."""


class Symbols(NamedTuple):
    defined: set[bytes]
    undefined: set[bytes]  # Without the weak ones.
    defined_versions: set[str]  # Such as GLIBCXX_3.4.30.
    needed_versions: list[tuple[str, str]]  # The library that must define each, and the version.


class Library:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as elf:
            status = os.fstat(elf.stream.fileno())
            self.inode = (status.st_dev, status.st_ino)
            self.machine: str = elf["e_machine"]
            if elf.elfclass != 64 or not elf.little_endian:
                raise WrongArchitecture("is for another architecture")
            segments = _headers(elf, elf.structs.Elf_Phdr, "ph")
            ends = [segment["p_offset"] + segment["p_filesz"] for segment in segments]
            size, end = status.st_size, elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"]
            if (end := max([end, *ends])) > size:
                raise UnreadableLibrary(f"is truncated: it has {size:,} of {end:,} bytes")
            self._sections = _headers(elf, elf.structs.Elf_Shdr, "sh")
            if not self._sections:
                raise UnreadableLibrary("has no section headers, so its symbols cannot be checked")
            entries, names = self._table(elf, "SHT_DYNAMIC")
            tags = [
                (tag, os.fsdecode(_name(names, value)))
                for tag, value in _DYNAMIC.iter_unpack(entries)
                if tag in (_NEEDED, _SONAME, _RPATH, _RUNPATH)
            ]
        self.needed = [text for tag, text in tags if tag == _NEEDED]
        self.soname = dict(tags).get(_SONAME, "")
        self.runpath = dict(tags).get(_RUNPATH, "")
        self.rpath = "" if self.runpath else dict(tags).get(_RPATH, "")

    @cached_property
    def symbols(self) -> Symbols:
        defined, undefined = set(), set()
        with self._open() as elf:
            entries, names = self._table(elf, "SHT_DYNSYM")
            for name, info, section, _, _ in _SYMBOL.iter_unpack(entries):
                if section and info >> 4 != _LOCAL:
                    defined.add(names[name : names.index(0, name)])
                elif info >> 4 == _GLOBAL:
                    undefined.add(names[name : names.index(0, name)])
            versions = {next(each).name for _, each in self._versions(elf, "SHT_GNU_verdef")}
            needed_versions = [
                (str(file.name), version.name)
                for file, each in self._versions(elf, "SHT_GNU_verneed")
                for version in each
                if not version["vna_flags"] & _WEAK_VERSION
            ]
        return Symbols(defined, undefined, versions, needed_versions)

    def rodata(self) -> bytes:
        """The read-only data, which holds the library's strings."""
        with self._open() as elf:
            names = _contents(elf, self._sections[elf.get_shstrndx()])
            found = (each for each in self._sections if _name(names, each["sh_name"]) == b".rodata")
            return b"".join(_contents(elf, header) for header in found)

    def definition(self, symbol: str) -> bytes:
        """A function's code or a variable's value. It is empty if there is no such symbol."""
        wanted = symbol.encode() + b"\0"
        with self._open() as elf:
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB"):
                entries, names = self._table(elf, kind)
                if wanted not in names:
                    continue
                for name, _, section, address, size in _SYMBOL.iter_unpack(entries):
                    if 0 < section < len(self._sections) and names.startswith(wanted, name):
                        header = self._sections[section]
                        return _read(elf, header["sh_offset"] + address - header["sh_addr"], size)
        return b""

    def _table(self, elf: ELFFile, kind: str) -> tuple[bytes, bytes]:
        """A section's entries, and the string table that they point into."""
        for header in self._sections:
            if header["sh_type"] == kind:
                return _contents(elf, header), _contents(elf, self._sections[header["sh_link"]])
        return b"", b""

    def _versions(self, elf: Any, kind: str) -> Iterator[tuple[Any, Any]]:
        for index, header in enumerate(self._sections):
            if header["sh_type"] == kind:
                yield from elf.get_section(index).iter_versions()

    @contextmanager
    def _open(self) -> Iterator[ELFFile]:
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise UnreadableLibrary("is not a regular file")
            with self.path.open("rb") as file:
                yield ELFFile(file)
        except OSError as error:
            raise UnreadableLibrary(f"cannot be read: {error.strerror}") from None
        except UnreadableLibrary:
            raise
        except Exception:  # A damaged file can make the parser raise almost anything.
            raise UnreadableLibrary("is truncated, damaged or not a library") from None


def _headers(elf: ELFFile, parser: Any, kind: str) -> list[Any]:
    size = elf[f"e_{kind}entsize"]
    table = _read(elf, elf[f"e_{kind}off"], size * elf[f"e_{kind}num"])
    return [parser.parse(table[start : start + size]) for start in range(0, len(table), size or 1)]


def _contents(elf: ELFFile, header: Any) -> bytes:
    return _read(elf, header["sh_offset"], header["sh_size"])


def _read(elf: ELFFile, offset: int, size: int) -> bytes:
    if offset + size > elf.stream_len:
        raise UnreadableLibrary("is truncated")
    return os.pread(elf.stream.fileno(), size, offset)


def _name(names: bytes, offset: int) -> bytes:
    return names[offset : names.index(0, offset)]
