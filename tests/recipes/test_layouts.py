"""Each layout of columns gives the tokens and the loss mask that TRL makes of it."""

import copy
import json

import datasets
import pytest
import torch
import trl
from transformers import AutoTokenizer

from shoal import ConfigError
from shoal.recipes.datasets.encoder import token_ids
from shoal.recipes.datasets.layouts import Schema
from tests.support import recipes, small_models, templates
from tests.support.recipes import encode, marked


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def sharegpt(*contents):
    return [{"from": ("human", "gpt")[n % 2], "value": c} for n, c in enumerate(contents)]


CHAT = chat("Add\n\n1 and 2", "3")
PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in CHAT]
SAME_CHAT = [
    {"messages": CHAT},
    {"Messages ": json.dumps(PARTS), "id": 1},
    {"CONVERSATIONS": sharegpt("Add\n\n1 and 2", "3")},
    {"Instruction": "Add", "Input": "1 and 2", "Output": 3},
    {"instruction": "Add\n\n1 and 2", "input": "", "output": "3", "text": None},
    {"prompt": CHAT[:1], "completion": CHAT[1:]},
    {"prompt": json.dumps(CHAT[:1]), "completion": "3"},
]


def lay_out(sequences, packs):
    """The tokens and labels of each, as a forward pass gets them."""
    packer = recipes.packer(small_models.llama(), packs)
    (batch,) = packer.lay_out(sequences)
    assert ("position_ids" in batch.inputs) == packs
    rows = torch.stack([batch.inputs["input_ids"], batch.labels], -1)
    lengths = [len(sequences[index]) for index in batch.order]
    if packs:
        return [each.T.tolist() for each in rows[0].split(lengths)]
    return [row[:n].T.tolist() for row, n in zip(rows, lengths, strict=True)]


@pytest.mark.sweep
@pytest.mark.parametrize("name", templates.NAMES)
def test_every_layout_of_a_chat_has_the_tokens_of_its_messages(name):
    """`test_conversations.py` compares those with TRL's."""
    first, *others = (encode(templates.tokenizer(name), row)[0].tolist() for row in SAME_CHAT)
    assert others == [first] * len(others)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def prepared_by_trl(kind, rows, tokenizer, folder, **settings):
    config = getattr(trl, f"{kind}Config")(folder, use_cpu=True, report_to=[], **settings)
    options = {"ref_model": small_models.llama()} if kind == "DPO" else {}
    trainer = getattr(trl, f"{kind}Trainer")(
        small_models.llama(),
        args=config,
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
        **options,
    )
    return trainer.train_dataset


TURNS = ("Hi", "Hello", "Bye", "Ciao")
SFT_ROWS = {
    "text": [{"text": "One fish."}, {"text": "Two<|im_end|>"}],
    "messages": [{"messages": chat(*TURNS)}, {"messages": CHAT}],
    "sharegpt": [{"conversations": [{"from": m["role"], "value": m["content"]} for m in CHAT]}] * 2,
    "strings": [{"prompt": "Q: ", "completion": "Paris"}, {"prompt": "A", "completion": " b"}],
    "completion": [{"prompt": chat(*TURNS[:3]), "completion": chat(*TURNS)[3:]}] * 2,
    "labels": [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}] * 2,
    "mask": [{"input_ids": [5, 6, 7], "assistant_masks": [0, 1, 0]}] * 2,
}


@pytest.mark.medium
@pytest.mark.parametrize("layout", SFT_ROWS)
def test_supervised_rows_packed_or_not(tokenizer, tmp_path, layout):
    rows, only_replies = SFT_ROWS[layout], layout in ("messages", "sharegpt")
    converted = list(map(trl.maybe_convert_to_chatml, copy.deepcopy(rows)))
    theirs = prepared_by_trl(
        "SFT", converted, tokenizer, tmp_path, assistant_only_loss=only_replies
    )
    expected = [[row["input_ids"], [-100, *row["labels"][1:]]] for row in theirs]
    sequences = [each for row in rows for each in encode(tokenizer, row)]
    assert lay_out(sequences, packs=True) == lay_out(sequences, packs=False) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "The sky is ", "chosen": "blue.", "rejected": "green."},
        {"chosen": "The sky is blue.", "rejected": "The sky is green."},
        {"prompt": chat("Hi"), "chosen": chat("", "Yes")[1:], "rejected": chat("", "No")[1:]},
        {"chosen": chat(*TURNS), "rejected": chat(*TURNS[:3], "No")},
    ],
)
def test_preferences(tokenizer, tmp_path, row):
    (theirs,) = prepared_by_trl("DPO", [row], tokenizer, tmp_path)
    for side, ours in zip(("chosen", "rejected"), encode(tokenizer, row, "dpo"), strict=True):
        assert token_ids(ours[ours < 0]).tolist() == theirs["prompt_ids"]
        assert ours[ours >= 0].tolist() == theirs[f"{side}_ids"]


def read(row, objective="sft", **options):
    tokenizer = small_models.byte_tokenizer()
    texts = (marked(each, tokenizer) for each in encode(tokenizer, row, objective, **options))
    return [text.replace("\n", " ") for text in texts]


YES, NO = (f"user: Hi assistant: [{reply}<end> ]" for reply in ("Yes", "No"))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")},
        {"instruction": "Hi", "chosen": "Yes", "rejected": "No"},
        {
            "conversations": sharegpt("Hi"),
            "chosen": sharegpt("", "Yes")[1],
            "rejected": sharegpt("", "No")[1],
        },
    ],
    ids=["UltraFeedback", "Alpaca", "ShareGPT"],
)
def test_other_layouts_of_preferences(row):
    assert read(row, "dpo") == [YES, NO]


def test_no_part_of_a_row_is_dropped():
    row = {"system": "Be", "history": [["Hi", "Yes"]], "instruction": "Hi", "output": "No"}
    assert read(row) == [f"system: Be {YES}{NO}"]
    assert read({"system": "Be", "prompt": "Hi", "completion": "No"}) == [f"system: Be {NO}"]
    assert read({"system": "", "prompt": "Hi", "completion": "No"}) == [NO]
    row = {"chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No")}
    assert (
        read(row | {"prompt": [{"role": "system", "content": "Be"}]}, "dpo")[1]
        == f"system: Be {NO}"
    )
    assert read({"prompt": "a", "completion": '[{"role": "user"}]'}) == [
        'a[[{"role": "user"}]<end>]'
    ]
    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"x": 1}}'}
    turns = [*sharegpt("Hi"), call, {"from": "observation", "value": "2"}, sharegpt("", "No")[1]]
    assert read({"conversations": turns, "tools": '[{"name": "f"}]'}) == [
        'tools: [{"type": "function", "function": {"name": "f"}}] user: Hi assistant: [<tool_call>'
        '{"name": "f", "arguments": {"x": 1}}</tool_call><end> ]tool: 2 assistant: [No<end> ]'
    ]


def test_ready_tokens_lose_their_padding():
    row = {"input_ids": "[0, 5, 6, 0]", "attention_mask": [0, 1, 1, 0]}
    assert encode(small_models.byte_tokenizer(), row)[0].tolist() == [5, 6]


def test_options_map_columns_and_settle_a_layout():
    row = {"Q": "Hi", "A": "Yes", "text": "All"}
    assert read(row) == ["[All<end>]"]
    assert read(row, renamed={"instruction": "q", "output": "A"}) == [YES]
    assert read(row, renamed={"text": "A"}) == ["[Yes<end>]"]
    assert read({"instruction": "Hi", "output": "Yes", "text": "All"}, layout="alpaca") == [YES]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        ({"prompt": chat("Hi"), "Solution": 4}, {"Solution": 4, "solution": 4}),
        ({"messages": chat("Hi", "Yes")}, {"answer": "Yes"}),
        ({"instruction": "Hi", "output": "Yes"}, {"output": "Yes"}),
    ],
)
def test_a_prompt_never_holds_its_answer(row, columns):
    assert read(row, "grpo") == ["user: Hi assistant: "]
    assert Schema("grpo").read(row)[1].columns == columns


@pytest.mark.parametrize(
    ("row", "objective", "words"),
    [
        (
            {"instruction": "a", "output": "b", "text": "c"},
            "sft",
            "--layout text or --layout alpaca",
        ),
        ({"question": "a", "answer": "b"}, "sft", "'question', 'answer', .*--columns instruction="),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "sft", "give --objective dpo"),
        ({"question": "a", "chosen": "b", "rejected": "c"}, "dpo", "--columns prompt=COLUMN"),
        ({"instruction": "a", "output": " "}, "sft", '"output" is empty'),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "sft", "Do not shift"),
        ({"input_ids": [1, 2], "labels": [1]}, "sft", "as long as"),
        ({"input_ids": [1, -2]}, "sft", "none below 0"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "sft", "an image"),
        ({"chosen": "Sure", "rejected": "Sorry"}, "dpo", "--columns prompt=COLUMN"),
        ({"query": "a", "chosen": "It is a", "rejected": "It is b"}, "dpo", "prompt=COLUMN"),
        ({"prompt": "a", "completion": "b", "label": False}, "sft", "undesirable"),
        ({"text": "a"}, "grpo", "--objective grpo takes: prompt"),
    ],
)
def test_what_fits_two_layouts_or_none_is_refused_with_the_way_out(row, objective, words):
    with pytest.raises(ConfigError, match=words):
        read(row, objective)
