"""Finds what an entry of `--data` names: files, a folder, a pattern or a dataset on the Hub."""

import glob
import os
import re
import stat
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError
from shoal.recipes.datasets import text_files
from shoal.recipes.datasets.text_files import Row

TRAINING_SPLITS, HELD_OUT_SPLITS = ("train",), ("validation", "test")

_COMPRESSIONS = {".gz", ".bz2", ".xz", ".zst"}
_JSON, _CSV = {".json", ".jsonl", ".ndjson"}, {".csv", ".tsv"}
_FORMATS = {*_JSON, *_CSV, ".parquet", ".arrow", ".txt", ".text", ".md", ".rst"}
_UNREADABLE = {
    **dict.fromkeys([".xlsx", ".xls", ".ods"], "a workbook. Save its sheet as CSV"),
    **dict.fromkeys([".zip", ".tar", ".tgz", ".7z"], "an archive. Unpack it, and name the folder"),
}
_NOT_DATA = {"README.md", "config.json", "dataset_info.json", "dataset_infos.json"}
# NAME:SPLIT or NAME:CONFIG:SPLIT. A split may end in a slice, which has a colon of its own.
_WITH_SPLIT = re.compile(r"(.+?)(?::([^:/\[]+))??:([^:/\[]+(?:\[.*)?)")
_SHARD = re.compile(r"(\w+)-\d{5}-of-\d{5}")
_SPLIT_WORDS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")

IsColumn = Callable[[str], bool]


@dataclass(frozen=True)
class Source:
    """A file, or a split of a dataset."""

    name: str
    size: int  # In bytes.
    stamp: Callable[[], object]  # Its result changes with the contents.
    read: Callable[[IsColumn], Iterator[Row]]


def find_sources(entry: str, usual_splits: Sequence[str]) -> list[Source]:
    path = Path(os.path.expanduser(entry))
    if os.path.isdir(path):
        return _in_folder(path, None, usual_splits)
    if os.path.lexists(path):
        return [_of_file(path)]
    name, config, split = _divide(entry)
    if not config and os.path.isdir(folder := Path(os.path.expanduser(name))):
        return _in_folder(folder, split, usual_splits)
    if _is_on_hub(name):
        from shoal.recipes.datasets import tables

        loaded = tables.load_from_hub(name, config, split)
        return [_of_dataset(entry, loaded, None, usual_splits)]
    if matches := sorted(filter(os.path.isfile, glob.glob(str(path), recursive=True))):
        return [_of_file(Path(each)) for each in matches]
    return [_of_file(path)]  # It raises.


def python_documentation() -> Source:
    """The help topics that CPython ships: real text that needs no download."""
    from pydoc_data.topics import topics

    # Several topics share one text, which would put held-out samples in the training data.
    texts = list(dict.fromkeys(topics.values()))
    rows = [Row(n, text, n / len(texts)) for n, text in enumerate(texts, start=1)]
    return Source("pydoc_data.topics", 1, lambda: sys.version, lambda _: iter(rows))


def absolute(entry: str) -> str:
    """The entry as it reads from any working directory."""
    return entry if _is_on_hub(_divide(entry)[0]) else os.path.abspath(os.path.expanduser(entry))


def _divide(entry: str) -> tuple[str, str | None, str | None]:
    """Its name, config and split."""
    found = _WITH_SPLIT.fullmatch(entry)
    return (found[1], found[2], found[3]) if found else (entry, None, None)


def _is_on_hub(name: str) -> bool:
    is_like_path = _format_of(Path(name)) in _FORMATS or os.path.isdir(Path(name).parent)
    return bool(_HUB_NAME.fullmatch(name)) and not is_like_path


def _format_of(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in _COMPRESSIONS else name.suffix


def _of_file(path: Path) -> Source:
    def stamp() -> tuple[str, int, int, int]:
        try:
            status = path.stat()
        except OSError as error:
            raise ConfigError(f"Cannot read the data file {path}: {error.strerror}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise ConfigError(f"{path} is a pipe or a device. Save the data in a file first.")
        return str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    size = stamp()[1]
    if (kind := _format_of(path)) in _UNREADABLE:
        raise ConfigError(f"{path} is {_UNREADABLE[kind]}.")
    return Source(str(path), size, stamp, partial(_read_file, path))


def _read_file(path: Path, is_column: IsColumn) -> Iterator[Row]:
    kind = _format_of(path)
    if kind in (*_CSV, ".parquet", ".arrow"):
        from shoal.recipes.datasets import tables

        if kind in _CSV:
            return tables.read_csv(path, kind == ".tsv", is_column)
        return tables.read_parquet(path) if kind == ".parquet" else tables.read_arrow(path)
    if kind in _JSON or any(map(is_column, text_files.first_record(path))):
        return text_files.read_json(path, is_lines=kind in _JSON - {".json"})
    return text_files.read_text(path)


def _in_folder(folder: Path, split: str | None, usual: Sequence[str]) -> list[Source]:
    if (folder / "dataset_dict.json").exists() or (
        (folder / "state.json").exists() and (folder / "dataset_info.json").exists()
    ):
        from shoal.recipes.datasets import tables

        return [_of_dataset(str(folder), tables.load_saved(folder), split, usual)]
    files, splits = _list_files(folder), defaultdict[str, list[Path]](list)
    for path in filter(lambda path: _format_of(path) in _FORMATS, files):
        splits[_split_of(path.relative_to(folder))].append(path)
    taken = splits.pop("", [])
    # Files without a split's name are the training data, unless others are named so.
    is_rest = usual == TRAINING_SPLITS and not any(name.startswith("train") for name in splits)
    if split or (splits and not (taken and is_rest)):
        taken = splits[_choose_split(str(folder), splits, split, usual)]
    if not taken:
        raise ConfigError(
            f"{folder} has no file that ends in {', '.join(sorted(_FORMATS))}. To read others as "
            f"text, give a pattern, such as '{folder}/**/*.py'."
        )
    if left := sorted(set(files) - set(taken)):
        names = describe_names(str(path.relative_to(folder)) for path in left)
        warnings.warn(
            f"Of {folder}, files of other splits and kinds are left out: {names}. A pattern, such "
            f"as '{folder}/**/*', takes all that it matches.",
            stacklevel=1,
        )
    return list(map(_of_file, taken))


def _split_of(path: Path) -> str:
    """By the Hub's rules, but in any letter case. It is empty if the name says none."""
    shard = _SHARD.match(path.name.lower())
    if shard and _SPLIT_WORDS.keys() & shard[1].split("_"):  # Such as "train_sft".
        return _SPLIT_WORDS.get(shard[1], shard[1])
    words = re.findall("[a-z]+", str(path).lower())
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")


def _list_files(folder: Path) -> list[Path]:
    """Without hidden ones, and those that describe a dataset."""
    names = glob.glob("**", root_dir=folder, recursive=True)
    paths = (folder / name for name in sorted(names) if name not in _NOT_DATA)
    return [path for path in paths if not path.is_dir()]


def _of_dataset(name: str, loaded: Any, split: str | None, usual: Sequence[str]) -> Source:
    from shoal.recipes.datasets import tables

    if isinstance(loaded, Mapping):
        split = _choose_split(name, loaded, split, usual)
        name, loaded = f"{name}:{split}", loaded[split]
    elif split:
        raise ConfigError(f"{name} has no splits. Leave out :{split}.")
    files = [_of_file(Path(each["filename"])) for each in loaded.cache_files]

    def stamp() -> object:
        return name.partition(":")[2], len(loaded), [file.stamp() for file in files]

    size = sum(file.size for file in files)
    return Source(name, size, stamp, lambda _: tables.read_dataset(name, loaded))


def _choose_split(
    name: str, splits: Collection[str], asked: str | None, usual: Sequence[str]
) -> str:
    """The only split will do, but one for training is never held out unasked."""
    fitting = [each for each in splits if usual == TRAINING_SPLITS or not each.startswith("train")]
    wanted = [asked] if asked else [*usual, *fitting * (len(splits) == 1)]
    if found := next((each for each in wanted if each in splits), None):
        return found
    raise ConfigError(
        f"{name} has no split {wanted[0]!r}. It has {describe_names(splits, 8) or 'none'}. Name "
        f"one, as in {name}:SPLIT."
    )
