"""Padding and unlabelled logits are not computed, and no script can be misled by that."""

import copy
import pickle
import re
from functools import partial

import peft
import pytest
import torch

import shoal
from shoal.errors import ShoalError
from shoal.hf.fusion import attention
from shoal.kernels import cross_entropy
from tests.support import fused, ranks


def rows_multiplied(model, inputs):
    """The numbers of rows in the products of the blocks, and in those of the head."""
    with fused.Calls() as calls:
        output = model(**inputs)
        assert output.loss is output["loss"] is output[0] is output.get("loss")
    shapes = calls.shapes["shoal.matmul"] + calls.shapes.get("shoal.lora_matmul", [])
    products = [(a[0], b[1] == model.config.vocab_size) for a, b, *_ in shapes]
    return {n for n, is_head in products if not is_head}, [n for n, is_head in products if is_head]


@pytest.mark.medium
@pytest.mark.parametrize("layout", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "phi", "qwen2_moe", "llama+lora"])
def test_blocks_get_only_tokens_and_the_head_only_labels(family, layout, monkeypatch):
    monkeypatch.setitem(cross_entropy.CHUNK_ROWS, "cpu", 8)
    plain, model, _ = fused.twins(family)
    inputs = fused.batch(layout)
    assert rows_multiplied(model, inputs) == ({19 + 7 + 12}, [8, 9, 9])
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))


@pytest.mark.parametrize("layout", ["left", "right"])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_padding_with_labels_is_computed(family, layout):
    plain, model, _ = fused.twins(family)
    inputs = fused.batch(layout)
    inputs["labels"] = inputs["input_ids"]
    fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))


@pytest.mark.parametrize(
    "options", [{"labels": None}, {"output_hidden_states": True}, {"output_router_logits": True}]
)
def test_padding_is_computed_where_a_script_could_use_it(options):
    plain, model, _ = fused.twins("mixtral")
    ours, theirs = (each(**fused.batch() | options, use_cache=False) for each in (model, plain))
    torch.testing.assert_close(dict(ours), dict(theirs))


READS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "get": lambda output: output.get("logits"),
    "dict": lambda output: {**output}["logits"],
    "values": lambda output: list(output.values())[1],
    "tuple": lambda output: output.to_tuple()[1],
    "copy": lambda output: copy.copy(output).logits,
    "pickle": lambda output: pickle.loads(pickle.dumps(output)).logits,
    "tree": lambda output: torch.utils._pytree.tree_leaves(output)[1],
}


def test_logits_are_there_however_they_are_read():
    plain, model, _ = fused.twins("gemma2")
    inputs = fused.batch() | {"use_cache": False}
    expected = plain(**inputs)
    logits = expected.logits * inputs["attention_mask"][..., None]
    for read in READS.values():
        found = read(output := model(**inputs))
        assert type(found) is torch.Tensor and type(output) is type(expected)
        torch.testing.assert_close(found, logits)
    torch.testing.assert_close(model(**inputs, return_dict=False)[1], logits)


def test_a_loss_may_use_the_logits_of_tokens_but_not_of_padding():
    plain, model, _ = fused.twins("granite")
    inputs = fused.batch("left")
    for each in (model, plain):
        output = each(**inputs)
        with torch.no_grad():
            assert output.logits.requires_grad
        (3 * output.loss + output.logits[inputs["attention_mask"] == 1].exp().mean()).backward()
    assert fused.error(fused.gradient(model), fused.gradient(plain)) < 1e-5
    with pytest.raises(ShoalError, match="depends on the logits of padding"):
        model(**inputs).logits.exp().mean().backward()


def test_the_returned_cache_continues_the_rows():
    plain, model, _ = fused.twins("mistral")
    inputs, logits = fused.batch("left"), []
    for each in (model, plain):
        cache = each(**inputs).past_key_values
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
        logits.append(each(inputs["input_ids"][:, :2], mask, past_key_values=cache).logits)
    torch.testing.assert_close(*logits)


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"num_items_in_batch": 7},
        {"ignore_index": 5, "labels": fused.batch()["input_ids"].clamp(max=9) // 2 + 1},
        {"shift_labels": fused.batch()["labels"]},
        {"labels": fused.batch()["labels"].T.contiguous().T},
    ],
)
def test_the_options_of_the_loss(options):
    plain, model, fusion = fused.twins("llama")
    results = [fused.loss_and_gradient(each, fused.batch() | options) for each in (model, plain)]
    fused.assert_same(*results)
    assert not fused.reasons(fusion)


def test_backward_may_be_repeated():
    _, model, _ = fused.twins("llama")
    loss, once = model(**fused.batch()).loss, fused.loss_and_gradient(model, fused.batch())[1]
    for factor in (1, 2):
        (factor * loss).backward(retain_graph=True)
    torch.testing.assert_close(fused.gradient(model), 4 * once)


def test_empty_rows_and_no_labels_at_all():
    plain, model, _ = fused.twins("llama")
    inputs = fused.batch()
    for rows in (1, slice(None)):
        inputs["attention_mask"][rows], inputs["labels"][rows] = 0, -100
        ours, theirs = (fused.loss_and_gradient(each, inputs) for each in (model, plain))
        torch.testing.assert_close(ours, theirs, equal_nan=True)
    assert ours[0].isnan()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda labels: labels.where(labels < 0, 300),
        lambda labels: labels.where(labels < 0, -1),
        lambda labels: labels[:, 1:],
        lambda labels: labels.float(),
    ],
)
def test_bad_labels_give_torchs_error(spoil):
    inputs, errors = fused.batch(), []
    for each in fused.twins("llama")[:2]:
        with pytest.raises((IndexError, ValueError, RuntimeError)) as raised:
            each(**inputs | {"labels": spoil(inputs["labels"])})
        errors.append((raised.type, str(raised.value)))
    assert errors[0] == errors[1]


def test_logits_that_are_read_after_a_step_come_from_the_old_weights(placement):
    def train(rank):
        model, outputs, expected = fused.build("llama"), [], []
        engine = shoal.Engine(model, torch.optim.SGD(model.parameters(), 1.0))
        for _ in range(3):
            outputs.append(model(**fused.batch()))
            expected.append(model(**fused.batch()).logits)
            engine.backward((1 + rank) * outputs[-1].loss)
            engine.step()
        unread = model(**fused.batch())
        expected.append(model(**fused.batch()).logits)
        with engine.gathered(writable=True), torch.no_grad():
            model.lm_head.weight.zero_()
        torch.testing.assert_close(
            [each.logits for each in (*outputs, unread)], expected, rtol=0, atol=0
        )
        engine.close()

    ranks.run(train, 2)


def test_logits_that_are_read_after_an_edit_are_refused():
    _, model, _ = fused.twins("llama")
    with torch.no_grad():
        output = model(**fused.batch())
        model.lm_head.weight.add_(1)
    with pytest.raises(ShoalError, match="Read the logits before the edit"):
        output.logits.sum()


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_teachers_padding_is_computed(is_frozen):
    plain, model, _ = fused.twins("llama")
    with torch.set_grad_enabled(is_frozen):
        logits = model.requires_grad_(not is_frozen)(**fused.batch()).logits
    torch.testing.assert_close(logits, plain(**fused.batch()).logits)


def test_hidden_states_may_be_edited_before_the_logits_are_read():
    plain, model, _ = fused.twins("llama")
    with torch.no_grad():
        output = model(**fused.batch(), output_hidden_states=True)
        output.hidden_states[-1].zero_()
        torch.testing.assert_close(output.logits, plain(**fused.batch()).logits)


def test_only_a_models_own_step_ends_the_graph_of_its_logits():
    def train(rank):
        model, other = fused.build("llama"), torch.nn.Linear(1, 1)
        engine, second = (
            shoal.Engine(m, torch.optim.SGD(m.parameters(), 0.0)) for m in (model, other)
        )
        norms = []
        for between in (lambda: None, second.step):
            output, unread = model(**fused.batch("full")), model(**fused.batch("full"))
            second.backward(other(torch.ones(1)).sum())
            between()
            engine.backward(output.loss + output.logits.square().mean(), 1)
            norms.append(engine.step().grad_norm)
        assert norms[0] == norms[1]
        with pytest.raises(ShoalError, match="logits from before a step"):
            engine.backward(unread.logits.sum())

    ranks.run(train, 1)


class ByRow(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) + torch.arange(3.0)[:, None, None]


def test_a_scripts_own_module_gets_its_rows():
    plain = fused.build("llama")
    plain.model.layers[1].mlp = ByRow(plain.model.layers[1].mlp)
    fusion = fused.fuse(model := copy.deepcopy(plain))
    fused.assert_same(*(fused.loss_and_gradient(each, fused.batch()) for each in (model, plain)))
    assert any("layers.1.mlp has hooks or its own forward" in r for r in fused.reasons(fusion))


def test_earlier_calls_change_no_bit():
    results = []
    for has_history in (False, True):
        attention.describe_function.cache_clear()
        config = peft.LoraConfig(r=2, use_dora=True, lora_dropout=0.5, init_lora_weights=False)
        fused.fuse(model := peft.get_peft_model(fused.build("llama"), config).train())
        if has_history:
            with torch.inference_mode():
                model(**fused.batch())
            with model.disable_adapter():
                model(**fused.batch())
        torch.manual_seed(0)
        results.append(fused.loss_and_gradient(model, fused.batch()))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.medium
@pytest.mark.parametrize("family", ["mistral", "llama+lora", "olmo2"])
@pytest.mark.parametrize("saved", ["add.Tensor|shoal.matmul", "shoal|add.out"])
def test_selective_checkpointing_may_save_any_operator(family, saved):
    def policy(_, op, *args, **kwargs):
        return bool(re.search(saved, str(op)))

    plain, model, _ = fused.twins(family)
    contexts = partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, policy)
    model.train().gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
    for inputs in map(fused.batch, ("full", "left", "packed")):
        fused.assert_same(*(fused.loss_and_gradient(each, inputs) for each in (model, plain)))
