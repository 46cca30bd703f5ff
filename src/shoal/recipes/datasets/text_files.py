"""Streams plain text, JSON and JSON Lines, which may be compressed.

The JSON loader of `datasets` is not used. It reads an array whole, and gives each column one type,
which changes values: "2024-01-01" becomes a time, and next to a number "007" becomes 7.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression

from shoal.errors import ConfigError, describe_error

MAX_RECORD_CHARACTERS = 10**9
PIECE_CHARACTERS = 1 << 16  # A tokenizer is slow on longer texts, and takes much memory.
_BLOCK_BYTES = 1 << 20
_GAP = re.compile(r"[\s\ufeff]*")  # Joining files leaves byte order marks between records.


class Row(NamedTuple):
    number: int  # Its line in a file of text, or its row in a table.
    record: Any
    share: float  # Of its source, that has been read so far.


class TextPiece(NamedTuple):
    text: str
    is_first: bool
    is_last: bool


class TextFile:
    """Its text, a block at a time and with any line ending as a line feed."""

    def __init__(self, path: Path) -> None:
        self.path, self.share = path, 0.0

    @property
    def encoding(self) -> str:
        with self._open() as (_, file):
            return json.detect_encoding(file.read(4))

    def head(self) -> str:
        return next(iter(self), "")

    def __iter__(self) -> Iterator[str]:
        size, line = max(self.path.stat().st_size, 1), 1
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)(), True)
        with self._open() as (raw, file):
            block = file.read(_BLOCK_BYTES)
            while block:
                following = file.read(_BLOCK_BYTES)
                text = self._decode(decoder, block, not following, line)
                block, line, self.share = following, line + text.count("\n"), raw.tell() / size
                yield text if following else text.removesuffix("\x1a")

    def _decode(self, decoder: Any, block: bytes, is_last: bool, line: int) -> str:
        try:
            text: str = decoder.decode(block, is_last)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].decode(error.encoding).count("\n")
            raise ConfigError(
                f"{self.path}:{line}: this is not valid {error.encoding.upper()}. If it is text, "
                "save it again as UTF-8."
            ) from None
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise ConfigError(
                f"{self.path}:{line}: this is binary data, not text. Give the file the ending of "
                "its format, or save it as UTF-8."
            )
        return text

    @contextmanager
    def _open(self) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        """The file, and its uncompressed contents."""
        try:
            with self.path.open("rb") as raw:
                yield raw, compr[infer_compression(self.path.name)](raw, mode="rb")
        except ConfigError:
            raise
        except Exception as error:  # Each compression has its own.
            cause = getattr(error, "strerror", None) or describe_error(error)
            raise ConfigError(f"Cannot read the data file {self.path}: {cause}.") from None


def read_text(path: Path) -> Iterator[Row]:
    """The file is one text."""
    file = TextFile(path)
    for piece in split_text(_stripped(file)):
        yield Row(1, piece, file.share)


def split_text(blocks: Iterable[str]) -> Iterator[TextPiece]:
    """Cuts before a space where it can, since tokens begin there anyway."""
    text, start, is_first = "", 0, True
    for block in blocks:
        text, start = text[start:] + block, 0
        while len(text) - start > PIECE_CHARACTERS:
            stop = text.rfind(" ", start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS)
            stop = start + PIECE_CHARACTERS if stop < 0 else stop
            yield TextPiece(text[start:stop], is_first, False)
            start, is_first = stop, False
    if not is_first or text.strip():
        yield TextPiece(text[start:], is_first, True)


def _stripped(blocks: Iterable[str]) -> Iterator[str]:
    """Without line breaks at the start and white space at the end."""
    held = ""
    blocks = itertools.dropwhile(lambda block: not block.strip("\n"), blocks)
    for number, block in enumerate(blocks):
        text = held + (block if number else block.lstrip("\n"))
        yield (kept := text.rstrip())
        held = text[len(kept) :]


def first_record(path: Path) -> dict[str, Any]:
    """The JSON object that the file or its array begins with. It is empty if there is none."""
    scanner = _Scanner(TextFile(path))
    if scanner.peek() == "[":
        scanner.position += 1
    with suppress(ConfigError):
        if scanner.peek() == "{":
            return dict(scanner.read_value())
    return {}


def read_json(path: Path, is_lines: bool) -> Iterator[Row]:
    """Records that follow one another, or that fill one array."""
    file = TextFile(path)
    scanner = _Scanner(file)
    in_array = scanner.peek() == "[" and (not is_lines or scanner.is_alone_on_line())
    scanner.position += in_array
    while character := scanner.peek():
        if in_array and character == "]":
            scanner.position += 1
            if scanner.peek():
                raise scanner.error("there is more after the end of the array.")
            return
        yield Row(scanner.line, scanner.read_value(), file.share)
        if in_array and scanner.peek() == ",":
            scanner.position += 1
    if in_array:
        raise scanner.error("the array never ends. The file may have been cut short.")


class _Scanner:
    """A position in a text, of which it holds only the present value and a little more."""

    def __init__(self, file: TextFile) -> None:
        self._path, self._blocks, self._decoder = file.path, iter(file), json.JSONDecoder()
        self._text, self.position = "", 0
        self._line, self._counted = 1, 0

    @property
    def line(self) -> int:
        self._line += self._text.count("\n", self._counted, self.position)
        self._counted = self.position
        return self._line

    def error(self, message: str) -> ConfigError:
        return ConfigError(f"{self._path}:{self.line}: {message}")

    def peek(self) -> str:
        """Moves to the next character that is not white space. It is empty at the end."""
        while True:
            self.position = _skip(self._text, self.position)
            if self.position < len(self._text) or not self._read_more():
                return self._text[self.position : self.position + 1]

    def is_alone_on_line(self) -> bool:
        return bool(re.match(r".\s*\n", self._text[self.position : self.position + 80]))

    def read_value(self) -> Any:
        while True:
            try:
                value, self.position = self._decoder.raw_decode(self._text, self.position)
            except json.JSONDecodeError as error:
                # The longest token that is not a string, or escape in one, has 12 characters.
                may_go_on = "Unterminated" in error.msg or len(self._text) - error.pos <= 12
                if not (may_go_on and self._read_more()):
                    raise self._invalid(error) from None
            except (RecursionError, ValueError):
                raise self.error(
                    "this record nests hundreds of levels deep, or has a number of thousands of "
                    "digits. Remove it."
                ) from None
            else:
                return value

    def _invalid(self, error: json.JSONDecodeError) -> ConfigError:
        # A record that was cut short is noticed only on a later line.
        later = self._text.count("\n", self.position, error.pos)
        where = f"column {error.colno}" + f" of line {self.line + later}" * bool(later)
        fault = f"{error.msg.removesuffix(' at')}, {where}"
        return self.error(f"this is not valid JSON ({fault}). Fix or remove the record.")

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long value is parsed only a few times."""
        if (held := len(self._text) - self.position) > MAX_RECORD_CHARACTERS:
            raise self.error(
                f"this record is over the limit of {MAX_RECORD_CHARACTERS:,} characters. Split it."
            )
        if not (blocks := list(itertools.islice(self._blocks, 1 + held // _BLOCK_BYTES))):
            return False
        self._line, self._counted = self.line, 0
        self._text, self.position = "".join([self._text[self.position :], *blocks]), 0
        return True


def _skip(text: str, position: int) -> int:
    gap = _GAP.match(text, position)
    assert gap
    return gap.end()
