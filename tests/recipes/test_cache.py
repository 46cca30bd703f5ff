"""The cache of tokenised data, and the samples that are cut from it."""

import os
import signal
import time
import tracemalloc
from collections import Counter
from unittest import mock

import pytest

from shoal import ConfigError
from shoal.recipes.datasets import cache, corpus, text_files
from shoal.recipes.datasets.samples import Limits
from shoal.recipes.datasets.splits import split
from tests.support import ranks, small_models, templates
from tests.support.recipes import ANSWER, QUESTION, prepare, texts_of, write_lines


def test_texts_share_a_sample_and_are_cut_only_if_they_must_be(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "PIECE_CHARACTERS", 8)
    data = write_lines(tmp_path / "a.jsonl", ["one", "two", "three", "a long text of words", "b"])
    samples = prepare(data, limits=Limits(12))
    assert [len(samples[index].sequences) for index in range(len(samples))] == [2, 1, 1, 2]
    assert [samples.length(index) for index in range(len(samples))] == [8, 6, 12, 11]
    assert "".join(texts_of(samples)) == (
        "[one<end>][two<end>][three<end>][a long text ][of words<end>][b<end>]"
    )


def test_a_long_conversation_keeps_its_start_when_it_is_truncated(tmp_path):
    chat = [*QUESTION, ANSWER | {"content": "a" * 300}]
    data = write_lines(tmp_path / "a.jsonl", [{"messages": chat}])
    (whole,), cut = prepare(data)[0].sequences, prepare(data, limits=Limits(9, 100, True))
    assert len(whole) == 324 and cut[0].sequences[0].tolist() == whole[:100].tolist()
    assert cut.statistics.dropped_targets == 224


def test_workers_give_what_one_process_does(tmp_path, monkeypatch):
    rows = [{"messages": [*QUESTION, ANSWER | {"content": str(n)}]} for n in range(40)]
    data = write_lines(tmp_path / "a.jsonl", [*rows, "word " * 100, *rows])
    alone = prepare(data)
    monkeypatch.setattr(corpus, "_CHUNK_ROWS", 3)
    monkeypatch.setattr(corpus, "_ALONE_SECONDS", 0)
    monkeypatch.setattr(corpus, "find_cores", lambda: mock.Mock(usable=3))
    together = prepare(data)
    assert (together.digest, together.summary) == (alone.digest, alone.summary)
    assert together[50].origin == f"{data}:52"
    with pytest.raises(ConfigError, match=r"a\.jsonl:41: "):
        prepare(write_lines(data, [*rows, {}, *rows, {}]))
    monkeypatch.setattr(corpus, "_encode_in_worker", die)
    with pytest.raises(ConfigError, match="has died"):
        prepare(write_lines(data, rows))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def test_data_is_tokenised_once_and_again_after_any_change(tmp_path):
    data, folder = write_lines(tmp_path / "a.jsonl", ["one"]), tmp_path / "cache"

    def is_tokenised(*arguments, **options):
        with mock.patch.object(corpus, "_write", side_effect=corpus._write) as spy:
            prepare(data, *arguments, cache=folder, **options)
        return spy.called

    assert is_tokenised() and not is_tokenised() and not is_tokenised(limits=Limits(2))
    assert not is_tokenised(horizon=5) and is_tokenised(templates.tokenizer("phi3"))
    before = data.stat()
    time.sleep(0.02)  # A tick of the file system's clock.
    os.utime(write_lines(data, ["two"]), ns=(before.st_atime_ns, before.st_mtime_ns))
    samples = prepare(data, cache=folder)
    assert texts_of(samples) == ["[two<end>]"]
    assert samples.corpus.stat().st_mode & 0o77 == 0
    os.truncate(samples.corpus / "tokens.bin", 4)
    assert is_tokenised() and texts_of(prepare(data, cache=folder)) == ["[two<end>]"]


def test_a_full_disk_leaves_nothing(tmp_path, small_disk):
    (data := tmp_path / "a.txt").write_text("word " * 60_000)
    with pytest.raises(ConfigError, match=r"No space left.*--cache"):
        prepare(data, cache=small_disk)
    assert not list(small_disk.iterdir())


def test_what_a_killed_run_left_is_never_read_and_the_next_run_removes_it(tmp_path):
    data, folder = write_lines(tmp_path / "a.jsonl", ["one"]), tmp_path / "cache"

    def work(rank):
        cache._commit = die
        prepare(data, cache=folder)

    assert ranks.outcomes(work, 1) == [None]
    (left,) = folder.glob("*/tokens.bin")
    (folder / "mine").mkdir()
    cache.Cache(folder)
    assert not left.parent.exists() and texts_of(prepare(data, cache=folder)) == ["[one<end>]"]
    for manifest in folder.glob("*/manifest.json"):
        os.utime(manifest, (0, time.time() - 86400 * (cache.UNUSED_DAYS + 1)))
    cache.Cache(folder)
    assert os.listdir(folder) == ["mine"]


def test_runs_that_start_together_tokenise_once(tmp_path):
    data = write_lines(tmp_path / "a.jsonl", ["one"])

    def work(rank):
        (tmp_path / f"ready{rank}").touch()
        ranks.wait_until(lambda: len(list(tmp_path.glob("ready*"))) == 2)
        write = corpus._write
        corpus._write = spy = mock.Mock(side_effect=lambda *a: (time.sleep(0.3), write(*a))[1])
        return texts_of(prepare(data, cache=tmp_path / "cache")), spy.call_count

    assert sorted(ranks.run(work, 2)) == [(["[one<end>]"], 0), (["[one<end>]"], 1)]


@pytest.mark.medium
@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.csv"])
def test_memory_does_not_follow_the_data(tmp_path, monkeypatch, name):
    """The JSON is one array on one line."""
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 1 << 14)
    monkeypatch.setattr(corpus, "_CHUNK_BYTES", 1 << 13)
    monkeypatch.setattr(corpus, "_ALONE_SECONDS", 100)
    tokenizer, peaks = small_models.byte_tokenizer(), []
    tokenizer.add_tokens([word := "word" * 50])
    for count in (1, 1000, 5000):
        rows = [f'"{word * 4}"'] * count
        text = f"[{','.join(rows)}]" if name == "a.json" else "\n".join(["text", *rows])
        (tmp_path / name).write_text(text)
        tracemalloc.start()
        prepare(tmp_path / name, tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1_200_000  # The data grows by 3.2 MB.


def test_sources_mix_by_weight_with_every_sample_and_none_that_is_held_out(tmp_path):
    sources = [
        prepare(
            write_lines(tmp_path / name, [{"prompt": name, "completion": n} for n in range(size)])
        )
        for name, size in (("a", 40), ("b", 8))
    ]
    training, held_out = split(sources, [1, 3], held_out=6, seed=0)
    counts, aside = Counter(texts_of(training)), set(texts_of(held_out))
    assert len(aside) == 6 and len(counts) == 42 and not aside & counts.keys()
    of_a, of_b = ([n for text, n in counts.items() if text[0] == name] for name in "ab")
    assert set(of_a) == {1} and sum(of_b) == 3 * sum(of_a) and max(of_b) - min(of_b) <= 1
