"""Reads training data: plain text, and JSON or JSON Lines with a text field or chat messages."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError, describe_bytes, describe_names
from shoal.text import decode_text

MAX_FILE_BYTES = 10**9
_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv", ".parquet", ".arrow", ".xlsx"}
_GAP = re.compile(r"[\s\ufeff]*")  # Joining files leaves byte order marks between records.
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    origin: str  # File and line, for errors.
    content: str | list[Message]


def read_documents(path: Path, text_field: str = "text") -> list[Document]:
    text = _read_text(path)
    if path.suffix.lower() in _JSON_SUFFIXES or _looks_like_records(text, text_field):
        documents = [
            _to_document(record, f"{path}:{line}", text_field)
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
                f"{path}:{line}: this is not valid JSON ({fault}). Mend or remove the record."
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


def _to_document(record: Any, origin: str, text_field: str) -> Document:
    if isinstance(record, str):
        return Document(origin, _checked_text(record, origin, "the record"))
    if not isinstance(record, dict):
        raise ConfigError(
            f'{origin}: a record must be an object with "{text_field}" or "messages", or a string.'
        )
    if record.get("messages") is not None and (text_field == "text" or text_field not in record):
        return Document(origin, _checked_messages(record["messages"], origin))
    if text_field not in record:
        raise ConfigError(
            f'{origin}: this record has neither "{text_field}" nor "messages". Its fields are '
            f"{describe_names((name[:40] for name in record), 8) or 'none'}. Name the one with the "
            "text in --text-field."
        )
    return Document(origin, _checked_text(record[text_field], origin, f'"{text_field}"'))


def _checked_messages(messages: Any, origin: str) -> list[Message]:
    if not isinstance(messages, list) or not messages:
        raise ConfigError(f'{origin}: "messages" must be a list of one message or more.')
    checked = []
    for number, message in enumerate(messages, start=1):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ConfigError(f'{origin}: message {number} needs a "role" and a "content".')
        content = message.get("content")
        if content is None and message.get("tool_calls"):
            content = ""
        if isinstance(content, list) and all(_is_text_part(part) for part in content):
            content = "".join(part["text"] for part in content)
        content = _checked_text(content, origin, f'the "content" of message {number}')
        checked.append({**message, "content": content})
    if not any(message["role"] == "assistant" for message in checked):
        raise ConfigError(f'{origin}: no message has the role "assistant", so nothing is learnt.')
    return checked


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _checked_text(value: Any, origin: str, what: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else type(value).__name__
        raise ConfigError(f"{origin}: {what} must be a string, not {found}.")
    if _SURROGATE.search(value):
        raise ConfigError(f"{origin}: {what} has half of a \\u escape pair. Mend or remove it.")
    return value
