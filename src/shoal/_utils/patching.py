"""Temporary changes to objects of other libraries."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: object, **values: Any) -> Iterator[None]:
    """Sets these attributes of the instance for the block."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


@contextmanager
def emptied(tables: Iterable[dict[Any, Any]]) -> Iterator[None]:
    """Empties tables of hooks for the block, in place, as their handles refer to them."""
    before = [(table, dict(table)) for table in tables if table]
    for table, _ in before:
        table.clear()
    try:
        yield
    finally:
        for table, entries in before:
            table.update(entries)
