"""Reading data files, and turning them into samples."""

import json

import pytest

from shoal import ConfigError
from shoal.compat.deepspeed.config.reader import read_config
from shoal.recipes.datasets import samples, text_files
from shoal.recipes.datasets.documents import Document
from shoal.recipes.datasets.text_files import read_documents
from tests.support import small_models

TEXTS = ["Crème brûlée,\n\nplease.", "Second “text”\u2028here"]
CHAT = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Hello"},
    {"role": "user", "content": "Bye"},
    {"role": "assistant", "content": "Ciao"},
]
RECORDS = [*({"text": text, "id": 1} for text in TEXTS), {"messages": CHAT}]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
FILES = {
    "a.txt": (TEXTS[0] + "\n", TEXTS[:1]),
    "a.jsonl": (LINES, [*TEXTS, CHAT]),
    "lines.json": (LINES, [*TEXTS, CHAT]),
    "lines.txt": (LINES, [*TEXTS, CHAT]),
    "a.JSON": (json.dumps(RECORDS, indent=2), [*TEXTS, CHAT]),
    "strings.json": (json.dumps(TEXTS), TEXTS),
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


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(tmp_path, name, how):
    text, expected = FILES[name]
    (tmp_path / name).write_bytes(SAVED[how](text))
    assert [document.content for document in read_documents(tmp_path / name)] == expected


@pytest.mark.parametrize(
    ("text", "encoding"), [("Crème", "cp1252"), ("Łódź", "cp1250"), ("日本語", "shift_jis")]
)
@pytest.mark.parametrize("read", [read_documents, read_config])
def test_a_legacy_code_page_is_never_guessed(tmp_path, read, text, encoding):
    (tmp_path / "a.json").write_bytes(f'{{\n"text": "{text}"}}'.encode(encoding))
    with pytest.raises(ConfigError, match=r"a\.json:2: .*save it again as UTF-8"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"', "not valid JSON"),
        (b'{"body": "a"}', "Its fields are 'body'"),
        (b'{"text": null}', "not null"),
        (b'{"text": "\\ud83d"}', "half of"),
        (b"[1]", "must be an object"),
        (b'{"messages": []}', "one message or more"),
        (b'{"messages": [{"from": "human"}]}', 'needs a "role"'),
        (b'{"messages": [{"role": "user", "content": "a"}]}', '"assistant"'),
        (b"[" * 100_000, "nests"),
        (b'{"text": "\xc3\xa9 \xff"}', "not valid UTF-8"),
        (b"\0\0", "binary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named(tmp_path, line, words):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b'\r\n{"text": "b"}')
    with pytest.raises(ConfigError, match=f"a.jsonl:3: .*{words}"):
        read_documents(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.json", '[\n"a",\n{"text": 5}\n]', "a.json:3: .*must be a string"),
        ("a.json", '["a",\n"b"', "never ends"),
        ("a.txt", " \n", "no text"),
        ("a.csv", "text\na", "is a table"),
        ("a.txt", "a" * 101, "over the limit"),
    ],
)
def test_a_bad_file(tmp_path, monkeypatch, name, text, words):
    monkeypatch.setattr(text_files, "MAX_FILE_BYTES", 100)
    (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=words):
        read_documents(tmp_path / name)


def test_texts_are_joined_and_cut_with_nothing_lost(monkeypatch):
    monkeypatch.setattr(samples, "_CHUNK_CHARACTERS", 8)
    tokenizer = small_models.byte_tokenizer()
    made = samples.SampleMaker(tokenizer, 16).make([Document("", text) for text in TEXTS])
    assert [sample.shape[1] for sample in made] == [16, 16, 16, 3]
    assert tokenizer.decode([t for sample in made for t in sample[0]]) == "<end>".join([*TEXTS, ""])
