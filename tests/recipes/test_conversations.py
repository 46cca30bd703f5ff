"""Which tokens of a conversation are trained, under every chat template that TRL ships."""

import itertools
import json
import re
from datetime import datetime
from unittest import mock

import pytest
from transformers import AutoTokenizer

from shoal import ConfigError
from shoal.recipes.datasets import replies as rendering
from shoal.recipes.datasets.chat_template import ChatTemplate
from shoal.recipes.datasets.encoder import Encoder, token_ids
from shoal.recipes.datasets.layouts import Schema
from tests.support import small_models, templates


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(arguments):
    function = {"name": "weather", "arguments": arguments}
    return assistant("", tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}])


CHAT = [user("Hi"), assistant("Hello"), user("Bye"), assistant("Ciao")]
ARGUMENTS = {"city": "Köln"}
RESULT = {"role": "tool", "name": "weather", "tool_call_id": "abcdefghi", "content": "Drizzle"}
CALLS = [user("Hi"), calling(ARGUMENTS), RESULT, assistant("Wet")]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
FUNCTION = {"name": "weather", "description": "Forecasts", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
FOR_IMAGES = ("idefics", "llava", "smolvlm")

each_template = pytest.mark.parametrize("name", templates.NAMES)


def make(tokenizer, messages, encoder=None, **fields):
    """Each sample's tokens, and whether each of them is trained."""
    _, chat, _ = Schema().read({"messages": messages, **fields})
    encoded = (encoder or Encoder(tokenizer)).encode(chat)
    return [(token_ids(each.tokens), each.tokens >= 0) for each in encoded]


def runs(tokens, mask):
    """Each run of marked tokens, with all the tokens before it."""
    for is_marked, run in itertools.groupby(range(len(tokens)), lambda index: bool(mask[index])):
        if is_marked:
            indices = list(run)
            yield list(tokens[: indices[0]]), list(tokens[indices[0] : indices[-1] + 1])


def trained(tokenizer, messages, **fields):
    """Prompts and replies. Each reply is checked to end at a token that stops the saved model."""
    encoder, found = Encoder(tokenizer), []
    for tokens, mask in make(tokenizer, messages, encoder, **fields):
        for prompt, reply in runs(tokens, mask):
            stop = next(i for i, token in enumerate(reply) if token in encoder.stop_tokens)
            assert tokenizer.decode(reply[stop + 1 :]).strip() in ("", tokenizer.eos_token)
            found.append((tokenizer.decode(prompt), tokenizer.decode(reply)))
    return found


def render(name, messages, **options):
    if name.startswith(FOR_IMAGES):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 7, 26)
        return templates.tokenizer(name).apply_chat_template(messages, **options)


def marked_by_trl(name, messages):
    """The last reply."""
    options = {"chat_template": templates.twin(name), "return_assistant_tokens_mask": True}
    marked = render(name, messages, **options)
    *_, (_, reply) = runs(marked["input_ids"], marked["assistant_masks"])
    return templates.tokenizer(name).decode(reply)


def gist(reply):
    """TRL may mark an empty reasoning block that the prompt has, or end with another token."""
    return re.sub(r"</?think>|\s|<end>|<\|im_end\|>", "", reply)


@pytest.mark.sweep
@each_template
def test_each_reply_is_trained_after_its_own_prompt_as_trl_marks_it(name):
    found = trained(templates.tokenizer(name), CHAT)
    assert len(found) == 2
    for index, (prompt, reply) in zip((1, 3), found, strict=True):
        assert prompt == render(name, CHAT[:index], tokenize=False, add_generation_prompt=True)
        assert re.findall("Hi|Hello|Bye|Ciao", reply) == [CHAT[index]["content"]]
        if templates.twin(name):
            assert gist(reply) == gist(marked_by_trl(name, CHAT[: index + 1]))


@pytest.mark.sweep
@each_template
def test_tool_calls_are_trained_or_refused(name):
    tokenizer = templates.tokenizer(name)
    as_json = [CALLS[0], calling(json.dumps(ARGUMENTS, ensure_ascii=False)), *CALLS[2:]]
    if not (forms := [messages for messages in (CALLS, as_json) if shows(name, messages, "Köln")]):
        with pytest.raises(ConfigError, match=r'leaves out "tool_calls"'):
            make(tokenizer, CALLS)
        return
    tools = TOOLS if shows(name, CALLS[:1], "Forecasts", tools=TOOLS) else None
    (first, call), (second, answer) = found = trained(tokenizer, CALLS, tools=tools)
    for prompt, index in [(first, 1), (second, 3)]:
        options = {"tools": tools, "tokenize": False, "add_generation_prompt": True}
        assert prompt == render(name, forms[0][:index], **options)
    assert re.findall("Hi|Köln|Drizzle|Wet", call + answer) == ["Köln", "Wet"]
    assert gist(answer).endswith(gist(trained(tokenizer, [user("Hi"), CALLS[3]])[0][1]))
    if templates.twin(name):
        assert gist(call) == gist(marked_by_trl(name, CALLS[:2]))

    as_json[1] = calling(json.dumps(ARGUMENTS, separators=",:"))
    assert trained(tokenizer, as_json, tools=tools and json.dumps(tools)) == found
    if not tools:
        with pytest.raises(ConfigError, match=r'leaves out "tools"'):
            make(tokenizer, CALLS, tools=TOOLS)


def shows(name, messages, words, **options):
    try:
        return words in render(name, messages, tokenize=False, **options)
    except Exception:
        return False


@pytest.mark.sweep
@each_template
def test_reasoning_is_never_dropped(name):
    tokenizer = templates.tokenizer(name)
    reasoned = assistant("<think>\nHmm\n</think>\n\nHello")
    (prompt, reply), (_, second) = trained(tokenizer, [user("Hi"), reasoned] * 2)
    assert re.findall("Hi|Hmm|Hello", reply + second) == ["Hmm", "Hello"] * 2
    assert re.findall("</?think>", (prompt + reply).rpartition("Hi")[2]) == ["<think>", "</think>"]

    apart = [user("Hi"), assistant("Hello", reasoning_content="Hmm")]
    if shows(name, apart, "Hmm"):
        ((_, reply),) = trained(tokenizer, apart)
        assert re.findall("Hi|Hmm|Hello", reply) == ["Hmm", "Hello"]
    else:
        with pytest.raises(ConfigError, match=r'"reasoning_content" of message 2'):
            make(tokenizer, apart)


@pytest.mark.parametrize(("name", "count"), [("smollm2", 1), ("phi3", 1), ("qwen3", 2)])
def test_replies_share_a_sample_unless_the_template_rewrites_them(name, count):
    assert len(make(templates.tokenizer(name), CHAT)) == count


@pytest.mark.exhaustive
@pytest.mark.slow
def test_most_templates_give_exactly_the_tokens_and_the_mask_of_trl():
    """The twins of the others depart from their own generation prompts, or end otherwise."""
    names, equal = list(filter(templates.twin, templates.NAMES)), set()
    for name in names:
        options = {"chat_template": templates.twin(name), "return_assistant_tokens_mask": True}
        theirs = render(name, CHAT[:2], **options)
        ((tokens, mask),) = make(templates.tokenizer(name), CHAT[:2])
        if (tokens.tolist(), mask.tolist()) == (theirs["input_ids"], theirs["assistant_masks"]):
            equal.add(name)
    assert {"llama3_1", "qwen2_5", "qwen3", "phi3"} <= equal and len(equal) > 0.7 * len(names)


def test_a_real_tokenizer_gives_the_tokens_and_the_mask_of_trl():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    ((tokens, mask),) = make(tokenizer, CHAT)
    options = {"chat_template": templates.twin("smollm2"), "return_assistant_tokens_mask": True}
    marked = tokenizer.apply_chat_template(CHAT, **options)
    assert tokens.tolist() == marked["input_ids"]
    assert mask.tolist() == marked["assistant_masks"]

    # The prompt's last line break and the reply's first would make one token.
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = templates.source("qwen3_5_think")
    ((tokens, mask),) = make(tokenizer, CHAT[:2])
    ((prompt, reply),) = runs(tokens, mask)
    assert prompt == tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True).input_ids
    assert tokenizer.decode(reply) == "\n</think>\n\nHello<|im_end|>\n"


def replies(tokenizer, messages, **fields):
    return [reply for _, reply in trained(tokenizer, messages, **fields)]


def test_a_model_without_a_template_gets_one_that_drops_nothing():
    tokenizer = small_models.byte_tokenizer()
    assert replies(tokenizer, CHAT) == ["Hello<end>\n", "Ciao<end>\n"]
    (_, call), (prompt, _) = trained(tokenizer, CALLS, tools=TOOLS)
    assert "Köln" in call and "Forecasts" in prompt and "Drizzle" in prompt


def test_an_end_that_is_no_token_of_the_model_is_followed_by_one_that_is():
    tokenizer = small_models.byte_tokenizer()
    tokenizer.chat_template = templates.source("smollm2")
    assert replies(tokenizer, CHAT) == ["Hello<|im_end|>\n<end>", "Ciao<|im_end|>\n<end>"]


def test_a_template_that_moves_the_system_message_keeps_it_out_of_the_loss():
    tokenizer = small_models.byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}{{ messages[0].content if loop.last and m.role == 'user' }}"
        "{{ m.content }}{{ ':' if m.role == 'user' else eos_token }}{% endfor %}"
    )
    expected = [("Rules Hi:", "Hello<end>"), ("Hi:Hello<end>Rules Bye:", "Ciao<end>")]
    assert trained(tokenizer, CHAT, system="Rules ") == expected


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"weight": 0}, ["Ciao"]),
        ({"train": False}, ["Ciao"]),
        ({"weight": 1, "tool_calls": None}, ["Hello", "Ciao"]),
        ({"role": "Assistant"}, ["Hello", "Ciao"]),
        ({"role": "assistant "}, ["Hello", "Ciao"]),
    ],
)
def test_weights_and_the_spelling_of_roles(changes, expected):
    messages = [CHAT[0], CHAT[1] | changes, *CHAT[2:]]
    found = trained(templates.tokenizer("llama3_1"), messages)
    assert [reply for _, reply in found] == [f"{reply}<|eot_id|>" for reply in expected]
    assert found[-1] == trained(templates.tokenizer("llama3_1"), CHAT)[-1]


def test_a_record_passes_options_to_the_template():
    options = {"enable_thinking": False}
    found = replies(templates.tokenizer("qwen3"), CHAT[:2], chat_template_kwargs=options)
    assert found == ["Hello<|im_end|>\n"]


@pytest.mark.parametrize(("name", "date"), [("llama3_2", "26 Jul 2024"), ("gptoss", "2024-07-26")])
def test_samples_do_not_depend_on_the_day(name, date):
    ((prompt, _),) = trained(templates.tokenizer(name), CHAT[:2])
    assert date in prompt


def test_documents_reach_the_template_whole_or_are_refused():
    tokenizer, documents = small_models.byte_tokenizer(), [{"title": "Köln", "text": "Wet"}]
    ((prompt, _),) = trained(tokenizer, CHAT[:2], documents=documents)
    options = {"documents": documents, "tokenize": False, "add_generation_prompt": True}
    assert "Wet" in prompt and prompt == tokenizer.apply_chat_template(CHAT[:1], **options)

    listing = "{% for d in documents or [] %}{{ d.title }}{{ d.text }}{% endfor %}"
    tokenizer.chat_template = listing + templates.source("smollm2")
    assert trained(tokenizer, CHAT[:2], documents=documents)[0][0].startswith("KölnWet")
    with pytest.raises(ConfigError, match='leaves out the "body" of entry 2'):
        make(tokenizer, CHAT, documents=[*documents, {"title": "Bonn", "body": "Drizzle"}])


def test_a_conversation_may_begin_with_a_reply():
    assert replies(templates.tokenizer("phi4"), CHAT[1:]) == ["Hello<|im_end|>", "Ciao<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "messages", "fields", "words"),
    [
        ("qwen3", [user("a"), assistant("b") | {"role": "gpt"}], {}, "unknown role 'gpt'"),
        ("qwen3", [user("a"), assistant("b", weight=0.5)], {}, "0 or 1"),
        ("qwen3", [user("a"), assistant("b", weight=0)], {}, "nothing is learnt"),
        ("qwen3", [user("a"), calling('{"cut')], {}, '"arguments" of a tool call of message 2'),
        ("qwen3", [user("a"), calling({"a": "\ud83d"})], {}, "half of"),
        ("qwen3", [user("a"), assistant("", function_call={"name": "f"})], {}, "older form"),
        ("qwen3", CHAT, {"documents": [{"text": "a"}]}, 'leaves out .* "documents"'),
        ("qwen3", CHAT, {"documents": ["a"]}, "list of objects"),
        ("qwen3", CHAT, {"tools": "weather"}, "list of JSON schemas"),
        ("qwen3", CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set"),
        ("qwen2_5", [user("a") | {"role": "developer"}, *CHAT], {}, "leaves out message 1"),
        ("llama3_1", [user("a"), calling({}) | {"content": "b"}], {}, '"content" of message 2'),
        ("gemma", [user("a"), *CHAT], {}, "roles must alternate"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_trained_whole_is_refused(name, messages, fields, words):
    with pytest.raises(ConfigError, match=words):
        make(templates.tokenizer(name), messages, **fields)


def long_chat(exchanges):
    """With a reply that is only context, and one that reasons."""
    messages = [m for n in range(exchanges) for m in (user(f"Q{n}"), assistant(f"A{n}"))]
    messages[21] |= {"weight": 0}
    messages[39] |= {"content": "<think>Hmm</think>Yes"}
    return messages


def assert_windows_change_nothing(tokenizer, messages):
    windowed = make(tokenizer, messages)
    with mock.patch.object(rendering, "_WINDOW", 0):
        whole = make(tokenizer, messages)
    assert [[part.tolist() for part in each] for each in windowed] == [
        [part.tolist() for part in each] for each in whole
    ]


@pytest.mark.sweep(ci_stride=5)
@each_template
def test_a_long_conversation_has_the_samples_that_whole_prompts_give(name):
    assert_windows_change_nothing(templates.tokenizer(name), long_chat(28))


def test_a_template_that_numbers_its_messages_is_not_misled_by_a_window():
    tokenizer = small_models.byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ loop.index }}{{ m.content }}{{ eos_token }}{% endfor %}"
        "{{ messages | length + 1 if add_generation_prompt }}"
    )
    assert_windows_change_nothing(tokenizer, long_chat(28))
    assert "56A27" in tokenizer.decode(make(tokenizer, long_chat(28))[0][0])


@pytest.mark.parametrize(("name", "horizon"), [("smollm2", None), ("qwen3", 200)])
def test_the_work_is_linear_in_what_is_kept(name, horizon):
    def count_rendered(exchanges):
        render = ChatTemplate.render
        with mock.patch.object(ChatTemplate, "render", autospec=True, side_effect=render) as spy:
            make(tokenizer, long_chat(exchanges), Encoder(tokenizer, horizon))
        return sum(len(call.args[1]) for call in spy.call_args_list)

    tokenizer = templates.tokenizer(name)
    assert count_rendered(400) < 12 * count_rendered(40)
