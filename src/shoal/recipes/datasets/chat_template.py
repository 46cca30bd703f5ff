"""A model's chat template, and how it ends a reply.

A template is a program, and none declares what it takes or writes. So it is probed with short
conversations whose contents are markers, and its behaviour is inferred from the text around them.
"""

import inspect
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from string import ascii_letters
from typing import Any, NamedTuple

from shoal.errors import ConfigError
from shoal.recipes.datasets.documents import Conversation, Message

PLAIN = (
    "{% if tools %}tools:{{ '\\n' }}{{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% if documents %}documents:{{ '\\n' }}{{ documents | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role }}:{{ '\\n' }}"
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}{% for call in message.tool_calls or [] %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}{% endfor %}"
    "{{ 'assistant:\\n' if add_generation_prompt }}"
)
MARKER = "qzmarkzq"  # No filter of a template escapes, trims or splits it.

_ATOM = re.compile(r"<[^<>\n]*>|.", re.DOTALL)
_REASONED = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_QUESTION: Message = {"role": "user", "content": "Question"}
_REPLY: Message = {"role": "assistant", "content": MARKER}
_CALL_ID = "123456789"  # Mistral's templates want nine characters.
# What a template gets for today, so that samples are the same on any day and any host. It is the
# date that Llama's templates print when they have no clock.
_TODAY = datetime(2024, 7, 26)
_DIRECTIVES = [f"%{flag}{letter}" for flag in ("", "-") for letter in ascii_letters]
# A macro, since Transformers lets only plain data into a template.
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{% for part in format.split('%%') %}{{ part"
    + "".join(f" | replace('{each}', {_TODAY.strftime(each)!r})" for each in _DIRECTIVES)
    + " }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


class Ending(NamedTuple):
    written: str  # What the template puts after a reply that is the last message.
    trained: str  # What the model is to generate in its place.
    stop: str  # The token in that at which generation stops.


def common_prefix(first: str, second: str) -> str:
    """Their longest common prefix that does not end inside a `<tag>`."""
    length = 0
    for one, other in zip(_ATOM.finditer(first), _ATOM.finditer(second), strict=False):
        if one[0] != other[0]:
            break
        length = one.end()
    return first[:length]


class ChatTemplate:
    def __init__(self, tokenizer: Any, with_system: bool = False) -> None:
        """A system message may open the short conversations, as some templates insist on one."""
        self._tokenizer = tokenizer
        self._system: list[Message] = [{"role": "system", "content": "Rules"}] * with_system
        self.eos: str | None = tokenizer.eos_token
        added = (token for token in tokenizer.get_added_vocab() if token.strip())
        self._added = sorted(added, key=len, reverse=True)
        self._arguments = inspect.signature(tokenizer.apply_chat_template).parameters.keys()

    def render(
        self, messages: Sequence[Message], chat: Conversation | None = None, prompt: bool = False
    ) -> str:
        """Includes `chat`'s tools, documents and options. `prompt` adds the generation prompt."""
        if chat and (taken := self._arguments & chat.template_options.keys()):
            # One of them is the template itself, and no code in the data is ever run.
            raise ConfigError(f'"chat_template_kwargs" cannot set {min(taken)!r}. Remove it.')
        return self._apply([self._adapt(message) for message in messages], chat, prompt)

    @cached_property
    def text_ending(self) -> Ending:
        written = self._probe(_REPLY).partition(MARKER)[2]
        following = self._probe(_REPLY, _QUESTION, prompt=True).partition(MARKER)[2]
        if not written.strip():  # GLM: the next role's marker ends a reply.
            return self._ending(written, self._through_first_token(following) or written)
        if written == self._probe(prompt=True).rpartition(_QUESTION["content"])[2]:
            # It opens another reply, asked or not.
            return self._ending(written, self._through_first_token(written) or written)
        shared = common_prefix(written, following)  # Phi-3 also ends the whole text.
        return self._ending(written, shared if self._last_token(shared) else written)

    @cached_property
    def call_ending(self) -> Ending:
        """The ending of a reply with tool calls."""
        usual, once = self.text_ending, self._probe(_calling(1))
        if usual.written.strip() and once.endswith(usual.written):
            return usual
        # A token that follows each of several calls ends a call, and not the reply.
        last = self._last_token(once)
        if last and self._probe(_calling(2)).count(last) == once.count(last):
            return Ending("", "", last)
        if usual.written.strip():
            return usual._replace(written="")
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": "Result"}
        following = self._probe(_calling(1), result, prompt=True)
        following = following.removeprefix(common_prefix(once, following))
        return self._ending("", self._through_first_token(following))

    def _ending(self, written: str, trained: str) -> Ending:
        if stop := self._last_token(trained):
            return Ending(written, trained, stop)
        if not self.eos:
            raise ConfigError(
                "the model's tokenizer has no token that could end a reply. Set its eos_token."
            )
        return Ending(written, trained + self.eos, self.eos)

    def _last_token(self, text: str) -> str | None:
        """Only a token that is never merged with its neighbours can stop generation."""
        return next(filter(text.rstrip().endswith, self._added), None)

    def _through_first_token(self, text: str) -> str:
        token = next(filter(text.lstrip().startswith, self._added), None)
        return text[: text.index(token) + len(token)] if token else ""

    def _probe(self, *messages: Message, prompt: bool = False) -> str:
        return self.render([*self._system, _QUESTION, *messages], prompt=prompt)

    def _adapt(self, message: Message) -> Message:
        reasoned = message["role"] == "assistant" and _REASONED.match(message["content"])
        if reasoned and self._takes_reasoning_apart:
            parts = {"reasoning_content": reasoned[1].strip(), "content": reasoned[2].lstrip()}
            message = message | parts
        if "tool_calls" in message and self._takes_json_arguments:
            message = _with_json_arguments(message)
        return _in_parts(message) if self._takes_parts else message

    @cached_property
    def _takes_parts(self) -> bool:
        """The templates of models that also see images read a list, and ignore a string."""
        messages = [*self._system, {"role": "user", "content": MARKER}]
        return not self._shows_marker(messages) and self._shows_marker([*map(_in_parts, messages)])

    @cached_property
    def _takes_reasoning_apart(self) -> bool:
        """Whether it would put an empty block before the reasoning in a reply's content."""
        messages = [*self._system, _QUESTION]
        apart = _REPLY | {"reasoning_content": MARKER, "content": "Answer"}
        inside = _REPLY | {"content": f"<think>{MARKER}</think>Answer"}
        return (
            self._shows_marker([*messages, apart])
            and self._apply([*messages, inside], None, prompt=False).count("</think>") > 1
        )

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """DeepSeek's templates take a string. Most take an object, and would escape a string."""
        for as_json in (False, True):
            reply = _with_json_arguments(_calling(1)) if as_json else _calling(1)
            messages = [*self._system, _QUESTION, reply]
            if self._shows_marker([*map(_in_parts, messages)] if self._takes_parts else messages):
                return as_json
        raise ConfigError(
            'the model\'s chat template leaves out "tool_calls". Write the calls in "content", or '
            "take a model whose template has tools."
        )

    def _shows_marker(self, messages: list[Message]) -> bool:
        with suppress(Exception):  # A template may raise anything.
            return MARKER in self._apply(messages, None, prompt=False)
        return False

    def _apply(self, messages: list[Message], chat: Conversation | None, prompt: bool) -> str:
        options: dict[str, Any] = {}
        if chat:
            options = {"tools": chat.tools, "documents": chat.sources, **chat.template_options}
        source = self._tokenizer.get_chat_template(tools=options.get("tools"))
        if "strftime_now" in source:
            options["chat_template"] = _FIXED_CLOCK + source
        return str(
            self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=prompt, **options
            )
        )


def _calling(count: int) -> Message:
    function = {"name": "f", "arguments": {"x": MARKER}}
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": "", "tool_calls": [call] * count}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(message: Message) -> Message:
    def convert(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": [*map(convert, message["tool_calls"])]}
