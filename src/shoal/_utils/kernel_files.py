"""Reads the small files that describe a system, which not every system has."""

from pathlib import Path


def read(path: Path) -> str:
    """A file's text, or an empty string if it is unreadable or this kernel does not have it."""
    try:
        return path.read_text("utf-8", "replace").strip()
    except OSError:
        return ""
