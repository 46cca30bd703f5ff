"""Reads through Hugging Face `datasets`: CSV, Parquet, Arrow, saved folders and the Hub."""

import csv
import glob
import io
import itertools
import re
import textwrap
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow.parquet

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError, describe_error
from shoal.recipes.datasets.text_files import MAX_RECORD_CHARACTERS, Row, TextFile

datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # It logs errors, and then raises them.
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # That would tell a third host what is read.
csv.field_size_limit(MAX_RECORD_CHARACTERS)

_BATCH_ROWS = 256
_HEAD_ROWS = 50  # The header is among them.
_QUOTE_ADVICE = "Put such a cell in double quotes, and double the quotes in it."
_LINE_END = re.compile("\r\n?")


class _Header(NamedTuple):
    dialect: dict[str, Any]  # Options that both `csv` and pandas take.
    row: int  # Counted from 0.
    names: list[str]


@contextmanager
def _reading(name: object) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # Arrow, pandas and the Hub each raise their own types.
        cause = textwrap.shorten(describe_error(error.__cause__ or error), 400)
        raise ConfigError(f"Cannot read {name}: {cause}") from None


def load_from_hub(name: str, config: str | None, split: str | None) -> Any:
    """A `Dataset`, or without a split a dict of them. `datasets` runs no dataset's code."""
    with _reading(f"{name}, which is no file or folder, from the Hugging Face Hub"):
        return datasets.load_dataset(name, config, split=split)


def load_saved(folder: Path) -> Any:
    with _reading(folder):
        return datasets.load_from_disk(str(folder.absolute()))


def read_dataset(name: str, dataset: Any) -> Iterator[Row]:
    with _reading(name):
        for number, record in _read_records(dataset.with_format(None).to_iterable_dataset()):
            yield Row(number, record, number / len(dataset))


def read_parquet(path: Path) -> Iterator[Row]:
    with _reading(path):
        count = pyarrow.parquet.read_metadata(path).num_rows
        table = datasets.IterableDataset.from_parquet(_as_pattern(path), batch_size=_BATCH_ROWS)
        for number, record in _read_records(table):
            yield Row(number, record, number / count)


def read_arrow(path: Path) -> Iterator[Row]:
    with _reading(path):
        files = _as_pattern(path)
        table = datasets.load_dataset("arrow", data_files=files, split="train", streaming=True)
        size, done = path.stat().st_size, 0
        for number, record in _read_records(table):
            done += len(str(record))
            yield Row(number, record, min(done / size, 1))


def _as_pattern(path: Path) -> str:
    return glob.escape(str(path.absolute()))


def _read_records(table: Any) -> Iterator[tuple[int, dict[str, Any]]]:
    table = table.decode(False)  # Images and sounds are never used.
    for number, record in enumerate(table, start=1):
        yield number, {key: _unfilled(value, table.features[key]) for key, value in record.items()}


def _unfilled(value: Any, feature: Any) -> Any:
    """Arrow gives each object the fields of all, such as other tools' arguments, with nulls."""
    if isinstance(value, dict) and isinstance(feature, dict):
        return {k: _unfilled(v, feature.get(k)) for k, v in value.items() if v is not None}
    inner = getattr(feature, "feature", None)
    if isinstance(value, list) and not isinstance(inner, datasets.Value | None):
        return [_unfilled(each, inner) for each in value]
    return value


def read_csv(path: Path, is_tsv: bool, is_column: Callable[[str], bool]) -> Iterator[Row]:
    """Rows are numbered as a spreadsheet shows them. Each cell is text, as it was typed."""
    file = TextFile(path)
    if not (header := _find_header(file, is_tsv, is_column)):
        return
    names = [name.strip() for name in header.names]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ConfigError(f"{path} has two columns named {describe_names(twice)}. Rename one.")
    size, done = path.stat().st_size, 0
    for number, cells in _read_cells(file, header):
        done += sum(map(len, cells))
        if _count_filled(cells) and cells != header.names:  # Files may be joined.
            _check_cells(f"{path}:{number}", cells, header)
            record = {name: cell for name, cell in itertools.zip_longest(names, cells) if name}
            yield Row(number, record, min(done / size, 1))


def _check_cells(origin: str, cells: list[str], header: _Header) -> None:
    delimiter = header.dialect["delimiter"]
    named = max(number for number, name in enumerate(header.names, start=1) if name.strip())
    if _count_filled(cells[named:]):
        raise ConfigError(
            f"{origin}: this row has more cells than the header names. A cell may hold a "
            f"{delimiter!r}. {_QUOTE_ADVICE}"
        )
    tabs = [line.count("\t") for line in "\t".join(cells).split("\n")]
    if delimiter == "\t" and len(tabs) > 1 and min(tabs) == len(header.names) - 1 > 0:
        raise ConfigError(
            f"{origin}: this is one row with line breaks in a quoted cell, or {len(tabs)} rows "
            "with stray quotes. Save the table as CSV, which leaves no doubt."
        )


def _read_cells(file: TextFile, header: _Header) -> Iterator[tuple[int, list[str]]]:
    columns = list(map(str, range(len(header.names))))
    with _reading(file.path):
        try:
            table = datasets.IterableDataset.from_csv(
                _as_pattern(file.path),
                features=datasets.Features(dict.fromkeys(columns, datasets.Value("string"))),
                names=columns,
                header=None,
                skiprows=header.row,
                encoding=file.encoding,
                na_filter=False,
                skip_blank_lines=False,
                chunksize=_BATCH_ROWS,
                engine="python",  # The other drops stray quotes without a word.
                **header.dialect,
            )
            rows = (
                [_LINE_END.sub("\n", cell) for cell in record.values() if cell is not None]
                for record in table
            )
            # Some versions of pandas skip lines and not rows, which leaves part of a long title.
            rows_from_header = itertools.dropwhile(header.names.__ne__, rows)
            yield from enumerate(rows_from_header, start=header.row + 1)
        except (ValueError, csv.Error):
            _name_bad_row(file, header)
            raise


def _find_header(file: TextFile, is_tsv: bool, is_column: Callable[[str], bool]) -> _Header | None:
    """The delimiter is one that gives a header with a known column, and no wider row below it."""
    head, candidates = file.head(), []
    for delimiter in "\t,;|" if is_tsv else ",;\t|":
        is_unquoted = delimiter == "\t" and _has_stray_quotes(head)
        quoting = csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL
        dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting}
        rows = _parse_head(head, dialect)
        if (number := _choose_header(rows, is_column)) is None:
            continue
        if rows[number][1:] and all(cell.startswith(" ") for cell in rows[number][1:]):
            rows = _parse_head(head, dialect := dialect | {"skipinitialspace": True})
        cells, below = rows[number], next(filter(None, rows[number + 1 :]), [])
        is_known, is_wide = any(map(is_column, cells)), len(cells) >= len(below)
        rank = is_known, is_wide, bool(below), _count_filled(cells)
        candidates.append((rank, _Header(dialect, number, cells)))
    return max(candidates, key=lambda each: each[0])[1] if candidates else None


def _parse_head(head: str, dialect: dict[str, Any]) -> list[list[str]]:
    return list(itertools.islice(csv.reader(io.StringIO(head), **dialect), _HEAD_ROWS))


def _choose_header(rows: list[list[str]], is_column: Callable[[str], bool]) -> int | None:
    """The first row that names a known column, unless it is a title or may be data."""
    filled = list(map(_count_filled, rows))
    known = [number for number, cells in enumerate(rows) if any(map(is_column, cells))]
    if len(known) > 1 and max(filled[: known[1]]) == 1 < filled[known[1]]:
        return known[1]
    for number in known[:1]:
        may_be_data = number > 0 and filled[number - 1] >= max(filled[number], 2)
        if not may_be_data or sum(map(is_column, rows[number])) > 1:
            return number
    return filled.index(max(filled)) if any(filled) else None


def _count_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _has_stray_quotes(head: str) -> bool:
    """Some programs quote nothing in a TSV file, so that a cell may begin with a quotation."""
    try:
        for _ in csv.reader(io.StringIO(head), delimiter="\t", strict=True):
            pass
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _name_bad_row(file: TextFile, header: _Header) -> None:
    """Pandas does not say where most faults are, so this reads the file again."""

    def read_lines() -> Iterator[str]:
        rest = ""
        for block in file:
            *lines, rest = (rest + block).split("\n")
            yield from (f"{line}\n" for line in lines)
        yield rest

    number, width = 0, len(header.names)
    rows = csv.reader(read_lines(), strict=True, **header.dialect)
    try:
        for number, cells in enumerate(rows, start=1):
            if number > header.row and len(cells) > width:
                raise ConfigError(
                    f"{file.path}:{number}: this row has {len(cells)} cells, and the header has "
                    f"{width}. A cell may hold a {header.dialect['delimiter']!r}. " + _QUOTE_ADVICE
                )
    except csv.Error as error:
        raise ConfigError(
            f"{file.path}:{number + 1}: this row has a stray quote ({error}). {_QUOTE_ADVICE}"
        ) from None
