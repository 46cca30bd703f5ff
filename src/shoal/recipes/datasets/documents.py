"""Validates a record of training data, and normalises a conversation for chat templates."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError

_ROLES = ("system", "developer", "user", "assistant", "tool")
_PROMPT_FIELDS = {"instruction", "input", "prompt", "question", "conversations", "chosen"}
_SURROGATE = re.compile("[\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    origin: str  # File and line, for errors.
    content: str | list[Message]
    tools: list[dict[str, Any]] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)
    sources: list[dict[str, Any]] | None = None  # A record's "documents", which replies draw on.


def is_trained(message: Message) -> bool:
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def to_document(record: Any, origin: str, text_field: str) -> Document:
    try:
        has_messages = isinstance(record, dict) and record.get("messages") is not None
        if has_messages and (text_field == "text" or text_field not in record):
            return _to_conversation(record, origin)
        return Document(origin, _find_text(record, text_field))
    except ConfigError as error:
        raise ConfigError(f"{origin}: {error}") from None


def _find_text(record: Any, text_field: str) -> str:
    if isinstance(record, str):
        return checked_text(record, "the record")
    if not isinstance(record, dict):
        raise ConfigError(
            f'a record must be an object with "{text_field}" or "messages", or a string.'
        )
    if text_field not in record:
        advice = 'Write a prompt and its answer as "messages", with the roles user and assistant.'
        if not _PROMPT_FIELDS & {name.lower() for name in record}:
            advice += " If one field holds the whole text, name it in --text-field."
        raise ConfigError(
            f'this record has neither "{text_field}" nor "messages". Its fields are '
            f"{describe_names((name[:40] for name in record), 8) or 'none'}. {advice}"
        )
    return checked_text(record[text_field], f'"{text_field}"')


def _to_conversation(record: dict[str, Any], origin: str) -> Document:
    if not isinstance(record["messages"], list) or not record["messages"]:
        raise ConfigError('"messages" must be a list of one message or more.')
    messages = [
        _checked_message(message, f"message {number}")
        for number, message in enumerate(record["messages"], start=1)
    ]
    if not any(map(is_trained, messages)):
        raise ConfigError(
            'no message has the role "assistant" and a weight of 1, so nothing is learnt. '
            "Remove the record."
        )
    if record.get("system") and record["system"] != messages[0]["content"]:
        system = {"role": "system", "content": record["system"]}
        messages.insert(0, _checked_message(system, '"system"'))
    if record.get("functions"):
        raise ConfigError('"functions" is an older form. Write them as "tools".')
    tools = _parse_if_json(record.get("tools") or [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ConfigError('"tools" must be a list of JSON schemas.')
    options = _parse_if_json(record.get("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ConfigError('"chat_template_kwargs" must be an object.')
    sources = _parse_if_json(record.get("documents") or [])
    if not isinstance(sources, list) or not all(map(_has_text, sources)):
        raise ConfigError('"documents" must be a list of objects, such as {"title": …, "text": …}.')
    return Document(origin, messages, tools or None, options, sources or None)


def _has_text(source: Any) -> bool:
    return isinstance(source, dict) and any(isinstance(value, str) for value in source.values())


def _checked_message(message: Any, what: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ConfigError(f'{what} needs a "role" and a "content".')
    # Tabular formats give every message every field, and templates test whether a field exists.
    checked = {key: value for key, value in message.items() if value not in (None, [])}
    checked["role"] = role = message["role"].strip().lower()
    if role not in _ROLES:
        raise ConfigError(
            f"{what} has the unknown role {message['role'][:40]!r}. Give it one of "
            f"{', '.join(_ROLES)}."
        )
    if checked.get("weight", 1) not in (0, 1):
        raise ConfigError(f'the "weight" of {what} must be the number 0 or 1.')
    if "function_call" in checked:
        raise ConfigError(
            f'the "function_call" of {what} is an older form. Write it as "tool_calls".'
        )
    if "tool_calls" in checked:
        calls = _parse_if_json(checked["tool_calls"])
        if not isinstance(calls, list) or role != "assistant":
            raise ConfigError(
                f'the "tool_calls" of {what} must be a list, in a message of the assistant.'
            )
        checked["tool_calls"] = [_checked_call(call, what) for call in calls]
        checked.setdefault("content", "")
    content = checked.get("content")
    if isinstance(content, list) and all(_is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    return checked | {"content": checked_text(content, f'the "content" of {what}')}


def _checked_call(call: Any, what: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ConfigError(f'a tool call of {what} needs a "function" with a "name".')
    arguments = _parse_if_json(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise ConfigError(
            f'the "arguments" of a tool call of {what} must be an object, or the JSON of one.'
        )
    named = {"name": function["name"], "arguments": arguments}
    return ({"id": call["id"]} if call.get("id") else {}) | {"type": "function", "function": named}


def _parse_if_json(value: Any) -> Any:
    """OpenAI's format, and tables, keep nested values as strings of JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def checked_text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        found = "null" if value is None else type(value).__name__
        raise ConfigError(f"{what} must be a string, not {found}.")
    if _SURROGATE.search(value):
        raise ConfigError(f"{what} has half of a \\u escape pair. Fix or remove it.")
    return value
