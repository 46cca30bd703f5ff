"""Recognises the layout of a row by its columns, and gives what the objective trains on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from shoal._utils.formatting import describe_names
from shoal.errors import ConfigError
from shoal.recipes.datasets.documents import (
    Conversation,
    Message,
    checked_text,
    count_shared,
    parse_if_json,
    parse_if_messages,
    to_conversation,
    to_messages,
)

# For each objective, the columns that make each layout.
_PROMPTS: dict[str, tuple[str, ...]] = {
    "prompt": ("prompt",),
    "alpaca": ("instruction",),
    "messages": ("messages",),
    "sharegpt": ("conversations",),
}
_LAYOUTS: dict[str, dict[str, tuple[str, ...]]] = {
    "sft": {
        "text": ("text",),
        "messages": ("messages",),
        "sharegpt": ("conversations",),
        "alpaca": ("instruction", "output"),
        "prompt-completion": ("prompt", "completion"),
        "input_ids": ("input_ids",),
    },
    "dpo": {"preference": ("chosen", "rejected")},
    "grpo": _PROMPTS,
    "distill": _PROMPTS,
}
_ADVICE = {
    "sft": (
        "instruction=QUESTION output=ANSWER for a chat, and input=CONTEXT if it has one, "
        "messages=COLUMN for whole conversations, or text=COLUMN for whole texts"
    ),
    "dpo": "prompt=QUESTION chosen=BETTER rejected=WORSE",
    "grpo": "instruction=QUESTION",
    "distill": "instruction=QUESTION",
}
_CONTEXT = ("system", "tools", "functions", "documents", "chat_template_kwargs")
_LIKE_PROMPTS = ("question", "query", "input", "context", "problem")
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_ANSWERS = ("answer", "completion", "output")
_OPTIONAL = {*_CONTEXT, *_MASKS, *_ANSWERS, "input", "history", "labels"}
_NEEDED = {name for each in _LAYOUTS.values() for names in each.values() for name in names}


class Completion(NamedTuple):
    """Plain text, of which the prompt is not trained."""

    prompt: str
    completion: str


class Tokenised(NamedTuple):
    tokens: list[int]
    is_trained: list[bool]


class Preference(NamedTuple):
    chosen: Any  # Both are conversations, or both are completions.
    rejected: Any


class Prompt(NamedTuple):
    content: Conversation | str
    answer: str | None
    columns: dict[str, Any]  # What a reward function gets beside it.


Example = str | Conversation | Completion | Tokenised | Preference | Prompt


def has_plain_prompt(example: Example) -> bool:
    match example:
        case Completion() | Preference(Completion()) | Prompt(str()):
            return True
    return False


class Fields:
    """A record's values by the layouts' names for them. It notes which columns were read."""

    def __init__(self, record: Mapping[str, Any], renamed: Mapping[str, str]) -> None:
        self.record, self.used = record, set[str]()
        by_name = {_plain(key): key for key in record} | {k: k for k in record if k == _plain(k)}
        mapped = {
            name: column if column in record else by_name[_plain(column)]
            for name, column in renamed.items()
            if _plain(column) in by_name
        }
        self.mapped = mapped.keys()
        self.columns = {n: key for n, key in by_name.items() if key not in mapped.values()} | mapped

    def has(self, name: str) -> bool:
        return name in self.columns and self.record[self.columns[name]] is not None

    def get(self, name: str) -> Any:
        if name not in self.columns:
            return None
        self.used.add(self.columns[name])
        return self.record[self.columns[name]]

    def text(self, name: str) -> str:
        """A column of answers may hold whole numbers."""
        value = self.get(name) if self.has(name) else ""
        what = json.dumps(self.columns[name], ensure_ascii=False)
        if not (text := checked_text(str(value) if type(value) is int else value, what)).strip():
            raise ConfigError(f"{what} is empty. Fill it in, or remove the row.")
        return text

    def text_or_messages(self, name: str) -> str | list[Message]:
        value = parse_if_messages(self.get(name))
        if isinstance(value, list | dict):
            return to_messages([value] if isinstance(value, dict) else value, name)
        return self.text(name)

    def conversation(self, messages: list[Message]) -> Conversation:
        return to_conversation(messages, {name: self.get(name) for name in _CONTEXT})


@dataclass(frozen=True)
class Schema:
    """How rows are to be understood."""

    objective: str = "sft"
    layout: str | None = None  # The one to take where a row has the columns of several.
    renamed: Mapping[str, str] = field(default_factory=dict)  # Our name, and the data's column.

    def check(self) -> None:
        if self.layout not in (None, *(layouts := _LAYOUTS[self.objective])):
            raise ConfigError(
                f"--objective {self.objective} takes no --layout {self.layout}. Its layouts are "
                f"{', '.join(layouts)}."
            )
        if unknown := self.renamed.keys() - _NEEDED - _OPTIONAL:
            raise ConfigError(
                f"--columns takes NAME=COLUMN, and {min(unknown)!r} is no such name. They are "
                f"{', '.join(sorted(_NEEDED | _OPTIONAL))}."
            )

    def is_column(self, name: str) -> bool:
        return _plain(name) in _NEEDED or _plain(name) in map(_plain, self.renamed.values())

    def is_preference(self, record: Any) -> bool:
        """Whether a first row asks for DPO, where no objective was given."""
        if self.layout or not isinstance(record, dict):
            return self.layout == "preference"
        layouts = _LAYOUTS["sft"] | _LAYOUTS["dpo"]
        fields = Fields(record, self.renamed)
        return fields.has("chosen") and self._choose(fields, layouts) == "preference"

    def read(self, record: Any) -> tuple[str, Example, set[str]]:
        """The row's layout, its example, and the columns that were used."""
        if isinstance(record, str):
            record = {"text" if self.objective == "sft" else "prompt": record}
        if not isinstance(record, dict):
            raise ConfigError('a record must be an object, such as {"text": …}, or a string.')
        fields = Fields(record, self.renamed)
        layout = self._choose(fields, _LAYOUTS[self.objective])
        if self.objective in ("grpo", "distill"):
            return layout, _to_prompt(fields, layout, self.objective), fields.used
        return layout, _READERS[layout](fields), fields.used

    def _choose(self, fields: Fields, layouts: Mapping[str, tuple[str, ...]]) -> str:
        named = [each for each, names in layouts.items() if set(names) <= fields.columns.keys()]
        if self.layout in named:
            return self.layout
        filled = [each for each in named if all(map(fields.has, layouts[each]))] or named
        fitting = [each for each in filled if fields.mapped & set(layouts[each])] or filled
        if len(fitting) == 1:
            return fitting[0]
        columns = describe_names((name[:40] for name in fields.record), 12) or "none"
        if fitting:
            choices = " or ".join(f"--layout {each}" for each in fitting)
            raise ConfigError(f"the columns {columns} fit several layouts. Give {choices}.")
        known = "; ".join(" and ".join(names) for names in layouts.values())
        advice = f"Say which column is which, with --columns {_ADVICE[self.objective]}."
        if self.objective == "sft" and fields.has("chosen") and fields.has("rejected"):
            advice = "For preferences, give --objective dpo."
        raise ConfigError(
            f"its columns are {columns}, and --objective {self.objective} takes: {known}. {advice}"
        )


def _plain(name: str) -> str:
    return name.strip().lower()


def _read_messages(fields: Fields, name: str) -> list[Message]:
    return to_messages(parse_if_json(parse_if_messages(fields.get(name))), name)


def _read_sharegpt(fields: Fields) -> Conversation:
    chat = fields.conversation(_read_messages(fields, "conversations"))
    # It lists functions, where templates expect tools.
    tools = [
        t if "function" in t else {"type": "function", "function": t} for t in chat.tools or ()
    ]
    return replace(chat, tools=tools or None)


def _read_instruction(fields: Fields) -> list[Message]:
    """Alpaca's, after the earlier exchanges in its history."""
    history = parse_if_json(fields.get("history") or [])
    if not isinstance(history, list) or not all(type(x) is list and len(x) == 2 for x in history):
        raise ConfigError('"history" must be a list of pairs of an instruction and its output.')
    parts = [fields.text(n) for n in ("instruction", "input") if _is_filled(fields.get(n))]
    contents = [text for pair in history for text in pair]
    contents.append("\n\n".join(parts) or fields.text("instruction"))
    roles = "user", "assistant"
    return to_messages([_message(roles[n % 2], text) for n, text in enumerate(contents)], "history")


def _is_filled(value: Any) -> bool:
    return value is not None and bool(str(value).strip())


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _as_messages(value: str | list[Message], role: str) -> list[Message]:
    return [_message(role, value)] if isinstance(value, str) else value


def _is_plain(fields: Fields, *parts: str | list[Message]) -> bool:
    """Strings are joined as they are, unless the row has a column that only a chat can use."""
    return all(isinstance(part, str) for part in parts) and not fields.columns.keys() & _CONTEXT


def _complete(fields: Fields, prompt: Any, completion: Any) -> Conversation | Completion:
    if _is_plain(fields, prompt, completion):
        return Completion(prompt, completion)
    context = [
        each | {"weight": 0} if each["role"] == "assistant" else each
        for each in _as_messages(prompt, "user")
    ]
    return fields.conversation([*context, *_as_messages(completion, "assistant")])


def _read_preference(fields: Fields) -> Preference:
    both: list[Any] = [fields.text_or_messages(name) for name in ("chosen", "rejected")]
    if type(both[0]) is not type(both[1]):
        raise ConfigError('"chosen" and "rejected" must both be strings, or both be messages.')
    layout = next((name for name, (column,) in _PROMPTS.items() if fields.has(column)), None)
    if layout and not _repeats(prompt := _read_prompt(fields, layout), both[0]):
        return Preference(*(_complete(fields, prompt, each) for each in both))
    if isinstance(both[0], str):
        start = both[0][: count_shared(*both)].rstrip(" ")
        # Two replies also begin alike now and then.
        is_prompt = len(start.split()) > 1 and not fields.columns.keys() & _LIKE_PROMPTS
        shared = len(start) * (is_prompt and _is_plain(fields))
    else:
        shared = count_shared(both[0][:-1], both[1][:-1])
    if not shared:
        raise ConfigError(
            'there is no "prompt", and "chosen" and "rejected" do not plainly begin with one. Name '
            "its column, with --columns prompt=COLUMN."
        )
    return Preference(*(_complete(fields, each[:shared], each[shared:]) for each in both))


def _repeats(prompt: str | list[Message], reply: str | list[Message]) -> bool:
    """Whether the reply is a whole conversation, with its prompt."""
    if isinstance(reply, str) or reply[0]["role"] == "assistant":
        return False
    contents = [each["content"].strip() for each in reply]
    return all(each["content"].strip() in contents for each in _as_messages(prompt, "user"))


def _read_completion(fields: Fields) -> Conversation | Completion:
    if "label" in fields.columns and str(fields.get("label")).lower() == "false":
        raise ConfigError(
            'its "label" says that the completion is undesirable. Give --skip-bad-rows to train on '
            "the others."
        )
    return _complete(fields, *map(fields.text_or_messages, ("prompt", "completion")))


def _read_prompt(fields: Fields, layout: str) -> str | list[Message]:
    if layout == "prompt":
        return fields.text_or_messages("prompt")
    if layout == "alpaca":
        return _read_instruction(fields)
    return _read_messages(fields, _PROMPTS[layout][0])


def _to_prompt(fields: Fields, layout: str, objective: str) -> Prompt:
    """A conversation's last reply is its answer."""
    prompt, answer = _read_prompt(fields, layout), None
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        *prompt, last = prompt
        answer = last["content"]
    if not prompt:
        raise ConfigError("it has a reply and no prompt. Remove the row.")
    content = (
        prompt if _is_plain(fields, prompt) else fields.conversation(_as_messages(prompt, "user"))
    )
    assert not isinstance(content, list)
    if objective == "distill":
        if name := next((each for each in _ANSWERS if _is_filled(fields.get(each))), None):
            value = fields.get(name)
            given = str(value) if isinstance(value, float) else fields.text_or_messages(name)
            answer = given if isinstance(given, str) else given[-1]["content"]
        return Prompt(content, answer, {})
    # By the data's spelling, and by ours.
    names = [name for name, key in fields.columns.items() if key not in fields.used]
    others = {key: fields.get(name) for name in names for key in (fields.columns[name], name)}
    return Prompt(content, answer, ({} if answer is None else {"answer": answer}) | others)


def _read_tokens(fields: Fields) -> Tokenised:
    def integers(name: str) -> list[int]:
        values = parse_if_json(fields.get(name))
        if not isinstance(values, list) or not set(map(type, values)) <= {int, bool}:
            raise ConfigError(f'"{name}" must be a list of whole numbers.')
        return values

    tokens = integers("input_ids")
    if not tokens or not 0 <= min(tokens) <= max(tokens) < 2**31:
        raise ConfigError('"input_ids" must hold one token or more, and none below 0 or over 2³¹.')
    lists = {name: integers(name) for name in ("labels", *_MASKS) if fields.has(name)}
    if uneven := [name for name, values in lists.items() if len(values) != len(tokens)]:
        raise ConfigError(f'"{uneven[0]}" must be as long as "input_ids".')
    kept = [n for n, seen in enumerate(lists.pop("attention_mask", [1] * len(tokens))) if seen]
    labels = lists.pop("labels", tokens)
    if any(labels[n] not in (tokens[n], -100) for n in kept):
        raise ConfigError(
            'each of "labels" must be its own token of "input_ids", or -100. Do not shift them.'
        )
    is_trained = [labels[n] >= 0 and all(mask[n] for mask in lists.values()) for n in kept]
    return Tokenised([tokens[n] for n in kept], is_trained)


_READERS: dict[str, Callable[[Fields], Example]] = {
    "text": lambda fields: checked_text(fields.get("text"), f'"{fields.columns["text"]}"'),
    "messages": lambda fields: fields.conversation(_read_messages(fields, "messages")),
    "sharegpt": _read_sharegpt,
    "alpaca": lambda fields: fields.conversation(
        [*_read_instruction(fields), _message("assistant", fields.text("output"))]
    ),
    "prompt-completion": _read_completion,
    "input_ids": _read_tokens,
    "preference": _read_preference,
}
