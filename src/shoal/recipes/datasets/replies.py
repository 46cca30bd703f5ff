"""Renders each reply of a conversation as the model would have to generate it.

That is the prompt which the template makes of the earlier messages, then the reply, then its end.
Replies share a text as long as each prompt continues the previous reply. Where the template
rewrites earlier turns, as Qwen3's does, a reply gets a text of its own.

A prompt for each reply takes quadratic time. So in a long conversation, a few replies at a time are
rendered without the messages far before them, and the joined text is checked against the whole.
"""

import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice

from shoal.errors import ConfigError, describe_error
from shoal.recipes.datasets.chat_template import MARKER, ChatTemplate, common_prefix
from shoal.recipes.datasets.documents import Conversation, Message, checked_text, is_trained

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_THINK = re.compile("</?think>")
_NO_REASONING = re.compile(r"(<think>\s*)?</think>\s*\Z")  # A prompt may rule it out.
_NUMBERED = re.compile(rf"{MARKER}(\d+){MARKER}")
_WINDOW = 8  # Replies.


@dataclass
class Passage:
    """The text of one training sample."""

    text: str
    replies: dict[int, tuple[int, int]]  # By their messages: where each starts and stops.
    stops: set[str]  # The tokens that end them.
    is_checked: bool = True


def render_replies(chat: Conversation, template: ChatTemplate) -> Iterator[Passage]:
    if not (trained := [index for index, each in enumerate(chat.messages) if is_trained(each)]):
        raise ConfigError(
            'no message has the role "assistant" and a weight of 1, so nothing is learnt. '
            "Remove the record."
        )
    with _refusals():
        _check_context(chat.messages[: trained[-1] + 1], chat, template)
        for passage in _render(chat, trained, template, _WINDOW):
            checked_text(passage.text, "the record")
            yield passage


def render_prompt(chat: Conversation, template: ChatTemplate) -> str:
    """The text after which the model generates the next reply."""
    with _refusals():
        _check_context([*chat.messages, {"role": "assistant"}], chat, template)
        return checked_text(template.render(chat.messages, chat, prompt=True), "the record")


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # A template may raise anything.
        raise ConfigError(
            f"the model's chat template refuses these messages ({describe_error(error)}). Fix or "
            "remove them."
        ) from None


def _render(
    chat: Conversation, trained: list[int], template: ChatTemplate, window: int = 0
) -> Iterator[Passage]:
    """Without a window, each reply is rendered after its whole prompt."""
    passage, waiting = None, deque(trained)
    while waiting:
        if passage and window and len(passage.replies) % window == 0:
            indices = list(islice(waiting, window))
            if _extend(passage, indices, chat, template):
                for _ in indices:
                    waiting.popleft()
                continue
        following = _render_reply(waiting.popleft(), chat, template)
        ((start, _),) = following.replies.values()
        if passage and following.text.startswith(passage.text, 0, start):
            following.replies = passage.replies | following.replies
            following.stops |= passage.stops
        elif passage:
            yield from _checked(passage, chat, template)
        passage = following
    if passage:
        yield from _checked(passage, chat, template)


def _render_reply(index: int, chat: Conversation, template: ChatTemplate) -> Passage:
    messages = chat.messages
    prompt, reply = _split_whole(messages[: index + 1], chat, template)
    reply, stop = _end(reply, messages[index], template, is_last=index == len(messages) - 1)
    return Passage(prompt + reply, {index: (len(prompt), len(prompt + reply))}, {stop})


def _extend(
    passage: Passage, indices: list[int], chat: Conversation, template: ChatTemplate
) -> bool:
    """Adds these replies as they follow the passage's last in a shortened conversation."""
    messages, last = chat.messages, next(reversed(passage.replies))
    first = next(index for index, each in enumerate(messages) if each["role"] == "assistant")
    short = replace(chat, messages=[*messages[:first], *messages[last : indices[-1] + 2]])
    try:
        (part,) = _render(short, [index - last + first for index in (last, *indices)], template)
    except Exception:  # With the whole conversation, the error has the right numbers.
        return False
    (_, known), *spans = part.replies.values()
    shift = len(passage.text) - known
    passage.replies |= {i: (a + shift, b + shift) for i, (a, b) in zip(indices, spans, strict=True)}
    passage.text += part.text[known:]
    passage.stops |= part.stops
    passage.is_checked = False
    return True


def _checked(passage: Passage, chat: Conversation, template: ChatTemplate) -> Iterator[Passage]:
    indices = list(passage.replies)
    if passage.is_checked or _render_reply(indices[-1], chat, template).text == passage.text:
        yield passage
    else:
        yield from _render(chat, indices, template)


def _check_context(messages: list[Message], chat: Conversation, template: ChatTemplate) -> None:
    """Refuses a template that drops a message or tool, since a reply needs its whole context."""
    markers = {
        index: f"{MARKER}{index}{MARKER}"
        for index, message in enumerate(messages)
        if message["role"] != "assistant" and message["content"].strip()
    }
    marked = [m | {"content": markers[i]} if i in markers else m for i, m in enumerate(messages)]
    marked = marked[:-1] or marked
    text = template.render(marked, chat, prompt=True)
    if chat.tools and text == template.render(marked, replace(chat, tools=None), prompt=True):
        raise ConfigError(
            'the model\'s chat template leaves out "tools". Describe them in a system message '
            "instead, or take a model whose template has tools."
        )
    _check_sources(marked, chat, template)
    if lost := markers.keys() - set(map(int, _NUMBERED.findall(text))):
        raise ConfigError(
            f"the model's chat template leaves out message {min(lost) + 1}, whose role is "
            f"{messages[min(lost)]['role']}. Give it another role, or remove it."
        )


def _check_sources(messages: list[Message], chat: Conversation, template: ChatTemplate) -> None:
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
    messages: list[Message], chat: Conversation, template: ChatTemplate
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


def _split(messages: list[Message], chat: Conversation, template: ChatTemplate) -> tuple[str, str]:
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
