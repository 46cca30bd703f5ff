"""Reads a shared library as data. It is never loaded, so none of its code runs."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

_SYMBOL = struct.Struct("<IBxHQQ")  # Name, binding and type, section, address, size.
_DYNAMIC = struct.Struct("<qQ")
_NEEDED, _SONAME, _RPATH, _RUNPATH = 1, 14, 15, 29
_LOCAL, _GLOBAL = 0, 1
_WEAK_VERSION = 2


class Unreadable(Exception):
    """Says what is wrong with the file, as in "is truncated"."""


class Foreign(Unreadable):
    """The loader passes over such a file, and looks further."""


class Library:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as elf:
            status = os.fstat(elf.stream.fileno())
            self.identity = (status.st_dev, status.st_ino)
            self.machine: str = elf["e_machine"]
            if elf.elfclass != 64 or not elf.little_endian:
                raise Foreign("is for another kind of processor")
            parts = _headers(elf, elf.structs.Elf_Phdr, "ph")
            ends = [part["p_offset"] + part["p_filesz"] for part in parts]
            ends.append(elf["e_shoff"] + elf["e_shnum"] * elf["e_shentsize"])
            if max(ends) > status.st_size:
                raise Unreadable(f"is truncated: it has {status.st_size:,} of {max(ends):,} bytes")
            self._headers = _headers(elf, elf.structs.Elf_Shdr, "sh")
            if not self._headers:
                raise Unreadable("has no section headers, so its symbols cannot be checked")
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
    def symbols(self) -> tuple[set[bytes], set[bytes]]:
        """Those that it offers, and those that it cannot do without."""
        offered, needed = set(), set()
        with self._open() as elf:
            entries, names = self._table(elf, "SHT_DYNSYM")
            for name, kind, section, _, _ in _SYMBOL.iter_unpack(entries):
                if section and kind >> 4 != _LOCAL:
                    offered.add(names[name : names.index(0, name)])
                elif kind >> 4 == _GLOBAL:
                    needed.add(names[name : names.index(0, name)])
        return offered, needed

    @cached_property
    def versions(self) -> tuple[set[str], list[tuple[str, str]]]:
        """The symbol versions, such as GLIBCXX_3.4.30, that it offers, and needs from each file."""
        offered: set[str] = set()
        needed: list[tuple[str, str]] = []
        with self._open() as elf:
            for index, header in enumerate(self._headers):
                if header["sh_type"] not in ("SHT_GNU_verdef", "SHT_GNU_verneed"):
                    continue
                section = elf.get_section(index)
                if isinstance(section, GNUVerDefSection):
                    offered.update(next(names).name for _, names in section.iter_versions())
                elif isinstance(section, GNUVerNeedSection):
                    needed += [
                        (str(file.name), version.name)
                        for file, versions in section.iter_versions()
                        for version in versions
                        if not version["vna_flags"] & _WEAK_VERSION
                    ]
        return offered, needed

    def constants(self) -> bytes:
        """Its read-only data, which holds its texts."""
        with self._open() as elf:
            names = _contents(elf, self._headers[elf.get_shstrndx()])
            found = (each for each in self._headers if _name(names, each["sh_name"]) == b".rodata")
            return b"".join(_contents(elf, header) for header in found)

    def definition(self, symbol: str) -> bytes:
        """A function's code or a variable's value. It is empty if the file does not name it."""
        wanted = symbol.encode() + b"\0"
        with self._open() as elf:
            for kind in ("SHT_DYNSYM", "SHT_SYMTAB"):
                entries, names = self._table(elf, kind)
                if wanted not in names:
                    continue
                for name, _, section, address, size in _SYMBOL.iter_unpack(entries):
                    if 0 < section < len(self._headers) and names.startswith(wanted, name):
                        header = self._headers[section]
                        return _read(elf, header["sh_offset"] + address - header["sh_addr"], size)
        return b""

    def _table(self, elf: ELFFile, kind: str) -> tuple[bytes, bytes]:
        """A section's entries, and the names that they point into."""
        for header in self._headers:
            if header["sh_type"] == kind:
                return _contents(elf, header), _contents(elf, self._headers[header["sh_link"]])
        return b"", b""

    @contextmanager
    def _open(self) -> Iterator[ELFFile]:
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise Unreadable("is not a regular file")
            with self.path.open("rb") as file:
                yield ELFFile(file)
        except OSError as error:
            raise Unreadable(f"cannot be read: {error.strerror}") from None
        except Unreadable:
            raise
        except Exception:  # A damaged file can make the parser raise almost anything.
            raise Unreadable("is truncated, damaged or not a library") from None


def _headers(elf: ELFFile, form: Any, kind: str) -> list[Any]:
    """The headers alone. Pyelftools's own sections and symbols would take seconds for torch."""
    size = elf[f"e_{kind}entsize"]
    table = _read(elf, elf[f"e_{kind}off"], size * elf[f"e_{kind}num"])
    return [form.parse(table[start : start + size]) for start in range(0, len(table), size or 1)]


def _contents(elf: ELFFile, header: Any) -> bytes:
    return _read(elf, header["sh_offset"], header["sh_size"])


def _read(elf: ELFFile, offset: int, size: int) -> bytes:
    if offset + size > elf.stream_len:
        raise Unreadable("is truncated")
    return os.pread(elf.stream.fileno(), size, offset)


def _name(names: bytes, offset: int) -> bytes:
    return names[offset : names.index(0, offset)]
