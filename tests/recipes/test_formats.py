"""Every format, as people save it, gives the tokens of the clean file."""

import csv
import io
import json
import os
from contextlib import nullcontext

import datasets
import fsspec
import numpy as np
import pandas as pd
import pytest

from shoal import ConfigError
from shoal.compat.deepspeed.config.reader import read_config
from shoal.recipes.datasets import sources, text_files
from tests.support import hub
from tests.support.recipes import prepare, texts_of, write_lines

TEXTS = ["Crème brûlée,\n\nplease.", "Second “text”\u2028here"]
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Ciao"},
]
RECORDS = [*({"text": text, "id": 1} for text in TEXTS), {"messages": CHAT}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
READ = [f"[{text}<end>]" for text in TEXTS]
READ.append("user:\nHi\nassistant:\n[Hello<end>\n]user:\nBye\nassistant:\n[Ciao<end>\n]")
# A reader that guesses types would change each of these.
PAIRS = [("007", "NA"), ("2024-01-01", "1.50"), ('Say "hi"; a,\nb\tc', "true"), (" é ", "null")]
COMPLETED = [f"{prompt}[{completion}<end>]" for prompt, completion in PAIRS]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]


def table(rows, delimiter=",", **options):
    csv.writer(
        text := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options
    ).writerows(rows)
    return text.getvalue()


HEADED = [("prompt", "completion"), *PAIRS]
FILES = {
    "a.txt": (TEXTS[0] + "\n", READ[:1]),
    "a.jsonl": (LINES, READ),
    "lines.json": (LINES, READ),
    "lines.txt": (LINES, READ),
    "a.JSON": (json.dumps(RECORDS, indent=2), READ),
    "strings.json": (json.dumps(TEXTS), READ[:2]),
    "pairs.jsonl": ("\n".join(map(json.dumps, ROWS)), COMPLETED),
    "a.csv": (table(HEADED), COMPLETED),
    "a.tsv": (table(HEADED, "\t"), COMPLETED),
}
SAVED = {
    "clean": lambda text: text.encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16BE without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "blank lines": lambda text: ("\n\n" + text.replace("}\n{", "}\n \n\n{") + "\n\n").encode(),
    "joined": lambda text: text.replace("}\n{", "}\n\ufeff{").encode(),
}


def read(entry):
    return sorted(texts_of(prepare(entry)))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(tmp_path, name, how):
    text, expected = FILES[name]
    (tmp_path / name).write_bytes(SAVED[how](text))
    assert read(tmp_path / name) == sorted(expected)


@pytest.mark.parametrize("name", FILES)
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 97 if name[-2:] in ("sv", "xt") else 5)
    text, expected = FILES[name]
    (tmp_path / name).write_bytes(SAVED["CRLF"](text))
    assert read(tmp_path / name) == sorted(expected)


@pytest.mark.parametrize("name", ["a.txt", "a.JSON", "a.csv"])
@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_compressed_files_are_read_whole_or_refused(tmp_path, name, suffix):
    (text, expected), path = FILES[name], tmp_path / f"{name}.{suffix}"
    with fsspec.open(path, "wb", compression="infer") as file:
        file.write(text.encode())
    assert read(path) == sorted(expected)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=f"Cannot read .*{name}"):
        read(path)


SHEETS = {
    "semicolons": table(HEADED, ";"),
    "tabs": table(HEADED, "\t"),
    "all quoted": table(HEADED, quoting=csv.QUOTE_ALL),
    "Excel's hint": "sep=;\n" + table(HEADED, ";"),
    "a title": table([["My data, 2026"], [], *HEADED], ";"),
    "a title in a cell": table([["Text", ""], ["", ""], *HEADED]),
    "a title of two lines": table([["My\ndata", ""], *HEADED]),
    "empty rows": table([HEADED[0], [], *PAIRS[:2], ["", ""], *PAIRS[2:], [" ", ""], []]),
    "empty columns": table([("", *row, "", "") for row in HEADED]),
    "capitals and spaces": table([(" Prompt", "COMPLETION "), *PAIRS]),
    "joined": table([*HEADED[:3], HEADED[0], *PAIRS[2:]]),
}


@pytest.mark.parametrize("how", SHEETS)
def test_tables_as_spreadsheets_save_them(tmp_path, how):
    (path := tmp_path / "a [1].csv").write_bytes(
        SHEETS[how].replace("\n", "\r\n").encode("utf-8-sig")
    )
    assert read(path) == sorted(COMPLETED)


def test_a_tsv_file_may_quote_nothing(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt\tcompletion\n"Hi" she said\t"Yes"\n')
    assert read(path) == ['"Hi" she said["Yes"<end>]']


def test_a_space_may_follow_each_comma(tmp_path):
    (path := tmp_path / "a.tsv").write_text('prompt, completion\nHi, "Yes, you"\n')
    assert read(path) == ["Hi[Yes, you<end>]"]


def test_one_column_needs_no_quotes(tmp_path):
    (path := tmp_path / "a.csv").write_text("text\nHello, world\nBye, now\n")
    assert read(path) == ["[Bye, now<end>]", "[Hello, world<end>]"]


@pytest.mark.parametrize("write", [json.dumps, str, lambda value: str(np.array(value))])
def test_a_cell_may_hold_messages_as_json_or_as_pandas_writes_them(tmp_path, write):
    (path := tmp_path / "a.csv").write_text(table([["messages"], [write(CHAT)]]))
    assert read(path) == READ[2:]
    path.write_text(table([["prompt", "completion"], [write(CHAT[:1]), write(CHAT[1:])]]))
    assert read(path) == READ[2:]


def calling(**arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return {"messages": [CHAT[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "saved", "saved:other"])
def test_arrow_formats_give_what_json_lines_do(tmp_path, name):
    """Arrow gives each call the arguments of all, and each row all columns."""
    records = [calling(a="x"), calling(b=2), {"messages": CHAT}, {"text": "Hm"}]
    frame = pd.DataFrame(records)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.arrow")
    dataset = datasets.Dataset.from_pandas(frame)
    splits = {"train": dataset.select([0]), "other": dataset} if ":" in name else None
    (datasets.DatasetDict(splits) if splits else dataset).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / name) == read(write_lines(tmp_path / "a.jsonl", records))


def test_folders_and_patterns(tmp_path):
    for name in ("b.txt", "in/a.md", "c.py", "README.md", ".hidden/d.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    with pytest.warns(match=r"left out: 'c\.py'"):
        assert read(tmp_path) == ["[b.txt<end>]", "[in/a.md<end>]"]
    assert read(tmp_path / "**/*.md") == ["[README.md<end>]", "[in/a.md<end>]"]


@pytest.mark.filterwarnings("ignore:.*other splits")
def test_a_folder_keeps_its_test_split_out_of_training(tmp_path):
    for name in ("train", "test"):
        write_lines(tmp_path / f"{name}.jsonl", [name])
    assert read(tmp_path) == ["[train<end>]"] and read(f"{tmp_path}:test") == ["[test<end>]"]
    (held_out,) = sources.find_sources(str(tmp_path), sources.HELD_OUT_SPLITS)
    assert held_out.name.endswith("test.jsonl")
    with pytest.raises(ConfigError, match=r"no split 'dev'\. It has 'test', 'train'"):
        read(f"{tmp_path}:dev")


@pytest.mark.filterwarnings("ignore:.*other splits")
@pytest.mark.parametrize(
    ("names", "trained", "held_out"),
    [
        (["Train.csv", "Test.csv"], "Train.csv", "Test.csv"),
        (["data.jsonl", "dev/a.jsonl"], "data.jsonl", "a.jsonl"),
        (["train.jsonl"], "train.jsonl", None),
        (["latest.txt"], "latest.txt", "latest.txt"),
        (["train_sft-00000-of-00001.json", "test_sft-00000-of-00001.json"], None, None),
    ],
)
def test_splits_are_never_mixed_up(tmp_path, names, trained, held_out):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for usual, wanted in {
        sources.TRAINING_SPLITS: trained,
        sources.HELD_OUT_SPLITS: held_out,
    }.items():
        with nullcontext() if wanted else pytest.raises(ConfigError, match="Name one"):
            (found,) = sources.find_sources(str(tmp_path), usual)
            assert os.path.basename(found.name) == wanted


def test_a_dataset_on_the_hub_is_read_by_its_split_and_its_code_never_runs(tmp_path):
    card = "---\nconfigs:\n- config_name: one\n  data_dir: one\n  default: true\n"
    files = {"README.md": card + "- config_name: two\n  data_dir: two\n---\n"}
    for name in ("one/train", "one/test", "two/train"):
        files[f"{name}.jsonl"] = "\n".join(json.dumps({"text": f"{name}{n}"}) for n in (1, 2))
    script = {"README.md": "", "code.py": f"open({str(tmp_path / 'ran')!r}, 'w')"}
    with hub.serving({"org/name": files, "org/code": script}, tmp_path):
        assert read("org/name") == ["[one/train1<end>]", "[one/train2<end>]"]
        assert read("org/name:test[:1]") == ["[one/test1<end>]"]
        assert read("org/name:two:train[1:]") == ["[two/train2<end>]"]
        for name, words in {"org/code": "scripts", "org/none": "no file or folder"}.items():
            with pytest.raises(ConfigError, match=words):
                read(name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "encoding"), [("Crème", "cp1252"), ("Łódź", "cp1250"), ("日本語", "shift_jis")]
)
@pytest.mark.parametrize("read", [read, read_config])
def test_a_legacy_code_page_is_never_guessed(tmp_path, read, text, encoding):
    (tmp_path / "a.json").write_bytes(f'{{\n"text": "{text}"}}'.encode(encoding))
    with pytest.raises(ConfigError, match=r"a\.json:2: .*save it again as UTF-8"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"', "not valid JSON"),
        (b'{"body": "a"}', "its columns are 'body'"),
        (b'{"text": null}', "not null"),
        (b'{"text": "\\ud83d"}', "half of"),
        (b"[1]", "must be an object"),
        (b'{"messages": []}', "one message or more"),
        (b'{"messages": [{"who": "human"}]}', 'needs a "role"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', '"assistant"'),
        (b"[" * 100_000, "nests"),
        (b'{"text": "a", "b": ' + b"[" * 600 + b"]" * 600 + b"}", "nests"),
        (b'{"text": "\xc3\xa9 \xff"}', "not valid UTF-8"),
        (b"\0\0", "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b'\r\n{"text": "b"}')
    with pytest.raises(ConfigError, match=f"a.jsonl:3: .*{words}"):
        read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '[\n"a",\n{"text": 5}\n]', "a.json:3: .*must be a string"),
        ("a.json", '["a",\n"b"', "never ends"),
        ("a.json", '"' + "a" * 5000, "a.json:1: .*over the limit"),
        ("a.csv", 'Title\ntext,id\n"a\nb",1\nc, d,2', "a.csv:4: this row has 3 cells"),
        ("a.csv", "text,id\nc, d,2\ne, f,3", "a.csv:2: this row has 3 cells"),
        ("a.csv", 'text,id\na,1\n"b" c,2', "a.csv:3: .*stray quote"),
        ("a.csv", 'text,id\na,1\n"b,2\nc,3', "a.csv:3: .*stray quote"),
        ("a.csv", "prompt,completion\n\na,b\nc", 'a.csv:4: "completion" is empty'),
        ("a.csv", "text,text\na,b", "two columns named 'text'"),
        ("a.csv", "Title\nq;a\nb, c;d", "a.csv:3: its columns are 'q', 'a'"),
        ("a.csv", "q,a\nb,c\nd,text\ne,f", "a.csv:2: its columns are 'q', 'a'"),
        ("a.csv", "q,a,type\nb,c,text\nd,e,text", "a.csv:2: its columns are 'q', 'a', 'type'"),
        ("a.csv", "prompt,completion,\nq,hello, world", "a.csv:2: this row has more cells"),
        ("a.csv", "id,text\n1,line one\nline two\n2,b", 'a.csv:3: "text" must be a string'),
        ("a.tsv", 'text\tid\n"a\t1\nb\t2\nc"\t3', "a.tsv:2: .* or 3 rows with stray"),
        ("a.parquet", "PAR1", "Cannot read .*a.parquet"),
        ("a.xlsx", "", "Save its sheet as CSV"),
        ("a.tar.gz", "", "Unpack it"),
    ],
)
def test_a_bad_file(tmp_path, monkeypatch, name, text, words):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 64)
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=words):
        read(tmp_path / name)


def test_a_pipe_is_refused_and_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a.jsonl")
    with pytest.raises(ConfigError, match="is a pipe"):
        read(tmp_path / "a.jsonl")
