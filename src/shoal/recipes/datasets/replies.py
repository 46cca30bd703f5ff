"""Renders each reply of a conversation as the model would have to generate it.

That is the prompt which the template makes of the earlier messages, then the reply, then its end.
Replies share a text as long as each prompt continues the previous reply. Where the template
rewrites earlier turns, as Qwen3's does, a reply gets a text of its own.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace

from shoal.errors import ConfigError, describe_error
from shoal.recipes.datasets.chat_template import MARKER, ChatTemplate, common_prefix
from shoal.recipes.datasets.documents import Document, Message, checked_text, is_trained

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINK = re.compile("</?think>")
_NO_REASONING = re.compile(r"(<think>\s*)?</think>\s*\Z")  # A prompt may rule it out.


@dataclass(frozen=True)
class Passage:
    """The text of one training sample."""

    text: str
    replies: list[tuple[int, int]]  # Where each starts and stops in the text.
    stops: set[str]  # The tokens that end them.


def render_replies(chat: Document, template: ChatTemplate) -> list[Passage]:
    assert not isinstance(chat.content, str)
    try:
        return _render(chat.content, chat, template)
    except ConfigError as error:
        raise ConfigError(f"{chat.origin}: {error}") from None
    except Exception as error:  # A template may raise anything.
        raise ConfigError(
            f"{chat.origin}: the model's chat template refuses these messages "
            f"({describe_error(error)}). Fix or remove them."
        ) from None


def _render(messages: list[Message], chat: Document, template: ChatTemplate) -> list[Passage]:
    trained = [index for index, message in enumerate(messages) if is_trained(message)]
    _check_context(messages[: trained[-1] + 1], chat, template)
    passages: list[Passage] = []
    for index in trained:
        prompt, reply = _split_whole(messages[: index + 1], chat, template)
        reply, stop = _end(reply, messages[index], template, is_last=index == len(messages) - 1)
        replies, stops = [(len(prompt), len(prompt + reply))], {stop}
        if passages and prompt.startswith(passages[-1].text):
            earlier = passages.pop()
            replies, stops = earlier.replies + replies, earlier.stops | stops
        passages.append(Passage(prompt + reply, replies, stops))
    for passage in passages:
        checked_text(passage.text, "the record")
    return passages


def _check_context(messages: list[Message], chat: Document, template: ChatTemplate) -> None:
    """Refuses a template that drops a message or tool, since a reply needs its whole context."""
    markers = {
        index: f"{MARKER}{index}{MARKER}"
        for index, message in enumerate(messages)
        if message["role"] != "assistant" and message["content"].strip()
    }
    marked = [m | {"content": markers.get(i, m["content"])} for i, m in enumerate(messages)]
    marked = marked[:-1] or marked
    text = template.render(marked, chat, prompt=True)
    if chat.tools and text == template.render(marked, replace(chat, tools=None), prompt=True):
        raise ConfigError(
            'the model\'s chat template leaves out "tools". Describe them in a system message '
            "instead, or take a model whose template has tools."
        )
    _check_sources(marked, chat, template)
    for index, marker in markers.items():
        if marker not in text:
            raise ConfigError(
                f"the model's chat template leaves out message {index + 1}, whose role is "
                f"{messages[index]['role']}. Give it another role, or remove it."
            )


def _check_sources(messages: list[Message], chat: Document, template: ChatTemplate) -> None:
    """Templates differ in the field that they take a document's text from."""
    if not chat.sources:
        return
    markers, marked = {}, []
    for number, source in enumerate(chat.sources, start=1):
        lengths = {key: len(value) for key, value in source.items() if isinstance(value, str)}
        name = "text" if "text" in lengths else max(lengths, key=lengths.__getitem__)
        markers[number, name] = marker = f"{MARKER}d{number}{MARKER}"
        marked.append(source | {name: marker})
    text = template.render(messages, replace(chat, sources=marked), prompt=True)
    for (number, name), marker in markers.items():
        if marker not in text:
            raise ConfigError(
                f'the model\'s chat template leaves out the "{name[:40]}" of entry {number} of '
                '"documents". Put them in a message instead, or take a model whose template has '
                "documents."
            )


def _split_whole(
    messages: list[Message], chat: Document, template: ChatTemplate
) -> tuple[str, str]:
    """Like `_split`, but makes sure that the template drops nothing of the last message."""
    *context, message = messages
    prompt, reply = _split(messages, chat, template)
    if _find_missing(message, reply) == "content":
        # Some templates cut the reasoning out of every reply, as they expect only past ones.
        prompt, reply = _split([*context, message | {"content": MARKER}], chat, template)
        content = message["content"]
        if prompt.rstrip().endswith("<think>"):
            content = content.lstrip().removeprefix("<think>").lstrip()
        reply = reply.replace(MARKER, content)
    if reply.lstrip().startswith("<think>"):
        prompt = _NO_REASONING.sub("", prompt)
    if missing := _find_missing(message, reply):
        raise ConfigError(
            f'the model\'s chat template leaves out some of the "{missing}" of message '
            f"{len(messages)}. Remove that, or move it to a message of its own as its content."
        )
    return prompt, reply


def _split(messages: list[Message], chat: Document, template: ChatTemplate) -> tuple[str, str]:
    """The prompt for the last message, and that message as the template writes it."""
    *context, message = messages
    text = template.render(messages, chat)
    if not context:  # A template makes no prompt of nothing.
        opening = template.render([{"role": "assistant", "content": MARKER}], chat)
        prompt = common_prefix(opening.partition(MARKER)[0], text)
        return prompt, text.removeprefix(prompt)
    prompt = template.render(context, chat, prompt=True)
    if text.startswith(prompt):
        return prompt, text.removeprefix(prompt)

    # They may differ anywhere, so compare them from the end of the message before.
    marker = MARKER.upper()
    context[-1] = context[-1] | {"content": marker}
    opening = template.render(context, chat, prompt=True).split(marker, 1)[1]
    turn = template.render([*context, message], chat).split(marker, 1)[1]
    shared = common_prefix(opening, turn)
    filled_in, reply = opening.removeprefix(shared), turn.removeprefix(shared)
    if filled_in.strip() and filled_in.strip() in reply:
        # The prompt closes an empty reasoning block, and this reply has reasoning.
        prompt = prompt.removesuffix(filled_in)
    return prompt, reply


def _find_missing(message: Message, reply: str) -> str | None:
    """A field of the message that its rendering lacks, wholly or in part."""
    for name in ("content", *_REASONING_FIELDS):
        parts = _THINK.split(str(message.get(name, "")))
        if not all(part.strip() in reply for part in parts):
            return name
    calls = Counter(call["function"]["name"] for call in message.get("tool_calls", ()))
    for name, count in calls.items():
        if reply.count(name) < count + message["content"].count(name):
            return "tool_calls"
    return None


def _end(reply: str, message: Message, template: ChatTemplate, is_last: bool) -> tuple[str, str]:
    """The reply with the end that the model is to generate, and the token that stops it."""
    endings = [template.call_ending] if "tool_calls" in message else []
    for written, trained, stop in [*endings, template.text_ending]:
        ended = reply.removesuffix(written) + trained
        if reply.endswith(written) and ended.rstrip().endswith(stop):
            ends_text = is_last and written == f"{trained}{template.eos}"
            return reply if ends_text else ended, stop
    return reply if reply.rstrip().endswith(stop) else reply + trained, stop
