"""Turns documents into samples of tokens, kept in files that all ranks map.

Texts are joined, with an end-of-text token after each, and cut into samples of equal length. A
conversation is kept whole, and only the assistant's replies count towards the loss.
"""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.errors import ConfigError
from shoal.recipes.datasets.chat_template import PLAIN, ChatTemplate
from shoal.recipes.datasets.documents import Document
from shoal.recipes.datasets.replies import Passage, render_replies

IGNORED = -100  # The label that transformers leaves out of the loss.
_CHUNK_CHARACTERS = 1 << 16  # A tokenizer is slow on longer texts, and takes much memory.

Sample = NDArray[np.int32]  # Two rows: tokens and labels.


class TooLong(ConfigError):
    """A conversation is over the token limit. The caller knows which limit, and adds a remedy."""


class SampleMaker:
    """Texts are cut at `length`. A conversation may have `limit` tokens, unless it `truncates`."""

    def __init__(
        self, tokenizer: Any, length: int, limit: int | None = None, truncates: bool = False
    ) -> None:
        self._tokenizer, self._length = tokenizer, length
        self._limit, self._truncates = limit, truncates
        self.stop_tokens: set[int] = set()  # Those that end a text or a reply in the samples.

    def make(self, documents: Sequence[Document]) -> list[Sample]:
        texts = [document.content for document in documents if isinstance(document.content, str)]
        chats = [document for document in documents if not isinstance(document.content, str)]
        samples = list(_cut_texts(texts, self._tokenizer, self._length))
        if texts and self._tokenizer.eos_token_id is not None:
            self.stop_tokens.add(self._tokenizer.eos_token_id)
        if chats:
            samples += self._fit(list(self._encode_chats(chats)))
        if not samples:
            length = self._limit if chats else self._length
            raise ConfigError(f"The data has no token to predict in samples of {length} tokens.")
        return samples

    def _encode_chats(self, chats: list[Document]) -> Iterator[tuple[str, Sample]]:
        tokenizer = self._tokenizer
        if not tokenizer.is_fast:
            raise ConfigError(
                "This model's tokenizer cannot say where in a text its tokens are, which "
                "conversations need. Give them as plain text instead."
            )
        if not tokenizer.chat_template:
            warnings.warn("The model has no chat template, so it gets a plain one.", stacklevel=1)
            tokenizer.chat_template = PLAIN
        first = chats[0].content[0]
        assert isinstance(first, dict)
        template = ChatTemplate(tokenizer, [first] * (first["role"] == "system"))
        for chat in chats:
            for passage in render_replies(chat, template):
                self.stop_tokens.update(map(tokenizer.convert_tokens_to_ids, passage.stops))
                yield chat.origin, _encode_passage(passage, tokenizer)

    def _fit(self, encoded: list[tuple[str, Sample]]) -> list[Sample]:
        limit = self._limit
        long = {origin for origin, sample in encoded if limit and sample.shape[1] > limit}
        if long and not self._truncates:
            origin, longest = max(encoded, key=lambda each: each[1].shape[1])
            others = f" So are {len(long) - 1:,} more conversations." if len(long) > 1 else ""
            raise TooLong(
                f"{origin}: this conversation has {longest.shape[1]} tokens, which is over the "
                f"limit of {limit}.{others}"
            )
        if long:
            lost = sum(int((sample[1, limit:] != IGNORED).sum()) for _, sample in encoded)
            warnings.warn(
                f"--truncate cut {len(long):,} of the conversations at {limit} tokens, which drops "
                f"{lost:,} tokens of their replies.",
                stacklevel=1,
            )
        return [sample[:, :limit] for _, sample in encoded if (sample[1, 1:limit] != IGNORED).any()]


def save_samples(samples: Sequence[Sample], folder: Path) -> None:
    folder.mkdir()
    np.save(folder / "tokens.npy", np.concatenate([np.empty((2, 0), np.int32), *samples], axis=1))
    np.save(folder / "edges.npy", np.cumsum([0, *(sample.shape[1] for sample in samples)]))


class SavedSamples:
    def __init__(self, folder: Path) -> None:
        self._tokens = np.load(folder / "tokens.npy", mmap_mode="r")
        self._edges = np.load(folder / "edges.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self._edges) - 1

    def __getitem__(self, index: int) -> Sample:
        return np.array(self._tokens[:, self._edges[index] : self._edges[index + 1]])


def collate(samples: list[Sample]) -> dict[str, torch.Tensor]:
    """Pads on the right, where a causal model never looks, so no attention mask is needed."""
    shape = (len(samples), max(sample.shape[1] for sample in samples))
    tokens, labels = torch.zeros(shape, dtype=torch.long), torch.full(shape, IGNORED)
    for row, sample in enumerate(samples):
        tokens[row, : sample.shape[1]], labels[row, : sample.shape[1]] = torch.from_numpy(sample)
    return {"input_ids": tokens, "labels": labels}


def count_targets(batch: dict[str, torch.Tensor]) -> int:
    """The tokens that a batch's loss is the mean over. Nothing predicts a sample's first."""
    return int((batch["labels"][:, 1:] != IGNORED).sum())


def _cut_texts(texts: list[str], tokenizer: Any, length: int) -> Iterator[Sample]:
    begin = [t for t in tokenizer("a")["input_ids"][:1] if t == tokenizer.bos_token_id]
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    pieces = [
        (piece, number == 0, number == len(parts) - 1)
        for parts in map(_split_text, texts)
        for number, piece in enumerate(parts)
    ]
    arrays = [np.empty(0, np.int32)]
    for start in range(0, len(pieces), 256):
        group = pieces[start : start + 256]
        encoded = tokenizer([p for p, _, _ in group], add_special_tokens=False, verbose=False)
        for tokens, (_, first, last) in zip(encoded["input_ids"], group, strict=True):
            arrays.append(np.array(begin * first + tokens + end * last, np.int32))
    stream = np.concatenate(arrays)
    for start in range(0, len(stream) - 1, length):
        window = stream[start : start + length]
        yield np.broadcast_to(window, (2, len(window)))


def _split_text(text: str) -> list[str]:
    """Cuts before a space where it can, since tokens begin there anyway."""
    parts, start = [], 0
    while len(text) - start > _CHUNK_CHARACTERS:
        stop = text.rfind(" ", start + _CHUNK_CHARACTERS // 2, start + _CHUNK_CHARACTERS)
        stop = start + _CHUNK_CHARACTERS if stop < 0 else stop
        parts.append(text[start:stop])
        start = stop
    return [*parts, text[start:]]


def _encode_passage(passage: Passage, tokenizer: Any) -> Sample:
    text = passage.text
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = np.array(encoded["input_ids"], np.int32)
    starts, ends = np.array(encoded["offset_mapping"]).T
    learnt = np.any([(ends > start) & (starts < stop) for start, stop in passage.replies], axis=0)
    sample = np.stack([tokens, np.where(learnt, tokens, IGNORED)]).astype(np.int32)
    # In generation a prompt is tokenised alone, so no token spans both it and the reply.
    for start, _ in reversed(passage.replies):
        for index in np.flatnonzero((starts < start) & (start < ends))[:1]:
            parts = [text[starts[index] : start], text[start : ends[index]]]
            before, after = tokenizer(parts, add_special_tokens=False)["input_ids"]
            if tokenizer.decode(before + after) == tokenizer.decode([tokens[index]]):
                halves = np.array([before + after, [IGNORED] * len(before) + after], np.int32)
                sample = np.hstack([sample[:, :index], halves, sample[:, index + 1 :]])
            elif not parts[1].strip():  # The prompt's last token has swallowed white space.
                sample[1, index] = IGNORED
    return sample
