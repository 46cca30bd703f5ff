"""Checks a conversation, and gives it the form that chat templates expect."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from shoal.errors import ConfigError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_response": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model"], "assistant")
_ANY_CASE = {"role", "content", "from", "value", "weight"}
_OPENS_OBJECT = re.compile(r"""\s*\[?\s*\{\s*["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']:\s*["'](system|user|assistant|human|gpt)["']""", re.I)
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] | None = None  # A record's "documents", which replies draw on.


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def count_shared(*sequences: Sequence[Any]) -> int:
    """The length of their common prefix."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda each: each.count(each[0]) == len(each), columns))


def to_messages(value: Any, column: str) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise ConfigError(f'"{column}" must be a list of one message or more, or the JSON of one.')
    return [_checked_message(each, f"message {n}") for n, each in enumerate(value, start=1)]


def to_conversation(messages: list[Message], context: Mapping[str, Any]) -> Conversation:
    """`context` is the record's fields beside its messages."""
    if context["system"] and context["system"] != messages[0]["content"]:
        system = {"role": "system", "content": context["system"]}
        messages = [_checked_message(system, '"system"'), *messages]
    if context["functions"]:
        raise ConfigError('"functions" is an older form. Write them as "tools".')
    tools = parse_if_json(context["tools"] or [])
    tools = list(map(parse_if_json, tools)) if isinstance(tools, list) else tools
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfigError('"tools" must be a list of JSON schemas.')
    options = parse_if_json(context["chat_template_kwargs"] or {})
    if not isinstance(options, dict):
        raise ConfigError('"chat_template_kwargs" must be an object.')
    sources = parse_if_json(context["documents"] or [])
    if not isinstance(sources, list) or not all(map(_has_text, sources)):
        raise ConfigError('"documents" must be a list of objects, such as {"title": …, "text": …}.')
    return Conversation(messages, tools or None, options, sources or None)


def _has_text(source: Any) -> bool:
    return isinstance(source, dict) and any(isinstance(value, str) for value in source.values())


def _checked_message(message: Any, what: str) -> Message:
    # Tabular formats give every message every field, and templates test whether a field exists.
    checked = {
        key.lower() if key.lower() in _ANY_CASE else key: value
        for key, value in (message.items() if isinstance(message, dict) else ())
        if value not in (None, [])
    }
    if "role" not in checked and isinstance(checked.get("from"), str):
        checked = _from_sharegpt(checked)
    if not isinstance(spelled := checked.get("role"), str):
        raise ConfigError(f'{what} needs a "role" and a "content".')
    checked["role"] = role = spelled.strip().lower()
    if role not in _ROLES:
        raise ConfigError(
            f"{what} has the unknown role {spelled[:40]!r}. Give it one of {', '.join(_ROLES)}."
        )
    if False in (checked.get("train"), checked.get("training")):  # Axolotl's words for it.
        checked["weight"] = 0
    if checked.get("weight", 1) not in (0, 1):
        raise ConfigError(f'the "weight" of {what} must be the number 0 or 1.')
    if "function_call" in checked:
        raise ConfigError(
            f'the "function_call" of {what} is an older form. Write it as "tool_calls".'
        )
    if "tool_calls" in checked:
        calls = parse_if_json(checked["tool_calls"])
        if not isinstance(calls, list) or role != "assistant":
            raise ConfigError(
                f'the "tool_calls" of {what} must be a list, in a message of the assistant.'
            )
        checked["tool_calls"] = [_checked_call(call, what) for call in calls]
        checked.setdefault("content", "")
    content = checked.get("content")
    if isinstance(content, list):
        if not all(map(_is_text_part, content)):
            raise ConfigError(f"{what} has a part without text, such as an image. Remove it.")
        content = "".join(part["text"] for part in content)
    return checked | {"content": checked_text(content, f'the "content" of {what}')}


def _from_sharegpt(message: Message) -> Message:
    speaker, value = message.pop("from").strip().lower(), message.pop("value", None)
    if speaker != "function_call":
        return message | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value}
    calls = parse_if_json(value)
    return message | {"role": "assistant", "tool_calls": calls if type(calls) is list else [calls]}


def _checked_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfigError(f'a tool call of {what} needs a "function" with a "name".')
    arguments = parse_if_json(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise ConfigError(
            f'the "arguments" of a tool call of {what} must be an object, or the JSON of one.'
        )
    named = {"name": function["name"], "arguments": arguments}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def parse_if_json(value: Any) -> Any:
    """OpenAI's format, and tables, keep nested values as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def parse_if_messages(value: Any) -> Any:
    """A table's cell holds messages as JSON, or as Python or NumPy prints them."""
    if not (isinstance(value, str) and _OPENS_OBJECT.match(value) and _SPEAKER.search(value)):
        return value
    if (parsed := parse_if_json(value)) is value:
        try:
            parsed = ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # It runs nothing.
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise ConfigError(
                "a cell seems to hold messages, but not as JSON. Save the data as JSON Lines."
            ) from None
    first = parsed[0] if isinstance(parsed, list) else parsed
    is_message = isinstance(first, dict) and first.keys() & {"content", "value", "tool_calls"}
    return parsed if is_message else value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else type(value).__name__
        raise ConfigError(f"{what} must be a string, not {found}.")
    if _SURROGATE.search(value):
        raise ConfigError(f"{what} has half of a \\u escape pair. Fix or remove it.")
    return value
