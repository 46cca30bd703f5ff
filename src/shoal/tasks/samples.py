"""Turns documents into samples of tokens, kept in files that all ranks map.

Texts are joined, with an end-of-text token after each, and cut into samples of equal length. A
conversation is a sample of its own, and only the assistant's tokens count towards the loss.
"""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from shoal.errors import ConfigError, describe_error
from shoal.tasks.text_files import Document, Message

IGNORED = -100  # The label that transformers leaves out of the loss.
_PIECE = 1 << 16  # Characters. A tokenizer is slow, and greedy for memory, on longer texts.
_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}:{{ '\\n' }}{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)

Sample = NDArray[np.int32]  # Two rows: tokens and labels.


def tokenize(documents: Sequence[Document], tokenizer: Any, length: int) -> list[Sample]:
    texts = [document.content for document in documents if isinstance(document.content, str)]
    chats = [document for document in documents if not isinstance(document.content, str)]
    samples = [*_cut_texts(texts, tokenizer, length), *_render_chats(chats, tokenizer, length)]
    if not samples:
        raise ConfigError(f"The data has no token to predict in samples of {length} tokens.")
    return samples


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
    while len(text) - start > _PIECE:
        stop = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
        stop = start + _PIECE if stop < 0 else stop
        parts.append(text[start:stop])
        start = stop
    return [*parts, text[start:]]


def _render_chats(chats: list[Document], tokenizer: Any, length: int) -> Iterator[Sample]:
    if chats and not tokenizer.is_fast:
        raise ConfigError(
            "This model's tokenizer cannot say where in a text its tokens are, which conversations "
            "need. Give them as plain text instead."
        )
    if chats and not tokenizer.chat_template:
        warnings.warn("The model has no chat template, so it gets a plain one.", stacklevel=2)
        tokenizer.chat_template = _PLAIN_CHAT
    cut = dropped = 0
    for chat in chats:
        assert not isinstance(chat.content, str)
        try:
            text, replies = _find_replies(chat.content, tokenizer)
        except Exception as error:  # A template may raise anything.
            raise ConfigError(
                f"{chat.origin}: the model's chat template refuses these messages "
                f"({describe_error(error)}). Mend or remove them."
            ) from None
        encoded = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(encoded["input_ids"], np.int32)
        ends = np.array([end for _, end in encoded["offset_mapping"]])
        learnt = np.any([(start < ends) & (ends <= stop) for start, stop in replies], axis=0)
        if learnt[1:length].any():
            cut += len(tokens) > length
            yield np.stack([tokens, np.where(learnt, tokens, IGNORED)])[:, :length].astype(np.int32)
        else:
            dropped += 1
    if cut or dropped:
        warnings.warn(
            f"Of {len(chats)} conversations, {cut} were cut at {length} tokens and {dropped} were "
            "left out, having no reply by then. A larger --seq-len keeps more.",
            stacklevel=2,
        )


def _find_replies(messages: list[Message], tokenizer: Any) -> tuple[str, list[tuple[int, int]]]:
    """The conversation as text, and where the assistant speaks in it."""

    def render(count: int, prompt: bool = False) -> str:
        return str(
            tokenizer.apply_chat_template(
                messages[:count], tokenize=False, add_generation_prompt=prompt
            )
        )

    text, replies = render(len(messages)), []
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            before, through = render(number, prompt=True) if number else "", render(number + 1)
            if not (text.startswith(before) and text.startswith(through)):
                warnings.warn(
                    "The chat template rewrites earlier turns, so the loss covers whole "
                    "conversations and not just the replies.",
                    stacklevel=1,
                )
                return text, [(0, len(text))]
            replies.append((len(before), len(through)))
    return text, replies
