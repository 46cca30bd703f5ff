"""Reads training data: plain text, and JSON or JSON Lines with a text field or chat messages."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_bytes
from shoal._utils.text import decode_text
from shoal.errors import ConfigError
from shoal.recipes.datasets.documents import Document, to_document

MAX_FILE_BYTES = 10**9
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_GAP = re.compile(r"[\s\ufeff]*")  # Joining files leaves byte order marks between records.


def read_documents(path: Path, text_field: str = "text") -> list[Document]:
    text = _read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _looks_like_records(text, text_field):
        documents = [
            to_document(record, f"{path}:{line}", text_field)
            for line, record in _parse_records(text, path)
        ]
    else:
        documents = [Document(f"{path}:1", text.lstrip("\n").rstrip())]
    documents = [d for d in documents if not isinstance(d.content, str) or d.content.strip()]
    if not documents:
        raise ConfigError(f"{path} has no text to train on.")
    return documents


def python_documentation() -> list[Document]:
    """The help topics that CPython ships: real text that needs no download."""
    from pydoc_data.topics import topics

    # Several topics share one text, which would put held-out samples in the training data.
    return [Document("pydoc_data.topics", text) for text in dict.fromkeys(topics.values())]


def _read_text(path: Path) -> str:
    if path.suffix.lower() in _TABLE_SUFFIXES:
        raise ConfigError(f"{path} is a table. Export its text column as JSON Lines first.")
    try:
        too_large = path.stat().st_size > MAX_FILE_BYTES
        with path.open("rb") as file:
            raw = b"" if too_large else file.read(MAX_FILE_BYTES + 1)
    except IsADirectoryError:
        raise ConfigError(f"{path} is a folder. Name its files, as in --data {path}/*") from None
    except OSError as error:
        raise ConfigError(f"Cannot read the data file {path}: {error.strerror}.") from None
    if too_large or len(raw) > MAX_FILE_BYTES:
        raise ConfigError(
            f"{path} is over the limit of {describe_bytes(MAX_FILE_BYTES)} a file. Split it."
        )
    text = decode_text(raw, path).replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ConfigError(
            f"{path}:{line}: this is binary data, not text. Unpack the file, or save it as UTF-8."
        )
    return text


def _looks_like_records(text: str, text_field: str) -> bool:
    try:
        first = json.JSONDecoder().raw_decode(text, _skip(text, 0))[0]
    except (ValueError, RecursionError):
        return False
    first = first[0] if isinstance(first, list) and first else first
    return isinstance(first, dict) and bool({text_field, "messages"} & first.keys())


def _parse_records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each record with its line, whether they follow one another or fill one array."""
    decoder = json.JSONDecoder()
    position = _skip(text, 0)
    in_array = text.startswith("[", position) and path.suffix.lower() not in (".jsonl", ".ndjson")
    in_array |= bool(re.match(r"\[\s*\n", text[position : position + 80]))
    position = _skip(text, position + 1) if in_array else position
    line, counted = 1, 0
    while position < len(text):
        line, counted = line + text.count("\n", counted, position), position
        if in_array and text[position] == "]":
            if _skip(text, position + 1) < len(text):
                raise ConfigError(f"{path}:{line}: there is more after the end of the array.")
            return
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            # A record that was cut short is noticed only on a later line.
            where = f"column {error.colno}" + (f" of line {error.lineno}" * (error.lineno != line))
            fault = f"{error.msg.removesuffix(' at')}, {where}"
            raise ConfigError(
                f"{path}:{line}: this is not valid JSON ({fault}). Fix or remove the record."
            ) from None
        except (RecursionError, ValueError):
            raise ConfigError(
                f"{path}:{line}: this record nests about 1,000 levels deep or more, or has a "
                "number of thousands of digits. Remove it."
            ) from None
        yield line, record
        position = _skip(text, position)
        if in_array and text.startswith(",", position):
            position = _skip(text, position + 1)
    if in_array:
        raise ConfigError(f"{path}:{line}: the array never ends. The file may have been cut short.")


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap
    return gap.end()
