"""Tokenises an example.

A *sequence* is tokens that attend to one another. It is stored as int32, with the bits of each
token that is not trained inverted.
"""

import json
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shoal.errors import ConfigError
from shoal.recipes.datasets.chat_template import PLAIN, ChatTemplate
from shoal.recipes.datasets.documents import Conversation, count_shared, is_trained
from shoal.recipes.datasets.layouts import Completion, Example, Preference, Prompt, Tokenised
from shoal.recipes.datasets.replies import Passage, render_prompt, render_replies
from shoal.recipes.datasets.text_files import TextPiece, split_text

Tokens = NDArray[np.int32]

# How a model is told the answer, so that it can be its own teacher.
_TOLD_IN_CHAT = "{prompt}\n\nThis answer is correct:\n{answer}\n\nNow give your own answer."
_TOLD_IN_TEXT = "The correct answer: {answer}\n\n{prompt}"


class Kind(IntEnum):
    TEXT = 0  # It may be cut anywhere.
    FIRST = 1  # Of a sample.
    NEXT = 2  # Of the same sample.
    PAIRED = 3  # Of the same sample: the rejected side, or the prompt that holds the answer.


class Encoded(NamedTuple):
    kind: Kind | None  # None if the next one goes on with its text.
    tokens: Tokens
    record: bytes = b""  # JSON, for a reward function.


def token_ids(sequence: Tokens) -> Tokens:
    return np.where(sequence < 0, ~sequence, sequence)


def count_targets(sequence: Tokens) -> int:
    """Nothing predicts the first token."""
    return int(np.count_nonzero(sequence[1:] >= 0))


def joined(prompt: Any, trained: Any) -> Tokens:
    return np.concatenate([~np.array(prompt, np.int32), np.array(trained, np.int32)])


class Encoder:
    def __init__(self, tokenizer: Any, horizon: int | None = None, tells: bool = False) -> None:
        """Replies past `horizon` tokens are dropped. `tells` is for self-distillation."""
        self._tokenizer, self._horizon, self._tells = tokenizer, horizon, tells
        self._begin = [t for t in tokenizer("a")["input_ids"][:1] if t == tokenizer.bos_token_id]
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._templates: dict[bool, ChatTemplate] = {}
        self.stop_tokens: set[int] = set()  # Those that have ended a text or a reply.
        self.dropped = 0  # Tokens of the replies past the horizon.

    @property
    def has_seen_chats(self) -> bool:
        return bool(self._templates)

    def encode(self, example: Example | TextPiece) -> list[Encoded]:
        match example:
            case TextPiece():
                return [self._encode_piece(example)]
            case str():
                return [self._encode_piece(piece) for piece in split_text([example])]
            case Conversation():
                return [Encoded(Kind.FIRST, each) for each in self._encode_chat(example)]
            case Completion():
                return [Encoded(Kind.FIRST, self._encode_completions(example)[0])]
            case Tokenised(tokens, trained):
                ids = np.array(tokens, np.int32)
                if not count_targets(sequence := np.where(trained, ids, ~ids)):
                    raise ConfigError("no token after its first is trained. Remove the row.")
                return [Encoded(Kind.FIRST, sequence)]
            case Preference():
                return self._encode_preference(example)
            case Prompt():
                return self._encode_prompt(example)

    def _tokenise(self, text: str) -> list[int]:
        tokenizer = self._tokenizer
        if tokenizer.is_fast:  # Without offsets, it takes a third less time.
            (found,) = tokenizer.backend_tokenizer.encode_batch_fast(
                [text], add_special_tokens=False
            )
            return list(found.ids)
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _ended(self, tokens: list[int]) -> list[int]:
        self.stop_tokens.update(self._end)
        return tokens if tokens[-1:] == self._end else tokens + self._end

    def _encode_piece(self, piece: TextPiece) -> Encoded:
        tokens = self._tokenise(piece.text)
        tokens = self._begin * piece.is_first + (self._ended(tokens) if piece.is_last else tokens)
        return Encoded(Kind.TEXT if piece.is_last else None, np.array(tokens, np.int32))

    def _encode_completions(self, *examples: Completion) -> list[Tokens]:
        """They share a prompt. A token that spans its end belongs to the completion."""
        prompt = self._begin + self._tokenise(examples[0].prompt)
        wholes = [self._begin + self._ended(self._tokenise("".join(each))) for each in examples]
        shared = count_shared(prompt, *wholes)
        return [joined(whole[:shared], whole[shared:]) for whole in wholes]

    def _encode_preference(self, pair: Preference) -> list[Encoded]:
        if isinstance(pair.chosen, Completion):
            chosen, rejected = ([each] for each in self._encode_completions(*pair))
        else:
            chosen, rejected = (list(self._encode_chat(each)) for each in pair)
        kinds = [Kind.FIRST, *[Kind.NEXT] * (len(chosen) - 1), *[Kind.PAIRED] * len(rejected)]
        return list(map(Encoded, kinds, [*chosen, *rejected]))

    def _encode_prompt(self, prompt: Prompt) -> list[Encoded]:
        content = prompt.content
        shown = content if isinstance(content, str) else content.messages
        record = json.dumps({"prompt": shown, "columns": prompt.columns}, default=str).encode()
        first = Encoded(Kind.FIRST, self._tokenise_prompt(content), record)
        if not self._tells:
            return [first]
        if not prompt.answer:
            raise ConfigError(
                'without --teacher the model learns from itself given the "answer", and this row '
                "has none. Name its column, with --columns answer=COLUMN."
            )
        if isinstance(content, str):
            content = _TOLD_IN_TEXT.format(prompt=content, answer=prompt.answer)
        else:
            *earlier, last = content.messages
            told = _TOLD_IN_CHAT.format(prompt=last["content"], answer=prompt.answer)
            content = replace(content, messages=[*earlier, last | {"content": told}])
        return [first, Encoded(Kind.PAIRED, self._tokenise_prompt(content))]

    def _tokenise_prompt(self, content: Conversation | str) -> Tokens:
        self.stop_tokens.update(self._end)
        if isinstance(content, str):
            return joined(self._begin + self._tokenise(content), [])
        template = self._template_for(content)
        text = render_prompt(content, template)
        self.stop_tokens.add(self._tokenizer.convert_tokens_to_ids(template.text_ending.stop))
        return joined(self._tokenise(text), [])

    def _template_for(self, chat: Conversation) -> ChatTemplate:
        with_system = chat.messages[0]["role"] == "system"
        if with_system not in self._templates:
            self._tokenizer.chat_template = self._tokenizer.chat_template or PLAIN
            self._templates[with_system] = ChatTemplate(self._tokenizer, with_system)
        return self._templates[with_system]

    def _encode_chat(self, chat: Conversation) -> Iterator[Tokens]:
        if not self._tokenizer.is_fast:
            raise ConfigError(
                "this model's tokenizer cannot say where in a text its tokens are, which "
                "conversations need. Give them as plain text instead."
            )
        for passage in render_replies(chat, self._template_for(chat)):
            self.stop_tokens.update(map(self._tokenizer.convert_tokens_to_ids, passage.stops))
            yield (sequence := self._encode_passage(passage))
            if self._horizon and (sequence[: self._horizon] < 0).all():
                later = filter(is_trained, chat.messages[max(passage.replies) + 1 :])
                self.dropped += sum(len(self._tokenise(each["content"])) for each in later)
                return

    def _encode_passage(self, passage: Passage) -> Tokens:
        text, tokenizer = passage.text, self._tokenizer
        found = tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = np.array(found["input_ids"], np.int32)
        starts, ends = np.array(found["offset_mapping"]).T
        begins, stops = np.array(list(passage.replies.values())).T
        before: Any = np.searchsorted(begins, ends) - 1  # The last reply to begin before its end.
        is_learnt = (before >= 0) & (starts < stops[before])
        sequence = np.where(is_learnt, tokens, ~tokens)
        # In generation a prompt is tokenised alone, so no token spans both it and the reply.
        spanning = np.flatnonzero(is_learnt & (starts < begins[before]))
        firsts = spanning[np.unique(before[spanning], return_index=True)[1]]
        for index in reversed(firsts):
            begin = begins[before[index]]
            parts = text[starts[index] : begin], text[begin : ends[index]]
            prompt, reply = map(self._tokenise, parts)
            if tokenizer.decode(prompt + reply) == tokenizer.decode([tokens[index]]):
                sequence = np.hstack(
                    [sequence[:index], joined(prompt, reply), sequence[index + 1 :]]
                )
            elif not parts[1].strip():  # The prompt's last token has swallowed white space.
                sequence[index] = ~tokens[index]
        return sequence
